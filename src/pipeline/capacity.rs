//! What a server's host can carry, and how that is divided between connections, calls and the server's own buffers.

use rustix::process::{Resource, getrlimit};

use crate::config::serve::{Serve, machine_memory};

/// Descriptors for the store, the log, the listener and the like.
const OWN_DESCRIPTORS: u64 = 64;
const MAX_CONNECTIONS: u64 = 2048;
/// A connection's task and buffers, at their largest.
const CONNECTION_BYTES: u64 = 128 << 10;

/// It is worked out once, when the server starts.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub cores: usize,
    pub machine_memory: u64,
    pub connections: usize,
    /// For all running calls.
    pub call_descriptors: u64,
    /// What requests may reserve of `own_memory`.
    pub request_memory: u64,
}

impl Capacity {
    pub fn of_this_host(serve: &Serve) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::divide(cores, machine_memory(), descriptors, serve.own_memory)
    }

    /// Half of the server's own memory is for requests, a quarter for the one request that may overdraw, and a quarter
    /// for connections. The runner's idle sandboxes take an eighth of the descriptors.
    fn divide(
        cores: usize,
        machine_memory: u64,
        descriptors: u64,
        own_memory: Option<u64>,
    ) -> Self {
        let own_memory = own_memory.unwrap_or((machine_memory / 8).clamp(128 << 20, 1 << 30));
        let connections = MAX_CONNECTIONS
            .min(descriptors / 4)
            .min(own_memory / 4 / CONNECTION_BYTES)
            .max(1);
        let others = descriptors / 8 + connections + OWN_DESCRIPTORS;
        Self {
            cores,
            machine_memory,
            connections: connections as usize,
            call_descriptors: descriptors.saturating_sub(others),
            request_memory: own_memory / 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_fit_a_gateway_and_a_large_machine() {
        let parts = |memory: u64, descriptors| {
            let capacity = Capacity::divide(2, memory << 20, descriptors, None);
            let request_mib = capacity.request_memory >> 20;
            (capacity.connections, capacity.call_descriptors, request_mib)
        };
        assert_eq!(parts(512, 1024), (256, 576, 64));
        assert_eq!(parts(2048, 524_288), (512, 458_176, 128));
        assert_eq!(parts(64 << 10, 524_288), (2048, 456_640, 512));
    }
}
