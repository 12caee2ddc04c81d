//! The tool `read_skill`: a skill's file or a call's kept output, as a model can take it.

use std::borrow::Cow;
use std::io::ErrorKind;
use std::sync::Arc;

use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::Value;

use super::answer::refusal;
use super::context::Context;
use super::endpoint::Endpoint;
use super::message::Arguments;
use super::shared_tools::{self, SEARCH, unreadable, whole_number};
use super::skill_files::{self, INSTRUCTIONS, Opened, SkillFiles};
use super::{answer_memory, excerpt, links, media, resources, skill_guide};
use crate::admin::AdminSession;
use crate::base::sync::{offload, offload_if_large};
use crate::base::text;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};

const FORM: &str = r#"{"skill_id": "ID", "path": "...", "offset": 0}"#;
const LISTING_BYTES: usize = 16 << 10;
/// A model may write a path as its commands have it.
const PREFIXES: [&str; 4] = ["$SKILL_DIR", "${SKILL_DIR}", "/skill/", "./"];

struct Asked {
    skill_id: String,
    path: String,
    offset: usize,
}

enum Found {
    /// With the guide, if the file is an added skill's `SKILL.md`.
    File(Opened, Option<String>),
    /// The list of a folder's files, or the guide to a skill that has no `SKILL.md`.
    Text(String),
}

pub async fn read(
    endpoint: &Arc<Endpoint>,
    caller: Caller,
    arguments: Arguments,
    context: &Context,
) -> CallToolResult {
    let blocks = async {
        let asked = offload_if_large(arguments.0.len(), move || Asked::parse(&arguments)).await?;
        let offset = asked.offset;
        if links::is_link(&asked.path) {
            // Only the start of an output can be an image.
            let shown = if offset == 0 {
                media::MAX_MODEL_BYTES
            } else {
                excerpt::PART_BYTES
            };
            let content =
                resources::read_kept(endpoint, &caller, &asked.path, shown, context).await;
            let (content, _reading) =
                content.map_err(|reason| Code::BAD_REQUEST.because(reason))?;
            return offload(move || show(&content, offset)).await;
        }
        let shared = Arc::clone(endpoint);
        let found = endpoint
            .server
            .with_session(caller, move |session| asked.find(&shared, session));
        let (file, guide) = match found.await? {
            Found::File(file, guide) => (file, guide),
            Found::Text(text) => return Ok(vec![ContentBlock::text(text)]),
        };
        answer_memory::reserve(context, answer_memory::for_file(file.size)).await;
        let mut blocks = offload(move || {
            let content = file.read();
            let content = content.map_err(|error| Code::INTERNAL.because(error.to_string()))?;
            show(&content, offset)
        })
        .await?;
        blocks.extend(guide.map(ContentBlock::text));
        Ok(blocks)
    };
    blocks.await.map_or_else(refusal, CallToolResult::success)
}

impl Asked {
    fn parse(arguments: &Arguments) -> Result<Self, Failure> {
        let arguments = arguments.parse().map_err(unreadable)?;
        let wrong = |message| Code::BAD_REQUEST.because(message);
        let path = match &arguments["path"] {
            Value::Null => "",
            Value::String(path) => path,
            _ => return Err(wrong("path must be text")),
        };
        let offset = match &arguments["offset"] {
            Value::Null => 0,
            given => whole_number(given).ok_or_else(|| wrong("offset must be a whole number"))?,
        };
        let skill_id = if links::is_link(path) {
            String::new()
        } else {
            shared_tools::skill_id(&arguments, &["path", "offset"], FORM)?
        };
        Ok(Self {
            skill_id,
            path: if path.is_empty() { INSTRUCTIONS } else { path }.into(),
            offset,
        })
    }

    fn find(&self, endpoint: &Endpoint, session: &AdminSession) -> Result<Found, Failure> {
        let mut listing = skill_files::find(session, &self.skill_id).map_err(|failure| {
            if failure.is(Code::SKILL_NOT_FOUND) {
                failure.suggest(format!("Use {SEARCH}."))
            } else {
                failure
            }
        })?;
        // A script's files are its skill's.
        if let Some(added) = listing
            .added()
            .filter(|added| added.name != listing.skill_id)
        {
            listing = skill_files::find(session, &added.name)?;
        }
        let files = SkillFiles::of(session, &listing)?;
        let path = PREFIXES.iter().fold(self.path.as_str(), |path, prefix| {
            let rest = path.strip_prefix(prefix);
            rest.map_or(path, |rest| rest.trim_start_matches('/'))
        });
        let error = match files.open(path) {
            Ok(file) if path == INSTRUCTIONS && self.offset == 0 && listing.added().is_some() => {
                let guide = skill_guide::write(endpoint, session, &listing, &files.paths())?;
                return Ok(Found::File(file, Some(guide)));
            }
            Ok(file) => return Ok(Found::File(file, None)),
            Err(error) => error,
        };
        let id = &listing.skill_id;
        let quoted = text::shorten(path, 200);
        if listing.added().is_none() {
            let message = format!("{id} is not an added skill, and has no {quoted:?} to read");
            return Err(Code::BAD_REQUEST
                .because(message)
                .suggest(format!("{SEARCH} gives its description and its input.")));
        }
        let paths = files.paths();
        if path == INSTRUCTIONS && error.kind() == ErrorKind::NotFound {
            return skill_guide::write(endpoint, session, &listing, &paths).map(Found::Text);
        }
        let folder = format!("{}/", path.trim_end_matches('/'));
        let is_inside =
            |path: &&String| path.starts_with(&folder) || matches!(&*folder, "/" | "./");
        let inside = Vec::from_iter(paths.iter().filter(is_inside).cloned());
        if !inside.is_empty() {
            let list = skill_guide::list(&inside, LISTING_BYTES);
            return Ok(Found::Text(format!("That folder holds:{list}")));
        }
        let message = if error.kind() == ErrorKind::NotFound {
            let near = text::did_you_mean(path, paths.iter().map(String::as_str));
            format!("{id} has no file {quoted:?}{near}")
        } else {
            format!("cannot read {quoted:?} of {id}: {error}")
        };
        Err(Code::BAD_REQUEST
            .because(message)
            .suggest("The path \".\" lists its files."))
    }
}

/// An image as such, or the part of a text that begins at `offset`.
fn show(content: &[u8], offset: usize) -> Result<Vec<ContentBlock>, Failure> {
    if offset == 0
        && let Some(image) = media::image_for_model(content)
    {
        return Ok(vec![image]);
    }
    let text = as_text(content).ok_or_else(|| {
        let size = content.len();
        Code::BAD_REQUEST
            .because(format!(
                "the file has {size} bytes, and is neither text nor an image that can be shown"
            ))
            .suggest("A script or a command can read it.")
    })?;
    let total = text.len();
    let part = excerpt::part(&text, offset).ok_or_else(|| {
        Code::BAD_REQUEST.because(format!("the offset is past the end, which is at {total}"))
    })?;
    let shown = match &text[part.clone()] {
        blank if blank.trim().is_empty() => "[There is nothing here but white space.]",
        shown => shown,
    };
    let mut blocks = vec![ContentBlock::text(shown)];
    if part.end < total {
        blocks.push(ContentBlock::text(format!(
            "[That was bytes {} to {end} of {total}. For the rest, call again with the offset {end}.]",
            part.start,
            end = part.end,
        )));
    }
    Ok(blocks)
}

/// Text in an old encoding is still worth reading.
fn as_text(content: &[u8]) -> Option<Cow<'_, str>> {
    match text::decode(content) {
        Ok(text) => Some(text),
        Err(_) => (!content.contains(&0)).then(|| String::from_utf8_lossy(content)),
    }
}
