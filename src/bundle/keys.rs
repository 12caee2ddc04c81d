//! Reading SSH keys: the one that signs, and those that the operator trusts.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use ssh_key::{PrivateKey, PublicKey};

use crate::base::document::read_text;
use crate::config::Trust;
use crate::result::{Code, Failure};

pub struct SigningKey {
    pub(super) key: PrivateKey,
    /// Canonical.
    pub(super) path: PathBuf,
}

impl SigningKey {
    /// `ask_passphrase` is called if the key has one.
    pub fn read(
        path: &Path,
        ask_passphrase: impl FnOnce() -> io::Result<String>,
    ) -> Result<Self, Failure> {
        let unusable = |reason: &dyn Display| {
            Code::INVALID_CONFIG.because(format!("cannot sign with {}: {reason}", path.display()))
        };
        let text = read_text(path).map_err(|reason| unusable(&reason))?;
        let mut key = PrivateKey::from_openssh(text.trim()).map_err(|_| {
            unusable(&"it is not a private key in OpenSSH's format")
                .suggest("To make one: ssh-keygen -t ed25519")
        })?;
        if key.is_encrypted() {
            let passphrase = ask_passphrase().map_err(|error| unusable(&error))?;
            key = key
                .decrypt(passphrase)
                .map_err(|_| unusable(&"the passphrase is wrong"))?;
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        Ok(Self { key, path })
    }
}

/// The keys in each of the files of `[trust]`. A file that gives none is an error, and not a reason to trust everyone.
pub(super) fn read_trusted(trust: &Trust) -> Result<Vec<PublicKey>, Failure> {
    let mut keys = Vec::new();
    for path in &trust.keys {
        let unusable = |reason: String| {
            Code::INVALID_CONFIG.because(format!(
                "cannot use {} of [trust]: {reason}",
                path.0.display()
            ))
        };
        let before = keys.len();
        for (line, number) in read_text(&path.0)
            .map_err(unusable)?
            .lines()
            .map(str::trim)
            .zip(1..)
        {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let words = Vec::from_iter(line.split_whitespace().take(2));
            let key = PublicKey::from_openssh(&words.join(" "));
            keys.push(key.map_err(|_| {
                unusable(format!(
                    "line {number} is not an SSH public key, as a .pub file has it"
                ))
            })?);
        }
        if keys.len() == before {
            return Err(unusable("it holds no key".into()));
        }
    }
    Ok(keys)
}
