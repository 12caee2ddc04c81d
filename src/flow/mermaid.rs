//! A plan as a Mermaid flowchart.

use crate::manifest::plan::{Link, Plan};

/// Nodes are numbered, as an id such as `end` is a keyword.
pub fn draw(plan: &Plan) -> Vec<String> {
    let mut lines = vec!["flowchart TD".to_owned()];
    for (index, step) in plan.steps.iter().enumerate() {
        let notes = [
            Some(step.id.value.clone()),
            Some(step.action.skill.value.to_string()),
            step.when
                .as_ref()
                .and_then(|when| Some(format!("when {}", when.value.value.whole()?))),
            step.undo
                .as_ref()
                .map(|undo| format!("undo: {}", undo.skill.value)),
            step.recovers.then(|| "recovers".into()),
        ];
        let label = Vec::from_iter(notes.iter().flatten().map(|note| escape(note))).join("<br>");
        lines.push(format!("    s{index}[\"{label}\"]"));
    }
    for (index, step) in plan.steps.iter().enumerate() {
        lines.extend(
            step.needed()
                .iter()
                .map(|need| format!("    s{need} ==> s{index}")),
        );
        lines.extend(plan.links(index).into_iter().map(|link| match link {
            Link::After(from) => format!("    s{from} --> s{index}"),
            Link::Failure(from) => {
                let keys = plan.steps[from]
                    .on_failure
                    .iter()
                    .filter(|(_, to)| to.value == index);
                format!(
                    "    s{from} -.->|\"{}\"| s{index}",
                    Vec::from_iter(keys.map(|(key, _)| escape(key))).join(", ")
                )
            }
        }));
    }
    lines
}

fn escape(text: &str) -> String {
    let one = |character: char| match character {
        _ if character.is_alphanumeric() || " _-./@:".contains(character) => character.into(),
        _ => format!("#{};", u32::from(character)),
    };
    text.chars().map(one).collect()
}
