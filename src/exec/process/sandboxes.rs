//! A program's sandboxes. What is protected in its granted folders can change between calls, and the sandboxes that were
//! built before such a change must serve no later call.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sandbox_runner::{
    Call, CallOptions, Error, Pipes, Pool, Runner, Running, Slot, Spec, StartError, View,
};

use super::verdict;
use crate::base::sync::{block, lock, offload};
use crate::exec::host::Host;
use crate::exec::protect::{Marks, Search, TakeBack};
use crate::policy::granted::Granted;
use crate::result::{Denied, Failure};

pub struct Sandboxes {
    runner: Runner,
    /// Its view withholds nothing yet.
    spec: Spec,
    search: Arc<Search>,
    state_folder: Option<PathBuf>,
    /// The pool of the latest call, and its view.
    latest: Mutex<Option<(Arc<Pool>, View)>>,
}

/// What a call that has started must still do for its sandbox.
pub struct Protection {
    pool: Arc<Pool>,
    marks: Arc<Marks>,
    is_mounted: bool,
    take_back: Option<TakeBack>,
}

impl Sandboxes {
    pub fn new(spec: Spec, granted: &Granted, host: &Host) -> Self {
        Self {
            runner: host.runner.clone(),
            spec,
            search: Search::new(&granted.protected, &granted.paths, &host.private_folders()).into(),
            state_folder: host.home.as_ref().map(|home| home.state.clone()),
            latest: Mutex::default(),
        }
    }

    /// Starts building a sandbox for a call that is about to come. That call reports any error.
    pub fn warm(&self) {
        if !self.search.has_work() {
            self.pool(&Marks::default()).warm();
        } else if let Ok(marks) = Marks::find(&self.search, &[]) {
            self.pool(&marks).warm();
        }
    }

    /// Like [`Pool::start`]. `files` are the host paths that `options.view` adds.
    pub async fn start(
        &self,
        mut options: CallOptions<'_>,
        files: Vec<PathBuf>,
        mut call: impl FnMut(&str) -> Result<Call, Error>,
    ) -> Result<(Running, Pipes, Protection), Failure> {
        let marks = Arc::new(self.marks(files).await?);
        options.view = options.view.map(|view| marks.apply(&view));
        let pool = match &options.view {
            Some(view) => self.new_pool(view.clone(), &marks),
            None => self.pool(&marks),
        };
        let mut take_back = None;
        let mut is_mounted = false;
        // Only now is it known whether the sandbox has mounts: without them it has a `root`.
        let call = |root: &str| {
            let call = call(root)?;
            is_mounted = root.is_empty();
            if take_back.is_none() && marks.can_write() {
                let state_folder = self.state_folder.as_deref();
                let prepare = || {
                    TakeBack::prepare(
                        Arc::clone(&self.search),
                        Arc::clone(&marks),
                        is_mounted,
                        call.timeout,
                        state_folder,
                    )
                };
                if let Err(failure) = take_back.insert(block(prepare)) {
                    return Err(Error::Program(StartError::Other(failure.message.clone())));
                }
            }
            Ok(call)
        };
        let started = pool.start(options, call).await;
        let take_back = take_back.transpose()?;
        let (running, pipes) = started.map_err(|error| match error {
            Error::TooWeak { best, .. } if best >= self.spec.min_level => marks.refusal(best),
            error => verdict::from_runner_error(error),
        })?;
        Ok((
            running,
            pipes,
            Protection {
                pool,
                marks,
                is_mounted,
                take_back,
            },
        ))
    }

    /// Like [`Pool::prestart`]. A program that can write to a folder is not started early, as no call would take back what
    /// it did while it waited.
    pub async fn prestart(&self, call: impl FnOnce(&str) -> Call) {
        if let Ok(marks) = self.marks(Vec::new()).await
            && !marks.can_write()
        {
            self.pool(&marks).prestart(call).await;
        }
    }

    /// Like [`Pool::shrink`].
    pub fn shrink(&self) -> bool {
        let has_any = lock(&self.latest)
            .as_ref()
            .is_some_and(|(pool, _)| pool.shrink());
        if !has_any {
            self.search.forget_listings();
        }
        has_any
    }

    async fn marks(&self, files: Vec<PathBuf>) -> Result<Marks, Failure> {
        if !self.search.has_work() && files.is_empty() {
            return Ok(Marks::default());
        }
        let search = Arc::clone(&self.search);
        offload(move || Marks::find(&search, &files)).await
    }

    fn pool(&self, marks: &Marks) -> Arc<Pool> {
        let mut latest = lock(&self.latest);
        if let Some((pool, _)) = &*latest
            && !self.search.has_work()
        {
            return Arc::clone(pool);
        }
        let view = marks.apply(&self.spec.view);
        latest.take_if(|(_, old)| *old != view);
        let (pool, _) = latest.get_or_insert_with(|| (self.new_pool(view.clone(), marks), view));
        Arc::clone(pool)
    }

    fn new_pool(&self, view: View, marks: &Marks) -> Arc<Pool> {
        let spec = Spec {
            view,
            min_level: self.spec.min_level.max(marks.min_level()),
            ..self.spec.clone()
        };
        Pool::new(self.runner.clone(), spec).into()
    }
}

impl Protection {
    /// Keeps the call's slot for another call.
    pub fn release(&self, slot: Slot) {
        self.pool.release(slot);
    }

    /// Takes back what the program, which has ended, did to frozen paths. Returns a warning for each change, and for each
    /// path that lost its protection.
    pub async fn take_back(&mut self) -> Vec<String> {
        if self.take_back.is_none() && (self.marks.is_empty() || !self.is_mounted) {
            return Vec::new();
        }
        let take_back = self.take_back.take();
        let marks = self.is_mounted.then(|| Arc::clone(&self.marks));
        offload(move || {
            let mut warnings = marks.map(|marks| marks.uncovered()).unwrap_or_default();
            warnings.extend(take_back.into_iter().flat_map(TakeBack::finish));
            warnings
        })
        .await
    }

    /// The paths that were withheld, with those that the program's `log` mentions first.
    pub fn withheld(&self, log: &str) -> Vec<Denied> {
        self.marks.withheld(log)
    }
}
