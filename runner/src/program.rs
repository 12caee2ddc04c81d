//! Finds a program inside the sandbox, and explains why it would not start. The kernel's "No such
//! file or directory" is as often about an interpreter or a loader as about the program.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use elf::endian::AnyEndian;
use elf::file::FileHeader;
use elf::segment::SegmentTable;

use crate::error::StartError;
use crate::spec::Call;
use crate::sys;

/// How many bytes of a file to read: enough for a shebang, or for ELF headers and the loader's
/// name.
const HEAD: u64 = 8192;

/// A call's program, in the form that `execve` takes.
pub(crate) struct Program {
    name: OsString,
    /// The paths to try, in order.
    candidates: Vec<CString>,
    argv: sys::Argv,
    env: sys::Argv,
}

impl Program {
    pub fn new(call: &Call) -> Result<Self, StartError> {
        let name = call.argv.first().cloned().unwrap_or_default();
        let search = call.env.iter().find(|(key, _)| key == "PATH");
        let candidates = match search {
            _ if name.as_bytes().contains(&b'/') => vec![name.clone()],
            Some((_, path)) => std::env::split_paths(path)
                .map(|dir| dir.join(&name).into())
                .collect(),
            None => Vec::new(),
        };
        let env = call
            .env
            .iter()
            .map(|(key, value)| [&**key, value].join(OsStr::new("=")));
        Ok(Self {
            name,
            candidates: c_strings(candidates)?,
            argv: sys::Argv::new(c_strings(call.argv.iter().cloned())?),
            env: sys::Argv::new(c_strings(env)?),
        })
    }

    /// Tries each candidate as a shell would, and returns only if none starts.
    pub fn execute(&self, token: u64) -> io::Error {
        let mut outcome = io::Error::from_raw_os_error(libc::ENOENT);
        for path in &self.candidates {
            let error = sys::execve(path, &self.argv, &self.env, token);
            match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => {}
                Some(libc::EACCES) => outcome = error,
                _ => return error,
            }
        }
        outcome
    }

    /// Looks for the cause of `error`, for a program that was to start in `cwd`. Reads only the
    /// files that `is_visible` says the program may see.
    pub fn explain(
        &self,
        error: &io::Error,
        cwd: &Path,
        is_visible: impl Fn(&Path) -> bool,
    ) -> StartError {
        let program = self.name.to_string_lossy().into_owned();
        let paths = self
            .candidates
            .iter()
            .map(|path| cwd.join(OsStr::from_bytes(path.as_bytes())));
        let dangling = paths
            .clone()
            .find_map(|path| last_target(&path, &is_visible));
        let found = paths
            .filter(|path| path.canonicalize().is_ok_and(|real| is_visible(&real)))
            .filter_map(|path| Some((path.metadata().ok()?, path)))
            .find(|(status, _)| status.is_file());
        let cause = match (found, error.raw_os_error()) {
            // Landlock gives `EACCES` for a path that in a mount namespace would not exist.
            (None, Some(libc::ENOENT | libc::EACCES)) => Some(match dangling {
                Some(target) => StartError::Link {
                    program: program.clone(),
                    target,
                },
                None => StartError::Missing(program.clone()),
            }),
            (Some((status, _)), Some(libc::EACCES)) if status.permissions().mode() & 0o111 == 0 => {
                Some(StartError::NotExecutable(program.clone()))
            }
            (Some((_, path)), Some(libc::ENOENT | libc::ENOEXEC | libc::EACCES)) => head(&path)
                .ok()
                .and_then(|head| diagnose(program.clone(), &head))
                .filter(|cause| match cause {
                    StartError::Interpreter {
                        interpreter: needed,
                        ..
                    }
                    | StartError::Loader { loader: needed, .. } => {
                        error.raw_os_error() != Some(libc::EACCES)
                            || !cwd
                                .join(needed)
                                .canonicalize()
                                .is_ok_and(|real| is_visible(&real))
                    }
                    _ => true,
                }),
            _ => None,
        };
        cause.unwrap_or_else(|| StartError::Other(format!("cannot start {program:?}: {error}")))
    }
}

fn c_strings(strings: impl IntoIterator<Item = OsString>) -> Result<Vec<CString>, StartError> {
    let strings = strings
        .into_iter()
        .map(|string| CString::new(string.into_vec()));
    let nul = |_| StartError::Other("an argument or variable holds a NUL character".into());
    strings.collect::<Result<_, _>>().map_err(nul)
}

/// Where a chain of symlinks ends, if `path` begins one.
fn last_target(path: &Path, is_visible: impl Fn(&Path) -> bool) -> Option<String> {
    const MAX_LINKS: usize = 40;
    let follow = |link: &Path| {
        let folder = link
            .parent()
            .filter(|folder| folder.canonicalize().is_ok_and(|real| is_visible(&real)))?;
        Some(folder.join(link.read_link().ok()?))
    };
    let last = std::iter::successors(follow(path), |link| follow(link))
        .take(MAX_LINKS)
        .last()?;
    Some(last.to_string_lossy().into())
}

fn head(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let mut head = Vec::new();
    file.take(HEAD).read_to_end(&mut head)?;
    Ok(head)
}

/// Why a file that exists, and begins with `head`, would not start.
fn diagnose(program: String, head: &[u8]) -> Option<StartError> {
    if head.starts_with(b"\xef\xbb\xbf#!") {
        return Some(StartError::ByteOrderMark(program));
    }
    if let Some(line) = head.strip_prefix(b"#!") {
        let mut words = line.split(|byte| b" \t\n".contains(byte));
        let interpreter = words.find(|word| !word.is_empty())?;
        if interpreter.ends_with(b"\r") {
            return Some(StartError::CarriageReturn(program));
        }
        let interpreter = String::from_utf8_lossy(interpreter).into_owned();
        return Some(StartError::Interpreter {
            program,
            interpreter,
        });
    }
    if let Some(machine) = foreign_architecture(head) {
        return Some(StartError::Architecture {
            program,
            machine: machine.into(),
        });
    }
    let Some(header) = elf_header(head) else {
        return Some(StartError::Format(program));
    };
    let table = head.get(usize::try_from(header.e_phoff).ok()?..)?;
    let segments = SegmentTable::new(header.endianness, header.class, table).into_iter();
    let mut segments = segments.take(header.e_phnum.into());
    let segment = segments.find(|segment| segment.p_type == elf::abi::PT_INTERP)?;
    let loader = head.get(usize::try_from(segment.p_offset).ok()?..)?;
    let loader = std::ffi::CStr::from_bytes_until_nul(loader)
        .ok()?
        .to_string_lossy()
        .into_owned();
    Some(StartError::Loader { program, loader })
}

/// The architecture of the binary that begins with `head`, if it is not this host's.
pub fn foreign_architecture(head: &[u8]) -> Option<&'static str> {
    let native = if cfg!(target_arch = "x86_64") {
        elf::abi::EM_X86_64
    } else {
        elf::abi::EM_AARCH64
    };
    match head {
        [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..] => return Some("macOS"),
        [b'M', b'Z', 0x90, 0, ..] => return Some("Windows"),
        _ => {}
    }
    let machine = elf_header(head)?.e_machine;
    (machine != native).then(|| elf::to_str::e_machine_to_human_str(machine).unwrap_or("unknown"))
}

fn elf_header(head: &[u8]) -> Option<FileHeader<AnyEndian>> {
    let (ident, tail) = head.split_at_checked(elf::abi::EI_NIDENT)?;
    FileHeader::parse_tail(elf::file::parse_ident(ident).ok()?, tail).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_binary_is_never_taken_for_a_script(damage: Vec<(u8, u8)>, length in 2..1024usize) {
            let mut binary = head(Path::new("/proc/self/exe")).unwrap();
            for (place, byte) in damage {
                binary[usize::from(place) + 2] = byte;
            }
            let cause = diagnose(String::new(), &binary[..length]);
            let script = matches!(cause, Some(StartError::Interpreter { .. }));
            prop_assert!(!script);
        }
    }
}
