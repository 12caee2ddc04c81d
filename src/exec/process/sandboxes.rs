//! A program's sandboxes. What is protected in its granted folders can change between calls, and the sandboxes that
//! were built before such a change must serve no later call.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandbox_runner::{
    Call, CallOptions, Error, Node, Pipes, Pool, Prestart, Runner, Running, Slot, Spec, StartError,
    StartKind, View,
};

use super::packaged::{EtcCopy, Packaged};
use super::verdict;
use super::view::Layout;
use crate::base::sync::{block, lock, offload};
use crate::exec::files::databases::{Databases, ReadLocks};
use crate::exec::host::Host;
use crate::exec::protect::{Marks, Search, TakeBack};
use crate::policy::granted::Granted;
use crate::result::{Denied, Failure};

/// A pool serves calls for this long before the packaged files in its view are compared with the host's again.
const PACKAGED_FILES_TRUSTED: Duration = Duration::from_secs(1);
/// How often a call starts over because a database changed while it was copied.
const MAX_COPY_RETRIES: usize = 3;

pub struct Sandboxes {
    runner: Runner,
    /// Its view withholds nothing yet.
    spec: Spec,
    search: Arc<Search>,
    /// The bind of a workspace's copy, which goes over all else at its path.
    workspace: Option<(PathBuf, Node)>,
    state_folder: Option<PathBuf>,
    packaged: Option<Packaged>,
    databases: Databases,
    latest: Mutex<Option<Latest>>,
}

/// The pool of the latest call.
struct Latest {
    pool: Arc<ViewPool>,
    /// Its view without the packaged files, if calls can differ in that.
    marked: Option<View>,
    checked: Instant,
}

/// The sandboxes that have one view.
struct ViewPool {
    pool: Pool,
    view: View,
    /// One for each prestarted program that can write to a folder, oldest first. They are declared after the pool, so
    /// that the programs are ended first.
    waiting: Mutex<VecDeque<TakeBack>>,
    _etc: Option<EtcCopy>,
}

/// What a call that has started must still do for its sandbox.
pub struct Protection {
    pool: Arc<ViewPool>,
    marks: Arc<Marks>,
    is_mounted: bool,
    /// The call's own comes last, after those of programs that were prestarted.
    take_backs: Vec<TakeBack>,
}

impl Sandboxes {
    pub fn new(spec: Spec, granted: &Granted, host: &Host) -> Self {
        Self {
            runner: host.runner.clone(),
            spec,
            search: Search::new(&granted.protected, &granted.paths, &host.private_folders()).into(),
            workspace: None,
            state_folder: host.home.as_ref().map(|home| home.state.clone()),
            packaged: Packaged::new(granted, host),
            databases: Databases::new(&granted.protected, host),
            latest: Mutex::default(),
        }
    }

    /// Gives the program the workspace of `layout`, if that has one.
    pub fn with_workspace(mut self, layout: &Layout, granted: &Granted, host: &Host) -> Self {
        if let Some(mount) = &layout.workspace {
            let grants = mount.other_grants(&granted.paths);
            self.search = Search::new(&granted.protected, &grants, &host.private_folders()).into();
            self.workspace = layout.workspace_bind();
        }
        self
    }

    /// `view` as a call gets it, but for the packaged files.
    fn complete(&self, view: &View, marks: &Marks) -> View {
        let mut view = marks.apply(view);
        if let Some((path, bind)) = &self.workspace {
            view.replace(path, bind.clone());
        }
        view
    }

    /// Starts building a sandbox for a call that is about to come. That call reports any error.
    pub fn warm(&self) {
        let marks = match self.search.has_work() {
            true => Marks::find(&self.search, &[]),
            false => Ok(Marks::default()),
        };
        let Ok(marks) = marks else {
            return;
        };
        let marked = self.complete(&self.spec.view, &marks);
        let mut view = marked.clone();
        let packaged = self.packaged.as_ref();
        let Some((etc, unchecked)) = packaged.and_then(|files| files.add_unchecked(&mut view))
        else {
            return self.pool(&marks).pool.warm();
        };
        let checked = Instant::now();
        let pool = self.new_pool(view, Some(etc), &marks);
        pool.pool.warm();
        if unchecked.holds() {
            *lock(&self.latest) = Some(Latest {
                pool,
                marked: self.search.has_work().then_some(marked),
                checked,
            });
        }
    }

    /// Like [`Pool::start`]. `files` are the host paths that `options.view` adds.
    pub async fn start(
        &self,
        options: CallOptions<'_>,
        files: Vec<PathBuf>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes, Protection), Failure> {
        let marks = Arc::new(self.marks(files).await?);
        // These are dropped once the inputs have been copied.
        let mut read_locks = Vec::new();
        loop {
            let mut view = options
                .view
                .as_ref()
                .map(|view| self.complete(view, &marks));
            let locks = match &mut view {
                Some(view) => block(|| self.databases.lock(view, options.inputs))?,
                None => ReadLocks::default(),
            };
            let options = CallOptions { view, ..options };
            let started = self
                .start_once(options, Arc::clone(&marks), &mut call)
                .await;
            if started.is_ok() || !locks.missed_a_write() || read_locks.len() == MAX_COPY_RETRIES {
                return started;
            }
            read_locks.push(locks);
        }
    }

    async fn start_once(
        &self,
        mut options: CallOptions<'_>,
        marks: Arc<Marks>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes, Protection), Failure> {
        let pool = match &mut options.view {
            Some(view) => {
                let etc = self.add_packaged(view);
                self.new_pool(view.clone(), etc, &marks)
            }
            None => self.pool(&marks),
        };
        let mut take_back = None;
        let mut is_mounted = false;
        // Only now is it known whether the sandbox has mounts: without them it has a `root`.
        let call = |root: &str| {
            let call = call(root)?;
            is_mounted = root.is_empty();
            if take_back.is_none()
                && marks.can_write()
                && let Err(failure) =
                    take_back.insert(self.prepare(&marks, is_mounted, call.timeout))
            {
                return Err(Error::Program(StartError::Other(failure.message.clone())));
            }
            Ok(call)
        };
        let waiting = lock(&pool.waiting).len();
        let started = pool.pool.start(options, call).await;
        let take_back = take_back.transpose()?;
        let (running, pipes) = started.map_err(|error| match error {
            Error::TooWeak { best, .. } if best >= self.spec.min_level => marks.refusal(best),
            error => verdict::from_runner_error(error),
        })?;
        // A call that got no prestarted program shows that those which were waiting have all gone.
        let ended = if running.start_kind == StartKind::Prestarted {
            1
        } else {
            waiting
        };
        let mut take_backs = pool.take_waiting(ended);
        take_backs.extend(take_back);
        Ok((
            running,
            pipes,
            Protection {
                pool,
                marks,
                is_mounted,
                take_backs,
            },
        ))
    }

    /// Like [`Pool::prestart`].
    pub async fn prestart(&self, kind: Prestart, call: impl FnOnce(&str) -> Option<Call>) -> bool {
        let Ok(marks) = self.marks(Vec::new()).await.map(Arc::new) else {
            return false;
        };
        let pool = self.pool(&marks);
        let mut take_back = None;
        let call = |root: &str| {
            let call = call(root)?;
            if kind == Prestart::Program && marks.can_write() {
                // The program may wait for longer than its timeout.
                take_back = Some(self.prepare(&marks, root.is_empty(), None).ok()?);
            }
            Some(call)
        };
        let is_started = pool.pool.prestart(kind, call).await;
        lock(&pool.waiting).extend(take_back);
        is_started
    }

    /// Like [`Pool::shrink`].
    pub fn shrink(&self) -> bool {
        let latest = lock(&self.latest)
            .as_ref()
            .map(|latest| Arc::clone(&latest.pool));
        let Some(latest) = latest else {
            return false;
        };
        let waiting = lock(&latest.waiting).len();
        let has_any = latest.pool.shrink();
        if !has_any {
            drop(latest.take_waiting(waiting));
            self.search.forget_listings();
        }
        has_any
    }

    fn prepare(
        &self,
        marks: &Arc<Marks>,
        is_mounted: bool,
        timeout: Option<Duration>,
    ) -> Result<TakeBack, Failure> {
        let search = Arc::clone(&self.search);
        let state_folder = self.state_folder.as_deref();
        block(|| TakeBack::prepare(search, Arc::clone(marks), is_mounted, timeout, state_folder))
    }

    async fn marks(&self, files: Vec<PathBuf>) -> Result<Marks, Failure> {
        if !self.search.has_work() && files.is_empty() {
            return Ok(Marks::default());
        }
        let search = Arc::clone(&self.search);
        offload(move || Marks::find(&search, &files)).await
    }

    fn pool(&self, marks: &Marks) -> Arc<ViewPool> {
        let mut latest = lock(&self.latest);
        let complete = || self.complete(&self.spec.view, marks);
        let marked = self.search.has_work().then(complete);
        if let Some(latest) = &*latest
            && latest.marked == marked
            && latest.checked.elapsed() < PACKAGED_FILES_TRUSTED
        {
            return Arc::clone(&latest.pool);
        }
        let checked = Instant::now();
        let mut view = marked.clone().unwrap_or_else(complete);
        let etc = self.add_packaged(&mut view);
        let pool = match latest.take().filter(|old| old.pool.view == view) {
            Some(old) => old.pool,
            None => self.new_pool(view, etc, marks),
        };
        *latest = Some(Latest {
            pool: Arc::clone(&pool),
            marked,
            checked,
        });
        pool
    }

    fn add_packaged(&self, view: &mut View) -> Option<EtcCopy> {
        self.packaged.as_ref()?.add_to(view)
    }

    fn new_pool(&self, view: View, etc: Option<EtcCopy>, marks: &Marks) -> Arc<ViewPool> {
        let spec = Spec {
            view: view.clone(),
            min_level: self.spec.min_level.max(marks.min_level()),
            ..self.spec.clone()
        };
        Arc::new(ViewPool {
            pool: Pool::new(self.runner.clone(), spec),
            view,
            waiting: Mutex::default(),
            _etc: etc,
        })
    }
}

impl ViewPool {
    fn take_waiting(&self, count: usize) -> Vec<TakeBack> {
        let mut waiting = lock(&self.waiting);
        let count = count.min(waiting.len());
        waiting.drain(..count).collect()
    }
}

impl Protection {
    /// Keeps the call's slot for another call.
    pub fn release(&self, slot: Slot) {
        self.pool.pool.release(slot);
    }

    /// See [`Pool::stop_prestarting`].
    pub fn stop_prestarting(&self) {
        self.pool.pool.stop_prestarting();
    }

    /// Takes back what the program, which has ended, did to frozen paths. Returns a warning for each change, and for
    /// each path that lost its protection.
    pub async fn take_back(&mut self) -> Vec<String> {
        if self.take_backs.is_empty() && (self.marks.is_empty() || !self.is_mounted) {
            return Vec::new();
        }
        let take_backs = std::mem::take(&mut self.take_backs);
        let marks = self.is_mounted.then(|| Arc::clone(&self.marks));
        offload(move || {
            let mut warnings = marks.map(|marks| marks.uncovered()).unwrap_or_default();
            warnings.extend(take_backs.into_iter().flat_map(TakeBack::finish));
            warnings
        })
        .await
    }

    /// The paths that were withheld, with those that the program's `log` mentions first.
    pub fn withheld(&self, log: &str) -> Vec<Denied> {
        self.marks.withheld(log)
    }
}
