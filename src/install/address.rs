//! What the `SOURCE` of `sandbox add` means.

use std::path::{Component, Path};
use std::sync::LazyLock;

use regex::Regex;
use url::Url;

use crate::base::text;
use crate::bundle;
use crate::manifest::folder::is_main_manifest;
use crate::store::Origin;

const GITHUB: &str = "github.com";
/// Hosts that serve git, so that `HOST/OWNER/REPO` is no OCI reference.
const GIT_HOSTS: [&str; 4] = [GITHUB, "gitlab.com", "bitbucket.org", "codeberg.org"];
pub const GIT_SCHEMES: [&str; 5] = ["https", "http", "ssh", "git", "file"];
const OCI: &str = "oci://";
const FORMS: &str =
    "it can be a folder, a bundle, a git URL, OWNER/REPO[/PATH] or an OCI reference";

/// Git's short form of an SSH address.
static SSH_ADDRESS: LazyLock<Regex> = LazyLock::new(|| regex(r"^\w[\w.-]*@\w[\w.-]*:[^-:\s]\S*$"));
static GITHUB_PATH: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^([A-Za-z0-9][\w-]*/[\w.-]+?)(?:\.git)?(?:/(.*))?$"));
/// Git would take other characters for an option, or for a part of a refspec.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| regex(r"^\w[\w./@+-]*$|^sha256:[0-9a-f]+$"));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is constant")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Folder,
    Git,
    Oci,
}

/// What kind of source `origin` is, once it is known to be safe to fetch. It may come from anyone's lock file.
pub fn check(origin: &Origin) -> Result<Kind, String> {
    if let Some(reference) = &origin.reference
        && !REFERENCE.is_match(reference)
    {
        return Err(format!("{reference:?} is not a branch, a tag or a commit"));
    }
    check_inner_path(&origin.under)?;
    let source = &origin.source;
    if source.starts_with('/') {
        return Ok(Kind::Folder);
    } else if source.starts_with(OCI) {
        return Ok(Kind::Oci);
    } else if SSH_ADDRESS.is_match(source) {
        return Ok(Kind::Git);
    }
    match Url::parse(source) {
        // The URL would be stored, and written to lock files.
        Ok(url) if url.password().is_some() || (url.scheme() != "ssh" && url.username() != "") => {
            Err(
                "a URL cannot hold a user or a password; use SSH, or a credential helper of git"
                    .into(),
            )
        }
        Ok(url) if GIT_SCHEMES.contains(&url.scheme()) && source.contains("://") => Ok(Kind::Git),
        _ => Err(format!(
            "{:?} is not a source: {FORMS}",
            text::shorten(source, 200)
        )),
    }
}

/// Refuses a path that could leave the folder which it is relative to.
pub fn check_inner_path(path: &str) -> Result<(), String> {
    let mut parts = Path::new(path).components();
    if parts.all(|part| matches!(part, Component::Normal(_))) {
        return Ok(());
    }
    Err(format!("{path:?} is not a path within the source"))
}

/// A folder that exists wins over a repository of the same name, so that a typo fetches nothing from a stranger.
pub fn parse(written: &str) -> Result<Origin, String> {
    let origin = match written.rsplit_once('#') {
        _ if Path::new(written).exists() => local(Path::new(written))?,
        Some((place, reference)) if Path::new(place).is_dir() => Origin {
            reference: Some(reference.into()),
            ..repository_at(Path::new(place))?
        },
        Some((place, reference)) => Origin {
            reference: Some(reference.into()),
            ..remote(place)?
        },
        None => remote(written)?,
    };
    check(&origin)?;
    Ok(origin)
}

/// Whether both are one repository or folder, however each was written.
pub fn is_same_source(one: &Origin, other: &Origin) -> bool {
    let plain = |origin: &Origin| {
        let source = origin.source.trim_end_matches('/');
        match source.strip_suffix(".git") {
            Some(repository) if !source.starts_with('/') => repository.to_owned(),
            _ => source.to_owned(),
        }
    };
    plain(one) == plain(other)
}

/// `origin`, as the arguments of `sandbox add` for the skill at `path`.
pub fn arguments(origin: &Origin, path: &str) -> String {
    let mut source = origin.source.clone();
    source.extend(origin.reference.iter().map(|name| format!("#{name}")));
    let mut words = text::shell_word(&source).into_owned();
    if !path.is_empty() {
        words += &format!(" --path {}", text::shell_word(path));
    }
    words
}

fn origin(source: impl Into<String>) -> Origin {
    Origin {
        source: source.into(),
        reference: None,
        under: String::new(),
        prefix: None,
    }
}

fn local(path: &Path) -> Result<Origin, String> {
    let is_skill_file = is_main_manifest(path) || path.ends_with("SKILL.md");
    if !path.is_dir() && is_skill_file {
        return local(&Path::new(".").join(path).with_file_name(""));
    } else if !path.is_dir() && !bundle::is_bundle(path) {
        return Err(format!(
            "{} is a file, and a source is not: {FORMS}",
            path.display()
        ));
    } else if path.join("HEAD").is_file() && path.join("objects").is_dir() {
        return repository_at(path);
    }
    canonical(path).map(origin)
}

fn repository_at(path: &Path) -> Result<Origin, String> {
    let url = Url::from_file_path(canonical(path)?);
    url.map(origin)
        .map_err(|()| format!("{} has no URL", path.display()))
}

fn canonical(path: &Path) -> Result<String, String> {
    let found = path
        .canonicalize()
        .map_err(|error| format!("cannot open {}: {error}", path.display()))?;
    let text = found.into_os_string().into_string();
    text.map_err(|path| format!("{path:?} cannot be stored, as it is not UTF-8"))
}

fn remote(written: &str) -> Result<Origin, String> {
    let (first, rest) = written.split_once('/').unwrap_or((written, ""));
    if ["", ".", "..", "~"].contains(&first) {
        return Err(format!("there is no folder {written}"));
    } else if let Some(reference) = written.strip_prefix(OCI) {
        return Ok(oci(reference));
    } else if let Some(path) = written.strip_prefix(&format!("https://{GITHUB}/")) {
        return github(path);
    } else if written.contains("://") || SSH_ADDRESS.is_match(written) {
        return Ok(origin(written));
    }
    if GIT_HOSTS.contains(&first) || (first.contains('.') && rest.ends_with(".git")) {
        remote(&format!("https://{written}"))
    } else if !rest.is_empty() && (first.contains(['.', ':']) || first == "localhost") {
        Ok(oci(written))
    } else {
        github(written)
    }
}

/// `OWNER/REPO[/PATH]`, or the same as the address of its web page has it, with `tree/REF` before the path.
fn github(written: &str) -> Result<Origin, String> {
    let found = GITHUB_PATH.captures(written).ok_or_else(|| {
        format!(
            "there is no folder {:?}, and it is no other source: {FORMS}",
            text::shorten(written, 200)
        )
    })?;
    let rest = found.get(2).map_or("", |rest| rest.as_str());
    let rest = percent_encoding::percent_decode_str(rest).decode_utf8_lossy();
    let parts = Vec::from_iter(rest.split('/').filter(|part| !part.is_empty()));
    let (reference, path) = match &parts[..] {
        ["tree" | "blob", reference, path @ ..] => (Some(reference.to_string()), path),
        path => (None, path),
    };
    Ok(Origin {
        reference,
        under: path.strip_suffix(&["SKILL.md"]).unwrap_or(path).join("/"),
        ..origin(format!("https://{GITHUB}/{}", &found[1]))
    })
}

fn oci(written: &str) -> Origin {
    let (name, digest) = match written.split_once('@') {
        Some((name, digest)) => (name, Some(digest)),
        None => (written, None),
    };
    let (repository, tag) = match name.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (name, None),
    };
    Origin {
        reference: digest.or(tag).map(String::from),
        ..origin(format!("{OCI}{repository}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_way_to_write_a_source_is_understood() {
        let hub = "https://github.com/acme/skills";
        for (written, source, reference, under) in [
            ("acme/skills", hub, None, ""),
            ("acme/skills/a/b/#v1.2", hub, Some("v1.2"), "a/b"),
            ("github.com/acme/skills.git", hub, None, ""),
            (
                "https://github.com/acme/skills/blob/main/a%20b/SKILL.md",
                hub,
                Some("main"),
                "a b",
            ),
            (
                "git@example.com:acme/skills.git#a/b",
                "git@example.com:acme/skills.git",
                Some("a/b"),
                "",
            ),
            (
                "example.com/skills.git",
                "https://example.com/skills.git",
                None,
                "",
            ),
            (
                "localhost:5000/team/a",
                "oci://localhost:5000/team/a",
                None,
                "",
            ),
            ("example.com/a:1.0", "oci://example.com/a", Some("1.0"), ""),
            (
                "example.com/a:1.0@sha256:0f",
                "oci://example.com/a",
                Some("sha256:0f"),
                "",
            ),
        ] {
            let found = parse(written).unwrap();
            let found = (&*found.source, found.reference.as_deref(), &*found.under);
            assert_eq!(found, (source, reference, under), "{written}");
        }
    }

    #[test]
    fn a_source_that_git_would_run_or_that_holds_a_credential_is_refused() {
        for written in [
            "ext::sh -c true",
            "ext://sh",
            "--upload-pack=true",
            "git@example.com:-oProxyCommand=true",
            "acme/skills#--upload-pack=true",
            "acme/skills#main:other",
            "acme/skills/../other",
            "https://hunter2@example.com/a",
            "./absent",
            "absent",
        ] {
            assert!(
                !parse(written).unwrap_err().contains("hunter2"),
                "{written}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_source_gives_git_an_option_or_leaves_its_repository(written in "(a|-|/|\\.|#|@|:|https://|%2e|tree){0,12}") {
            if let Ok(origin) = parse(&written) {
                prop_assert!(!origin.source.starts_with('-') && !origin.under.starts_with('/'));
                prop_assert!(origin.under.split('/').all(|part| part != ".."));
                prop_assert!(origin.reference.is_none_or(|name| !name.starts_with('-')));
            }
        }
    }
}
