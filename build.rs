//! Links a release of the command so that it starts sooner. Not every linker and libc can do that, so each option is
//! tried on a small program first, and left out unless that runs.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

/// GNU ld refuses this option, and to LLD it makes no difference.
const ONLY_LLD: &str = "-Wl,--no-warn-symbol-ordering";
/// In place of libgcc_s, which is one more library to load. LLD then sees that nothing needs that.
const OWN_UNWINDER: &str = "-Wl,--push-state,--whole-archive,-lgcc_eh,--pop-state";
/// Puts the functions that a call runs side by side, so that fewer pages are faulted in.
const CALLS_LIST: &str = "deploy/link/calls.ld";
const SCRIPTS: &str = "SANDBOX_LINKER_SCRIPTS";
const TRIAL: &str = r#"fn main() {
    #[cfg(panic = "unwind")]
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).unwrap_err();
}"#;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if setting("PROFILE") != "release" {
        return;
    }
    link_with(&[ONLY_LLD, OWN_UNWINDER], "unwind");
    link_with(&["-Wl,-z,pack-relative-relocs"], "unwind");
    // deploy/small.toml sets this. Its scripts are only for its profile, in which nothing unwinds.
    println!("cargo::rerun-if-env-changed={SCRIPTS}");
    if let (Ok(folder), "z") = (env::var(SCRIPTS), &*setting("OPT_LEVEL")) {
        println!("cargo::rerun-if-changed={folder}");
        let no_unwinding = format!("-T{folder}/no_unwinding.ld");
        link_with(&[&no_unwinding, "-Wl,--no-eh-frame-hdr"], "abort");
        link_with(&[&format!("-T{folder}/gateway.ld")], "abort");
    } else {
        // GNU ld would take minutes over this list.
        let list = format!("{}/{CALLS_LIST}", setting("CARGO_MANIFEST_DIR"));
        println!("cargo::rerun-if-changed={list}");
        link_with(&[ONLY_LLD, &format!("-T{list}")], "unwind");
    }
}

fn link_with(words: &[&str], panic: &str) {
    if works(words, panic) {
        words
            .iter()
            .for_each(|word| println!("cargo::rustc-link-arg-bins={word}"));
    }
}

fn works(words: &[&str], panic: &str) -> bool {
    let program = PathBuf::from(setting("OUT_DIR")).join("trial");
    let source = program.with_extension("rs");
    let mut rustc = Command::new(setting("RUSTC"));
    rustc
        .args(setting("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'))
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(words.iter().map(|word| format!("-Clink-arg={word}")))
        .arg(format!("-Cpanic={panic}"))
        .args(["--target", &setting("TARGET"), "-o"])
        .args([&program, &source]);
    fs::write(source, TRIAL).is_ok() && succeeds(rustc) && succeeds(Command::new(program))
}

fn succeeds(mut command: Command) -> bool {
    let ended = command.stdout(Stdio::null()).status();
    ended.is_ok_and(|status| status.success())
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default()
}
