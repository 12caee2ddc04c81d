//! What this host offers. Each promise is tried wherever it is made, and the other tests say why not.

use std::env;
use std::io::{self, Write};
use std::process::Command;
use std::sync::LazyLock;

use sandbox::Grants;
use serde_json::Value;

use super::BINARY;

/// What a test can need. `namespaces_or_landlock` is any level above `weak`, `vm` is a virtual machine that `.ci/vm`
/// started, and `sqlite` is the store unless `TEST_STORE` names a PostgreSQL server.
pub const LAYERS: [&str; 7] = [
    "namespaces",
    "landlock",
    "namespaces_or_landlock",
    "cgroup",
    "root",
    "vm",
    "sqlite",
];

static ISOLATION: LazyLock<Value> = LazyLock::new(|| {
    let home = tempfile::tempdir().unwrap();
    let doctor = Command::new(BINARY)
        .args(["doctor", "--json"])
        .env("SANDBOX_HOME", home.path())
        .output();
    let report: Value = serde_json::from_slice(&doctor.unwrap().stdout).unwrap();
    assert!(report["isolation"].is_object(), "{report}");
    report["isolation"].clone()
});

pub fn has(layer: &str) -> bool {
    assert!(LAYERS.contains(&layer));
    match layer {
        "namespaces_or_landlock" => ISOLATION["level"] != "weak",
        // Not the root of a user namespace that maps only one id.
        "root" => {
            let ids = std::fs::read_to_string("/proc/self/uid_map").unwrap();
            nix::unistd::geteuid().is_root() && ids.split_whitespace().nth(2) != Some("1")
        }
        "sqlite" => env::var_os("TEST_STORE").is_none(),
        "vm" => env::var_os("TEST_IN_VM").is_some(),
        layer => ISOLATION["layers"]
            .as_array()
            .unwrap()
            .contains(&layer.into()),
    }
}

/// The layers that CI means this host to lack. Elsewhere it may lack any.
pub fn may_lack() -> Option<Vec<String>> {
    let declared = env::var("TEST_HOST_LACKS")
        .ok()
        .or(env::var_os("CI").map(|_| String::new()))?;
    Some(declared.split_whitespace().map(String::from).collect())
}

/// Says so if the host lacks `layer`. In CI that is a failure, unless it was meant.
pub fn lacks(layer: &str) -> bool {
    if has(layer) {
        return false;
    }
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(
        may_lack().is_none_or(|meant| meant.iter().any(|meant| meant == layer)),
        "{test} needs {layer}"
    );
    // Not with `eprintln!`, whose output the test harness hides.
    let _ = writeln!(
        io::stderr(),
        "not run: {test} needs {layer}, which this host lacks"
    );
    true
}

/// Ends a test on a host that lacks one of these layers.
macro_rules! needs {
    ($($layer:literal),+) => {
        if $($crate::support::layers::lacks($layer))||+ {
            return;
        }
    };
}
pub(crate) use needs;

/// The least that lets a skill run here.
pub fn grants() -> Grants {
    if has("namespaces_or_landlock") {
        Grants::new()
    } else {
        Grants::new().allow_weak_isolation()
    }
}

/// Whether root can grant only files that the user `nobody` owns. That is so at `weak`, and on the tmpfs of Linux 6.1,
/// which has no idmapped mounts.
pub fn root_cannot_idmap() -> bool {
    has("root") && (!has("namespaces_or_landlock") || (has("vm") && has("namespaces")))
}
