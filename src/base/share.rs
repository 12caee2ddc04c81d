//! The one rule by which a server's callers share anything that is limited: calls, memory, connections.
//!
//! A caller may take more only while it holds less than a multiple of what is still free. So a lone caller gets most of
//! the whole, busy callers tend to equal parts, and some is always left for a caller who comes later. Nothing is set
//! aside for a caller by name, so it does not matter how many there are.

const TIMES_FREE: u64 = 4;
/// One part in so many is left for callers who hold nothing.
const RESERVE: u64 = 16;

/// Whether a caller who holds `own` may take more, when `free` of `capacity` is left. A lone caller gets three quarters,
/// or all of a capacity of up to four.
pub fn allows(own: u64, free: u64, capacity: u64) -> bool {
    own == 0 || own / TIMES_FREE < free.saturating_sub(capacity / RESERVE)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each of so many callers gets, if one after another takes all that it may.
    fn taken(capacity: u64, callers: usize) -> Vec<u64> {
        let mut free = capacity;
        let take = || {
            let mut own = 0;
            while free > 0 && allows(own, free, capacity) {
                own += 1;
                free -= 1;
            }
            own
        };
        std::iter::repeat_with(take).take(callers).collect()
    }

    #[test]
    fn a_lone_caller_gets_most_and_leaves_some_for_those_who_come_later() {
        assert_eq!(taken(256, 6), [192, 39, 8, 1, 1, 1]);
        assert_eq!(taken(50, 3), [38, 8, 1]);
        assert_eq!(taken(5, 2), [4, 1]);
        assert_eq!(taken(4, 1), [4]);
    }
}
