//! `sandbox push` and `sandbox pull`.

use std::path::PathBuf;

use clap::Args;
use sandbox_runner::Runner;

use super::output::{eprint_line, print_line};
use super::pack;
use super::runtime::runtime;
use super::target::{self, TokenFlag};
use crate::base::text;
use crate::bundle::signature;
use crate::config::home::Home;
use crate::exec::Host;
use crate::oci::Registry;
use crate::policy::Grants;
use crate::result::Failure;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox push ./weather registry.example.com/team/weather:1.3.0

It prints the reference with its digest. No grant goes with it. Credentials are those of `docker login` or Podman."
)]
pub struct Push {
    /// The path of a skill, whose whole folder is pushed, or a published id
    skill: PathBuf,
    /// REGISTRY/NAME[:TAG]; the tag is the skill's version if there is none
    #[arg(value_name = "REF")]
    reference: String,
    /// Sign it with this private SSH key
    #[arg(long, value_name = "SSH_KEY")]
    key: Option<PathBuf>,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox pull registry.example.com/team/weather:1.3.0
  sandbox pull registry.example.com/team/weather@sha256:5d41... ./vendor/weather

It prints the reference with its digest. It grants nothing, publishes nothing and runs nothing."
)]
pub struct Pull {
    /// REGISTRY/NAME, with :TAG or @DIGEST
    #[arg(value_name = "REF")]
    reference: String,
    /// The folder to make [default: the last part of NAME]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
}

impl Push {
    pub fn main(self) -> Result<(), Failure> {
        let sources = target::sources(&self.skill, &Grants::new(), &self.token)?;
        let (source, _) = sources
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?
            .swap_remove(0);
        let registry =
            Registry::new(&self.reference)?.tagged(&self.reference, &source.manifest.version.0)?;
        let key = self.key.as_deref().map(pack::signing_key).transpose()?;
        let private = pack::private_folders();
        print_line(&runtime()?.block_on(registry.push(&source.folder, &private, key.as_ref()))?);
        Ok(())
    }
}

impl Pull {
    pub fn main(self) -> Result<(), Failure> {
        let registry = Registry::new(&self.reference)?;
        let folder = PathBuf::from(".").join(self.folder.unwrap_or_else(|| registry.name().into()));
        let config = Host::new(Runner::new(), Home::find()).config()?;
        let check =
            |pulled: &_| signature::verify(pulled, &[], &config.trust, &self.reference).map(drop);
        print_line(&runtime()?.block_on(registry.pull(&folder, check))?);
        let folder = PathBuf::from_iter(folder.components());
        eprint_line(&format!(
            "It is in {0}. To see what it asks for: sandbox check {0}",
            text::shell_word(&folder.to_string_lossy())
        ));
        Ok(())
    }
}
