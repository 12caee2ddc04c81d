//! Holds a request's body, and its answer, within the server's memory budget.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};

use crate::base::memory::{REQUEST_BYTES, Reservation};
use crate::base::units::Unit;
use crate::pipeline::Request;
use crate::pipeline::memory::for_input;
use crate::result::{Code, Failure};
use crate::serve::connections::InUse;
use crate::serve::memory;
use crate::serve::server::Server;

/// The largest input, and some more for the JSON around it.
pub const MAX_BODY_BYTES: usize = Request::MAX_INPUT + (64 << 10);

/// Waits until `memory` has room for the whole request, and then reads its body.
pub async fn read(
    server: &Server,
    memory: &Reservation,
    mut body: Body,
) -> Result<Vec<u8>, Failure> {
    let too_large = || {
        let limit = Unit::Size.show(Request::MAX_INPUT as u64);
        Code::REQUEST_TOO_LARGE.because(format!("an input can have {limit} at most"))
    };
    let declared = body.size_hint().lower();
    if declared > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let config = server.config()?;
    let mut covered = declared as usize;
    let first = if body.is_end_stream() {
        memory::LISTING_BYTES
    } else {
        REQUEST_BYTES + for_input(covered)
    };
    memory::admit(memory, first, &config.serve).await?;

    let mut bytes = Vec::with_capacity(covered);
    let mut deadline = tokio::time::Instant::now() + config.serve.request_timeout;
    loop {
        let frame = tokio::time::timeout_at(deadline, body.frame()).await;
        let frame =
            frame.map_err(|_| Code::BAD_REQUEST.because("the request's body came too slowly"))?;
        let Some(frame) = frame else { return Ok(bytes) };
        let frame = frame.map_err(|_| Code::BAD_REQUEST.because("the request's body broke off"))?;
        let data = frame.data_ref().map_or(&[][..], |data| data);
        let length = bytes.len() + data.len();
        if length > MAX_BODY_BYTES {
            return Err(too_large());
        }
        // A body in chunks has not declared its length. The time that it waits for room is not the client's.
        if length > covered {
            let began = tokio::time::Instant::now();
            memory::admit(memory, for_input(length - covered), &config.serve).await?;
            deadline += began.elapsed();
            covered = length;
        }
        bytes.extend_from_slice(data);
    }
}

/// Counts each piece of the response's body until it is written, and keeps the connection in use until the last is.
///
/// The rest of `memory` is given back at once, unless the body is a stream that `awaits_call`.
pub fn counted(
    response: Response,
    memory: Reservation,
    in_use: InUse,
    awaits_call: bool,
) -> Response {
    response.map(|body| {
        Body::new(Counted {
            body,
            memory,
            in_use: Arc::new(in_use),
            awaits_call,
        })
    })
}

struct Counted {
    body: Body,
    memory: Reservation,
    in_use: Arc<InUse>,
    awaits_call: bool,
}

/// A piece that the connection has not finished writing.
struct Unsent {
    data: Bytes,
    _memory: Reservation,
    _in_use: Arc<InUse>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl hyper::body::Body for Counted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let count = |data: Bytes| {
            let memory = self.memory.part();
            memory.add(data.len());
            if !self.awaits_call || self.body.is_end_stream() {
                self.memory.shrink_to(REQUEST_BYTES);
            }
            Bytes::from_owner(Unsent {
                data,
                _memory: memory,
                _in_use: Arc::clone(&self.in_use),
            })
        };
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(count))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
