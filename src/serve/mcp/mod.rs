//! The Model Context Protocol, over stdio and Streamable HTTP. Each skill is a tool, and its
//! `SKILL.md` a resource.

mod confirm;
mod finder;
pub mod sessions;
mod tools;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::http::request::Parts;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, JsonObject, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse,
    ReadResourceResult, Resource, ResourceContents, ServerCapabilities, ServerConfig,
    SubscriptionFilter,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use uuid::Uuid;

use super::Gateway;
use crate::admin::AdminSession;
use crate::admin::catalogue::Listing;
use crate::pipeline::Request;
use crate::pipeline::dispatch::trace_parent;
use crate::policy::access::{Caller, Credential};
use crate::registry::tool;
use crate::result::{CallResult, Code, Failure};
use confirm::Answer;

/// How many tools or resources one answer lists.
const PAGE: usize = 500;
/// How often a session that is told of changes looks whether its client is still there.
const LOOK: Duration = Duration::from_secs(30);

type Context = RequestContext<RoleServer>;

/// The tools that a client is shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    /// One for each skill.
    Each,
    /// One that searches, and one that calls.
    Search,
}

pub struct Mcp {
    gateway: Arc<Gateway>,
    /// Over stdio, that of every request. Over HTTP each has been authenticated.
    credential: Option<Credential>,
    out: Option<PathBuf>,
    /// Whether a task tells its client of changes.
    announces: AtomicBool,
}

/// Returns when the client has gone, or a signal has come and the calls have ended.
pub async fn over_stdio(
    gateway: Arc<Gateway>,
    credential: Credential,
    out: Option<PathBuf>,
) -> Result<(), Failure> {
    gateway.sign_in(credential.clone()).await?;
    let (stdin, stdout) = rmcp::transport::stdio();
    let transport =
        AsyncRwTransport::new_server(stdin, stdout).with_max_line_length(2 * Request::MAX_INPUT);
    let mcp = Mcp::new(&gateway, Some(credential), out);
    let session = tokio::spawn(async {
        if let Ok(service) = mcp.serve(transport).await {
            let _ = service.waiting().await;
        }
    });
    tokio::select! {
        () = gateway.closing.cancelled() => {}
        _ = session => gateway.abort.cancel(),
    }
    gateway.drain().await;
    Ok(())
}

impl Mcp {
    fn new(gateway: &Arc<Gateway>, credential: Option<Credential>, out: Option<PathBuf>) -> Self {
        Self {
            gateway: Arc::clone(gateway),
            credential,
            out,
            announces: AtomicBool::new(false),
        }
    }

    async fn caller(&self, context: &Context) -> Result<Caller, ErrorData> {
        let over_http = || {
            context
                .extensions
                .get::<Parts>()?
                .extensions
                .get::<Caller>()
                .cloned()
        };
        match &self.credential {
            Some(credential) => self
                .gateway
                .sign_in(credential.clone())
                .await
                .map_err(failed),
            None => over_http()
                .ok_or_else(|| ErrorData::internal_error("the request has no caller", None)),
        }
    }

    /// What `make` makes of the skills after the cursor, and the next cursor.
    async fn page<T: Send + 'static>(
        &self,
        page: Option<PaginatedRequestParams>,
        context: &Context,
        make: fn(&AdminSession, &Listing) -> Option<T>,
    ) -> Result<(Vec<T>, Option<String>), ErrorData> {
        let after = page.and_then(|page| page.cursor).unwrap_or_default();
        let listed = self
            .gateway
            .look(self.caller(context).await?, move |session| {
                let rest = Vec::from_iter(
                    session
                        .list(false)?
                        .into_iter()
                        .filter(|listing| listing.skill_id > after),
                );
                let next = (rest.len() > PAGE).then(|| rest[PAGE - 1].skill_id.clone());
                Ok((
                    rest.iter()
                        .take(PAGE)
                        .filter_map(|listing| make(session, listing))
                        .collect(),
                    next,
                ))
            });
        listed.await.map_err(failed)
    }

    /// The id of the skill that is the tool `name`, if there is one.
    async fn id_of(&self, caller: &Caller, name: &str) -> Result<String, ErrorData> {
        if let Some(id) = tool::plain_id(name) {
            return Ok(id);
        }
        let listings = self
            .gateway
            .look(caller.clone(), |session| session.list(false))
            .await
            .map_err(failed)?;
        Ok(listings
            .into_iter()
            .map(|listing| listing.skill_id)
            .find(|id| tool::name(id) == name)
            .unwrap_or_else(|| name.into()))
    }

    /// With `--out`, each call's files get a folder of their own.
    async fn run(&self, id: &str, request: Request, context: &Context) -> CallResult {
        let out = self
            .out
            .as_ref()
            .map(|out| out.join(Uuid::now_v7().to_string()));
        let result = self
            .gateway
            .call(
                id.into(),
                Request {
                    out: out.clone(),
                    ..request
                },
                &context.ct,
            )
            .await;
        let _ = out.map(std::fs::remove_dir);
        result
    }
}

impl ServerHandler for Mcp {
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
        if self.gateway.offer == Offer::Search {
            return Ok(ListToolsResult {
                tools: finder::both(),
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
        let none = JsonObject::new();
        let arguments = call.arguments.as_ref().unwrap_or(&none);
        let headers = context
            .extensions
            .get::<Parts>()
            .map(|parts| &parts.headers);
        let header = |name| headers?.get(name)?.to_str().ok();
        let parent = context
            .meta
            .get("traceparent")
            .and_then(|parent| parent.as_str())
            .or(header("traceparent"))
            .and_then(trace_parent);
        let unknown = || {
            ErrorData::invalid_params(
                format!(
                    "there is no tool called {:?}",
                    crate::base::text::shorten(&call.name, 100)
                ),
                None,
            )
        };
        let (id, input) = match (self.gateway.offer, &*call.name) {
            (Offer::Each, name) => (self.id_of(&caller, name).await?, None),
            (Offer::Search, finder::SEARCH) => {
                return Ok(finder::search(&self.gateway, caller, arguments, parent)
                    .await
                    .into());
            }
            (Offer::Search, finder::CALL) => match finder::call(arguments) {
                Ok((name, input)) => (name, Some(input)),
                Err(failure) => return Ok(finder::refusal(failure).into()),
            },
            (Offer::Search, _) => return Err(unknown()),
        };
        let name = id.clone().try_into().ok();
        let card = self.gateway.look(caller.clone(), move |session| {
            Ok(name.and_then(|name| session.card(&session.find(&name).ok()?).ok()))
        });
        let card = card.await.map_err(failed)?;
        let input = input.unwrap_or_else(|| tools::input(card.as_ref(), arguments));
        let request = Request {
            credential: Credential::Known(caller),
            confirm: confirm::is_given(&call, &id, &input, &context),
            canary: header("x-skill-canary")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
            parent,
            ..Request::from_json(&*input)
        };
        let mut result = self.run(&id, request.clone(), &context).await;
        if result.is_any(&[Code::CONFIRMATION_REQUIRED]) && !result.effect.has_started() {
            match confirm::ask(&call, &id, &input, &context).await {
                Answer::Yes => result = self.run(&id, request.confirm(), &context).await,
                Answer::No(why) => result.error = result.error.map(|failure| failure.suggest(why)),
                Answer::Later(question) => return Ok(question.into()),
            }
        } else if result.is_any(&[Code::SKILL_NOT_FOUND]) && card.is_none() {
            let Offer::Search = self.gateway.offer else {
                return Err(unknown());
            };
            result.error = result
                .error
                .map(|failure| failure.suggest(format!("Use {}.", finder::SEARCH)));
        }
        Ok(tools::result(result, card.as_ref()).into())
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
        wanted: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let id = wanted
            .uri
            .strip_prefix("skill://")
            .and_then(|rest| rest.strip_suffix("/SKILL.md"));
        let name = id.and_then(|id| id.to_owned().try_into().ok());
        let text = self
            .gateway
            .look(self.caller(&context).await?, move |session| {
                Ok(name.and_then(|name| session.instructions(&session.find(&name).ok()?)))
            });
        let text = text
            .await
            .map_err(failed)?
            .ok_or_else(|| ErrorData::resource_not_found("there is no such resource", None))?;
        Ok(ReadResourceResult::new(vec![
            ResourceContents::text(text, wanted.uri).with_mime_type("text/markdown"),
        ])
        .into())
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    /// How a client of 2026-07-28 hears of changes.
    async fn listen(&self, subscription: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = self.gateway.changes.subscribe();
        loop {
            tokio::select! {
                () = subscription.cancelled() => return Ok(()),
                () = self.gateway.closing.cancelled() => return Ok(()),
                _ = changes.changed() => {}
            }
            // The sink refuses a kind that was not asked for.
            let _ = (
                subscription.sink().notify_tool_list_changed().await,
                subscription.sink().notify_resource_list_changed().await,
            );
        }
    }

    /// How an earlier one does.
    async fn on_initialized(
        &self,
        NotificationContext { peer, .. }: NotificationContext<RoleServer>,
    ) {
        if self.announces.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut changes = self.gateway.changes.subscribe();
        tokio::spawn(async move {
            while !peer.is_transport_closed() {
                if let Ok(Ok(())) = tokio::time::timeout(LOOK, changes.changed()).await {
                    let _ = (
                        peer.notify_tool_list_changed().await,
                        peer.notify_resource_list_changed().await,
                    );
                }
            }
        });
    }
}

fn failed(failure: Failure) -> ErrorData {
    ErrorData::internal_error(failure.to_string(), None)
}
