//! Files that a caller sends inline in JSON. Each has a name and content, and never a host path.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use sandbox_runner::Input;
use serde_json::{Map, Value};

use super::name::{MAX_NAME, is_valid_name};
use super::paths;
use crate::base::text;
use crate::schema::Problem;

/// The maximum number of files and folders in one input.
pub const MAX_ENTRIES: usize = 1000;
const MAX_PATH: usize = 1024;
/// `size` and `sha256` are accepted and ignored, so that a file from one call's result can be the next call's input.
const KEYS: [&str; 7] = [
    "name",
    "text",
    "base64",
    "files",
    "executable",
    "size",
    "sha256",
];
const EXPECTED_FORMS: &str = r#"a file is {"name", "text"} or {"name", "base64"}, and a folder {"name", "files"}; only --file takes a path"#;

/// Everything that will be under `/in`.
#[derive(Default)]
pub struct Tree {
    pub inputs: Vec<Input>,
    taken: HashSet<PathBuf>,
}

impl Tree {
    /// Adds the file or folder `value`, which is at `pointer` in the input. Returns its name.
    pub fn add<'a>(
        &mut self,
        value: &'a Value,
        pointer: &str,
        parent: &Path,
    ) -> Result<&'a str, Problem> {
        let problem = |reason: &str| Problem::new(pointer, reason);
        let fields = value.as_object().ok_or_else(|| problem(EXPECTED_FORMS))?;
        if let Some(key) = fields.keys().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(problem(&format!(
                "has the unknown key {:?}: {EXPECTED_FORMS}",
                text::shorten(key, 40)
            )));
        }
        let name = value["name"]
            .as_str()
            .ok_or_else(|| problem(EXPECTED_FORMS))?;
        let path = self
            .reserve(parent, name)
            .map_err(|reason| problem(&reason))?;
        self.inputs.push(Input {
            path: Path::new(paths::IN).join(&path),
            modified: None,
            content: content(fields).map_err(|reason| problem(&reason))?,
            executable: value["executable"] == true,
        });
        for (index, file) in value["files"].as_array().into_iter().flatten().enumerate() {
            self.add(file, &format!("{pointer}/files/{index}"), &path)?;
        }
        Ok(name)
    }

    /// Reserves `name` in `parent` and returns its path. Fails if the name is invalid, is taken, or exceeds a limit.
    pub fn reserve(&mut self, parent: &Path, name: &str) -> Result<PathBuf, String> {
        let path = parent.join(name);
        let shown = text::shorten(name, 60);
        if !is_valid_name(name) {
            Err(format!(
                "the name {shown:?} is not one path component of at most {MAX_NAME} bytes, with no control character"
            ))
        } else if path.as_os_str().len() > MAX_PATH {
            Err(format!("its path is longer than {MAX_PATH} bytes"))
        } else if self.taken.len() == MAX_ENTRIES {
            Err(format!(
                "there are more than {MAX_ENTRIES} files and folders"
            ))
        } else if !self.taken.insert(path.clone()) {
            Err(format!("two files in one folder have the name {shown:?}"))
        } else {
            Ok(path)
        }
    }
}

/// The bytes of a file, or `None` for a folder.
fn content(fields: &Map<String, Value>) -> Result<Option<Vec<u8>>, String> {
    match ["text", "base64", "files"].map(|key| fields.get(key).filter(|value| !value.is_null())) {
        [Some(Value::String(text)), None, None] => Ok(Some(text.as_bytes().into())),
        [None, Some(Value::String(encoded)), None] => {
            // The `base64` command breaks its lines.
            let decoded = STANDARD_PAD_INDIFFERENT
                .decode(encoded.split_ascii_whitespace().collect::<String>());
            decoded
                .map(Some)
                .map_err(|error| format!("its base64 is not valid: {error}"))
        }
        [None, None, Some(Value::Array(_))] => Ok(None),
        _ => Err(EXPECTED_FORMS.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn no_names_lead_out_of_their_folder(outer in "[a./\0]{0,3}", inner in "[a./\0]{0,3}") {
            let mut tree = Tree::default();
            let folder = json!({"name": outer, "files": [{"name": inner, "text": ""}]});
            if tree.add(&folder, "", Path::new("")).is_ok() {
                let parts: Vec<_> = tree.inputs[1].path.components().skip(2).collect();
                prop_assert_eq!(parts, [&outer, &inner].map(|name| Component::Normal(name.as_ref())));
            }
        }
    }
}
