//! The variables that a program sees.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::view::{Layout, placed};
use crate::base::limits::Limit;
use crate::base::names::{Argument, Variable};
use crate::policy::granted::Granted;

pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin";
/// The share of its processes and threads that one library's thread pool should take.
const POOL_SHARE: u64 = 8;
const GIT_CONFIG: &str = "/run/skill/gitconfig";
const JAVA: &str = "JAVA_TOOL_OPTIONS";

type Hints = BTreeMap<&'static str, String>;

/// Later ones win: what any program expects, the manifest's constants, the operator's grants
/// and runtimes.
pub fn environment(
    granted: &Granted,
    layout: &Layout,
    constants: &BTreeMap<Variable, Argument>,
    root: &str,
) -> BTreeMap<OsString, OsString> {
    let [home, tmp] = [layout.home, layout.tmp].map(|path| [root, path].concat());
    let usual = [
        ("PATH", PATH),
        ("HOME", &home),
        ("TMPDIR", &tmp),
        ("USER", "skill"),
        ("LOGNAME", "skill"),
        ("LANG", "C.UTF-8"),
    ];
    let mut env = BTreeMap::<OsString, OsString>::from(
        usual.map(|(name, value)| (name.into(), value.into())),
    );
    let cores = rustix::thread::sched_getaffinity(None).map_or(u32::MAX, |set| set.count());
    let mut hints = hints(granted, cores.into());
    if granted.has_proxy() {
        through_proxy(&mut hints, granted);
    }
    if !root.is_empty() {
        without_namespaces(&mut hints, root, &home, &tmp);
    }
    env.extend(
        hints
            .into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    env.extend(
        constants
            .iter()
            .map(|(name, value)| (name.0.clone().into(), placed(root, &value.0).into())),
    );
    env.extend(
        granted
            .env
            .iter()
            .filter_map(|name| Some((name.0.clone().into(), std::env::var_os(&name.0)?))),
    );
    for runtime in granted.runtimes.iter().rev() {
        env.extend(
            runtime
                .env
                .iter()
                .map(|(name, value)| (name.into(), value.clone())),
        );
        let path = env.entry("PATH".into()).or_default();
        *path = [runtime.bin.as_os_str(), path].join(":".as_ref());
    }
    env
}

/// For runtimes that size themselves by the host, whose memory and cores are not theirs.
fn hints(granted: &Granted, cores: u64) -> Hints {
    let heap_mib = (granted.limits.amount(Limit::Memory) >> 20) / 2;
    let mut java = format!("-Xmx{heap_mib}m");
    let mut hints = Hints::new();
    let threads = (granted.limits.amount(Limit::Processes) / POOL_SHARE).max(1);
    if cores > threads {
        java += &format!(" -XX:ActiveProcessorCount={threads}");
        let pools = [
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
            "GOMAXPROCS",
            "RAYON_NUM_THREADS",
        ];
        hints.extend(pools.map(|name| (name, threads.to_string())));
    }
    hints.insert(JAVA, java);
    hints
}

fn through_proxy(hints: &mut Hints, granted: &Granted) {
    let address = sandbox_runner::egress_address(0);
    // The skill's own servers are on loopback, unless it was granted the host's.
    let direct = if granted.hosts.include_loopback() {
        ""
    } else {
        "localhost,127.0.0.1,::1"
    };
    hints.extend(
        ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
            .map(|name| (name, format!("http://{address}"))),
    );
    hints.extend(["NO_PROXY", "no_proxy"].map(|name| (name, direct.into())));
    hints.insert("NODE_USE_ENV_PROXY", "1".into());
    let java = hints.entry(JAVA).or_default();
    for scheme in ["http", "https"] {
        *java += &format!(
            " -D{scheme}.proxyHost={} -D{scheme}.proxyPort={}",
            address.ip(),
            address.port()
        );
    }
    *java += &format!(" -Dhttp.nonProxyHosts={}", direct.replace(',', "|"));
}

/// For programs that do not go by `HOME` and `TMPDIR`, or that fail on a file which they can see and
/// not open.
fn without_namespaces(hints: &mut Hints, root: &str, home: &str, tmp: &str) {
    *hints.entry(JAVA).or_default() +=
        &format!(" -XX:-UsePerfData -Djava.io.tmpdir={tmp} -Duser.home={home}");
    hints.insert("GIT_ATTR_NOSYSTEM", "1".into());
    hints.insert("GIT_CONFIG_SYSTEM", [root, GIT_CONFIG].concat());
}

/// The files that the variables name, to be written for each call.
pub fn files(root: &str) -> Vec<(OsString, Vec<u8>)> {
    // Root's grants belong to another user than the program's.
    let git = (
        [root, GIT_CONFIG].concat().into(),
        b"[safe]\ndirectory = *\n".into(),
    );
    Vec::from_iter((!root.is_empty()).then_some(git))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Grants;

    #[test]
    fn thread_pools_are_capped_only_on_a_large_host() {
        let granted = Grants::new().unasked().unwrap();
        let threads = |cores| {
            hints(&granted, cores)
                .into_iter()
                .find(|(name, _)| *name == "OPENBLAS_NUM_THREADS")
        };
        assert_eq!(threads(16), None);
        assert_eq!(threads(192).unwrap().1, "16");
    }
}
