//! Files as the blocks of a tool's result.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{ContentBlock, Resource, ResourceContents};
use serde_json::{Value, json};
use url::Url;

use super::context::Client;
use super::kept::{Kept, Owner};
use super::{links, media};
use crate::base::text;
use crate::result::OutputFile;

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
    image_count: usize,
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
            if file.size <= media::MAX_BYTES as u64 {
                let content = kept.read(owner, uri.as_str()).unwrap_or_default();
                let media = self.media(&content, client);
                self.blocks.extend(media);
            }
            self.blocks.push(link(uri.as_str()));
            listed["uri"] = uri.as_str().into();
        } else if let Some(content) = file.content() {
            let uri = links::to_output(call_id, &format!("files/{}", file.name));
            let is_kept = kept.keep(owner, &uri, &content);
            if is_kept {
                listed["uri"] = uri.as_str().into();
            }
            let block = match self.media(&content, client) {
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

    fn media(&mut self, content: &[u8], client: Client) -> Option<ContentBlock> {
        let is_image = media::kind(content)?.starts_with("image");
        if client == Client::Other || !is_image {
            return media::block(content);
        } else if self.image_count == media::MAX_MODEL_IMAGES {
            return None;
        }
        media::image_for_model(content).inspect(|_| self.image_count += 1)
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
    let text_type = if text::has_extension(&uri, &["md"]) {
        "text/markdown"
    } else {
        "text/plain"
    };
    match String::from_utf8(content) {
        Ok(text) => ResourceContents::text(text, uri).with_mime_type(text_type),
        Err(binary) => {
            let kind = media::kind(binary.as_bytes()).unwrap_or("application/octet-stream");
            ResourceContents::blob(BASE64_STANDARD.encode(binary.as_bytes()), uri)
                .with_mime_type(kind)
        }
    }
}
