//! A tool call that runs a skill: from its input, through the pipeline, to its answer.

use std::sync::Arc;

use axum::body::Bytes;
use rmcp::ErrorData;
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult};
use uuid::Uuid;

use super::advice::{self, Situation, Symptoms};
use super::answer::{Answer, STDERR_BYTES, STDOUT_BYTES};
use super::confirm::{self, Answer as Reply};
use super::context::{Client, Context, http_header, internal_error, memory, parent_span};
use super::endpoint::Endpoint;
use super::kept::Owner;
use super::links::{self, Linked};
use super::message::Arguments;
use super::{answer_memory, images, progress, shared_tools, skill_files, tools};
use crate::base::sync::{offload, offload_if_large};
use crate::base::text;
use crate::exec::{Streams, Transcript};
use crate::pipeline::memory::result_length;
use crate::pipeline::{Request, Target};
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::registry::card::Card;
use crate::registry::tool;
use crate::result::{CallResult, Code, Failure, Source};

/// By which tool a skill is called, with that call's input.
pub enum Via {
    OwnTool(Arguments),
    CallSkill(Bytes),
    RunCommand(Bytes),
}

pub struct Call<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub caller: Caller,
    pub params: &'a CallToolRequestParams,
    pub context: &'a Context,
    pub id: String,
}

impl Call<'_> {
    pub async fn run(self, via: Via) -> Result<CallToolResponse, ErrorData> {
        let is_command = matches!(via, Via::RunCommand(_));
        let has_own_tool = matches!(via, Via::OwnTool(_));
        let (card, is_added) = self.look_up().await?;
        let input = match via {
            Via::OwnTool(arguments) if card.as_ref().is_some_and(Card::is_wrapped) => {
                offload_if_large(arguments.0.len(), move || tools::unwrap_input(arguments)).await
            }
            Via::CallSkill(input) if card.as_ref().is_some_and(|card| !card.takes_object()) => {
                let unwrap = move |input: Bytes| match tool::only_argument(&input) {
                    Some(part) => input.slice_ref(part),
                    None => input,
                };
                offload_if_large(input.len(), move || unwrap(input)).await
            }
            Via::OwnTool(Arguments(input)) | Via::CallSkill(input) | Via::RunCommand(input) => {
                input
            }
        };
        let (target, filled) = match self.with_linked_files(&input, card.as_ref()).await {
            Ok(filled) if is_command => (Target::Command(self.id.clone(), Grants::new()), filled),
            Ok(filled) => (Target::name(&self.id), filled),
            Err(refusal) => (Target::Refused(None, refusal), Bytes::new()),
        };
        let transcript = Arc::new(Transcript::default());
        let request = Request {
            credential: Credential::Known(self.caller.clone()),
            confirm: confirm::is_given(self.params, &self.id, &input, self.context),
            canary: http_header(self.context, "x-skill-canary")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
            parent: parent_span(self.context),
            input: filled,
            memory: memory(self.context),
            transcript: Some(Arc::clone(&transcript)),
            ..Request::default()
        };
        // A program that the sandbox ended may have printed anything, and a running one may yet be ended. So what it
        // prints is only for an admin, or for the caller who wrote the command.
        let sees_all = is_command || self.caller.is_admin();
        let followed = sees_all.then_some(&*transcript);

        let mut result = self.once(target.clone(), request.clone(), followed).await;
        if result.is_any(&[Code::CONFIRMATION_REQUIRED]) && !result.effect.has_started() {
            match confirm::ask(self.params, &self.id, &input, self.context).await {
                Reply::Yes => result = self.once(target, request.confirm(), followed).await,
                Reply::No(why) => result.error = result.error.map(|failure| failure.suggest(why)),
                Reply::Pending(question) => return Ok(question.into()),
            }
        } else if result.is_any(&[Code::SKILL_NOT_FOUND]) {
            if has_own_tool && card.is_none() {
                return Err(unknown_tool(&self.params.name));
            }
            let suggestion = match card {
                Some(_) if is_command => format!("Use {}.", shared_tools::CALL),
                _ => format!("Use {}.", shared_tools::SEARCH),
            };
            result.error = result.error.map(|failure| failure.suggest(suggestion));
        }
        let is_ours = |failure: &Failure| failure.source == Source::Sandbox;
        let streams = if sees_all || !result.error.as_ref().is_some_and(is_ours) {
            transcript.take()
        } else {
            Streams::default()
        };
        let answer = Answer {
            advice: self.advise(&mut result, &streams, is_command).await,
            images: images::written(&self.endpoint.server, &result, self.context).await,
            endpoint: Arc::clone(self.endpoint),
            owner: Owner::of(&self.caller),
            client: Client::of(self.context),
            has_read_tool: is_added || self.endpoint.server.workspace().is_some(),
            is_command,
            card,
            result,
            streams,
        };
        Ok(self.write(answer).await.into())
    }

    /// The skill's card if the caller has such a skill, and whether it was added.
    async fn look_up(&self) -> Result<(Option<Card>, bool), ErrorData> {
        let id = self.id.clone();
        let server = &self.endpoint.server;
        let found = server.with_session(self.caller.clone(), move |session| {
            Ok(match skill_files::find(session, &id) {
                Ok(listing) => (session.card(&listing).ok(), listing.added().is_some()),
                Err(_) => (None, false),
            })
        });
        found.await.map_err(internal_error)
    }

    async fn with_linked_files(
        &self,
        input: &Bytes,
        card: Option<&Card>,
    ) -> Result<Bytes, Failure> {
        let Some(card) = card.filter(|card| links::may_be_in(input, card)).cloned() else {
            return Ok(input.clone());
        };
        let owner = Owner::of(&self.caller);
        let found = offload({
            let input = input.clone();
            let owner = owner.clone();
            let endpoint = Arc::clone(self.endpoint);
            move || Linked::find(&input, &card, &endpoint.kept, &owner)
        });
        let Some(linked) = found.await? else {
            return Ok(input.clone());
        };
        // The pipeline counts the input from here on.
        let filling = memory(self.context).part();
        filling
            .grow_for_work(answer_memory::for_file(linked.size))
            .await;
        let endpoint = Arc::clone(self.endpoint);
        offload(move || linked.fill(&endpoint.kept, &owner)).await
    }

    /// With `--out`, each call's files get a folder of their own, which is removed if it stays empty.
    async fn once(
        &self,
        target: Target,
        request: Request,
        followed: Option<&Transcript>,
    ) -> CallResult {
        let out = self.endpoint.out.as_ref();
        let out = out.map(|out| out.join(Uuid::now_v7().to_string()));
        let request = Request {
            out: out.clone(),
            ..request
        };
        let call = self
            .endpoint
            .server
            .call_target(target, request, &self.context.ct);
        let result = progress::report(self.context, followed, call).await;
        if let Some(out) = out {
            let _ = std::fs::remove_dir(out);
        }
        result
    }

    async fn advise(
        &self,
        result: &mut CallResult,
        streams: &Streams,
        is_command: bool,
    ) -> Vec<String> {
        let end = |bytes: &[u8]| {
            String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(STDERR_BYTES)..]).into_owned()
        };
        let payload = result
            .payload
            .as_ref()
            .map_or("", |payload| payload.as_text());
        let payload = text::tail(payload, STDERR_BYTES).replace("\\n", "\n");
        let printed = [payload, end(&streams.stdout), end(&streams.stderr)];
        advice::without_ways_to_keys(result, &printed);
        let mut symptoms = Symptoms::in_output(printed.iter().map(String::as_str));
        if is_command && result.error.is_none() {
            // The command may only have printed a log or a manual.
            symptoms.lacks_network = Symptoms::in_output([printed[2].as_str()]).lacks_network;
        }
        if !symptoms.need_advice(result) {
            return Vec::new();
        }
        let id = self.id.clone();
        let server = &self.endpoint.server;
        let has_workspace = server.workspace().is_some();
        let situation = server.with_session(self.caller.clone(), move |session| {
            Situation::of(session, &skill_files::find(session, &id)?, has_workspace)
        });
        match situation.await {
            Ok(situation) => situation.advise(result, &symptoms),
            Err(_) => Vec::new(),
        }
    }

    async fn write(&self, answer: Answer) -> CallToolResult {
        let result = &answer.result;
        answer_memory::reserve(self.context, answer_memory::for_result(result)).await;
        let stderr = answer.streams.stderr.len().max(result.stderr.len());
        let is_small = result.error.is_none()
            && result.files.is_empty()
            && result_length(result) <= STDOUT_BYTES
            && stderr <= STDERR_BYTES;
        if is_small {
            answer.write()
        } else {
            offload(move || answer.write()).await
        }
    }
}

pub fn unknown_tool(name: &str) -> ErrorData {
    let message = format!("there is no tool called {:?}", text::shorten(name, 100));
    ErrorData::invalid_params(message, None)
}
