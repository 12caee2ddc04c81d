//! The sandboxes that wait for a call, in all of a runner's pools. Together they keep to one budget
//! of memory and descriptors. To make room, the one that has waited longest is closed.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rlimit::Resource;

/// Idle sandboxes may hold one in this many of the descriptors that this process can open. The rest
/// are for running calls, and for whatever else the process does.
const DESCRIPTOR_SHARE: u64 = 8;

/// What an idle sandbox holds, or what all of them may.
#[derive(Clone, Copy)]
pub struct Cost {
    pub bytes: u64,
    pub descriptors: u64,
}

/// The idle sandboxes of one runner. Clones share them.
#[derive(Clone)]
pub struct IdleSandboxes(Arc<Mutex<Queues>>);

struct Queues {
    /// What is left of the budget.
    room: Cost,
    /// The queues that are not empty.
    by_id: HashMap<u64, Queue>,
    /// Numbers the queues, and the entries in order of their arrival.
    counter: u64,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    /// The shortest that the queue has been since it last shrank. That many entries were not needed.
    low_water_mark: usize,
}

/// Closing a sandbox can block, so an entry is dropped only after the lock is released.
struct Entry {
    sandbox: Box<dyn Any + Send>,
    cost: Cost,
    arrival: u64,
}

/// One pool's idle sandboxes of one kind. Dropping it closes them.
pub struct IdleQueue<T> {
    all: IdleSandboxes,
    id: u64,
    kind: PhantomData<fn(T)>,
}

impl Default for IdleSandboxes {
    fn default() -> Self {
        Self::with_memory(u64::MAX)
    }
}

impl IdleSandboxes {
    pub fn with_memory(bytes: u64) -> Self {
        let descriptors = Resource::NOFILE.get_soft().unwrap_or(0) / DESCRIPTOR_SHARE;
        Self::new(Cost { bytes, descriptors })
    }

    fn new(budget: Cost) -> Self {
        Self(Arc::new(Mutex::new(Queues {
            room: budget,
            by_id: HashMap::new(),
            counter: 0,
        })))
    }

    pub fn queue<T>(&self) -> IdleQueue<T> {
        IdleQueue {
            all: self.clone(),
            id: self.lock().next_number(),
            kind: PhantomData,
        }
    }

    /// The memory that a sandbox could have without another being closed.
    pub fn free_bytes(&self) -> u64 {
        self.lock().room.bytes
    }

    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queues {
    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn pop(&mut self, id: u64) -> Option<Entry> {
        let queue = self.by_id.get_mut(&id)?;
        let entry = queue.entries.pop_front()?;
        queue.low_water_mark = queue.low_water_mark.min(queue.entries.len());
        if queue.entries.is_empty() {
            self.by_id.remove(&id);
        }
        self.room.bytes += entry.cost.bytes;
        self.room.descriptors += entry.cost.descriptors;
        Some(entry)
    }

    fn pop_oldest(&mut self) -> Option<Entry> {
        let arrival = |queue: &Queue| queue.entries.front().map(|entry| entry.arrival);
        let (id, _) = self.by_id.iter().min_by_key(|(_, queue)| arrival(queue))?;
        self.pop(*id)
    }

    /// Adds `entry`, and returns what must be closed: the entries that made room for it, and the
    /// entry itself if the whole budget is too small.
    fn push(&mut self, id: u64, entry: Entry) -> Vec<Entry> {
        let mut evicted = Vec::new();
        let cost = entry.cost;
        while cost.bytes > self.room.bytes || cost.descriptors > self.room.descriptors {
            let Some(oldest) = self.pop_oldest() else {
                evicted.push(entry);
                return evicted;
            };
            evicted.push(oldest);
        }
        self.room.bytes -= cost.bytes;
        self.room.descriptors -= cost.descriptors;
        self.by_id.entry(id).or_default().entries.push_back(entry);
        evicted
    }
}

impl<T> IdleQueue<T> {
    pub fn len(&self) -> usize {
        let queues = self.all.lock();
        let queue = queues.by_id.get(&self.id);
        queue.map_or(0, |queue| queue.entries.len())
    }

    /// Closes the sandboxes that were not needed since the previous `shrink`. Returns how many are
    /// left.
    pub fn shrink(&self) -> usize {
        let mut queues = self.all.lock();
        let queue = queues.by_id.get(&self.id);
        let unneeded = queue.map_or(0, |queue| queue.low_water_mark);
        let closed: Vec<_> = (0..unneeded).map(|_| queues.pop(self.id)).collect();
        let left = queues.by_id.get_mut(&self.id).map_or(0, |queue| {
            queue.low_water_mark = queue.entries.len();
            queue.low_water_mark
        });
        drop(queues);
        drop(closed);
        left
    }

    fn pop(&self) -> Option<Entry> {
        self.all.lock().pop(self.id)
    }
}

impl<T: Any + Send> IdleQueue<T> {
    pub fn push(&self, sandbox: T, cost: Cost) {
        let mut queues = self.all.lock();
        let entry = Entry {
            sandbox: Box::new(sandbox),
            cost,
            arrival: queues.next_number(),
        };
        let evicted = queues.push(self.id, entry);
        drop(queues);
        drop(evicted);
    }

    /// Takes the oldest sandbox that is current, as it has had the longest to get ready. Those
    /// before it are closed.
    pub fn take(&self, is_current: impl Fn(&T) -> bool) -> Option<T> {
        std::iter::from_fn(|| self.pop())
            .filter_map(|entry| Some(*entry.sandbox.downcast().ok()?))
            .find(is_current)
    }
}

impl<T> Drop for IdleQueue<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(bytes: u64, descriptors: u64) -> Cost {
        Cost { bytes, descriptors }
    }

    #[test]
    fn the_oldest_of_any_pool_makes_room_for_memory_or_for_descriptors() {
        for budget in [cost(3, 100), cost(100, 3)] {
            let all = IdleSandboxes::new(budget);
            let queues = [all.queue(), all.queue()];
            for number in 0..5 {
                queues[number % 2].push(number, cost(1, 1));
            }
            let left = queues
                .each_ref()
                .map(|queue| Vec::from_iter(std::iter::from_fn(|| queue.take(|_| true))));
            assert_eq!(left, [vec![2, 4], vec![3]]);
            assert_eq!(all.free_bytes(), budget.bytes);
        }
    }

    #[test]
    fn a_dropped_pool_gives_its_room_back() {
        let all = IdleSandboxes::new(cost(10, 10));
        let queue = all.queue();
        queue.push((), cost(4, 1));
        assert_eq!(all.free_bytes(), 6);
        drop(queue);
        assert_eq!(all.free_bytes(), 10);
    }
}
