//! `sandbox pack`.

use std::io::{self, BufRead, BufWriter, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use sandbox_runner::Runner;

use super::output::print_line;
use super::prompt;
use crate::base::text;
use crate::bundle::{self, SigningKey, signature};
use crate::config::home::Home;
use crate::config::secrets;
use crate::exec::{self, Host};
use crate::manifest::folder::Folder;
use crate::result::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  sandbox pack ./meter --key ~/.ssh/id_ed25519 --out meter-1.1.0.skill
  sandbox publish meter-1.1.0.skill

No grant goes with it. A key's passphrase is asked for, or read from stdin.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Pack {
    /// A skill's folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The private SSH key to sign it with
    #[arg(long, value_name = "SSH_KEY")]
    key: PathBuf,
    /// The bundle to write, whose name ends in .skill
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl Pack {
    pub fn main(self) -> Result<(), Failure> {
        let out = &self.out;
        let unwritable = |error: io::Error| {
            Code::INVALID_CONFIG.because(format!("cannot write {}: {error}", out.display()))
        };
        if !text::has_extension(out, &["skill"]) {
            return Err(unwritable(io::Error::other(
                "a bundle's name ends in .skill",
            )));
        }
        let folder = Folder::open(&self.folder).map_err(|error| {
            Code::SKILL_NOT_FOUND.because(format!(
                "cannot open the folder {}: {error}",
                self.folder.display()
            ))
        })?;
        let names = signature::names_in(&folder)?;
        let key = signing_key(&self.key)?;

        let beside = std::path::absolute(out)
            .map_err(unwritable)?
            .with_file_name("");
        let mut draft = tempfile::Builder::new();
        let draft = draft
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(beside);
        let draft = draft.map_err(unwritable)?;
        // The bundle may be written into the very folder, beside those of earlier versions.
        let earlier = std::fs::read_dir(&folder.path)
            .into_iter()
            .flatten()
            .flatten();
        let mut skip = Vec::from_iter(
            earlier
                .map(|entry| entry.path())
                .filter(|path| bundle::is_bundle(path)),
        );
        skip.extend([draft.path(), out].map(exec::resolve));
        skip.extend(private_folders());
        let mut file = BufWriter::new(draft.as_file());
        bundle::pack(&folder, &skip, Some(&key), &mut file)?;
        file.flush()
            .and_then(|()| draft.as_file().sync_all())
            .map_err(unwritable)?;
        drop(file);
        draft
            .persist(out)
            .map_err(|error| unwritable(error.error))?;
        print_line(&format!(
            "Packed and signed {} in {}",
            names.join(", "),
            out.display()
        ));
        Ok(())
    }
}

pub fn signing_key(path: &Path) -> Result<SigningKey, Failure> {
    SigningKey::read(path, || {
        let mut line = Vec::new();
        if io::stdin().is_terminal() {
            line = prompt::hidden_line(&format!(
                "Type the passphrase of {}, and press Enter.",
                path.display()
            ))?;
        } else if io::stdin().lock().read_until(b'\n', &mut line)? == 0 {
            return Err(io::Error::other("it has a passphrase, and stdin gave none"));
        }
        secrets::decode(&line)
            .map_err(|reason| io::Error::other(format!("the passphrase {reason}")))
    })
}

/// The canonical paths of the sandbox's own folders, which never go into a bundle.
pub fn private_folders() -> Vec<PathBuf> {
    let folders = Host::new(Runner::new(), Home::find()).private_folders();
    folders.iter().map(|path| exec::resolve(path)).collect()
}
