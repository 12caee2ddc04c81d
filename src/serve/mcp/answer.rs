//! Converting a call's result to a tool's result.
//!
//! A model sees only the content, so all that it must know is there, within a budget: the payload or the error, the
//! files, and last the notes. The notes are never the first block, which is the only one whose text a skill chooses.

use std::sync::Arc;

use rmcp::model::{CallToolResult, ContentBlock, JsonObject, MetaObject};
use serde_json::{Value, json};

use super::context::Client;
use super::endpoint::Endpoint;
use super::files::Attached;
use super::images::Image;
use super::kept::Owner;
use super::tools::{self, object};
use super::{excerpt, links};
use crate::base::json;
use crate::exec::Streams;
use crate::registry::card::Card;
use crate::result::{CallResult, Changes, Code, Failure, Source};

/// The key in a tool result's `_meta` that holds the rest of the call's result, for programs.
const META_KEY: &str = "sandbox/result";
/// The key in `_meta` that has the link to the whole payload, if the first block has only its ends.
const WHOLE_PAYLOAD_KEY: &str = "sandbox/whole";
/// The key that is added to structured content for the notes.
const NOTES_KEY: &str = "sandbox/notes";
/// How much a model is shown of each stream.
pub const STDOUT_BYTES: usize = 16 << 10;
pub const STDERR_BYTES: usize = 6 << 10;
/// How many files or changes the notes name.
const MAX_LISTED: usize = 50;

/// All that goes into the answer to one call.
pub struct Answer {
    pub endpoint: Arc<Endpoint>,
    pub owner: Owner,
    pub client: Client,
    /// Whether the caller is offered `read_skill`, which reads what is cut.
    pub has_read_tool: bool,
    pub is_command: bool,
    pub card: Option<Card>,
    pub result: CallResult,
    pub streams: Streams,
    pub images: Vec<Image>,
    pub advice: Vec<String>,
}

impl Answer {
    /// This blocks if the call has files, or a stream that must be cut.
    pub fn write(mut self) -> CallToolResult {
        let result = &self.result;
        let mut attached = Attached::default();
        for file in &result.files {
            let kept = &self.endpoint.kept;
            attached.add(file, &result.execution_id, kept, &self.owner, self.client);
        }
        let mut notes = self.notes(attached.listed);

        let payload = self.payload_text();
        // A program parses a JSON payload, and so needs all of it.
        let budget = if self.client == Client::Agent || self.is_text() {
            STDOUT_BYTES
        } else {
            usize::MAX
        };
        let is_cut = payload.as_ref().is_some_and(|text| text.len() > budget);
        let first = match (payload, &result.error) {
            (payload, failure) if self.is_command => {
                let mut report = self.command_report(payload, failure.as_ref());
                report.append(&mut notes);
                json::to_string(&report)
            }
            (_, Some(failure)) => json::to_string(&self.failure_report(failure)),
            (payload, None) => {
                notes.extend(without_empty(json!({"stderr": self.stderr()})));
                self.cut(&payload.unwrap_or_default(), "stdout", budget)
            }
        };
        // An agent passes the block on, and models' APIs refuse one that is empty.
        let is_blank = self.client == Client::Agent && first.trim().is_empty();
        let first = if is_blank {
            "[No output.]".into()
        } else {
            first
        };
        let mut content = vec![ContentBlock::text(first)];
        content.extend(attached.blocks);
        content.extend(self.images.drain(..).map(|image| image.block));
        if !notes.is_empty() {
            content.push(ContentBlock::text(json::to_string(&notes)));
        }
        let is_all_there = content.len() == 1 && !is_cut;
        let structured = self.structured(notes, is_all_there);
        let link = is_cut.then(|| links::to_output(&self.result.execution_id, "stdout"));
        let mut answer = finish(self.result, content, structured);
        if let (Some(meta), Some(link)) = (&mut answer.meta, link) {
            meta.0.insert(WHOLE_PAYLOAD_KEY.into(), link.into());
        }
        answer
    }

    fn is_text(&self) -> bool {
        self.is_command || self.card.as_ref().is_some_and(|card| card.text_output)
    }

    fn payload_text(&self) -> Option<String> {
        let payload = self.result.payload.as_ref()?.root();
        if self.is_text() {
            Some(
                payload
                    .get("text")
                    .map(|text| text.text())
                    .unwrap_or_default(),
            )
        } else {
            Some(payload.text())
        }
    }

    /// A client checks structured content against the tool's output schema, so an error has none.
    fn structured(&self, mut notes: JsonObject, is_all_there: bool) -> Option<Value> {
        let card = self.card.as_ref();
        let has_schema = card.is_some_and(|card| card.output_schema.is_some());
        let is_plain_text = self.is_command || (self.is_text() && !has_schema);
        let would_hide_content = self.client == Client::Agent && !is_all_there;
        if is_plain_text || would_hide_content {
            return None;
        }
        let payload = self
            .result
            .payload
            .as_ref()
            .filter(|payload| payload.is_object())?;
        let mut structured = payload.root().to_value();
        // That key is the supervisor's alone.
        structured.as_object_mut()?.shift_remove(NOTES_KEY);
        // A log alone is no reason to give a program more keys than the skill gave.
        notes.remove("stderr");
        if !notes.is_empty() && card.is_none_or(tools::allows_more_keys) {
            structured[NOTES_KEY] = notes.into();
        }
        Some(structured)
    }

    /// An exit code is all the verdict that a command needs, unless the sandbox ended it.
    fn command_report(&self, payload: Option<String>, failure: Option<&Failure>) -> JsonObject {
        let own = failure.filter(|failure| failure.source == Source::Skill);
        let detail = |key| own?.details.as_ref()?.get(key);
        let stdout = match payload.as_deref().or_else(|| detail("stdout")?.as_str()) {
            Some(text) => self.cut(text, "stdout", STDOUT_BYTES),
            None => self.partial_stdout(),
        };
        let exit_code = failure.map_or(json!(0), |_| json!(detail("exit_code")));
        let mut report = without_empty(json!({
            "exit_code": exit_code,
            "error": failure.filter(|failure| failure.source == Source::Sandbox),
            "suggestion": own.map(|own| &own.suggestion),
        }));
        if self.result.effect.has_started() {
            report.extend(object(json!({"stdout": stdout, "stderr": self.stderr()})));
        }
        if failure.is_some() {
            report.extend(without_empty(json!({"denied": self.result.denied})));
        }
        report
    }

    fn failure_report(&self, failure: &Failure) -> JsonObject {
        let mut error = json!(failure);
        let mut stdout = None;
        if let Some(Value::String(whole)) = error.pointer_mut("/details/stdout") {
            *whole = self.cut(whole, "stdout", STDOUT_BYTES);
        } else if failure.source == Source::Sandbox {
            stdout = Some(self.partial_stdout());
        }
        if let Some(details) = error.get_mut("details") {
            self.bound(details, "details");
        }
        let mut fallback = json!(self.result.fallback);
        if let Some(payload) = fallback.get_mut("payload") {
            self.bound(payload, "fallback");
        }
        without_empty(json!({
            "status": self.result.status,
            "error": error,
            "fallback": fallback,
            "denied": self.result.denied,
            "stdout": stdout,
            "stderr": self.stderr(),
        }))
    }

    /// What a model must know of any call, beside its payload or its error.
    fn notes(&self, mut files: Vec<Value>) -> JsonObject {
        let result = &self.result;
        let more_files = files.len().saturating_sub(MAX_LISTED);
        files.truncate(MAX_LISTED);
        // A failure lists all that was denied. Most programs that succeed have probed for a system call or two.
        let denied = result.denied.iter();
        let denied = denied.filter(|denied| result.error.is_none() && denied.kind != "syscall");
        let exit_code = match &result.payload {
            Some(payload) if self.is_text() => payload.root().get("exit_code"),
            _ => None,
        };
        without_empty(json!({
            "exit_code": exit_code.filter(|code| code.as_text() != "0"),
            "files": files,
            "more_files": (more_files > 0).then_some(more_files),
            "changes": result.changes.as_ref().map(|changes| describe(changes, result)),
            "images": Vec::from_iter(self.images.iter().map(|image| &image.path)),
            "denied": Vec::from_iter(denied),
            "advice": self.advice,
            "warnings": result.warnings,
        }))
    }

    fn partial_stdout(&self) -> String {
        let printed = String::from_utf8_lossy(&self.streams.stdout);
        self.cut(&printed, "stdout", STDOUT_BYTES)
    }

    fn stderr(&self) -> String {
        let Streams {
            stderr,
            stderr_lost,
            ..
        } = &self.streams;
        if stderr.is_empty() {
            return self.cut(&self.result.stderr, "stderr", STDERR_BYTES);
        }
        let shown = self.cut(&String::from_utf8_lossy(stderr), "stderr", STDERR_BYTES);
        match stderr_lost {
            0 => shown,
            lost => format!("[The first {lost} bytes were not kept.]\n{shown}"),
        }
    }

    /// Replaces a value that is far too large with the ends of its text.
    fn bound(&self, value: &mut Value, name: &str) {
        let text = json::to_string(value);
        if text.len() > 2 * STDOUT_BYTES {
            *value = self.cut(&text, name, STDOUT_BYTES).into();
        }
    }

    /// `text`, or its two ends and the way to read the rest.
    fn cut(&self, text: &str, name: &str, budget: usize) -> String {
        let Some(middle) = excerpt::middle(text, budget) else {
            return text.into();
        };
        let link = links::to_output(&self.result.execution_id, name);
        let offset = middle.start;
        let way = if !self.endpoint.kept.keep(&self.owner, &link, text.as_bytes()) {
            "They could not be kept".into()
        } else if self.has_read_tool {
            format!("For them, call read_skill with the path {link} and the offset {offset}")
        } else {
            format!("For them, read the resource {link}?offset={offset}")
        };
        let [start, end] = [&text[..middle.start], &text[middle.end..]];
        format!(
            "{start}\n[{} bytes are left out here. {way}.]\n{end}",
            middle.len()
        )
    }
}

fn describe(changes: &Changes, result: &CallResult) -> JsonObject {
    let id = &result.execution_id;
    let why = if result.is_any(&[Code::WORKSPACE_CONFLICT]) {
        "somebody else changed one of these files meanwhile. Run it again".into()
    } else if result.error.is_some() {
        format!("the call failed. To keep them anyway, the user can run `sandbox apply {id}`")
    } else {
        format!("this is a dry run. To keep them, the user can run `sandbox apply {id}`")
    };
    let more = changes.more + changes.files.len().saturating_sub(MAX_LISTED);
    without_empty(json!({
        "applied": changes.applied,
        "note": (!changes.applied).then(|| format!("The workspace was NOT changed, because {why}.")),
        "files": Vec::from_iter(changes.files.iter().take(MAX_LISTED)),
        "more": (more > 0).then_some(more),
        "undo": changes.applied.then(|| format!("sandbox undo {id}")),
    }))
}

/// The answer to a request that was refused before it became a call.
pub fn refusal(failure: Failure) -> CallToolResult {
    let result = CallResult::from_failure(failure);
    let text = json::to_string(&json!({"status": result.status, "error": result.error}));
    finish(result, vec![ContentBlock::text(text)], None)
}

fn finish(
    result: CallResult,
    content: Vec<ContentBlock>,
    structured: Option<Value>,
) -> CallToolResult {
    let mut answer = if result.error.is_some() {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    };
    answer.structured_content = structured;
    let meta = CallResult {
        payload: None,
        error: None,
        fallback: None,
        files: Vec::new(),
        stderr: String::new(),
        ..result
    };
    answer.meta = Some(MetaObject(object(json!({META_KEY: meta}))));
    answer
}

fn without_empty(fields: Value) -> JsonObject {
    let mut fields = object(fields);
    fields.retain(|_, value| !value.is_null() && *value != "" && *value != json!([]));
    fields
}
