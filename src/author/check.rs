//! The mistakes in a skill that can be found without running it.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Error, StartError, foreign_architecture};

use super::cases;
use super::check_flow::{self, Lookup};
use crate::base::text;
use crate::broker;
use crate::config::Config;
use crate::exec::process::environment::PATH;
use crate::exec::process::{script, verdict};
use crate::manifest::Source;
use crate::manifest::command::Word;
use crate::manifest::needed_clients::NeededClients;
use crate::manifest::template::{Field, Template};
use crate::policy::Grants;
use crate::policy::granted::Granted;
use crate::registry::card::Card;
use crate::result::{Code, Failure};
use crate::schema::Shape;

/// Interpreters, each with the option whose argument it runs as code.
const EVALUATORS: [(&str, &str); 9] = [
    ("sh", "-c"),
    ("bash", "-c"),
    ("dash", "-c"),
    ("zsh", "-c"),
    ("python", "-c"),
    ("python3", "-c"),
    ("node", "-e"),
    ("perl", "-e"),
    ("ruby", "-e"),
];
/// Options with no argument that commonly come between an interpreter and its script.
const SWITCHES: [&str; 8] = ["--", "-B", "-E", "-I", "-O", "-eu", "-u", "-x"];
/// The most warnings about binaries for another architecture.
const MAX_BINARIES: usize = 10;

#[derive(Default)]
pub struct Findings {
    pub mistakes: Vec<Failure>,
    /// Oddities that the author may have intended, and things that this host lacks.
    pub warnings: Vec<String>,
}

pub fn check(
    source: &Source,
    grants: &Grants,
    config: &Config,
    lookup: Lookup,
) -> Result<Findings, Failure> {
    let mut checker = Checker {
        source,
        findings: Findings::default(),
    };
    let granted = grants.decide_without_manifest()?;
    match source.input_schema() {
        Ok(schema) => {
            let shape = Shape::of(schema.as_ref());
            checker.check_field_names(&shape);
            checker.check_field_uses(&shape);
            checker.check_as_tool(&shape);
            checker
                .findings
                .mistakes
                .extend(source.check_client_fields().err());
        }
        Err(failure) => checker.findings.mistakes.push(failure),
    }
    let blank = source
        .output_schema()
        .and_then(|schema| source.blank_fallback(schema.as_ref()));
    checker.findings.mistakes.extend(blank.err());
    if source.manifest.retry.is_some() && !source.manifest.idempotent {
        checker.warn("[retry] does nothing, as only an idempotent skill is retried".into());
    }
    checker.findings.mistakes.extend(cases::read(source).err());
    if let Some(plan) = &source.plan {
        let mistakes = check_flow::mistakes(source, plan, lookup).into_iter();
        let mut findings = checker.findings;
        findings
            .mistakes
            .extend(mistakes.map(|message| Code::INVALID_MANIFEST.because(message)));
        findings.warnings.extend(check_flow::warnings(source, plan));
        for part in source.own_skills.values() {
            let Findings { mistakes, warnings } = check(part, grants, config, lookup)?;
            findings.mistakes.extend(mistakes);
            findings.warnings.extend(warnings);
        }
        return Ok(findings);
    }
    checker.check_input_as_code();
    if let Err(cause) = checker.check_program(&granted) {
        checker
            .findings
            .mistakes
            .push(verdict::from_runner_error(Error::Program(cause)));
    }
    checker.check_binaries();
    checker.check_clients(config);
    checker.check_addresses_in_env();
    Ok(checker.findings)
}

struct Checker<'a> {
    source: &'a Source,
    findings: Findings,
}

impl Checker<'_> {
    fn mistake(&mut self, message: String) {
        let message = format!("{}: {message}", self.source.path.display());
        self.findings
            .mistakes
            .push(Code::INVALID_MANIFEST.because(message));
    }

    fn warn(&mut self, message: String) {
        self.findings
            .warnings
            .push(format!("{}: {message}", self.source.manifest.id));
    }

    /// Checks that each field that the manifest names is in the input's schema.
    fn check_field_names(&mut self, root: &Shape) {
        let manifest = &self.source.manifest;
        let files = file_fields(self.source);
        let fields: BTreeSet<_> = manifest
            .fields()
            .map(Field::as_str)
            .chain(files.iter().copied())
            .collect();
        for field in fields {
            let mut shape = root.clone();
            for segment in field.split('.') {
                let names = shape.names();
                let exempt = files.contains(field) && !shape.is_closed();
                if !names.is_empty() && !names.contains(segment) && !exempt {
                    let hint = text::did_you_mean(
                        segment,
                        names
                            .iter()
                            .chain(&files)
                            .copied()
                            .filter(|name| *name != segment),
                    );
                    self.mistake(format!(
                        "the field {field:?} is not in the input's schema{hint}"
                    ));
                    break;
                }
                shape = shape.property(segment);
            }
        }
    }

    /// Checks that the schema gives each field the type and the presence that its use in the manifest needs.
    fn check_field_uses(&mut self, root: &Shape) {
        let manifest = &self.source.manifest;
        let files = file_fields(self.source);
        if root.names().contains("out") && manifest.command.words.iter().any(Word::has_out) {
            self.warn(
                "{{out}} is the output folder, so no template can give the field \"out\"".into(),
            );
        }

        let mut templates = Vec::from_iter(&manifest.input.stdin);
        for word in &manifest.command.words {
            match word {
                Word::One(template) => templates.push(template),
                Word::Each(field) => {
                    let types = root.field(field.segments()).types();
                    if !types.is_empty()
                        && !types.contains("array")
                        && !files.contains(field.as_str())
                    {
                        self.mistake(format!(
                            "each needs an array, and the schema says that \"{field}\" is none"
                        ));
                    }
                }
                Word::When(..) => {}
            }
        }
        let needed = templates
            .into_iter()
            .flat_map(Template::fields)
            .filter_map(|field| field.segments().next());
        for name in needed.collect::<BTreeSet<_>>() {
            if root.names().contains(name) && !root.provides(name) {
                self.warn(format!("a template needs {name:?}, which the schema leaves optional: require it, give it a default, or use `when`"));
            }
        }
    }

    /// Warns of what a model cannot be shown or cannot send, when the skill is a tool.
    fn check_as_tool(&mut self, root: &Shape) {
        let card = Card::of_source(self.source, None);
        let listed = card.listed_input();
        if !listed.refused_names.is_empty() {
            let names = format!("{:?}", listed.refused_names);
            self.warn(format!(
                "a tool cannot list the fields {}, so a model only reads of them in its description; \
                name a field with up to 64 letters, digits, _, . and -",
                text::shorten(&names, 200)
            ));
        }
        if listed.is_cut {
            self.warn("the input's schema is too large or too deep for a tool, so a model is shown only a part".into());
        }
        let types = root.types();
        if !card.is_wrapped() && !types.is_empty() && !types.contains("object") {
            self.warn("a tool's arguments are an object, which the input's schema refuses; give the schema a `type` at its top".into());
        }
    }

    fn check_clients(&mut self, config: &Config) {
        let needs = &self.source.manifest.needs;
        for name in needs.clients() {
            match config.clients.get(name) {
                None => self.warn(broker::missing_client(config, name).message),
                Some(client) => {
                    let unreadable = client
                        .secrets()
                        .into_iter()
                        .filter_map(|secret| config.secrets.read(secret).err());
                    unreadable.for_each(|reason| self.warn(format!("the client {name} {reason}")));
                }
            }
        }
    }

    /// Finds a placeholder in `[env]` that was meant as a client's address, and would reach the program as it is.
    fn check_addresses_in_env(&mut self) {
        let Source {
            manifest, document, ..
        } = self.source;
        let needed = NeededClients::by(manifest);
        let mut values = manifest.env.values();
        if let Some((name, mistake)) = values.find_map(|value| needed.mistake_in(&value.0)) {
            let message = document.on_line(document.line_of(name, 1), &mistake);
            self.findings
                .mistakes
                .push(Code::INVALID_MANIFEST.because(message));
        }
    }

    /// Warns of a command such as `sh -c "{{field}}"`, which runs the caller's input as code.
    fn check_input_as_code(&mut self) {
        let command = &self.source.manifest.command;
        let evaluator = EVALUATORS
            .iter()
            .find(|(program, _)| Path::new(&command.program).ends_with(program));
        let Some((program, option)) = evaluator else {
            return;
        };
        let is_option = |word: &Word| {
            let cluster = word.constant().and_then(|word| word.strip_prefix('-'));
            cluster
                .is_some_and(|letters| !letters.starts_with('-') && letters.ends_with(&option[1..]))
        };
        let code = command
            .words
            .iter()
            .skip_while(|word| !is_option(word))
            .nth(1);
        if let Some(field) = code.and_then(|code| code.fields().first().copied()) {
            self.warn(format!("{program} will run the caller's \"{field}\" as code; pass it in an argument of its own, after the script"));
        }
    }

    fn check_program(&mut self, granted: &Granted) -> Result<(), StartError> {
        let Source {
            manifest, folder, ..
        } = self.source;
        let words = script::start(&manifest.command.program, folder)?;
        let program = words[0].clone();
        if script::is_in_folder(&program) {
            return match folder.head(Path::new(&program)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Err(StartError::Missing(program))
                }
                Err(error) => Err(StartError::Other(format!(
                    "cannot read {program:?}: {error}"
                ))),
                Ok((head, executable)) => match foreign_architecture(&head) {
                    Some(machine) => Err(StartError::Architecture {
                        program,
                        machine: machine.into(),
                    }),
                    None if !head.starts_with(b"#!") && !head.starts_with(b"\x7fELF") => {
                        Err(StartError::Format(program))
                    }
                    None if !executable => Err(StartError::NotExecutable(program)),
                    None => Ok(()),
                },
            };
        }
        if !manifest.env.keys().any(|name| name.0 == "PATH") && !is_installed(&program, granted) {
            self.warn(format!("{program:?} is not among this host's programs; install it, or pass its prefix with --runtime DIR"));
        }
        // The word after an option that is not in `SWITCHES` may be that option's argument, and not the script.
        let mut constants = manifest.command.words.iter().map_while(Word::constant);
        let first = constants
            .find(|word| !SWITCHES.contains(word))
            .map(Path::new);
        if let Some(path) =
            first.filter(|path| path.is_relative() && script::interpreter(path).is_some())
        {
            match folder.head(path) {
                Err(error) => self.mistake(format!("cannot read the script {path:?}: {error}")),
                Ok((head, _))
                    if program.ends_with("sh") && head.windows(2).any(|pair| pair == b"\r\n") =>
                {
                    self.mistake(format!(
                        "{path:?} has CRLF line endings, which a shell cannot read"
                    ));
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }

    /// Warns of binaries for another architecture. They are no mistake, as a skill may ship one for each architecture.
    fn check_binaries(&mut self) {
        let folder = &self.source.folder;
        let paths = folder.paths(|folder| !folder.ends_with(".git"));
        let paths = paths.inspect_err(|error| {
            self.warn(format!("its folder was not searched for binaries: {error}"))
        });
        let others = paths.iter().flatten().filter(|path| {
            Path::new(".").join(path) != Path::new(&self.source.manifest.command.program)
        });
        let foreign = others
            .filter_map(|path| Some((path, foreign_architecture(&folder.head(path).ok()?.0)?)));
        for (path, machine) in foreign.take(MAX_BINARIES).collect::<Vec<_>>() {
            self.warn(format!(
                "{path:?} is built for another architecture ({machine})"
            ));
        }
    }
}

fn file_fields(source: &Source) -> BTreeSet<&str> {
    let files = source.manifest.input.files.iter();
    files.map(|field| field.0.as_str()).collect()
}

/// Whether `program` is on this host. Only folders that the operator lets every skill see are searched.
fn is_installed(program: &str, granted: &Granted) -> bool {
    let bins = granted.runtimes.iter().map(|runtime| runtime.bin.clone());
    let is_visible = |path: &PathBuf| {
        path.components().all(|part| part != Component::ParentDir)
            && (granted.system.iter().any(|folder| path.starts_with(folder))
                || granted.covers(path, sandbox_runner::Access::Read))
    };
    let candidates = bins
        .chain(std::env::split_paths(PATH))
        .map(|folder| folder.join(program));
    candidates.filter(is_visible).any(|path| path.is_file())
}
