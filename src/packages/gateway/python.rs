//! The simple API of a Python index (PEP 503 and 691), with only the wheels that one version of Python can use on Linux.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use percent_encoding::percent_decode_str;
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::listing::{File, Listing, Listings, MinAge, Withheld, upload_time};
use super::server::{Index, base_url};
use super::upstream::{Upstream, unreachable};
use crate::packages::requirement::{is_python_name, normalize};
use crate::packages::settings::{PythonSettings, Sources};
use crate::result::{Code, Failure};

const JSON: &str = "application/vnd.pypi.simple.v1+json";
const ACCEPT: &str = "application/vnd.pypi.simple.v1+json, text/html;q=0.1";

static ANCHOR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)<a\s(?:[^>"']|"[^"]*"|'[^']*')*>"#).expect("the pattern is constant")
});
static ATTRIBUTE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"([A-Za-z-]+)(?:\s*=\s*("[^"]*"|'[^']*'|[^\s>]+))?"#)
        .expect("the pattern is constant")
});

pub struct PythonIndex {
    /// As in `3.12`.
    python: String,
    indexes: Vec<Url>,
    find_links: Vec<Url>,
    min_age: MinAge,
    upstream: Upstream,
    listings: Listings,
}

/// A file as an index lists it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Entry {
    filename: String,
    url: String,
    hashes: BTreeMap<String, String>,
    requires_python: Option<String>,
    yanked: Value,
    core_metadata: Value,
    size: Option<u64>,
    upload_time: Option<String>,
}

#[derive(Deserialize)]
struct Page {
    files: Vec<Entry>,
}

impl PythonIndex {
    pub fn new(python: &str, min_age: std::time::Duration) -> Result<Self, Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let settings = PythonSettings::read(&Sources::of_this_process()).map_err(invalid)?;
        Ok(Self {
            python: python.into(),
            indexes: settings.indexes,
            find_links: settings.find_links,
            min_age: MinAge(min_age),
            upstream: Upstream::new(settings.connection).map_err(invalid)?,
            listings: Listings::default(),
        })
    }

    /// The size of this machine's wheel of a version that was resolved.
    pub fn size(&self, name: &str, version: &str) -> u64 {
        let listing = self.listings.fetched(name).unwrap_or_default();
        let wheels = listing.files.iter().filter(|(filename, file)| {
            file.version == version
                && (filename.contains(std::env::consts::ARCH) || filename.ends_with("-any.whl"))
        });
        wheels.map(|(_, file)| file.size).max().unwrap_or(0)
    }

    /// By how many whole years a version that was resolved is older than the project's last upload.
    pub fn years_behind(&self, name: &str, version: &str) -> Option<i64> {
        let listing = self.listings.fetched(name)?;
        let file = listing
            .files
            .values()
            .find(|file| file.version == version)?;
        Some(
            listing
                .last_upload?
                .duration_since(file.uploaded?)
                .as_hours()
                / (365 * 24),
        )
    }

    async fn fetch(&self, name: &str) -> Result<Listing, Failure> {
        let mut pages = Vec::new();
        for index in &self.indexes {
            let mut url = index.clone();
            url.set_path(&format!("{}/{name}/", index.path().trim_end_matches('/')));
            if let Some(page) = self.read(&url).await? {
                pages.push(page);
                break;
            }
        }
        for links in &self.find_links {
            pages.extend(self.read(links).await?);
        }

        let mut listing = Listing::default();
        let mut offered = Vec::new();
        let mut reasons: Vec<(String, Withheld)> = Vec::new();
        for (from, entries) in &pages {
            for entry in entries {
                let (Some(version), Ok(mut url)) =
                    (version_of(&entry.filename, name), from.join(&entry.url))
                else {
                    continue;
                };
                url.set_fragment(None);
                let uploaded = upload_time(entry.upload_time.as_deref());
                listing.last_upload = listing.last_upload.max(uploaded);
                // Only a folder of the operator's may list this machine's files, and those have no upload time.
                let is_local = url.scheme() == "file";
                let mut reason = judge_tags(&entry.filename, &self.python);
                if is_local && from.scheme() != "file" {
                    continue;
                } else if !is_local {
                    reason = reason.or(self.min_age.judge(uploaded));
                }
                match (
                    reason,
                    reasons.iter_mut().rfind(|(known, _)| known == version),
                ) {
                    (Some(reason), Some((_, closest))) => *closest = reason.max(*closest),
                    (Some(reason), None) => reasons.push((version.into(), reason)),
                    (None, _) if listing.files.contains_key(&entry.filename) => {}
                    (None, _) => {
                        offered.push(entry.offer(name));
                        let file = File {
                            url,
                            version: version.into(),
                            size: entry.size.unwrap_or(0),
                            uploaded,
                        };
                        listing.files.insert(entry.filename.clone(), file);
                    }
                }
            }
        }
        reasons.retain(|(version, _)| listing.files.values().all(|file| file.version != *version));
        listing.withheld = reasons;
        if let Some((from, _)) = pages.first() {
            listing.check_dated(name, from)?;
        }
        let page = json!({"meta": {"api-version": "1.0"}, "name": name, "files": offered});
        listing.page = page.to_string().into();
        Ok(listing)
    }

    /// The files that a page or a folder lists, and the URL that theirs are relative to.
    async fn read(&self, url: &Url) -> Result<Option<(Url, Vec<Entry>)>, Failure> {
        if url.scheme() == "file" {
            let entries = url.to_file_path().ok().and_then(|path| read_local(&path));
            return Ok(entries.map(|entries| (url.clone(), entries)));
        }
        let Some((from, body)) = self.upstream.page(url, ACCEPT).await? else {
            return Ok(None);
        };
        if !body.trim_ascii_start().starts_with(b"{") {
            return Ok(Some((from, read_html(&String::from_utf8_lossy(&body)))));
        }
        let page: Page =
            serde_json::from_slice(&body).map_err(|error| unreachable(url, &error.to_string()))?;
        Ok(Some((from, page.files)))
    }
}

impl Index for PythonIndex {
    const CONTENT_TYPE: &str = JSON;

    async fn listing(&self, name: &str) -> Result<Arc<Listing>, Failure> {
        if !is_python_name(name) {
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

impl Entry {
    fn offer(&self, name: &str) -> Value {
        let sha256 = self.hashes.get("sha256");
        json!({
            "filename": self.filename,
            "url": format!("{}/{name}/-/{}", base_url(), self.filename),
            "hashes": sha256.map_or(json!({}), |hash| json!({"sha256": hash})),
            "requires-python": self.requires_python,
            "yanked": self.yanked.is_string() || self.yanked == true,
            "core-metadata": self.core_metadata.is_object() || self.core_metadata == true,
        })
    }
}

/// The version in the name of one of the files of `project`.
fn version_of<'a>(filename: &'a str, project: &str) -> Option<&'a str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+!".contains(&byte);
    let (name, version) = match filename.strip_suffix(".whl") {
        Some(stem) => stem.split_once('-')?,
        None => filename
            .trim_end_matches(".tar.gz")
            .trim_end_matches(".zip")
            .rsplit_once('-')?,
    };
    let is_its_file = filename.bytes().all(is_plain) && normalize(name) == project;
    is_its_file.then(|| version.split('-').next())?
}

/// Whether a file is withheld for its kind. Wheels for every processor are kept, so that a lock has their hashes.
fn judge_tags(filename: &str, python: &str) -> Option<Withheld> {
    let tags = filename
        .strip_suffix(".whl")
        .map(|stem| stem.rsplit('-').take(3).collect::<Vec<_>>());
    let Some([platform, abi, interpreter]) = tags.as_deref() else {
        return Some(Withheld::NoWheel);
    };
    if !platform.contains("linux") && *platform != "any" {
        return Some(Withheld::NoWheel);
    }
    let own = format!("cp{}", python.replace('.', ""));
    let fits =
        |abi: &str| abi == own || abi == "abi3" || (abi == "none" && interpreter.contains('3'));
    (!abi.split('.').any(fits)).then_some(Withheld::OtherPython)
}

fn read_local(path: &Path) -> Option<Vec<Entry>> {
    if path.is_file() {
        return Some(read_html(&fs::read_to_string(path).ok()?));
    }
    let entries = fs::read_dir(path).ok()?.flatten().filter_map(|file| {
        Some(Entry {
            filename: file.file_name().into_string().ok()?,
            url: Url::from_file_path(file.path()).ok()?.into(),
            size: Some(fs::metadata(file.path()).ok()?.len()),
            ..Entry::default()
        })
    });
    Some(entries.collect())
}

fn read_html(page: &str) -> Vec<Entry> {
    let entities = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&#61;", "="),
        ("&#x3D;", "="),
        ("&#43;", "+"),
        ("&amp;", "&"),
    ];
    let read_anchor = |anchor: regex::Match| {
        let mut entry = Entry::default();
        for attribute in ATTRIBUTE.captures_iter(anchor.as_str()) {
            let written = attribute
                .get(2)
                .map_or("", |value| value.as_str().trim_matches(['"', '\'']));
            let value = entities
                .iter()
                .fold(written.to_owned(), |text, (entity, plain)| {
                    text.replace(entity, plain)
                });
            match attribute[1].to_lowercase().as_str() {
                "href" => entry.url = value,
                "data-requires-python" => entry.requires_python = Some(value),
                "data-yanked" => entry.yanked = true.into(),
                "data-core-metadata" => entry.core_metadata = (value != "false").into(),
                "data-upload-time" => entry.upload_time = Some(value),
                "data-size" => entry.size = value.parse().ok(),
                _ => {}
            }
        }
        let path = entry.url.split(['#', '?']).next().unwrap_or_default();
        let filename = path.rsplit('/').next().unwrap_or_default();
        entry.filename = percent_decode_str(filename).decode_utf8_lossy().into();
        if let Some((_, hash)) = entry.url.split_once("#sha256=") {
            entry.hashes.insert("sha256".into(), hash.into());
        }
        entry
    };
    ANCHOR.find_iter(page).map(read_anchor).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wheels_for_linux_and_this_python_are_offered() {
        let judge = |tags| judge_tags(&format!("a-1.0-{tags}.whl"), "3.11");
        for tags in [
            "py2.py3-none-any",
            "cp311-cp311-manylinux_2_28_aarch64",
            "1-cp38-abi3-linux_x86_64",
        ] {
            assert_eq!(judge(tags), None, "{tags}");
        }
        assert_eq!(
            judge("cp312-cp312-manylinux_2_28_x86_64"),
            Some(Withheld::OtherPython)
        );
        assert_eq!(judge("cp311-cp311-win_amd64"), Some(Withheld::NoWheel));
        assert_eq!(judge_tags("a-1.0.tar.gz", "3.11"), Some(Withheld::NoWheel));
    }

    #[test]
    fn a_page_in_html_is_read() {
        let page = "<A data-requires-python='>=3.8,&lt;4' HREF=\"../f/A_b-1.0%2Bcpu-py3-none-any.whl?x=1&amp;y#sha256=ab\" data-yanked>";
        let [entry] = &read_html(page)[..] else {
            panic!()
        };
        assert_eq!(version_of(&entry.filename, "a-b"), Some("1.0+cpu"));
        assert_eq!(version_of(&entry.filename, "a"), None);
        assert_eq!(entry.requires_python.as_deref(), Some(">=3.8,<4"));
        assert!(
            entry.yanked == true && entry.hashes["sha256"] == "ab" && entry.url.contains("1&y")
        );
    }
}
