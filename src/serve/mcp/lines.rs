//! The stdio transport: one message on each line. No request goes unanswered, however it is written.

use std::io::{self, BufRead, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;

use axum::body::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rmcp::model::{ClientJsonRpcMessage, GetExtensions, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer};
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::message::{INVALID_REQUEST, Message, Outline, PARSE_ERROR};
use crate::base::sync::offload;
use crate::base::units::Unit;
use crate::pipeline::Request;

/// This is more than an input may have, so that one that is too large gets the pipeline's usual refusal.
const MAX_LINE_BYTES: usize = 2 * Request::MAX_INPUT;

pub struct Lines {
    messages: mpsc::Receiver<ClientJsonRpcMessage>,
    output: Arc<Mutex<Output>>,
}

/// The two ways in which a client leaves.
#[derive(Clone, Default)]
pub struct Hangup {
    /// It will send no more requests.
    pub stdin: CancellationToken,
    /// It can take no more answers.
    pub stdout: CancellationToken,
}

struct Output {
    stdout: Box<dyn Write + Send>,
    closed: CancellationToken,
}

/// Why a line is not a message that can be handled.
struct Unreadable {
    outline: Box<Outline>,
    code: i32,
    reason: String,
}

impl Lines {
    pub fn start(stdout: impl Write + Send + 'static, hangup: &Hangup) -> io::Result<Self> {
        let output = Arc::new(Mutex::new(Output {
            stdout: Box::new(stdout),
            closed: hangup.stdout.clone(),
        }));
        let (sender, messages) = mpsc::channel(1);
        let refusals = Arc::clone(&output);
        let Hangup { stdin, stdout } = hangup.clone();
        thread::Builder::new().spawn(move || {
            let _hang_up_at_end = stdin.drop_guard();
            read_messages(io::stdin().lock(), &sender, &refusals);
        })?;
        thread::Builder::new().spawn(move || {
            wait_until_stdout_has_no_reader();
            stdout.cancel();
        })?;
        Ok(Self { messages, output })
    }
}

impl Transport<RoleServer> for Lines {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let output = Arc::clone(&self.output);
        async move {
            let mut output = output.lock_owned().await;
            offload(move || output.write_line(serde_json::to_string(&message)?)).await
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.messages.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output {
    fn write_line(&mut self, line: String) -> io::Result<()> {
        let written = self.stdout.write_all((line + "\n").as_bytes());
        written.inspect_err(|_| self.closed.cancel())
    }
}

/// A client can die while a child of its own keeps our stdin open. With no event asked for, `poll` reports only a
/// hang-up or an error.
fn wait_until_stdout_has_no_reader() {
    let stdout = io::stdout();
    let mut streams = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    while poll(&mut streams, PollTimeout::NONE).is_err() {}
}

/// Returns when the input ends, or the session has.
fn read_messages(
    mut input: impl BufRead,
    messages: &mpsc::Sender<ClientJsonRpcMessage>,
    output: &Mutex<Output>,
) {
    while let Ok(Some(line)) = read_line(&mut input) {
        if line.as_ref().is_ok_and(|line| line.trim_ascii().is_empty()) {
            continue;
        }
        let message = line
            .and_then(|line| parse(&line))
            .map_or_else(|unreadable| unreadable.answer(output), Some);
        if message.is_some_and(|message| messages.blocking_send(message).is_err()) {
            return;
        }
    }
}

/// `None` at the end of the input. A line that is too long is read to its end, and not kept.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<Result<Bytes, Unreadable>>> {
    let mut read_piece = |max: usize| {
        let mut piece = Vec::new();
        input.take(max as u64).read_until(b'\n', &mut piece)?;
        let is_last = piece.len() < max || piece.ends_with(b"\n");
        io::Result::Ok((piece, is_last))
    };
    let (start, is_whole) = read_piece(MAX_LINE_BYTES)?;
    if is_whole {
        return Ok((!start.is_empty()).then(|| Ok(start.into())));
    }
    let limit = Unit::Size.show(MAX_LINE_BYTES as u64);
    let mut unreadable =
        Unreadable::new(&start, INVALID_REQUEST, format!("is larger than {limit}"));
    drop(start);
    loop {
        let (piece, is_last) = read_piece(64 << 10)?;
        unreadable.outline.feed(&piece);
        if is_last {
            return Ok(Some(Err(unreadable)));
        }
    }
}

fn parse(line: &Bytes) -> Result<ClientJsonRpcMessage, Unreadable> {
    let Message {
        envelope,
        arguments,
    } = Message::split(line).map_err(|reason| Unreadable::new(line, PARSE_ERROR, reason))?;
    match serde_json::from_slice::<ClientJsonRpcMessage>(&envelope) {
        Ok(JsonRpcMessage::Request(mut request)) => {
            request.request.extensions_mut().insert(arguments);
            Ok(JsonRpcMessage::Request(request))
        }
        // `rmcp` takes a request with an id that it cannot use for a notification.
        Ok(JsonRpcMessage::Notification(_)) if !Outline::of(&envelope).is_notification() => {
            let reason = "has an id that is neither a string nor a whole number";
            Err(Unreadable::new(&envelope, INVALID_REQUEST, reason.into()))
        }
        Ok(message) => Ok(message),
        Err(_) => {
            let reason = "is not a request, a notification or a response of JSON-RPC 2.0";
            Err(Unreadable::new(&envelope, INVALID_REQUEST, reason.into()))
        }
    }
}

impl Unreadable {
    fn new(start: &[u8], code: i32, reason: String) -> Self {
        Self {
            outline: Outline::of(start).into(),
            code,
            reason,
        }
    }

    /// Tells the client. For a response it returns an error in its place, so that nothing waits for it.
    fn answer(self, output: &Mutex<Output>) -> Option<ClientJsonRpcMessage> {
        if self.outline.is_response() {
            let id = serde_json::from_str(self.outline.id()?.get()).ok()?;
            let error = ErrorData::parse_error(self.reason, None);
            return Some(JsonRpcMessage::error(error, Some(id)));
        }
        // Text that is not JSON may have been a request, even if no id can be seen in it.
        if self.code == PARSE_ERROR || !self.outline.is_notification() {
            let refusal = self.outline.refusal(self.code, &self.reason);
            let _ = output.blocking_lock().write_line(refusal);
        }
        None
    }
}
