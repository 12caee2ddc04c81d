//! For a large catalogue: one tool that searches, and one that calls what it found.

use std::sync::Arc;

use rmcp::model::{CallToolResult, JsonObject, Tool, ToolAnnotations};
use serde_json::{Value, json};

use super::tools::{self, object};
use crate::base::json;
use crate::policy::access::Caller;
use crate::registry::tool;
use crate::result::{CallResult, Code, Failure};
use crate::serve::Gateway;

pub const SEARCH: &str = "search_skills";
pub const CALL: &str = "call_skill";

pub fn both() -> Vec<Tool> {
    let tool = |name, words, required, properties| {
        let schema = json!({"type": "object", "required": [required], "properties": properties, "additionalProperties": false});
        Tool::new(name, words, object(schema))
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
    gateway: &Arc<Gateway>,
    caller: Caller,
    arguments: &JsonObject,
    parent: Option<(String, String)>,
) -> CallToolResult {
    let found = async {
        let query = arguments
            .get("query")
            .and_then(Value::as_str)
            .ok_or_else(|| Code::BAD_REQUEST.because("query must be text"))?;
        let top = arguments
            .get("top")
            .filter(|top| !top.is_null())
            .map(|top| top.as_f64().filter(|top| top.fract() == 0.0).unwrap_or(0.0) as usize);
        let found = gateway
            .search(caller.clone(), query.into(), top, parent)
            .await?;
        gateway
            .look(caller, move |session| {
                let hits = found.hits.into_iter().filter_map(|hit| {
                    let card = session
                        .card(&session.find(&hit.skill_id.clone().try_into().ok()?).ok()?)
                        .ok()?;
                    let mut hit = json!(hit);
                    let more = [
                        ("input_schema", card.input_schema.map(tool::brief)),
                        (
                            "file_fields",
                            (!card.files.is_empty()).then(|| json!(card.files)),
                        ),
                        ("confirm", card.confirm.then_some(json!(true))),
                    ];
                    more.into_iter().for_each(|(key, value)| {
                        value.into_iter().for_each(|value| hit[key] = value)
                    });
                    Some(hit)
                });
                Ok(json!({"ranking": found.ranking, "skills": Value::from_iter(hits)}))
            })
            .await
    };
    found.await.map_or_else(refusal, CallToolResult::structured)
}

/// The skill's name, and its input.
pub fn call(arguments: &JsonObject) -> Result<(String, String), Failure> {
    let name = arguments
        .get("skill_id")
        .and_then(Value::as_str)
        .filter(|_| {
            arguments
                .keys()
                .all(|key| key == "skill_id" || key == "input")
        });
    let name = name.ok_or_else(|| {
        Code::BAD_REQUEST
            .because(r#"the arguments are {"skill_id": "ID", "input": {...}}, and nothing else"#)
    })?;
    Ok((
        name.into(),
        arguments
            .get("input")
            .filter(|input| !input.is_null())
            .map_or_else(String::new, json::to_string),
    ))
}

pub fn refusal(failure: Failure) -> CallToolResult {
    tools::result(CallResult::of(failure), None)
}
