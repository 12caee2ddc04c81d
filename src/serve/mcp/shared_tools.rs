//! The tools that many skills share, so that a large catalog costs a model no more than a small one.

use std::sync::Arc;

use axum::body::Bytes;
use rmcp::model::{CallToolResult, Tool, ToolAnnotations};
use serde_json::{Value, json};

use super::answer::refusal;
use super::endpoint::{Endpoint, ToolMode};
use super::instructions::{self, SHOWN_BYTES};
use super::message::Arguments;
use super::tools::object;
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::sync::offload_if_large;
use crate::policy::access::Caller;
use crate::registry::tool;
use crate::result::{Code, Failure};
use crate::search::Hit;
use crate::serve::search;
use crate::serve::server::Server;

pub const SEARCH: &str = "search_skills";
pub const READ: &str = "read_skill";
pub const RUN: &str = "run_command";
pub const CALL: &str = "call_skill";
/// Where any of these is offered, no skill's own tool has one of their names.
pub const NAMES: [&str; 4] = [SEARCH, READ, RUN, CALL];

/// Those that a caller who sees `listings` is offered.
pub fn definitions(endpoint: &Endpoint, caller: &Caller, listings: &[Listing]) -> Vec<Tool> {
    let has_added = endpoint.shares_tools(listings);
    if !has_added && endpoint.tool_mode == ToolMode::PerSkill {
        return Vec::new();
    }
    let reads = ToolAnnotations::new().read_only(true).open_world(false);
    let mut tools = vec![search_tool().with_annotations(reads.clone())];
    if has_added {
        tools.push(read_tool(listings).with_annotations(reads));
    }
    if endpoint.runs_commands(caller) {
        tools.push(run_tool());
    }
    tools.push(call_tool());
    tools
}

fn define(name: &'static str, description: &str, required: &[&str], properties: Value) -> Tool {
    let schema = json!({"type": "object", "required": required, "properties": properties, "additionalProperties": false});
    Tool::new(name, description.to_owned(), object(schema))
}

fn search_tool() -> Tool {
    define(
        SEARCH,
        "Finds the skills that fit a task, the best first, each with what it cannot do and how to use it.",
        &["query"],
        json!({
            "query": {"type": "string", "description": "The task, in a sentence"},
            "top": {"type": "integer", "minimum": 1, "maximum": 100, "description": "How many; usually left out"},
        }),
    )
}

/// It lists the skills too. A client reads this again when they change, but the instructions only once, if at all.
fn read_tool(listings: &[Listing]) -> Tool {
    let purpose = "Reads a skill's instructions, with its files, its scripts and how to run them. Do that before you \
                   use a skill. With `path`, reads another of its files, or the rest of a call's output.\n\n";
    let room = SHOWN_BYTES - purpose.len();
    define(
        READ,
        &format!("{purpose}{}", instructions::index(listings, room, room)),
        &["skill_id"],
        json!({
            "skill_id": {"type": "string"},
            "path": {"type": "string", "description": "A path in the skill's folder, or a link that a result gave. SKILL.md by default"},
            "offset": {"type": "integer", "minimum": 0, "description": "Where to go on in a long file"},
        }),
    )
}

fn run_tool() -> Tool {
    define(
        RUN,
        "Runs a shell command in a sandbox, with one skill's packages and grants. It starts in the workspace, and the \
         skill's files are in $SKILL_DIR. Its changes to the workspace are applied only if it exits with 0, and nothing \
         else lasts to the next command. An image that it writes there comes back to you.",
        &["skill_id", "command"],
        json!({
            "skill_id": {"type": "string"},
            "command": {"type": "string", "description": "Such as: python3 \"$SKILL_DIR/scripts/plot.py\" data.csv"},
            "stdin": {"type": "string", "description": "Its input, such as your own code for `python3 -`"},
        }),
    )
}

fn call_tool() -> Tool {
    define(
        CALL,
        "Calls a skill, or one of a skill's scripts, by its id.",
        &["skill_id"],
        json!({
            "skill_id": {"type": "string"},
            // A model sends an argument that has no type as a string.
            "input": {
                "type": "object",
                "additionalProperties": true,
                "description": r#"Meets the skill's input_schema. If that is for no object, send {"input": VALUE}"#,
            },
        }),
    )
}

pub async fn search(
    server: &Arc<Server>,
    caller: Caller,
    arguments: Arguments,
    parent: Option<(String, String)>,
) -> CallToolResult {
    let found = async {
        let arguments = offload_if_large(arguments.0.len(), move || arguments.parse()).await;
        let arguments = arguments.map_err(unreadable)?;
        let query = arguments
            .get("query")
            .and_then(Value::as_str)
            .ok_or_else(|| Code::BAD_REQUEST.because("query must be text"))?;
        // Anything but a whole number becomes 0, which the search refuses.
        let top = arguments
            .get("top")
            .filter(|top| !top.is_null())
            .map(|top| whole_number(top).unwrap_or(0));
        let found = search::search(server, caller.clone(), query.into(), top, parent).await?;
        let described = server.with_session(caller, move |session| {
            let hits = found
                .hits
                .iter()
                .filter_map(|hit| describe_hit(session, hit));
            Ok(json!({"ranking": found.ranking, "skills": Value::from_iter(hits)}))
        });
        described.await
    };
    found.await.map_or_else(refusal, CallToolResult::structured)
}

/// Some clients write every number as a float.
pub fn whole_number(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}

/// A hit, with what a model needs in order to use its skill. `None` if the skill can no longer be read.
fn describe_hit(session: &AdminSession, hit: &Hit) -> Option<Value> {
    let name = hit.skill_id.clone().try_into().ok()?;
    let listing = session.find(&name).ok()?;
    let mut card = session.card(&listing).ok()?;
    let mut described = json!(hit);
    if listing.added().is_some() {
        described["description"] = json!(hit.description.as_deref().map(instructions::one_line));
        described["read_first"] = json!(READ);
        // Unless it came with a program of its own, it takes no input and is not for calling.
        card.input_schema
            .take_if(|schema| schema["properties"] == json!({}));
    }
    if let Some(schema) = card.input_schema {
        described["input_schema"] = tool::brief(schema);
    }
    if !card.files.is_empty() {
        described["file_fields"] = json!(card.files);
    }
    if card.confirm {
        described["confirm"] = json!(true);
    }
    Some(described)
}

/// The skill's name and its input, from the arguments of [`CALL`].
pub fn parse_call(arguments: &Arguments) -> Result<(String, Bytes), Failure> {
    let (input, arguments) = arguments.split("input").map_err(unreadable)?;
    let form = r#"{"skill_id": "ID", "input": {...}}"#;
    let name = skill_id(&arguments, &["input"], form)?;
    let input = input.filter(|input| input != "null");
    Ok((name, input.unwrap_or_default()))
}

/// The skill's name and the command's input, from the arguments of [`RUN`]. The pipeline checks that input.
pub fn parse_run(arguments: &Arguments) -> Result<(String, Bytes), Failure> {
    let mut arguments = arguments.parse().map_err(unreadable)?;
    let form = r#"{"skill_id": "ID", "command": "...", "stdin": "..."}"#;
    let name = skill_id(&arguments, &["command", "stdin"], form)?;
    if let Some(fields) = arguments.as_object_mut() {
        fields.retain(|key, value| key != "skill_id" && !value.is_null());
    }
    Ok((name, arguments.to_string().into()))
}

/// The argument `skill_id`, unless there is one that is neither that nor among `others`.
pub fn skill_id(arguments: &Value, others: &[&str], form: &str) -> Result<String, Failure> {
    let mut keys = arguments.as_object().into_iter().flat_map(|all| all.keys());
    let has_unknown_key = keys.any(|key| key != "skill_id" && !others.contains(&key.as_str()));
    match arguments.get("skill_id").and_then(Value::as_str) {
        Some(name) if !has_unknown_key => Ok(name.into()),
        _ => Err(Code::BAD_REQUEST.because(format!("the arguments are {form}, and nothing else"))),
    }
}

pub fn unreadable(reason: String) -> Failure {
    Code::BAD_REQUEST.because(format!("the object of arguments {reason}"))
}
