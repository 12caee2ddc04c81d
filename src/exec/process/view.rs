//! The files that a program sees: the system's, its own, its private folders and its grants.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Node, Owner, View};

use super::packaged::Packaged;
pub use super::reserved::{FOLDER, OUT, rebase, rebase_list};
use super::reserved::{RELOCATED, check_not_reserved};
use super::system_files::{add_devices, add_etc, expand};
use super::workspace::Mount;
use crate::base::folders;
use crate::exec::files::paths::{IN, resolve};
use crate::exec::host::Host;
use crate::policy::granted::Granted;
use crate::policy::packages;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure};

/// The working folder of a skill with `output.cwd`.
pub const CWD: &str = "/run/skill/cwd";
pub const STATE: &str = "/run/skill/state";
pub const CONTEXT: &str = "/run/skill/context.json";
pub const METADATA: &str = "/run/skill/metadata.json";

/// Private folders that a grant may cover. Each has its usual path, and the path that is used instead in that case.
const HOME: (&str, &str) = ("/home/skill", "/run/skill/home");
const TMP: (&str, &str) = ("/tmp", "/run/skill/tmp");
const VAR_TMP: &str = "/var/tmp";

/// How many entries of the skill's folder are mirrored in its writable working folder, at most.
const MAX_MIRRORED: usize = 500;

/// A view, and where its private folders ended up.
#[derive(Clone)]
pub struct Layout {
    pub view: View,
    pub home: &'static str,
    pub tmp: &'static str,
    /// The workspace is not in `view`, as it has to go over whatever the other grants withhold there.
    pub workspace: Option<Mount>,
    workspace_at: Option<PathBuf>,
    /// The supervisor's own folders, which are covered wherever a mount would expose them.
    hidden_folders: Vec<PathBuf>,
    /// The canonical paths of the files that hold the operator's secrets.
    secret_files: Vec<PathBuf>,
    denied: Vec<PathBuf>,
    /// These files are not in `view`, as they can change from one call to the next.
    packaged: Option<Packaged>,
}

impl Layout {
    /// `folder` is the skill's folder. `sandbox run` has none.
    pub fn new(granted: &Granted, folder: Option<&Path>, host: &Host) -> Result<Self, Failure> {
        Self::with_workspace(granted, folder, host, None)
    }

    pub fn with_workspace(
        granted: &Granted,
        folder: Option<&Path>,
        host: &Host,
        workspace: Option<Mount>,
    ) -> Result<Self, Failure> {
        let secret_files = host.config()?.secret_files().map(resolve).collect();
        let layout = Self::build(
            granted,
            folder,
            workspace,
            host.private_folders(),
            secret_files,
            Packaged::new(granted, host),
        );
        layout.map_err(|message| Code::INVALID_CONFIG.because(message))
    }

    fn build(
        granted: &Granted,
        folder: Option<&Path>,
        workspace: Option<Mount>,
        hidden_folders: Vec<PathBuf>,
        secret_files: Vec<PathBuf>,
        packaged: Option<Packaged>,
    ) -> Result<Self, String> {
        let denied = &granted.protected.denied;
        let mut paths = granted.paths.clone();
        if let Some(packages) = &granted.packages {
            paths.extend(packages.paths_outside(&granted.system));
        }
        paths.retain(|grant| !denied.contains(&grant.canonical));
        let mut in_workspace = Vec::new();
        if let Some(mount) = &workspace {
            paths = mount.other_grants(&paths);
            let is_inside =
                |grant: &mut GrantedPath| grant.canonical.starts_with(&mount.workspace.canonical);
            in_workspace.extend(paths.extract_if(.., is_inside));
            paths.push(mount.workspace.clone());
        }
        let grants = distinct(&paths)?;
        let covered = |path: &str| {
            grants
                .iter()
                .any(|grant| Path::new(path).starts_with(&grant.canonical))
        };
        let choose = |(usual, alternative)| if covered(usual) { alternative } else { usual };
        let mut layout = Self {
            view: View::default(),
            home: choose(HOME),
            tmp: choose(TMP),
            workspace,
            workspace_at: None,
            hidden_folders,
            secret_files,
            denied: denied.clone(),
            packaged,
        };

        let private = [
            layout.home,
            layout.tmp,
            VAR_TMP,
            OUT,
            "/run/skill",
            "/dev/shm",
        ];
        let private: Vec<_> = private.into_iter().filter(|path| !covered(path)).collect();
        for path in &private {
            layout.view.insert(path, Node::Scratch);
        }
        add_devices(&mut layout.view);
        add_etc(&mut layout.view, layout.home);
        let mut real_folders = HashMap::new();
        for path in expand(&granted.system) {
            let is_granted = grants
                .iter()
                .any(|grant| path.starts_with(&grant.canonical));
            if !is_granted
                && !denied
                    .iter()
                    .any(|denied| resolve(&path).starts_with(denied))
            {
                layout.add_system(&path, &mut real_folders)?;
            }
        }
        if let Some(folder) = folder {
            if folder.parent().is_none() {
                return Err("a skill's folder cannot be /".into());
            }
            layout.bind(FOLDER, folder, Access::Read, Owner::Program);
            layout.hide_workspace_files(folder);
        }
        if let Some(packages) = &granted.packages {
            layout.bind(
                packages::MOUNT,
                &packages.folder,
                Access::Read,
                Owner::Operator,
            );
        }
        layout.add_grants(&grants, &paths, &private);
        // Without namespaces a program needs these at their own paths, as a runtime's scripts name those.
        for grant in distinct(&in_workspace)? {
            layout.bind(
                relocated(&grant.canonical),
                &grant.canonical,
                Access::Read,
                Owner::Operator,
            );
        }
        // A device, or a granted list of devices, brings folders from here that no grant names.
        for path in denied
            .iter()
            .filter(|path| path.starts_with("/sys/devices"))
        {
            layout.view.insert(path, Node::Hidden);
        }
        layout.hide_secrets()?;
        Ok(layout)
    }

    /// Tells whether the program can read a canonical host path. It does not know which paths the policy's `hidden`
    /// list withholds inside a grant: each call searches for those.
    pub fn shown(&self) -> impl Fn(&Path) -> bool {
        let mut view = self.view.clone();
        if let Some(packaged) = &self.packaged {
            packaged.add_to(&mut view);
        }
        move |host_path| {
            let is_in_workspace = |mount: &Mount| host_path.starts_with(&mount.workspace.canonical);
            !self.denied.iter().any(|path| host_path.starts_with(path))
                && (view.shows(host_path) || self.workspace.as_ref().is_some_and(is_in_workspace))
        }
    }

    /// Whether the canonical `path` is in one of the supervisor's own folders, or holds a secret's file.
    pub fn is_supervisors(&self, path: &Path) -> bool {
        self.hidden_folders
            .iter()
            .any(|folder| path.starts_with(resolve(folder)))
            || self.secret_files.iter().any(|file| file.starts_with(path))
    }

    /// Adds a writable working folder that mirrors the skill's folder: it has the same subfolders, and a symlink to
    /// each file. A subfolder is a symlink too if its name begins with a dot, if it is one of the supervisor's own, or
    /// if its entries would exceed [`MAX_MIRRORED`].
    pub fn add_cwd(&mut self, folder: &Path) -> Result<(), String> {
        let hidden_folders: Vec<_> = self
            .hidden_folders
            .iter()
            .map(|path| resolve(path))
            .collect();
        let mut pending = VecDeque::from([(PathBuf::new(), true)]);
        let mut entries_left = MAX_MIRRORED;
        while let Some((path, is_folder)) = pending.pop_front() {
            let [source, mirror, target] = [folder, CWD.as_ref(), FOLDER.as_ref()]
                .map(|top| top.join(&path).components().collect::<PathBuf>());
            let mut entries = None;
            if is_folder
                && !hidden_folders.contains(&source)
                && let Ok(listing) = fs::read_dir(&source)
            {
                entries = Some(listing.flatten().take(entries_left + 1).collect::<Vec<_>>());
            }
            match entries.filter(|entries| entries.len() <= entries_left) {
                Some(mut entries) => {
                    entries_left -= entries.len();
                    entries.sort_by_key(fs::DirEntry::file_name);
                    pending.extend(entries.iter().map(|entry| {
                        let is_hidden = entry.file_name().as_bytes().starts_with(b".");
                        (
                            path.join(entry.file_name()),
                            !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()),
                        )
                    }));
                    self.view.insert(mirror, Node::Scratch);
                }
                None if source == folder => {
                    return Err(format!(
                        "output.cwd needs a folder that can be listed, with at most {MAX_MIRRORED} entries at its top"
                    ));
                }
                None => self.view.insert(mirror, Node::Link(target.into())),
            }
        }
        Ok(())
    }

    /// A skill's folder is shown whole. If the workspace is that folder or is in it, its hidden files are covered.
    fn hide_workspace_files(&mut self, folder: &Path) {
        let mounts = self.workspace.iter();
        for mount in mounts.filter(|mount| mount.workspace.canonical.starts_with(folder)) {
            for within in mount
                .withheld
                .iter()
                .flat_map(|path| path.strip_prefix(folder))
            {
                self.view
                    .insert(Path::new(FOLDER).join(within), Node::Hidden);
            }
        }
    }

    /// The bind of the workspace's copy, and its path in the view.
    pub fn workspace_bind(&self) -> Option<(PathBuf, Node)> {
        let bind = Node::Bind {
            source: self.workspace.as_ref()?.copy.clone().into(),
            access: Access::Write,
            owner: Owner::Operator,
        };
        Some((self.workspace_at.clone()?, bind))
    }

    /// The view with host files added under `/in`. `files` has the name under `/in` and the canonical path of each.
    pub fn with_files(&self, files: &[(String, PathBuf)]) -> Result<View, String> {
        let mut layout = self.clone();
        for (name, source) in files {
            layout.bind(
                Path::new(IN).join(name),
                source,
                Access::Read,
                Owner::Operator,
            );
        }
        layout.hide_secrets()?;
        Ok(layout.view)
    }

    /// Covers the supervisor's own folders, and refuses a view that would expose a secret's file outside them.
    fn hide_secrets(&mut self) -> Result<(), String> {
        let is_hidden = |file: &&PathBuf| {
            self.hidden_folders
                .iter()
                .any(|folder| file.starts_with(resolve(folder)))
        };
        for file in self.secret_files.iter().filter(|file| !is_hidden(file)) {
            for (_, node) in self.view.iter() {
                if let Node::Bind { source, .. } = node
                    && file.starts_with(source)
                {
                    return Err(format!(
                        "cannot show {} to a skill: {} holds a secret",
                        source.display(),
                        file.display()
                    ));
                }
            }
        }
        self.hidden_folders
            .clone()
            .iter()
            .try_for_each(|folder| self.hide(folder))
    }

    fn bind(&mut self, at: impl Into<PathBuf>, source: &Path, access: Access, owner: Owner) {
        self.view.insert(
            at,
            Node::Bind {
                source: source.into(),
                access,
                owner,
            },
        );
    }

    /// Adds a system path. A symlink is added as a symlink, as `/bin` is with a merged `/usr`. A path that the host
    /// lacks is skipped. `real_folders` has the canonical path of each folder that has been resolved.
    fn add_system(
        &mut self,
        path: &Path,
        real_folders: &mut HashMap<PathBuf, PathBuf>,
    ) -> Result<(), String> {
        check_not_reserved(path)?;
        match fs::read_link(path) {
            Ok(target) => self.view.insert(path, Node::Link(target.into())),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let real = match path.parent().zip(path.file_name()) {
                    Some((folder, name)) => {
                        let known = real_folders.entry(folder.into());
                        known.or_insert_with(|| resolve(folder)).join(name)
                    }
                    None => resolve(path),
                };
                self.bind(path, &real, Access::Read, Owner::System)
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Mounts `grants`, which are the distinct ones among `all`. `private` lists the sandbox's private folders.
    fn add_grants(&mut self, grants: &[&GrantedPath], all: &[GrantedPath], private: &[&str]) {
        let in_private = |path: &Path| private.iter().any(|folder| path.starts_with(folder));
        let must_relocate = |path: &Path| {
            let enclosing = |grant: &&&GrantedPath| {
                grant.access == Access::Read && path.starts_with(&grant.canonical)
            };
            grants
                .iter()
                .filter(enclosing)
                .any(|grant| in_private(&grant.canonical))
        };
        let mut links = Vec::new();
        for GrantedPath {
            canonical, access, ..
        } in grants
        {
            let mut mount_point = canonical.clone();
            if must_relocate(canonical) {
                mount_point = relocated(canonical);
                links.push((canonical, mount_point.clone()));
            }
            match &self.workspace {
                Some(mount) if mount.workspace.canonical == *canonical => {
                    self.workspace_at = Some(mount_point)
                }
                _ => self.bind(mount_point, canonical, *access, Owner::Operator),
            }
        }
        // A path that was named through a symlink works under that name too.
        let renamed = all.iter().filter(|grant| grant.named != grant.canonical);
        links.extend(renamed.map(|grant| (&grant.named, grant.canonical.clone())));
        links.sort();
        for (path, target) in links {
            if check_not_reserved(path).is_ok() {
                self.view.link_if_free(path, &target);
            }
        }
    }

    /// Covers `folder` with an empty read-only folder wherever a mount would expose it.
    fn hide(&mut self, folder: &Path) -> Result<(), String> {
        let real = resolve(folder);
        let mut covers = Vec::new();
        for (at, source, access, owner) in self.view.binds() {
            // An environment is in the state folder, and holds nothing else of it.
            if at == Path::new(packages::MOUNT) {
                continue;
            }
            let refusal = |why| {
                format!(
                    "cannot show {} to a skill: {why} the sandbox's own folder, {}",
                    source.display(),
                    folder.display()
                )
            };
            if source == real || (owner == Owner::Operator && source.starts_with(&real)) {
                return Err(refusal("it is, or is in,"));
            }
            let links = folder.ancestors().filter(|ancestor| ancestor.is_symlink());
            if access == Access::Write
                && links
                    .filter_map(Path::parent)
                    .any(|parent| resolve(parent).starts_with(source))
            {
                return Err(refusal("it could redirect a symlink on the way to"));
            }
            let Ok(within) = real.strip_prefix(source) else {
                continue;
            };
            // Only a folder that exists can be covered. Create it now, because it might otherwise appear while the
            // program runs.
            let created = folders::create_private(&real);
            if created.is_err() && access != Access::Write {
                continue;
            }
            created.map_err(|_| refusal("it could create"))?;
            covers.push(at.join(within));
        }
        for cover in covers {
            self.view.insert(cover, Node::ReadOnlyFolder);
        }
        Ok(())
    }
}

fn relocated(path: &Path) -> PathBuf {
    Path::new(RELOCATED).join(path.strip_prefix("/").unwrap_or(path))
}

/// Checks each granted path, and drops those that lie inside another with at least the same access.
fn distinct(paths: &[GrantedPath]) -> Result<Vec<&GrantedPath>, String> {
    let mut sorted: Vec<_> = paths.iter().collect();
    sorted.sort_by_key(|grant| (&grant.canonical, grant.access == Access::Read));
    let mut kept: Vec<&GrantedPath> = Vec::new();
    for grant in sorted {
        check_not_reserved(&grant.canonical)?;
        let kind = fs::metadata(&grant.canonical).map(|metadata| metadata.file_type());
        if kind.is_ok_and(|kind| {
            kind.is_socket() || kind.is_fifo() || kind.is_char_device() || kind.is_block_device()
        }) {
            return Err(format!(
                "cannot grant {}: it is neither a file nor a folder",
                grant.named.display()
            ));
        }
        let mut enclosing = kept
            .iter()
            .filter(|outer| grant.canonical.starts_with(&outer.canonical));
        if !enclosing.any(|outer| outer.access == Access::Write || grant.access == Access::Read) {
            kept.push(grant);
        }
    }
    Ok(kept)
}
