//! What a call's program prints, for a front end that shows more of it than a result holds. All of it is masked, and
//! none of it is stored.

use std::sync::Mutex;
use std::time::Duration;

use sandbox_runner::LiveStderr;
use tokio::sync::watch;

use super::footprint::Footprint;
use crate::base::mask::Mask;
use crate::base::sync::{lock, offload_if_large};
use crate::base::text;

/// How much of the end of stderr a transcript gets.
pub const STDERR_WINDOW: u64 = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How far from the end of stderr the latest line is looked for.
const SEARCHED_BYTES: usize = 4096;
const MAX_LINE_BYTES: usize = 300;

#[derive(Debug, Default)]
pub struct Transcript {
    latest_line: watch::Sender<String>,
    streams: Mutex<Streams>,
}

/// What the last attempt printed.
#[derive(Debug, Default)]
pub struct Streams {
    /// Only of an attempt that failed. Otherwise it is the payload.
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// How many bytes of stderr came before those.
    pub stderr_lost: u64,
}

impl Transcript {
    /// The latest whole line of stderr, while the program runs.
    pub fn lines(&self) -> watch::Receiver<String> {
        self.latest_line.subscribe()
    }

    pub fn take(&self) -> Streams {
        std::mem::take(&mut lock(&self.streams))
    }

    /// Notes the streams of an attempt that has ended.
    pub(super) async fn record(
        &self,
        stdout: Option<&[u8]>,
        stderr: Option<LiveStderr>,
        mask: &Mask,
        footprint: &Footprint,
    ) {
        let written = stderr.as_ref().and_then(|stderr| stderr.written().ok());
        let stderr_bytes = written.unwrap_or(0).min(STDERR_WINDOW);
        footprint.make_room_for_files(stderr_bytes).await;
        let mut stdout = stdout.unwrap_or_default().to_vec();
        let mask = mask.clone();
        let streams = offload_if_large(stdout.len() + stderr_bytes as usize, move || {
            let tail = stderr.and_then(|stderr| masked_tail(&stderr, STDERR_WINDOW, &mask));
            let (stderr_lost, stderr) = tail.unwrap_or_default();
            Streams {
                // A limit can end a program in the middle of a secret, so this leaves out an unfinished line.
                stdout: mask.take_masked(&mut stdout),
                stderr,
                stderr_lost,
            }
        });
        let streams = streams.await;
        *lock(&self.streams) = streams;
    }
}

/// Waits for `program`. Meanwhile the transcript gets its lines, if anybody listens for them.
pub async fn follow<T>(
    follower: Option<(&Transcript, &LiveStderr)>,
    mask: &Mask,
    program: impl Future<Output = T>,
) -> T {
    let mut program = std::pin::pin!(program);
    let listened = follower.filter(|(transcript, _)| !transcript.latest_line.is_closed());
    let Some((transcript, stderr)) = listened else {
        return program.await;
    };
    loop {
        if let Ok(ended) = tokio::time::timeout(POLL_INTERVAL, &mut program).await {
            return ended;
        }
        let limit = (SEARCHED_BYTES + 2 * mask.max_length()) as u64;
        let tail = masked_tail(stderr, limit, mask);
        if let Some(line) = tail.and_then(|(_, tail)| last_line(tail, mask))
            && *transcript.latest_line.borrow() != line
        {
            transcript.latest_line.send_replace(line);
        }
    }
}

/// Like [`LiveStderr::tail`]. A start that could be the end of a secret is left out.
fn masked_tail(stderr: &LiveStderr, limit: u64, mask: &Mask) -> Option<(u64, Vec<u8>)> {
    let (lost, bytes) = stderr.tail(limit).ok()?;
    let mut bytes = mask.bytes(&bytes);
    let unsure = if lost > 0 { mask.max_length() } else { 0 };
    let dropped = bytes.drain(..unsure.min(bytes.len())).len();
    Some((lost + dropped as u64, bytes))
}

/// The last whole line that is not blank. A progress bar ends its lines with a carriage return.
fn last_line(mut masked: Vec<u8>, mask: &Mask) -> Option<String> {
    for byte in masked.iter_mut().filter(|byte| **byte == b'\r') {
        *byte = b'\n';
    }
    let finished = mask.take_masked(&mut masked);
    let text = String::from_utf8_lossy(&finished);
    let mut lines = text.rsplit('\n').skip(1).map(str::trim);
    let line = lines.find(|line| !line.is_empty())?;
    Some(text::printable(&text::shorten(line, MAX_LINE_BYTES)))
}
