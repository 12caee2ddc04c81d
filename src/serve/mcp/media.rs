//! Images and sounds, which a tool's result carries as such.

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::ContentBlock;

/// The most that a program is sent as an image or a sound.
pub const MAX_BYTES: usize = 8 << 20;
/// Models' APIs take 5 MB of base64 for an image, and a larger one fails the whole request.
pub const MAX_MODEL_BYTES: usize = 3_750_000;
/// How many images of one call a model is shown.
pub const MAX_MODEL_IMAGES: usize = 4;

/// Recognizes the image and sound formats that models read, by their first bytes.
pub fn kind(content: &[u8]) -> Option<&'static str> {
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

pub fn block(content: &[u8]) -> Option<ContentBlock> {
    if content.len() > MAX_BYTES {
        return None;
    }
    let kind = kind(content)?;
    let data = BASE64_STANDARD.encode(content);
    Some(if kind.starts_with("image") {
        ContentBlock::image(data, kind)
    } else {
        ContentBlock::audio(data, kind)
    })
}

/// An image that goes to a model, unless it is too large or was cut short. Either would fail the model's request.
pub fn image_for_model(content: &[u8]) -> Option<ContentBlock> {
    let is_whole = match kind(content)? {
        "image/png" => content.ends_with(b"IEND\xae\x42\x60\x82"),
        // Cameras append data of their own.
        "image/jpeg" => memchr::memmem::rfind(content, b"\xff\xd9").is_some(),
        "image/gif" => content.ends_with(b"\0;"),
        "image/webp" => content[4..8] == (content.len() as u32 - 8).to_le_bytes(),
        _ => false,
    };
    if !is_whole || content.len() > MAX_MODEL_BYTES {
        return None;
    }
    block(content)
}
