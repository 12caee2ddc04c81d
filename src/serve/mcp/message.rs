//! Reading one JSON-RPC message, on either transport.
//!
//! A tool's arguments are cut out of the message unread, and go to the pipeline as the caller wrote them. So an input
//! gets the same answer, the same hash and the same record as at any other front end.

use axum::body::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::finder::{self, Finder};
use crate::base::json::{self, Json};

/// The error codes of JSON-RPC.
pub const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;

/// For all that is not a skill's input. It becomes a tree, which takes many times the memory of its text.
const MAX_VALUES: usize = 10_000;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Message {
    /// The message with `{}` for its arguments. It is JSON within our bounds.
    pub envelope: Bytes,
    pub arguments: Arguments,
}

/// The text of a call's arguments, which may not be valid JSON. It goes to the handler as an extension of the request.
#[derive(Clone)]
pub struct Arguments(pub Bytes);

impl Message {
    /// An error completes a sentence that begins with "the message".
    pub fn split(text: &Bytes) -> Result<Self, String> {
        let text = text.slice_ref(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text));
        let found = finder::find(&text, &["params", "arguments"]);
        let message = match found.filter(|range| text[range.start] == b'{') {
            Some(range) => Self {
                envelope: finder::without(&text, &range).into(),
                arguments: Arguments(text.slice(range)),
            },
            None => Self {
                envelope: text,
                arguments: Arguments(Bytes::from_static(b"{}")),
            },
        };
        Json::parse(&message.envelope, MAX_VALUES)?;
        Ok(message)
    }
}

impl Arguments {
    /// An error completes a sentence that begins with the name of the arguments.
    pub fn parse(&self) -> Result<Value, String> {
        Json::parse(&self.0, MAX_VALUES).map(Json::into_value)
    }

    /// The same without the argument `key`. Arguments that cannot be parsed stay as they are.
    pub fn without(self, key: &str) -> Self {
        let Ok(Value::Object(mut all)) = self.parse() else {
            return self;
        };
        match all.shift_remove(key) {
            Some(_) => Self(json::to_string(&all).into()),
            None => self,
        }
    }

    /// Cuts out the argument `key` unread, and parses the others.
    pub fn split(&self, key: &'static str) -> Result<(Option<Bytes>, Value), String> {
        let Some(range) = finder::find(&self.0, &[key]) else {
            return Ok((None, self.parse()?));
        };
        let others = Self(finder::without(&self.0, &range).into()).parse()?;
        Ok((Some(self.0.slice(range)), others))
    }
}

/// What can be told of a message that cannot be read.
pub struct Outline {
    id: Finder,
    method: Finder,
    result: Finder,
    error: Finder,
}

impl Outline {
    pub fn of(start: &[u8]) -> Self {
        let mut outline = Self {
            id: Finder::new("id"),
            method: Finder::new("method"),
            result: Finder::new("result"),
            error: Finder::new("error"),
        };
        outline.feed(start);
        outline
    }

    /// Reads more of the message.
    pub fn feed(&mut self, piece: &[u8]) {
        for finder in [
            &mut self.id,
            &mut self.method,
            &mut self.result,
            &mut self.error,
        ] {
            finder.feed(piece);
        }
    }

    /// The id as it was written, if it is a string or a number.
    pub fn id(&self) -> Option<&RawValue> {
        let written = self.id.short_value()?;
        let is_scalar = matches!(written.first()?, b'"' | b'-' | b'0'..=b'9');
        serde_json::from_slice(written).ok().filter(|_| is_scalar)
    }

    pub fn is_notification(&self) -> bool {
        self.method.has_key() && !self.id.has_key()
    }

    /// Whether it answers a request of the server's. Its id is then none of the client's own.
    pub fn is_response(&self) -> bool {
        !self.method.has_key() && (self.result.has_key() || self.error.has_key())
    }

    /// The JSON-RPC error that answers it. `reason` completes a sentence that begins with "the message".
    pub fn refusal(&self, code: i32, reason: &str) -> String {
        #[derive(Serialize)]
        struct Refusal<'a> {
            jsonrpc: &'a str,
            id: Option<&'a RawValue>,
            error: Value,
        }
        json::to_string(&Refusal {
            jsonrpc: "2.0",
            id: if self.is_response() { None } else { self.id() },
            error: json!({"code": code, "message": format!("the message {reason}")}),
        })
    }
}
