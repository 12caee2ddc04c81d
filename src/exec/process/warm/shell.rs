//! Splits a shell command into its words, if it is plainly nothing else. Any other command is left to the shell.

use crate::exec::process::reserved::FOLDER;

/// Beside letters and digits, the characters that mean nothing to the shell in an argument.
const PLAIN: &str = "_-./=:,+@%";

/// It knows quotes, continued lines and `$SKILL_DIR`, in a sandbox with namespaces.
pub fn words(command: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut rest = command;
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        match (quote, character) {
            (Some(open), _) if character == open => quote = None,
            (Some('\''), _) => word.get_or_insert_default().push(character),
            (_, '\\') => rest = rest.strip_prefix('\n')?,
            (_, '$') => {
                rest = after_variable(rest)?;
                word.get_or_insert_default().push_str(FOLDER);
            }
            (_, '`') => return None,
            (None, '\'' | '"') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, ' ' | '\t') => words.extend(word.take()),
            (None, _) if !character.is_alphanumeric() && !PLAIN.contains(character) => return None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    // A first word with `=` sets a variable.
    let is_command = words.first().is_some_and(|first| !first.contains('='));
    (quote.is_none() && is_command).then_some(words)
}

/// What follows `SKILL_DIR` or `{SKILL_DIR}` at the start of `text`.
fn after_variable(text: &str) -> Option<&str> {
    match text.strip_prefix("SKILL_DIR") {
        Some(rest) if rest.is_empty() || rest.starts_with(['/', '"', ' ']) => Some(rest),
        _ => text.strip_prefix("{SKILL_DIR}"),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_command_that_does_more_than_run_a_program_has_no_words() {
        let run = r#"python3 "$SKILL_DIR/a b.py" --x='$y' """#;
        assert_eq!(
            words(run).unwrap(),
            ["python3", "/skill/a b.py", "--x=$y", ""]
        );
        for more in [
            "; b", " | b", " > b", " &", "\nb", " *", " ~", " $HOME", " $(b)", " \"`b`\"", " #",
            " '", " {a,b}",
        ] {
            assert_eq!(words(&format!("{run}{more}")), None, "{more}");
        }
        assert_eq!(words(&format!("A=b/python3 {run}")), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..Default::default() })]

        #[test]
        fn the_words_are_those_that_bash_finds(
            arguments in r#"([aé=,%!\t '"]|\\\n|'[a"$\\\n]'|"[a'*\n]"|\$SKILL_DIR|\$\{SKILL_DIR\}){0,6}"#,
        ) {
            let command = format!(r"printf '%s\0' first {arguments}");
            if let Some(words) = words(&command) {
                let bash = Command::new("bash").args(["-c", &command]).env("SKILL_DIR", FOLDER).output()?;
                prop_assert_eq!(String::from_utf8(bash.stdout)?, words[2..].join("\0") + "\0");
            }
        }
    }
}
