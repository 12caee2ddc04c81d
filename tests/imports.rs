//! Imports point one way: a module uses only the layers below it, no file imports through its crate's root, and no files
//! import each other in a cycle.
//!
//! An import is a `use`, or a path in the code. It counts against the file that defines the item, whatever re-exports lie
//! between. Unit tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

/// The modules of `src/`, lowest first. docs/architecture.md says what each is for.
const LAYERS: [&str; 22] = [
    "base",
    "result",
    "schema",
    "manifest",
    "policy",
    "config",
    "store",
    "broker",
    "flow",
    "workspace",
    "exec",
    "packages",
    "registry",
    "pipeline",
    "author",
    "bundle",
    "admin",
    "search",
    "oci",
    "install",
    "serve",
    "cli",
];

/// A path such as `store::audit`, from the crate's root.
type ModulePath = Vec<String>;

/// One file.
#[derive(Default)]
struct Module {
    /// What each `use` brings into scope, with its path as it is written.
    names: BTreeMap<String, Vec<String>>,
    /// Every path that the file writes, in a `use` or in its code.
    paths: Vec<Vec<String>>,
}

struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn read(folder: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let files = walkdir::WalkDir::new(&folder)
            .into_iter()
            .map(|entry| entry.unwrap().into_path());
        let files = files.filter(|path| path.extension().is_some_and(|ending| ending == "rs"));
        Self::parse(files.map(|path| {
            let name = path
                .strip_prefix(&folder)
                .unwrap()
                .to_str()
                .unwrap()
                .to_owned();
            (name, std::fs::read_to_string(path).unwrap())
        }))
    }

    fn parse(files: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Self {
        let mut modules = BTreeMap::new();
        for (name, text) in files {
            let name = name.as_ref().trim_end_matches(".rs");
            if name == "main" || name.ends_with("/tests") {
                continue;
            }
            let path = name
                .split('/')
                .filter(|part| !["lib", "mod"].contains(part));
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(text.as_ref()).unwrap());
            modules.insert(path.map(String::from).collect(), module);
        }
        Self(modules)
    }

    /// The modules that a path goes through to reach an item: first the one that it names, and last the one that defines
    /// the item. It is empty for a path to a whole module, a local name or another crate.
    fn route(&self, from: &ModulePath, path: &[String]) -> Vec<ModulePath> {
        let mut module = from.clone();
        for (index, name) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ => {
                    let mut route = Vec::from_iter((index > 0).then(|| module.clone()));
                    if let Some(used) = self.0[&module]
                        .names
                        .get(name)
                        .filter(|used| used[0] != *name)
                    {
                        route.extend(self.route(&module, &[used, &path[index + 1..]].concat()));
                    }
                    return route;
                }
            }
        }
        Vec::new()
    }

    /// What breaks the rules. `layers` are the crate's top modules, lowest first, if it has an order.
    fn mistakes(&self, layers: &[&str]) -> BTreeSet<String> {
        let rank = |module: &ModulePath| {
            layers
                .iter()
                .position(|layer| Some(*layer) == module.first().map(|top| &**top))
        };
        let mut mistakes = BTreeSet::new();
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, module) in self.0.iter().filter(|(from, _)| !from.is_empty()) {
            let name = from.join("::");
            if !layers.is_empty() && rank(from).is_none() {
                mistakes.insert(format!("{name} is in no layer"));
            }
            for path in &module.paths {
                let route = self.route(from, path);
                if route.iter().any(Vec::is_empty) {
                    mistakes.insert(format!(
                        "{name} imports {} through the crate's root",
                        path.join("::")
                    ));
                } else if route.iter().any(|to| rank(to) > rank(from)) {
                    mistakes.insert(format!(
                        "{name} imports {} from a higher layer",
                        path.join("::")
                    ));
                }
                if let Some(to) = route.last().filter(|to| *to != from) {
                    imports
                        .entry(name.clone())
                        .or_default()
                        .insert(to.join("::"));
                }
            }
        }
        mistakes.extend(imports.keys().filter_map(|start| cycle(&imports, start)));
        mistakes
    }
}

/// The shortest way from `start` back to itself, if there is one.
fn cycle(imports: &BTreeMap<String, BTreeSet<String>>, start: &str) -> Option<String> {
    let mut ways = std::collections::VecDeque::from([vec![start]]);
    let mut seen = BTreeSet::new();
    while let Some(way) = ways.pop_front() {
        for next in imports.get(*way.last()?).into_iter().flatten() {
            if next == start {
                return Some(format!("a cycle: {} -> {start}", way.join(" -> ")));
            } else if seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

impl Module {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        let (last, name) = match tree {
            UseTree::Path(part) => {
                path.push(part.ident.to_string());
                return self.add_use(path, &part.tree);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
            UseTree::Glob(_) => ("*".into(), None),
        };
        if last != "self" {
            path.push(last);
        }
        self.names.insert(
            name.unwrap_or_else(|| path[path.len() - 1].clone()),
            path.clone(),
        );
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.attrs.iter().any(is_cfg_test) => {}
            Item::Use(import) => self.add_use(Vec::new(), &import.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(
                path.segments
                    .iter()
                    .map(|part| part.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    /// `pub(in crate::store)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    /// A macro's arguments are not parsed, so their paths are found in the text.
    fn visit_macro(&mut self, call: &syn::Macro) {
        static PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+( ?:: ?\w+)+").unwrap());
        for path in PATH.find_iter(&call.tokens.to_string()) {
            self.paths.push(
                path.as_str()
                    .split("::")
                    .map(|part| part.trim().into())
                    .collect(),
            );
        }
        visit::visit_macro(self, call);
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute
            .parse_args::<syn::Ident>()
            .is_ok_and(|name| name == "test")
}

fn assert_none(mistakes: BTreeSet<String>) {
    assert!(
        mistakes.is_empty(),
        "\n{}",
        Vec::from_iter(mistakes).join("\n")
    );
}

#[test]
fn the_supervisors_imports_point_down_its_layers() {
    let source = Crate::read("src");
    for layer in LAYERS {
        assert!(
            source.0.contains_key(&vec![layer.into()]),
            "src/ has no {layer}"
        );
    }
    assert_none(source.mistakes(&LAYERS));
}

#[test]
fn the_runners_imports_point_one_way() {
    let source = Crate::read("runner/src");
    assert!(source.0.len() > 1);
    assert_none(source.mistakes(&[]));
}

#[test]
fn each_kind_of_mistake_is_found() {
    let mistakes = |file: &str, text: &str| {
        let mut files = BTreeMap::from([
            ("lib.rs", "pub use low::Low;"),
            ("low/mod.rs", "pub use one::Low;"),
            ("low/one.rs", "pub struct Low;"),
            ("low/two.rs", "use super::Low; pub struct Two;"),
            ("high.rs", "use crate::low::Low; pub fn high() {}"),
        ]);
        files.insert(file, text);
        Vec::from_iter(Crate::parse(files).mistakes(&["low", "high"])).join("; ")
    };
    assert_eq!(mistakes("low/three.rs", "use super::{Low, two::Two};"), "");
    assert_eq!(
        mistakes(
            "low/two.rs",
            "#[cfg(test)] mod tests { use crate::high::high; }"
        ),
        ""
    );
    for upward in [
        "use crate::{high::high as up};",
        "use crate::high::*;",
        "use crate::high; fn f() { high::high() }",
        "fn f() { super::super::high::high() }",
        "fn f() { assert!(crate::high::high()) }",
    ] {
        let found = mistakes("low/two.rs", upward);
        assert!(found.ends_with("from a higher layer"), "{upward}: {found}");
    }
    assert_eq!(
        mistakes("high.rs", "use crate::Low;"),
        "high imports crate::Low through the crate's root"
    );
    assert!(
        mistakes("low/one.rs", "use super::two::Two;")
            .starts_with("a cycle: low::one -> low::two -> low::one")
    );
    assert_eq!(mistakes("stray.rs", ""), "stray is in no layer");
}
