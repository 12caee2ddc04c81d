//! Who holds how much of the memory budget, and who gets more.
//!
//! Requests that hold memory may all be waiting for more, and one request may need more than any share. So one request
//! at a time may *overdraw*: it gets whatever it asks for, and is left out of the sums until it fits in them again.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::share;

/// A caller who holds no more than this may use the part that others must leave free.
const SMALL: u64 = 2 << 20;

/// Names a request, a part of one, or a place in the queue.
pub type Id = u64;

/// What memory is wanted for. Work that is under way soon gives most of it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Work,
    Request,
}

/// `W` is what wakes a waiter.
pub struct Ledger<W> {
    capacity: u64,
    parts: HashMap<Id, Part>,
    by_request: HashMap<Id, u64>,
    by_caller: HashMap<Arc<str>, u64>,
    total: u64,
    overdrawn: Option<Owner>,
    waiting: Vec<Waiter<W>>,
    last_id: Id,
}

#[derive(Clone)]
struct Owner {
    request: Id,
    caller: Arc<str>,
}

struct Part {
    owner: Owner,
    bytes: u64,
}

struct Waiter<W> {
    ticket: Id,
    part: Id,
    bytes: u64,
    need: Need,
    wake: W,
}

impl<W> Ledger<W> {
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            parts: HashMap::new(),
            by_request: HashMap::new(),
            by_caller: HashMap::new(),
            total: 0,
            overdrawn: None,
            waiting: Vec::new(),
            last_id: 0,
        }
    }

    /// The first part of a new request.
    pub fn open(&mut self, caller: &str) -> Id {
        let request = self.next_id();
        let caller = caller.into();
        self.open_part(Owner { request, caller })
    }

    /// Another part of the request that has `part`.
    pub fn open_beside(&mut self, part: Id) -> Id {
        self.open_part(self.parts[&part].owner.clone())
    }

    fn open_part(&mut self, owner: Owner) -> Id {
        let id = self.next_id();
        self.parts.insert(id, Part { owner, bytes: 0 });
        id
    }

    fn next_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Nothing may be waiting for the part.
    pub fn close(&mut self, part: Id) {
        self.shrink(part, 0);
        self.parts.remove(&part);
    }

    /// Gives the part `bytes` more if it can have them now.
    pub fn take(&mut self, part: Id, bytes: u64, need: Need) -> bool {
        let can_give = self.can_give(part, bytes, need);
        if can_give {
            self.give(part, bytes);
        }
        can_give
    }

    /// Gives the part `bytes` more, or else returns its ticket in the queue.
    pub fn ask(&mut self, part: Id, bytes: u64, need: Need, wake: W) -> Option<Id> {
        if self.take(part, bytes, need) {
            return None;
        }
        let ticket = self.next_id();
        self.waiting.push(Waiter {
            ticket,
            part,
            bytes,
            need,
            wake,
        });
        Some(ticket)
    }

    pub fn leave_queue(&mut self, ticket: Id) {
        self.waiting.retain(|waiter| waiter.ticket != ticket);
    }

    pub fn add(&mut self, part: Id, bytes: u64) {
        self.resize(part, self.parts[&part].bytes + bytes);
    }

    pub fn shrink(&mut self, part: Id, bytes: u64) {
        self.resize(part, self.parts[&part].bytes.min(bytes));
    }

    pub fn resize(&mut self, part: Id, bytes: u64) {
        let part = self.parts.get_mut(&part).expect("the part is open");
        let before = std::mem::replace(&mut part.bytes, bytes);
        self.total = self.total - before + bytes;
        replace_in_sum(&mut self.by_request, &part.owner.request, before, bytes);
        replace_in_sum(&mut self.by_caller, &part.owner.caller, before, bytes);
    }

    /// Serves each waiter who can be served, and returns them. Those whose callers hold the least go first.
    pub fn settle(&mut self) -> Vec<W> {
        if let Some(owner) = &self.overdrawn {
            let bytes = self.overdraft();
            if bytes == 0 || self.fits(owner, bytes) {
                self.overdrawn = None;
            }
        }
        let mut served = Vec::new();
        loop {
            let ready = self.waiting.iter().enumerate();
            let ready =
                ready.filter(|(_, waiter)| self.can_give(waiter.part, waiter.bytes, waiter.need));
            let first = ready.min_by_key(|(_, waiter)| {
                let caller = &self.parts[&waiter.part].owner.caller;
                (self.held_by(caller), waiter.need)
            });
            let Some((index, _)) = first else {
                return served;
            };
            let waiter = self.waiting.remove(index);
            self.give(waiter.part, waiter.bytes);
            served.push(waiter.wake);
        }
    }

    pub fn is_hogged_by(&self, caller: &str) -> bool {
        let is_others = |waiter: &Waiter<W>| *self.parts[&waiter.part].owner.caller != *caller;
        let holds_most = self.by_caller.get(caller) == self.by_caller.values().max();
        self.waiting.iter().any(is_others) && (holds_most || self.is_overdrawn(caller))
    }

    fn can_give(&self, part: Id, bytes: u64, need: Need) -> bool {
        let owner = &self.parts[&part].owner;
        let may_overdraw = match &self.overdrawn {
            Some(overdrawn) => overdrawn.request == owner.request,
            // A new request may keep its memory for long, so its caller must not be one who has a share already.
            None => need == Need::Work || self.has_little_else(owner),
        };
        may_overdraw || self.fits(owner, bytes)
    }

    fn give(&mut self, part: Id, bytes: u64) {
        let owner = &self.parts[&part].owner;
        if self.overdrawn.is_none() && !self.fits(owner, bytes) {
            self.overdrawn = Some(owner.clone());
        }
        self.add(part, bytes);
    }

    /// A caller's one large request may be more than its share, so that it does not keep the overdraft from others.
    fn fits(&self, owner: &Owner, bytes: u64) -> bool {
        let used = self.total - self.overdraft();
        let own = self.held_by(&owner.caller) + bytes;
        let Some(free) = self.capacity.checked_sub(used + bytes) else {
            return false;
        };
        let weighed = if self.has_little_else(owner) { 1 } else { own };
        own <= SMALL || share::allows(weighed, free, self.capacity)
    }

    /// Whether the caller's other requests hold little.
    fn has_little_else(&self, owner: &Owner) -> bool {
        let all = self.by_caller.get(&owner.caller).unwrap_or(&0);
        all - self.by_request.get(&owner.request).unwrap_or(&0) <= self.capacity / 8
    }

    /// Without the overdraft.
    fn held_by(&self, caller: &str) -> u64 {
        let held = self.by_caller.get(caller).copied().unwrap_or(0);
        if self.is_overdrawn(caller) {
            held - self.overdraft()
        } else {
            held
        }
    }

    fn is_overdrawn(&self, caller: &str) -> bool {
        let owner = self.overdrawn.as_ref();
        owner.is_some_and(|owner| *owner.caller == *caller)
    }

    /// What the overdrawn request holds.
    fn overdraft(&self) -> u64 {
        let owner = self.overdrawn.as_ref();
        let held = owner.and_then(|owner| self.by_request.get(&owner.request));
        held.copied().unwrap_or(0)
    }
}

/// A sum of zero has no entry.
fn replace_in_sum<K: Clone + Eq + std::hash::Hash>(
    sums: &mut HashMap<K, u64>,
    key: &K,
    before: u64,
    after: u64,
) {
    match sums.get(key).copied().unwrap_or(0) - before + after {
        0 => sums.remove(key),
        sum => sums.insert(key.clone(), sum),
    };
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Opens requests of `bytes` each until one must wait, and returns how many were served.
    fn fill(ledger: &mut Ledger<Id>, caller: &str, bytes: u64) -> usize {
        let ask = || {
            let part = ledger.open(caller);
            ledger.ask(part, bytes, Need::Request, part)
        };
        std::iter::repeat_with(ask)
            .take_while(Option::is_none)
            .count()
    }

    #[test]
    fn a_lone_caller_gets_most_and_leaves_room_for_others() {
        let mut ledger = Ledger::new(400 * MIB);
        assert_eq!(fill(&mut ledger, "a", 10 * MIB), 29);
        assert!(!ledger.is_hogged_by("a"));
        assert!(fill(&mut ledger, "b", 10 * MIB) >= 6);
        assert!(ledger.is_hogged_by("a"));
        assert!(fill(&mut ledger, "c", MIB) >= 2);
    }

    #[test]
    fn a_request_that_is_larger_than_the_budget_is_served_alone_and_blocks_no_small_one() {
        let mut ledger = Ledger::new(64 * MIB);
        assert_eq!(fill(&mut ledger, "a", 160 * MIB), 1);
        assert_eq!(fill(&mut ledger, "a", MIB), 47);
    }

    #[test]
    fn no_caller_keeps_the_overdraft_with_requests_that_only_wait() {
        for bytes in [10, 20, 27, 48] {
            let mut ledger = Ledger::new(64 * MIB);
            assert!(fill(&mut ledger, "a", bytes * MIB) >= 1);
            assert!(ledger.overdrawn.is_none());
            assert_eq!(fill(&mut ledger, "b", 48 * MIB), 1);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each request asks for its input, then for its output, and then ends. In each step a new one comes, or one
        /// that is not waiting moves on.
        #[test]
        fn only_one_request_is_ever_beyond_the_capacity_and_every_request_ends(
            steps in prop::collection::vec((0..3u8, 1..90u64, any::<Option<prop::sample::Index>>()), 0..150),
        ) {
            let mut ledger = Ledger::<Id>::new(100 * MIB);
            let mut ready = Vec::new();
            let mut has_output = Vec::new();
            let mut steps = steps.into_iter();
            loop {
                let (caller, size, which) = match steps.next() {
                    Some((caller, size, which)) => (caller, size * size * MIB / 64, which.filter(|_| !ready.is_empty()).map(|which| which.index(ready.len()))),
                    None if ready.is_empty() => break,
                    None => (0, 30 * MIB, Some(0)),
                };
                let (part, need) = match which {
                    Some(which) => (ready.remove(which), Need::Work),
                    None => (ledger.open(&caller.to_string()), Need::Request),
                };
                if has_output.contains(&part) {
                    ledger.close(part);
                    ready.extend(ledger.settle());
                } else {
                    has_output.extend((need == Need::Work).then_some(part));
                    ready.extend(ledger.ask(part, size, need, part).is_none().then_some(part));
                }
                prop_assert_eq!(ledger.total, ledger.parts.values().map(|part| part.bytes).sum::<u64>());
                prop_assert!(ledger.total - ledger.overdraft() <= 100 * MIB);
            }
            prop_assert!(ledger.waiting.is_empty() && ledger.parts.is_empty());
            prop_assert!(ledger.by_caller.is_empty() && ledger.by_request.is_empty() && ledger.overdrawn.is_none());
        }
    }
}
