//! Slots for one spec, kept between calls.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::device::{self, Device};
use crate::slot::Ready;
use crate::{Call, Error, Input, Pipes, Runner, Running, Slot, Spec, View};

/// An idle slot holds three small processes. Slots beyond this many close after their call.
const MAX_IDLE: usize = 8;

/// As many slots for one [`Spec`] as there are calls at once.
pub struct Pool {
    idle: Mutex<Vec<Slot>>,
    spec: Spec,
    runner: Runner,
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
            idle: Mutex::default(),
            spec,
            runner,
        }
    }

    /// Starts building a slot if none is idle, so that the caller's own work overlaps with that.
    /// An error is left for the call to find.
    pub fn warm(&self) {
        let mut idle = self.idle();
        if idle.is_empty() && self.spec.devices.is_empty() {
            idle.extend(self.runner.open(&self.spec, &self.spec.view, &[]).ok());
        }
    }

    /// Sends a call to an idle slot, or to a new one. If this fails, no program has run.
    ///
    /// `call` is given the sandbox's root. Without namespaces, the program finds each private folder
    /// of its view, and each bind that is not at its own path, under that. With them it is empty.
    pub async fn start(
        &self,
        extras: Extras<'_>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes), Error> {
        let devices = device::take(&self.spec.devices, extras.patience).await?;
        let apart = extras.view.is_some();
        let mut view = extras
            .view
            .map_or(Cow::Borrowed(&self.spec.view), Cow::Owned);
        for device in &devices {
            device.show(view.to_mut());
        }
        let mut idle = if apart { None } else { self.take(&devices) };
        loop {
            let was_idle = idle.is_some();
            let started = async {
                let ready = self.ready(idle.take(), &view, &devices).await?;
                let ready = if apart { ready.once() } else { ready };
                let call = call(ready.root())?;
                ready
                    .start(&self.spec, &call, extras.inputs, &devices)
                    .await
            };
            match started.await {
                // It was killed while it waited, as it is first to be when memory runs out.
                Err(Error::Internal(_)) if was_idle => {}
                started => return started,
            }
        }
    }

    /// Keeps the slot that a finished call gave back.
    pub fn release(&self, slot: Slot) {
        let mut idle = self.idle();
        // The oldest has had the longest to get ready, so it goes out first.
        if idle.len() < MAX_IDLE {
            idle.insert(0, slot);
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

    /// A device that was plugged in again is another file, which no older slot has.
    fn take(&self, devices: &[Device]) -> Option<Slot> {
        let mut idle = self.idle();
        idle.retain(|slot| slot.shows(devices));
        idle.pop()
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
