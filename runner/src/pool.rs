//! Sandboxes for one spec that are kept ready between calls: idle slots, and prestarted programs.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use crate::device::{self, Device};
use crate::error::Error;
use crate::outcome::Ending;
use crate::runner::Runner;
use crate::slot::{Pipes, Ready, Running, Slot, StartKind};
use crate::spec::{Call, Input, Spec};
use crate::view::{SourceInodes, View};
use crate::wire::Activate;

/// Without a memory budget, the most idle slots that a pool keeps. Further slots close after their
/// call.
const MAX_IDLE: usize = 8;
/// Roughly the memory that an idle slot's three small processes and its namespaces use.
const SLOT_BYTES: u64 = 2 << 20;

/// The slots for one [`Spec`]: as many as there are concurrent calls.
pub struct Pool {
    idle: Mutex<IdleQueue<Slot>>,
    prestarted: Mutex<IdleQueue<Prestarted>>,
    /// Whether a prestarted program was killed while it waited for its call. If so, no more are
    /// prestarted.
    misbehaved: AtomicBool,
    spec: Spec,
    runner: Runner,
}

/// A program that was started in advance, and waits for its call.
struct Prestarted {
    running: Running,
    pipes: Pipes,
    call: Call,
    root: String,
}

/// Idle slots or prestarted programs, each with its share of the memory budget. The oldest has had
/// the longest to get ready, so it is taken first.
struct IdleQueue<T> {
    items: VecDeque<(T, Option<OwnedSemaphorePermit>)>,
    /// The shortest that the queue has been since it last shrank. That many items were not needed.
    low_water_mark: usize,
}

/// The options of one call, beyond its spec.
#[derive(Default)]
pub struct CallOptions<'a> {
    /// A view to use in place of the spec's. The call then gets a slot that serves no other call.
    pub view: Option<View>,
    /// What the view's [`Node::Inputs`](crate::view::Node::Inputs) and
    /// [`Node::Seeded`](crate::view::Node::Seeded) hold, each folder before its files.
    pub inputs: &'a [Input],
    /// How long to wait for the locks on the devices. `None` waits forever.
    pub device_timeout: Option<Duration>,
}

impl Pool {
    /// A pool with no slot yet.
    pub fn new(runner: Runner, spec: Spec) -> Self {
        Self {
            idle: IdleQueue::new(),
            prestarted: IdleQueue::new(),
            misbehaved: AtomicBool::new(false),
            spec,
            runner,
        }
    }

    /// For a command that makes one call: starts building the slot, so that the caller's own work
    /// overlaps with that. The call reports any error. With a memory budget this does nothing, as
    /// only calls open slots.
    pub fn warm(&self) {
        if self.runner.budget.is_none() {
            self.open_spare();
        }
    }

    /// Sends a call to a prestarted program, an idle slot, or a new slot. If this fails, no program
    /// has received any part of the call.
    ///
    /// `call` is given the sandbox's root path. Without namespaces, the program finds under that
    /// path each private folder of its view, and each bind that is not at its host path. With
    /// namespaces the root path is empty.
    pub async fn start(
        &self,
        options: CallOptions<'_>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes), Error> {
        let devices = device::acquire(&self.spec.devices, options.device_timeout).await?;
        let needs_own_slot = options.view.is_some();
        let sources = self.spec.view.source_inodes();
        let mut failed_prestart = None;
        if !needs_own_slot
            && let Some(started) = self
                .take_prestarted(&sources, &mut call, &mut failed_prestart)
                .await?
        {
            return Ok(started);
        }
        let mut view = options
            .view
            .map_or(Cow::Borrowed(&self.spec.view), Cow::Owned);
        for device in &devices {
            device.add_to_view(view.to_mut());
        }
        let mut idle = (!needs_own_slot)
            .then(|| lock(&self.idle).take(|slot| slot.is_current(&devices, &sources)))
            .flatten();
        // Calls arrive faster than one slot can get ready, so open another.
        if self.runner.budget.is_some() && idle.as_ref().is_some_and(|slot| !slot.is_ready()) {
            self.open_spare();
        }
        loop {
            let start_kind = if idle.is_some() {
                StartKind::Warm
            } else {
                StartKind::Cold
            };
            let started = async {
                let ready = self.ready(idle.take(), &view, &devices).await?;
                let ready = if needs_own_slot {
                    ready.last_call()
                } else {
                    ready
                };
                let call = call(ready.root())?;
                ready
                    .start(&self.spec, &call, options.inputs, &devices, false)
                    .await
            };
            match started.await {
                // The idle slot was killed while it waited, as it is the first to be when memory
                // runs out. Try again with a new slot.
                Err(Error::Internal(_)) if start_kind == StartKind::Warm => {}
                Err(error) => return Err(error),
                Ok((mut running, pipes)) => {
                    running.start_kind = start_kind;
                    running.failed_prestart = failed_prestart;
                    return Ok((running, pipes));
                }
            }
        }
    }

    /// Keeps the slot of a finished call for reuse, if there is room for it.
    pub fn release(&self, slot: Slot) {
        let mut idle = lock(&self.idle);
        if let Some(permit) = self.reserve(SLOT_BYTES, idle.items.len()) {
            idle.items.push_back((slot, permit));
        }
    }

    /// Starts a program for a later call, if the budget has room for all the memory that the
    /// program may use. Its limits apply from now, except for its timeout. It is given only to a
    /// call that equals `call`, apart from having more files. Errors are ignored: the later call
    /// meets them again and reports them.
    pub async fn prestart(&self, call: impl FnOnce(&str) -> Call) {
        let can_wait = self.spec.devices.is_empty()
            && !self.spec.view.takes_inputs()
            && !self.misbehaved.load(Ordering::Relaxed);
        if self.runner.budget.is_none() {
            return;
        }
        let permit = self.reserve(self.spec.limits.memory + SLOT_BYTES, 0);
        let Some(permit) = permit else { return };
        if !can_wait {
            return;
        }
        let sources = self.spec.view.source_inodes();
        let idle = lock(&self.idle).take(|slot| slot.is_current(&[], &sources));
        let Ok(ready) = self.ready(idle, &self.spec.view, &[]).await else {
            return;
        };
        let root = ready.root().to_owned();
        let call = call(ready.root());
        if let Ok((running, pipes)) = ready.start(&self.spec, &call, &[], &[], true).await {
            lock(&self.prestarted).items.push_back((
                Prestarted {
                    running,
                    pipes,
                    call,
                    root,
                },
                permit,
            ));
        }
    }

    /// Closes the idle slots and prestarted programs that were not needed since the previous
    /// `shrink`. Returns whether any are left.
    pub fn shrink(&self) -> bool {
        lock(&self.idle).shrink() + lock(&self.prestarted).shrink() > 0
    }

    /// Gives the call to a prestarted program that matches it, if there is one.
    async fn take_prestarted(
        &self,
        sources: &SourceInodes,
        call: &mut impl FnMut(&str) -> Result<Call, Error>,
        failed_prestart: &mut Option<Ending>,
    ) -> Result<Option<(Running, Pipes)>, Error> {
        loop {
            let Some(mut prestarted) =
                lock(&self.prestarted).take(|prestarted| prestarted.running.is_current(sources))
            else {
                return Ok(None);
            };
            let Call {
                argv,
                env,
                cwd,
                mut files,
                timeout,
            } = call(&prestarted.root)?;
            let started_with = &prestarted.call;
            files.retain(|file| !started_with.files.contains(file));
            if (&argv, &env, &cwd, timeout)
                != (
                    &started_with.argv,
                    &started_with.env,
                    &started_with.cwd,
                    started_with.timeout,
                )
            {
                continue;
            }
            match prestarted.running.activate(Activate(files)).await {
                Ok(()) => {
                    prestarted.running.start_kind = StartKind::Prestarted;
                    return Ok(Some((prestarted.running, prestarted.pipes)));
                }
                Err(None | Some(Ending::Exited(_))) => {}
                Err(ending) => {
                    self.misbehaved.store(true, Ordering::Relaxed);
                    *failed_prestart = ending;
                }
            }
        }
    }

    fn open_spare(&self) {
        let mut idle = lock(&self.idle);
        if idle.items.is_empty()
            && self.spec.devices.is_empty()
            && let Some(permit) = self.reserve(SLOT_BYTES, 0)
        {
            idle.items.extend(
                Slot::open(&self.runner, &self.spec, &self.spec.view, &[])
                    .ok()
                    .map(|slot| (slot, permit)),
            );
        }
    }

    /// Reserves room for one more item when `kept` are already idle. `None` if there is no room,
    /// and `Some(None)` if there is room and no budget to take a permit from.
    fn reserve(&self, bytes: u64, kept: usize) -> Option<Option<OwnedSemaphorePermit>> {
        match &self.runner.budget {
            Some(budget) => Arc::clone(budget)
                .try_acquire_many_owned((bytes >> 20) as u32)
                .ok()
                .map(Some),
            None => (kept < MAX_IDLE).then_some(None),
        }
    }

    /// Waits for a sandbox at the best level that this host allows, from `idle` or else from a new
    /// slot.
    async fn ready(
        &self,
        mut idle: Option<Slot>,
        view: &View,
        devices: &[Device],
    ) -> Result<Ready, Error> {
        loop {
            let open = || Slot::open(&self.runner, &self.spec, view, devices);
            let slot = idle.take().map_or_else(open, Ok)?;
            let level = slot.level();
            match slot.ready().await {
                Ok(ready) => {
                    self.runner.probe().succeeded(level);
                    return Ok(ready);
                }
                Err(Error::Isolation(fault)) if self.runner.probe().fall_back(level, &fault) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl<T> IdleQueue<T> {
    fn new() -> Mutex<Self> {
        Mutex::new(Self {
            items: VecDeque::new(),
            low_water_mark: 0,
        })
    }

    /// Drops the items that are out of date, and takes the oldest of the rest.
    fn take(&mut self, is_current: impl Fn(&T) -> bool) -> Option<T> {
        self.items.retain(|(item, _)| is_current(item));
        let taken = self.items.pop_front();
        self.low_water_mark = self.low_water_mark.min(self.items.len());
        taken.map(|(item, _)| item)
    }

    fn shrink(&mut self) -> usize {
        self.items.drain(..self.low_water_mark);
        self.low_water_mark = self.items.len();
        self.low_water_mark
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
