//! What one call takes of its server while it runs: the cores, and the server's own memory.

use super::activity::Activity;
use crate::base::memory::Reservation;

/// The most memory that the supervisor uses for each byte of a program's stdout, until the answer is written. Text is
/// the worst: JSON writes a control character in six bytes, and both the payload and the answer hold it.
const STDOUT_FACTOR: usize = 16;
/// The same for files, which the result and the answer each hold in base64.
const FILE_FACTOR: usize = 5;

pub struct Footprint {
    pub activity: Activity,
    memory: Reservation,
}

impl Footprint {
    pub fn new(memory: Reservation) -> Self {
        Self {
            activity: Activity::default(),
            memory,
        }
    }

    /// Waits until the server has the memory to read so many bytes of stdout.
    pub async fn make_room_for_stdout(&self, bytes: u64) {
        self.memory
            .grow_for_work((bytes as usize).saturating_mul(STDOUT_FACTOR))
            .await;
    }

    /// Waits until the server has the memory to read so many bytes of output files.
    pub async fn make_room_for_files(&self, bytes: u64) {
        self.memory
            .grow_for_work((bytes as usize).saturating_mul(FILE_FACTOR))
            .await;
    }
}
