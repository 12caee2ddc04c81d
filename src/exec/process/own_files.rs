//! Lets a manifest's command find the skill's own files when it starts in a workspace.
//!
//! A relative path in a manifest that names something in the skill's folder keeps that meaning, so a file of the same
//! name in the workspace is never run in its place. A caller's words are left alone.

use std::path::{Component, Path};

use super::reserved::FOLDER;
use super::script;

/// Python looks for modules in the current folder first. This puts the folder in its first argument there instead.
const PYTHON_PATH: &str =
    "import sys; sys.path[:] = (lambda own: [path or own for path in sys.path])(sys.argv.pop(1))\n";
const PYTHON_MODULE: &str =
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";

/// Whether `code` is what stands in for `-m`. The skill's folder and the module's name are the next two words.
pub fn runs_module(code: &str) -> bool {
    code.strip_prefix(PYTHON_PATH) == Some(PYTHON_MODULE)
}

pub struct OwnFiles<'a> {
    folder: &'a Path,
    /// The skill's folder as the program sees it.
    shown_at: String,
    is_python: bool,
    next: Expected,
}

/// What the command's next word can be.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    /// An interpreter's option, or what it is to run, which may be a folder.
    Script,
    Module,
    PythonCode,
    Argument,
}

impl<'a> OwnFiles<'a> {
    /// `root` is the path that the sandbox's private folders are under.
    pub fn new(folder: &'a Path, program: &str, root: &str) -> Self {
        let name = program.rsplit('/').next().unwrap_or_default();
        let name = name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.');
        let is_interpreter = ["python", "java"].contains(&name) || script::is_interpreter(name);
        Self {
            folder,
            shown_at: [root, FOLDER].concat(),
            is_python: name == "python",
            next: if is_interpreter {
                Expected::Script
            } else {
                Expected::Argument
            },
        }
    }

    /// The arguments for the command's next word, which has no placeholder.
    pub fn word(&mut self, word: &str) -> Vec<String> {
        let expected = std::mem::replace(&mut self.next, Expected::Argument);
        match expected {
            Expected::Module => vec![word.into()],
            Expected::PythonCode => vec![
                [PYTHON_PATH, &self.text(word)].concat(),
                self.shown_at.clone(),
            ],
            Expected::Script if word.starts_with('-') => {
                self.next = Expected::Script;
                self.python_option(word)
                    .unwrap_or_else(|| vec![self.text(word)])
            }
            _ => match self.find(word) {
                Some(status) if !status.is_dir() || expected == Expected::Script => {
                    vec![self.anchored(word)]
                }
                _ => {
                    // It may have been an option's value, as in `-W ignore`.
                    if self.is_python {
                        self.next = expected;
                    }
                    vec![self.text(word)]
                }
            },
        }
    }

    /// Notes a word that the caller's input goes into.
    pub fn skip_word(&mut self) {
        self.next = Expected::Argument;
    }

    /// Rewrites `-m` and `-c`, which may follow other letters and have their value attached.
    fn python_option(&mut self, word: &str) -> Option<Vec<String>> {
        if !self.is_python || word.starts_with("--") {
            return None;
        }
        let position = word.find(['m', 'c', 'W', 'X'])?;
        let mut arguments = vec![format!("{}c", &word[..position])];
        match word.as_bytes()[position] {
            b'm' => {
                arguments.extend([[PYTHON_PATH, PYTHON_MODULE].concat(), self.shown_at.clone()]);
                self.next = Expected::Module;
            }
            b'c' => self.next = Expected::PythonCode,
            _ => return None,
        }
        if let value @ [_, ..] = &word.as_bytes()[position + 1..] {
            arguments.extend(self.word(&String::from_utf8_lossy(value)));
        }
        Some(arguments)
    }

    /// Rewrites each path in `text`, such as a shell's command. There a path must have a dot or a slash, to tell it
    /// from a plain word.
    pub fn text(&self, text: &str) -> String {
        let is_in_path =
            |character: char| character.is_alphanumeric() || "._-/+~$".contains(character);
        let mut rewritten = String::new();
        for piece in text.split_inclusive(|character| !is_in_path(character)) {
            let path = piece.trim_end_matches(|character| !is_in_path(character));
            let is_own = path.contains(char::is_alphanumeric)
                && self.find(path).is_some_and(|status| {
                    path.contains('/') || (path.contains('.') && !status.is_dir())
                });
            if is_own {
                rewritten.extend([&self.shown_at, "/"]);
            }
            rewritten += piece;
        }
        rewritten
    }

    /// Rewrites a variable of the manifest's. One such as `PYTHONPATH` is a list, in which even `.` is the skill's.
    pub fn variable(&self, name: &str, value: &str) -> String {
        if !name.ends_with("PATH") {
            return self.text(value);
        }
        let parts = value.split(':').map(|part| match self.find(part) {
            Some(_) => self.anchored(part),
            None => part.into(),
        });
        Vec::from_iter(parts).join(":")
    }

    pub fn anchored(&self, path: &str) -> String {
        format!("{}/{path}", self.shown_at)
    }

    fn find(&self, path: &str) -> Option<std::fs::Metadata> {
        let is_inside = Path::new(path)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if path.is_empty() || !is_inside {
            return None;
        }
        self.folder.join(path).symlink_metadata().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_that_name_the_skills_own_files_are_rewritten() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("log")).unwrap();
        for file in ["main.py", "run", "log/a.sh"] {
            std::fs::write(folder.path().join(file), "").unwrap();
        }
        let rewrite = |words: &[&str]| {
            let mut own = OwnFiles::new(folder.path(), words[0], "");
            Vec::from_iter(words[1..].iter().flat_map(|word| own.word(word))).join(" ")
        };
        assert_eq!(
            rewrite(&["python3", "-u", "main.py", ".", "log", "-m"]),
            "-u /skill/main.py . log -m"
        );
        assert_eq!(rewrite(&["git", "log", "other.py"]), "log other.py");
        assert_eq!(rewrite(&["node", "."]), "/skill/.");
        assert_eq!(
            rewrite(&["sh", "run", "--file=log/a.sh"]),
            "/skill/run --file=/skill/log/a.sh"
        );
        assert_eq!(
            rewrite(&[
                "sh",
                "-c",
                "run ./run; . log/a.sh $X/main.py ${X}/main.py ./ >'main.py'"
            ]),
            "-c run /skill/./run; . /skill/log/a.sh $X/main.py ${X}/main.py ./ >'/skill/main.py'"
        );
        assert!(
            rewrite(&["python3.12", "-W", "ignore", "-umrun"])
                .ends_with("alter_sys=True) /skill run")
        );
    }
}
