//! Which of a skill's files are programs, and how each is started.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::python::Python;
use crate::base::document::MAX_FILE;
use crate::base::text;
use crate::exec::process::script::{Shebang, interpreter};
use crate::manifest::folder::Folder;

const MAX_SCRIPTS: usize = 1000;
const MAX_CODE_BYTES: usize = 32 << 20;
/// Folders of other people's code.
const DEPENDENCY_FOLDERS: [&str; 3] = ["node_modules", "site-packages", "vendor"];
/// Folders of files to read or copy. A script there is an entry only if a command in SKILL.md runs it.
const RESOURCE_FOLDERS: [&str; 9] = [
    "assets",
    "docs",
    "evals",
    "examples",
    "fixtures",
    "references",
    "templates",
    "test",
    "tests",
];
const JS_PROGRAM_SIGNS: [&str; 8] = [
    "parseArgs(",
    "program.parse",
    "process.argv",
    "process.stdin",
    "require.main",
    "import.meta.main",
    "Deno.args",
    "Bun.argv",
];
const JS_MODULE_SIGNS: [&str; 3] = ["module.exports", "\nexport ", "\nexports."];

/// The rest of a line that loads a file, in a shell, JavaScript or Ruby.
static LOADS: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?m)(?:^[ \t]*(?:source|\.) |\brequire(?:_relative)?[ (]|\b(?:from|import)[ (]+['"])(.*)"#,
    )
});
/// The file that a command in Markdown runs.
static RUNS: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\b(?:python3?|node|bash|sh|ruby|perl|Rscript|uv run) +([\w./-]+)"));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is constant")
}

pub struct Script {
    /// Relative to the skill's folder.
    pub path: PathBuf,
    pub code: String,
    /// The interpreter and its options.
    pub interpreter: Vec<String>,
    pub python: Option<Python>,
}

/// How a script is started.
pub struct Invocation {
    pub words: Vec<String>,
    pub python_path: Option<String>,
}

/// All of a skill's scripts. An entry is a script that is meant to be run, and so gets a manifest.
pub struct Scripts {
    pub all: Vec<Script>,
    /// The stem of each script that another seems to load.
    loaded: HashSet<String>,
    /// The scripts that a command in `SKILL.md` runs.
    run_in_instructions: HashSet<PathBuf>,
}

impl Scripts {
    pub fn find(
        folder: &Folder,
        instructions: &str,
        warnings: &mut Vec<String>,
    ) -> io::Result<Self> {
        let mut all = Vec::new();
        let mut code_bytes = 0;
        for path in folder
            .paths(is_own_folder)?
            .into_iter()
            .filter(|path| !is_hidden(path))
        {
            if folder.path.join(&path).is_symlink()
                && let Err(error) = folder.locate(&path)
            {
                warnings.push(format!("{path:?} was left out: {error}"));
                continue;
            }
            match Script::read(folder, &path) {
                Ok(Some(script)) => {
                    code_bytes += script.code.len();
                    all.push(script);
                }
                Err(error) if interpreter(&path).is_some() => {
                    warnings.push(format!("{path:?} was left out: {error}"))
                }
                Ok(None) | Err(_) => {}
            }
            if all.len() > MAX_SCRIPTS || code_bytes > MAX_CODE_BYTES {
                return Err(io::Error::other(format!(
                    "it holds more than {MAX_SCRIPTS} scripts, or {} MiB of them",
                    MAX_CODE_BYTES >> 20
                )));
            }
        }
        let stems: HashSet<_> = all.iter().map(Script::stem).collect();
        let loaded = all
            .iter()
            .flat_map(Script::loaded_names)
            .filter(|word| stems.contains(word))
            .map(String::from)
            .collect();
        let run_in_instructions = RUNS
            .captures_iter(instructions)
            .map(|found| found[1].trim_start_matches("./").into())
            .collect();
        Ok(Self {
            all,
            loaded,
            run_in_instructions,
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Script> {
        self.all.iter().filter(|script| self.is_entry(script))
    }

    /// The scripts that are neither entries nor in a resource folder.
    pub fn helpers(&self) -> impl Iterator<Item = &Script> {
        self.all.iter().filter(|script| {
            !self.is_entry(script) && !script.is_resource() && script.stem() != "__init__"
        })
    }

    fn is_entry(&self, script: &Script) -> bool {
        if script.is_typescript() && script.stem().ends_with(".d") {
            return false;
        } else if script.is_resource() {
            return self.run_in_instructions.contains(&script.path);
        }
        let has = |signs: &[&str]| signs.iter().any(|sign| script.code.contains(sign));
        let (is_program, has_top_level_work) = match (&script.python, script.stem()) {
            (Some(_), "__init__" | "conftest" | "setup")
                if script.path.parent() != Some(Path::new("scripts")) =>
            {
                return false;
            }
            (Some(_), "__init__") => return false,
            (Some(python), stem) => (
                python.has_main_guard || stem == "__main__",
                python.has_top_level_work,
            ),
            _ if interpreter(&script.path) == Some("node") => {
                (has(&JS_PROGRAM_SIGNS), !has(&JS_MODULE_SIGNS))
            }
            _ => (false, true),
        };
        // A `#!` line says nothing, as many libraries have one.
        let may_be_program = has_top_level_work || self.run_in_instructions.contains(&script.path);
        is_program || (may_be_program && !self.loaded.contains(script.stem()))
    }

    /// With `folder`, the path at which the program sees the skill's folder, it can start in any folder.
    pub fn invocation(&self, script: &Script, folder: Option<&str>) -> Invocation {
        let path = Path::new(folder.unwrap_or_default()).join(&script.path);
        let path = path.to_string_lossy();
        let file = [if path.starts_with(['-', '+']) {
            format!("./{path}")
        } else {
            path.into()
        }];
        let Some((root, python)) = script
            .python
            .as_ref()
            .and_then(|python| Some((self.package_root(script, python)?, python)))
        else {
            return Invocation {
                words: [&script.interpreter[..], &file].concat(),
                python_path: None,
            };
        };
        let module = script
            .path
            .strip_prefix(root)
            .unwrap_or(&script.path)
            .with_extension("");
        let module = module.to_string_lossy();
        // Under -m, a script no longer finds the files beside it.
        let needs_siblings = python
            .imports
            .iter()
            .any(|name| self.provides(script.folder(), name));
        let is_relative = python.imports.iter().any(|name| name.starts_with('.'));
        let as_module = is_relative
            || (!needs_siblings && !module.contains('.') && script.path.extension().is_some());
        let target = if as_module {
            vec!["-m".into(), module.replace('/', ".")]
        } else {
            file.into()
        };
        let mut folders = vec![root];
        if as_module && needs_siblings {
            folders.push(script.folder());
        }
        let top = Path::new(folder.unwrap_or("."));
        let folders = folders
            .iter()
            .map(|folder| top.join(folder).to_string_lossy().into_owned());
        let python_path = folders.collect::<Vec<_>>().join(":");
        // -m puts the working folder on the path by itself.
        let is_implied = as_module && python_path == "./";
        Invocation {
            words: [&script.interpreter[..], &target].concat(),
            python_path: (!is_implied).then_some(python_path),
        }
    }

    /// The folder above the script's own from which its imports must be resolved, if there is one.
    fn package_root<'a>(&self, script: &'a Script, python: &Python) -> Option<&'a Path> {
        let mut above = script.folder().ancestors().skip(1);
        let absolute = python
            .imports
            .iter()
            .filter(|name| !self.provides(script.folder(), name));
        let found = above.find(|root| absolute.clone().any(|name| self.provides(root, name)));
        found.or_else(|| {
            python
                .imports
                .iter()
                .any(|name| name.starts_with('.'))
                .then(|| Path::new(""))
        })
    }

    /// Whether `folder` holds the module or package that the dotted `name` begins with.
    pub fn provides(&self, folder: &Path, name: &str) -> bool {
        let Some(top) = name.split('.').next().filter(|top| !top.is_empty()) else {
            return false;
        };
        let package = folder.join(top);
        let module = folder.join(format!("{top}.py"));
        // The paths are in order, so a package's files follow its own path.
        let from = |path: &Path| {
            self.all[self
                .all
                .partition_point(|script| script.path.as_path() < path)..]
                .first()
        };
        from(&module).is_some_and(|script| script.path == module)
            || from(&package)
                .is_some_and(|script| script.path != package && script.path.starts_with(&package))
    }
}

impl Script {
    /// `None` if the file is no script.
    fn read(folder: &Folder, path: &Path) -> io::Result<Option<Self>> {
        let starts = |head: &[u8]| {
            head.starts_with(b"#!/")
                || head.starts_with(b"#! ")
                || head.starts_with(b"\xef\xbb\xbf#!")
        };
        if interpreter(path).is_none() && !starts(&folder.head(path)?.0) {
            return Ok(None);
        } else if path
            .to_str()
            .is_none_or(|path| path.contains(text::is_control))
        {
            return Err(io::Error::other("its name is not printable UTF-8"));
        }
        let mut bytes = Vec::new();
        folder.file(path)?.take(MAX_FILE).read_to_end(&mut bytes)?;
        let code = encoding_rs::UTF_8.decode(&bytes).0.into_owned();

        let written = Shebang::parse(&code)
            .map(|shebang| shebang.words)
            .filter(|words| !words[0].ends_with('/'));
        let Some(mut words) = written.or_else(|| Some(vec![interpreter(path)?.into()])) else {
            return Ok(None);
        };
        // The interpreter's folder is dropped, so that one in a granted runtime is found first.
        let name = words[0].rsplit('/').next().unwrap_or_default().to_owned();
        let is_python =
            name.starts_with("python") || name == "uv" || interpreter(path) == Some("python3");
        words[0] = if is_python {
            "python3".into()
        } else {
            name.clone()
        };
        // Drop the options of a launcher such as `uv run`, which would fetch packages.
        if is_python && !name.starts_with("python") {
            words.truncate(1);
        }
        // Node runs TypeScript itself, or with a loader that `add` installs.
        if is_typescript(path) {
            words = vec!["node".into()];
        }
        let python = is_python.then(|| Python::read(&code.replace("\r\n", "\n")));
        Ok(Some(Self {
            path: path.into(),
            code,
            interpreter: words,
            python,
        }))
    }

    pub fn stem(&self) -> &str {
        self.path
            .file_stem()
            .and_then(|stem| stem.to_str())
            .unwrap_or_default()
    }

    pub fn is_typescript(&self) -> bool {
        is_typescript(&self.path)
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn is_resource(&self) -> bool {
        self.folder()
            .iter()
            .any(|folder| RESOURCE_FOLDERS.iter().any(|name| folder == *name))
    }

    /// Why the script will not run as it is, if its text shows that.
    pub fn problem(&self) -> Option<&'static str> {
        let is_relative = |python: &Python| python.imports.iter().any(|name| name.starts_with('.'));
        let in_package =
            self.folder().file_name().is_some() && !self.folder().to_string_lossy().contains('.');
        if self.interpreter[0].ends_with("sh") && self.code.contains("\r\n") {
            Some("has CRLF line endings, which a shell cannot read; save it with LF")
        } else if self.python.as_ref().is_some_and(is_relative) && !in_package {
            Some("has a relative import, but is in no folder that Python can take for a package")
        } else {
            None
        }
    }

    /// The words in the statements that load other files. Any of them may be another script's stem.
    fn loaded_names(&self) -> Vec<&str> {
        let mut words: Vec<_> = match &self.python {
            Some(python) => python.import_words.split('.').collect(),
            None => {
                let lines = LOADS
                    .captures_iter(&self.code)
                    .filter_map(|found| found.get(1));
                let is_break =
                    |character: char| !character.is_alphanumeric() && !"_-".contains(character);
                lines
                    .flat_map(|line| line.as_str().split(is_break))
                    .collect()
            }
        };
        words.retain(|word| *word != self.stem());
        words
    }
}

/// Whether `folder` holds the skill's own code: it is not hidden, a folder of dependencies, or another skill.
fn is_own_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    !is_hidden(folder)
        && !DEPENDENCY_FOLDERS.iter().any(|name| folder.ends_with(name))
        && !has("SKILL.md")
        && !is_generated(folder)
}

/// Whether `path` is a venv or Python's cache, which hold only for the machine that made them.
pub fn is_generated(path: &Path) -> bool {
    path.ends_with("__pycache__")
        || (!path.is_symlink() && path.join("pyvenv.cfg").symlink_metadata().is_ok())
}

fn is_typescript(path: &Path) -> bool {
    text::has_extension(path, &["ts", "mts", "cts"])
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
