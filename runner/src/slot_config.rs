//! What the keeper, init and the program's process know of their slot, and how the keeper receives
//! it from the supervisor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::affinity::CpuAffinity;
use crate::error::{Error, Fault, internal};
use crate::host::AllowedHost;
use crate::level::{Gap, Isolation, Level};
use crate::limits::Limits;
use crate::no_namespaces::slot_folder::SlotFolder;
use crate::seccomp::Filter;
use crate::spec::Stream;
use crate::view::View;
use crate::view::stage::Stage;
use crate::wire::{self, SlotRequest};

/// Everything that is fixed before a slot's first call.
pub struct SlotConfig {
    pub view: View,
    pub limits: Limits,
    pub stdio: [Stream; 3],
    /// How many egress ports each call has.
    pub egress_ports: u8,
    pub hosts: Vec<AllowedHost>,
    /// Whether init pauses after a call, before the sandbox is torn down.
    pub pauses_after_call: bool,
    pub affinity: CpuAffinity,
    pub backend: Backend,
    pub filter: Filter,
    pub isolation: Isolation,
    /// The slot's socket to the supervisor.
    pub socket: OwnedFd,
    /// A descriptor for each `Stream::Terminal`, in order.
    pub terminals: Vec<OwnedFd>,
}

/// How the slot isolates its calls, with what the keeper has prepared for that.
pub enum Backend {
    Namespaces {
        stage: Stage,
        /// Init's end and the keeper's of a socket. The kernel closes init's descriptors before it
        /// kills the program, so init sends here what must stay open until then.
        to_keeper: (OwnedFd, OwnedFd),
    },
    NoNamespaces(SlotFolder),
}

/// Receives the supervisor's first message, with the descriptors of its terminals.
pub fn receive_request() -> Result<(SlotRequest<'static>, Vec<OwnedFd>), Error> {
    internal(wire::receive(io::stdin()), "receive a spec")
}

impl SlotConfig {
    /// Completes the configuration by receiving the filter, which the supervisor compiled while the
    /// keeper was setting up.
    pub fn new(
        (request, terminals): (SlotRequest, Vec<OwnedFd>),
        backend: Backend,
        mut isolation: Isolation,
    ) -> Result<Self, Error> {
        let (mut filter, _) = internal(wire::receive::<Filter>(io::stdin()), "receive a filter")?;
        if !internal(Filter::can_have_listener(), "try a seccomp listener")? {
            filter = filter.without_listener();
            isolation.gaps.push(Gap::Listener);
        }
        if request.egress_ports > 0
            && isolation.level != Level::Full
            && !(isolation.landlock && filter.has_listener)
        {
            let reason = io::Error::other(
                "without user namespaces, that takes Landlock and a seccomp listener",
            );
            return Err(Error::Isolation(Fault::new(
                "keep a program to its granted hosts and clients",
                reason,
            )));
        }
        Ok(Self {
            view: request.view.into_owned(),
            limits: request.limits,
            stdio: request.stdio,
            egress_ports: request.egress_ports,
            hosts: request.hosts.into_owned(),
            pauses_after_call: request.pauses_after_call,
            affinity: CpuAffinity::default(),
            socket: internal(io::stdin().as_fd().try_clone_to_owned(), "keep a socket")?,
            backend,
            filter,
            isolation,
            terminals,
        })
    }

    /// The slot's folder on the host. Only a slot without namespaces has one.
    pub fn slot_folder(&self) -> Option<&SlotFolder> {
        match &self.backend {
            Backend::Namespaces { .. } => None,
            Backend::NoNamespaces(slot_folder) => Some(slot_folder),
        }
    }
}
