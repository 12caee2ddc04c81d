//! What both kinds of index know of one package: the files on offer, and why other versions are not.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Bytes;
use jiff::Timestamp;
use tokio::sync::OnceCell;
use url::Url;

use super::upstream::server;
use crate::base::sync::lock;
use crate::base::{clock, text};
use crate::packages::requirement::split_node;
use crate::result::{Code, Failure};

#[derive(Default)]
pub struct Listing {
    /// What the installer is sent.
    pub page: Bytes,
    /// By the names that the page gives them.
    pub files: BTreeMap<String, File>,
    /// The versions of which no file is on offer, in the index's order.
    pub withheld: Vec<(String, Withheld)>,
    /// When the last file was uploaded, whether or not it is on offer.
    pub last_upload: Option<Timestamp>,
}

pub struct File {
    pub url: Url,
    pub version: String,
    /// In bytes. It is 0 if the index does not say.
    pub size: u64,
    pub uploaded: Option<Timestamp>,
}

/// Why a file is not on offer. Of a version's files, the one that came closest gives the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Withheld {
    NoWheel,
    OtherPython,
    OutsideDependency,
    Undated,
    TooNew,
}

/// An upload time, which is in UTC if it names no zone.
pub fn upload_time(written: Option<&str>) -> Option<Timestamp> {
    let written = written?;
    written
        .parse()
        .or_else(|_| format!("{written}Z").parse())
        .ok()
}

/// The least age of a file.
#[derive(Clone, Copy)]
pub struct MinAge(pub Duration);

impl MinAge {
    /// Whether a file with this upload time is withheld.
    pub fn judge(self, uploaded: Option<Timestamp>) -> Option<Withheld> {
        if self.0.is_zero() {
            return None;
        }
        let Some(uploaded) = uploaded else {
            return Some(Withheld::Undated);
        };
        let age = clock::now() - uploaded.as_millisecond();
        (age < clock::millis(self.0)).then_some(Withheld::TooNew)
    }
}

impl Listing {
    /// Refuses a package that only the lack of upload times keeps from being installed.
    pub fn check_dated(&self, name: &str, index: &Url) -> Result<(), Failure> {
        let is_undated = |(_, reason): &(String, Withheld)| *reason == Withheld::Undated;
        if !self.files.is_empty() || !self.withheld.iter().any(is_undated) {
            return Ok(());
        }
        let message = format!(
            "the package index at {} gives no upload times for {name}, so nothing shows that a release is old enough",
            server(index)
        );
        let failure = Code::INVALID_CONFIG.because(message);
        Err(failure
            .suggest("Use an index that gives them, or take releases of any age with --min-age 0."))
    }

    /// What we withheld that may have caused an installer's error, which has these `words`.
    fn explain(&self, name: &str, words: &[&str], min_age: MinAge) -> Option<String> {
        let mut withheld = self.withheld.iter().rev();
        let named = withheld
            .clone()
            .find(|(version, _)| words.contains(&version.as_str()));
        let with_version = |(version, reason): &(String, Withheld)| {
            (format!("{name} {}", text::shorten(version, 40)), *reason)
        };
        let (what, reason) = match named {
            Some(named) => with_version(named),
            None if self.files.is_empty() => match withheld.map(|(_, reason)| *reason).max() {
                Some(closest) => (name.into(), closest),
                None => return Some(format!("the index has no {name}")),
            },
            None => with_version(withheld.find(|(_, reason)| *reason == Withheld::TooNew)?),
        };
        let reason = match reason {
            Withheld::NoWheel => {
                "has no wheel for Linux, and building it would run its code".into()
            }
            Withheld::OtherPython => "has wheels only for other versions of Python".into(),
            Withheld::OutsideDependency => "has a dependency from git, a URL or a path".into(),
            Withheld::Undated => "has no upload time (see --min-age)".into(),
            Withheld::TooNew => format!(
                "is newer than {} (see --min-age)",
                humantime::format_duration(min_age.0)
            ),
        };
        Some(format!("{what} {reason}"))
    }
}

/// The listings that were fetched. Each is fetched once, so all the skills of one command see the same releases.
#[derive(Default)]
pub struct Listings(Mutex<HashMap<String, Arc<OnceCell<Arc<Listing>>>>>);

impl Listings {
    pub async fn get(
        &self,
        name: &str,
        fetch: impl Future<Output = Result<Listing, Failure>>,
    ) -> Result<Arc<Listing>, Failure> {
        let cell = Arc::clone(lock(&self.0).entry(name.into()).or_default());
        let listing = cell.get_or_try_init(|| async { fetch.await.map(Arc::new) });
        listing.await.cloned()
    }

    pub fn fetched(&self, name: &str) -> Option<Arc<Listing>> {
        lock(&self.0).get(name)?.get().cloned()
    }

    /// What we withheld of the packages that an installer's `error` names. The error follows, unless one of them has
    /// nothing on offer, which says it all.
    pub fn explain(&self, error: &str, min_age: MinAge) -> String {
        let is_break =
            |character: char| !character.is_alphanumeric() && !"@/._-".contains(character);
        let words = error.split(is_break).map(|word| word.trim_end_matches('.'));
        let words = words.flat_map(|word| <[&str; 2]>::from(split_node(word)));
        let words: Vec<_> = words.collect();
        let mut reasons = Vec::new();
        let mut is_cause = false;
        for name in &words {
            if let Some(listing) = self.fetched(name)
                && let Some(reason) = listing.explain(name, &words, min_age)
                && !reasons.contains(&reason)
            {
                is_cause |= listing.files.is_empty();
                reasons.push(reason);
            }
        }
        reasons.truncate(3);
        if is_cause {
            return reasons.join("; ");
        }
        let error = text::shorten(error, 300);
        if reasons.is_empty() {
            return error.into();
        }
        format!("{} ({error})", reasons.join("; "))
    }
}
