//! Installs a model in the state folder, from Hugging Face or from a folder. The old model stays until the new one is
//! complete and has loaded.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::ProgressBar;
use reqwest::{Client, StatusCode, redirect};
use sandbox_model::{CONFIG, Model, OPTIONAL, TOKENIZER, WEIGHTS};

use super::embedder::{FOLDER, INFO_FILE, ModelInfo};
use crate::admin::AdminSession;
use crate::base::digest::Hasher;
use crate::base::http::client_builder;
use crate::base::{json, progress, sync, text};
use crate::result::{Code, Failure};

pub const DEFAULT: &str = "sentence-transformers/all-MiniLM-L6-v2";
const HUB: &str = "https://huggingface.co";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest that the hub may be silent.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

type Error = Box<dyn std::error::Error + Send + Sync>;

/// `source` is a folder, or a model's name.
pub fn install(session: &AdminSession, source: &str) -> Result<(), Failure> {
    session.store.check()?;
    let done = replace_model(session.store.folder(), source);
    done.map_err(|error| {
        Code::INVALID_CONFIG.because(format!(
            "cannot set up {source}: {}",
            text::root_cause(&*error)
        ))
    })
}

fn replace_model(state: &Path, source: &str) -> Result<(), Error> {
    let is_folder = Path::new(source).is_dir() || source.starts_with(['/', '.']);
    let name = match source {
        _ if is_folder => fs::canonicalize(source)?
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        _ if source.contains('/') => source.to_owned(),
        _ => format!("sentence-transformers/{source}"),
    };
    // The lock allows one install at a time, so any draft that is here was left by an install that was killed.
    let lock_file = File::create(state.join("model.lock"))?;
    let draft = state.join("model.draft");
    lock_file.lock()?;
    let _ = fs::remove_dir_all(&draft);
    let filled = fill_draft(&draft, name.clone(), |file, to| {
        if is_folder {
            copy(&Path::new(source).join(file), to)
        } else {
            download(&name, file, to)
        }
    });
    let swapped = filled.and_then(|()| {
        let installed = state.join(FOLDER);
        fs::create_dir_all(&installed)?;
        Ok(rustix::fs::renameat_with(
            rustix::fs::CWD,
            &draft,
            rustix::fs::CWD,
            &installed,
            rustix::fs::RenameFlags::EXCHANGE,
        )?)
    });
    let _ = fs::remove_dir_all(&draft);
    swapped
}

/// Fetches the model's files into `draft`, and checks that the model runs. `fetch` returns false for a file that the
/// source lacks.
fn fill_draft(
    draft: &Path,
    name: String,
    fetch: impl Fn(&str, &Path) -> Result<bool, Error>,
) -> Result<(), Error> {
    let mut hasher = Hasher::default();
    for file in [CONFIG, TOKENIZER]
        .into_iter()
        .chain(OPTIONAL)
        .chain([WEIGHTS])
    {
        let path = draft.join(file);
        fs::create_dir_all(path.parent().unwrap_or(draft))?;
        match fetch(file, &path)? {
            false if OPTIONAL.contains(&file) => continue,
            false => return Err(format!("it has no {file}").into()),
            true => sandbox_model::check_kind(draft)?,
        };
        let content = File::open(&path)?;
        content.sync_all()?;
        hasher.add_file(content)?;
    }
    Model::load(draft)?.embed_queries(&["a first try"])?;
    let info = ModelInfo {
        name,
        digest: hasher.finish(),
    };
    Ok(fs::write(draft.join(INFO_FILE), json::to_string(&info))?)
}

fn copy(from: &Path, to: &Path) -> Result<bool, Error> {
    match fs::copy(from, to) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        copied => Ok(copied.map(|_| true)?),
    }
}

/// Returns false if the model has no such file. `HF_ENDPOINT` and `HF_TOKEN` mean what they do to Hugging Face's own
/// clients.
fn download(model: &str, file: &str, to: &Path) -> Result<bool, Error> {
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    if !model
        .split_once('/')
        .is_some_and(|(owner, name)| is_plain(owner) && is_plain(name))
    {
        return Err(format!("it is neither a folder nor a model's name, such as {DEFAULT}").into());
    }
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| HUB.into());
    let client: Client = client_builder()
        .redirect(redirect::Policy::default())
        .https_only(hub.starts_with("https:"))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .build()?;
    let mut request = client.get(format!(
        "{}/{model}/resolve/main/{file}",
        hub.trim_end_matches('/')
    ));
    if let Some(token) = std::env::var("HF_TOKEN")
        .ok()
        .filter(|token| !token.is_empty())
    {
        request = request.bearer_auth(token);
    }
    let to = to.to_owned();
    let file = file.to_owned();
    sync::background()?.block_on(async {
        let mut response = request.send().await?;
        match response.status() {
            StatusCode::NOT_FOUND => return Ok(false),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                return Err(
                    format!("the hub answers {status}; check the name, or set HF_TOKEN").into(),
                );
            }
            status if !status.is_success() => {
                return Err(format!("the hub answers {status}").into());
            }
            _ => {}
        }
        let bar: ProgressBar = progress::bytes(&file, response.content_length());
        let mut to = bar.wrap_write(File::create(to)?);
        while let Some(chunk) = response.chunk().await? {
            to.write_all(&chunk)?;
        }
        Ok(true)
    })
}
