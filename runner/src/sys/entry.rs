//! How a program that is already threaded gets a clean spawner: it executes itself again, and this
//! hook takes over before its `main`.

use super::process::exit_with;

/// Set only for that second execution, whose stdin is the control socket.
pub const SPAWNER_VARIABLE: &str = "SANDBOX_RUNNER_SPAWNER";

// SAFETY: the loader calls each entry of `.init_array` as a C function. glibc passes three
// arguments, which under the C ABI a function that takes none may ignore.
#[unsafe(link_section = ".init_array")]
#[used]
static ENTRY: extern "C" fn() = enter;

extern "C" fn enter() {
    if std::env::var_os(SPAWNER_VARIABLE).is_none() {
        return;
    }
    // SAFETY: `getauxval` only reads a table that the loader filled before any constructor ran.
    let set_uid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    exit_with(|| {
        // Whoever starts a set-uid program chooses its environment and stdin, and must not be able
        // to choose mounts with that program's privileges.
        if !set_uid {
            crate::spawner::serve();
        }
    })
}

/// The address of the hook's code. Using this also keeps the linker from leaving the hook out.
pub fn entry_address() -> usize {
    *std::hint::black_box(&ENTRY) as usize
}
