//! A statement's parameters and a query's rows. Both back ends use SQLite's types for them.

use rusqlite::types::{FromSql, FromSqlResult, Value, ValueRef};
use serde::de::DeserializeOwned;

pub(super) struct Row(pub Vec<Value>);

pub(super) type Params<'a> = &'a [&'a dyn Param];
pub(super) type Decoded<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) trait Param {
    fn value(&self) -> ValueRef<'_>;
}

macro_rules! params {
    ($($kind:ty: |$this:ident| $value:expr;)*) => {
        $(impl Param for $kind {
            fn value(&self) -> ValueRef<'_> {
                let $this = self;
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

/// Parses the JSON in a row's first column.
pub(super) fn body<T: DeserializeOwned>(row: &Row) -> Decoded<T> {
    Ok(serde_json::from_str(&row.get::<String>(0)?)?)
}

/// A row's first column.
pub(super) fn first<T: FromSql>(row: &Row) -> Decoded<T> {
    Ok(row.get(0)?)
}
