//! SHA-256 digests, as lower-case hex. Most are stored, so what goes into one must not change.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

const CHUNK: usize = 64 << 10;

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A digest that is given its bytes piece by piece.
#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(bytes);
    }

    /// Adds one entry of a folder. Each field ends with a NUL, which no path can hold.
    pub fn add_entry(&mut self, fields: &[&[u8]]) {
        for field in fields {
            self.add(field);
            self.add([0]);
        }
    }

    /// Adds the next chunk of `file`. Returns false at its end.
    pub fn add_chunk(&mut self, file: &mut impl Read) -> io::Result<bool> {
        let mut chunk = [0; CHUNK];
        let length = file.read(&mut chunk)?;
        self.add(&chunk[..length]);
        Ok(length > 0)
    }

    pub fn add_file(&mut self, mut file: impl Read) -> io::Result<()> {
        while self.add_chunk(&mut file)? {}
        Ok(())
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finalize())
    }
}
