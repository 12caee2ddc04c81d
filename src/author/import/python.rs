//! Reads a Python file's tokens, to learn whether it is a program, what it imports, and which arguments it declares.
//! This is not a parser, and it gives an answer for any text.

use std::sync::LazyLock;

use regex::Regex;

/// The most imports, and the most arguments, that are kept for one file.
const MAX_ITEMS: usize = 500;
/// A top-level call into one of these only sets things up, so it does not make a file a program.
const SETUP_MODULES: [&str; 6] = [
    "load_dotenv",
    "logging",
    "matplotlib",
    "mpl",
    "site",
    "warnings",
];

/// A closing quote is optional, so that no match is ever searched for twice.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let strings = ['"', '\'']
        .map(|q| format!(r"{q}{{3}}(?:\\.|[^\\])*?(?:{q}{{3}}|\\?\z)|{q}(?:\\.|[^\\{q}\n])*{q}?"));
    let pattern = format!(
        r"(?s)#[^\n]*|\\\n|\n[ \t]*|[bfruBFRU]{{0,2}}(?:{})|[\w.]+|==|\S",
        strings.join("|")
    );
    Regex::new(&pattern).expect("the pattern is constant")
});

#[derive(Debug, Default)]
pub struct Python {
    pub docstring: String,
    pub has_main_guard: bool,
    /// Whether running the file would do more than define things.
    pub has_top_level_work: bool,
    /// The dotted name of each imported module, as written.
    pub imports: Vec<String>,
    /// Every token of the import statements, with a dot after each.
    pub import_words: String,
    /// A line for each argument or subcommand of `argparse` or `click`.
    pub arguments: Vec<String>,
}

/// A logical line.
#[derive(Default)]
struct Line<'a> {
    indent: usize,
    tokens: Vec<&'a str>,
}

impl Python {
    pub fn read(code: &str) -> Self {
        let lines = lines(code);
        let mut python = Self::default();
        if let Some([first]) = lines.first().map(|line| &line.tokens[..]) {
            python.docstring = string(first).unwrap_or_default();
        }
        // The indent of the definition or the `except` that the line is in.
        let mut skipped_from = None;
        for Line { indent, tokens } in &lines {
            skipped_from = skipped_from.filter(|from| indent > from);
            match tokens[..] {
                ["def" | "class" | "async" | "except", ..] => {
                    skipped_from = skipped_from.or(Some(*indent))
                }
                ["from", module, "import", ..] => python.import(&[module], tokens),
                ["import", ref modules @ ..] => {
                    let each = modules
                        .split(|token| *token == ",")
                        .filter_map(|words| words.first().copied());
                    python.import(&each.collect::<Vec<_>>(), tokens);
                }
                _ if skipped_from.is_some() => {}
                ["if", ..] if tokens.contains(&"__name__") => {
                    python.has_main_guard |= tokens
                        .iter()
                        .any(|token| string(token).is_some_and(|text| text == "__main__"));
                }
                ["for" | "while" | "with" | "raise", ..] => python.has_top_level_work = true,
                [name, "(", .., ")"] => {
                    python.has_top_level_work |= !name.starts_with("sys.path")
                        && !SETUP_MODULES.contains(&name.split('.').next().unwrap_or(name));
                }
                _ => {}
            }
            if python.arguments.len() < MAX_ITEMS {
                python.arguments.extend(argument(tokens));
            }
        }
        python
    }

    fn import(&mut self, modules: &[&str], tokens: &[&str]) {
        let room = MAX_ITEMS - self.imports.len();
        self.imports
            .extend(modules.iter().take(room).copied().map(String::from));
        self.import_words
            .extend(tokens.iter().flat_map(|token| [token, "."]));
    }
}

fn lines(code: &str) -> Vec<Line<'_>> {
    let mut lines = Vec::new();
    let mut line = Line::default();
    let mut depth = 0;
    for token in TOKEN.find_iter(code).map(|found| found.as_str()) {
        if token.starts_with('\n') && depth <= 0 {
            lines.push(std::mem::replace(
                &mut line,
                Line {
                    indent: token.len() - 1,
                    tokens: Vec::new(),
                },
            ));
        } else if token == ";" {
            lines.push(Line {
                indent: line.indent,
                tokens: std::mem::take(&mut line.tokens),
            });
        } else if !token.starts_with(['\n', '#', '\\']) {
            depth += nesting(token);
            line.tokens.push(token);
        }
    }
    lines.push(line);
    lines.retain(|line| !line.tokens.is_empty());
    lines
}

fn nesting(token: &str) -> isize {
    match token {
        "(" | "[" | "{" => 1,
        ")" | "]" | "}" => -1,
        _ => 0,
    }
}

/// A string literal's text, with its escapes left as they are.
fn string(token: &str) -> Option<String> {
    let quoted = token.trim_start_matches(char::is_alphabetic);
    let quote = ["\"\"\"", "'''", "\"", "'"]
        .into_iter()
        .find(|quote| quoted.starts_with(quote))?;
    Some(quoted[quote.len()..].strip_suffix(quote)?.into())
}

/// Describes the argument that a line declares, as in `--format {text,json}: Output format`.
fn argument(tokens: &[&str]) -> Option<String> {
    let calls = [
        ".add_argument",
        ".add_parser",
        "click.option",
        "click.argument",
    ];
    let call = tokens
        .iter()
        .position(|token| calls.iter().any(|call| token.ends_with(call)))?;
    let mut depth = 0;
    let inside = tokens.get(call + 2..)?;
    let parameters: Vec<_> = inside
        .split(|token| {
            depth += nesting(token);
            depth < 0 || (depth == 0 && *token == ",")
        })
        .collect();
    let keyword = |name| {
        parameters
            .iter()
            .find_map(|parameter| parameter.strip_prefix(&[name, "="]))
    };
    let strings = |tokens: &[&str]| {
        tokens
            .iter()
            .filter_map(|token| string(token))
            .collect::<Vec<_>>()
    };

    let names: Vec<_> = parameters
        .iter()
        .map_while(|parameter| string(parameter.first()?))
        .collect();
    let mut line = names.join(", ");
    let choices = strings(keyword("choices").unwrap_or_default());
    let is_switch = keyword("is_flag").is_some()
        || keyword("action").is_some_and(|action| strings(action) != ["append"]);
    if tokens[call].ends_with("add_parser") {
        line = format!("subcommand {line}");
    } else if !choices.is_empty() {
        line += &format!(" {{{}}}", choices.join(","));
    } else if names.first()?.starts_with('-') && !is_switch {
        line += " VALUE";
    }
    if keyword("nargs").is_some_and(|count| count != ["\"?\""] && count != ["'?'"]) {
        line += "...";
    }
    if keyword("required") == Some(&["True"]) {
        line += " (required)";
    }
    let help = strings(keyword("help").unwrap_or_default()).concat();
    if let Some([default]) =
        keyword("default").filter(|default| *default != ["None"] && !help.contains("efault"))
    {
        line += &format!(" (default {default})");
    }
    (!names.is_empty()).then(|| {
        if help.is_empty() {
            line
        } else {
            format!("{line}: {help}")
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn arguments_are_described() {
        let code = "def main():\n  p.add_argument(\n'-f', '--format', choices=['a', 'b'], # why\n default='a', help='One, ' \"two\")\n  \
            p.add_argument('files', nargs='+')\n  p.add_argument('--all', action='store_true')\n  \
            c = s.add_parser('add', help='Adds')\n  c.add_argument('--n', type=int, required=True)\n  p.add_argument(*names)";
        let wanted = [
            "-f, --format {a,b} (default 'a'): One, two",
            "files...",
            "--all",
            "subcommand add: Adds",
            "--n VALUE (required)",
        ];
        assert_eq!(Python::read(code).arguments, wanted);
    }

    #[test]
    fn a_module_that_only_defines_and_sets_up_does_no_work() {
        let module = "import sys\nsys.path.insert(0, '.')\ntry:\n  import x\nexcept ImportError:\n  sys.exit(1)\nA = f(1)\nclass B:\n  def c():\n    print()\n";
        assert!(!Python::read(module).has_top_level_work);
        assert!(Python::read(&format!("{module}B.c()")).has_top_level_work);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_in_a_string_or_a_comment_is_code(noise in "[ -!#-\\[\\]-~é\n]{0,30}") {
            let code = "\nif __name__ == '__main__':\n  import x\n  p.add_argument('--a')\n";
            let python = Python::read(&format!("# {}\nT = \"\"\"{noise}{code}\"\"\"\nfrom . import y", noise.replace('\n', "")));
            prop_assert!(!python.has_main_guard && !python.has_top_level_work && python.arguments.is_empty());
            prop_assert_eq!(python.imports, ["."]);
        }
    }
}
