//! Makes a skill's id from a name that was not written to be one.

/// Turns `name` into one segment of an id. The result is empty if an id can hold none of its characters.
pub fn id_segment(name: &str) -> String {
    let name = name.to_lowercase();
    let words =
        name.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-")
}
