//! Finds and masks a call's secrets in files of any size.

use std::io::{self, Read, Write};

use crate::base::mask::Mask;

const CHUNK: u64 = 1 << 20;

pub fn are_in(mask: &Mask, mut file: impl Read) -> io::Result<bool> {
    let mut buffer = Vec::new();
    while mask.max_length() > 0 && file.by_ref().take(CHUNK).read_to_end(&mut buffer)? > 0 {
        if mask.is_in(&buffer) {
            return Ok(true);
        }
        buffer.drain(..buffer.len().saturating_sub(mask.max_length()));
    }
    Ok(false)
}

pub fn copy_masked(mask: &Mask, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = Vec::new();
    while from.by_ref().take(CHUNK).read_to_end(&mut buffer)? > 0 {
        to.write_all(&mask.take_masked(&mut buffer))?;
    }
    to.write_all(&buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_across_two_chunks_is_masked() {
        let mut mask = Mask::default();
        mask.add("s3cr3t-value");
        let padding = "x".repeat(CHUNK as usize - 5);
        let text = format!("{padding}s3cr3t-value.");
        assert!(!are_in(&mask, padding.as_bytes()).unwrap());
        assert!(are_in(&mask, text.as_bytes()).unwrap());
        let mut masked = Vec::new();
        copy_masked(&mask, text.as_bytes(), &mut masked).unwrap();
        assert!(masked == format!("{padding}************.").as_bytes());
    }
}
