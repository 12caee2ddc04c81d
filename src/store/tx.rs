//! A transaction, on either back end. Statements have `?` for each value, and values and rows are in SQLite's four types.

use rusqlite::params_from_iter;
use rusqlite::types::{FromSql, FromSqlResult, Value, ValueRef};
use serde::de::DeserializeOwned;

use super::{Database, Mode, sqlite};
use crate::result::{Code, Failure};

/// It is committed if the work that it is given succeeds.
pub struct Tx<'a> {
    pub(super) link: Link<'a>,
    pub(super) store: &'a Database,
    #[cfg_attr(
        not(feature = "postgres"),
        expect(dead_code, reason = "SQLite has no finer lock")
    )]
    pub(super) mode: Mode,
}

#[derive(Clone, Copy)]
pub(super) enum Link<'a> {
    Sqlite(&'a rusqlite::Connection),
    #[cfg(feature = "postgres")]
    Postgres(&'a super::postgres::Session),
}

pub(super) struct Row(pub Vec<Value>);

pub(super) type Values<'a> = &'a [&'a dyn Param];
type Read<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) trait Param {
    fn value(&self) -> ValueRef<'_>;
}

macro_rules! params {
    ($($kind:ty: |$own:ident| $value:expr;)*) => {
        $(impl Param for $kind {
            fn value(&self) -> ValueRef<'_> {
                let $own = self;
                $value
            }
        })*
    };
}

params! {
    i64: |number| ValueRef::Integer(*number);
    u32: |number| ValueRef::Integer((*number).into());
    &str: |text| (*text).into();
    String: |text| text.as_str().into();
    Option<String>: |text| text.as_deref().into();
    &[u8]: |bytes| (*bytes).into();
    Vec<u8>: |bytes| bytes.as_slice().into();
    Value: |value| value.into();
}

impl Row {
    pub fn get<T: FromSql>(&self, column: usize) -> FromSqlResult<T> {
        T::column_result((&self.0[column]).into())
    }
}

impl Tx<'_> {
    /// Returns how many rows it changed.
    pub(super) fn run(&self, sql: &str, values: Values) -> Result<usize, Failure> {
        match self.link {
            Link::Sqlite(connection) => connection
                .prepare_cached(sql)
                .and_then(|mut statement| {
                    statement.execute(params_from_iter(values.iter().map(|value| value.value())))
                })
                .map_err(|error| self.store.failed(error)),
            #[cfg(feature = "postgres")]
            Link::Postgres(session) => session.rows(sql, values, &mut |_| Ok(())),
        }
    }

    /// `take` cannot use this transaction.
    pub(super) fn each<T>(
        &self,
        sql: &str,
        values: Values,
        read: impl Fn(&Row) -> Read<T>,
        mut take: impl FnMut(T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let damaged = |error| {
            Code::STORE_UNAVAILABLE.because(format!("cannot read a row of the store: {error}"))
        };
        self.rows(sql, values, &mut |row| take(read(&row).map_err(damaged)?))
    }

    pub(super) fn rows(
        &self,
        sql: &str,
        values: Values,
        take: &mut dyn FnMut(Row) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        match self.link {
            Link::Sqlite(connection) => sqlite::rows(self.store, connection, sql, values, take),
            #[cfg(feature = "postgres")]
            Link::Postgres(session) => session.rows(sql, values, take).map(drop),
        }
    }

    pub(super) fn all<T>(
        &self,
        sql: &str,
        values: Values,
        read: impl Fn(&Row) -> Read<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut all = Vec::new();
        self.each(sql, values, read, |row| {
            all.push(row);
            Ok(())
        })?;
        Ok(all)
    }

    /// For a query that gives one row at most.
    pub(super) fn one<T>(
        &self,
        sql: &str,
        values: Values,
        read: impl Fn(&Row) -> Read<T>,
    ) -> Result<Option<T>, Failure> {
        Ok(self.all(sql, values, read)?.pop())
    }

    /// For the few places where the two differ.
    pub(super) fn either<T>(&self, sqlite: T, postgres: T) -> T {
        if self.store.is_shared() {
            postgres
        } else {
            sqlite
        }
    }

    /// From here to its end, no other transaction that writes gets past this with the same `name`.
    #[cfg_attr(
        not(feature = "postgres"),
        expect(unused_variables, reason = "SQLite has one writer")
    )]
    pub fn lock(&self, kind: &str, name: &str) -> Result<(), Failure> {
        match self.link {
            #[cfg(feature = "postgres")]
            Link::Postgres(session) if self.mode != Mode::Read => session.lock(kind, name),
            _ => Ok(()),
        }
    }
}

/// What the JSON in a row's first column holds.
pub(super) fn body<T: DeserializeOwned>(row: &Row) -> Read<T> {
    Ok(serde_json::from_str(&row.get::<String>(0)?)?)
}

/// A row's first column.
pub(super) fn first<T: FromSql>(row: &Row) -> Read<T> {
    Ok(row.get(0)?)
}
