//! Runs one schedule. Of the servers that share a store, the one that holds the schedule's lock makes its calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::{info, warn};

use super::context::Context;
use super::past_ticks::{self, PastTicks};
use super::timetable::{Due, Moment, Timetable};
use crate::base::clock;
use crate::config::schedules::{RecordedTicks, Schedule, Timing};
use crate::pipeline::{Repeats, Request};
use crate::policy::access::{Caller, Credential, SCHEDULE};
use crate::result::{Code, Failure};
use crate::serve::error_log::ErrorLog;
use crate::store::{ExclusiveLock, Record, Tx};

/// The longest sleep, after which the clocks are read again. A sleep notices neither a jump nor a suspension.
const MAX_SLEEP_MS: i64 = 1000;
/// New intervals have their first ticks evenly spread over this. Calls that do not overlap share one warm sandbox.
const MAX_FIRST_DELAY_MS: i64 = 1000;

struct Ticker {
    context: Context,
    schedule: Arc<Schedule>,
    caller: String,
    repeats: Arc<Repeats>,
    counted_since: Instant,
    lock: Option<ExclusiveLock>,
    /// For a cron. While it polls, this is stored only with the counts.
    past: PastTicks,
    /// The time of the cron's last tick, unless one has been skipped since.
    previous: Option<i64>,
    has_warned_of_skips: bool,
    errors: ErrorLog,
}

pub(super) async fn run(context: Context, schedule: Arc<Schedule>) {
    let caller = format!("{SCHEDULE}{}", context.name);
    let mut ticker = Ticker {
        repeats: Arc::new(Repeats::new(caller.clone())),
        errors: ErrorLog::new("schedule", Some(context.name.as_str())),
        counted_since: Instant::now(),
        lock: None,
        past: PastTicks::default(),
        previous: None,
        has_warned_of_skips: false,
        context,
        schedule,
        caller,
    };
    ticker.tick_until_stopped().await;
    ticker.save_counts().await;
}

impl Ticker {
    /// Returns `None` when it has been stopped.
    async fn tick_until_stopped(&mut self) -> Option<()> {
        let stop = self.context.stop.clone();
        let mut timetable = loop {
            match self.timetable().await {
                Ok(timetable) => break timetable,
                Err(failure) => {
                    stop.run_until_cancelled(sleep(self.errors.failed(failure.message)))
                        .await?
                }
            }
        };
        self.log_start(&timetable);
        loop {
            let wait = timetable
                .time_to_next(Moment::now())
                .unwrap_or(MAX_SLEEP_MS);
            let wait = Duration::from_millis(wait.clamp(0, MAX_SLEEP_MS) as u64);
            stop.run_until_cancelled(sleep(wait)).await?;
            self.run_due(&mut timetable).await;
            let count_every = self
                .context
                .server
                .config()
                .map(|config| config.audit.count_every);
            if count_every.is_ok_and(|period| self.counted_since.elapsed() >= period) {
                self.save_counts().await;
            }
        }
    }

    /// An interval's phase is in the store, so that it is the same after a restart and on every server.
    async fn timetable(&self) -> Result<Timetable, Failure> {
        let now = Moment::now();
        let period = match &self.schedule.timing {
            Timing::Cron(calendar) => return Ok(Timetable::cron((**calendar).clone(), now)),
            Timing::Every(period) => clock::millis(*period),
        };
        let all = &self.context.server.config()?.schedules;
        let before = all.range(..&self.context.name).count() as i64;
        let delay = period.min(MAX_FIRST_DELAY_MS) * before / all.len().max(1) as i64;
        let key = format!("phase {} {period}", self.context.name);
        let store = self.context.server.supervisor.required_store()?;
        let anchor = store
            .write(move |tx| tx.choose_once(&key, now.wall + delay))
            .await?;
        Ok(Timetable::interval(period, anchor, now))
    }

    fn log_start(&self, timetable: &Timetable) {
        let now = Moment::now();
        let name = self.context.name.as_str();
        let skill = &self.schedule.skill;
        match timetable.time_to_next(now) {
            Some(wait) => {
                let next = clock::timestamp(now.wall + wait);
                info!(
                    event = "scheduled",
                    name, next, "{name}: the next call of {skill} is at {next}"
                );
            }
            None => warn!(
                event = "scheduled",
                name, "{name}: all of its times have passed"
            ),
        }
    }

    async fn run_due(&mut self, timetable: &mut Timetable) {
        let due = timetable.advance(Moment::now());
        if due.count == 0 {
            return;
        }
        let has_run = match self.is_ours(&due).await {
            Ok(false) => return,
            Ok(true) => {
                self.errors.succeeded();
                due.runnable.is_some() && self.call().await
            }
            Err(failure) => {
                self.errors.failed(failure.message);
                false
            }
        };
        let overrun = if has_run {
            timetable.advance(Moment::now()).count
        } else {
            0
        };
        self.count(has_run, due.count - u64::from(has_run) + overrun);
    }

    /// Whether this server runs the schedule, and no server has run this tick.
    async fn is_ours(&mut self, due: &Due) -> Result<bool, Failure> {
        let store = self.context.server.supervisor.required_store()?;
        self.lock.take_if(|lock| lock.is_lost());
        if self.lock.is_none() {
            let key = self.key();
            let taken = store.on_writer(move |database| {
                let lock = database.try_lock(&key)?;
                Ok::<_, Failure>((lock, database.read(|tx| tx.kept(&key))?.unwrap_or_default()))
            });
            (self.lock, self.past) = taken.await?;
        }
        let previous = self.previous.take();
        let (Some(_), Timing::Cron(_), Some(time)) =
            (&self.lock, &self.schedule.timing, due.runnable)
        else {
            return Ok(self.lock.is_some());
        };
        if self.past.contains(time) {
            return Ok(false);
        }
        // Another node can take over at any moment, and a database has no card to spare.
        let must_store = store.database().is_shared() || !self.past.is_polling(time);
        self.past
            .add(time, if due.count == 1 { previous } else { None });
        self.previous = Some(time);
        if must_store {
            self.save(Vec::new()).await?;
        }
        Ok(true)
    }

    /// The name of the schedule's lock, and of its past ticks in the store.
    fn key(&self) -> String {
        format!("schedule {}", self.context.name)
    }

    /// Returns false if the server refused the call because it is closing.
    async fn call(&self) -> bool {
        let Context {
            server,
            outputs,
            name,
            ..
        } = &self.context;
        let schedule = &self.schedule;
        let mut request = Request {
            credential: Credential::Known(Caller::admin(&self.caller)),
            confirm: schedule.confirm,
            ..Request::from_json(&*schedule.input).tick()
        };
        if schedule.record == RecordedTicks::Changes {
            request.nesting.repeats = Some(Arc::clone(&self.repeats));
        }
        let result = server
            .call(schedule.skill.to_string(), request, &server.abort)
            .await;
        if server.closing.is_cancelled() && result.is_any(&[Code::BUSY]) {
            return false;
        }
        drop(outputs.send(name, &schedule.to, result));
        true
    }

    fn count(&mut self, has_run: bool, skipped: u64) {
        let Context { server, name, .. } = &self.context;
        server
            .telemetry
            .metrics
            .add_ticks(name, has_run.into(), skipped);
        if skipped == 0 {
            return;
        }
        self.repeats
            .add_skipped(self.schedule.skill.id.as_str(), skipped);
        if !std::mem::replace(&mut self.has_warned_of_skips, true) {
            warn!(
                event = "ticks_skipped",
                name = name.as_str(),
                "{name}: a tick could not run at its time and was skipped; the audit log counts such ticks"
            );
        }
    }

    async fn save_counts(&mut self) {
        self.counted_since = Instant::now();
        self.has_warned_of_skips = false;
        let counts = self.repeats.take_counts();
        if (!counts.is_empty() || self.previous.is_some())
            && let Err(failure) = self.save(counts).await
        {
            self.errors.failed(failure.message);
        }
    }

    /// Writes `records`, and a cron's past ticks if this server runs it.
    async fn save(&self, records: Vec<Record>) -> Result<(), Failure> {
        let server = &self.context.server;
        let config = server.config()?;
        let key = self.key();
        let past = self.previous.is_some().then(|| self.past.clone());
        let write = move |tx: &Tx| {
            if let Some(past) = past {
                tx.keep(
                    &key,
                    &past,
                    tx.now()?.latest + past_ticks::MEMORY,
                    config.results.max_size,
                )?;
            }
            records
                .into_iter()
                .try_for_each(|record| tx.append(record))?;
            tx.prune(&config.audit)
        };
        let store = server.supervisor.required_store()?;
        store
            .on_writer(|database| database.write_durably(write))
            .await
    }
}
