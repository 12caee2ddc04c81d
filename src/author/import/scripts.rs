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
const MAX_CODE: usize = 32 << 20;
/// Folders of other people's code.
const FOREIGN: [&str; 4] = ["__pycache__", "node_modules", "site-packages", "vendor"];
/// Folders of things to read or copy. A script there is an entry only if SKILL.md shows it run.
const MATERIAL: [&str; 9] = [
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
const JS_PROGRAM: [&str; 6] = [
    "process.argv",
    "process.stdin",
    "require.main",
    "import.meta.main",
    "Deno.args",
    "Bun.argv",
];
const JS_MODULE: [&str; 3] = ["module.exports", "\nexport ", "\nexports."];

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
    /// In the skill's folder.
    pub path: PathBuf,
    pub code: String,
    /// The interpreter and its options.
    pub interpreter: Vec<String>,
    pub python: Option<Python>,
}

/// How a script is started.
pub struct Start {
    pub words: Vec<String>,
    pub python_path: Option<String>,
}

/// All of a skill's scripts, and its `SKILL.md`'s view of them.
pub struct Scripts {
    all: Vec<Script>,
    /// The stem of each script that another seems to load.
    loaded: HashSet<String>,
    shown_run: HashSet<PathBuf>,
}

impl Scripts {
    pub fn find(
        folder: &Folder,
        instructions: &str,
        warnings: &mut Vec<String>,
    ) -> io::Result<Self> {
        let mut all = Vec::new();
        let mut code = 0;
        for path in folder
            .paths(is_own_folder)?
            .into_iter()
            .filter(|path| !is_hidden(path))
        {
            match Script::read(folder, &path) {
                Ok(script) => all.extend(script.inspect(|script| code += script.code.len())),
                Err(error) if interpreter(&path).is_some() => {
                    warnings.push(format!("{path:?} was left out: {error}"))
                }
                Err(_) => {}
            }
            if all.len() > MAX_SCRIPTS || code > MAX_CODE {
                return Err(io::Error::other(format!(
                    "it holds more than {MAX_SCRIPTS} scripts, or {} MiB of them",
                    MAX_CODE >> 20
                )));
            }
        }
        let stems: HashSet<_> = all.iter().map(Script::stem).collect();
        let loaded = all
            .iter()
            .flat_map(Script::loads)
            .filter(|word| stems.contains(word))
            .map(String::from)
            .collect();
        let shown_run = RUNS
            .captures_iter(instructions)
            .map(|found| found[1].trim_start_matches("./").into())
            .collect();
        Ok(Self {
            all,
            loaded,
            shown_run,
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Script> {
        self.all.iter().filter(|script| self.is_entry(script))
    }

    /// Those that are no entry, although they are not in a folder of material.
    pub fn helpers(&self) -> impl Iterator<Item = &Script> {
        self.all.iter().filter(|script| {
            !self.is_entry(script) && !script.is_material() && script.stem() != "__init__"
        })
    }

    fn is_entry(&self, script: &Script) -> bool {
        if script.is_material() {
            return self.shown_run.contains(&script.path);
        }
        let has = |signs: &[&str]| signs.iter().any(|sign| script.code.contains(sign));
        let (is_sure, does_work) = match (&script.python, script.stem()) {
            (Some(_), "__init__" | "conftest" | "setup")
                if script.path.parent() != Some(Path::new("scripts")) =>
            {
                return false;
            }
            (Some(_), "__init__") => return false,
            (Some(python), stem) => (
                python.has_main_guard || stem == "__main__",
                python.does_work,
            ),
            _ if interpreter(&script.path) == Some("node") => (has(&JS_PROGRAM), !has(&JS_MODULE)),
            _ => (false, true),
        };
        let may_be =
            does_work || script.code.starts_with("#!") || self.shown_run.contains(&script.path);
        is_sure || (may_be && !self.loaded.contains(script.stem()))
    }

    pub fn start(&self, script: &Script) -> Start {
        let path = script.path.to_string_lossy();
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
            return Start {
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
        let folders = [
            Some(root),
            (as_module && needs_siblings).then(|| script.folder()),
        ];
        let folders = folders
            .iter()
            .flatten()
            .map(|folder| Path::new(".").join(folder).to_string_lossy().into_owned());
        Start {
            words: [&script.interpreter[..], &target].concat(),
            python_path: Some(folders.collect::<Vec<_>>().join(":"))
                .filter(|path| !as_module || path != "./"),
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
    fn provides(&self, folder: &Path, name: &str) -> bool {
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
        // By its bare name, an interpreter is found in a runtime first.
        let name = words[0].rsplit('/').next().unwrap_or_default().to_owned();
        let is_python =
            name.starts_with("python") || name == "uv" || interpreter(path) == Some("python3");
        words[0] = if is_python {
            "python3".into()
        } else {
            name.clone()
        };
        // Such as `uv run`, which would fetch packages.
        if is_python && !name.starts_with("python") {
            words.truncate(1);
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

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    fn is_material(&self) -> bool {
        self.folder()
            .iter()
            .any(|folder| MATERIAL.iter().any(|material| folder == *material))
    }

    /// Why it will not run as it is, if that can be seen.
    pub fn flaw(&self) -> Option<&'static str> {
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

    /// The words by which it loads other files.
    fn loads(&self) -> Vec<&str> {
        let mut words: Vec<_> = match &self.python {
            Some(python) => python.mentions.split('.').collect(),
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

/// Not one that is hidden, holds dependencies, or is another skill.
fn is_own_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    !is_hidden(folder)
        && !FOREIGN.iter().any(|name| folder.ends_with(name))
        && !has("SKILL.md")
        && !has("pyvenv.cfg")
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
