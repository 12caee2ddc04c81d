//! Files as the blocks of a tool's result.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{ContentBlock, Resource, ResourceContents};
use serde_json::{Value, json};
use url::Url;

use super::context::Client;
use super::kept::{Kept, Owner};
use super::links;
use crate::result::OutputFile;

/// An image or a sound is sent as such up to this size.
const MAX_MEDIA_BYTES: usize = 8 << 20;
/// An agent's model is shown this much of a call's text files. It gets links to the rest.
const AGENT_TEXT_BYTES: usize = 16 << 10;

/// A call's output files, as they go into its answer.
#[derive(Default)]
pub struct Attached {
    pub blocks: Vec<ContentBlock>,
    /// Each one's name, size and link.
    pub listed: Vec<Value>,
    /// How much text is embedded so far.
    text_bytes: usize,
}

impl Attached {
    /// An image or a sound is sent as such. A saved file gets a link, and any other is embedded. This blocks.
    pub fn add(
        &mut self,
        file: &OutputFile,
        call_id: &str,
        kept: &Kept,
        owner: &Owner,
        client: Client,
    ) {
        let saved = file.path.as_ref();
        let saved = saved.and_then(|path| Some((path, Url::from_file_path(path).ok()?)));
        let link = |uri: &str| {
            ContentBlock::resource_link(Resource::new(uri, &file.name).with_size(file.size))
        };
        let mut listed = json!({"name": file.name, "size": file.size});
        if let Some((path, uri)) = saved {
            kept.note_saved(
                owner,
                uri.as_str(),
                path.into(),
                file.size,
                file.sha256.clone(),
            );
            if file.size <= MAX_MEDIA_BYTES as u64 {
                let content = kept.read(owner, uri.as_str()).unwrap_or_default();
                self.blocks.extend(media(&content));
            }
            self.blocks.push(link(uri.as_str()));
            listed["uri"] = uri.as_str().into();
        } else if let Some(content) = file.content() {
            let uri = links::to_output(call_id, &format!("files/{}", file.name));
            let is_kept = kept.keep(owner, &uri, &content);
            if is_kept {
                listed["uri"] = uri.as_str().into();
            }
            let block = match media(&content) {
                Some(media) => media,
                None if is_kept && client == Client::Agent && !self.fits_agent(&content) => {
                    link(&uri)
                }
                None => ContentBlock::resource(contents(content, uri)),
            };
            self.blocks.push(block);
        }
        self.listed.push(listed);
    }

    fn fits_agent(&mut self, content: &[u8]) -> bool {
        let fits =
            self.text_bytes + content.len() <= AGENT_TEXT_BYTES && str::from_utf8(content).is_ok();
        if fits {
            self.text_bytes += content.len();
        }
        fits
    }
}

/// As text if it is UTF-8, and otherwise in base64.
pub fn contents(content: Vec<u8>, uri: String) -> ResourceContents {
    let text_type = if uri.ends_with(".md") {
        "text/markdown"
    } else {
        "text/plain"
    };
    match String::from_utf8(content) {
        Ok(text) => ResourceContents::text(text, uri).with_mime_type(text_type),
        Err(binary) => {
            let kind = media_type(binary.as_bytes()).unwrap_or("application/octet-stream");
            ResourceContents::blob(BASE64_STANDARD.encode(binary.as_bytes()), uri)
                .with_mime_type(kind)
        }
    }
}

pub fn media(content: &[u8]) -> Option<ContentBlock> {
    let kind = media_type(content).filter(|_| content.len() <= MAX_MEDIA_BYTES)?;
    let block = if kind.starts_with("image") {
        ContentBlock::image
    } else {
        ContentBlock::audio
    };
    Some(block(BASE64_STANDARD.encode(content), kind))
}

/// Recognizes the image and sound formats that models read, by their first bytes.
fn media_type(content: &[u8]) -> Option<&'static str> {
    let is_riff = |form: &[u8]| content.starts_with(b"RIFF") && content.get(8..12) == Some(form);
    Some(match content {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'I', b'D', b'3', 2..=4, ..] => "audio/mpeg",
        _ if is_riff(b"WEBP") => "image/webp",
        _ if is_riff(b"WAVE") => "audio/wav",
        _ => return None,
    })
}
