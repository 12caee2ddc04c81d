//! What dpkg and ucf have on record about the files in `/etc` and the folders in `/var`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

/// dpkg replaces this file whenever a package changes.
pub const STATUS: &str = "var/lib/dpkg/status";
/// ucf installs the configuration files that a package generates, and keeps their checksums here.
pub const UCF_CHECKSUMS: &str = "var/lib/ucf/hashfile";
const UCF_OWNERS: &str = "var/lib/ucf/registry";
/// Where programs keep the data that their packages generate.
pub const DATA: [&str; 2] = ["var/lib", "var/spool"];
const INFO: &str = "var/lib/dpkg/info";

/// The records of the packages that have no service. Paths are relative to the root.
#[derive(Default)]
pub struct Records {
    /// The MD5 of each configuration file as its package installed it.
    pub checksums: HashMap<PathBuf, String>,
    /// The folders of data that only such packages use.
    pub data_folders: BTreeSet<PathBuf>,
    /// The files and folders in `/etc` that such packages list.
    pub listed: HashSet<PathBuf>,
    /// Those that the packages with a service list.
    pub of_services: HashSet<PathBuf>,
}

#[derive(Default)]
struct Packages {
    listed: HashSet<String>,
    with_service: HashSet<String>,
    /// These ask the operator questions, and may write the answers into the files that they generate.
    with_questions: HashSet<String>,
}

impl Records {
    /// A record that cannot be read vouches for nothing.
    pub fn read(root: &Path) -> Self {
        let mut records = Self::default();
        let packages = records.read_file_lists(&root.join(INFO));
        let is_program =
            |name: &str| packages.listed.contains(name) && !packages.with_service.contains(name);

        let status = read(&root.join(STATUS));
        let mut package = "";
        let mut field = "";
        for line in status.lines() {
            if let Some(name) = line.strip_prefix("Package: ") {
                package = name;
            }
            if !line.starts_with(' ') {
                field = line;
            } else if field == "Conffiles:"
                && is_program(package)
                && let [path, checksum] = Vec::from_iter(line.split_whitespace())[..]
            {
                records.add_checksum(path, checksum);
            }
        }

        let owners = read(&root.join(UCF_OWNERS));
        let owners: HashMap<_, _> = pairs(&owners).map(|(name, path)| (path, name)).collect();
        for (checksum, path) in pairs(&read(&root.join(UCF_CHECKSUMS))) {
            if let Some(&package) = owners.get(path)
                && is_program(package)
                && !packages.with_questions.contains(package)
            {
                records.add_checksum(path, checksum);
            }
        }
        records
    }

    fn add_checksum(&mut self, path: &str, checksum: &str) {
        self.checksums
            .insert(path.trim_start_matches('/').into(), checksum.into());
    }

    fn read_file_lists(&mut self, info: &Path) -> Packages {
        let mut packages = Packages::default();
        let mut data_of_services = Vec::new();
        for entry in fs::read_dir(info).into_iter().flatten().flatten() {
            let file_name = entry.file_name().to_string_lossy().into_owned();
            let Some((stem, kind)) = file_name.rsplit_once('.') else {
                continue;
            };
            // The name may be followed by an architecture.
            let package = stem.split_once(':').map_or(stem, |(name, _)| name);
            if kind == "config" {
                packages.with_questions.insert(package.into());
            } else if kind == "list" {
                let list = read(&entry.path());
                let data_folders = list.lines().filter_map(|path| {
                    let path = Path::new(path.strip_prefix('/')?);
                    DATA.contains(&path.parent()?.to_str()?)
                        .then(|| path.to_owned())
                });
                let in_etc = list.lines().filter(|path| path.starts_with("/etc/"));
                let in_etc = in_etc.map(|path| PathBuf::from(&path[1..]));
                if list.lines().any(is_service) {
                    self.of_services.extend(in_etc);
                    packages.with_service.insert(package.into());
                    data_of_services.extend(data_folders);
                } else if !list.is_empty() {
                    self.listed.extend(in_etc);
                    packages.listed.insert(package.into());
                    self.data_folders.extend(data_folders);
                }
            }
        }
        self.data_folders
            .retain(|folder| !data_of_services.contains(folder));
        packages
    }
}

fn is_service(path: &str) -> bool {
    path.starts_with("/etc/init.d/")
        || (path.ends_with(".service") && path.contains("/systemd/system/"))
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// The first word of each line, and the rest of it.
fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let split = text.lines().filter_map(|line| line.split_once([' ', '\t']));
    split.map(|(first, rest)| (first, rest.trim()))
}
