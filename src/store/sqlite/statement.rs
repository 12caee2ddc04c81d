//! Runs one statement on SQLite. `folder` is the state folder, which errors name.

use std::path::Path;

use rusqlite::{Connection, params_from_iter};

use crate::result::Failure;
use crate::store::error::folder_error;
use crate::store::row::{Params, Row};

/// Returns how many rows the statement changed.
pub fn run(
    folder: &Path,
    connection: &Connection,
    sql: &str,
    params: Params,
) -> Result<usize, Failure> {
    let params = params_from_iter(params.iter().map(|param| param.value()));
    connection
        .prepare_cached(sql)
        .and_then(|mut statement| statement.execute(params))
        .map_err(|error| folder_error(folder, error))
}

pub fn rows(
    folder: &Path,
    connection: &Connection,
    sql: &str,
    params: Params,
    visit: &mut dyn FnMut(Row) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let failed = |error| folder_error(folder, error);
    let mut statement = connection.prepare_cached(sql).map_err(failed)?;
    let columns = statement.column_count();
    let mut rows = statement
        .query_map(
            params_from_iter(params.iter().map(|param| param.value())),
            |row| (0..columns).map(|column| row.get(column)).collect(),
        )
        .map_err(failed)?;
    rows.try_for_each(|row| visit(Row(row.map_err(failed)?)))
}
