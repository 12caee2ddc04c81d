//! Answers one MCP client's requests, on either transport.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse,
    ReadResourceResult, Resource, ResourceContents, ServerCapabilities, ServerConfig,
    SubscriptionFilter,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use uuid::Uuid;

use super::confirm::{self, Answer};
use super::message::Arguments;
use super::{answer_memory, search_tools, tools};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::memory::Reservation;
use crate::base::sync::offload_if_large;
use crate::base::text;
use crate::pipeline::Request;
use crate::pipeline::dispatch::trace_parent;
use crate::pipeline::memory::result_length;
use crate::policy::access::{Caller, Credential};
use crate::registry::card::Card;
use crate::registry::tool;
use crate::result::{CallResult, Code, Failure};
use crate::serve::memory::LISTING_BYTES;
use crate::serve::server::Server;

/// How many tools or resources one response lists.
const PAGE_SIZE: usize = 500;
/// How often the task that sends change notifications checks that its client is still connected.
const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_secs(30);

type Context = RequestContext<RoleServer>;

/// Which tools a client is shown.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolMode {
    PerSkill,
    /// One tool that searches the skills, and one that calls a skill.
    Search,
}

pub struct Handler {
    server: Arc<Server>,
    tool_mode: ToolMode,
    /// Over stdio, the credential of every request. Over HTTP it is `None`: the middleware authenticates each request.
    credential: Option<Credential>,
    out: Option<PathBuf>,
    /// Whether the task that sends change notifications has been started.
    is_notifying: AtomicBool,
}

impl Handler {
    pub fn new(
        server: &Arc<Server>,
        tool_mode: ToolMode,
        credential: Option<Credential>,
        out: Option<PathBuf>,
    ) -> Self {
        Self {
            server: Arc::clone(server),
            tool_mode,
            credential,
            out,
            is_notifying: AtomicBool::new(false),
        }
    }

    async fn caller(&self, context: &Context) -> Result<Caller, ErrorData> {
        match &self.credential {
            Some(credential) => self
                .server
                .sign_in(credential.clone())
                .await
                .map_err(internal_error),
            None => extension(context, "caller"),
        }
    }

    /// The items that `describe` gives for the skills after the page's cursor, and the next page's cursor.
    async fn page<T: Send + 'static>(
        &self,
        page: Option<PaginatedRequestParams>,
        context: &Context,
        describe: fn(&AdminSession, &Listing) -> Option<T>,
    ) -> Result<(Vec<T>, Option<String>), ErrorData> {
        let after = page.and_then(|page| page.cursor).unwrap_or_default();
        let caller = self.caller(context).await?;
        memory(context).grow_for_work(LISTING_BYTES).await;
        let listed = self.server.with_session(caller, move |session| {
            let mut rest = session.list(false)?;
            rest.retain(|listing| listing.skill_id > after);
            let next = (rest.len() > PAGE_SIZE).then(|| rest[PAGE_SIZE - 1].skill_id.clone());
            let items = rest
                .iter()
                .take(PAGE_SIZE)
                .filter_map(|listing| describe(session, listing));
            Ok((items.collect(), next))
        });
        listed.await.map_err(internal_error)
    }

    /// The id of the skill whose tool is called `name`. If there is none it is `name`, which the pipeline will refuse.
    async fn skill_id_of(&self, caller: &Caller, name: &str) -> Result<String, ErrorData> {
        if let Some(id) = tool::plain_id(name) {
            return Ok(id);
        }
        let listings = self
            .server
            .with_session(caller.clone(), |session| session.list(false))
            .await
            .map_err(internal_error)?;
        Ok(listings
            .into_iter()
            .map(|listing| listing.skill_id)
            .find(|id| tool::name(id) == name)
            .unwrap_or_else(|| name.into()))
    }

    /// `None` if the caller has no skill with this id.
    async fn card_of(&self, caller: &Caller, id: &str) -> Result<Option<Card>, ErrorData> {
        let name = id.to_owned().try_into().ok();
        let card = self.server.with_session(caller.clone(), move |session| {
            Ok(name.and_then(|name| session.card(&session.find(&name).ok()?).ok()))
        });
        card.await.map_err(internal_error)
    }

    /// With `--out`, each call's files get a folder of their own, which is removed if it stays empty.
    async fn call_skill(&self, id: &str, request: Request, context: &Context) -> CallResult {
        let out = self
            .out
            .as_ref()
            .map(|out| out.join(Uuid::now_v7().to_string()));
        let request = Request {
            out: out.clone(),
            ..request
        };
        let result = self.server.call(id.into(), request, &context.ct).await;
        if let Some(out) = out {
            let _ = std::fs::remove_dir(out);
        }
        result
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder()
            .enable_tools()
            .enable_tool_list_changed()
            .enable_resources()
            .enable_resources_list_changed();
        ServerConfig::new(capabilities.build())
            .with_server_info(Implementation::new("sandbox", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        page: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        if self.tool_mode == ToolMode::Search {
            return Ok(ListToolsResult {
                tools: search_tools::definitions(),
                ..Default::default()
            });
        }
        let (tools, next_cursor) = self
            .page(page, &context, |session, listing| {
                Some(tools::tool(listing, &session.card(listing).ok()?))
            })
            .await?;
        Ok(ListToolsResult {
            tools,
            next_cursor,
            ..Default::default()
        })
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let caller = self.caller(&context).await?;
        let arguments: Arguments = extension(&context, "arguments")?;
        let size = arguments.0.len();
        let parent = parent_span(&context);
        let (id, input) = match (self.tool_mode, &*call.name) {
            (ToolMode::PerSkill, name) => (self.skill_id_of(&caller, name).await?, None),
            (ToolMode::Search, search_tools::SEARCH) => {
                return Ok(
                    search_tools::search(&self.server, caller, arguments, parent)
                        .await
                        .into(),
                );
            }
            (ToolMode::Search, search_tools::CALL) => {
                let arguments = arguments.clone();
                match offload_if_large(size, move || search_tools::parse_call(&arguments)).await {
                    Ok((name, input)) => (name, Some(input)),
                    Err(failure) => return Ok(search_tools::refusal(failure).into()),
                }
            }
            (ToolMode::Search, _) => return Err(unknown_tool(&call.name)),
        };
        let card = self.card_of(&caller, &id).await?;
        let input = match input {
            Some(input) => input,
            None if card.as_ref().is_some_and(Card::is_wrapped) => {
                offload_if_large(size, move || tools::unwrap_input(arguments)).await
            }
            None => arguments.0,
        };
        let request = Request {
            credential: Credential::Known(caller),
            confirm: confirm::is_given(&call, &id, &input, &context),
            canary: http_header(&context, "x-skill-canary")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
            parent,
            input: input.clone(),
            memory: memory(&context),
            ..Request::default()
        };
        let mut result = self.call_skill(&id, request.clone(), &context).await;
        if result.is_any(&[Code::CONFIRMATION_REQUIRED]) && !result.effect.has_started() {
            match confirm::ask(&call, &id, &input, &context).await {
                Answer::Yes => result = self.call_skill(&id, request.confirm(), &context).await,
                Answer::No(why) => result.error = result.error.map(|failure| failure.suggest(why)),
                Answer::Pending(question) => return Ok(question.into()),
            }
        } else if result.is_any(&[Code::SKILL_NOT_FOUND]) && card.is_none() {
            if self.tool_mode == ToolMode::PerSkill {
                return Err(unknown_tool(&call.name));
            }
            result.error = result
                .error
                .map(|failure| failure.suggest(format!("Use {}.", search_tools::SEARCH)));
        }
        let is_in_session = http_header(&context, "mcp-session-id").is_some();
        answer_memory::reserve(&memory(&context), &result, is_in_session).await;
        Ok(tool_result(result, card).await.into())
    }

    async fn list_resources(
        &self,
        page: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListResourcesResult, ErrorData> {
        let resource = |session: &AdminSession, listing: &Listing| {
            let id = &listing.skill_id;
            let size = session.instructions(listing)?.len() as u64;
            let resource =
                Resource::new(format!("skill://{id}/SKILL.md"), format!("{id}/SKILL.md"))
                    .with_size(size)
                    .with_mime_type("text/markdown");
            Some(resource.with_description(format!("How to use the tool {}", tool::name(id))))
        };
        let (resources, next_cursor) = self.page(page, &context, resource).await?;
        Ok(ListResourcesResult {
            resources,
            next_cursor,
            ..Default::default()
        })
    }

    async fn read_resource(
        &self,
        params: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let id = params
            .uri
            .strip_prefix("skill://")
            .and_then(|rest| rest.strip_suffix("/SKILL.md"));
        let name = id.and_then(|id| id.to_owned().try_into().ok());
        let text = self
            .server
            .with_session(self.caller(&context).await?, move |session| {
                Ok(name.and_then(|name| session.instructions(&session.find(&name).ok()?)))
            });
        let text = text
            .await
            .map_err(internal_error)?
            .ok_or_else(|| ErrorData::resource_not_found("there is no such resource", None))?;
        Ok(ReadResourceResult::new(vec![
            ResourceContents::text(text, params.uri).with_mime_type("text/markdown"),
        ])
        .into())
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    /// Sends change notifications to a client of protocol revision 2026-07-28, which subscribes to them.
    async fn listen(&self, subscription: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = self.server.skills_generation.subscribe();
        loop {
            tokio::select! {
                () = subscription.cancelled() => return Ok(()),
                () = self.server.closing.cancelled() => return Ok(()),
                _ = changes.changed() => {}
            }
            // The sink refuses a kind of notification that the client did not ask for.
            let _ = subscription.sink().notify_tool_list_changed().await;
            let _ = subscription.sink().notify_resource_list_changed().await;
        }
    }

    /// Starts sending change notifications to a client of an earlier revision, which does not subscribe.
    async fn on_initialized(
        &self,
        NotificationContext { peer, .. }: NotificationContext<RoleServer>,
    ) {
        if self.is_notifying.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut changes = self.server.skills_generation.subscribe();
        tokio::spawn(async move {
            while !peer.is_transport_closed() {
                if let Ok(Ok(())) =
                    tokio::time::timeout(DISCONNECT_POLL_INTERVAL, changes.changed()).await
                {
                    let _ = peer.notify_tool_list_changed().await;
                    let _ = peer.notify_resource_list_changed().await;
                }
            }
        });
    }
}

/// What the transport has attached to the request.
fn extension<T: Clone + Send + Sync + 'static>(
    context: &Context,
    name: &str,
) -> Result<T, ErrorData> {
    let over_http = || context.extensions.get::<Parts>()?.extensions.get::<T>();
    let found = context.extensions.get::<T>().or_else(over_http).cloned();
    found.ok_or_else(|| ErrorData::internal_error(format!("the request has no {name}"), None))
}

/// `None` if the header is missing, or the request came over stdio.
fn http_header<'a>(context: &'a Context, name: &str) -> Option<&'a str> {
    context
        .extensions
        .get::<Parts>()?
        .headers
        .get(name)?
        .to_str()
        .ok()
}

/// What the request holds of the server's memory budget. Over stdio that is nothing yet, and a call reserves its own.
fn memory(context: &Context) -> Reservation {
    extension(context, "memory").unwrap_or_default()
}

/// The caller's trace id and span id, from the request's `_meta` or else from its HTTP header.
fn parent_span(context: &Context) -> Option<(String, String)> {
    let in_meta = context
        .meta
        .get("traceparent")
        .and_then(|parent| parent.as_str());
    in_meta
        .or(http_header(context, "traceparent"))
        .and_then(trace_parent)
}

/// Converting a result reads and encodes its files, so large ones are done off the async threads.
async fn tool_result(result: CallResult, card: Option<Card>) -> CallToolResult {
    let bytes: u64 = result.files.iter().map(|file| file.size).sum();
    let bytes = bytes as usize + result_length(&result);
    offload_if_large(bytes, move || tools::result(result, card.as_ref())).await
}

fn unknown_tool(name: &str) -> ErrorData {
    let message = format!("there is no tool called {:?}", text::shorten(name, 100));
    ErrorData::invalid_params(message, None)
}

fn internal_error(failure: Failure) -> ErrorData {
    ErrorData::internal_error(failure.to_string(), None)
}
