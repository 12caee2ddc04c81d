//! `[[schedule]]`: a call that `sandbox serve` makes at an interval, or at the times of a cron expression.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::Spanned;

use super::outputs::{self, Outputs};
use crate::base::document::{Document, to_json};
use crate::base::id::SkillName;
use crate::base::names::Label;
use crate::base::units::time;
use crate::base::{json, text};

const MIN_INTERVAL: Duration = Duration::from_millis(10);

#[derive(PartialEq)]
pub struct Schedule {
    pub skill: SkillName,
    /// As JSON.
    pub input: String,
    pub timing: Timing,
    /// The outputs that get each result.
    pub to: BTreeSet<Label>,
    pub record: RecordedTicks,
    pub confirm: bool,
}

#[derive(Clone, PartialEq)]
pub enum Timing {
    Every(Duration),
    Cron(Box<Calendar>),
}

/// A cron expression in a time zone.
#[derive(Clone, PartialEq)]
pub struct Calendar {
    cron: Cron,
    zone: TimeZone,
}

/// Which of a schedule's calls get a record of their own.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordedTicks {
    #[default]
    Changes,
    All,
}

/// A schedule's table as `config.toml` has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Written {
    name: Label,
    skill: SkillName,
    input: Option<toml::Value>,
    #[serde(default, deserialize_with = "time")]
    every: Option<Duration>,
    cron: Option<String>,
    zone: Option<String>,
    #[serde(default)]
    to: BTreeSet<Label>,
    #[serde(default)]
    record: RecordedTicks,
    #[serde(default)]
    confirm: bool,
}

pub(super) fn validate(
    written: Vec<Spanned<Written>>,
    outputs: &Outputs,
    document: &Document,
) -> Result<BTreeMap<Label, Arc<Schedule>>, String> {
    let mut schedules = BTreeMap::new();
    for written in written {
        let span = written.span();
        let name = written.get_ref().name.clone();
        let refuse =
            |reason: String| document.at(span.clone(), &format!("the schedule {name} {reason}"));
        let schedule = Schedule::new(written.into_inner(), outputs).map_err(refuse)?;
        if schedules.insert(name.clone(), Arc::new(schedule)).is_some() {
            return Err(refuse("is there twice".into()));
        }
    }
    Ok(schedules)
}

impl Schedule {
    /// An error completes a sentence that begins with the schedule's name.
    fn new(written: Written, outputs: &Outputs) -> Result<Self, String> {
        outputs::check_exist(&written.to, outputs)?;
        let timing = match (written.every, written.cron, written.zone) {
            (Some(every), None, None) if every >= MIN_INTERVAL => Timing::Every(every),
            (Some(_), None, None) => {
                return Err(format!("must have an every of at least {MIN_INTERVAL:?}"));
            }
            (Some(_), None, Some(_)) => return Err("has a zone, which only goes with cron".into()),
            (None, Some(cron), zone) => Timing::Cron(Calendar::new(&cron, zone.as_deref())?.into()),
            _ => return Err("needs exactly one of every and cron".into()),
        };
        let input = written.input.unwrap_or_else(|| toml::Table::new().into());
        let input = to_json(&input).map_err(|reason| format!("has an input that {reason}"))?;
        Ok(Self {
            skill: written.skill,
            input: json::to_string(&input),
            timing,
            to: written.to,
            record: written.record,
            confirm: written.confirm,
        })
    }
}

impl Calendar {
    /// With no `zone` it is in UTC, so that every machine agrees. An error completes a sentence that begins with the
    /// schedule's name.
    pub fn new(expression: &str, zone: Option<&str>) -> Result<Self, String> {
        let shown = text::shorten(expression, 60);
        // By this rule `30 2,14 * * *` runs twice on every day, also on one that has two half past twos, or none.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(expression).map_err(|error| {
            format!("has the cron {shown:?}, which is not like \"0 6 * * *\": {error}")
        })?;
        let zone = match zone {
            None => TimeZone::UTC,
            Some(name) => TimeZone::get(name).map_err(|_| {
                let name = text::shorten(name, 60);
                format!("has the zone {name:?}, which is not in this host's tzdata; a zone is named like \"Europe/Oslo\"")
            })?,
        };
        let calendar = Self { cron, zone };
        match calendar.next_after(0) {
            Some(_) => Ok(calendar),
            None => Err(format!("has the cron {shown:?}, which no date matches")),
        }
    }

    /// The first of its times after `time`, in milliseconds since 1970.
    pub fn next_after(&self, time: i64) -> Option<i64> {
        let start = Timestamp::from_second(time.div_euclid(1000)).ok()?;
        let start = start.to_zoned_datetime(self.zone.clone());
        let next = self.cron.find_next_occurrence(&start, false).ok()?;
        Some(next.timestamp().as_millisecond())
    }
}
