//! `sandbox search` and `sandbox catalog`.

use std::path::PathBuf;

use clap::Args;

use super::output::{eprint_line, print, warn};
use super::table::{self, or_dash};
use super::target::TokenFlag;
use crate::base::{progress, text};
use crate::manifest::folder::find_manifests;
use crate::result::Failure;
use crate::search::catalog::{self, Format};
use crate::search::{Searcher, folders};
use crate::serve::manifests_under;

const EXAMPLES: &str = r#"Examples:
  sandbox search "will it rain in Oslo"
  sandbox search "will it rain in Oslo" --folder ./skills
  sandbox search --setup                 Rank by meaning too, with all-MiniLM-L6-v2
  sandbox search --setup sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Search {
    /// What is wanted, in any words
    #[arg(required_unless_present = "setup")]
    query: Vec<String>,
    /// Search this skill's folder, or folder of skills, too; may be repeated
    #[arg(long, value_name = "DIR", conflicts_with = "setup")]
    folder: Vec<PathBuf>,
    /// How many hits [default: 5 if the best is a sure match, else 8]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Get an embedding model from Hugging Face or a folder, and embed every skill
    #[arg(long, value_name = "MODEL|DIR", conflicts_with_all = ["query", "top"])]
    setup: Option<Option<String>>,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox catalog > SKILLS.md\n  sandbox catalog ./skills --format anthropic > tools.json"
)]
pub struct Catalog {
    /// Skills to describe beside the published ones: each a skill's folder, or a folder of those
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "markdown")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
}

pub fn searcher() -> Searcher {
    Searcher::new(progress::count("Embedding skills", 0))
}

/// The manifests that a server of `folders` would load. A folder with none is an error.
fn manifests(folders: &[PathBuf]) -> Result<Vec<PathBuf>, Failure> {
    let mut all = Vec::new();
    for folder in folders {
        match manifests_under(folder) {
            none if none.is_empty() => all.extend(find_manifests(folder)?),
            found => all.extend(found),
        }
    }
    Ok(all)
}

impl Search {
    pub fn main(self) -> Result<(), Failure> {
        if let Some(source) = &self.setup {
            let (model, skills) = self
                .token
                .with_session(|session| searcher().set_up(session, source.as_deref()))?;
            eprint_line(&format!(
                "Search now uses {model}, and has a vector for each of {skills} skills."
            ));
            return Ok(());
        }
        let manifests = manifests(&self.folder)?;
        let mut warnings = Vec::new();
        let found = self.token.with_session(|session| {
            folders::offer(session, &manifests, &mut warnings);
            searcher().search(session, 0, &self.query.join(" "), self.top)
        })?;
        for warning in warnings.iter().chain(&found.warning) {
            warn(warning);
        }
        let short = |words: &Option<String>| {
            or_dash(
                words
                    .as_ref()
                    .and_then(|words| Some(text::shorten(words.lines().next()?, 70))),
            )
        };
        table::list(
            self.json,
            &found.hits,
            ["SKILL", "SCORE", "DESCRIPTION", "BOUNDARY"],
            |hit| {
                [
                    hit.skill_id.clone(),
                    format!("{:.2}", hit.score),
                    short(&hit.description),
                    short(&hit.boundary),
                ]
            },
        )?;
        eprint_line(&match (&found.model, &found.warning) {
            (Some(model), _) => format!("The ranking is semantic, with {model}."),
            (None, None) => "The ranking is lexical. `sandbox search --setup` adds a model.".into(),
            (None, Some(_)) => return Ok(()),
        });
        Ok(())
    }
}

impl Catalog {
    pub fn main(self) -> Result<(), Failure> {
        let format = if self.json { Format::Json } else { self.format };
        let manifests = manifests(&self.folders)?;
        let mut warnings = Vec::new();
        let written = self
            .token
            .with_session(|session| catalog::write(session, &manifests, format, &mut warnings))?;
        for warning in &warnings {
            warn(warning);
        }
        print(&written);
        Ok(())
    }
}
