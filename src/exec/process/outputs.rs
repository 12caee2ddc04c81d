//! Collects the files that a skill left in its output folder: regular files only, bounded in count and size.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandbox_runner::{Entry, Node, Scratch, View};

use super::{verdict, view};
use crate::base::limits::{Limit, Limits};
use crate::base::mask::Mask;
use crate::base::sync::offload;
use crate::base::text;
use crate::exec::attempt::Attempt;
use crate::exec::files::name::is_valid_name;
use crate::exec::files::out_folder::Delivered;
use crate::result::{Code, Failure, OutputFile};

const MAX_PATH: usize = 1024;
/// How many skipped entries get a warning of their own. The rest are only counted.
const MAX_WARNINGS: usize = 10;

/// Reads the files, with secrets masked. If they break a limit, none comes back. `stdout` is the size of the program's
/// stdout, which shares the `output` limit with them.
pub async fn collect(
    attempt: &Attempt<'_>,
    view: &View,
    scratch: &Arc<Scratch>,
    stdout: usize,
    mask: Mask,
) -> Result<Delivered, Failure> {
    let skill = attempt.skill;
    let mut scan = Scan {
        scratch,
        view,
        limits: &skill.granted.limits,
        files: BTreeMap::new(),
        left_out: Vec::new(),
        entries: 0,
        bytes: 0,
    };
    scan.walk(Path::new(view::OUT), "")?;
    if view.get(Path::new(view::CWD)).is_some() {
        scan.walk(Path::new(view::CWD), "")?;
    }
    scan.check_size(stdout, attempt.has_out_folder)?;
    attempt.footprint.make_room_for_files(scan.bytes).await;
    let Scan {
        files, left_out, ..
    } = scan;
    if files.is_empty() && left_out.is_empty() {
        return Ok(Delivered::default());
    }
    let scratch = Arc::clone(scratch);
    Ok(offload(move || read_all(files, left_out, &scratch, &mask)).await)
}

fn read_all(
    files: BTreeMap<String, PathBuf>,
    mut left_out: Vec<String>,
    scratch: &Scratch,
    mask: &Mask,
) -> Delivered {
    let mut delivered = Delivered::default();
    for (name, path) in files {
        match scratch
            .open(&path)
            .and_then(|file| read(&name, file, mask, &mut left_out))
        {
            Ok(file) => delivered.files.push(file),
            Err(error) => left_out.push(left_out_warning(&path, &error.to_string())),
        }
    }
    let more = left_out.len().saturating_sub(MAX_WARNINGS);
    delivered.warnings.extend(
        left_out
            .iter()
            .take(MAX_WARNINGS)
            .map(|warning| mask.text(warning)),
    );
    if more > 0 {
        delivered
            .warnings
            .push(format!("{more} more files were left out or masked"));
    }
    delivered
}

fn left_out_warning(path: &Path, reason: &str) -> String {
    let path = path.to_string_lossy();
    format!("{:?} was left out: {reason}", text::shorten(&path, 200))
}

/// Finds the output files and checks their limits, before any content is read.
struct Scan<'a> {
    scratch: &'a Scratch,
    view: &'a View,
    limits: &'a Limits,
    /// Each file's relative name, and its path in the sandbox.
    files: BTreeMap<String, PathBuf>,
    left_out: Vec<String>,
    entries: u64,
    /// The sum of the files' lengths. For a sparse or hard-linked file, the length is more than the scratch space it
    /// used.
    bytes: u64,
}

impl Scan<'_> {
    fn walk(&mut self, folder: &Path, prefix: &str) -> Result<(), Failure> {
        let listed = self.scratch.list(folder);
        let listed = listed.inspect_err(|error| self.leave_out(folder, &error.to_string()));
        for (name, kind) in listed.unwrap_or_default() {
            let path = folder.join(&name);
            // The entries that mirror the skill's own folder are not output, and neither is Python's cache of them.
            match (kind, self.view.get(&path)) {
                (Entry::Folder, _) if name == "__pycache__" && path.starts_with(view::CWD) => {
                    continue;
                }
                (Entry::Link, Some(Node::Link(_))) => continue,
                (Entry::Folder, Some(Node::Scratch)) => {}
                _ => self.entries += 1,
            }
            if self.entries > self.limits.amount(Limit::OutputFiles) {
                return Err(verdict::limit_exceeded(
                    Code::OUTPUT_LIMIT,
                    Limit::OutputFiles,
                    self.limits,
                    "left more than",
                    " files and folders",
                ));
            }
            let name = name
                .to_str()
                .filter(|name| is_valid_name(name))
                .map(|name| format!("{prefix}{name}"));
            match (kind, name) {
                (_, None) => self.leave_out(&path, "its name is not printable UTF-8"),
                (_, Some(name)) if name.len() > MAX_PATH => {
                    self.leave_out(&path, "its path is too long")
                }
                (Entry::Link, _) => self.leave_out(&path, "it is a symlink"),
                (Entry::Special, _) => self.leave_out(&path, "it is not a regular file"),
                (Entry::Folder, Some(name)) => self.walk(&path, &format!("{name}/"))?,
                (Entry::File, Some(name)) => self.add(name, path),
            }
        }
        Ok(())
    }

    fn add(&mut self, name: String, path: PathBuf) {
        match self.scratch.open(&path).and_then(|file| file.metadata()) {
            Err(error) => self.leave_out(&path, &error.to_string()),
            Ok(_) if self.files.contains_key(&name) => {
                self.leave_out(&path, "a file in $SKILL_OUT has its name")
            }
            Ok(metadata) => {
                self.bytes = self.bytes.saturating_add(metadata.len());
                self.files.insert(name, path);
            }
        }
    }

    fn leave_out(&mut self, path: &Path, reason: &str) {
        self.left_out.push(left_out_warning(path, reason));
    }

    fn check_size(&self, stdout: usize, to_folder: bool) -> Result<(), Failure> {
        let limits = self.limits;
        if to_folder && self.bytes > limits.amount(Limit::Disk) {
            Err(verdict::limit_exceeded(
                Code::DISK_LIMIT,
                Limit::Disk,
                limits,
                "left more than",
                " in files",
            ))
        } else if !to_folder
            && self.bytes.saturating_add(stdout as u64) > limits.amount(Limit::Output)
        {
            let failure = verdict::limit_exceeded(
                Code::OUTPUT_LIMIT,
                Limit::Output,
                limits,
                "gave more than",
                " in stdout and files",
            );
            Err(failure.suggest(
                "Pass --out DIR to have the files written there, or raise the limit with --output.",
            ))
        } else {
            Ok(())
        }
    }
}

fn read(
    name: &str,
    mut file: File,
    mask: &Mask,
    warnings: &mut Vec<String>,
) -> io::Result<OutputFile> {
    let executable = file.metadata()?.mode() & 0o100 != 0;
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    let masked = mask.is_in(&content);
    if masked {
        content = mask.bytes(&content);
        warnings.push(format!("a secret was masked in the file {name:?}"));
    }
    Ok(OutputFile {
        masked,
        ..OutputFile::new(mask.text(name), &content, executable)
    })
}
