//! An npm registry, with only the versions whose dependencies all come from a registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use url::Url;

use super::listing::{File, Listing, Listings, MinAge, Withheld, upload_time};
use super::server::{Index, base_url};
use super::upstream::{Upstream, unreachable};
use crate::packages::requirement::{is_node_name, is_node_range};
use crate::packages::settings::{NodeSettings, Sources};
use crate::result::{Code, Failure};

const DEPENDENCIES: [&str; 3] = ["dependencies", "optionalDependencies", "peerDependencies"];
/// The other fields of a version that npm is given. `_hasShrinkwrap` is not among them, because a package's own lock
/// file could name any URL.
const FIELDS: [&str; 8] = [
    "peerDependenciesMeta",
    "bundleDependencies",
    "bin",
    "os",
    "cpu",
    "libc",
    "engines",
    "deprecated",
];

/// A version whose manifest has more bytes is not offered.
const MAX_MANIFEST: usize = 512 << 10;

/// A package's document. Its publisher writes most of it, and a `Value` takes many times the size of its text, so the
/// parts stay text until they are needed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document<'a> {
    #[serde(borrow)]
    versions: BTreeMap<String, &'a RawValue>,
    #[serde(borrow)]
    time: BTreeMap<String, &'a RawValue>,
    #[serde(borrow, rename = "dist-tags")]
    tags: BTreeMap<String, &'a RawValue>,
}

/// What npm is given in its place.
#[derive(Serialize)]
struct Page<'a> {
    name: &'a str,
    #[serde(rename = "dist-tags")]
    tags: BTreeMap<&'a str, String>,
    versions: Offers<'a>,
}

type Offers<'a> = BTreeMap<&'a str, Box<RawValue>>;

pub struct NodeIndex {
    registry: Url,
    scopes: BTreeMap<String, Url>,
    min_age: MinAge,
    upstream: Upstream,
    listings: Listings,
}

impl NodeIndex {
    /// `prefix` is the folder that Node is installed in.
    pub fn new(prefix: &Path, min_age: Duration) -> Result<Self, Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let settings = NodeSettings::read(&Sources::of_this_process(), prefix).map_err(invalid)?;
        Ok(Self {
            registry: settings.registry,
            scopes: settings.scopes,
            min_age: MinAge(min_age),
            upstream: Upstream::new(settings.connection).map_err(invalid)?,
            listings: Listings::default(),
        })
    }

    /// Where npm gets a version's tarball.
    pub fn tarball(name: &str, version: &str) -> String {
        format!("{}/{name}/-/{version}.tgz", base_url())
    }

    async fn fetch(&self, name: &str) -> Result<Listing, Failure> {
        let scope = name.split('/').next().unwrap_or_default();
        let registry = self.scopes.get(scope).unwrap_or(&self.registry);
        let mut url = registry.clone();
        url.set_path(&format!(
            "{}/{}",
            registry.path().trim_end_matches('/'),
            name.replace('/', "%2f")
        ));
        // Only the full document has the upload times.
        let Some((from, body)) = self.upstream.page(&url, "application/json").await? else {
            return Ok(Listing::default());
        };
        let document: Document =
            serde_json::from_slice(&body).map_err(|error| unreachable(&url, &error.to_string()))?;

        let mut listing = Listing::default();
        let mut versions = Offers::new();
        for (version, manifest) in &document.versions {
            let small = Some(manifest.get()).filter(|text| text.len() <= MAX_MANIFEST);
            let manifest = small.and_then(|text| serde_json::from_str(text).ok());
            let manifest: &Value = &manifest.unwrap_or_default();
            let tarball = manifest["dist"]["tarball"]
                .as_str()
                .and_then(|tarball| from.join(tarball).ok());
            let Some(url) = tarball.filter(|url| url.scheme().starts_with("http")) else {
                continue;
            };
            let uploaded = upload_time(
                document
                    .time
                    .get(version)
                    .and_then(|time| string(time))
                    .as_deref(),
            );
            let reason = judge_dependencies(manifest).or(self.min_age.judge(uploaded));
            if let Some(reason) = reason {
                listing.withheld.push((version.clone(), reason));
                continue;
            }
            let offered = to_raw_value(&offer(name, version, manifest));
            versions.insert(version, offered.expect("it was JSON"));
            let file = File {
                url: through(registry, url),
                version: version.clone(),
                size: 0,
                uploaded,
            };
            listing.files.insert(format!("{version}.tgz"), file);
        }
        listing.check_dated(name, registry)?;
        let page = Page {
            name,
            tags: tags(&document, &versions),
            versions,
        };
        listing.page = serde_json::to_vec(&page)
            .expect("its keys are strings")
            .into();
        Ok(listing)
    }
}

impl Index for NodeIndex {
    const CONTENT_TYPE: &str = "application/json";

    async fn listing(&self, name: &str) -> Result<Arc<Listing>, Failure> {
        if !is_node_name(name) {
            return Ok(Arc::default());
        }
        self.listings.get(name, self.fetch(name)).await
    }

    fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    fn explain(&self, error: &str) -> String {
        self.listings.explain(error, self.min_age)
    }
}

/// A mirror may leave the public registry's URLs in its documents. npm takes those from the mirror too.
fn through(registry: &Url, tarball: Url) -> Url {
    if tarball.host_str() != Some("registry.npmjs.org") {
        return tarball;
    }
    let mut url = registry.clone();
    url.set_path(&[registry.path().trim_end_matches('/'), tarball.path()].concat());
    url
}

fn judge_dependencies(manifest: &Value) -> Option<Withheld> {
    let mut all = DEPENDENCIES
        .iter()
        .filter_map(|key| manifest[key].as_object())
        .flatten();
    let is_outside =
        all.any(|(name, range)| !is_node_name(name) || !range.as_str().is_some_and(is_node_range));
    is_outside.then_some(Withheld::OutsideDependency)
}

fn offer(name: &str, version: &str, manifest: &Value) -> Value {
    let scripts = ["preinstall", "install", "postinstall"];
    let has_script = manifest["hasInstallScript"] == true
        || scripts
            .iter()
            .any(|script| manifest["scripts"][script].is_string());
    let mut offered = json!({
        "name": name,
        "version": version,
        "hasInstallScript": has_script,
        "dist": {
            "tarball": NodeIndex::tarball(name, version),
            "integrity": manifest["dist"]["integrity"],
            "shasum": manifest["dist"]["shasum"],
        },
    });
    let dependencies = DEPENDENCIES
        .into_iter()
        .filter(|key| manifest[key].is_object());
    for key in dependencies.chain(FIELDS) {
        if let Some(value) = manifest.get(key) {
            offered[key] = value.clone();
        }
    }
    offered
}

/// Each tag, moved back to the newest version on offer if its own is withheld.
fn tags<'a>(document: &'a Document, versions: &Offers) -> BTreeMap<&'a str, String> {
    let offered: Vec<Version> = versions
        .keys()
        .filter_map(|version| version.parse().ok())
        .collect();
    let move_back = |(tag, version): (&'a String, &&RawValue)| {
        let tagged: Version = string(version)?.parse().ok()?;
        let fits = |version: &&Version| {
            **version <= tagged && (version.pre.is_empty() || !tagged.pre.is_empty())
        };
        Some((tag.as_str(), offered.iter().filter(fits).max()?.to_string()))
    };
    document.tags.iter().filter_map(move_back).collect()
}

fn string(json: &RawValue) -> Option<String> {
    serde_json::from_str(json.get()).ok()
}
