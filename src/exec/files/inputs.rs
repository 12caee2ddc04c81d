//! A call's input files: those in its JSON, and those that the operator names on the host.
//!
//! A file field has three forms. The schema sees what a caller writes, the program sees paths under
//! `/in`, and the hash sees content.

use std::fs;
use std::path::{Path, PathBuf};

use sandbox_runner::Input;
use serde_json::{Value, json};

use super::inline::{MAX_ENTRIES, Tree};
use super::{databases, digest, paths};
use crate::base::json::{Json, JsonRef, Key};
use crate::base::text;
use crate::exec::definition::Definition;
use crate::manifest::skill_toml::FileField;
use crate::result::{Code, Failure};
use crate::schema::{Problem, Shape};

/// The most values and keys in a file field, which bounds the tree that is built of it.
const MAX_NODES: usize = 20 * MAX_ENTRIES;

#[derive(Default)]
pub struct Files {
    fields: Vec<Field>,
    pub inline: Vec<Input>,
    /// The name under `/in` and the canonical path of each host file.
    pub host: Vec<(String, PathBuf)>,
}

/// A file field that has a value.
struct Field {
    key: String,
    names: Vec<String>,
    is_list: bool,
}

impl Field {
    fn value(&self, items: impl IntoIterator<Item = Value>) -> Value {
        let mut items = items.into_iter();
        if self.is_list {
            items.collect()
        } else {
            items.next().unwrap_or_default()
        }
    }

    fn paths(&self, root: &str) -> Value {
        self.value(
            self.names
                .iter()
                .map(|name| format!("{root}{}/{name}", paths::IN).into()),
        )
    }
}

/// Checks that each `--file` names a file field. If the document lacks that field, it is set to null so that the
/// schema's default is not filled in.
pub fn reserve_fields(
    skill: &Definition,
    host_files: &[(String, PathBuf)],
    document: &mut Json,
) -> Result<(), Failure> {
    let fields: Vec<_> = skill
        .manifest()
        .input
        .files
        .iter()
        .map(|field| field.0.as_str())
        .collect();
    for (key, _) in host_files {
        if !fields.contains(&key.as_str()) {
            let failure = Code::INVALID_INPUT
                .because(format!("{key:?} is not a file field of {}", skill.id()));
            return Err(failure.suggest(match fields.join(", ").as_str() {
                "" => "Its manifest has no input.files.".into(),
                fields => format!("Its file fields are: {fields}"),
            }));
        } else if !document.is_object() {
            return Err(Code::INVALID_INPUT.because("the input must be an object to take files"));
        } else if document.root().get(key).is_none() {
            document.set(key, Value::Null);
        }
    }
    Ok(())
}

impl Files {
    /// Collects the inline and host files, and rewrites each file field of `document` to the form that the schema
    /// validates.
    pub fn gather(
        skill: &Definition,
        host_files: &[(String, PathBuf)],
        document: &mut Json,
    ) -> Result<Self, Problem> {
        let mut files = Self::default();
        let mut tree = Tree::default();
        for FileField(key) in &skill.source.manifest.input.files {
            let attached: Vec<_> = host_files
                .iter()
                .filter(|(field, _)| field == key)
                .collect();
            let given = document.root().field(&Key::new(key));
            if given.is_some_and(|given| given.descendants().len() > MAX_NODES) {
                let reason = format!("is larger than {MAX_ENTRIES} files and folders can be");
                return Err(Problem::new(&format!("/{key}"), &reason));
            }
            let was_list = given.is_some_and(JsonRef::is_array);
            let mut items = match given.map(JsonRef::to_value) {
                None | Some(Value::Null) if attached.is_empty() => continue,
                None | Some(Value::Null) => Vec::new(),
                Some(Value::Array(items)) => items,
                Some(one) => vec![one],
            };
            let shape = Shape::of(skill.input.as_ref()).property(key);
            let is_list =
                was_list || items.len() + attached.len() > 1 || shape.prefers("array", "object");
            let shape = if is_list { shape.item() } else { shape };

            let mut names = Vec::new();
            for (index, item) in items.iter().enumerate() {
                let pointer = if was_list {
                    format!("/{key}/{index}")
                } else {
                    format!("/{key}")
                };
                names.push(tree.add(item, &pointer, Path::new(""))?.to_owned());
            }
            for (_, path) in attached {
                let problem = |reason| {
                    Problem::new(&format!("/{key}"), &format!("{}: {reason}", path.display()))
                };
                skill
                    .source
                    .folder
                    .check_not_redirected(path)
                    .map_err(problem)?;
                let (name, source) = locate(path).map_err(problem)?;
                tree.reserve(Path::new(""), &name).map_err(problem)?;
                items.push(placeholder(&name, &source, &shape));
                files.host.push((name.clone(), source));
                names.push(name);
            }

            let field = Field {
                key: key.clone(),
                names,
                is_list,
            };
            let wants_paths = shape.prefers("string", "object");
            document.set(
                key,
                if wants_paths {
                    field.paths("")
                } else {
                    field.value(items)
                },
            );
            files.fields.push(field);
        }
        files.inline = tree.inputs;
        Ok(files)
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Replaces each file field of `document` with the paths that the program sees, in a sandbox whose private folders
    /// are under `root`.
    pub fn put_paths(&self, document: &mut Json, root: &str) {
        for field in &self.fields {
            document.set(&field.key, field.paths(root));
        }
    }

    /// The hash of `document`, with each file replaced by the digest of its content.
    pub async fn hash(&self, skill: &Definition, document: &Json) -> Result<String, Failure> {
        if self.fields.is_empty() {
            return Ok(document.hash());
        }
        let hidden: Vec<_> = skill
            .hidden_folders
            .iter()
            .map(|path| paths::resolve(path))
            .collect();
        let mut document = document.clone();
        for field in &self.fields {
            let mut digests = Vec::new();
            let mut side_digests = Vec::new();
            for name in &field.names {
                let Some((_, source)) = self.host.iter().find(|(known, _)| known == name) else {
                    digests.push(digest::inline(name, &self.inline));
                    continue;
                };
                digests.push(digest::host(name, source, &hidden).await.map_err(|error| {
                    Code::INVALID_INPUT
                        .because(format!("cannot read {}: {error}", source.display()))
                })?);
                // A side file goes away when the database's last connection closes.
                for (suffix, path) in databases::side_files(source) {
                    side_digests
                        .extend(digest::host(&format!("{name}{suffix}"), &path, &hidden).await);
                }
            }
            let value = if side_digests.is_empty() {
                field.value(digests)
            } else {
                [digests, side_digests].concat().into()
            };
            document.set(&field.key, value);
        }
        Ok(document.hash())
    }
}

/// The name that `path` gets under `/in`, and its canonical form.
fn locate(path: &Path) -> Result<(String, PathBuf), String> {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err("it is neither a file nor a folder; save it to a file first".into());
    }
    let source = fs::canonicalize(path).map_err(|error| error.to_string())?;
    if source.parent().is_none() || source.starts_with("/proc") {
        return Err("the host's /proc is never shown to a skill".into());
    }
    let name = path.file_name().or(source.file_name()).unwrap_or_default();
    Ok((text::printable(&name.to_string_lossy()), source))
}

/// An empty inline file or folder, which represents a host file while the schema validates the input.
fn placeholder(name: &str, source: &Path, shape: &Shape) -> Value {
    if source.is_dir() {
        json!({"name": name, "files": []})
    } else if shape.provides("text")
        || (shape.names().contains("text") && !shape.names().contains("base64"))
    {
        json!({"name": name, "text": ""})
    } else {
        json!({"name": name, "base64": ""})
    }
}
