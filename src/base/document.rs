//! A TOML or YAML file, read so that each error in it names the file and the line.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::text;
use super::units::Unit;

/// The maximum size of a manifest, a schema or a policy, in bytes.
pub const MAX_FILE: u64 = 1 << 20;

pub struct Document {
    /// The file, as the user would name it.
    name: String,
    pub text: String,
    may_quote: bool,
}

impl Document {
    pub fn new(name: impl Into<String>, bytes: &[u8]) -> Result<Self, String> {
        let name = name.into();
        let text = text::decode(bytes).map_err(|reason| format!("{name} {reason}"))?;
        // TOML keeps a line's ending inside a multi-line string, where a script may be.
        Ok(Self {
            text: text.replace("\r\n", "\n"),
            name,
            may_quote: true,
        })
    }

    /// Marks a file that may hold a credential, so that errors do not quote its text.
    pub fn sensitive(self) -> Self {
        Self {
            may_quote: false,
            ..self
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, String> {
        let syntax = toml::Deserializer::parse(&self.text).map_err(|error| {
            // Quoting shows what the eye misses, such as a non-breaking space or a curly quote.
            let span = error.span().unwrap_or_default();
            if !self.may_quote {
                return self.at(span, error.message());
            }
            let (line, _) = text::position(&self.text, span.start);
            let quoted = text::shorten(self.text.lines().nth(line - 1).unwrap_or_default(), 60);
            self.at(span, &format!("{}, in {quoted:?}", error.message()))
        });
        T::deserialize(syntax?).map_err(|error| {
            let message = match error.message().rsplit_once(", expected ") {
                Some((found, wanted)) if !self.may_quote && found.starts_with("invalid type") => {
                    format!("this must be {wanted}")
                }
                _ => reword(error.message()),
            };
            self.at(error.span().unwrap_or_default(), &message)
        })
    }

    /// An error message about the text at `span`, as `FILE:LINE: message`.
    pub fn at(&self, span: Range<usize>, message: &str) -> String {
        self.on_line(text::position(&self.text, span.start).0, message)
    }

    pub fn on_line(&self, line: usize, message: &str) -> String {
        format!("{}:{line}: {}", self.name, text::shorten(message, 1000))
    }

    /// The number of the first line that contains `needle`, searching from line `first`. It is `first` if no line does.
    pub fn line_of(&self, needle: &str, first: usize) -> usize {
        let mut rest = self.text.lines().skip(first.saturating_sub(1));
        first + rest.position(|line| line.contains(needle)).unwrap_or(0)
    }

    /// An empty span at the start of `line`.
    pub fn span_of(&self, line: usize) -> Range<usize> {
        let start = self
            .text
            .split_inclusive('\n')
            .take(line.saturating_sub(1))
            .map(str::len)
            .sum();
        start..start
    }
}

/// Rewords a serde error for users: it says "key" and "value" in place of "field" and "variant", and suggests the
/// nearest known name, if there is one, in place of listing them all.
pub fn reword(message: &str) -> String {
    let unknown = [("unknown field `", "key"), ("unknown variant `", "value")];
    for (prefix, noun) in unknown {
        if let Some((name, known)) = message
            .strip_prefix(prefix)
            .and_then(|rest| rest.rsplit_once("`, expected "))
        {
            let known: Vec<_> = known.split('`').skip(1).step_by(2).collect();
            return match text::nearest(name, known.iter().copied()) {
                Some(near) => format!("unknown {noun} {name:?}; did you mean {near:?}?"),
                None => format!(
                    "unknown {noun} {name:?}; here it can be {}",
                    known.join(", ")
                ),
            };
        }
    }
    match message
        .strip_prefix("missing field `")
        .and_then(|rest| rest.strip_suffix('`'))
    {
        Some(key) => format!("the key {key:?} is missing"),
        None => message.replace("a sequence", "an array"),
    }
}

/// All of `file`, unless it is larger than [`MAX_FILE`].
pub fn read_small(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(8192);
    file.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(io::Error::other(format!(
            "it is larger than {}",
            Unit::Size.show(MAX_FILE)
        )));
    }
    Ok(bytes)
}

/// The text of a small file. An error does not name the file.
pub fn read_text(path: &std::path::Path) -> Result<String, String> {
    let bytes = File::open(path)
        .and_then(read_small)
        .map_err(|error| error.to_string())?;
    let text = text::decode(&bytes).map_err(|reason| format!("it {reason}"))?;
    Ok(text.into())
}

/// Converts a TOML value to JSON. An error completes a sentence that begins with the value's name.
pub fn to_json(written: &toml::Value) -> Result<Value, String> {
    use toml::Value as Toml;
    Ok(match written {
        Toml::String(text) => text.as_str().into(),
        Toml::Integer(number) => (*number).into(),
        Toml::Float(number) if number.is_finite() => (*number).into(),
        Toml::Float(number) => return Err(format!("holds {number}, which JSON cannot")),
        Toml::Boolean(boolean) => (*boolean).into(),
        Toml::Datetime(time) => time.to_string().into(),
        Toml::Array(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        Toml::Table(table) => {
            let fields = table
                .iter()
                .map(|(key, value)| to_json(value).map(|value| (key.clone(), value)));
            fields.collect::<Result<_, _>>()?
        }
    })
}
