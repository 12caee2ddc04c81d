//! Whatever turns text into vectors here: the operator's endpoint, or the model that was set up.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::admin::AdminSession;
use crate::base::http::client_builder;
use crate::base::mask::Mask;
use crate::base::{sync, text};
use crate::config::Config;
use crate::config::search::Search;

/// In the state folder.
pub const FOLDER: &str = "model";
/// In that: its [`Label`].
pub const LABEL: &str = "label.json";
const QUERY_WAIT: Duration = Duration::from_secs(5);
const BATCH_WAIT: Duration = Duration::from_secs(60);
/// Twice what a batch of vectors with 8,192 numbers takes.
const MAX_ANSWER: usize = 32 << 20;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Label {
    pub name: String,
    /// It changes with whatever would change a vector.
    pub digest: String,
}

/// Some models are told which a text is.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Query,
    Document,
}

pub enum Embedder {
    Endpoint(reqwest::Client),
    #[cfg(feature = "model")]
    Own(Box<sandbox_model::Model>),
}

/// Why there are no vectors.
pub enum Trouble {
    /// An endpoint will not take these texts, and may take others.
    Refused(String),
    Down(String),
}

impl From<String> for Trouble {
    fn from(why: String) -> Self {
        Self::Down(why)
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

impl Label {
    /// Of the one that is to be used now, if any.
    pub fn find(session: &AdminSession, config: &Config) -> Result<Option<Self>, String> {
        if let Some(Search { url, model, .. }) = &config.search {
            return Ok(Some(Self {
                name: model.clone(),
                digest: hex::encode(Sha256::digest(format!("{url} {model}"))),
            }));
        }
        match std::fs::read(session.store.folder().join(FOLDER).join(LABEL)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            read => read
                .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
                .map_err(|error| format!("cannot read the model's {LABEL}: {error}")),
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
                .map_err(|error| text::cause(&error)),
            #[cfg(feature = "model")]
            None => sandbox_model::Model::load(&session.store.folder().join(FOLDER))
                .map(|model| Self::Own(model.into())),
            #[cfg(not(feature = "model"))]
            None => Err(super::NO_MODEL.into()),
        }
    }

    /// A vector of length 1 for each of `texts`.
    pub fn embed(
        &self,
        texts: &[&str],
        side: Side,
        config: &Config,
    ) -> Result<Vec<Vec<f32>>, Trouble> {
        let mut vectors = match self {
            Self::Endpoint(client) => ask(client, texts, side, config)?,
            #[cfg(feature = "model")]
            Self::Own(model) => texts
                .iter()
                .map(|text| match side {
                    Side::Query => model.embed_query(text),
                    Side::Document => model.embed_document(text),
                })
                .collect::<Result<_, String>>()?,
        };
        if vectors
            .iter()
            .any(|vector| vector.is_empty() || !dot(vector, vector).is_finite())
        {
            return Err(Trouble::Down(
                "an embedding is empty, or is not a number".into(),
            ));
        }
        vectors.iter_mut().for_each(|vector| normalize(vector));
        Ok(vectors)
    }
}

/// No error quotes anything that could hold its key.
fn ask(
    client: &reqwest::Client,
    texts: &[&str],
    side: Side,
    config: &Config,
) -> Result<Vec<Vec<f32>>, Trouble> {
    let said = |what: &str| format!("the embeddings endpoint {what}");
    let search = config
        .search
        .as_ref()
        .ok_or_else(|| said("is no longer configured"))?;
    let mut url = search.url.clone();
    url.set_path(&format!(
        "{}/embeddings",
        search
            .url
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/embeddings")
    ));
    let request = client.post(url).timeout(if side == Side::Query {
        QUERY_WAIT
    } else {
        BATCH_WAIT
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
            let body = reqwest::Body::from(request.send().await?.error_for_status()?);
            Ok::<_, reqwest::Error>(Limited::new(body, MAX_ANSWER).collect().await)
        });

    let body = body.map_err(|error| {
        let is_refusal = error
            .status()
            .is_some_and(|status| [400, 413, 422].contains(&status.as_u16()));
        (if is_refusal {
            Trouble::Refused
        } else {
            Trouble::Down
        })(said(&format!(
            "failed: {}",
            text::cause(&error.without_url())
        )))
    })?;
    let body = body.map_err(|error| said(&format!("failed: {}", text::cause(&*error))))?;
    let Embeddings { mut data } = serde_json::from_slice(&body.to_bytes())
        .map_err(|_| said("did not answer with embeddings"))?;
    data.sort_by_key(|one| one.index);
    if data.len() != texts.len() {
        return Err(said(&format!(
            "gave {} embeddings for {} texts",
            data.len(),
            texts.len()
        ))
        .into());
    }
    Ok(data.into_iter().map(|one| one.embedding).collect())
}

impl Trouble {
    pub fn why(self) -> String {
        let (Self::Refused(why) | Self::Down(why)) = self;
        why
    }
}

pub fn normalize(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|number| *number /= length);
}

/// In four sums, as each addition to a single one would wait for the last.
pub fn dot(one: &[f32], other: &[f32]) -> f32 {
    let ((one, rest), (other, other_rest)) = (one.as_chunks::<4>(), other.as_chunks::<4>());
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
