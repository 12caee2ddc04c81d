//! A skill's folder as a tar archive. An archive may be hostile, so unpacking accepts only what a published folder may
//! hold, and never writes through a link.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, EntryType, Header};

use super::snapshot::{Kind, MAX_BYTES, MAX_PATH, Snapshot};
use crate::base::units::Unit;
use crate::manifest::folder::MAX_ENTRIES;

/// The most bytes of headers between two files. The `tar` crate holds a long name in memory.
const MAX_HEADER_BYTES: u64 = 16 << 10;

/// The mode of unpacked files. One that is not executable loses the execute bits.
#[derive(Clone, Copy)]
pub enum Modes {
    #[cfg(feature = "postgres")]
    ReadOnly = 0o555,
    Writable = 0o755,
}

/// The archive has no times and no owners, so the same files always give the same bytes. `extra` is the name and
/// the content of one more file.
pub fn pack(snapshot: &Snapshot, extra: Option<(&str, &[u8])>, to: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(to);
    if let Some((name, content)) = extra {
        let mut header = header(EntryType::Regular, 0o644, content.len() as u64);
        archive.append_data(&mut header, name, content)?;
    }
    for (path, kind) in &snapshot.entries {
        let (entry, mode, size) = match kind {
            Kind::Folder => (EntryType::Directory, 0o755, 0),
            Kind::Link(_) => (EntryType::Symlink, 0o777, 0),
            Kind::File { size, executable } => (
                EntryType::Regular,
                if *executable { 0o755 } else { 0o644 },
                *size,
            ),
        };
        let mut header = header(entry, mode, size);
        match kind {
            Kind::Folder => archive.append_data(&mut header, path, io::empty())?,
            // The `tar` crate would normalize a target given as a path, which would change the folder's digest.
            Kind::Link(target) => {
                archive
                    .append_pax_extensions([("linkpath", target.as_os_str().as_encoded_bytes())])?;
                archive.append_data(&mut header, path, io::empty())?;
            }
            // A file that has shrunk meanwhile is padded, so that it does not shift the entries after it.
            Kind::File { .. } => archive.append_data(
                &mut header,
                path,
                snapshot.folder.file(path)?.chain(io::repeat(0)).take(size),
            )?,
        }
    }
    archive.into_inner().map(drop)
}

fn header(entry: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[cfg(feature = "postgres")]
pub fn pack_folder(path: &Path, to: impl Write) -> io::Result<()> {
    pack(
        &Snapshot::scan(&crate::manifest::folder::Folder::open(path)?, &[])?,
        None,
        to,
    )
}

/// Creates the folder `to`, and waits for the disk. Its parent must be a folder that nobody else can write. After an
/// error, part of `to` may be left.
pub fn unpack(from: impl Read, to: &Path, modes: Modes) -> io::Result<()> {
    let remaining = Cell::new(MAX_HEADER_BYTES);
    let mut bytes = 0u64;
    let mut archive = Archive::new(LimitedReader(from, &remaining));
    let mut folders = HashSet::from([PathBuf::new()]);
    let refuse = |path: &Path, why: &str| {
        Err(io::Error::other(format!(
            "{:?} {why}",
            crate::base::text::shorten(&path.to_string_lossy(), 200)
        )))
    };
    fs::create_dir(to)?;
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let path = PathBuf::from_iter(
            entry
                .path()?
                .components()
                .filter(|part| *part != Component::CurDir),
        );
        let kind = entry.header().entry_type();
        let destination = to.join(&path);
        bytes = bytes.saturating_add(entry.size());
        if !path
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
            || path.as_os_str().len() > MAX_PATH
            || path.iter().any(|name| name == ".git")
        {
            return refuse(&path, "is no path within a skill's folder");
        }
        // This fails if an earlier entry made a link or a file with a parent folder's name.
        for folder in Vec::from_iter(path.ancestors().skip(usize::from(!kind.is_dir())))
            .into_iter()
            .rev()
        {
            if folders.insert(folder.into()) {
                fs::create_dir(to.join(folder)).or_else(|error| {
                    refuse(folder, &format!("cannot be made a folder: {error}"))
                })?;
            }
        }
        if bytes > MAX_BYTES || count >= MAX_ENTRIES || folders.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!(
                "it holds more than {} or {MAX_ENTRIES} files",
                Unit::Size.show(MAX_BYTES)
            )));
        }
        remaining.set(entry.size() + MAX_HEADER_BYTES);
        match kind {
            EntryType::Directory | EntryType::XGlobalHeader => {}
            EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), destination)?,
            EntryType::Regular => {
                let mode = modes as u32
                    & if entry.header().mode()? & 0o100 == 0 {
                        0o666
                    } else {
                        0o777
                    };
                let mut file = File::options()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(destination)?;
                io::copy(&mut entry, &mut file).and_then(|_| file.sync_all())?;
            }
            _ => return refuse(&path, "is not a file, a folder or a symlink"),
        }
    }
    folders
        .iter()
        .try_for_each(|folder| File::open(to.join(folder))?.sync_all())
}

/// A reader that fails once it has read more bytes than the cell allows.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(read as u64);
        self.1
            .set(left.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(read)
    }
}

#[cfg(all(test, feature = "postgres"))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::store::package::snapshot;

    #[test]
    fn a_folder_comes_back_with_its_digest() {
        let place = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| place.path().join(name));
        let mut bytes = Vec::new();
        let deep = from.join("é".repeat(100)).join("empty");
        fs::create_dir_all(&deep).unwrap();
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o700)
            .open(deep.with_file_name("run"))
            .unwrap()
            .write_all(b"x")
            .unwrap();
        symlink(format!(".//{}/./b/", "a".repeat(200)), from.join("link")).unwrap();
        pack_folder(&from, &mut bytes).unwrap();
        unpack(&bytes[..], &to, Modes::ReadOnly).unwrap();
        assert_eq!(
            snapshot::digest(&from).unwrap(),
            snapshot::digest(&to).unwrap()
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default() })]

        /// Each path and each link stays within the test's own folder, however it is followed.
        #[test]
        fn no_archive_writes_outside_its_folder(entries in prop::collection::vec(("[0125]", "(\\./)?(a|b|a/b|a/x|\\.\\./x|ROOT/x)", "\\.\\.|\\.\\./x|ROOT|ROOT/x|a"), 1..4)) {
            let place = tempfile::tempdir().unwrap();
            let root = place.path().join("1/2/3");
            let mut archive = Builder::new(Vec::new());
            fs::create_dir_all(&root).unwrap();
            fs::write(root.join("x"), "old").unwrap();
            for (kind, path, target) in entries {
                let [path, target] = [path, target].map(|path| path.replace("ROOT", root.to_str().unwrap()));
                let mut header = Header::new_gnu();
                archive.append_pax_extensions([("path", path.as_bytes()), ("linkpath", target.as_bytes())]).unwrap();
                header.set_entry_type(EntryType::new(kind.as_bytes()[0]));
                header.set_mode(0o644);
                header.set_size(3);
                archive.append_data(&mut header, "short", &b"new"[..]).unwrap();
            }
            let _ = unpack(&archive.into_inner().unwrap()[..], &root.join("to"), Modes::Writable);
            prop_assert_eq!((fs::read_dir(&root).unwrap().count(), fs::read_to_string(root.join("x")).unwrap()), (2, "old".into()));
        }
    }
}
