//! `sandbox eval`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;

use super::output::{eprint_line, internal, print_line, warn};
use super::runtime::runtime;
use super::signals::Signals;
use super::target::TokenFlag;
use super::{search, table};
use crate::admin::AdminSession;
use crate::base::{json, progress, text};
use crate::pipeline::Request;
use crate::pipeline::{Target, run_until};
use crate::result::{Code, Failure};
use crate::search::eval::{self, Case, DEPTH, Outcome, Report};

const MAX_FILE: u64 = 64 << 20;

const EXAMPLES: &str = r#"Examples:
  sandbox eval queries.jsonl --save before.json
  sandbox eval queries.jsonl --baseline before.json

Each line is {"query": "will it rain", "skill_id": "weather.forecast"}. With an "input" the skill is really
called, and must give what "expected", "status", "code" and "steps" say.

Exit codes: 0, 1 for a regression or a call that failed, 2 if a file cannot be used."#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Eval {
    /// JSON Lines of queries, each with the skill that should be found
    file: PathBuf,
    /// Fail if a figure is lower than in this saved run
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// By how much it may be lower
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, requires = "baseline", value_parser = share)]
    tolerance: f64,
    /// Save this run, unless it fails
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print a JSON object, as --save writes it
    #[arg(long)]
    json: bool,
    /// Confirm each call, for a skill that asks for that
    #[arg(long)]
    confirm: bool,
    #[command(flatten)]
    token: TokenFlag,
}

impl Eval {
    pub fn main(self) -> Result<u8, Failure> {
        let cases =
            eval::read(&read(&self.file)?).map_err(|reason| invalid(&self.file, &reason))?;
        if cases.is_empty() {
            return Err(invalid(&self.file, " it has no query"));
        }
        let load = |path: &PathBuf| {
            serde_json::from_str::<Report>(&read(path)?)
                .map_err(|error| invalid(path, &format!(" it is no saved run: {error}")))
        };
        let saved = self.baseline.as_ref().map(load).transpose()?;
        let report = self
            .token
            .with_session(|session| self.run(session, &cases))?;
        if self.json {
            table::json(&report)?;
        } else {
            print(&report)?;
        }

        let mut problems = report.failed_calls.clone();
        if let Some(saved) = saved {
            if saved.digest.is_some()
                && (&saved.digest, &saved.model) != (&report.digest, &report.model)
            {
                warn("the saved run had other queries, or another model");
            }
            problems.extend(
                report
                    .regressions(&saved, self.tolerance)
                    .into_iter()
                    .map(|regression| format!("regression: {regression}")),
            );
        }
        problems
            .iter()
            .for_each(|problem| eprint_line(&format!("sandbox: {problem}")));
        if problems.is_empty()
            && let Some(path) = &self.save
        {
            fs::write(path, json::to_string(&report) + "\n")
                .map_err(|error| invalid(path, &format!(" cannot write it: {error}")))?;
        }
        Ok(u8::from(!problems.is_empty()))
    }

    fn run(&self, session: &AdminSession, cases: &[Case]) -> Result<Report, Failure> {
        warn_of_unknown_skills(session, cases)?;
        // The first search builds the index, and is not timed.
        let searcher = search::searcher();
        let first = searcher.search(session, 0, "a first try", None)?;
        let bar = progress::count("Searching", cases.len());
        let mut outcomes = Vec::new();
        for case in bar.wrap_iter(cases.iter()) {
            let began = Instant::now();
            let found = searcher.search(session, 0, &case.query, Some(DEPTH));
            let found = found.map_err(|failure| {
                invalid(&self.file, &format!("{}: {}", case.line, failure.message))
            })?;
            if let Some(warning) = found.warning {
                return Err(Code::INVALID_CONFIG.because(warning));
            }
            outcomes.push(Outcome {
                millis: began.elapsed().as_micros() as f64 / 1000.0,
                is_sure: found.is_sure,
                hits: found.hits.into_iter().map(|hit| hit.skill_id).collect(),
            });
        }
        let mut report = Report {
            ranking: first.ranking.into(),
            model: first.model,
            ..Report::new(cases, &outcomes)
        };
        self.make_calls(session, cases, &mut report)?;
        Ok(report)
    }

    /// Calls the skill of each case that has an input, and adds the outcomes to `report`.
    fn make_calls(
        &self,
        session: &AdminSession,
        cases: &[Case],
        report: &mut Report,
    ) -> Result<(), Failure> {
        let runtime = runtime()?;
        let signals = Signals::catch().map_err(internal)?;
        for (case, (input, expected)) in cases
            .iter()
            .filter_map(|case| Some((case, case.call.as_ref()?)))
        {
            let request = Request {
                credential: self.token.credential(),
                confirm: self.confirm,
                ..Request::from_json(input.to_string())
            };
            let checked = expected.check(&runtime.block_on(run_until(
                session.supervisor,
                Target::name(case.skill.to_string()),
                &request,
                signals.wait(),
            )));
            signals.check()?;
            report.calls += 1;
            if let Err(reason) = checked {
                report.failed_calls.push(format!(
                    "{}:{}: {reason}",
                    self.file.display(),
                    case.line
                ));
            }
        }
        Ok(())
    }
}

fn warn_of_unknown_skills(session: &AdminSession, cases: &[Case]) -> Result<(), Failure> {
    let known = BTreeSet::from_iter(
        session
            .list(false)?
            .into_iter()
            .filter(|listing| !listing.is_refusing)
            .map(|listing| listing.skill_id),
    );
    let unknown = Vec::from_iter(BTreeSet::from_iter(
        cases
            .iter()
            .map(|case| case.skill.id.as_str())
            .filter(|id| !known.contains(*id)),
    ));
    if !unknown.is_empty() {
        warn(&format!(
            "these are unknown or unhealthy, and count as misses: {}",
            text::shorten(&unknown.join(", "), 300)
        ));
    }
    Ok(())
}

fn print(report: &Report) -> Result<(), Failure> {
    let model = report
        .model
        .as_ref()
        .map_or(String::new(), |model| format!(", with {model}"));
    let latency = Vec::from_iter(
        report
            .latency_ms
            .iter()
            .map(|(name, millis)| format!("{name} {millis:.2} ms")),
    );
    let [sure, right] = report.sure.map(|share| share * 100.0);
    let figures = report
        .figures()
        .map(|(name, figure)| (name, format!("{figure:.3}")));
    let rows = [
        ("Queries", report.queries.to_string()),
        ("Ranking", report.ranking.clone() + &model),
    ]
    .into_iter()
    .chain(figures);
    let rows = rows.chain([
        (
            "Sure",
            format!("{sure:.0}% of queries, and then right first in {right:.0}%"),
        ),
        ("Latency", latency.join(", ")),
    ]);
    let calls = (report.calls > 0).then(|| {
        (
            "Calls",
            format!(
                "{} passed, {} failed",
                report.calls - report.failed_calls.len(),
                report.failed_calls.len()
            ),
        )
    });
    table::print(rows.chain(calls).map(|(name, value)| [name.into(), value]));
    if report.confusions.is_empty() {
        return Ok(());
    }
    print_line("");
    table::list(
        false,
        &report.confusions,
        ["SKILL", "CONFUSED WITH", "TIMES"],
        |pair| {
            [
                pair.skill_id.clone(),
                pair.taken_for.clone(),
                pair.count.to_string(),
            ]
        },
    )
}

fn read(path: &Path) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    match read.map_err(|error| invalid(path, &format!(" cannot read it: {error}")))? as u64 {
        ..=MAX_FILE => text::decode(&bytes)
            .map(String::from)
            .map_err(|reason| invalid(path, &format!(" it {reason}"))),
        _ => Err(invalid(
            path,
            &format!(" it is larger than {} MiB", MAX_FILE >> 20),
        )),
    }
}

/// An error in the file at `path`. `rest` follows the colon, so it begins with a line's number or a space.
fn invalid(path: &Path, rest: &str) -> Failure {
    Code::INVALID_CONFIG.because(format!("{}:{rest}", path.display()))
}

fn share(written: &str) -> Result<f64, &'static str> {
    written
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("it must be from 0 to 1")
}
