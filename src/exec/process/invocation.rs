//! Fills a manifest's command and stdin templates from one input. Each value is inserted verbatim: it is never scanned
//! for placeholders or split into words.

use super::addresses::Unaddressed;
use super::own_files::OwnFiles;
use super::view;
use crate::base::json::{Json, JsonRef};
use crate::base::units::Unit;
use crate::exec::definition::Definition;
use crate::manifest::command::Word;
use crate::manifest::template::{Field, Piece, Template};
use crate::result::{Code, Failure};
use crate::schema::{Problem, Shape, mismatch};

/// The kernel's limit on one argument, with its final NUL.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
/// Half of what the kernel allows arguments and variables together, by default.
const MAX_TOTAL_ARGUMENT_BYTES: usize = 1 << 20;
/// The bytes that the kernel adds to each argument: a NUL and a pointer.
const ARGUMENT_OVERHEAD: usize = 9;
/// No part of a client's address is longer.
const MAX_ADDRESS_BYTES: usize = 32;
const MAX_STDIN: usize = 32 << 20;

/// What a program is given.
pub struct Invocation {
    /// The arguments after the program's name.
    pub arguments: Vec<Unaddressed>,
    pub stdin: String,
}

impl Invocation {
    /// The command's arguments before the first that depends on the input. An error is ignored here: if they are too
    /// long, the next call reports it.
    pub fn leading_arguments<'a>(
        skill: &'a Definition,
        root: &'a str,
        own_files: Option<OwnFiles<'a>>,
    ) -> Vec<Unaddressed> {
        let nothing = Json::default();
        let mut filler = Filler {
            own_files,
            ..Filler::new(skill, &nothing, root)
        };
        let words = &skill.manifest().command.words;
        let leading = words.iter().take_while(|word| word.fields().is_empty());
        let _ = filler.words(&words[..leading.count()]);
        filler.arguments
    }

    /// Whether [`Self::new`] can succeed for this input.
    pub fn check(skill: &Definition, input: &Json) -> Result<(), Failure> {
        Filler::new(skill, input, "").fill_all().map(drop)
    }

    /// `root` is the path that the sandbox's private folders are under.
    pub fn new<'a>(
        skill: &'a Definition,
        input: &'a Json,
        root: &'a str,
        own_files: Option<OwnFiles<'a>>,
    ) -> Result<Self, Failure> {
        let mut filler = Filler {
            own_files,
            ..Filler::new(skill, input, root)
        };
        let stdin = filler
            .fill_all()?
            .unwrap_or_else(|| [input.as_text(), "\n"].concat());
        Ok(Self {
            arguments: filler.arguments,
            stdin,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Destination {
    Argument,
    Stdin,
}

struct Filler<'a> {
    skill: &'a Definition,
    input: &'a Json,
    root: &'a str,
    own_files: Option<OwnFiles<'a>>,
    arguments: Vec<Unaddressed>,
    size: usize,
    /// Whether the manifest's command has had a literal `--`, after which an argument may begin with `-`.
    options_ended: bool,
}

impl<'a> Filler<'a> {
    fn new(skill: &'a Definition, input: &'a Json, root: &'a str) -> Self {
        Self {
            skill,
            input,
            root,
            own_files: None,
            arguments: Vec::new(),
            size: 0,
            options_ended: false,
        }
    }

    /// Fills the command's arguments, and returns stdin if the manifest has a template for that.
    fn fill_all(&mut self) -> Result<Option<String>, Failure> {
        let manifest = self.skill.manifest();
        let invalid = |problem| mismatch(Code::INVALID_INPUT, "input", &[problem]);
        self.words(&manifest.command.words).map_err(invalid)?;
        let stdin = manifest.input.stdin.as_ref();
        stdin
            .map(|template| Ok(self.fill(template, Destination::Stdin)?.text))
            .transpose()
            .map_err(invalid)
    }

    fn words(&mut self, words: &[Word]) -> Result<(), Problem> {
        for word in words {
            match word {
                Word::One(template) => {
                    self.one(template)?;
                    self.options_ended |= template.constant() == Some("--");
                }
                Word::When(field, words) => {
                    if self
                        .find(field)
                        .is_some_and(|part| part.as_bool() != Some(false))
                    {
                        self.words(words)?;
                    }
                }
                Word::Each(field) => self.each(field)?,
            }
        }
        Ok(())
    }

    fn one(&mut self, template: &Template) -> Result<(), Problem> {
        match (&mut self.own_files, template.constant()) {
            (Some(own_files), Some(word)) => {
                let mut arguments = own_files.word(word).into_iter();
                return arguments
                    .try_for_each(|argument| self.push(view::rebase(self.root, &argument).into()));
            }
            (Some(own_files), None) => own_files.skip_word(),
            (None, _) => {}
        }
        self.push(self.fill(template, Destination::Argument)?)
    }

    fn each(&mut self, field: &Field) -> Result<(), Problem> {
        let Some(list) = self.find(field) else {
            return Ok(());
        };
        if !list.is_array() && !self.holds_files(field) {
            return Err(Problem::new(
                &field.pointer(),
                "must be an array, with one item for each argument",
            ));
        }
        let integers = self.shape(field).item().prefers("integer", "number");
        for (index, item) in list.items().enumerate() {
            let problem =
                |reason: &str| Problem::new(&format!("{}/{index}", field.pointer()), reason);
            if item.is_null() {
                return Err(problem("is null, which cannot be an argument"));
            }
            let argument = view::rebase(self.root, &render(item, || integers));
            Destination::Argument
                .check(&argument)
                .map_err(|reason| problem(&reason))?;
            self.push(argument.into())?;
        }
        Ok(())
    }

    fn fill(&self, template: &Template, destination: Destination) -> Result<Unaddressed, Problem> {
        let mut filled = Unaddressed::default();
        // The last string field that was inserted while the text was still empty. The caller's input decides how the
        // text begins through that field, even if its value is empty.
        let mut leading_field = None;
        let mut values = Vec::new();
        for piece in &template.0 {
            match piece {
                Piece::Text(text) if filled.is_empty() && destination == Destination::Argument => {
                    let anchored = self
                        .own_files
                        .as_ref()
                        .map(|own_files| own_files.text(text));
                    filled.text = view::rebase(self.root, anchored.as_ref().unwrap_or(text))
                }
                Piece::Text(text) => filled.text += text,
                Piece::Out => filled.text.extend([self.root, view::OUT]),
                Piece::Client(address) => {
                    if filled.is_empty() {
                        leading_field = None;
                    }
                    filled.push_address(address);
                }
                Piece::Field(field) => {
                    let part = self.single(field)?;
                    if filled.is_empty() {
                        leading_field = part.is_string().then_some(field);
                    }
                    let start = filled.text.len();
                    filled.text += &render(part, || self.shape(field).prefers("integer", "number"));
                    values.push((field, start..filled.text.len()));
                    destination
                        .check(&filled.text)
                        .map_err(|reason| Problem::new(&field.pointer(), &reason))?;
                }
            }
        }
        for (field, value) in values {
            filled
                .check_value(value)
                .map_err(|reason| Problem::new(&field.pointer(), reason))?;
        }
        match leading_field {
            Some(field)
                if destination == Destination::Argument
                    && !self.options_ended
                    && filled.text.starts_with('-') =>
            {
                Err(Problem::new(
                    &field.pointer(),
                    "would begin an argument with \"-\", which the program could take for an option",
                ))
            }
            _ => Ok(filled),
        }
    }

    fn push(&mut self, argument: Unaddressed) -> Result<(), Problem> {
        self.size +=
            argument.text.len() + argument.places.len() * MAX_ADDRESS_BYTES + ARGUMENT_OVERHEAD;
        if self.size > MAX_TOTAL_ARGUMENT_BYTES {
            let limit = Unit::Size.show(MAX_TOTAL_ARGUMENT_BYTES as u64);
            return Err(Problem::new(
                "",
                &format!("the arguments would be longer than {limit} together"),
            ));
        }
        self.arguments.push(argument);
        Ok(())
    }

    /// The value for one placeholder.
    fn single(&self, field: &Field) -> Result<JsonRef<'a>, Problem> {
        let problem = |reason: &str| Problem::new(&field.pointer(), reason);
        let part = self.find(field).ok_or_else(|| {
            let keys = self.input.root().fields().map(|(key, _)| key);
            let present = Vec::from_iter(keys.take(500));
            match crate::base::text::nearest(field.as_str(), present.iter().map(|key| &**key))
                .filter(|key| *key != field.as_str())
            {
                Some(similar) => problem(&format!(
                    "is required; found {similar:?}, did you mean \"{field}\"?"
                )),
                None => problem("is required"),
            }
        })?;
        if !self.holds_files(field) {
            return Ok(part);
        }
        let mut files = part.items();
        match (files.next(), files.next()) {
            (Some(file), None) => Ok(file),
            _ => Err(problem("must be one file")),
        }
    }

    /// The field's value, or `None` if it is absent or null.
    fn find(&self, field: &Field) -> Option<JsonRef<'a>> {
        field.find(self.input.root()).filter(|part| !part.is_null())
    }

    fn shape(&self, field: &Field) -> Shape<'a> {
        Shape::of(self.skill.input.as_ref()).field(field.segments())
    }

    fn holds_files(&self, field: &Field) -> bool {
        self.skill
            .source
            .manifest
            .input
            .files
            .iter()
            .any(|known| known.0 == field.as_str())
    }
}

impl Destination {
    fn check(self, text: &str) -> Result<(), String> {
        let (what, limit) = match self {
            Self::Argument => ("an argument", MAX_ARGUMENT_BYTES),
            Self::Stdin => ("stdin", MAX_STDIN),
        };
        if text.len() >= limit {
            Err(format!(
                "is too long: {what} must be shorter than {}",
                Unit::Size.show(limit as u64)
            ))
        } else if self == Self::Argument && text.contains('\0') {
            Err("holds a NUL character, which an argument cannot".into())
        } else {
            Ok(())
        }
    }
}

/// Renders a string verbatim, and any other value as JSON. Some clients write every number as a float, so `3.0` becomes
/// `3` where the schema wants an integer.
fn render(part: JsonRef, wants_integer: impl FnOnce() -> bool) -> String {
    let whole = match part.as_number() {
        Some(number) if number.as_str().contains(['.', 'e']) && wants_integer() => {
            integer(number.as_str())
        }
        _ => None,
    };
    whole.unwrap_or_else(|| part.text())
}

/// A JSON number as plain digits, exactly, if it is whole.
fn integer(number: &str) -> Option<String> {
    let (sign, number) = number.split_at(usize::from(number.starts_with('-')));
    let (mantissa, exponent) = number.split_once('e').unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let point = whole.len().saturating_add_signed(exponent.parse().ok()?);
    let digits = format!("{:0<point$}", [whole, fraction].concat());
    let (whole, fraction) = digits.split_at(point);
    fraction
        .bytes()
        .all(|digit| digit == b'0')
        .then(|| match whole.trim_start_matches('0') {
            "" => "0".into(),
            whole => format!("{sign}{whole}"),
        })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_whole_number_keeps_its_value_however_it_is_written(value: i128, zeros in 1..5usize) {
            let padding = "0".repeat(zeros);
            for written in [format!("{value}.{padding}"), format!("{value:e}"), format!("{value}{padding}e-{zeros}")] {
                prop_assert_eq!(integer(&written), Some(value.to_string()));
            }
            prop_assert_eq!(integer(&format!("{value}.{padding}1")), None);
        }
    }
}
