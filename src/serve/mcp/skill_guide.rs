//! What a model is told beside an added skill's `SKILL.md`: how to run it here, what it was granted, and what it holds.

use sandbox_runner::Access;
use serde_json::json;

use super::endpoint::Endpoint;
use super::instructions::one_line;
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::limits::Limit;
use crate::base::text;
use crate::policy::access::Caller;
use crate::policy::granted::Granted;
use crate::registry::tool;
use crate::result::Failure;
use crate::store::Release;

const SCRIPTS_BYTES: usize = 8000;
const FILES_BYTES: usize = 3000;
const MIN_USAGE_BYTES: usize = 100;

/// `listing` is an added skill's, and `paths` are its files. This blocks.
pub fn write(
    endpoint: &Endpoint,
    session: &AdminSession,
    listing: &Listing,
    paths: &[String],
) -> Result<String, Failure> {
    let id = &listing.skill_id;
    let scripts = session.scripts(listing)?;
    let mut sections = vec![format!("# Using {id} on this server")];
    if listing.release().is_some_and(Release::has_own_program) {
        sections.push(how_to_call(session, listing)?);
    } else {
        sections.push(how_to_run(
            endpoint,
            &session.caller,
            id,
            !scripts.is_empty(),
        ));
    }
    sections.push(grants(&session.granted(listing)?, &session.caller, id));
    if !scripts.is_empty() {
        sections.push(format!("## Scripts\n\n{}", usage(listing, &scripts)));
    }
    sections.push(format!(
        "## Files\n\nRead one with read_skill and its `path`.\n{}",
        list(paths, FILES_BYTES)
    ));
    Ok(sections.join("\n\n"))
}

fn how_to_call(session: &AdminSession, listing: &Listing) -> Result<String, Failure> {
    let card = session.card(listing)?;
    let id = &listing.skill_id;
    let description = one_line(listing.description.as_deref().unwrap_or(id));
    let schema = card.input_schema.map_or(json!({}), tool::brief);
    Ok(format!(
        "It is a program: {}\n\nCall it with call_skill, the skill_id {id:?}, and an input that meets this schema: {schema}",
        text::shorten(&description, FILES_BYTES)
    ))
}

fn how_to_run(endpoint: &Endpoint, caller: &Caller, id: &str, has_scripts: bool) -> String {
    if endpoint.runs_commands(caller) {
        return format!(
            "Run its commands, and code that it tells you to write, with run_command and the skill_id {id:?}. A \
             command starts in the workspace, which is the user's project. The paths in SKILL.md are relative to \
             $SKILL_DIR, which is read-only: for scripts/x.py, run `python3 \"$SKILL_DIR/scripts/x.py\"`. Skip \
             any step that installs packages: a command has those that `sandbox add` installed, and only the user can \
             add more."
        );
    } else if !has_scripts {
        return "It has no script. Follow its instructions with your own tools.".into();
    }
    let files = if endpoint.server.workspace().is_some() {
        "It starts in the workspace, which is the user's project."
    } else {
        r#"It sees only the files that you add as "files": [{"name", "text"}], each at /in/NAME, and those that it writes come back."#
    };
    format!(
        r#"Run a script with call_skill, its id from the list below, and the input {{"args": [...], "stdin": "..."}}. {files}"#
    )
}

/// Only an admin is told which of the host's folders and names it can reach.
fn grants(granted: &Granted, caller: &Caller, id: &str) -> String {
    let mut lines = Vec::new();
    for client in &granted.clients {
        let variable = client.variable();
        lines.push(format!(
            "${variable} is the address of the service {client}. Use it in place of that service's own address, and \
             send no key: the server adds it."
        ));
    }
    for variable in granted.secrets.iter().chain(&granted.env) {
        lines.push(format!("${} is set.", variable.0));
    }
    let hosts = Vec::from_iter(granted.hosts.0.iter().map(ToString::to_string));
    lines.push(match &hosts[..] {
        [] => "It can reach no host on the network by name.".into(),
        hosts if caller.is_admin() => {
            format!("It can reach {}, through $HTTPS_PROXY.", hosts.join(", "))
        }
        _ => "It can reach some hosts, through $HTTPS_PROXY.".into(),
    });
    if caller.is_admin() {
        for path in granted.paths.iter().filter(|path| !path.is_runtime) {
            let verb = if path.access == Access::Write {
                "write"
            } else {
                "read"
            };
            lines.push(format!("It can {verb} {}.", path.named.display()));
        }
    }
    let [time, memory] = [Limit::Timeout, Limit::Memory].map(|limit| granted.limits.show(limit));
    lines.push(format!("A call may take {time} and {memory} of memory."));
    format!(
        "## Grants\n{}\n\nOnly the user can give it more, with `sandbox grant {id}`.",
        list(&lines, FILES_BYTES)
    )
}

/// Each script with as much of its usage as there is room for.
fn usage(skill: &Listing, scripts: &[Listing]) -> String {
    let share = (SCRIPTS_BYTES / scripts.len()).max(MIN_USAGE_BYTES);
    let lines = Vec::from_iter(scripts.iter().map(|script| {
        let usage = one_line(script.description.as_deref().unwrap_or_default());
        // A script's description may begin with its skill's, which the model has just read.
        let skills = one_line(skill.description.as_deref().unwrap_or_default());
        let usage = usage.strip_prefix(&skills).unwrap_or(&usage).trim_start();
        let room = share.saturating_sub(script.skill_id.len() + 10);
        format!("{}: {}", script.skill_id, text::shorten(usage, room))
    }));
    list(&lines, SCRIPTS_BYTES).trim_start().into()
}

/// A line for each item that fits in `budget` bytes, each after a line break.
pub fn list(items: &[String], budget: usize) -> String {
    let mut lines = String::new();
    for (index, item) in items.iter().enumerate() {
        if lines.len() + item.len() > budget {
            return format!("{lines}\n- and {} more", items.len() - index);
        }
        lines.extend(["\n- ", item]);
    }
    lines
}
