//! The keeper: the process that holds a slot, and starts one init after another.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::bare::Site;
use crate::cores::Cores;
use crate::error::{Error, Fault, Step};
use crate::seccomp::Filter;
use crate::view::stage::Stage;
use crate::wire::{self, Lifetime, Order, Report};
use crate::{Gap, Isolation, Level, Limits, Stream, View, bare, namespaces, sys};

/// Everything that is settled before a slot's first call.
pub struct Plan {
    pub view: View,
    pub limits: Limits,
    pub stdio: [Stream; 3],
    pub doors: u8,
    pub lingers: bool,
    pub cores: Cores,
    pub ground: Ground,
    pub filter: Filter,
    pub isolation: Isolation,
    /// The slot's socket to the supervisor.
    pub socket: OwnedFd,
    /// One for each `Stream::Terminal`, in order.
    pub terminals: Vec<OwnedFd>,
}

/// What each call's sandbox is built on.
pub enum Ground {
    Namespaces {
        stage: Stage,
        /// A pidfd of the keeper, whose death takes the rest with it.
        keeper: OwnedFd,
    },
    Bare(Site),
}

/// The keeper's whole life. Its stdin is the slot's socket.
pub fn keep(level: Level, lifetime: Lifetime, cores: Cores) {
    sys::reset_signals();
    let plan = match level {
        Level::Full => namespaces::plan(),
        Level::Landlock | Level::Weak => bare::plan(level),
    };
    let plan = plan.map(|plan| Plan { cores, ..plan });
    let served = plan.and_then(|plan| match plan.site() {
        None => namespaces::serve(&plan, lifetime),
        Some(site) => bare::serve(&plan, site),
    });
    if let Err(error) = served {
        let _ = wire::send(io::stdin(), &Report::Failed(error), &[]);
    }
}

/// The order, and its terminals.
pub fn receive_order() -> Result<(Order<'static>, Vec<OwnedFd>), Error> {
    internal(wire::receive(io::stdin()), "receive a spec")
}

impl Plan {
    /// Completes a plan with the filter, which the supervisor has compiled meanwhile.
    pub fn new(
        (order, terminals): (Order, Vec<OwnedFd>),
        ground: Ground,
        mut isolation: Isolation,
    ) -> Result<Self, Error> {
        let (mut filter, _) = internal(wire::receive::<Filter>(io::stdin()), "receive a filter")?;
        if !internal(Filter::can_have_listener(), "try a seccomp listener")? {
            filter = filter.without_listener();
            isolation.gaps.push(Gap::Listener);
        }
        if order.doors > 0
            && isolation.level != Level::Full
            && !(isolation.landlock && filter.has_listener)
        {
            let lack = io::Error::other(
                "without user namespaces, that takes Landlock and a seccomp listener",
            );
            return Err(Error::Isolation(Fault::new(
                "keep a program to its granted hosts and clients",
                lack,
            )));
        }
        Ok(Self {
            view: order.view.into_owned(),
            limits: order.limits,
            stdio: order.stdio,
            doors: order.doors,
            lingers: order.lingers,
            cores: Cores::default(),
            socket: internal(io::stdin().as_fd().try_clone_to_owned(), "keep a socket")?,
            ground,
            filter,
            isolation,
            terminals,
        })
    }

    pub fn site(&self) -> Option<&Site> {
        match &self.ground {
            Ground::Namespaces { .. } => None,
            Ground::Bare(site) => Some(site),
        }
    }
}

pub fn internal<T>(result: Result<T, impl Into<io::Error>>, step: &str) -> Result<T, Error> {
    result.step(step).map_err(Error::Internal)
}
