//! Why a call could not be made. A program that started and then failed is an `Outcome` instead.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::level::Level;

/// A call that did not run, or whose end was not seen.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// This host refused a step of the confinement.
    #[error(transparent)]
    Isolation(Fault),
    /// This host's best isolation level is below the spec's minimum.
    #[error("its best isolation is {}, and not {} ({cause})", best.name(), min_level.name())]
    TooWeak {
        /// This host's best level.
        best: Level,
        /// The spec's minimum level.
        min_level: Level,
        /// Why the best level is not `Full`.
        cause: String,
    },
    /// A device is absent, or cannot be opened.
    #[error(transparent)]
    Device(Fault),
    /// A device stayed in use for as long as this call could wait.
    #[error(transparent)]
    Busy(Fault),
    /// A path of the view could not be opened or placed.
    #[error(transparent)]
    View(Fault),
    /// The sandbox was built, but the program would not start in it.
    #[error(transparent)]
    Program(StartError),
    /// The host ran out of something, or a helper process was killed.
    #[error(transparent)]
    Internal(Fault),
}

impl Error {
    /// An [`Error::Isolation`], or an [`Error::Internal`] if the host only ran out of a resource.
    pub(crate) fn isolation(fault: Fault) -> Self {
        if fault.is_shortage() {
            Self::Internal(fault)
        } else {
            Self::Isolation(fault)
        }
    }

    /// An [`Error::View`], or an [`Error::Internal`] if the host only ran out of a resource.
    pub(crate) fn view(fault: Fault) -> Self {
        if fault.is_shortage() {
            Self::Internal(fault)
        } else {
            Self::View(fault)
        }
    }
}

/// Why a program would not start. The names come from the program's own files, so escape them
/// before showing them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each message says it")]
pub enum StartError {
    #[error("the program {0:?} was not found in the sandbox")]
    Missing(String),
    #[error("{program:?} is a symlink to {target:?}, which is not in the sandbox")]
    Link { program: String, target: String },
    #[error("{program:?} needs the interpreter {interpreter:?}, which is not in the sandbox")]
    Interpreter {
        program: String,
        interpreter: String,
    },
    #[error("{program:?} needs the ELF loader {loader:?}, which is not in the sandbox")]
    Loader { program: String, loader: String },
    #[error(
        "the #! line of {0:?} ends in a carriage return (CRLF), which Linux takes as part of the interpreter's name"
    )]
    CarriageReturn(String),
    #[error("the #! line of {0:?} follows a byte-order mark, so Linux does not see it")]
    ByteOrderMark(String),
    #[error("{program:?} is built for another architecture ({machine})")]
    Architecture { program: String, machine: String },
    #[error("{0:?} does not have the execute bit")]
    NotExecutable(String),
    #[error("{0:?} is neither a binary nor a script with a #! line")]
    Format(String),
    #[error("{0}")]
    Other(String),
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

/// Names the step that a fallible operation belongs to.
pub(crate) trait Step<T> {
    /// `step` completes the sentence "cannot …".
    fn step(self, step: impl fmt::Display) -> Result<T, Fault>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T, Fault> {
        self.map_err(|error| Fault::new(step, error))
    }
}

/// Names the step of a fallible operation, and makes its failure an [`Error::Internal`].
pub(crate) fn internal<T>(result: Result<T, impl Into<io::Error>>, step: &str) -> Result<T, Error> {
    result.step(step).map_err(Error::Internal)
}
