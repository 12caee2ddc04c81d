//! One connection, which blocks its thread for each answer. The background runtime drives its socket.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use rusqlite::types::{FromSqlResult, Value, ValueRef};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Statement};

use super::address::Address;
use crate::base::sync::{background, lock};
use crate::base::text;
use crate::result::{Code, Failure};
use crate::store::row::{Params, Row};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// For a query of the whole audit log.
const LONG_QUERY_TIMEOUT: Duration = Duration::from_secs(600);
/// A node that has vanished or is cut off loses its locks, and so its calls, within about ten seconds.
const SETTINGS: &str = "SET lock_timeout = '8s'; SET tcp_keepalives_idle = 4; SET tcp_keepalives_interval = 2; \
    SET tcp_keepalives_count = 3; SET tcp_user_timeout = 10000; SET client_min_messages = error";

pub struct Session {
    client: Client,
    runtime: &'static Handle,
    /// The server's description, for errors.
    name: String,
    statements: Mutex<HashMap<String, Statement>>,
    timeout: Mutex<Duration>,
}

impl Session {
    pub fn open(address: &Address) -> Result<Self, Failure> {
        let name = address.to_string();
        let began = Instant::now();
        let runtime = background().map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        let connected = loop {
            let connect = address.clone().connect();
            let connected = runtime.block_on(async { timeout(CONNECT_TIMEOUT, connect).await? });
            let code = connected
                .as_ref()
                .err()
                .and_then(|error| error.downcast_ref::<tokio_postgres::Error>()?.code());
            // The server may be full from a burst of short commands, which soon give their connections back.
            if code != Some(&SqlState::TOO_MANY_CONNECTIONS) || began.elapsed() > QUERY_TIMEOUT {
                break connected;
            }
            thread::sleep(QUERY_TIMEOUT / 50);
        };
        let client = connected.map_err(|error| unavailable(&name, &text::root_cause(&*error)))?;
        let session = Self {
            client,
            runtime,
            name,
            statements: Mutex::default(),
            timeout: QUERY_TIMEOUT.into(),
        };
        session.send(SETTINGS);
        Ok(session)
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Sends statements without waiting for the answer, which saves a round trip. If one fails within a transaction,
    /// the next statement fails too. It also resets the timeout.
    pub fn send(&self, sql: &str) {
        *lock(&self.timeout) = QUERY_TIMEOUT;
        self.client.batch_execute(sql).now_or_never();
    }

    pub fn run(&self, sql: &str) -> Result<(), Failure> {
        self.wait(self.client.batch_execute(sql))
    }

    /// Gives queries [`LONG_QUERY_TIMEOUT`], until the next [`Self::send`].
    pub fn use_long_timeout(&self) {
        *lock(&self.timeout) = LONG_QUERY_TIMEOUT;
    }

    /// Sends a prepared statement with one parameter, without waiting for the answer.
    pub fn send_with(&self, statement: &Statement, value: &str) {
        self.client.execute(statement, &[&value]).now_or_never();
    }

    pub fn lock(&self, kind: &str, name: &str) -> Result<(), Failure> {
        let statement = self.prepare("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))")?;
        self.send_with(&statement, &format!("{kind} {name}"));
        Ok(())
    }

    /// Passes each row to `visit`. Returns how many rows the statement returned or changed.
    pub fn rows(
        &self,
        sql: &str,
        params: Params,
        visit: &mut dyn FnMut(Row) -> Result<(), Failure>,
    ) -> Result<usize, Failure> {
        let statement = self.prepare(sql)?;
        let params = params
            .iter()
            .zip(statement.params())
            .map(|(value, kind)| to_sql(value.value(), kind));
        let params: Vec<_> = params
            .collect::<Result<_, _>>()
            .map_err(|error| unavailable(&self.name, &error.to_string()))?;
        let mut rows = pin!(
            self.wait(
                self.client
                    .query_raw(&statement, params.iter().map(Box::as_ref))
            )?
        );
        while let Some(row) = self.wait(rows.next().map(Option::transpose))? {
            let cells = (0..row.len())
                .map(|column| cell(&row, column))
                .collect::<Result<_, _>>();
            visit(Row(cells.map_err(|error| self.query_error(&error))?))?;
        }
        Ok(rows.rows_affected().unwrap_or_default() as usize)
    }

    /// Translates `sql` for PostgreSQL, and caches the statement. A `body` column is text, so that its hash stays
    /// valid, and is read as JSON through the SQL function `facts`.
    pub fn prepare(&self, sql: &str) -> Result<Statement, Failure> {
        if let Some(statement) = lock(&self.statements).get(sql) {
            return Ok(statement.clone());
        }
        let numbered = sql.split('?').enumerate().map(|(number, piece)| {
            if number == 0 {
                piece.into()
            } else {
                format!("${number}{piece}")
            }
        });
        let statement = self.wait(
            self.client
                .prepare(&String::from_iter(numbered).replace("body ->", "facts(body) ->")),
        )?;
        lock(&self.statements).insert(sql.into(), statement.clone());
        Ok(statement)
    }

    fn wait<T>(
        &self,
        answer: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, Failure> {
        let limit = *lock(&self.timeout);
        match self
            .runtime
            .block_on(async { timeout(limit, answer).await })
        {
            Ok(answer) => answer.map_err(|error| self.query_error(&error)),
            Err(_) => Err(unavailable(&self.name, "it does not answer")),
        }
    }

    /// The server's detail is left out, as it can quote a row.
    fn query_error(&self, error: &tokio_postgres::Error) -> Failure {
        unavailable(
            &self.name,
            &error
                .as_db_error()
                .map_or_else(|| text::root_cause(error), |error| error.message().into()),
        )
    }
}

pub fn unavailable(name: &str, why: &str) -> Failure {
    Code::STORE_UNAVAILABLE
        .because(format!("cannot use {name}: {why}"))
        .suggest("Try again once the database is back.")
}

/// PostgreSQL's text cannot hold a NUL, so each becomes U+FFFD. The SQL function `facts` does the same.
fn to_sql(value: ValueRef, kind: &Type) -> FromSqlResult<Box<dyn ToSql>> {
    Ok(match *kind {
        Type::INT8 => Box::new(value.as_i64_or_null()?),
        Type::BYTEA => Box::new(value.as_blob_or_null()?.map(Vec::from)),
        _ => Box::new(
            value
                .as_str_or_null()?
                .map(|text| text.replace('\0', "\u{fffd}")),
        ),
    })
}

fn cell(row: &tokio_postgres::Row, column: usize) -> Result<Value, tokio_postgres::Error> {
    Ok(match *row.columns()[column].type_() {
        Type::BOOL => row.try_get::<_, Option<bool>>(column)?.into(),
        Type::INT4 => row.try_get::<_, Option<i32>>(column)?.into(),
        Type::INT8 => row.try_get::<_, Option<i64>>(column)?.into(),
        Type::BYTEA => row.try_get::<_, Option<Vec<u8>>>(column)?.into(),
        Type::VOID => Value::Null,
        _ => row.try_get::<_, Option<String>>(column)?.into(),
    })
}
