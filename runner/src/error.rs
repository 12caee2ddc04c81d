//! Why a call could not be made. A program that started and then failed is an `Outcome` instead.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::{Level, Unstartable};

/// A call that did not run, or whose end was not seen.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// This host refused a step of the confinement.
    #[error(transparent)]
    Isolation(Fault),
    /// The best level that this host has is below the spec's least.
    #[error("its best isolation is {}, and not {} ({cause})", best.name(), least.name())]
    TooWeak {
        /// That level.
        best: Level,
        /// The spec's.
        least: Level,
        /// Why it is not `Full`.
        cause: String,
    },
    /// A device is absent, or cannot be opened.
    #[error(transparent)]
    Device(Fault),
    /// Another call kept a device for as long as this one could wait.
    #[error(transparent)]
    Busy(Fault),
    /// A path of the view could not be opened or placed.
    #[error(transparent)]
    View(Fault),
    /// The sandbox stood, but the program would not start in it.
    #[error(transparent)]
    Program(Unstartable),
    /// The host ran out of something, or a helper process was killed.
    #[error(transparent)]
    Internal(Fault),
}

impl Error {
    /// Blames the host's confinement features, unless the host is only short of something.
    pub(crate) fn isolation(fault: Fault) -> Self {
        if fault.is_shortage() {
            Self::Internal(fault)
        } else {
            Self::Isolation(fault)
        }
    }

    /// Blames a path, unless the host is only short of something.
    pub(crate) fn view(fault: Fault) -> Self {
        if fault.is_shortage() {
            Self::Internal(fault)
        } else {
            Self::View(fault)
        }
    }
}

/// The step that failed, and the kernel's reason.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("cannot {step}: {reason}")]
pub struct Fault {
    step: String,
    reason: String,
    errno: Option<i32>,
}

impl Fault {
    pub(crate) fn new(step: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self {
            step: step.to_string(),
            reason: error.to_string(),
            errno: error.raw_os_error(),
        }
    }

    fn is_shortage(&self) -> bool {
        matches!(
            self.errno,
            Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE)
        )
    }
}

/// Names the step that a fallible call belongs to.
pub(crate) trait Step<T> {
    /// `step` completes the sentence "cannot …".
    fn step(self, step: impl fmt::Display) -> Result<T, Fault>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T, Fault> {
        self.map_err(|error| Fault::new(step, error))
    }
}
