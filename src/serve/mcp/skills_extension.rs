//! The Skills extension, `io.modelcontextprotocol/skills`: each added skill's front matter, and a digest of each of its
//! files. A client reads the files as resources.

use rmcp::model::{Skill, SkillResource, SkillResources};

use super::links;
use super::resources::folder_uri;
use super::skill_files::{INSTRUCTIONS, SkillFiles};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::author::import::skill_md::front_matter;
use crate::base::digest::sha256;

/// Each file on a page is read for its digest.
pub const PAGE_SIZE: usize = 100;
/// The extension lets a client refuse a skill that is larger than this.
const MAX_FILES: usize = 512;
const MAX_BYTES: u64 = 16 << 20;

/// `None` for a skill that the extension cannot describe: one that was not added, is too large, or has front matter that
/// breaks the format. This blocks.
pub fn entry(session: &AdminSession, listing: &Listing) -> Option<Skill> {
    listing
        .added()
        .filter(|added| added.name == listing.skill_id)?;
    let files = SkillFiles::of(session, listing).ok()?;
    let instructions = files.open(INSTRUCTIONS).ok()?.read().ok()?;
    let front_matter = front_matter(&instructions)?;
    let folder = folder_uri(&listing.skill_id, front_matter["name"].as_str()?);

    let mut resources = Vec::new();
    let mut total = 0;
    for path in files.paths() {
        // A link to a folder is among the paths, and is no file.
        let Ok(file) = files.open(&path) else {
            continue;
        };
        let size = file.size;
        total += size;
        if total > MAX_BYTES || resources.len() == MAX_FILES {
            return None;
        }
        let digest = format!("sha256:{}", sha256(file.read().ok()?));
        let uri = folder.clone() + &links::escape(&path);
        resources.push(SkillResource::new(uri, digest, size));
    }
    let skill = Skill::new(
        folder + INSTRUCTIONS,
        serde_json::from_value(front_matter).ok()?,
        SkillResources::Files(resources),
    );
    skill.validate().is_ok().then_some(skill)
}
