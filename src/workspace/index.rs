//! What a private copy holds, as of its last refresh. It is a cache, which each call reads and writes whole.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::tree::Stamp;
use crate::base::clock;

#[derive(Debug, Default, PartialEq)]
pub struct Index(pub HashMap<OsString, Copied>);

#[derive(Debug, PartialEq)]
pub struct Copied {
    /// The workspace's entry, as it was copied.
    pub original: Stamp,
    pub copy: Stamp,
    /// Whether the copy has only a placeholder, which cannot be opened.
    pub is_withheld: bool,
    /// For git's index, the digest of what is staged.
    pub staged: Option<String>,
}

/// A copy is never flushed to the disk, so its index is good for one boot only.
fn header() -> Vec<u8> {
    format!("sandbox index 1 {}\n", clock::boot_id()).into()
}

impl Index {
    /// Serde would take longer for the paths, byte by byte, than the walks do.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = header();
        bytes.reserve(self.0.len() * 160);
        bytes.extend_from_slice(&(self.0.len() as u32).to_le_bytes());
        for (path, copied) in &self.0 {
            for text in [
                path.as_bytes(),
                copied.staged.as_deref().unwrap_or_default().as_bytes(),
            ] {
                bytes.extend_from_slice(&(text.len() as u32).to_le_bytes());
                bytes.extend_from_slice(text);
            }
            for stamp in [&copied.original, &copied.copy] {
                bytes.extend_from_slice(&stamp.mode.to_le_bytes());
                bytes.extend_from_slice(&stamp.owner.0.to_le_bytes());
                bytes.extend_from_slice(&stamp.owner.1.to_le_bytes());
                bytes.extend_from_slice(&stamp.size.to_le_bytes());
                bytes.extend_from_slice(&stamp.inode.to_le_bytes());
                bytes.extend_from_slice(&stamp.modified.to_le_bytes());
                bytes.extend_from_slice(&stamp.changed.to_le_bytes());
            }
            bytes.push(copied.is_withheld.into());
        }
        bytes
    }

    /// `None` if it is cut short, or from another boot.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(&header()[..])?);
        let count = u32::from_le_bytes(reader.array()?) as usize;
        let mut entries = HashMap::with_capacity(count.min(bytes.len() / 64));
        for _ in 0..count {
            let path = OsStr::from_bytes(reader.text()?).to_owned();
            let staged = reader.text()?;
            let copied = Copied {
                staged: (!staged.is_empty()).then(|| String::from_utf8_lossy(staged).into()),
                original: reader.stamp()?,
                copy: reader.stamp()?,
                is_withheld: reader.array()? == [1],
            };
            entries.insert(path, copied);
        }
        Some(Self(entries))
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_le_bytes(self.array()?);
        self.0.split_off(..length as usize)
    }

    fn stamp(&mut self) -> Option<Stamp> {
        Some(Stamp {
            mode: u32::from_le_bytes(self.array()?),
            owner: (
                u32::from_le_bytes(self.array()?),
                u32::from_le_bytes(self.array()?),
            ),
            size: u64::from_le_bytes(self.array()?),
            inode: u64::from_le_bytes(self.array()?),
            modified: i64::from_le_bytes(self.array()?),
            changed: i64::from_le_bytes(self.array()?),
        })
    }
}
