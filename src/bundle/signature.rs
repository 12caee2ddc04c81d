//! A folder's signature: a statement, and then an SSH signature of it, as `ssh-keygen -Y sign` makes one.
//!
//! The statement has a line `skill ID@VERSION` for each manifest, and then `digest HEX` of all of the other files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ssh_key::{HashAlg, LineEnding, PublicKey, SshSig};

use super::keys::{SigningKey, read_trusted};
use crate::author::id::id_segment;
use crate::author::import::{AgentSkill, SKILL_FILES};
use crate::base::text;
use crate::config::Trust;
use crate::manifest::Source;
use crate::manifest::folder::{Folder, find_manifests};
use crate::result::{Code, Failure};
use crate::store::package::snapshot::{Contents, Snapshot};

pub const FILE: &str = "sandbox.sig";
/// It keeps a signature that was made for another purpose, such as a git commit's, from counting here.
const NAMESPACE: &str = "sandbox-skill";
const ARMOR: &str = "-----BEGIN SSH SIGNATURE-----";

/// A folder whose signature is good.
pub struct Verified {
    /// The fingerprint of the key, as `ssh-keygen -l` prints it.
    pub signer: String,
    /// Each `ID@VERSION`, and the name in a `SKILL.md`.
    pub names: Vec<String>,
    pub contents: Contents,
}

impl Verified {
    /// Whether each file of `contents`, which was read again later, is one that was signed.
    pub fn covers(&self, contents: &Contents) -> bool {
        let mut files = contents.files().filter(|path| *path != FILE);
        files.all(|path| contents.get(path) == self.contents.get(path))
    }
}

/// The text of [`FILE`] for `folder`, whose other files have `digest`.
pub(super) fn sign(folder: &Folder, digest: &str, key: &SigningKey) -> Result<String, Failure> {
    let statement = statement(&names_in(folder)?, digest);
    let signature = key
        .key
        .sign(NAMESPACE, HashAlg::Sha512, statement.as_bytes());
    let armored = signature
        .and_then(|signature| signature.to_pem(LineEnding::LF))
        .map_err(|error| {
            Code::INVALID_CONFIG
                .because(format!("cannot sign with {}: {error}", key.path.display()))
                .suggest("It takes an Ed25519, ECDSA P-256 or RSA key.")
        })?;
    Ok(statement + &armored)
}

/// Checks the signature of `folder`, without the canonical paths in `skip`. Under `trust` with no keys, a folder need have
/// none, and any key will do. `shown` names the folder in a refusal.
pub fn verify(
    folder: &Folder,
    skip: &[PathBuf],
    trust: &Trust,
    shown: &str,
) -> Result<Option<Verified>, Failure> {
    let refuse = |why: &str| Code::CHANGE_REFUSED.because(format!("{shown} {why}"));
    let trusted = read_trusted(trust)?;
    let bytes = match folder.read(Path::new(FILE)) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound && trusted.is_empty() => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(refuse(
                "is not signed, and [trust] in config.toml takes only signed skills",
            )
            .suggest("To sign it: sandbox pack DIR --key SSH_KEY --out NAME.skill"));
        }
        Err(error) => {
            return Err(refuse(&format!(
                "has a {FILE} that cannot be read: {error}"
            )));
        }
    };
    let (signed, key) = open(&bytes).ok_or_else(|| refuse("has a signature that is not valid"))?;
    let signer = key.fingerprint(HashAlg::Sha256).to_string();
    if !trusted.is_empty()
        && trusted
            .iter()
            .all(|trusted| trusted.key_data() != key.key_data())
    {
        return Err(refuse(&format!(
            "is signed by the key {signer}, which is not in [trust]"
        )));
    }

    let changed = |why: &str| {
        let failure = refuse(why);
        match trusted.is_empty() {
            true => failure.suggest(format!(
                "If the change is your own, delete {FILE} from its folder."
            )),
            false => failure,
        }
    };
    let names = names_in(folder)?;
    let signed_names = Vec::from_iter(
        signed
            .lines()
            .filter_map(|line| line.strip_prefix("skill ")),
    );
    if signed_names != names {
        let signed_names = text::printable(&text::shorten(&signed_names.join(", "), 200));
        return Err(changed(&format!(
            "is signed for {signed_names}, and holds {}",
            names.join(", ")
        )));
    }
    let skip = [skip, &[folder.path.join(FILE)]].concat();
    let contents = Snapshot::scan(folder, &skip).and_then(|snapshot| snapshot.contents());
    let contents = contents.map_err(|error| refuse(&format!("cannot be read: {error}")))?;
    if signed != statement(&names, &contents.digest()) {
        return Err(changed("has been changed since it was signed"));
    }
    Ok(Some(Verified {
        signer,
        names,
        contents,
    }))
}

/// The statement in a signature's file and the key that made it, if the signature is good.
fn open(bytes: &[u8]) -> Option<(&str, PublicKey)> {
    let text = str::from_utf8(bytes).ok()?;
    let (statement, armored) = text.split_at(text.find(ARMOR)?);
    let signature = SshSig::from_pem(armored).ok()?;
    let key = PublicKey::from(signature.public_key().clone());
    key.verify(NAMESPACE, statement.as_bytes(), &signature)
        .ok()?;
    Some((statement, key))
}

fn statement(names: &[String], digest: &str) -> String {
    let skills = String::from_iter(names.iter().map(|name| format!("skill {name}\n")));
    format!("{skills}digest {digest}\n")
}

/// What a signature says that `folder` holds.
pub fn names_in(folder: &Folder) -> Result<Vec<String>, Failure> {
    let mut names = Vec::new();
    let manifests = find_manifests(&folder.path);
    if SKILL_FILES
        .iter()
        .any(|name| folder.path.join(name).exists())
    {
        let skill = AgentSkill::open(&folder.path, &folder.path, &mut Vec::new())?;
        // It would take its folder's name, which anyone can change.
        if skill
            .file
            .name
            .as_deref()
            .is_none_or(|name| id_segment(name).is_empty())
        {
            return Err(Code::INVALID_MANIFEST.because(format!(
                "a signed skill needs a `name` in its {}",
                skill.file_name
            )));
        }
        names.push(skill.name);
        if manifests.is_err() {
            return Ok(names);
        }
    }
    for path in manifests? {
        names.push(name_of(&Source::read(&path)?));
    }
    Ok(names)
}

pub fn name_of(source: &Source) -> String {
    format!("{}@{}", source.manifest.id, source.manifest.version.0)
}
