//! `sandbox init`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::output::{eprint_line, print_line};
use crate::author::init::{self, Language};
use crate::base::text::shell_word;
use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox init ./word-count
  sandbox init ./word-count --language node";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Init {
    /// The skill's folder, whose name becomes its id
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// What its program is written in
    #[arg(long, visible_alias = "lang", default_value = "python")]
    language: Language,
}

impl Init {
    pub fn main(self) -> Result<(), Failure> {
        for name in init::init(&self.folder, self.language)? {
            print_line(&format!("wrote {}", self.folder.join(name).display()));
        }
        let is_path = super::target::is_path(&self.folder);
        let folder = Path::new(if is_path { "" } else { "." }).join(&self.folder);
        eprint_line(&format!(
            "Try: sandbox test {}",
            shell_word(&folder.to_string_lossy())
        ));
        Ok(())
    }
}
