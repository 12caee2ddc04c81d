//! Measures how well a set of queries finds its skills, and compares that with a saved run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::author::cases::Expected;
use crate::base::digest::sha256;
use crate::base::id::SkillName;
use crate::base::json::{self, Json};
use crate::base::{stats, text};

/// How many hits of each search are scored.
pub const DEPTH: usize = 5;
const KEYS: [&str; 7] = [
    "query", "skill_id", "input", "expected", "status", "code", "steps",
];
const MAX_CONFUSIONS: usize = 10;

pub struct Case {
    pub line: usize,
    pub query: String,
    pub skill: SkillName,
    /// An input to call the skill with, and the result that is expected.
    pub call: Option<(Json, Expected)>,
}

/// One line of the file, as it was written.
#[derive(Deserialize)]
struct RawCase {
    query: String,
    skill_id: SkillName,
    #[serde(default, deserialize_with = "json::present")]
    input: Option<Json>,
    #[serde(default, deserialize_with = "json::present")]
    expected: Option<Json>,
    status: Option<String>,
    code: Option<String>,
    steps: Option<Vec<String>>,
}

/// The figures of one run. `--save` writes this to a file, and `--baseline` reads it back.
#[derive(Default, Deserialize, Serialize)]
pub struct Report {
    #[serde(rename = "recall_at_1")]
    pub recall_at_1: f64,
    #[serde(rename = "recall_at_5")]
    pub recall_at_5: f64,
    #[serde(rename = "ndcg_at_5")]
    pub ndcg_at_5: f64,
    #[serde(rename = "queries", default)]
    pub queries: usize,
    /// A digest of the queries and their skills, to tell whether two runs can be compared.
    #[serde(rename = "digest")]
    pub digest: Option<String>,
    #[serde(rename = "ranking", default)]
    pub ranking: String,
    #[serde(rename = "model", skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The share of queries whose best hit was a sure match, and how often that was right.
    #[serde(rename = "sure", default)]
    pub sure: [f64; 2],
    #[serde(rename = "latency_ms", default)]
    pub latency_ms: BTreeMap<String, f64>,
    #[serde(rename = "confusions", default)]
    pub confusions: Vec<Confusion>,
    #[serde(rename = "calls", default)]
    pub calls: usize,
    /// For each call that did not give what was expected, its line and the reason.
    #[serde(rename = "failed_calls", default)]
    pub failed_calls: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Confusion {
    #[serde(rename = "skill_id")]
    pub skill_id: String,
    /// The skill that was ranked first instead.
    #[serde(rename = "taken_for")]
    pub taken_for: String,
    #[serde(rename = "count")]
    pub count: usize,
}

/// What one case's search gave.
pub struct Outcome {
    pub hits: Vec<String>,
    pub is_sure: bool,
    pub millis: f64,
}

/// Reads cases from JSON Lines. An error begins with the line's number.
pub fn read(text: &str) -> Result<Vec<Case>, String> {
    let lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| case(number, line).map_err(|reason| format!("{number}: {reason}")))
        .collect()
}

fn case(line: usize, text: &str) -> Result<Case, String> {
    let keys = Json::parse(text.as_bytes(), json::MAX_VALUES)
        .map_err(|reason| format!("this line {reason}"))?;
    let keys = keys
        .as_object()
        .ok_or(r#"each line must be {"query": ..., "skill_id": ...}"#)?
        .keys();
    // A data set may have keys of its own, but one that says what to expect must not go unchecked.
    let has_input = keys.clone().any(|key| key == "input");
    if let Some(key) = keys
        .into_iter()
        .find(|key| !KEYS.contains(&key.as_str()) && (has_input || key.starts_with("expect")))
    {
        return Err(format!(
            "unknown key {:?}; a line with an input can have {}",
            text::shorten(key, 40),
            KEYS.join(", ")
        ));
    }
    let RawCase {
        query,
        skill_id,
        input,
        expected,
        status,
        code,
        steps,
    } = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if input.is_none()
        && (expected.is_some() || status.is_some() || code.is_some() || steps.is_some())
    {
        return Err("it says what to expect, and has no input".into());
    }
    let expected = Expected {
        contains: expected.map(Json::into_value),
        steps,
        ..Expected::new(status, code).map_err(|reason| format!("this line {reason}"))?
    };
    Ok(Case {
        line,
        query,
        skill: skill_id,
        call: input.map(|input| (input, expected)),
    })
}

impl Report {
    /// Each query has one right skill, so its nDCG is that skill's discount.
    pub fn new(cases: &[Case], outcomes: &[Outcome]) -> Self {
        let rank = |(case, outcome): (&Case, &Outcome)| {
            outcome
                .hits
                .iter()
                .take(DEPTH)
                .position(|hit| hit == case.skill.id.as_str())
        };
        let ranks = Vec::from_iter(cases.iter().zip(outcomes).map(rank));
        let round = |figure: f64| (figure * 1e4).round() / 1e4;
        let mean = |gain: &dyn Fn(usize) -> f64| {
            round(ranks.iter().map(|rank| rank.map_or(0.0, gain)).sum::<f64>() / ranks.len() as f64)
        };
        let sure = Vec::from_iter(
            outcomes
                .iter()
                .zip(&ranks)
                .filter(|(outcome, _)| outcome.is_sure)
                .map(|(_, rank)| *rank == Some(0)),
        );

        let latency = |percent| {
            Some((
                format!("p{percent}"),
                stats::percentile(outcomes.iter().map(|outcome| outcome.millis), percent)?,
            ))
        };
        let asked = BTreeSet::from_iter(
            cases
                .iter()
                .map(|case| (&case.query, case.skill.id.as_str())),
        );
        Self {
            recall_at_1: mean(&|rank| f64::from(rank == 0)),
            recall_at_5: mean(&|_| 1.0),
            ndcg_at_5: mean(&|rank| 1.0 / (rank as f64 + 2.0).log2()),
            queries: cases.len(),
            digest: Some(sha256(json::to_string(&asked))[..16].to_owned()),
            sure: [
                round(sure.len() as f64 / ranks.len() as f64),
                round(
                    sure.iter().filter(|right| **right).count() as f64 / sure.len().max(1) as f64,
                ),
            ],
            latency_ms: [50, 95, 99].into_iter().filter_map(latency).collect(),
            confusions: confusions(cases, outcomes),
            ..Self::default()
        }
    }

    pub fn figures(&self) -> [(&'static str, f64); 3] {
        [
            ("recall@1", self.recall_at_1),
            ("recall@5", self.recall_at_5),
            ("nDCG@5", self.ndcg_at_5),
        ]
    }

    /// Each figure that is lower than in `saved` by more than `tolerance`.
    pub fn regressions(&self, saved: &Self, tolerance: f64) -> Vec<String> {
        let worse = self
            .figures()
            .into_iter()
            .zip(saved.figures())
            .filter(|((_, now), (_, before))| before - now > tolerance + f64::EPSILON);
        worse
            .map(|((name, now), (_, before))| format!("{name} fell from {before} to {now}"))
            .collect()
    }
}

/// The pairs of a wanted skill and the other skill that came first, commonest first.
fn confusions(cases: &[Case], outcomes: &[Outcome]) -> Vec<Confusion> {
    let mut counts = BTreeMap::<_, usize>::new();
    for (case, outcome) in cases.iter().zip(outcomes) {
        let wanted = case.skill.id.to_string();
        if let Some(first) = outcome.hits.first()
            && *first != wanted
        {
            *counts.entry((wanted, first.clone())).or_default() += 1;
        }
    }
    let mut confusions: Vec<_> = counts
        .into_iter()
        .map(|((skill_id, taken_for), count)| Confusion {
            skill_id,
            taken_for,
            count,
        })
        .collect();
    confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
    confusions.truncate(MAX_CONFUSIONS);
    confusions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_those_of_their_definitions() {
        let cases = read(&"{\"query\": \"q\", \"skill_id\": \"a\"}\n".repeat(4)).unwrap();
        let outcome = |hits: &str| Outcome {
            hits: hits.chars().map(String::from).collect(),
            is_sure: hits.len() < 4,
            millis: 1.0,
        };
        let report = Report::new(&cases, &["a", "bca", "bcdefa", ""].map(outcome));
        assert_eq!(
            report.figures().map(|(_, figure)| figure),
            [0.25, 0.5, 0.375]
        );
        assert_eq!(
            serde_json::json!(report.confusions),
            serde_json::json!([{"skill_id": "a", "taken_for": "b", "count": 2}])
        );
        assert_eq!(report.sure, [0.75, 0.3333]);
    }
}
