//! Edits of TOML text. `toml_edit` finds the places, and the text is then spliced: printing its whole document would
//! regroup dotted keys, change line endings, and drop the comments above a table that is removed.

use std::ops::Range;

use serde_json::Value as Json;
use toml_edit::{Array, Document, InlineTable, Item, Key, Table, TableLike, Value};

/// Gives `keys` their values in the table at `path`, which is added at the end of the file if it is missing. An object's
/// keys are set one by one, and so are an array's items.
pub fn set(text: &str, path: &[&str], keys: &Json) -> Result<String, String> {
    let document = parse(text)?;
    let (found, depth) = descend(document.as_item(), path);
    let has_lines =
        |table: &Table| depth == path.len() && (table.is_dotted() || !table.is_implicit());
    let mut text = text.to_owned();
    if found.as_table().is_some_and(|table| !has_lines(table)) {
        text = append_header(&text, path);
    }
    set_value(&text, path, keys)
}

/// Removes the lines of the table or value at `path`. A comment that has a line to itself stays.
pub fn remove(text: &str, path: &[&str]) -> Result<String, String> {
    let document = parse(text)?;
    let (found, depth) = descend(document.as_item(), path);
    let mut text = text.to_owned();
    if depth < path.len() {
        if let Item::Value(value) = found {
            let span = span_of(value.span())?;
            let mut value = parse_value(&text[span.clone()])?;
            remove_within(&mut value, &path[depth..]);
            text = splice(&text, span, &value.to_string());
        }
        return Ok(text);
    }
    let mut spans = Vec::new();
    collect_lines(&text, found, &mut spans)?;
    spans.sort_by_key(|span| span.start);
    for span in spans.into_iter().rev() {
        text.replace_range(span, "");
    }
    Ok(text)
}

fn set_value(text: &str, path: &[&str], new: &Json) -> Result<String, String> {
    if let Json::Object(keys) = new {
        return keys.iter().try_fold(text.to_owned(), |text, (key, new)| {
            set_value(&text, &[path, &[key]].concat(), new)
        });
    }
    let document = parse(text)?;
    let (found, depth) = descend(document.as_item(), path);
    match found {
        Item::Value(value) => {
            let span = span_of(value.span())?;
            let mut value = parse_value(&text[span.clone()])?;
            set_within(&mut value, &path[depth..], new)
                .ok_or_else(|| format!("{} is not in a table", dotted(path)))?;
            Ok(splice(text, span, &value.to_string()))
        }
        Item::Table(table) if depth < path.len() => {
            if table.is_implicit() && !table.is_dotted() && depth > 0 {
                return set_value(&append_header(text, &path[..depth]), path, new);
            }
            // The new line goes under the nearest header, after the last line of its own table.
            let is_dotted = |depth: usize| {
                let (item, _) = descend(document.as_item(), &path[..depth]);
                item.as_table().is_some_and(Table::is_dotted)
            };
            let header_depth = (0..=depth).rfind(|depth| !is_dotted(*depth));
            let key = dotted(&path[header_depth.unwrap_or(0)..]);
            let values = table.get_values();
            let ends = values
                .iter()
                .filter_map(|(_, value)| Some(value.span()?.end));
            let last = ends.max().or(table.span().map(|header| header.start));
            let line = lines_around(text, span_of(last.map(|last| last..last))?);
            let indent = text[line.clone()].split(|c| c != ' ' && c != '\t').next();
            let ending = if text[..line.end].ends_with('\n') {
                ""
            } else {
                "\n"
            };
            let added = format!("{ending}{}{key} = {}\n", indent.unwrap_or(""), to_toml(new));
            Ok(splice(text, line.end..line.end, &added))
        }
        _ => Err(format!("{} is in the way", dotted(&path[..depth]))),
    }
}

/// Returns `None` if `path` leads through a value that is no table.
fn set_within(value: &mut Value, path: &[&str], new: &Json) -> Option<()> {
    if let [key, rest @ ..] = path {
        let table = value.as_inline_table_mut()?;
        if !table.contains_key(key) {
            // The space before the closing brace belongs to the last value, and must move to the new one.
            let last = table.iter_mut().last();
            let mut added = Value::from(InlineTable::new());
            if let Some((_, last)) = last
                && last.decor().suffix().and_then(|space| space.as_str()) == Some(" ")
            {
                last.decor_mut().set_suffix("");
                added.decor_mut().set_suffix(" ");
            }
            table.insert(*key, added);
        }
        return set_within(table.get_mut(key)?, rest, new);
    }
    match (value, new) {
        (Value::Array(old), Json::Array(items)) if old.len() <= items.len() => {
            for (index, item) in items.iter().enumerate() {
                match old.get_mut(index) {
                    Some(old) => set_within(old, &[], item)?,
                    None => old.push(to_toml(item)),
                }
            }
        }
        (Value::String(old), new) if new == old.value() => {}
        (value, new) => {
            let decor = value.decor().clone();
            *value = to_toml(new);
            *value.decor_mut() = decor;
        }
    }
    Some(())
}

fn remove_within(value: &mut Value, path: &[&str]) {
    let Some(table) = value.as_inline_table_mut() else {
        return;
    };
    match path {
        [key] => _ = TableLike::remove(table, key),
        [key, rest @ ..] => {
            if let Some(inner) = table.get_mut(key) {
                remove_within(inner, rest);
            }
        }
        [] => {}
    }
}

/// Adds the span of each line that `item` is written on. A header's takes the blank line above it.
fn collect_lines(text: &str, item: &Item, spans: &mut Vec<Range<usize>>) -> Result<(), String> {
    let Item::Table(table) = item else {
        spans.push(lines_around(text, span_of(item.span())?));
        return Ok(());
    };
    if !table.is_implicit() && !table.is_dotted() {
        let start = span_of(table.span())?.start;
        let line = lines_around(text, start..start);
        let above = text[..line.start].split_inclusive('\n').next_back();
        let blank = above.filter(|above| above.trim().is_empty());
        spans.push(line.start - blank.map_or(0, str::len)..line.end);
    }
    let mut items = table.iter();
    items.try_for_each(|(_, item)| collect_lines(text, item, spans))
}

/// Follows `path` as far as its tables have lines of their own. Returns what is there, and how many keys led to it.
fn descend<'a>(root: &'a Item, path: &[&str]) -> (&'a Item, usize) {
    let mut item = root;
    for (depth, key) in path.iter().enumerate() {
        match item.as_table().and_then(|table| table.get(key)) {
            Some(inner) => item = inner,
            None => return (item, depth),
        }
    }
    (item, path.len())
}

fn append_header(text: &str, path: &[&str]) -> String {
    let gap = match text {
        "" => "",
        _ if text.ends_with('\n') => "\n",
        _ => "\n\n",
    };
    let end = text.len();
    splice(text, end..end, &format!("{gap}[{}]\n", dotted(path)))
}

/// Replaces `span` with `new`, whose lines get the ending that the file's first line has.
fn splice(text: &str, span: Range<usize>, new: &str) -> String {
    let first_line = text.split_inclusive('\n').next().unwrap_or_default();
    let mut new = new.replace("\r\n", "\n");
    if first_line.ends_with("\r\n") {
        new = new.replace('\n', "\r\n");
    }
    [&text[..span.start], &new, &text[span.end..]].concat()
}

/// `span`, widened to whole lines with their endings.
fn lines_around(text: &str, span: Range<usize>) -> Range<usize> {
    let start = text[..span.start].rfind('\n').map_or(0, |end| end + 1);
    let rest = text[span.end..].find('\n');
    start..rest.map_or(text.len(), |length| span.end + length + 1)
}

fn dotted(path: &[&str]) -> String {
    Vec::from_iter(path.iter().map(|key| Key::new(*key).to_string())).join(".")
}

fn to_toml(value: &Json) -> Value {
    match value {
        Json::Array(items) => Array::from_iter(items.iter().map(to_toml)).into(),
        Json::String(text) => text.into(),
        // A number and a boolean are written as in JSON.
        other => parse_value(&other.to_string()).unwrap_or_else(|_| other.to_string().into()),
    }
}

fn parse(text: &str) -> Result<Document<&str>, String> {
    Document::parse(text).map_err(|error| error.message().into())
}

fn parse_value(text: &str) -> Result<Value, String> {
    let value = text.parse::<Value>();
    value.map_err(|error| error.message().into())
}

fn span_of(span: Option<Range<usize>>) -> Result<Range<usize>, String> {
    span.ok_or_else(|| "a key's place in the file is unknown".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::base::document::to_json;

    /// Each way in which TOML can write `s.a`, or leave it out, among other things.
    const FORMS: [&str; 9] = [
        "",
        "x.p = 1\ns.b.k = 2\nx.q = 3 # c1\n",
        "s.a.k = 'old'\nx = 1 # c1\ns.a.env.Z = 'z'\n# c2\n",
        "s = { b = { k = 1 } } # c1\n",
        "s = { a = { k = 'old', list = ['p'] }, b.k = 1 }\n",
        "[s]\n# c1\na = { k = 'old', env.Z = 'z' }\nb.k = 1 # c2\n",
        "# c1\n[s.a]\n  list = [\n    'p',\n  ]\n\n[t]\nk = '''\n[s.a]\n''' # c2\n\n[s.a.env]\nZ = 'z'\n",
        "[s.a.env.deep]\nZ = 'z'\n# c1\n[[t]]\nk = 1\n",
        "# c1\n[ s . \"a\" ]\n# c2\n",
    ];

    fn meaning(text: &str) -> Json {
        let table: ::toml::Table = text
            .parse()
            .unwrap_or_else(|error| panic!("{error}: {text}"));
        to_json(&table.into()).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_edit_changes_its_own_keys_and_nothing_else(
            form in prop::sample::select(&FORMS[..]),
            ending in prop::sample::select(&["\n", "\r\n"][..]),
            is_trimmed: bool,
            key in "[a-c .\"é]{1,3}",
            word in "[a-c '\"\\\\#\té]{0,5}",
        ) {
            let old = if is_trimmed { form.trim_end() } else { form }.replace('\n', ending);
            let keys = json!({"k": word, "n": 7, "list": ["p", word], "env": {&key: word}});
            let new = set(&old, &["s", "a"], &keys).unwrap();
            let mut wanted = meaning(&old);
            for name in ["k", "n", "list"] {
                wanted["s"]["a"][name] = keys[name].clone();
            }
            wanted["s"]["a"]["env"][&key] = json!(word);
            prop_assert_eq!(&meaning(&new), &wanted, "{}", new);
            prop_assert_eq!(&set(&new, &["s", "a"], &keys).unwrap(), &new);
            if old.contains('\r') {
                prop_assert_eq!(new.matches('\n').count(), new.matches("\r\n").count());
            }

            let removed = remove(&new, &["s", "a"]).unwrap();
            let mut left = meaning(&removed);
            wanted["s"].as_object_mut().unwrap().remove("a");
            left.as_object_mut().unwrap().entry("s").or_insert(json!({}));
            prop_assert_eq!(left, wanted, "{}", removed);
            for comment in ["# c1", "# c2"] {
                prop_assert_eq!(removed.contains(comment), old.contains(comment), "{}", removed);
            }
        }
    }
}
