//! `sandbox import`.

use std::path::PathBuf;

use clap::Args;

use super::output::{eprint_line, warn};
use super::table;
use crate::author::import;
use crate::base::text::{shell_word, shorten};
use crate::result::Failure;

const EXAMPLES: &str = r#"Examples:
  sandbox import ./citations
  sandbox exec ./citations/format.skill.toml --file files=refs.bib --out tidy \
      --input '{"args": ["/in/refs.bib", "--output", "/out/refs.bib"]}'

It runs none of the skill's code, and overwrites nothing."#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Import {
    /// A folder with a SKILL.md
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Begin each id with this, to part two skills of one name
    #[arg(long)]
    prefix: Option<String>,
}

impl Import {
    pub fn main(self) -> Result<(), Failure> {
        let mut warnings = Vec::new();
        let imported = import::import(&self.folder, self.prefix.as_deref(), &mut warnings);
        for warning in warnings {
            warn(&warning);
        }
        let import::Import { manifests, helpers } = imported?;
        if !helpers.is_empty() {
            let names: Vec<_> = helpers.iter().map(|path| path.to_string_lossy()).collect();
            eprint_line(&format!(
                "sandbox: taken for helpers, with no manifest: {}",
                shorten(&names.join(", "), 500)
            ));
        }
        let path = |manifest: &import::Imported| {
            self.folder
                .join(&manifest.file)
                .to_string_lossy()
                .into_owned()
        };
        let Some(first) = manifests.first() else {
            eprint_line(&format!(
                "sandbox: {} has no entry script, so there is nothing to run",
                self.folder.display()
            ));
            return Ok(());
        };
        let rows = manifests.iter().map(|manifest| match &manifest.new_id {
            Some(id) => ["wrote".into(), path(manifest), id.to_string()],
            None => [
                "kept".into(),
                path(manifest),
                "(it exists; delete it to have it written again)".into(),
            ],
        });
        table::print(rows);
        eprint_line(&format!(
            r#"Try: sandbox exec {} --input '{{"args": ["--help"]}}'"#,
            shell_word(&path(first))
        ));
        Ok(())
    }
}
