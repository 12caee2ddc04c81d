//! For those who write a skill or have just downloaded one. Nothing here runs a skill's code.

pub mod asks;
pub mod cases;
pub mod check;
mod check_flow;
pub mod generate;
pub mod import;
pub mod init;

/// `name` as one segment of an id, which is empty if no character of it can be kept.
fn id_segment(name: &str) -> String {
    let name = name.to_lowercase();
    let words =
        name.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-")
}
