//! Chooses the interpreter for a script. Most downloaded scripts have no execute bit, so the kernel cannot start them.

use std::path::Path;

use sandbox_runner::StartError;

use crate::manifest::folder::Folder;

/// The interpreter for each extension.
const INTERPRETERS: [(&str, &str); 12] = [
    ("py", "python3"),
    ("js", "node"),
    ("mjs", "node"),
    ("cjs", "node"),
    ("ts", "node"),
    ("sh", "bash"),
    ("bash", "bash"),
    ("rb", "ruby"),
    ("pl", "perl"),
    ("php", "php"),
    ("lua", "lua"),
    ("r", "Rscript"),
];

/// A script's `#!` line.
#[derive(Debug, PartialEq, Eq)]
pub struct Shebang {
    /// The interpreter and its options, without `env`. Not empty.
    pub words: Vec<String>,
    pub through_env: bool,
}

impl Shebang {
    pub fn parse(script: &str) -> Option<Self> {
        let line = script.strip_prefix("#!")?.lines().next()?.trim();
        let (interpreter, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        if interpreter.is_empty() || line.contains('\0') {
            return None;
        }
        let rest = rest.trim();
        let command = shlex::split(rest.strip_prefix("-S").unwrap_or(rest)).unwrap_or_default();
        let is_program =
            |first: &String| !first.is_empty() && !first.starts_with('-') && !first.contains('=');
        if interpreter.ends_with("/env") && command.first().is_some_and(is_program) {
            return Some(Self {
                words: command,
                through_env: true,
            });
        }
        // The kernel passes all that follows the interpreter as one argument.
        let words = [interpreter, rest]
            .into_iter()
            .filter(|word| !word.is_empty());
        Some(Self {
            words: words.map(String::from).collect(),
            through_env: false,
        })
    }
}

/// The interpreter for a file's extension.
pub fn interpreter(path: &Path) -> Option<&'static str> {
    let extension = path.extension()?;
    let known = INTERPRETERS
        .iter()
        .find(|(known, _)| extension.eq_ignore_ascii_case(known));
    known.map(|(_, interpreter)| *interpreter)
}

pub fn is_interpreter(name: &str) -> bool {
    INTERPRETERS
        .iter()
        .any(|(_, interpreter)| *interpreter == name)
}

/// Whether a command's program is a file in the skill's folder, and not a name or a system path.
pub fn is_in_folder(program: &str) -> bool {
    program.contains('/') && !program.starts_with('/')
}

/// The start of the command line for `program`: its interpreter, if it needs one, and its path. Anything but a script
/// in `folder` is left for the kernel to start.
///
/// `env` is removed from a `#!` line, so that a missing interpreter is reported as a failure to start and not as a
/// crash.
pub fn start(program: &str, folder: &Folder) -> Result<Vec<String>, StartError> {
    if !is_in_folder(program) {
        return Ok(vec![program.into()]);
    }
    let Ok((head, executable)) = folder.head(Path::new(program)) else {
        return Ok(vec![program.into()]);
    };
    let head = String::from_utf8_lossy(&head);
    if head.starts_with("\u{feff}#!") {
        return Err(StartError::ByteOrderMark(program.into()));
    } else if head.starts_with("#!")
        && head
            .split('\n')
            .next()
            .is_some_and(|line| line.ends_with('\r'))
    {
        return Err(StartError::CarriageReturn(program.into()));
    }
    let mut words = match Shebang::parse(&head) {
        Some(shebang) if shebang.through_env || !executable => shebang.words,
        None if !head.starts_with("\x7fELF") => {
            Vec::from_iter(interpreter(Path::new(program)).map(String::from))
        }
        _ => Vec::new(),
    };
    words.push(program.into());
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shebang_is_split_as_the_kernel_and_env_would() {
        let words = |script| Shebang::parse(script).map(|shebang| shebang.words.join("|"));
        assert_eq!(words("#! /usr/bin/env  python3 \r\nx").unwrap(), "python3");
        assert_eq!(
            words("#!/usr/bin/env -S deno run '-A b'").unwrap(),
            "deno|run|-A b"
        );
        assert_eq!(
            words("#!/usr/bin/env -S A=1 sh").unwrap(),
            "/usr/bin/env|-S A=1 sh"
        );
        assert_eq!(
            words("#!/usr/bin/awk\t-F, -f\n").unwrap(),
            "/usr/bin/awk|-F, -f"
        );
        assert_eq!(
            [words("#!"), words("#!\nsh"), words("# !sh")],
            [None, None, None]
        );
    }
}
