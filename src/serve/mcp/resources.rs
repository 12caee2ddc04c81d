//! Resources: skills' files, and the outputs that answers link to.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rmcp::ErrorData;
use rmcp::model::{Resource, ResourceContents};

use super::context::{Context, internal_error, memory};
use super::endpoint::Endpoint;
use super::instructions::one_line;
use super::kept::Owner;
use super::skill_files::{self, INSTRUCTIONS, SkillFiles};
use super::{answer_memory, excerpt, files, links};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::memory::Reservation;
use crate::base::sync::offload;
use crate::base::text;
use crate::policy::access::Caller;
use crate::registry::tool;

const SCHEME: &str = "skill://";
/// Begins the host of an address whose first folder is not a part of the path. No id has this character.
const RENAMED: char = '~';
const MAX_DESCRIPTION_BYTES: usize = 200;

/// The address of a skill's folder. The Skills extension wants its last part to be the name in `SKILL.md`, which the id
/// need not be.
pub fn folder_uri(id: &str, name: &str) -> String {
    if id == name {
        format!("{SCHEME}{id}/")
    } else {
        format!(
            "{SCHEME}{RENAMED}{id}/{}/",
            links::escape(name).replace('/', "%2F")
        )
    }
}

/// The skill's id, and the path in its folder.
pub fn parse_uri(uri: &str) -> Option<(String, String)> {
    let (host, path) = uri.strip_prefix(SCHEME)?.split_once('/')?;
    let (id, path) = match host.strip_prefix(RENAMED) {
        Some(id) => (id, path.split_once('/')?.1),
        None => (host, path),
    };
    let path = percent_decode_str(path).decode_utf8().ok()?;
    Some((id.into(), path.into()))
}

/// The skill's `SKILL.md`, if it has one. This blocks.
pub fn describe(session: &AdminSession, listing: &Listing) -> Option<Resource> {
    let id = &listing.skill_id;
    let description = match (listing.added(), &listing.description) {
        (Some(_), Some(own)) => text::shorten(&one_line(own), MAX_DESCRIPTION_BYTES).into(),
        _ => format!("How to use the tool {}", tool::name(id)),
    };
    let size = session.instructions(listing)?.len() as u64;
    let uri = folder_uri(id, id) + INSTRUCTIONS;
    let resource = Resource::new(uri, format!("{id}/{INSTRUCTIONS}"));
    Some(
        resource
            .with_size(size)
            .with_mime_type("text/markdown")
            .with_description(description),
    )
}

pub async fn read(
    endpoint: &Arc<Endpoint>,
    caller: Caller,
    uri: String,
    context: &Context,
) -> Result<ResourceContents, ErrorData> {
    if links::is_link(&uri) {
        return read_link(endpoint, &caller, uri, context).await;
    }
    let missing = || ErrorData::resource_not_found("there is no such resource", None);
    let (id, path) = parse_uri(&uri).ok_or_else(missing)?;
    let opened = endpoint.server.with_session(caller, move |session| {
        let open = |listing: Listing| {
            let file = SkillFiles::of(session, &listing).ok()?.open(&path).ok()?;
            Some((file, listing.added().is_some()))
        };
        Ok(skill_files::find(session, &id).ok().and_then(open))
    });
    let (file, is_added) = opened.await.map_err(internal_error)?.ok_or_else(missing)?;
    answer_memory::reserve(context, answer_memory::for_file(file.size)).await;
    let contents = offload(move || {
        let mut content = file.read().ok()?;
        // A client checks an added skill's files against their digests, so those go as they are.
        if !is_added {
            content = text::decode(&content).ok()?.into_owned().into();
        }
        Some(files::contents(content, uri))
    });
    contents.await.ok_or_else(missing)
}

/// With `?offset=N`, it gives one part of a text, and says where the next begins.
async fn read_link(
    endpoint: &Arc<Endpoint>,
    caller: &Caller,
    uri: String,
    context: &Context,
) -> Result<ResourceContents, ErrorData> {
    let (link, offset) = match uri.split_once("?offset=") {
        Some((link, offset)) => (link.to_owned(), Some(offset.parse::<usize>())),
        None => (uri.clone(), None),
    };
    let shown = if offset.is_some() {
        excerpt::PART_BYTES
    } else {
        usize::MAX
    };
    let content = read_kept(endpoint, caller, &link, shown, context).await;
    let (content, _reading) =
        content.map_err(|reason| ErrorData::resource_not_found(reason, None))?;
    offload(move || {
        let Some(offset) = offset else {
            return Ok(files::contents(content, uri));
        };
        let text = String::from_utf8_lossy(&content);
        let part = offset.ok().and_then(|offset| excerpt::part(&text, offset));
        let part = part.ok_or_else(|| {
            let message = format!("the offset must be a number below {}", text.len());
            ErrorData::invalid_params(message, None)
        })?;
        let mut shown = text[part.clone()].to_owned();
        if part.end < text.len() {
            shown += &format!("\n[The rest is at {link}?offset={}]", part.end);
        }
        Ok(files::contents(shown.into(), uri))
    })
    .await
}

/// Reads an output that was kept for `caller`, once there is memory for an answer with up to `shown` bytes of it. The
/// reservation is for the whole, which is needed only until the answer is made.
pub async fn read_kept(
    endpoint: &Arc<Endpoint>,
    caller: &Caller,
    link: &str,
    shown: usize,
    context: &Context,
) -> Result<(Vec<u8>, Reservation), String> {
    let explain = |reason| format!("{:?} {reason}", text::shorten(link, 200));
    let asked = Arc::new((Arc::clone(endpoint), Owner::of(caller), link.to_owned()));
    let size = offload({
        let asked = Arc::clone(&asked);
        move || asked.0.kept.size(&asked.1, &asked.2)
    });
    let size = size.await.map_err(explain)?;
    answer_memory::reserve(context, answer_memory::for_file(size.min(shown as u64))).await;
    let reading = memory(context).part();
    reading.grow_for_work(answer_memory::for_text(size)).await;
    let content = offload(move || asked.0.kept.read(&asked.1, &asked.2));
    Ok((content.await.map_err(explain)?, reading))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_gives_back_its_skill_and_path(id in "[ab.]{1,2}", name in "[ab/~é]{1,2}", path in "[a/%2F?# é]{0,8}") {
            let uri = folder_uri(&id, &name) + &links::escape(&path);
            prop_assert_eq!(parse_uri(&uri), Some((id, path)));
        }
    }
}
