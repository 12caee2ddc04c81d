//! Gives a prestarted program its call.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::disk::Disk;
use crate::call_sandbox::CallSandbox;
use crate::capture::Streams;
use crate::descriptors::next_fd;
use crate::scratch;
use crate::slot_config::SlotConfig;
use crate::view::inputs;
use crate::wire::{self, Activate, Report};

/// Receives the call, and puts its files in place before its stdin.
///
/// The program has already had access to its scratch space, so a path there may be a symlink or
/// already exist. One of the call's small files is then not written, which harms only the program.
/// For an input, that is an error.
pub fn activate(
    config: &SlotConfig,
    sandbox: &CallSandbox,
    disk: &mut Disk,
    streams: Option<&mut Streams>,
) -> io::Result<()> {
    let (
        Activate {
            files,
            inputs,
            markers,
        },
        fds,
    ) = wire::receive(&config.socket)?;
    if let Some(markers) = markers {
        if scratch::has(&sandbox.scratch, markers.unfit.as_ref()) {
            return Err(io::Error::other("the program has declined the call"));
        }
        // Its working folder may be a cover, and must not vanish while it is still starting.
        if !sandbox.covers.is_empty() && !scratch::has(&sandbox.scratch, markers.waiting.as_ref()) {
            wire::send(&config.socket, &Report::TooEarly, &[])?;
            return Err(io::Error::other("the program is not waiting yet"));
        }
    }
    let mut fds = fds.into_iter();
    if !inputs.is_empty() {
        let contents = File::from(next_fd(&mut fds)?);
        disk.expect_inputs(&inputs)?;
        for header in &inputs {
            inputs::write(sandbox, header, &contents)?;
        }
    }
    for (path, content) in files {
        let path = Path::new(&path)
            .strip_prefix(&sandbox.root)
            .map_err(io::Error::other)?;
        let _ =
            scratch::create(&sandbox.scratch, path).and_then(|mut file| file.write_all(&content));
    }
    if !sandbox.covers.is_empty() {
        sandbox.covers.remove()?;
        disk.restart();
    }
    if let Some(streams) = streams {
        streams.set_input(next_fd(&mut fds)?);
    }
    wire::send(&config.socket, &Report::Activated, &[])
}
