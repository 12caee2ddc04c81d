//! The two tools of `--search`, for a large catalog: one searches the skills, and one calls a skill that was found.

use std::sync::Arc;

use axum::body::Bytes;
use rmcp::model::{CallToolResult, Tool, ToolAnnotations};
use serde_json::{Value, json};

use super::message::Arguments;
use super::tools::{self, object};
use crate::admin::AdminSession;
use crate::base::sync::offload_if_large;
use crate::policy::access::Caller;
use crate::registry::tool;
use crate::result::{CallResult, Code, Failure};
use crate::search::Hit;
use crate::serve::search;
use crate::serve::server::Server;

pub const SEARCH: &str = "search_skills";
pub const CALL: &str = "call_skill";

pub fn definitions() -> Vec<Tool> {
    let tool = |name, description, required, properties| {
        let schema = json!({"type": "object", "required": [required], "properties": properties, "additionalProperties": false});
        Tool::new(name, description, object(schema))
    };
    let search = tool(
        SEARCH,
        "Finds the skills that fit a task, the best first, each with what it cannot do and its input's schema. Then use call_skill.",
        "query",
        json!({
            "query": {"type": "string", "description": "The task, in a sentence"},
            "top": {"type": "integer", "minimum": 1, "maximum": 100, "description": "How many; usually left out"},
        }),
    );
    let call = tool(
        CALL,
        "Calls a skill that search_skills has found.",
        "skill_id",
        json!({"skill_id": {"type": "string"}, "input": {"description": "JSON that meets the skill's input_schema"}}),
    );
    vec![
        search.with_annotations(ToolAnnotations::new().read_only(true).open_world(false)),
        call,
    ]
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
            .map(|top| top.as_f64().filter(|top| top.fract() == 0.0).unwrap_or(0.0) as usize);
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

/// A hit, with what a model needs in order to call its skill. `None` if the skill can no longer be read.
fn describe_hit(session: &AdminSession, hit: &Hit) -> Option<Value> {
    let name = hit.skill_id.clone().try_into().ok()?;
    let card = session.card(&session.find(&name).ok()?).ok()?;
    let mut hit = json!(hit);
    if let Some(schema) = card.input_schema {
        hit["input_schema"] = tool::brief(schema);
    }
    if !card.files.is_empty() {
        hit["file_fields"] = json!(card.files);
    }
    if card.confirm {
        hit["confirm"] = json!(true);
    }
    Some(hit)
}

/// The skill's name and its input, from the arguments of [`CALL`].
pub fn parse_call(arguments: &Arguments) -> Result<(String, Bytes), Failure> {
    let (input, arguments) = arguments.split("input").map_err(unreadable)?;
    let name = arguments.get("skill_id").and_then(Value::as_str);
    let mut keys = arguments.as_object().into_iter().flat_map(|all| all.keys());
    let has_other_keys = keys.any(|key| key != "skill_id" && key != "input");
    let (Some(name), false) = (name, has_other_keys) else {
        return Err(Code::BAD_REQUEST
            .because(r#"the arguments are {"skill_id": "ID", "input": {...}}, and nothing else"#));
    };
    let input = input.filter(|input| input != "null");
    Ok((name.into(), input.unwrap_or_default()))
}

fn unreadable(reason: String) -> Failure {
    Code::BAD_REQUEST.because(format!("the object of arguments {reason}"))
}

pub fn refusal(failure: Failure) -> CallToolResult {
    tools::result(CallResult::from_failure(failure), None)
}
