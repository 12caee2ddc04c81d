//! The `error` of a result, and the codes that the sandbox itself gives.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// Why a call failed, or a skill would not load.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Failure {
    /// Such as `TIMEOUT`. A skill may use any code, ours included: `source` says whose it is.
    pub code: String,
    /// How severe the failure is.
    pub level: Level,
    /// Who reported the failure.
    pub source: Source,
    /// Whether making the same call again is safe, and may help.
    pub retryable: bool,
    /// Whether the call used all of its attempts. This is the last attempt's error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retries_exhausted: bool,
    /// Set on a skill's own error that ends a flow, if the sandbox cannot tell whether another step did its work. A
    /// skill can print any `details`, but cannot set this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub beside_unknown_outcome: bool,
    /// What happened. It can quote a skill, so escape it before showing it.
    pub message: String,
    /// What to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
    /// Facts for programs, which depend on the code.
    #[serde(
        default,
        deserialize_with = "details",
        skip_serializing_if = "Option::is_none"
    )]
    pub details: Option<Box<Value>>,
}

/// The details may be a skill's, so they go through our parser for hostile JSON, and not `Value`'s.
fn details<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Box<Value>>, D::Error> {
    crate::base::json::Json::deserialize(from).map(|details| Some(Box::new(details.into_value())))
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let whose = match self.source {
            Source::Sandbox => "",
            Source::Skill => " (the skill's own)",
        };
        write!(formatter, "{}{whose}: {}", self.code, self.message)
    }
}

impl std::error::Error for Failure {}

/// How severe a failure is.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// The cause may go away by itself.
    Transient,
    /// Another input, or another skill, may work.
    Recoverable,
    /// Nothing that the caller changes will help.
    Unrecoverable,
    /// The skill crashed or broke a limit, and is now marked unhealthy.
    Catastrophic,
}

/// Who reported a failure.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// The supervisor's verdict.
    Sandbox,
    /// The skill's own report.
    Skill,
}

/// The sandbox's own codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code {
    pub name: &'static str,
    level: Level,
}

macro_rules! codes {
    ($($level:ident: $($name:ident)*;)*) => {
        impl Code {
            $($(pub const $name: Self = Self { name: stringify!($name), level: Level::$level };)*)*
        }
    };
}

codes! {
    Transient: TIMEOUT BUSY DEVICE_UNAVAILABLE SKILL_UNHEALTHY STORE_UNAVAILABLE WORKSPACE_UNAVAILABLE INTERNAL CANCELLED;
    Recoverable: INVALID_INPUT INVALID_OUTPUT BAD_REQUEST REQUEST_TOO_LARGE WORKSPACE_CONFLICT;
    Unrecoverable: SKILL_NOT_FOUND UNAUTHENTICATED PERMISSION_DENIED CONFIRMATION_REQUIRED
        CALL_CYCLE_DETECTED CALL_LIMIT IDEMPOTENCY_CONFLICT OUTCOME_UNKNOWN AUDIT_BROKEN RECORD_NOT_FOUND ROUTE_NOT_FOUND CHANGE_REFUSED BREAKING_CHANGE
        INVALID_MANIFEST INVALID_CONFIG GRANT_REQUIRED ISOLATION_UNAVAILABLE START_FAILED;
    Catastrophic: EXECUTION_CRASHED MEMORY_LIMIT CPU_LIMIT DISK_LIMIT OUTPUT_LIMIT PROCESS_LIMIT SYSCALL_DENIED;
}

impl Code {
    /// A failure with this code, reported by the sandbox.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure {
            code: self.name.into(),
            level: self.level,
            source: Source::Sandbox,
            retryable: [Self::TIMEOUT, Self::BUSY, Self::DEVICE_UNAVAILABLE].contains(&self),
            retries_exhausted: false,
            beside_unknown_outcome: false,
            message: message.into(),
            suggestion: None,
            details: None,
        }
    }
}

impl Failure {
    /// Whether the sandbox gave `code`. It is false for a skill's own error with the same code.
    pub(crate) fn is(&self, code: Code) -> bool {
        self.source == Source::Sandbox && self.code == code.name
    }

    /// Whether the skill itself reported this, and said that trying again will not help.
    pub(crate) fn is_skills_final_answer(&self) -> bool {
        self.source == Source::Skill && self.level != Level::Transient
    }

    /// Whether the sandbox has found that the call's work may have happened. What a skill prints makes no difference.
    pub(crate) fn is_outcome_unknown(&self) -> bool {
        match (self.source, &self.details) {
            (Source::Skill, _) => self.beside_unknown_outcome,
            (Source::Sandbox, Some(details)) => details["outcome"] == "unknown",
            (Source::Sandbox, None) => false,
        }
    }

    /// Marks that the call's work may have happened, so that the call is not made again.
    pub(crate) fn with_unknown_outcome(mut self) -> Self {
        // A skill's own details can be any JSON.
        if let Some(other) = self.details.take_if(|details| !details.is_object()) {
            self.details = Some(Box::new(json!({"details": other})));
        }
        self.retryable = false;
        self.beside_unknown_outcome = self.source == Source::Skill;
        self.detail("outcome", "unknown")
    }

    pub(crate) fn suggest(mut self, suggestion: impl Into<String>) -> Self {
        self.suggestion = Some(suggestion.into());
        self
    }

    /// Adds a key to the details, which must be absent or an object, as the sandbox's own always are.
    pub(crate) fn detail(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.get_or_insert_with(|| Box::new(json!({})))[key] = value.into();
        self
    }

    /// The exit code of `sandbox exec`.
    pub(crate) fn exit_code(&self) -> u8 {
        let for_operator = [
            Code::INVALID_MANIFEST,
            Code::INVALID_CONFIG,
            Code::GRANT_REQUIRED,
            Code::ISOLATION_UNAVAILABLE,
            Code::START_FAILED,
            Code::CHANGE_REFUSED,
            Code::BREAKING_CHANGE,
        ];
        match self.level {
            _ if for_operator.into_iter().any(|code| self.is(code)) => 2,
            Level::Recoverable | Level::Unrecoverable => 1,
            Level::Transient => 3,
            Level::Catastrophic => 4,
        }
    }
}
