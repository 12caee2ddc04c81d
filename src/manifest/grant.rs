//! The kinds of grant: what a manifest can ask for, and an operator can give.
//!
//! This file is the one definition of each kind. `[needs]`, `[on_request]`, the flags, `config.toml`, the stored form
//! and the report of `check` are all made from it. For a new kind, add a variant to [`Grant`] and follow the compiler.

use std::ffi::OsStr;
use std::path::PathBuf;

use strum::{EnumDiscriminants, VariantArray};

use super::hosts::HostRule;
use crate::base::id::SkillId;
use crate::base::names::{ClientName, SyscallName, Variable};
use crate::base::text;

/// One thing of the host's that a skill may use. [`GrantKind`] has the same variants, without the values.
#[derive(Clone, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(name(GrantKind), derive(PartialOrd, Ord, VariantArray))]
pub enum Grant {
    Read(PathBuf),
    Write(PathBuf),
    Device(PathBuf),
    Env(Variable),
    Host(HostRule),
    Client(ClientName),
    Secret(Variable),
    Syscall(SyscallName),
    Skill(SkillId),
    State,
}

/// How users write and read one kind of grant.
pub struct Syntax {
    /// Its key in a manifest's `[needs]`, and in a policy's `[on_request]`.
    pub need: &'static str,
    /// Its key in `config.toml` and in the store, so it can never change.
    pub setting: &'static str,
    /// Its flag, without the dashes in front.
    pub flag: &'static str,
    pub value: ValueType,
    /// The flag's help.
    pub help: &'static str,
    /// Completes "It asks to …", before the values.
    pub asks_to: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ValueType {
    /// A list of host paths.
    Path,
    /// A list of names, which the help shows as this placeholder.
    Name(&'static str),
    /// True or false.
    Switch,
}

impl GrantKind {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn syntax(self) -> Syntax {
        match self {
            Self::Read => Syntax {
                need: "read",
                setting: "allow_read",
                flag: "allow-read",
                value: ValueType::Path,
                help: "Show a host file or folder, read-only, at its own path",
                asks_to: "read the host's",
            },
            Self::Write => Syntax {
                need: "write",
                setting: "allow_write",
                flag: "allow-write",
                value: ValueType::Path,
                help: "Show a host file or folder, writable, at its own path",
                asks_to: "change the host's",
            },
            Self::Device => Syntax {
                need: "devices",
                setting: "allow_device",
                flag: "allow-device",
                value: ValueType::Path,
                help: "Give it a serial port, a GPIO chip, an I2C, SPI, V4L2 or IIO device, or can:INTERFACE",
                asks_to: "use the devices",
            },
            Self::Env => Syntax {
                need: "env",
                setting: "allow_env",
                flag: "allow-env",
                value: ValueType::Name("NAME"),
                help: "Pass on one of your environment variables",
                asks_to: "see your variables",
            },
            Self::Host => Syntax {
                need: "hosts",
                setting: "allow_host",
                flag: "allow-host",
                value: ValueType::Name("HOST:PORT"),
                help: "Let it reach NAME:PORT, *.SUFFIX:PORT or ADDRESS:PORT; for UDP, put udp:// first",
                asks_to: "connect to",
            },
            Self::Client => Syntax {
                need: "clients",
                setting: "allow_client",
                flag: "allow-client",
                value: ValueType::Name("NAME"),
                help: "Let it use one of the clients in config.toml, whose credential it never sees",
                asks_to: "use the clients",
            },
            Self::Secret => Syntax {
                need: "secrets",
                setting: "allow_secret",
                flag: "allow-secret",
                value: ValueType::Name("NAME"),
                help: "Hand it a secret, as a variable of that name",
                asks_to: "see the secrets",
            },
            Self::Syscall => Syntax {
                need: "syscalls",
                setting: "allow_syscall",
                flag: "allow-syscall",
                value: ValueType::Name("NAME"),
                help: "Allow a system call that the policy does not",
                asks_to: "make the system calls",
            },
            Self::Skill => Syntax {
                need: "skills",
                setting: "allow_skill",
                flag: "allow-skill",
                value: ValueType::Name("ID"),
                help: "Let it call this published skill: as its fallback, as a step, or through $SKILL_API",
                asks_to: "call the skills",
            },
            Self::State => Syntax {
                need: "state",
                setting: "allow_state",
                flag: "allow-state",
                value: ValueType::Switch,
                help: "Give it a private folder, $SKILL_STATE, that lasts between calls",
                asks_to: "keep a private folder between calls",
            },
        }
    }

    /// Whether `value` is a path on the host, as a grant of this kind.
    pub fn is_path(self, value: &OsStr) -> bool {
        let is_bus =
            self == Self::Device && sandbox_runner::can_interface(value.as_ref()).is_some();
        self.syntax().value == ValueType::Path && !is_bus
    }

    /// The grant of this kind for `value`. A path is taken as it is, and a switch ignores its value.
    pub fn parse(self, value: &OsStr) -> Result<Grant, String> {
        let name = value.to_string_lossy().into_owned();
        Ok(match self {
            Self::Read => Grant::Read(value.into()),
            Self::Write => Grant::Write(value.into()),
            Self::Device => Grant::Device(value.into()),
            Self::Env => Grant::Env(name.try_into()?),
            Self::Host => Grant::Host(name.try_into()?),
            Self::Client => Grant::Client(name.try_into()?),
            Self::Secret => Grant::Secret(name.try_into()?),
            Self::Syscall => Grant::Syscall(name.try_into()?),
            Self::Skill => Grant::Skill(name.try_into()?),
            Self::State => Grant::State,
        })
    }

    /// The flag that grants `value`, as an operator would type it in a shell.
    pub fn flag(self, value: &str) -> String {
        let syntax = self.syntax();
        match syntax.value {
            ValueType::Switch => format!("--{}", syntax.flag),
            ValueType::Path | ValueType::Name(_) => flag(syntax.flag, value),
        }
    }
}

impl Grant {
    pub fn kind(&self) -> GrantKind {
        self.into()
    }

    /// The value as users write it. A switch has none.
    pub fn value(&self) -> String {
        match self {
            Self::Read(path) | Self::Write(path) | Self::Device(path) => path.display().to_string(),
            Self::Env(name) | Self::Secret(name) => name.0.clone(),
            Self::Host(rule) => rule.to_string(),
            Self::Client(name) => name.to_string(),
            Self::Syscall(name) => name.0.clone(),
            Self::Skill(id) => id.to_string(),
            Self::State => String::new(),
        }
    }
}

/// `--NAME VALUE`, quoted for a shell. `name` may be a key of `config.toml`, with its underscores.
pub fn flag(name: &str, value: &str) -> String {
    format!("--{} {}", name.replace('_', "-"), text::shell_word(value))
}
