//! A transaction, on either back end. A statement has a `?` for each parameter.

use std::cell::OnceCell;
use std::path::Path;

#[cfg(feature = "postgres")]
use super::postgres::{Leases, Session};
use super::row::{Decoded, Params, Row};
use super::sqlite::statement;
use super::time::{Clocks, Now};
use crate::result::{Code, Failure};

/// A transaction. It commits if the closure that receives it succeeds. Each table's queries are in that table's file.
pub struct Tx<'a> {
    pub(super) connection: Connection<'a>,
    /// The state folder.
    pub(super) folder: &'a Path,
    pub(super) mode: Mode,
    pub(super) clocks: Clocks,
    pub(super) now: OnceCell<Now>,
}

#[derive(Clone, Copy)]
pub(super) enum Connection<'a> {
    Sqlite(&'a rusqlite::Connection),
    #[cfg(feature = "postgres")]
    Postgres {
        session: &'a Session,
        node: &'a str,
        leases: &'a Leases,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Read,
    Write,
    /// A write whose commit waits for the disk.
    Durable,
}

impl<'a> Tx<'a> {
    pub(super) fn new(
        connection: Connection<'a>,
        folder: &'a Path,
        mode: Mode,
        clocks: Clocks,
    ) -> Self {
        Self {
            connection,
            folder,
            mode,
            clocks,
            now: OnceCell::new(),
        }
    }

    /// See `Database::is_shared`.
    pub(super) fn is_shared(&self) -> bool {
        !matches!(self.connection, Connection::Sqlite(_))
    }

    /// See `Database::node`.
    pub(super) fn node(&self) -> &str {
        match self.connection {
            Connection::Sqlite(_) => "",
            #[cfg(feature = "postgres")]
            Connection::Postgres { node, .. } => node,
        }
    }

    /// Runs a statement, and returns how many rows it changed.
    pub(super) fn run(&self, sql: &str, params: Params) -> Result<usize, Failure> {
        match self.connection {
            Connection::Sqlite(connection) => statement::run(self.folder, connection, sql, params),
            #[cfg(feature = "postgres")]
            Connection::Postgres { session, .. } => session.rows(sql, params, &mut |_| Ok(())),
        }
    }

    /// Decodes each row of a query, and passes it to `visit`, which must not use this transaction.
    pub(super) fn each<T>(
        &self,
        sql: &str,
        params: Params,
        decode: impl Fn(&Row) -> Decoded<T>,
        mut visit: impl FnMut(T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let damaged = |error| {
            Code::STORE_UNAVAILABLE.because(format!("cannot read a row of the store: {error}"))
        };
        self.rows(sql, params, &mut |row| {
            visit(decode(&row).map_err(damaged)?)
        })
    }

    pub(super) fn rows(
        &self,
        sql: &str,
        params: Params,
        visit: &mut dyn FnMut(Row) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        match self.connection {
            Connection::Sqlite(connection) => {
                statement::rows(self.folder, connection, sql, params, visit)
            }
            #[cfg(feature = "postgres")]
            Connection::Postgres { session, .. } => session.rows(sql, params, visit).map(drop),
        }
    }

    pub(super) fn all<T>(
        &self,
        sql: &str,
        params: Params,
        decode: impl Fn(&Row) -> Decoded<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut all = Vec::new();
        self.each(sql, params, decode, |row| {
            all.push(row);
            Ok(())
        })?;
        Ok(all)
    }

    /// The row of a query that returns at most one.
    pub(super) fn one<T>(
        &self,
        sql: &str,
        params: Params,
        decode: impl Fn(&Row) -> Decoded<T>,
    ) -> Result<Option<T>, Failure> {
        Ok(self.all(sql, params, decode)?.pop())
    }

    /// Chooses between two values, for the few places where the back ends' SQL differs.
    pub(super) fn by_backend<T>(&self, sqlite: T, postgres: T) -> T {
        if self.is_shared() { postgres } else { sqlite }
    }

    /// Locks `name` among the things of `kind` until this transaction ends, so that other writers of it wait. It does
    /// nothing in a read, or on SQLite, which has one writer anyway.
    #[cfg_attr(
        not(feature = "postgres"),
        expect(unused_variables, reason = "SQLite has one writer")
    )]
    pub fn lock(&self, kind: &str, name: &str) -> Result<(), Failure> {
        match self.connection {
            #[cfg(feature = "postgres")]
            Connection::Postgres { session, .. } if self.mode != Mode::Read => {
                session.lock(kind, name)
            }
            _ => Ok(()),
        }
    }

    /// Deletes the rows of `table` that match `condition`. It skips rows that another node has locked, so it cannot
    /// deadlock. `key` is the table's primary key.
    pub(super) fn sweep(
        &self,
        table: &str,
        key: &str,
        condition: &str,
        params: Params,
    ) -> Result<(), Failure> {
        let unlocked = format!(
            "{key} IN (SELECT {key} FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED)"
        );
        self.run(
            &format!(
                "DELETE FROM {table} WHERE {}",
                self.by_backend(condition, &unlocked)
            ),
            params,
        )
        .map(drop)
    }
}
