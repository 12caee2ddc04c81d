//! The well-known packages, whose names cannot belong to a squatter.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::packages::requirement::normalize;

const KNOWN_PYTHON: &str = include_str!("known_imports.txt");
const KNOWN_NODE: &str = "ajv axios chalk cheerio commander csv-parse d3 date-fns dayjs docx dotenv exceljs fast-glob glob \
    js-yaml jszip lodash markdown-it marked minimist node-fetch papaparse pdf-lib pptxgenjs semver sharp uuid ws yaml yargs zod";

/// The projects that provide each well-known module. The first is the one to install.
pub static PROVIDERS: LazyLock<BTreeMap<&str, Vec<String>>> = LazyLock::new(|| {
    let lines = KNOWN_PYTHON.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.map(|line| line.split_once(' ').unwrap_or((line, line)));
    pairs
        .map(|(module, projects)| (module, projects.split(' ').map(normalize).collect()))
        .collect()
});

/// `name` is a Python project's as the index spells it, or `npm:` and a Node package's.
pub fn is_well_known(name: &str) -> bool {
    match name.strip_prefix("npm:") {
        Some(name) => KNOWN_NODE.split_whitespace().any(|known| known == name),
        None => PROVIDERS.values().flatten().any(|known| known == name),
    }
}
