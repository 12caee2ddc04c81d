//! A client of `sandbox mcp`, message by message.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use super::Fixture;

pub struct Session {
    pub child: Child,
    /// `None` once the test has closed it.
    pub from: Option<BufReader<ChildStdout>>,
}

impl Session {
    pub fn start(place: &Fixture, flags: &[&str], capabilities: Value) -> Self {
        Self::of(
            place.sandbox(&[&["mcp", "skills"], flags].concat()),
            capabilities,
        )
    }

    pub fn open(mut command: Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            from: child.stdout.take().map(BufReader::new),
            child,
        }
    }

    pub fn of(command: Command, capabilities: Value) -> Self {
        Self::greet(command, "test", capabilities).0
    }

    /// Also returns the server's answer to `initialize`.
    pub fn greet(command: Command, client: &str, capabilities: Value) -> (Self, Value) {
        let mut session = Self::open(command);
        let mut greeting = session.ask("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": {"name": client, "version": "1"}}));
        session.send(json!({"method": "notifications/initialized"}));
        (session, greeting["result"].take())
    }

    pub fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = json!("2.0");
        writeln!(self.child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    pub fn next(&mut self) -> Value {
        self.from
            .as_mut()
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"id": 1, "method": method, "params": params}));
        self.next()
    }

    pub fn call(&mut self, name: &str, arguments: Value) -> Value {
        self.ask("tools/call", json!({"name": name, "arguments": arguments}))["result"].take()
    }

    pub fn tools(&mut self) -> Vec<Value> {
        serde_json::from_value(self.ask("tools/list", json!({}))["result"]["tools"].take()).unwrap()
    }

    pub fn read(&mut self, uri: &str) -> Value {
        self.ask("resources/read", json!({"uri": uri}))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
