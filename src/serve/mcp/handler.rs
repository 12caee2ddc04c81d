//! Answers one MCP client's requests, on either transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, DiscoverResult, GetSkillRequestParams, GetSkillResult,
    Implementation, InitializeRequestParams, InitializeResult, ListResourcesResult,
    ListSkillsResult, ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams,
    ReadResourceResponse, ReadResourceResult, ServerCapabilities, ServerConfig, SubscriptionFilter,
};
use rmcp::service::{NotificationContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};

use super::answer::refusal;
use super::call::{Call, Via, unknown_tool};
use super::context::{Client, Context, arguments, extension, internal_error, memory, parent_span};
use super::endpoint::{Endpoint, ToolMode};
use super::pages::{Cursor, Page};
use super::shared_tools::{self, CALL, READ, RUN, SEARCH};
use super::{instructions, pages, read_skill, resources, skill_files, skills_extension, tool_list};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::sync::offload_if_large;
use crate::policy::access::{Caller, Credential};
use crate::registry::tool;
use crate::result::Failure;
use crate::search::catalog::id_of_tool;
use crate::serve::memory::LISTING_BYTES;

/// How often the task that sends change notifications checks that its client is still connected.
const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_secs(30);

pub struct Handler {
    endpoint: Arc<Endpoint>,
    /// Over stdio, the credential of every request. Over HTTP it is `None`: the middleware authenticates each request.
    credential: Option<Credential>,
    /// Whether the task that sends change notifications has been started.
    is_notifying: AtomicBool,
}

impl Handler {
    pub fn new(endpoint: &Arc<Endpoint>, credential: Option<Credential>) -> Self {
        Self {
            endpoint: Arc::clone(endpoint),
            credential,
            is_notifying: AtomicBool::new(false),
        }
    }

    async fn caller(&self, context: &Context) -> Result<Caller, ErrorData> {
        match &self.credential {
            Some(credential) => {
                let signed_in = self.endpoint.server.sign_in(credential.clone());
                signed_in.await.map_err(internal_error)
            }
            None => extension(context, "caller"),
        }
    }

    async fn with_session<T: Send + 'static>(
        &self,
        caller: &Caller,
        work: impl FnOnce(&Endpoint, &AdminSession) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, ErrorData> {
        let endpoint = Arc::clone(&self.endpoint);
        let server = &self.endpoint.server;
        let done = server.with_session(caller.clone(), move |session| work(&endpoint, session));
        done.await.map_err(internal_error)
    }

    async fn page<T: Send + 'static>(
        &self,
        params: Option<PaginatedRequestParams>,
        context: &Context,
        fill: impl FnOnce(&AdminSession, &[Listing], Cursor) -> Page<T> + Send + 'static,
    ) -> Result<Page<T>, ErrorData> {
        let caller = self.caller(context).await?;
        pages::list(&self.endpoint.server, caller, params, context, fill).await
    }

    /// A client can do without them, so a store that cannot be read now does not keep it from connecting.
    async fn instructions(&self, context: &Context) -> Option<String> {
        let caller = self.caller(context).await.ok()?;
        let listing = memory(context).part();
        listing.grow_for_work(LISTING_BYTES).await;
        let written = self.with_session(&caller, |endpoint, session| {
            let listings = session.list(false)?;
            Ok(instructions::for_caller(
                endpoint,
                &session.caller,
                &listings,
            ))
        });
        written.await.ok()?
    }

    /// Whether `name` means one of the shared tools, and not a skill's own.
    async fn is_shared(&self, caller: &Caller, name: &str) -> Result<bool, ErrorData> {
        if !shared_tools::NAMES.contains(&name) {
            return Ok(false);
        } else if self.endpoint.tool_mode == ToolMode::Search || self.endpoint.shares_tools(&[]) {
            return Ok(true);
        }
        self.with_session(caller, |endpoint, session| {
            Ok(endpoint.shares_tools(&session.list(false)?))
        })
        .await
    }

    /// The id of the skill whose tool is called `name`. If there is none it is `name`, which the pipeline will refuse.
    async fn skill_id_of(&self, caller: &Caller, name: &str) -> Result<String, ErrorData> {
        if let Some(id) = tool::plain_id(name) {
            return Ok(id);
        }
        let name = name.to_owned();
        self.with_session(caller, move |_, session| id_of_tool(session, &name))
            .await
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder()
            .enable_tools()
            .enable_tool_list_changed()
            .enable_resources()
            .enable_resources_list_changed()
            .enable_skills();
        ServerConfig::new(capabilities.build())
            .with_server_info(Implementation::new("sandbox", env!("CARGO_PKG_VERSION")))
    }

    async fn initialize(
        &self,
        request: InitializeRequestParams,
        context: Context,
    ) -> Result<InitializeResult, ErrorData> {
        context.peer.set_peer_info(request.clone());
        let mut info = self.negotiate_initialize(&request)?;
        info.instructions = self.instructions(&context).await;
        Ok(info)
    }

    async fn discover(&self, context: Context) -> Result<DiscoverResult, ErrorData> {
        let mut info = self.get_info();
        info.instructions = self.instructions(&context).await;
        let versions = self.supported_protocol_versions().into_owned();
        Ok(DiscoverResult::from_server_info(versions, info))
    }

    async fn list_tools(
        &self,
        params: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        let client = Client::of(&context);
        let endpoint = Arc::clone(&self.endpoint);
        let page = self.page(params, &context, move |session, listings, cursor| {
            tool_list::page(&endpoint, session, listings, &cursor, client)
        });
        let page = page.await?;
        Ok(ListToolsResult {
            tools: page.items,
            next_cursor: page.next_cursor,
            ..Default::default()
        })
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let endpoint = &self.endpoint;
        let caller = self.caller(&context).await?;
        let arguments = arguments(&context).await?;
        let size = arguments.0.len();
        let name = &*params.name;
        let parsed = match (self.is_shared(&caller, name).await?, name) {
            (true, SEARCH) => {
                let parent = parent_span(&context);
                let found = shared_tools::search(&endpoint.server, caller, arguments, parent);
                return Ok(found.await.into());
            }
            (true, READ) => {
                return Ok(read_skill::read(endpoint, caller, arguments, &context)
                    .await
                    .into());
            }
            (true, RUN) if endpoint.server.workspace().is_some() => {
                let parsed = offload_if_large(size, move || shared_tools::parse_run(&arguments));
                parsed.await.map(|(id, input)| (id, Via::RunCommand(input)))
            }
            (true, CALL) => {
                let parsed = offload_if_large(size, move || shared_tools::parse_call(&arguments));
                parsed.await.map(|(id, input)| (id, Via::CallSkill(input)))
            }
            (false, _) if endpoint.tool_mode == ToolMode::PerSkill => Ok((
                self.skill_id_of(&caller, name).await?,
                Via::OwnTool(arguments),
            )),
            _ => return Err(unknown_tool(name)),
        };
        let (id, via) = match parsed {
            Ok(parsed) => parsed,
            Err(failure) => return Ok(refusal(failure).into()),
        };
        let call = Call {
            endpoint,
            caller,
            params: &params,
            context: &context,
            id,
        };
        call.run(via).await
    }

    async fn list_resources(
        &self,
        params: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListResourcesResult, ErrorData> {
        let page = self.page(params, &context, |session, listings, cursor| {
            let describe = |listing: &Listing| resources::describe(session, listing);
            cursor.page(listings, usize::MAX, describe)
        });
        let page = page.await?;
        Ok(ListResourcesResult {
            resources: page.items,
            next_cursor: page.next_cursor,
            ..Default::default()
        })
    }

    async fn read_resource(
        &self,
        params: ReadResourceRequestParams,
        context: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let caller = self.caller(&context).await?;
        let contents = resources::read(&self.endpoint, caller, params.uri, &context).await?;
        Ok(ReadResourceResult::new(vec![contents]).into())
    }

    async fn list_skills(
        &self,
        params: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListSkillsResult, ErrorData> {
        let page = self.page(params, &context, |session, listings, cursor| {
            let describe = |listing: &Listing| skills_extension::entry(session, listing);
            cursor.page(listings, skills_extension::PAGE_SIZE, describe)
        });
        let page = page.await?;
        Ok(ListSkillsResult {
            skills: page.items,
            next_cursor: page.next_cursor,
            ..Default::default()
        })
    }

    async fn get_skill(
        &self,
        params: GetSkillRequestParams,
        context: Context,
    ) -> Result<GetSkillResult, ErrorData> {
        let caller = self.caller(&context).await?;
        let found = self.with_session(&caller, move |_, session| {
            let (id, _) = resources::parse_uri(&params.uri).unwrap_or_default();
            let listing = skill_files::find(session, &id).ok();
            let skill = listing.and_then(|listing| skills_extension::entry(session, &listing));
            Ok(skill.filter(|skill| skill.uri == params.uri))
        });
        let missing = || ErrorData::invalid_params("there is no such skill", None);
        found.await?.map(GetSkillResult::new).ok_or_else(missing)
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    /// Sends change notifications to a client of protocol revision 2026-07-28, which subscribes to them.
    async fn listen(&self, subscription: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = self.endpoint.server.skills_generation.subscribe();
        loop {
            tokio::select! {
                () = subscription.cancelled() => return Ok(()),
                () = self.endpoint.server.closing.cancelled() => return Ok(()),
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
        let mut changes = self.endpoint.server.skills_generation.subscribe();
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
