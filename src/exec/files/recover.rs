//! Gives a duplicate the content of the files that its first call saved under `--out`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use super::out_folder::Delivered;
use crate::base::digest::sha256;
use crate::base::sync::offload;
use crate::result::OutputFile;

/// Reads back each of `files` that has only a path. One that is no longer there as it was is left out, with a warning.
pub async fn recover(files: Vec<OutputFile>) -> Delivered {
    if files.iter().all(|file| file.base64.is_some()) {
        return Delivered {
            files,
            warnings: Vec::new(),
        };
    }
    offload(move || {
        let mut delivered = Delivered::default();
        for file in files {
            match (&file.base64, &file.path) {
                (None, Some(path)) => match read(path, &file) {
                    Some(content) => delivered.files.push(OutputFile { masked: file.masked, ..OutputFile::new(file.name, &content, file.executable) }),
                    None => delivered.warnings.push(format!(
                        "{:?} cannot be delivered: the first call saved it as {path:?}, which has changed or gone since; to make it again, use a new key or wait out the dedupe window",
                        file.name
                    )),
                },
                _ => delivered.files.push(file),
            }
        }
        delivered
    })
    .await
}

fn read(path: &str, file: &OutputFile) -> Option<Vec<u8>> {
    let mut options = File::options();
    let opened = options
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path);
    let mut content = Vec::new();
    opened
        .ok()?
        .take(file.size + 1)
        .read_to_end(&mut content)
        .ok()?;
    (sha256(&content) == file.sha256).then_some(content)
}
