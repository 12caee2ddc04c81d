//! Shares a server's connections between its callers, and keeps strangers from holding them.
//!
//! A connection belongs to the caller of its last authenticated request, and until then to nobody. A caller gets only its
//! share. When every place is taken, a new connection replaces one that is doing nothing for a caller.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::base::share;
use crate::base::sync::lock;
use crate::result::{Code, Failure};

/// A connection is not replaced until it has been idle for this long, so that a new one has time to send its request.
const GRACE: Duration = Duration::from_millis(500);

type Id = u64;

pub struct Connections {
    table: Mutex<Table>,
    ended: Notify,
}

/// A place among the connections, until this is dropped.
pub struct Connection {
    connections: Arc<Connections>,
    id: Id,
    /// Cancelled when the connection must be closed, to make room for another.
    pub replaced: CancellationToken,
}

/// Keeps a connection from being replaced, until this is dropped.
pub struct InUse(Arc<Connection>);

struct Table {
    capacity: usize,
    open: BTreeMap<Id, Entry>,
    last_id: Id,
}

struct Entry {
    caller: Option<String>,
    /// The authenticated requests whose answers have not been written.
    requests: usize,
    idle_since: Instant,
    replaced: CancellationToken,
}

impl Connections {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            table: Mutex::new(Table::new(capacity)),
            ended: Notify::new(),
        })
    }

    /// Waits for a place for a new connection. Only one task may do so at a time.
    pub async fn add(self: &Arc<Self>) -> Arc<Connection> {
        loop {
            let replaced = CancellationToken::new();
            let added = lock(&self.table).add(replaced.clone(), Instant::now());
            if let Some(id) = added {
                let connections = Arc::clone(self);
                return Arc::new(Connection {
                    connections,
                    id,
                    replaced,
                });
            }
            let _ = tokio::time::timeout(GRACE / 10, self.ended.notified()).await;
        }
    }
}

impl Connection {
    /// Gives the connection to `caller` for a request, unless the caller has its share.
    pub fn begin_request(self: &Arc<Self>, caller: &str) -> Result<InUse, Failure> {
        if lock(&self.connections.table).begin_request(self.id, caller, Instant::now()) {
            Ok(InUse(Arc::clone(self)))
        } else {
            Err(Code::BUSY.because("the caller already has its share of the server's connections"))
        }
    }

    pub fn caller(&self) -> Option<String> {
        lock(&self.connections.table).open[&self.id].caller.clone()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&self.connections.table).open.remove(&self.id);
        self.connections.ended.notify_one();
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        lock(&self.0.connections.table).end_request(self.0.id, Instant::now());
    }
}

impl Table {
    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            open: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// If there is no place, this tells a connection to close, unless one is closing already.
    fn add(&mut self, replaced: CancellationToken, now: Instant) -> Option<Id> {
        if self.open.len() >= self.capacity {
            if !self.open.values().any(Entry::is_closing)
                && let Some(entry) = self.least_needed(now)
            {
                entry.replaced.cancel();
            }
            return None;
        }
        self.last_id += 1;
        let entry = Entry {
            caller: None,
            requests: 0,
            idle_since: now,
            replaced,
        };
        self.open.insert(self.last_id, entry);
        Some(self.last_id)
    }

    /// The oldest connection of a stranger. Only if there is no stranger, an idle one of the caller who has the most.
    fn least_needed(&self, now: Instant) -> Option<&Entry> {
        let mut counts = HashMap::<_, usize>::new();
        for entry in self.open.values() {
            *counts.entry(entry.caller.as_deref()).or_default() += 1;
        }
        let has_strangers = counts.contains_key(&None);
        self.open
            .values()
            .filter(|entry| entry.can_be_replaced(now) && entry.caller.is_none() == has_strangers)
            .max_by_key(|entry| (counts[&entry.caller.as_deref()], now - entry.idle_since))
    }

    fn begin_request(&mut self, id: Id, caller: &str, now: Instant) -> bool {
        let is_callers = |entry: &Entry| entry.caller.as_deref() == Some(caller);
        if !is_callers(&self.open[&id]) {
            let owned = self.open.iter().filter(|(other, entry)| {
                **other != id && entry.caller.is_some() && !entry.is_closing()
            });
            let own = owned
                .clone()
                .map(|(_, entry)| entry)
                .filter(|entry| is_callers(entry));
            let free = (self.capacity - owned.count()) as u64;
            if !share::allows(own.clone().count() as u64, free, self.capacity as u64) {
                let idle = own.filter(|entry| entry.can_be_replaced(now));
                match idle.min_by_key(|entry| entry.idle_since) {
                    Some(entry) => entry.replaced.cancel(),
                    None => return false,
                }
            }
            self.entry(id).caller = Some(caller.into());
        }
        // A request that comes just as its connection is replaced must not begin work that nobody will hear of.
        let entry = self.entry(id);
        if entry.is_closing() {
            return false;
        }
        entry.requests += 1;
        true
    }

    fn end_request(&mut self, id: Id, now: Instant) {
        let entry = self.entry(id);
        entry.requests -= 1;
        entry.idle_since = now;
    }

    fn entry(&mut self, id: Id) -> &mut Entry {
        self.open.get_mut(&id).expect("the connection is open")
    }
}

impl Entry {
    fn is_closing(&self) -> bool {
        self.replaced.is_cancelled()
    }

    fn can_be_replaced(&self, now: Instant) -> bool {
        self.requests == 0 && now - self.idle_since >= GRACE
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Adds a connection, and for that closes those that are told to.
    fn connect(table: &mut Table, now: Instant) -> Option<Id> {
        table.add(CancellationToken::new(), now).or_else(|| {
            table.open.retain(|_, entry| !entry.is_closing());
            table.add(CancellationToken::new(), now)
        })
    }

    #[test]
    fn a_stranger_is_replaced_before_a_callers_idle_connection_and_never_at_once() {
        let now = Instant::now();
        let mut table = Table::new(3);
        let [kept, old, young] = [(); 3].map(|()| connect(&mut table, now).unwrap());
        assert!(table.begin_request(kept, "a", now));
        table.end_request(kept, now);
        table.entry(young).idle_since += GRACE / 2;
        assert_eq!(connect(&mut table, now), None);
        assert!(connect(&mut table, now + GRACE).is_some());
        assert_eq!(
            [kept, old, young].map(|id| table.open.contains_key(&id)),
            [true, false, true]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        /// Two callers and strangers connect, begin requests and end them, as they please.
        #[test]
        fn no_request_is_cut_off_and_another_caller_can_always_connect(steps in prop::collection::vec((0..12u8, any::<prop::sample::Index>()), 0..400)) {
            let mut now = Instant::now();
            let mut table = Table::new(32);
            let mut in_use = Vec::new();
            for (action, which) in steps {
                now += GRACE / 8;
                match action {
                    0 if !in_use.is_empty() => table.end_request(in_use.remove(which.index(in_use.len())), now),
                    1..=3 => drop(connect(&mut table, now)),
                    _ => {
                        let caller = if action > 6 { "a" } else { "b" };
                        in_use.extend(connect(&mut table, now).filter(|id| table.begin_request(*id, caller, now)));
                    }
                }
                prop_assert!(table.open.len() <= 32);
                prop_assert!(in_use.iter().all(|id| table.open.get(id).is_some_and(|entry| !entry.is_closing())));
            }
            let id = connect(&mut table, now + GRACE);
            prop_assert!(id.is_some_and(|id| table.begin_request(id, "c", now + GRACE)));
        }
    }
}
