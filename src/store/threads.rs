//! The store as async code uses it. A transaction can wait for seconds, for another process or for the network, so it
//! runs on one of the store's own two threads while its caller awaits the answer. Only a small read that needs no wait
//! runs on the caller's.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;

use tokio::sync::oneshot;

use super::{Database, Tx};
use crate::result::Failure;

const ALIVE: &str = "a store's thread runs every job, and ends only after the store is dropped";

/// Writes run in the order in which they were asked for, and reads do not wait for them. Once a future has been polled,
/// its transaction runs even if the future is dropped.
pub struct Store {
    database: Arc<Database>,
    reader: Worker,
    writer: Worker,
}

struct Worker(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Store {
    pub fn start(database: Database) -> Result<Self, Failure> {
        let start = |name| Worker::start(name).map_err(|error| database.folder_error(error));
        Ok(Self {
            reader: start("store-reader")?,
            writer: start("store-writer")?,
            database: Arc::new(database),
        })
    }

    /// For code on a thread that may block.
    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    /// The state folder.
    pub fn folder(&self) -> &Path {
        self.database.folder()
    }

    /// See [`Database::read`].
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.on_reader(|database| database.read(work)).await
    }

    /// Like [`Self::read`], for a few small rows that are found by their keys. Where it needs no wait, that is done on
    /// this thread, as it takes less time than waking another.
    pub async fn look_up<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        match self.database.try_read(work) {
            Ok(found) => found,
            Err(work) => self.read(work).await,
        }
    }

    /// See [`Database::write`].
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.on_writer(|database| database.write(work)).await
    }

    /// Runs `work`, which must not write, on the thread for reads.
    pub async fn on_reader<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> T + Send + 'static,
    ) -> T {
        self.ask(&self.reader, work).await
    }

    /// Runs `work` on the thread for writes.
    pub async fn on_writer<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> T + Send + 'static,
    ) -> T {
        self.ask(&self.writer, work).await
    }

    /// Like [`Self::on_writer`], but blocks. It is for `Drop`, which cannot await and may run on any thread.
    pub fn on_writer_blocking(&self, work: impl FnOnce(&Database) + Send + 'static) {
        let (answer, answered) = mpsc::channel();
        self.submit(&self.writer, work, move |done| _ = answer.send(done));
        let _ = answered.recv();
    }

    async fn ask<T: Send + 'static>(
        &self,
        worker: &Worker,
        work: impl FnOnce(&Database) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = oneshot::channel();
        self.submit(worker, work, move |done| _ = answer.send(done));
        let done = answered.await.expect(ALIVE);
        done.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// A panic in `work` goes to `answer`, and the thread goes on to the next job.
    fn submit<T>(
        &self,
        worker: &Worker,
        work: impl FnOnce(&Database) -> T + Send + 'static,
        answer: impl FnOnce(thread::Result<T>) + Send + 'static,
    ) {
        let database = Arc::clone(&self.database);
        let job = move || answer(catch_unwind(AssertUnwindSafe(move || work(&database))));
        worker.0.send(Box::new(job)).expect(ALIVE);
    }
}

impl Worker {
    fn start(name: &str) -> std::io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = thread::Builder::new().name(name.into());
        thread.spawn(move || jobs.into_iter().for_each(|job| job()))?;
        Ok(Self(sender))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn store(folder: &tempfile::TempDir) -> Store {
        Store::start(Database::sqlite(folder.path().into())).unwrap()
    }

    #[tokio::test]
    async fn a_read_does_not_wait_for_a_write() {
        let folder = tempfile::tempdir().unwrap();
        let store = store(&folder);
        let (begin, begun) = oneshot::channel();
        let (release, released) = mpsc::channel();
        let write = store.write(move |_| {
            begin.send(()).unwrap();
            Ok(released.recv_timeout(std::time::Duration::from_secs(60)))
        });
        let read = async {
            begun.await.unwrap();
            store.read(|tx| tx.catalog_revision()).await.unwrap();
            release.send(()).unwrap();
        };
        let (written, ()) = tokio::join!(write, read);
        assert_eq!(written.unwrap(), Ok(()));
    }

    #[tokio::test]
    async fn a_panic_reaches_its_caller_and_the_store_goes_on() {
        let folder = tempfile::tempdir().unwrap();
        let store = store(&folder);
        let write = store.write::<()>(|_| panic!("a bug"));
        assert!(AssertUnwindSafe(write).catch_unwind().await.is_err());
        assert_eq!(store.write(|tx| tx.catalog_revision()).await.unwrap(), 0);
    }
}
