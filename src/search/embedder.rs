//! Turns text into vectors, with the operator's endpoint or with the local model that was set up.

use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::admin::AdminSession;
use crate::base::digest::sha256;
use crate::base::http::{client_builder, read_body};
use crate::base::mask::Mask;
use crate::base::{sync, text};
use crate::config::Config;
use crate::config::search::Search;

/// The local model's folder, in the state folder.
pub const FOLDER: &str = "model";
/// The file in [`FOLDER`] that holds the model's [`ModelInfo`].
pub const INFO_FILE: &str = "label.json";
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const BATCH_TIMEOUT: Duration = Duration::from_secs(60);
/// Twice what a batch of vectors with 8,192 numbers takes.
const MAX_RESPONSE_BYTES: usize = 32 << 20;
#[cfg(not(feature = "model"))]
pub const NO_MODEL: &str =
    "this build has no model feature; config.toml can name an embeddings endpoint";

/// Identifies a model. A local model's is stored in [`INFO_FILE`].
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(expecting = "struct Label")]
pub struct ModelInfo {
    #[serde(rename = "name")]
    pub name: String,
    /// Changes whenever the model's vectors would.
    #[serde(rename = "digest")]
    pub digest: String,
}

/// Some models embed queries and documents differently. The numbers are stored, in the keys of cached vectors.
#[derive(Clone, Copy, PartialEq)]
pub enum TextKind {
    Query = 0,
    Document = 1,
}

pub enum Embedder {
    Endpoint(reqwest::Client),
    #[cfg(feature = "model")]
    Local(Box<sandbox_model::Model>),
}

/// Why there are no vectors.
pub enum EmbedError {
    /// The endpoint will not take these texts, but may take others.
    Refused(String),
    Unavailable(String),
}

impl From<String> for EmbedError {
    fn from(why: String) -> Self {
        Self::Unavailable(why)
    }
}

#[derive(Deserialize)]
struct Embeddings {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl ModelInfo {
    /// The model to use now, if there is one. A configured endpoint comes before a local model.
    pub fn find(session: &AdminSession, config: &Config) -> Result<Option<Self>, String> {
        if let Some(Search { url, model, .. }) = &config.search {
            return Ok(Some(Self {
                name: model.clone(),
                digest: sha256(format!("{url} {model}")),
            }));
        }
        match std::fs::read(session.store.folder().join(FOLDER).join(INFO_FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            read => read
                .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
                .map_err(|error| format!("cannot read the model's {INFO_FILE}: {error}")),
        }
    }
}

impl Embedder {
    #[cfg_attr(
        not(feature = "model"),
        expect(unused_variables, reason = "only a model is in the state folder")
    )]
    pub fn open(session: &AdminSession, config: &Config) -> Result<Self, String> {
        match config.search {
            Some(_) => client_builder()
                .build()
                .map(Self::Endpoint)
                .map_err(|error| text::root_cause(&error)),
            #[cfg(feature = "model")]
            None => sandbox_model::Model::load(&session.store.folder().join(FOLDER))
                .map(|model| Self::Local(model.into())),
            #[cfg(not(feature = "model"))]
            None => Err(NO_MODEL.into()),
        }
    }

    /// A unit vector for each of `texts`.
    pub fn embed(
        &self,
        texts: &[&str],
        kind: TextKind,
        config: &Config,
    ) -> Result<Vec<Vec<f32>>, EmbedError> {
        let mut vectors = match self {
            Self::Endpoint(client) => call_endpoint(client, texts, kind, config)?,
            #[cfg(feature = "model")]
            Self::Local(model) => match kind {
                TextKind::Query => model.embed_queries(texts)?,
                TextKind::Document => model.embed_documents(texts)?,
            },
        };
        if vectors
            .iter()
            .any(|vector| vector.is_empty() || !dot(vector, vector).is_finite())
        {
            return Err(EmbedError::Unavailable(
                "an embedding is empty, or is not a number".into(),
            ));
        }
        vectors.iter_mut().for_each(|vector| normalize(vector));
        Ok(vectors)
    }
}

/// No error quotes anything that could hold the endpoint's API key.
fn call_endpoint(
    client: &reqwest::Client,
    texts: &[&str],
    kind: TextKind,
    config: &Config,
) -> Result<Vec<Vec<f32>>, EmbedError> {
    let describe = |what: &str| format!("the embeddings endpoint {what}");
    let search = config
        .search
        .as_ref()
        .ok_or_else(|| describe("is no longer configured"))?;
    let mut url = search.url.clone();
    url.set_path(&format!(
        "{}/embeddings",
        search
            .url
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/embeddings")
    ));
    let request = client.post(url).timeout(if kind == TextKind::Query {
        QUERY_TIMEOUT
    } else {
        BATCH_TIMEOUT
    });
    let mut request = request
        .header(CONTENT_TYPE, "application/json")
        .body(json!({"model": search.model, "input": texts}).to_string());
    for (name, value) in &search.headers {
        request = request.header(name, value.fill(&config.secrets, &mut Mask::default())?);
    }
    let body = sync::background()
        .map_err(|error| error.to_string())?
        .block_on(async {
            let response = request.send().await?.error_for_status()?;
            Ok::<_, reqwest::Error>(read_body(response, MAX_RESPONSE_BYTES).await)
        });

    let body = body.map_err(|error| {
        let is_refusal = error
            .status()
            .is_some_and(|status| [400, 413, 422].contains(&status.as_u16()));
        let message = describe(&format!(
            "failed: {}",
            text::root_cause(&error.without_url())
        ));
        if is_refusal {
            EmbedError::Refused(message)
        } else {
            EmbedError::Unavailable(message)
        }
    })?;
    let body = body.map_err(|error| describe(&format!("failed: {}", text::root_cause(&*error))))?;
    let Embeddings { mut data } =
        serde_json::from_slice(&body).map_err(|_| describe("did not answer with embeddings"))?;
    data.sort_by_key(|one| one.index);
    if data.len() != texts.len() {
        return Err(describe(&format!(
            "gave {} embeddings for {} texts",
            data.len(),
            texts.len()
        ))
        .into());
    }
    Ok(data.into_iter().map(|one| one.embedding).collect())
}

impl EmbedError {
    pub fn into_message(self) -> String {
        let (Self::Refused(why) | Self::Unavailable(why)) = self;
        why
    }
}

pub fn normalize(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|number| *number /= length);
}

/// The dot product. It keeps four sums, because each addition to a single sum would wait for the one before.
pub fn dot(one: &[f32], other: &[f32]) -> f32 {
    let (one, rest) = one.as_chunks::<4>();
    let (other, other_rest) = other.as_chunks::<4>();
    let mut sums = [
        rest.iter().zip(other_rest).map(|(x, y)| x * y).sum(),
        0.0,
        0.0,
        0.0,
    ];
    for (x, y) in one.iter().zip(other) {
        sums = [
            sums[0] + x[0] * y[0],
            sums[1] + x[1] * y[1],
            sums[2] + x[2] * y[2],
            sums[3] + x[3] * y[3],
        ];
    }
    sums.iter().sum()
}
