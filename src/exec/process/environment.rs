//! The environment variables that a program sees.

use std::collections::BTreeMap;
use std::ffi::OsString;

use sandbox_runner::Level;

use super::view::{Layout, rebase_list};
use crate::base::limits::Limit;
use crate::base::names::{Argument, Variable};
use crate::policy::granted::Granted;

pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin";
/// One library's thread pool should take at most the `processes` limit divided by this.
const THREAD_POOL_DIVISOR: u64 = 8;
/// Bun's engine would reserve 1 GiB for compiled code, which leaves its heap no address space under the default limits.
const JIT_RESERVATION: u64 = 128 << 20;
const GIT_CONFIG: &str = "/run/skill/gitconfig";
const JAVA: &str = "JAVA_TOOL_OPTIONS";

type Variables = BTreeMap<&'static str, String>;

/// Builds the environment from these sources, of which a later one overrides an earlier one: the defaults, the
/// manifest's constants, the variables that the operator granted, and the runtimes.
pub fn environment(
    granted: &Granted,
    layout: &Layout,
    constants: &BTreeMap<Variable, Argument>,
    root: &str,
) -> BTreeMap<OsString, OsString> {
    let [home, tmp] = [layout.home, layout.tmp].map(|path| [root, path].concat());
    let defaults = [
        ("PATH", PATH),
        ("HOME", &home),
        ("TMPDIR", &tmp),
        ("USER", "skill"),
        ("LOGNAME", "skill"),
        ("LANG", "C.UTF-8"),
    ];
    let mut env = BTreeMap::<OsString, OsString>::from(
        defaults.map(|(name, value)| (name.into(), value.into())),
    );
    let cores = rustix::thread::sched_getaffinity(None).map_or(u32::MAX, |set| set.count());
    let mut variables = sizing_variables(granted, cores.into());
    if granted.has_proxy() {
        add_proxy_variables(&mut variables, granted);
    }
    if !root.is_empty() {
        add_no_namespace_variables(&mut variables, root, &home, &tmp);
        // At `weak` a skill can write to its own folder, and a published one would then count as damaged.
        if granted.min_level == Level::Weak {
            variables.insert("PYTHONDONTWRITEBYTECODE", "1".into());
        }
    }
    env.extend(
        variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    env.extend(
        layout
            .workspace
            .iter()
            .flat_map(|mount| mount.variables(root)),
    );
    env.extend(
        constants
            .iter()
            .map(|(name, value)| (name.0.clone().into(), rebase_list(root, &value.0).into())),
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
    if let Some(packages) = &granted.packages {
        packages.activate(&mut env, root);
    }
    env
}

/// Variables that fit heaps and thread pools to the skill's limits. Runtimes would otherwise size them by the host's
/// memory and cores.
fn sizing_variables(granted: &Granted, cores: u64) -> Variables {
    let heap_mib = (granted.limits.amount(Limit::Memory) >> 20) / 2;
    let mut java = format!("-Xmx{heap_mib}m");
    let mut variables = Variables::new();
    let threads = (granted.limits.amount(Limit::Processes) / THREAD_POOL_DIVISOR).max(1);
    if cores > threads {
        java += &format!(" -XX:ActiveProcessorCount={threads}");
        let pools = [
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
            "GOMAXPROCS",
            "RAYON_NUM_THREADS",
        ];
        variables.extend(pools.map(|name| (name, threads.to_string())));
    }
    variables.insert(JAVA, java);
    variables.insert("JSC_jitMemoryReservationSize", JIT_RESERVATION.to_string());
    variables
}

fn add_proxy_variables(variables: &mut Variables, granted: &Granted) {
    let address = sandbox_runner::egress_address(0);
    // Loopback bypasses the proxy so that the skill can reach its own servers, unless it was granted the host's
    // loopback.
    let no_proxy = if granted.hosts.include_loopback() {
        ""
    } else {
        "localhost,127.0.0.1,::1"
    };
    variables.extend(
        ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
            .map(|name| (name, format!("http://{address}"))),
    );
    variables.extend(["NO_PROXY", "no_proxy"].map(|name| (name, no_proxy.into())));
    variables.insert("NODE_USE_ENV_PROXY", "1".into());
    let java = variables.entry(JAVA).or_default();
    for scheme in ["http", "https"] {
        *java += &format!(
            " -D{scheme}.proxyHost={} -D{scheme}.proxyPort={}",
            address.ip(),
            address.port()
        );
    }
    *java += &format!(" -Dhttp.nonProxyHosts={}", no_proxy.replace(',', "|"));
}

/// Without namespaces, some programs need extra settings: Java ignores `HOME` and `TMPDIR`, and git fails on a system
/// file that it can see but not open.
fn add_no_namespace_variables(variables: &mut Variables, root: &str, home: &str, tmp: &str) {
    *variables.entry(JAVA).or_default() +=
        &format!(" -XX:-UsePerfData -Djava.io.tmpdir={tmp} -Duser.home={home}");
    variables.insert("GIT_ATTR_NOSYSTEM", "1".into());
    variables.insert("GIT_CONFIG_SYSTEM", [root, GIT_CONFIG].concat());
}

/// The files that these variables point to. They are written for each call.
pub fn files(root: &str) -> Vec<(OsString, Vec<u8>)> {
    if root.is_empty() {
        return Vec::new();
    }
    // When the operator is root, granted folders belong to another user than the program's, and git would refuse them.
    let git_config = b"[safe]\ndirectory = *\n";
    vec![([root, GIT_CONFIG].concat().into(), git_config.into())]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Grants;

    #[test]
    fn thread_pools_are_capped_only_on_a_large_host() {
        let granted = Grants::new().decide_without_manifest().unwrap();
        let threads = |cores| {
            sizing_variables(&granted, cores)
                .into_iter()
                .find(|(name, _)| *name == "OPENBLAS_NUM_THREADS")
        };
        assert_eq!(threads(16), None);
        assert_eq!(threads(192).unwrap().1, "16");
    }
}
