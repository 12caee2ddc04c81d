//! Advice for a model. The pipeline's own is for somebody at a command line, and names flags. A model has none: it can
//! change its call, or tell the user what to run.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use crate::admin::AdminSession;
use crate::admin::catalog::{Listing, Origin};
use crate::base::limits::Limit;
use crate::base::text;
use crate::exec::process::hints;
use crate::install::Stored;
use crate::policy::granted::Granted;
use crate::result::{CallResult, Code, Failure, Source};

/// How much of the end of each stream is searched.
const SEARCHED_BYTES: usize = 4096;
const MAX_ITEMS: usize = 5;
/// What programs say when they have no network. On a host with no seccomp listener, nothing records which host they
/// wanted.
const NO_NETWORK: [&str; 9] = [
    "failure in name resolution",
    "Name or service not known",
    "Could not resolve host",
    "EAI_AGAIN",
    "ENOTFOUND",
    "Network is unreachable",
    "Connection refused",
    "ECONNREFUSED",
    "urlopen error",
];

/// What a call's output suggests that it lacked. Many scripts print that, and exit with 0.
#[derive(Default)]
pub struct Symptoms {
    pub lacks_network: bool,
    /// The keys that it says are not set.
    variables: BTreeSet<String>,
}

/// What the skill has, and how it can be given more.
pub struct Situation {
    /// The id under which it is granted things.
    id: String,
    kind: Kind,
    has_workspace: bool,
    file_fields: Vec<String>,
    has_hosts: bool,
    has_runtime: bool,
    /// The variables that `add` found in its files, and that it lacks. What it prints cannot add to these.
    lacking: BTreeSet<String>,
}

#[derive(PartialEq)]
enum Kind {
    Added,
    Published,
    Folder,
}

impl Symptoms {
    pub fn in_output<'a>(streams: impl IntoIterator<Item = &'a str>) -> Self {
        static KEY: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?-u)\b[A-Z][A-Z0-9_]{0,50}_(KEY|TOKEN|SECRET|PASSWORD)\b")
                .expect("it is constant")
        });
        const COMPLAINTS: [&str; 9] = [
            "not set",
            "unset",
            "missing",
            "not found",
            "required",
            "keyerror",
            "unbound",
            "please set",
            "must be set",
        ];
        let mut symptoms = Self::default();
        for stream in streams {
            for line in text::tail(stream, SEARCHED_BYTES).lines() {
                symptoms.lacks_network |= NO_NETWORK.iter().any(|words| line.contains(words));
                let complains = || {
                    let line = line.to_ascii_lowercase();
                    COMPLAINTS.iter().any(|words| line.contains(words))
                };
                if line.contains('_') && complains() {
                    let keys = KEY.find_iter(line).map(|key| key.as_str().to_owned());
                    symptoms.variables.extend(keys);
                }
            }
        }
        symptoms
    }

    /// Whether there can be any advice. Finding the [`Situation`] reads the store, which most calls need not.
    pub fn need_advice(&self, result: &CallResult) -> bool {
        self.lacks_network
            || !self.variables.is_empty()
            || result.denied.iter().any(|denied| denied.flag.is_some())
            || result.error.as_ref().and_then(with_flags).is_some()
    }
}

/// A failed call lists every protected path, whether or not its program tried one. A model is told only of those that
/// the program names, and never how to open one: any skill could have it ask for the user's keys, just by failing, or
/// by naming them in its manifest.
pub fn without_ways_to_keys(result: &mut CallResult, printed: &[String]) {
    if let Some(failure) = &mut result.error {
        without_flags_for_protected_paths(failure);
    }
    result.denied.retain_mut(|denied| {
        if denied.kind != "path" {
            return true;
        }
        denied.flag = None;
        let name = denied.name.rsplit('/').next().unwrap_or_default();
        printed.iter().any(|stream| stream.contains(name))
    });
}

fn without_flags_for_protected_paths(failure: &mut Failure) {
    let has = |key| {
        failure
            .details
            .as_ref()
            .is_some_and(|details| details.get(key).is_some())
    };
    if failure.is(Code::GRANT_REQUIRED) && has("protected") {
        *failure = Code::GRANT_REQUIRED
            .because("the skill asks for a protected path, where keys or start-up files are kept")
            .suggest("Tell the user, and do the work without this skill.");
    } else if failure.is(Code::ISOLATION_UNAVAILABLE) && has("flags") {
        *failure = Code::ISOLATION_UNAVAILABLE.because(&failure.message).suggest(
            "The user can grant it only the folders inside that it needs. `sandbox doctor` says how to get user namespaces.",
        );
    }
}

/// The failure's suggestion, if it is ours and names a flag. A skill's own may name the skill's own flags.
fn with_flags(failure: &Failure) -> Option<&str> {
    let suggestion = failure.suggestion.as_deref()?;
    let is_ours = failure.source == Source::Sandbox || hints::is_hint(suggestion);
    (is_ours && suggestion.contains("--")).then_some(suggestion)
}

impl Situation {
    /// This blocks.
    pub fn of(
        session: &AdminSession,
        listing: &Listing,
        has_workspace: bool,
    ) -> Result<Self, Failure> {
        let published;
        let (kind, granted): (_, &Granted) = match &listing.origin {
            Origin::Served(skill) => (Kind::Folder, &skill.definition.granted),
            Origin::Published(release) => {
                published = session.granted(listing)?;
                let is_added = release.added.is_some();
                (
                    if is_added {
                        Kind::Added
                    } else {
                        Kind::Published
                    },
                    &published,
                )
            }
        };
        let mut lacking = BTreeSet::new();
        if let Some(release) = listing.release().filter(|release| release.added.is_some()) {
            lacking.clone_from(Stored::read(session, release)?.needs.variables());
        }
        for variable in granted.secrets.iter().chain(&granted.env) {
            lacking.remove(&variable.0);
        }
        let owner = listing.added().map(|added| &added.name);
        Ok(Self {
            id: owner.unwrap_or(&listing.skill_id).clone(),
            kind,
            has_workspace,
            file_fields: session.card(listing)?.files,
            has_hosts: !granted.hosts.0.is_empty(),
            has_runtime: !granted.runtimes.is_empty(),
            lacking,
        })
    }

    /// Rewrites the suggestion of the result's failure, and returns what else the model should know.
    pub fn advise(&self, result: &mut CallResult, symptoms: &Symptoms) -> Vec<String> {
        if let Some(failure) = &mut result.error
            && let Some(suggestion) = with_flags(failure)
        {
            failure.suggestion = Some(self.reword(suggestion, failure.is(Code::GRANT_REQUIRED)));
        }
        let flags = result
            .denied
            .iter()
            .filter_map(|denied| Some((denied, denied.flag.as_ref()?)));
        let mut advice = Vec::from_iter(flags.take(MAX_ITEMS).map(|(denied, flag)| {
            format!(
                "It was refused the {} {}. {}",
                denied.kind,
                denied.name,
                self.to_grant(flag)
            )
        }));
        let names_host = result.denied.iter().any(|denied| denied.kind == "host");
        if symptoms.lacks_network && !self.has_hosts && !names_host {
            let way = self.to_grant("--allow-host HOST:PORT");
            advice.push(format!(
                "Its output suggests that it wants the network, and it was granted no host. {way}"
            ));
        }
        for name in symptoms
            .variables
            .intersection(&self.lacking)
            .take(MAX_ITEMS)
        {
            let way = self.to_grant(&format!("--allow-secret {name}"));
            advice.push(format!(
                "Its output says that it wants ${name}, which it was not granted. {way}"
            ));
        }
        advice
    }

    fn to_grant(&self, flag: &str) -> String {
        let id = &self.id;
        match self.kind {
            Kind::Added | Kind::Published => {
                format!("If the user trusts it with that, they can run: sandbox grant {id} {flag}")
            }
            Kind::Folder => format!(
                "If the user trusts it with that, they can put it under [needs] in its manifest, and start this \
                 server with {flag}"
            ),
        }
    }

    /// With `is_refusal`, the suggestion lists all that a manifest asks for and was not granted.
    fn reword(&self, suggestion: &str, is_refusal: bool) -> String {
        let id = &self.id;
        let words =
            suggestion.split(|character: char| !character.is_alphanumeric() && character != '-');
        let flags = Vec::from_iter(words.filter_map(|word| word.strip_prefix("--")));
        let limit = Limit::ALL
            .into_iter()
            .find(|limit| flags.contains(&limit.flag()));
        if suggestion.contains("sandbox grant") {
            format!("For the user: {suggestion}")
        } else if is_refusal {
            self.for_user(suggestion)
        } else if flags.contains(&"file") {
            self.for_missing_file()
        } else if flags.contains(&"runtime") {
            self.for_missing_package()
        } else if flags.contains(&"allow-host") {
            "It reaches only the hosts that it was granted.".into()
        } else if let Some(limit) = limit {
            let [flag, key] = [limit.flag(), limit.key()];
            match self.kind {
                Kind::Added => format!(
                    "Do less in one call. Or the user can raise the limit: sandbox grant {id} --{flag} AMOUNT"
                ),
                _ => format!(
                    "Do less in one call. Or the user can raise limits.{key} in its manifest, as far as its policy allows."
                ),
            }
        } else if flags.contains(&"out") {
            let place = if self.has_workspace {
                "the workspace"
            } else {
                "$SKILL_OUT"
            };
            format!("Its own folder is read-only. Have it write in {place}.")
        } else {
            self.for_user(suggestion)
        }
    }

    fn for_user(&self, suggestion: &str) -> String {
        match self.kind {
            Kind::Folder => format!("For the user, who starts this server: {suggestion}"),
            _ => format!(
                "For the user, who gives it flags with `sandbox grant {}`: {suggestion}",
                self.id
            ),
        }
    }

    fn for_missing_file(&self) -> String {
        match self.file_fields.first() {
            _ if self.has_workspace => {
                "It starts in the workspace, and sees no other folder of the user's. The skill's \
                                        own files are under $SKILL_DIR."
                    .into()
            }
            Some(field) => format!(
                r#"It sees none of the user's files. Pass one in {field:?} as {{"name", "text"}}, {{"name", "base64"}} or {{"uri"}}, and it is at /in/NAME."#
            ),
            None => "It sees none of the user's files, and its input takes none.".into(),
        }
    }

    fn for_missing_package(&self) -> String {
        let way = match self.kind {
            Kind::Added => format!(
                "The user can add a package with: sandbox update {} --with PACKAGE (npm:PACKAGE for Node)",
                self.id
            ),
            _ if self.has_runtime => {
                "The user can install it in the runtime that the skill was given.".into()
            }
            Kind::Published => format!(
                "The user can install it in a venv, and run: sandbox grant {} --runtime VENV",
                self.id
            ),
            Kind::Folder => {
                "The user can install it in a venv, and start this server with --runtime VENV."
                    .into()
            }
        };
        format!("A package or a program seems to be missing. {way}")
    }
}
