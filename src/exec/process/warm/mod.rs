//! Warm scripts: an interpreter that is started ahead, and stands in for a script's own command line.
//!
//! The interpreter runs `warm.py` or `warm.cjs`, which waits on stdin. There it gets the script's arguments, before
//! the call's own stdin: their length in ten digits, and then each with a NUL after it.

mod shell;

use std::path::Path;

use sandbox_runner::{Call, StandIn};

use super::own_files;
use super::reserved::FOLDER;
use crate::manifest::folder::Folder;

pub const STAND_IN: StandIn = StandIn {
    rewrite: stand_in,
    unfit_marker: "/run/skill/warm_unfit",
    waiting_marker: "/run/skill/warm_waiting",
};

/// How `registry/command.toml` runs a caller's command.
const SHELL: [&str; 3] = ["bash", "-c", "--"];
/// The options that change nothing of what `warm.py` does.
const PYTHON_OPTIONS: [&str; 2] = ["-u", "-B"];
/// How the names of the variables begin that decide what an interpreter loads as it starts.
const STARTUP_VARIABLES: [&str; 7] = [
    "PATH", "HOME", "PYTHON", "NODE", "LD_", "BASH_ENV", "OPENSSL",
];
/// What each interpreter runs, by name.
const PYTHON_FILES: &[(&str, &str)] = &[
    ("warm.py", include_str!("warm.py")),
    ("warm_exit.py", include_str!("warm_exit.py")),
    ("warm_preamble.py", include_str!("warm_preamble.py")),
    ("warm_watch.py", include_str!("warm_watch.py")),
];
const NODE_FILES: &[(&str, &str)] = &[("warm.cjs", include_str!("warm.cjs"))];

#[derive(Clone, Copy, PartialEq)]
enum Interpreter {
    Python,
    Node,
}

/// A command line that runs a script.
struct Script<'a> {
    interpreter: Interpreter,
    /// The interpreter's name and its options.
    launcher: &'a [String],
    /// The words that say what it runs.
    target: &'a [String],
    arguments: &'a [String],
}

impl Interpreter {
    fn of(program: &str) -> Option<Self> {
        let name = program.rsplit('/').next()?;
        let is_minor = |minor: &str| minor.parse::<u8>().is_ok();
        match name {
            "python" | "python3" => Some(Self::Python),
            "node" => Some(Self::Node),
            _ if name.strip_prefix("python3.").is_some_and(is_minor) => Some(Self::Python),
            _ => None,
        }
    }
}

impl<'a> Script<'a> {
    fn parse(words: &'a [String]) -> Option<Self> {
        let interpreter = Interpreter::of(words.first()?)?;
        let is_python = interpreter == Interpreter::Python;
        let is_option = |word: &&String| is_python && PYTHON_OPTIONS.contains(&word.as_str());
        let (launcher, rest) = words.split_at(1 + words[1..].iter().take_while(is_option).count());
        let length = match rest.first()?.as_str() {
            "-c" if is_python && own_files::runs_module(rest.get(1)?) => 4,
            "-c" | "-m" if is_python => 2,
            "inspect" if !is_python => return None,
            word if word.is_empty() || word.starts_with('-') => return None,
            _ => 1,
        };
        let (target, arguments) = rest.split_at_checked(length)?;
        Some(Self {
            interpreter,
            launcher,
            target,
            arguments,
        })
    }
}

pub fn is_interpreter(program: &str) -> bool {
    Interpreter::of(program).is_some()
}

/// If the shell `command` only runs a script in the skill's `folder`, that command without the script's arguments.
pub fn script_command(command: &str, folder: &Folder) -> Option<String> {
    let words = shell::words(command)?;
    let script = Script::parse(&words)?;
    let path = Path::new(&script.target[0]).strip_prefix(FOLDER).ok()?;
    folder.head(path).ok()?;
    let start = script.launcher.iter().chain(script.target);
    shlex::try_join(start.map(String::as_str)).ok()
}

/// Whether the interpreter of `call` starts as it would in its call, while the `covered` folders look empty. It may
/// not if it comes from one of them, or is told to look in one. `runtimes` are the granted interpreters' own files.
pub fn starts_without(call: &Call, covered: &[&Path], runtimes: &[&Path]) -> bool {
    let is_covered = |text: &str| {
        let mentions = |folder: &&Path| text.contains(&*folder.to_string_lossy());
        covered.iter().any(mentions)
    };
    let mut places = vec![call.argv[0].to_string_lossy()];
    places.extend(runtimes.iter().map(|path| path.to_string_lossy()));
    for (name, value) in &call.env {
        let name = name.to_string_lossy();
        let value = value.to_string_lossy();
        let is_relative = |folder: &str| !folder.starts_with('/');
        if name.ends_with("PATH")
            && value.split(':').any(is_relative)
            && is_covered(&call.cwd.to_string_lossy())
        {
            return false;
        }
        if STARTUP_VARIABLES
            .iter()
            .any(|start| name.starts_with(start))
        {
            places.push(value);
        }
    }
    !places.iter().any(|place| is_covered(place))
}

/// `call` as an interpreter that waits for it is started, and then given it. `None` if the call is not a script's.
/// `root` is the path that the sandbox's private folders are under.
pub fn stand_in(mut call: Call, root: &str) -> Option<Call> {
    let words = call.argv.iter().map(|word| word.to_str().map(String::from));
    let mut words: Vec<_> = words.collect::<Option<_>>()?;
    let mut argv = Vec::new();
    if let [start @ .., command] = &words[..]
        && start == SHELL
    {
        words = shell::words(command)?;
        // The shell still starts the interpreter, as it sets some variables.
        argv.extend(
            SHELL
                .into_iter()
                .chain([r#""$@""#, SHELL[0]])
                .map(String::from),
        );
    }
    let script = Script::parse(&words)?;
    let variable = |wanted: &str| {
        let found = call.env.iter().find(|(name, _)| name == wanted);
        found.map(|(_, value)| value.to_string_lossy())
    };

    argv.extend_from_slice(script.launcher);
    let path = |name: &str| format!("{root}/run/skill/{name}");
    let files = match script.interpreter {
        // Outside a venv, this may be Python 2.
        Interpreter::Python
            if words[0].ends_with("python") && variable("VIRTUAL_ENV").is_none() =>
        {
            return None;
        }
        Interpreter::Python => {
            argv.push(path(PYTHON_FILES[0].0));
            argv.extend_from_slice(script.launcher);
            PYTHON_FILES
        }
        Interpreter::Node => {
            // `--import` changes how Node loads the script. But where it is used anyway, it waits for those before it.
            let has_imports = variable("NODE_OPTIONS").is_some_and(|all| all.contains("--import"));
            let option = if has_imports { "import" } else { "require" };
            argv.push(format!("--{option}={}", path(NODE_FILES[0].0)));
            NODE_FILES
        }
    };
    argv.extend_from_slice(script.target);

    let arguments = script.arguments.iter().flat_map(|word| [word, "\0"]);
    let arguments = String::from_iter(arguments);
    let header = format!("{:010}{arguments}", arguments.len());
    call.capture
        .as_mut()?
        .stdin
        .splice(..0, header.into_bytes());
    for (name, content) in files {
        call.files
            .push((path(name).into(), content.as_bytes().into()));
    }
    call.argv = argv.into_iter().map(Into::into).collect();
    Some(call)
}
