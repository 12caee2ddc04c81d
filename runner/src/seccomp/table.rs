//! System call names and numbers, for each supported architecture.

use syscalls::{aarch64, x86_64};

/// Every [`index`] is below this.
pub const TABLE_SIZE: usize = x86_64::Sysno::last().id() as usize + 1;

/// A small number for the name of a system call of any architecture. x86-64 has all of the names,
/// so this is the x86-64 number.
pub fn index(name: &str) -> Option<usize> {
    Some(name.parse::<x86_64::Sysno>().ok()?.id() as usize)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];
    pub const NATIVE: Self = if cfg!(target_arch = "x86_64") {
        Self::X86_64
    } else {
        Self::Aarch64
    };

    /// The kernel's `AUDIT_ARCH_*`: the ELF machine, marked 64-bit and little-endian.
    pub fn audit_id(self) -> u32 {
        let machine = match self {
            Self::X86_64 => libc::EM_X86_64,
            Self::Aarch64 => libc::EM_AARCH64,
        };
        0xc000_0000 | u32::from(machine)
    }

    /// The first number of another ABI that has the same audit id: x32.
    pub fn foreign_numbers(self) -> Option<u32> {
        (self == Self::X86_64).then_some(0x4000_0000)
    }

    /// Every system call, in order of number.
    pub fn calls(self) -> impl Iterator<Item = (u32, &'static str)> {
        (0..1024).filter_map(move |number| Some((number, self.name(number)?)))
    }

    fn name(self, number: u32) -> Option<&'static str> {
        match self {
            Self::X86_64 => Some(x86_64::Sysno::new(number as usize)?.name()),
            // The `syscalls` crate's table comes from a header that 32-bit machines share. So it
            // has their `*_time64` system calls, and calls `newfstatat` by the header's name,
            // `fstatat`.
            Self::Aarch64 if (403..=423).contains(&number) => None,
            Self::Aarch64 => match aarch64::Sysno::new(number as usize)? {
                aarch64::Sysno::fstatat => Some("newfstatat"),
                call => Some(call.name()),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_of_each_architecture_has_an_index() {
        for (_, name) in Arch::ALL.into_iter().flat_map(Arch::calls) {
            assert!(
                index(name).is_some_and(|index| index < TABLE_SIZE),
                "{name}"
            );
        }
        assert_eq!(index("fstatat"), None);
    }
}
