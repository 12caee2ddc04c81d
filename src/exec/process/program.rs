//! A skill's program as the runner needs it: what it may see and use, and how it is started.

use std::collections::BTreeMap;
use std::ffi::OsString;

use sandbox_runner::{Call, Capture, Node, Spec, StartError, Stream, View};

use super::addresses::Unaddressed;
use super::own_files::OwnFiles;
use super::sandboxes::Sandboxes;
use super::view::{self, Layout};
use super::workspace::Mount;
use super::{environment, script};
use crate::base::limits::Limit;
use crate::base::names::{Argument, Variable};
use crate::broker::Egress;
use crate::exec::definition::Definition;
use crate::exec::files::paths;
use crate::exec::host::Host;
use crate::manifest::Source;
use crate::manifest::needed_clients::NeededClients;
use crate::policy::granted::Granted;
use crate::result::{Code, Failure};

/// How many bytes from the end of stderr a result includes.
pub const MAX_STDERR: usize = 8 << 10;

pub struct Program {
    /// The first words of its command line: its interpreter, if it needs one, and its path.
    pub start: Result<Vec<String>, StartError>,
    pub layout: Layout,
    /// Whether a server starts the program itself ahead of a call, as its manifest asks.
    pub is_prestarted: bool,
    pub pool: Sandboxes,
}

impl Program {
    pub fn new(
        source: &Source,
        granted: &Granted,
        host: &Host,
        workspace: Option<Mount>,
    ) -> Result<Self, Failure> {
        let manifest = &source.manifest;
        let mut layout =
            Layout::with_workspace(granted, Some(&source.folder.path), host, workspace)?;
        if manifest.output.cwd && layout.workspace.is_none() {
            let added = layout.add_cwd(&source.folder.path);
            added.map_err(|message| Code::INVALID_MANIFEST.because(message))?;
        }
        if !manifest.input.files.is_empty() {
            layout.view.insert(
                paths::IN,
                Node::Inputs {
                    unchanged: Vec::new(),
                },
            );
        }
        if granted.state {
            layout.view.insert(view::STATE, Node::Seeded);
        }
        Ok(Self {
            pool: pool(granted, host, layout.view.clone(), None)?
                .with_workspace(&layout, granted, host),
            start: script::start(&manifest.command.program, &source.folder),
            // It may read its workspace or its state before its stdin, and would find them empty.
            is_prestarted: manifest.prestart && layout.workspace.is_none() && !granted.state,
            layout,
        })
    }

    /// The runner's call, for a sandbox whose private folders are under `root`. Its stdin is still empty.
    pub fn call(
        &self,
        skill: &Definition,
        arguments: &[Unaddressed],
        egress: &Egress,
        root: &str,
    ) -> Call {
        let workspace = self.layout.workspace.as_ref();
        let cwd = match workspace {
            Some(mount) => mount.path(root).into(),
            None if skill.manifest().output.cwd => [root, view::CWD].concat().into(),
            None => [root, view::FOLDER].concat().into(),
        };
        let program = &skill.manifest().command.program;
        let own_files = self.own_files(skill, root);
        let start = self.start.iter().flatten().map(|word| match &own_files {
            Some(own_files) if word == program && script::is_in_folder(word) => {
                own_files.anchored(word)
            }
            Some(own_files) => view::rebase(root, &own_files.text(word)),
            None => view::rebase(root, word),
        });
        let arguments = arguments.iter().map(|word| word.fill(egress));
        let arguments = arguments.map(|word| match workspace {
            Some(mount) => mount.rebase(root, word.into()),
            None => word.into(),
        });
        let mut env = self.env(skill, egress, root);
        env.extend(egress.env.iter().cloned());
        Call {
            argv: start.map(Into::into).chain(arguments).collect(),
            env: env.into_iter().collect(),
            cwd,
            files: environment::files(root),
            timeout: skill.granted.limits.time(Limit::Timeout),
            capture: Some(Capture {
                stdin: Vec::new(),
                stdout: skill.granted.limits.amount(Limit::Output),
                // The extra bytes are masked and then dropped, so that no part of a secret begins the text that is kept.
                stderr: (MAX_STDERR + egress.mask.max_length()) as u64,
                live_stderr: None,
            }),
        }
    }

    /// What rewrites the manifest's relative paths, if the program does not start among the skill's own files.
    pub fn own_files<'a>(&self, skill: &'a Definition, root: &str) -> Option<OwnFiles<'a>> {
        if self.layout.workspace.as_ref()?.workspace.canonical == skill.source.folder.path {
            return None;
        }
        Some(OwnFiles::new(
            &skill.source.folder.path,
            &skill.manifest().command.program,
            root,
        ))
    }

    fn env(&self, skill: &Definition, egress: &Egress, root: &str) -> BTreeMap<OsString, OsString> {
        let own_files = self.own_files(skill, root);
        let clients = NeededClients::by(skill.manifest());
        let fill = |(name, Argument(text)): (&Variable, &Argument)| {
            let value = Unaddressed {
                places: clients.addresses_in(text),
                text: text.clone(),
            };
            let value = match &own_files {
                Some(own_files) => own_files.variable(&name.0, &value.fill(egress)),
                None => value.fill(egress),
            };
            (name.clone(), Argument(value))
        };
        let constants = skill.manifest().env.iter().map(fill).collect();
        let mut env = environment::environment(&skill.granted, &self.layout, &constants, root);
        let mut paths = vec![
            ("SKILL_DIR", view::FOLDER),
            ("SKILL_OUT", view::OUT),
            ("SKILL_CONTEXT", view::CONTEXT),
            ("SKILL_METADATA", view::METADATA),
        ];
        if skill.granted.state {
            paths.push(("SKILL_STATE", view::STATE));
        }
        for (name, path) in paths {
            env.insert(name.into(), [root, path].concat().into());
        }
        env
    }
}

/// The sandboxes for a program with these grants. Without `stdio`, init feeds it its input and captures its output.
pub fn pool(
    granted: &Granted,
    host: &Host,
    view: View,
    stdio: Option<[Stream; 3]>,
) -> Result<Sandboxes, Failure> {
    // Every field is named, so that a new kind of grant cannot be left unenforced.
    let Granted {
        limits,
        memory_slack,
        min_level,
        syscalls,
        devices,
        // In the view: see `view.rs`.
        system: _,
        packaged: _,
        paths: _,
        packages: _,
        // For each call: see `sandboxes.rs`.
        protected: _,
        // In the variables: see `environment.rs`.
        runtimes: _,
        env: _,
        // For each attempt: see `state.rs`.
        state: _,
        // The broker's.
        hosts: _,
        clients: _,
        secrets: _,
        api: _,
        // The pipeline's.
        skills: _,
        health: _,
        recovery: _,
    } = granted;
    let limits = sandbox_runner::Limits {
        cpu: limits.time(Limit::Cpu),
        memory: limits.amount(Limit::Memory),
        memory_slack: *memory_slack,
        disk: limits.amount(Limit::Disk),
        disk_growth: limits.amount(Limit::DiskGrowth),
        open_files: limits.amount(Limit::OpenFiles),
        processes: limits.amount(Limit::Processes),
    };
    let spec = Spec {
        view,
        syscalls: syscalls.clone(),
        limits,
        stdio: stdio.unwrap_or([Stream::Pipe; 3]),
        allows_capture: stdio.is_none(),
        devices: devices.iter().cloned().collect(),
        egress_ports: granted.egress_ports(),
        hosts: granted.hosts.for_runner(),
        min_level: *min_level,
        cgroup: host.cgroup()?,
    };
    Ok(Sandboxes::new(spec, granted, host))
}
