//! The thread that measures the running calls' load, and lowers the priority of those that must give way.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::cores::MIN_INTERVAL;
use super::queue::Queue;
use crate::base::sync::lock;

/// The thread rests this many times as long as a round took it, so that it uses only a part of one core.
const REST: u32 = 4;
/// On a starved host a round takes long without using much, and samples are then needed most.
const MAX_REST: Duration = Duration::from_millis(200);

/// The thread ends when the queue has been dropped, and then this.
pub struct Sampler(Thread);

impl Sampler {
    pub fn start(queue: &Arc<Mutex<Queue>>, cores: usize) -> io::Result<Self> {
        let queue = Arc::downgrade(queue);
        let thread = thread::Builder::new().name("load-sampler".into());
        let started = thread.spawn(move || run(&queue, cores))?;
        Ok(Self(started.thread().clone()))
    }

    /// The thread sleeps until this is called, whenever the queue needs no samples.
    pub fn wake(&self) {
        self.0.unpark();
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.wake();
    }
}

fn run(queue: &Weak<Mutex<Queue>>, cores: usize) {
    while let Some(queue) = queue.upgrade() {
        let began = Instant::now();
        let is_needed = round(&queue, cores, began);
        drop(queue);
        if is_needed {
            thread::sleep((began.elapsed() * REST).clamp(MIN_INTERVAL, MAX_REST));
        } else {
            thread::park();
        }
    }
}

/// Returns whether another round is needed. The queue is not locked while `/proc` is read.
fn round(queue: &Mutex<Queue>, cores: usize, now: Instant) -> bool {
    let due = lock(queue).due(now);
    let mut samples = Vec::new();
    for call in due {
        // This is done each time, as the program may have started a session since.
        if call.nice > 0 {
            call.activity.lower_priority(call.nice);
        }
        samples.push((call.id, call.activity.cores_wanted(now)));
    }
    let mut queue = lock(queue);
    queue.record(cores, &samples, Instant::now());
    queue.needs_samples()
}
