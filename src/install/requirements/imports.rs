//! The packages that a skill imports without naming them. Only a well-known one is installed.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::commands::Instructions;
use super::known::{PROVIDERS, is_well_known};
use super::list::List;
use crate::author::import::Script;
use crate::author::import::python::Python;
use crate::packages::requirement::{is_node_name, normalize};

const STANDARD_PYTHON: &str = include_str!("standard_library.txt");
const STANDARD_NODE: &str = "assert async_hooks buffer child_process cluster console constants crypto dgram \
    diagnostics_channel dns domain events fs http http2 https inspector module net os path perf_hooks process punycode \
    querystring readline repl stream string_decoder timers tls tty url util v8 vm wasi worker_threads zlib";
/// The loader with which Node runs TypeScript.
const TYPESCRIPT_LOADER: &str = "npm:tsx";

static NODE_IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?m)(?:^(?:import|export|\})[^'"\n]*\bfrom|^import|\b(?:require|import)\() *['"]((?:@[\w.-]+/)?[\w.-]+)[/'"]"#;
    Regex::new(pattern).expect("the pattern is constant")
});

pub fn read(list: &mut List, scripts: &[&Script], instructions: &Instructions) {
    let parts = scripts.iter().flat_map(|script| script.path.iter());
    let own: BTreeSet<_> = parts
        .filter_map(|part| Some(part.to_str()?.trim_end_matches(".py")))
        .collect();
    let outside = |imports: &[String]| -> BTreeSet<String> {
        let tops = imports.iter().filter_map(|name| name.split('.').next());
        tops.filter(|top| !top.is_empty() && !top.starts_with('_') && !own.contains(top))
            .map(String::from)
            .collect()
    };
    let mut python = BTreeSet::new();
    for script in scripts {
        let extension = script
            .path
            .extension()
            .unwrap_or_default()
            .to_ascii_lowercase();
        match (&script.python, extension.to_str()) {
            (Some(read), _) => python.extend(outside(&read.imports)),
            (None, Some("ts" | "mts" | "cts")) => {
                list.add("TypeScript", TYPESCRIPT_LOADER);
                add_node_imports(list, &script.code);
            }
            (None, _) if script.interpreter[0] == "node" => add_node_imports(list, &script.code),
            (None, _) => {}
        }
    }
    let standard: BTreeSet<_> = STANDARD_PYTHON.split_whitespace().collect();
    for module in python {
        let is_standard = standard.contains(module.as_str());
        if !is_standard && !add_known(list, &module) && !list.has(&normalize(&module)) {
            list.suggest(&module);
        }
    }
    // A model writes its code after these examples.
    let examples = instructions
        .examples
        .iter()
        .filter(|example| !example.is_empty());
    let modules: BTreeSet<_> = examples
        .flat_map(|example| outside(&Python::read(example).imports))
        .collect();
    for module in modules {
        add_known(list, &module);
    }
}

/// Adds the project that provides `module`, unless the skill names one. Returns whether the module is well known.
fn add_known(list: &mut List, module: &str) -> bool {
    let Some(projects) = PROVIDERS.get(module) else {
        return false;
    };
    if !projects.iter().any(|project| list.has(project)) {
        list.add("an import", &projects[0]);
    }
    true
}

fn add_node_imports(list: &mut List, code: &str) {
    for found in NODE_IMPORT.captures_iter(code) {
        let is_standard = STANDARD_NODE.split(' ').any(|name| name == &found[1]);
        let written = format!("npm:{}", &found[1]);
        if !is_node_name(&found[1]) || is_standard || list.has(&written) {
            continue;
        } else if is_well_known(&written) {
            list.add("an import", &written);
        } else {
            list.suggest(&written);
        }
    }
}
