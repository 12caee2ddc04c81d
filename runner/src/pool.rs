//! Sandboxes for one spec that are kept ready between calls: idle slots, and prestarted programs.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::capture::Capture;
use crate::device::{self, Device, sysfs};
use crate::egress::EgressPorts;
use crate::error::{Error, internal};
use crate::idle::{Cost, IdleQueue};
use crate::level::Level;
use crate::outcome::Ending;
use crate::pipes::Pipes;
use crate::runner::Runner;
use crate::slot::{Ready, Running, Slot, StartKind};
use crate::spec::{Call, Input, Prestart, Spec};
use crate::view::{SourceInodes, View, inputs};
use crate::wire::{Activate, Markers};

/// Without a memory budget, the most idle slots that a pool keeps. Further slots close after their
/// call.
const MAX_IDLE: usize = 8;
/// An idle slot has a socket, and roughly this memory for its three small processes and namespaces.
const SLOT: Cost = Cost {
    bytes: 2 << 20,
    descriptors: 1,
};

/// The slots for one [`Spec`]: as many as there are concurrent calls.
pub struct Pool {
    idle: IdleQueue<Slot>,
    prestarted: IdleQueue<Prestarted>,
    /// Whether a prestarted program was killed while it waited for its call, or was unfit for it. If
    /// so, no more are prestarted.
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
    /// How to give the call to a [`Prestart::StandIn`], if those are what the pool has.
    pub stand_in: Option<StandIn>,
}

/// How a call is given to a [`Prestart::StandIn`].
#[derive(Clone, Copy)]
pub struct StandIn {
    /// Rewrites a call, given its root path, as a stand-in takes it.
    pub rewrite: fn(Call, &str) -> Option<Call>,
    /// A file that a stand-in makes in its scratch space if it finds that it cannot serve. It is then
    /// given no call, and no other is prestarted.
    pub unfit_marker: &'static str,
    /// A file that a stand-in makes there when it has nothing left to do but read its call. If its
    /// writable binds are covered, an earlier call ends it and starts cold.
    pub waiting_marker: &'static str,
}

impl Pool {
    /// A pool with no slot yet.
    pub fn new(runner: Runner, spec: Spec) -> Self {
        Self {
            idle: runner.idle.queue(),
            prestarted: runner.idle.queue(),
            misbehaved: AtomicBool::new(false),
            spec,
            runner,
        }
    }

    /// For a command that makes one call: starts building the slot, so that the caller's own work
    /// overlaps with that. The call reports any error. With a memory budget this does nothing, as
    /// only calls open slots.
    pub fn warm(&self) {
        if !self.runner.has_budget {
            self.open_spare();
        }
    }

    /// Sends a call to a prestarted program, an idle slot, or a new slot. If this fails, no program
    /// has received the call.
    ///
    /// `call` is given the sandbox's root path. Without namespaces, the program finds under that
    /// path each private folder of its view, and each bind that is not at its host path. With
    /// namespaces the root path is empty.
    pub async fn start(
        &self,
        mut options: CallOptions<'_>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes), Error> {
        let devices = device::acquire(&self.spec.devices, options.device_timeout).await?;
        let needs_own_slot = options.view.is_some();
        let view = self.view_now(options.view.take(), &devices);
        let sources = view.source_inodes();
        let mut failed_prestart = None;
        if !needs_own_slot
            && let Some(started) = self
                .take_prestarted(&sources, &options, &mut call, &mut failed_prestart)
                .await?
        {
            return Ok(started);
        }
        let mut idle = (!needs_own_slot)
            .then(|| self.idle.take(|slot| slot.is_current(&devices, &sources)))
            .flatten();
        // Calls arrive faster than one slot can get ready, so open another.
        if self.runner.has_budget && idle.as_ref().is_some_and(|slot| !slot.is_ready()) {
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
                    .start(&self.spec, &call, options.inputs, &devices, None)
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

    /// Keeps the slot of a finished call for reuse. An older idle sandbox of any pool may be closed
    /// to make room.
    pub fn release(&self, slot: Slot) {
        if self.runner.has_budget || self.idle.len() < MAX_IDLE {
            self.idle.push(slot, SLOT);
        }
    }

    /// Starts a program for a later call, if the budget has room for all the memory that the
    /// program may use while it waits, and returns whether it did. Its limits apply from now, except for its
    /// timeout. It is given only to a call that equals `call`, or for a stand-in is rewritten to,
    /// apart from its stdin, its inputs and having more files. Errors are ignored: the later call
    /// meets them again and reports them. If `call` gives `None`, nothing is started.
    pub async fn prestart(&self, kind: Prestart, call: impl FnOnce(&str) -> Option<Call>) -> bool {
        let can_wait = self.spec.devices.is_empty() && !self.misbehaved.load(Ordering::Relaxed);
        // It also holds a pidfd, the file of its stderr, and the channel of its egress ports.
        let cost = Cost {
            bytes: SLOT.bytes.saturating_add(kind.memory(&self.spec.limits)),
            descriptors: SLOT.descriptors + 3,
        };
        let has_room = self.runner.has_budget && self.runner.idle.free_bytes() >= cost.bytes;
        let view = self.view_now(None, &[]);
        let can_cover = |has_mounts: bool| {
            let mut writable = view.writable_binds();
            kind == Prestart::Program || writable.all(|(_, source)| has_mounts && source.is_dir())
        };
        let level = self.runner.probe().level;
        if !can_wait || !has_room || !can_cover(level == Level::Full) {
            return false;
        }
        let sources = view.source_inodes();
        let idle = self.idle.take(|slot| slot.is_current(&[], &sources));
        let Ok(ready) = self.ready(idle, &view, &[]).await else {
            return false;
        };
        let root = ready.root().to_owned();
        // The host may have refused namespaces only now.
        if !can_cover(root.is_empty()) {
            return false;
        }
        let Some(call) = call(&root) else {
            return false;
        };
        let Ok((running, pipes)) = ready.start(&self.spec, &call, &[], &[], Some(kind)).await
        else {
            return false;
        };
        let prestarted = Prestarted {
            running,
            pipes,
            call,
            root,
        };
        self.prestarted.push(prestarted, cost);
        true
    }

    /// From now on no program is prestarted.
    pub fn stop_prestarting(&self) {
        self.misbehaved.store(true, Ordering::Relaxed);
    }

    /// Closes the idle slots and prestarted programs that were not needed since the previous
    /// `shrink`. Returns whether any are left.
    pub fn shrink(&self) -> bool {
        self.idle.shrink() + self.prestarted.shrink() > 0
    }

    /// Gives the call to a prestarted program that matches it, if there is one.
    async fn take_prestarted(
        &self,
        sources: &SourceInodes,
        options: &CallOptions<'_>,
        call: &mut impl FnMut(&str) -> Result<Call, Error>,
        failed_prestart: &mut Option<Ending>,
    ) -> Result<Option<(Running, Pipes)>, Error> {
        loop {
            let Some(mut prestarted) = self
                .prestarted
                .take(|prestarted| prestarted.running.is_current(sources))
            else {
                return Ok(None);
            };
            let mut call = call(&prestarted.root)?;
            if let Some(stand_in) = options.stand_in {
                // The call's own program would have had an answer from the network at once.
                let egress_ports = prestarted.pipes.egress_ports.as_ref();
                if egress_ports.is_some_and(EgressPorts::has_request) {
                    self.stop_prestarting();
                    continue;
                }
                let Some(rewritten) = (stand_in.rewrite)(call, &prestarted.root) else {
                    continue;
                };
                call = rewritten;
            }
            let Call {
                argv,
                env,
                cwd,
                mut files,
                timeout,
                capture,
            } = call;
            let started_with = &prestarted.call;
            files.retain(|file| !started_with.files.contains(file));
            let bounds = |capture: &Capture| (capture.stdout, capture.stderr);
            if (&argv, &env, &cwd, timeout, capture.as_ref().map(bounds))
                != (
                    &started_with.argv,
                    &started_with.env,
                    &started_with.cwd,
                    started_with.timeout,
                    started_with.capture.as_ref().map(bounds),
                )
            {
                continue;
            }
            let contents = (!options.inputs.is_empty()).then(|| inputs::contents(options.inputs));
            let stdin = capture.as_ref().map(Capture::input_file);
            let fds = contents.into_iter().chain(stdin).collect();
            let fds: Vec<_> = internal(fds, "pass the input")?;
            let message = Activate {
                files,
                inputs: options.inputs.iter().map(Input::header).collect(),
                markers: options.stand_in.map(|stand_in| Markers {
                    unfit: stand_in.unfit_marker.into(),
                    waiting: stand_in.waiting_marker.into(),
                }),
            };
            match prestarted.running.activate(message, &fds).await {
                Ok(()) => {
                    prestarted.running.start_kind = StartKind::Prestarted;
                    return Ok(Some((prestarted.running, prestarted.pipes)));
                }
                Err(None | Some(Ending::Exited(_))) => {}
                Err(ending) => {
                    self.stop_prestarting();
                    // Nobody has asked for a stand-in, so nobody is told.
                    if options.stand_in.is_none() {
                        *failed_prestart = ending;
                    }
                }
            }
        }
    }

    /// A call's `own` view or else the spec's, with the devices that the host has now.
    fn view_now(&self, own: Option<View>, devices: &[Device]) -> Cow<'_, View> {
        let mut view = own.map_or(Cow::Borrowed(&self.spec.view), Cow::Owned);
        sysfs::follow_links(&mut view);
        for device in devices {
            device.add_to_view(view.to_mut());
        }
        sysfs::remove_unused_covers(&mut view);
        view
    }

    fn open_spare(&self) {
        if self.idle.len() == 0
            && self.spec.devices.is_empty()
            && let Ok(slot) = Slot::open(&self.runner, &self.spec, &self.view_now(None, &[]), &[])
        {
            self.idle.push(slot, SLOT);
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
