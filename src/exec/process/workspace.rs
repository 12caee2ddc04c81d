//! Gives a program a private copy of its workspace, in place of the folder itself.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandbox_runner::Access;
use tokio_util::sync::CancellationToken;

use crate::base::sync::offload;
use crate::base::text;
use crate::exec::files::paths::resolve;
use crate::exec::host::Host;
use crate::exec::protect::Search;
use crate::manifest::grant::GrantKind;
use crate::policy::git_settings::is_dot_git;
use crate::policy::granted::Granted;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Denied, Failure};
use crate::workspace::{Checkout, Rules, Slot, Workspace, git};

/// How many calls can run in one workspace at once. Each needs a copy.
const MAX_COPIES: usize = 8;
/// The same for calls whose parents may hold those copies, and be waiting for them.
const MAX_COPIES_WHEN_NESTED: usize = 32;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_WITHHELD: usize = 16;

/// A workspace, and the copy that one program gets.
#[derive(Clone, PartialEq)]
pub struct Mount {
    pub workspace: GrantedPath,
    pub copy: PathBuf,
    /// What the program cannot read, and a grant could open.
    pub withheld: Vec<PathBuf>,
}

/// Waits up to `timeout` for a copy that is free, and brings it up to date.
pub async fn check_out(
    workspace: &Workspace,
    granted: &Granted,
    host: &Host,
    state_folder: Option<&Path>,
    timeout: Option<Duration>,
) -> Result<(Checkout, Mount), Failure> {
    let state_folder = state_folder.ok_or_else(|| {
        Code::INVALID_CONFIG
            .because("a workspace needs a state folder, where its copy and its changes are kept")
    })?;
    let grant = GrantedPath {
        named: workspace.named.clone(),
        canonical: workspace.path().into(),
        access: Access::Write,
        is_runtime: false,
    };
    let own_folders = Vec::from_iter(host.private_folders().iter().map(|folder| resolve(folder)));
    check(&grant.canonical, granted, &own_folders)?;
    let slot = claim(workspace, state_folder, timeout).await?;

    let mut secret = own_folders.clone();
    secret.extend(host.config()?.secret_files().map(resolve));
    let protected = granted.protected.clone();
    let grants = granted.paths.clone();
    let served = Arc::clone(&workspace.served);
    // A nested call waits for no copy, which its parent may hold. Nobody holds the lock while a program runs.
    let lock_timeout = timeout.filter(|timeout| !timeout.is_zero());
    // If this future is dropped, the copying stops.
    let cancel = CancellationToken::new();
    let _cancel_on_drop = cancel.clone().drop_guard();
    offload(move || {
        let top = &grant.canonical;
        let search = Search::new(&protected, std::slice::from_ref(&grant), &own_folders);
        let found = search.find_in_grants().map_err(|error| {
            Code::WORKSPACE_UNAVAILABLE.because(format!(
                "cannot search the workspace for protected paths: {error}"
            ))
        })?;
        let hidden = found
            .hidden
            .into_iter()
            .chain(found.own)
            .chain(secret.clone());
        let rules = Rules::new(
            top,
            &protected,
            &grants,
            hidden.collect(),
            found
                .frozen
                .into_iter()
                .chain(served.iter().cloned())
                .collect(),
        );
        let rules = rules.with_links(
            found
                .linked
                .into_iter()
                .map(|link| (link.name, link.real))
                .collect(),
        );
        let checkout = slot.check_out(rules, lock_timeout, &cancel)?;

        let mut withheld = checkout.hidden.clone();
        withheld.retain(|path| !secret.contains(path) && !protected.denied.contains(path));
        withheld.extend(outside_repository(top).filter(|folder| {
            !grants
                .iter()
                .any(|grant| folder.starts_with(&grant.canonical))
        }));
        let mount = Mount {
            copy: checkout.path().into(),
            workspace: grant,
            withheld,
        };
        Ok((checkout, mount))
    })
    .await
}

/// Refuses a workspace that could be no transaction, before anything is copied.
fn check(workspace: &Path, granted: &Granted, own_folders: &[PathBuf]) -> Result<(), Failure> {
    let refusal = |reason: String| {
        Code::INVALID_CONFIG.because(format!(
            "cannot use {} as the workspace: {reason}",
            workspace.display()
        ))
    };
    if let Some(own) = own_folders.iter().find(|own| workspace.starts_with(own)) {
        return Err(refusal(format!(
            "it is, or is in, the sandbox's own folder, {}",
            own.display()
        )));
    }
    if let Some(reserved) = super::reserved::overlapped_by(workspace) {
        return Err(refusal(format!("the sandbox has its own {reserved}"))
            .suggest("Name the project's own folder."));
    }
    let is_around = |grant: &&GrantedPath| {
        grant.access == Access::Write
            && workspace.starts_with(&grant.canonical)
            && grant.canonical != workspace
    };
    match granted.paths.iter().find(is_around) {
        Some(grant) => Err(refusal(format!(
            "the write grant of {} would let a program change it directly",
            grant.named.display()
        ))
        .suggest(
            "Grant only the folders beside the workspace, or make that folder the workspace.",
        )),
        None => Ok(()),
    }
}

async fn claim(
    workspace: &Workspace,
    state_folder: &Path,
    timeout: Option<Duration>,
) -> Result<Slot, Failure> {
    let copies = if timeout == Some(Duration::ZERO) {
        MAX_COPIES_WHEN_NESTED
    } else {
        MAX_COPIES
    };
    let began = Instant::now();
    loop {
        let workspace = workspace.clone();
        let state_folder = state_folder.to_owned();
        if let Some(slot) = offload(move || Slot::claim(&workspace, &state_folder, copies)).await? {
            return Ok(slot);
        }
        if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            return Err(Code::BUSY.because(format!(
                "{copies} other calls are running in the workspace, each in a copy of its own"
            )));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The repository of a worktree or a submodule, whose `.git` is a file that leads out of it.
fn outside_repository(workspace: &Path) -> Option<PathBuf> {
    let file = workspace.join(".git");
    file.symlink_metadata()
        .ok()
        .filter(|status| status.is_file() && status.len() <= git::MAX_CONFIG)?;
    let folder = git::pointed_to(&file, &fs::read(&file).ok()?)?
        .canonicalize()
        .ok()?;
    let repository = folder.ancestors().find(|folder| is_dot_git(folder))?;
    (!repository.starts_with(workspace)).then(|| repository.into())
}

impl Mount {
    /// The grants that are mounted beside the copy. It stands in for the write grants in the workspace.
    pub fn other_grants(&self, grants: &[GrantedPath]) -> Vec<GrantedPath> {
        let top = &self.workspace.canonical;
        let is_replaced = |grant: &GrantedPath| {
            grant.canonical == *top
                || (grant.access == Access::Write && grant.canonical.starts_with(top))
        };
        grants
            .iter()
            .filter(|grant| !is_replaced(grant))
            .cloned()
            .collect()
    }

    /// Where the program finds the copy, in a sandbox whose private folders are under `root`.
    pub fn path(&self, root: &str) -> &Path {
        if root.is_empty() {
            &self.workspace.canonical
        } else {
            &self.copy
        }
    }

    /// Without namespaces, rewrites an argument that is a path in the workspace, or has one after its first `=`.
    pub fn rebase(&self, root: &str, word: OsString) -> OsString {
        if root.is_empty() {
            return word;
        }
        let bytes = word.as_bytes();
        let starts = [0]
            .into_iter()
            .chain(memchr::memchr(b'=', bytes).map(|position| position + 1));
        for (option, path) in starts.map(|start| bytes.split_at(start)) {
            for top in [&self.workspace.canonical, &self.workspace.named] {
                if let Some(rest @ ([] | [b'/', ..])) =
                    path.strip_prefix(top.as_os_str().as_bytes())
                {
                    return OsStr::from_bytes(
                        &[option, self.copy.as_os_str().as_bytes(), rest].concat(),
                    )
                    .into();
                }
            }
        }
        word
    }

    pub fn variables(&self, root: &str) -> [(OsString, OsString); 2] {
        [
            ("SKILL_WORKSPACE".into(), self.path(root).into()),
            // Python's caches would be listed among the changes, and make parallel calls conflict.
            ("PYTHONDONTWRITEBYTECODE".into(), "1".into()),
        ]
    }

    /// What was withheld, for the result of a call that failed. The paths that its `log` mentions come first.
    pub fn withheld(&self, log: &str) -> Vec<Denied> {
        let mut paths = Vec::from_iter(&self.withheld);
        paths.sort_by_cached_key(|path| {
            (
                !log.contains(&*path.file_name().unwrap_or_default().to_string_lossy()),
                *path,
            )
        });
        let named = paths.into_iter().take(MAX_WITHHELD).map(|path| Denied {
            kind: "path".into(),
            name: text::shorten(&path.to_string_lossy(), 1024).into(),
            flag: Some(GrantKind::Read.flag(&path.to_string_lossy())),
        });
        named.collect()
    }
}
