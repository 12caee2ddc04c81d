//! What a skill seems to need of the host, from reading its text. It is a hint for the operator, and grants nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::author::import::Scripts;
use crate::base::mask::is_named_like_a_secret;
use crate::base::text;
use crate::exec::process::environment::PATH;
use crate::manifest::grant::{Grant, GrantKind};
use crate::manifest::skill_toml::Manifest;

/// The most of each kind that are kept.
const MAX_ITEMS: usize = 12;
/// Variables that every program has, or that only say how to display things. A final `_` stands for a prefix.
const ORDINARY_VARIABLES: [&str; 19] = [
    "CI",
    "COLUMNS",
    "DEBUG",
    "FORCE_COLOR",
    "HOME",
    "LANG",
    "LOGNAME",
    "NODE_",
    "NO_COLOR",
    "PATH",
    "PWD",
    "SANDBOX_",
    "SHELL",
    "SKILL_",
    "TERM",
    "TMPDIR",
    "USER",
    "VIRTUAL_ENV",
    "XDG_",
];
/// Names that stand for no server that a program would call.
const PLACEHOLDER_HOSTS: [&str; 8] = [
    "example",
    "example.com",
    "example.net",
    "example.org",
    "invalid",
    "schema.org",
    "test",
    "w3.org",
];
/// The sandbox installs packages itself, and provides these with them.
const OWN_PROGRAMS: [&str; 8] = [
    "npm", "npx", "pip", "pip3", "python", "python3", "tsx", "uv",
];

static READS_VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"\b(?:environ(?:\.get\(|\[)|getenv\(|ENV(?:\[|\.fetch\())\s*["']([A-Z][A-Z0-9_]{1,63})\b"#,
    )
});
static NODE_VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\bprocess\.env(?:\.|\[["'])([A-Z][A-Z0-9_]{1,63})\b"#));
/// A shell has many variables of its own, so only those named like a secret count.
static SHELL_VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?:\$\{?#?|\bexport )([A-Z][A-Z0-9_]{1,63})\b"));
static USES_NETWORK: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"\b(?:requests\.|httpx\b|aiohttp\b|urllib\.request|urllib3\b|urlopen\(|http\.client|OpenAI\(|fetch\(|axios\b|https?\.(?:get|request)\(|curl |wget |Net::HTTP)",
    )
});
/// A URL that is a string of its own or an argument of a command. One in the middle of a sentence is a reference.
static URL: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?:["'`]|\b(?:curl|wget) [^\n]*?)(https?://[A-Za-z0-9.-]+(?::\d+)?)(?:[/?"'`\s]|\{|$)"#,
    )
});
static RUNS_PROGRAM: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?:\b(?:subprocess\.\w+\(|(?:cmd|command) = )\s*\[\s*["']|\b(?:shutil\.which|os\.system|execSync|execFileSync|spawnSync)\(\s*["'`]|\bcommand -v )([A-Za-z][\w.+-]{0,39})[\s"'`]"#,
    )
});

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is constant")
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Needs {
    #[serde(rename = "variables")]
    variables: BTreeSet<String>,
    /// Each is `HOST:PORT`.
    #[serde(rename = "hosts")]
    hosts: BTreeSet<String>,
    #[serde(rename = "programs")]
    programs: BTreeSet<String>,
    /// The flags for what its own manifests ask for.
    #[serde(rename = "asked")]
    asked: BTreeSet<String>,
}

impl Needs {
    /// Reads the scripts, and the blocks of code in the instructions, which a model will run.
    pub fn read(scripts: &Scripts, instructions: &str) -> Self {
        let mut needs = Self::default();
        for script in scripts.entries().chain(scripts.helpers()) {
            let interpreter = &script.interpreter[0];
            needs.read_code(&script.code, interpreter);
            if !is_installed(interpreter) {
                insert(&mut needs.programs, interpreter);
            }
        }
        for block in instructions.split("```").skip(1).step_by(2) {
            // A block in another language is most often an example for the user's own project.
            match block.lines().next().unwrap_or_default().trim() {
                "" | "bash" | "console" | "sh" | "shell" => needs.read_code(block, "sh"),
                "py" | "python" => needs.read_code(block, "python3"),
                _ => {}
            }
        }
        needs
    }

    fn read_code(&mut self, code: &str, interpreter: &str) {
        let reads = if interpreter == "node" {
            &NODE_VARIABLE
        } else {
            &READS_VARIABLE
        };
        let mut variables = Vec::from_iter(matches(reads, code));
        if interpreter.ends_with("sh") {
            variables
                .extend(matches(&SHELL_VARIABLE, code).filter(|name| is_named_like_a_secret(name)));
        }
        for name in variables.into_iter().filter(|name| !is_ordinary(name)) {
            insert(&mut self.variables, name);
        }
        if USES_NETWORK.is_match(code) {
            for host in matches(&URL, code).filter_map(host_of) {
                insert(&mut self.hosts, &host);
            }
        }
        for program in matches(&RUNS_PROGRAM, code).filter(|name| !OWN_PROGRAMS.contains(name)) {
            insert(&mut self.programs, program);
        }
    }

    pub fn add_manifest(&mut self, manifest: &Manifest) {
        self.asked.extend(manifest.needs.all().iter().map(flag));
    }

    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// What this needs and `old` did not.
    pub fn beyond(&self, old: &Self) -> Self {
        Self {
            variables: &self.variables - &old.variables,
            hosts: &self.hosts - &old.hosts,
            programs: &self.programs - &old.programs,
            asked: &self.asked - &old.asked,
        }
    }

    /// Completes "It seems to need …". `None` if it needs nothing.
    pub fn describe(&self) -> Option<String> {
        let programs = self.programs.iter().map(|name| {
            let absent = if is_installed(name) {
                ""
            } else {
                " (not installed)"
            };
            format!("{name}{absent}")
        });
        let kinds = [
            (
                "the variables",
                Vec::from_iter(self.variables.iter().cloned()),
            ),
            ("the hosts", self.hosts.iter().cloned().collect()),
            ("the programs", programs.collect()),
            ("by its manifest", self.asked.iter().cloned().collect()),
        ];
        let kinds = kinds.iter().filter(|(_, items)| !items.is_empty());
        let phrases =
            Vec::from_iter(kinds.map(|(kind, items)| format!("{kind} {}", items.join(", "))));
        (!phrases.is_empty()).then(|| text::shorten(&phrases.join("; "), 2000).into())
    }

    /// The command that would give the skill `name` all of this, beyond the flags that it `has`.
    pub fn grant_line(&self, name: &str, has: &[String]) -> Option<String> {
        let variables = self
            .variables
            .iter()
            .map(|name| match is_named_like_a_secret(name) {
                true => GrantKind::Secret.flag(name),
                false => GrantKind::Env.flag(name),
            });
        let hosts = self.hosts.iter().map(|host| GrantKind::Host.flag(host));
        let mut flags =
            BTreeSet::from_iter(variables.chain(hosts).chain(self.asked.iter().cloned()));
        flags.retain(|flag| !has.contains(flag));
        (!flags.is_empty())
            .then(|| format!("sandbox grant {name} {}", Vec::from_iter(flags).join(" ")))
    }
}

fn flag(need: &Grant) -> String {
    need.kind().flag(&need.value())
}

fn matches<'a>(pattern: &'a Regex, code: &'a str) -> impl Iterator<Item = &'a str> {
    pattern
        .captures_iter(code)
        .filter_map(|found| Some(found.get(1)?.as_str()))
}

fn insert(items: &mut BTreeSet<String>, item: &str) {
    if items.len() < MAX_ITEMS {
        items.insert(item.into());
    }
}

fn is_ordinary(variable: &str) -> bool {
    let fits =
        |known: &&str| variable == *known || (known.ends_with('_') && variable.starts_with(known));
    variable.ends_with("_PROXY") || ORDINARY_VARIABLES.iter().any(fits)
}

/// `HOST:PORT`, unless it is a placeholder, or could not be granted.
fn host_of(url: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let host = url.host_str()?;
    let is_placeholder = PLACEHOLDER_HOSTS
        .iter()
        .any(|name| format!(".{host}").ends_with(&format!(".{name}")));
    if is_placeholder || host.ends_with('.') || (!host.contains('.') && url.port().is_none()) {
        return None;
    }
    let rule = format!("{host}:{}", url.port_or_known_default()?);
    GrantKind::Host.parse(rule.as_ref()).is_ok().then_some(rule)
}

/// Whether a skill would find `program` with no `--runtime`.
fn is_installed(program: &str) -> bool {
    PATH.split(':')
        .any(|folder| Path::new(folder).join(program).is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_code_uses_is_found_and_what_it_only_mentions_is_not() {
        let mut needs = Needs::default();
        needs.read_code(
            "# See https://docs.acme.io\nkey = os.environ['ACME_KEY']; os.getenv(\"HOME\"); os.getenv('REGION')\n\
             requests.get(f'https://api.acme.io/v1/{a}'); requests.get('https://example.com/')\n\
             subprocess.run(['no-such-program', a]); text = 'process.env.APP'",
            "python3",
        );
        needs.read_code(
            "curl -H \"A: $BETA_TOKEN\" http://127.0.0.1:8000/a >$FILE",
            "bash",
        );
        needs.read_code("link = 'https://unused.acme.io'", "node");
        assert_eq!(
            needs.describe().unwrap(),
            "the variables ACME_KEY, BETA_TOKEN, REGION; the hosts 127.0.0.1:8000, api.acme.io:443; \
             the programs no-such-program (not installed)"
        );
        assert_eq!(
            needs
                .grant_line("a", &["--allow-secret BETA_TOKEN".into()])
                .unwrap(),
            "sandbox grant a --allow-env REGION --allow-host 127.0.0.1:8000 --allow-host api.acme.io:443 \
             --allow-secret ACME_KEY"
        );
    }
}
