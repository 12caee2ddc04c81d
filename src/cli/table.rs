//! Prints a list: in columns, or as JSON.

use std::io::{self, IsTerminal};

use serde::Serialize;

use super::output::{print_json, print_line};
use crate::base::text::printable;
use crate::result::Failure;

pub fn list<T: Serialize, const N: usize>(
    as_json: bool,
    entries: &[T],
    heading: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<(), Failure> {
    if as_json {
        return json(&entries);
    }
    print(std::iter::once(heading.map(String::from)).chain(entries.iter().map(row)));
    Ok(())
}

pub fn json(value: &impl Serialize) -> Result<(), Failure> {
    print_json(value, io::stdout().is_terminal());
    Ok(())
}

/// The text of a cell, or "-" if it has no value.
pub fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or_else(|| "-".into(), |cell| cell.to_string())
}

pub fn print<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max());
    for row in rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:0$}", width.unwrap_or(0)));
        print_line(cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}
