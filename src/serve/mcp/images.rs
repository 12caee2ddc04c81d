//! The images that a call has written into its workspace.

use std::sync::Arc;

use rmcp::model::ContentBlock;

use super::context::{Context, memory};
use super::{answer_memory, media};
use crate::base::sync::offload;
use crate::result::{CallResult, Change};
use crate::serve::server::Server;

/// How many files are opened, at most.
const MAX_TRIED: usize = 16;
const MAX_BYTES: u64 = media::MAX_MODEL_BYTES as u64;
const ENDINGS: [&str; 5] = [".png", ".jpg", ".jpeg", ".gif", ".webp"];

pub struct Image {
    pub path: String,
    pub block: ContentBlock,
}

/// The first few. They are read from the record of the call's changes, because others can change the workspace itself.
pub async fn written(server: &Arc<Server>, result: &CallResult, context: &Context) -> Vec<Image> {
    let changed = result.changes.iter().flat_map(|changes| &changes.files);
    let mut paths = Vec::new();
    for file in changed.filter(|file| file.change != Change::Deleted) {
        let name = file.path.to_ascii_lowercase();
        if paths.len() < MAX_TRIED && ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            paths.push(file.path.clone());
        }
    }
    let mut images = Vec::new();
    for path in paths {
        let reading = memory(context).part();
        reading
            .grow_for_work(answer_memory::for_media(MAX_BYTES))
            .await;
        let server = Arc::clone(server);
        let id = result.execution_id.clone();
        let read = offload(move || {
            let workspace = server.workspace()?;
            let content = workspace.read_changed(&server.state_folder, &id, &path, MAX_BYTES)?;
            let block = media::image_for_model(&content)?;
            Some((content.len() as u64, Image { path, block }))
        });
        let Some((size, image)) = read.await else {
            continue;
        };
        drop(reading);
        answer_memory::reserve(context, answer_memory::for_media(size)).await;
        images.push(image);
        if images.len() == media::MAX_MODEL_IMAGES {
            break;
        }
    }
    images
}
