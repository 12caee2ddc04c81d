//! Sandboxes for one spec, kept ready between calls: slots, and programs that have been started.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use crate::device::{self, Device};
use crate::slot::Ready;
use crate::view::Sources;
use crate::wire::Go;
use crate::{Call, Ending, Error, Input, Pipes, Runner, Running, Slot, Spec, View, Warmth};

/// Without a budget, slots beyond this many close after their call.
const MAX_IDLE: usize = 8;
/// What an idle slot's three small processes and its namespaces hold, about.
const SLOT_BYTES: u64 = 2 << 20;

/// As many slots for one [`Spec`] as there are calls at once.
pub struct Pool {
    idle: Mutex<Stock<Slot>>,
    held: Mutex<Stock<Held>>,
    /// Whether one of those was ended while it waited. No other is then started.
    misbehaved: AtomicBool,
    spec: Spec,
    runner: Runner,
}

/// A program that waits for its call.
struct Held {
    running: Running,
    pipes: Pipes,
    call: Call,
    root: String,
}

/// The oldest has had the longest to get ready, so it goes out first.
struct Stock<T> {
    items: VecDeque<(T, Option<OwnedSemaphorePermit>)>,
    /// The fewest that there have been since it last shrank. So many were not needed.
    fewest: usize,
}

/// What comes with one call.
#[derive(Default)]
pub struct Extras<'a> {
    /// A view in place of the spec's. Its slot serves no other call.
    pub view: Option<View>,
    /// What the view's [`Node::Inputs`](crate::Node::Inputs) and
    /// [`Node::Seeded`](crate::Node::Seeded) hold, each folder before its files.
    pub inputs: &'a [Input],
    /// How long to wait for a turn on the devices, if not for ever.
    pub patience: Option<Duration>,
}

impl Pool {
    /// A pool with no slot yet.
    pub fn new(runner: Runner, spec: Spec) -> Self {
        Self {
            idle: Stock::new(),
            held: Stock::new(),
            misbehaved: AtomicBool::new(false),
            spec,
            runner,
        }
    }

    /// For a command's one call: starts building its slot, so that the caller's own work overlaps with
    /// that. An error is left for the call to find. Under a budget, only calls bring slots.
    pub fn warm(&self) {
        if self.runner.budget.is_none() {
            self.open_spare();
        }
    }

    /// Sends a call to a program that is held, an idle slot, or a new one. If this fails, no program
    /// has had any of it.
    ///
    /// `call` is given the sandbox's root. Without namespaces, the program finds each private folder
    /// of its view, and each bind that is not at its own path, under that. With them it is empty.
    pub async fn start(
        &self,
        extras: Extras<'_>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes), Error> {
        let devices = device::take(&self.spec.devices, extras.patience).await?;
        let (apart, sources) = (extras.view.is_some(), self.spec.view.sources());
        let mut forerunner = None;
        if !apart && let Some(started) = self.go(&sources, &mut call, &mut forerunner).await? {
            return Ok(started);
        }
        let mut view = extras
            .view
            .map_or(Cow::Borrowed(&self.spec.view), Cow::Owned);
        for device in &devices {
            device.show(view.to_mut());
        }
        let mut idle = (!apart)
            .then(|| lock(&self.idle).take(|slot| slot.shows(&devices, &sources)))
            .flatten();
        // Calls come faster than one slot can get ready.
        if self.runner.budget.is_some() && idle.as_ref().is_some_and(|slot| !slot.stands()) {
            self.open_spare();
        }
        loop {
            let warmth = if idle.is_some() {
                Warmth::Warm
            } else {
                Warmth::Cold
            };
            let started = async {
                let ready = self.ready(idle.take(), &view, &devices).await?;
                let ready = if apart { ready.once() } else { ready };
                let call = call(ready.root())?;
                ready
                    .start(&self.spec, &call, extras.inputs, &devices, false)
                    .await
            };
            match started.await {
                // It was killed while it waited, as it is first to be when memory runs out.
                Err(Error::Internal(_)) if warmth == Warmth::Warm => {}
                Err(error) => return Err(error),
                Ok((mut running, pipes)) => {
                    (running.warmth, running.forerunner) = (warmth, forerunner);
                    return Ok((running, pipes));
                }
            }
        }
    }

    /// Keeps the slot that a finished call gave back.
    pub fn release(&self, slot: Slot) {
        let mut idle = lock(&self.idle);
        if let Some(share) = self.reserve(SLOT_BYTES, idle.items.len()) {
            idle.items.push_back((slot, share));
        }
    }

    /// Starts a program for a later call, if the budget has room for all the memory that it may use.
    /// Its limits hold from now, but for its timeout. The call that gets it must be the same as
    /// `call`, but for more files. An error is left for that call to find.
    pub async fn prestart(&self, call: impl FnOnce(&str) -> Call) {
        let can_wait = self.spec.devices.is_empty()
            && !self.spec.view.takes_inputs()
            && !self.misbehaved.load(Ordering::Relaxed);
        let share = self
            .reserve(self.spec.limits.memory + SLOT_BYTES, MAX_IDLE)
            .filter(|_| can_wait);
        let Some(share) = share else { return };
        let sources = self.spec.view.sources();
        let idle = lock(&self.idle).take(|slot| slot.shows(&[], &sources));
        let Ok(ready) = self.ready(idle, &self.spec.view, &[]).await else {
            return;
        };
        let (root, call) = (ready.root().to_owned(), call(ready.root()));
        if let Ok((running, pipes)) = ready.start(&self.spec, &call, &[], &[], true).await {
            lock(&self.held).items.push_back((
                Held {
                    running,
                    pipes,
                    call,
                    root,
                },
                share,
            ));
        }
    }

    /// Closes what has not been needed since the last time. Returns whether anything is left.
    pub fn shrink(&self) -> bool {
        lock(&self.idle).shrink() + lock(&self.held).shrink() > 0
    }

    async fn go(
        &self,
        sources: &Sources,
        call: &mut impl FnMut(&str) -> Result<Call, Error>,
        forerunner: &mut Option<Ending>,
    ) -> Result<Option<(Running, Pipes)>, Error> {
        loop {
            let Some(mut held) = lock(&self.held).take(|held| held.running.shows(sources)) else {
                return Ok(None);
            };
            let Call {
                argv,
                env,
                cwd,
                mut files,
                timeout,
            } = call(&held.root)?;
            let early = &held.call;
            files.retain(|file| !early.files.contains(file));
            if (&argv, &env, &cwd, timeout) != (&early.argv, &early.env, &early.cwd, early.timeout)
            {
                continue;
            }
            match held.running.go(Go(files)).await {
                Ok(()) => {
                    held.running.warmth = Warmth::Prestarted;
                    return Ok(Some((held.running, held.pipes)));
                }
                Err(None | Some(Ending::Exited(_))) => {}
                Err(ending) => {
                    self.misbehaved.store(true, Ordering::Relaxed);
                    *forerunner = ending;
                }
            }
        }
    }

    fn open_spare(&self) {
        let mut idle = lock(&self.idle);
        if idle.items.is_empty()
            && self.spec.devices.is_empty()
            && let Some(share) = self.reserve(SLOT_BYTES, 0)
        {
            idle.items.extend(
                self.runner
                    .open(&self.spec, &self.spec.view, &[])
                    .ok()
                    .map(|slot| (slot, share)),
            );
        }
    }

    /// Room for one more beside `kept`, with its share of the budget if there is one.
    fn reserve(&self, bytes: u64, kept: usize) -> Option<Option<OwnedSemaphorePermit>> {
        match &self.runner.budget {
            Some(budget) => Arc::clone(budget)
                .try_acquire_many_owned((bytes >> 20) as u32)
                .ok()
                .map(Some),
            None => (kept < MAX_IDLE).then_some(None),
        }
    }

    /// A sandbox at the best level that this host has.
    async fn ready(
        &self,
        mut idle: Option<Slot>,
        view: &View,
        devices: &[Device],
    ) -> Result<Ready, Error> {
        loop {
            let open = || self.runner.open(&self.spec, view, devices);
            let slot = idle.take().map_or_else(open, Ok)?;
            let level = slot.level();
            match slot.ready().await {
                Ok(ready) => {
                    self.runner.findings().stood(level);
                    return Ok(ready);
                }
                Err(Error::Isolation(fault)) if self.runner.findings().refused(level, &fault) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl<T> Stock<T> {
    fn new() -> Mutex<Self> {
        Mutex::new(Self {
            items: VecDeque::new(),
            fewest: 0,
        })
    }

    /// Drops those that are not `current`.
    fn take(&mut self, current: impl Fn(&T) -> bool) -> Option<T> {
        self.items.retain(|(item, _)| current(item));
        let taken = self.items.pop_front();
        self.fewest = self.fewest.min(self.items.len());
        taken.map(|(item, _)| item)
    }

    fn shrink(&mut self) -> usize {
        self.items.drain(..self.fewest);
        self.fewest = self.items.len();
        self.fewest
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
