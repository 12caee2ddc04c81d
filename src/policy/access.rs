//! Who is calling, and what they may do.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::digest::sha256;
use crate::base::{json, text};
use crate::result::{Code, Failure};

/// The permission that includes every other.
pub const ADMIN: &str = "admin";
/// The permission to run a shell command with an added skill's packages and grants.
pub const RUN_CODE: &str = "run_code";
/// The caller's name for what the supervisor does by itself.
pub const OURSELVES: &str = "sandbox";
/// How the name of a schedule begins, as a caller.
pub const SCHEDULE: &str = "schedule:";
/// The permission that lets a token make a call for another user.
const ACT_AS: &str = "act_as";
const MAX_NAME: usize = 256;

/// How a caller proves who they are.
#[derive(Clone, Default)]
pub enum Credential {
    /// No credential: whoever can open the state folder is its admin.
    #[default]
    Operator,
    Token(String),
    /// The hash of a token that was presented earlier, and may have expired or been revoked since.
    Shown(String),
    /// A caller whom a front end has already authenticated.
    Known(Caller),
}

/// An authenticated caller. It is stored with each job.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Caller {
    /// Such as `operator`, `token:NAME`, `jwt:SUBJECT` or `unknown`.
    #[serde(rename = "name")]
    pub name: String,
    /// On whose behalf the call is made.
    #[serde(rename = "user")]
    pub user: Option<String>,
    #[serde(rename = "permissions")]
    permissions: BTreeSet<String>,
    /// The hash of the caller's token, if it is one that this store issued.
    #[serde(rename = "token")]
    token: Option<String>,
}

impl Caller {
    /// A caller with no permissions.
    pub fn unknown() -> Self {
        Self::known("unknown".into(), None, BTreeSet::new())
    }

    /// The server, when it acts by itself.
    pub fn ourselves() -> Self {
        Self::admin(OURSELVES)
    }

    pub fn admin(name: &str) -> Self {
        Self::known(name.into(), None, [ADMIN.into()].into())
    }

    /// A caller whom a front end has authenticated by its own means.
    pub fn known(name: String, user: Option<String>, permissions: BTreeSet<String>) -> Self {
        Self {
            name,
            user,
            permissions,
            token: None,
        }
    }

    /// The holder of one of our tokens, which has the hash `token`.
    pub fn with_token(self, token: String) -> Self {
        Self {
            token: Some(token),
            ..self
        }
    }

    /// The credential with which to authenticate this caller again, as a job does when it starts.
    pub fn again(self) -> Credential {
        self.token
            .clone()
            .map_or(Credential::Known(self), Credential::Shown)
    }

    pub fn act_as(&mut self, user: &str) -> Result<(), Failure> {
        check_name("a user's id", user).map_err(|message| Code::INVALID_INPUT.because(message))?;
        if self.user.as_deref() != Some(user) {
            self.require([ACT_AS], "call for another user")?;
            self.user = Some(user.into());
        }
        Ok(())
    }

    /// A digest that differs for each caller and user.
    pub fn key(&self) -> String {
        sha256(json::to_string(&(&self.name, &self.user)))
    }

    pub fn is_admin(&self) -> bool {
        self.permissions.contains(ADMIN)
    }

    pub fn holds(&self, permission: &str) -> bool {
        self.is_admin() || self.permissions.contains(permission)
    }

    /// `what` completes "may not …".
    pub fn require(
        &self,
        needed: impl IntoIterator<Item: AsRef<str>>,
        what: &str,
    ) -> Result<(), Failure> {
        let missing = needed.into_iter().filter(|name| !self.holds(name.as_ref()));
        let missing: Vec<_> = missing.map(|name| name.as_ref().to_owned()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let message = format!(
            "{} may not {what}: it lacks {}",
            self.name,
            text::shorten(&missing.join(", "), 1000)
        );
        Err(Code::PERMISSION_DENIED
            .because(message)
            .detail("missing", missing))
    }
}

/// What is stored of a token. It is random and long, so a quick hash is enough.
pub fn hash(secret: &str) -> String {
    sha256(secret.trim())
}

/// For a name that a caller chooses. `what` begins the error.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME || name.contains(text::is_control) {
        return Err(format!(
            "{what} must have 1 to {MAX_NAME} bytes, and no control character"
        ));
    }
    Ok(())
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Operator => "the operator",
            Self::Token(_) | Self::Shown(_) => "a token",
            Self::Known(caller) => &caller.name,
        })
    }
}
