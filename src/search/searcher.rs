//! Answers a query, and sets up the model.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use schemars::JsonSchema;
use semver::Version;
use serde::Serialize;

use super::embedder::{EmbedError, Embedder, TextKind};
use super::index::{Index, IndexCache, ReadyModel, take_best};
#[cfg(feature = "model")]
use super::setup;
use crate::admin::AdminSession;
use crate::base::sync::lock;
use crate::config::Config;
use crate::result::{Code, Failure};

const MAX_QUERY_BYTES: usize = 4096;
const MAX_TOP: usize = 100;
/// How many hits a search returns by default, when the best is a sure match and when it is not.
const HITS_IF_SURE: usize = 5;
const HITS_IF_UNSURE: usize = 8;
/// Without a model, the best hit is sure if the second has at most this share of its score.
const MAX_RUNNER_UP_RATIO: f32 = 0.6;

/// Searches an index that follows the registry, the served folders and the model. Searches wait for each other only
/// while the index is being built.
pub struct Searcher {
    cache: Mutex<IndexCache>,
    /// Shows the progress of embedding new skills.
    bar: ProgressBar,
}

#[derive(Serialize, JsonSchema)]
pub struct Hit {
    pub skill_id: String,
    #[schemars(with = "String")]
    pub version: Version,
    /// From 0 to 1, relative to the other skills for this query.
    pub score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// What the skill cannot do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    /// `lexical`, or `semantic` if a model was used too.
    pub ranking: &'static str,
}

pub struct Found {
    pub hits: Vec<Hit>,
    pub ranking: &'static str,
    pub model: Option<String>,
    /// Whether the best hit is a sure match.
    pub is_sure: bool,
    /// Why the model was not used, if one is set up.
    pub warning: Option<String>,
    /// How long the query took to embed.
    pub embedding_time: Option<Duration>,
}

/// How near a model puts a query to each entry of the index.
struct QueryScores {
    cosines: Vec<Option<f32>>,
    /// The cosine from which a match is sure.
    sure_cosine: f32,
    model: String,
    embedding_time: Duration,
}

impl Searcher {
    pub fn new(bar: ProgressBar) -> Self {
        Self {
            cache: Mutex::default(),
            bar,
        }
    }

    /// `folders_edition` is a number that changes whenever the served folders do.
    pub fn search(
        &self,
        session: &AdminSession,
        folders_edition: u64,
        query: &str,
        top: Option<usize>,
    ) -> Result<Found, Failure> {
        if query.trim().is_empty() || query.len() > MAX_QUERY_BYTES {
            return Err(Code::BAD_REQUEST.because(format!(
                "a query must have 1 to {MAX_QUERY_BYTES} bytes, and not only spaces"
            )));
        } else if top.is_some_and(|top| !(1..=MAX_TOP).contains(&top)) {
            return Err(Code::BAD_REQUEST.because(format!("top must be from 1 to {MAX_TOP}")));
        }
        let config = session.supervisor.host.config()?;
        let mut cache = lock(&self.cache);
        let index = cache.refresh(session, folders_edition)?;
        let model = cache.model(session, &config, &self.bar);
        drop(cache);

        let scores = model.and_then(|model| {
            model
                .map(|model| self.score_query(model, query, &config))
                .transpose()
        });
        let (scores, warning) = match scores {
            Ok(scores) => (scores, None),
            Err(why) => (
                None,
                Some(format!(
                    "the ranking is lexical, as the model cannot be used: {why}"
                )),
            ),
        };
        let ranking = if scores.is_some() {
            "semantic"
        } else {
            "lexical"
        };
        let cosines = scores.as_ref().map(|scores| &scores.cosines[..]);
        let ranked = index.rank(&session.caller, &config, query, cosines);
        // It takes two hits to tell whether the first is sure.
        let count = top.unwrap_or(HITS_IF_UNSURE).max(2);
        let (mut hits, positions) = best_hits(session, &index, ranked, count, ranking)?;
        let is_sure = match (&scores, &hits[..]) {
            (_, []) => false,
            (Some(scores), _) => scores.cosines[positions[0]] >= Some(scores.sure_cosine),
            (None, [first, rest @ ..]) => rest
                .first()
                .is_none_or(|next| next.score <= first.score * f64::from(MAX_RUNNER_UP_RATIO)),
        };
        hits.truncate(top.unwrap_or(if is_sure {
            HITS_IF_SURE
        } else {
            HITS_IF_UNSURE
        }));
        let (model, embedding_time) = scores
            .map(|scores| (scores.model, scores.embedding_time))
            .unzip();
        Ok(Found {
            hits,
            ranking,
            model,
            is_sure,
            warning,
            embedding_time,
        })
    }

    /// Installs the model `source`, unless an endpoint is configured, and embeds every skill. Returns the model's name
    /// and the number of skills.
    pub fn set_up(
        &self,
        session: &AdminSession,
        source: Option<&str>,
    ) -> Result<(String, usize), Failure> {
        session.require_admin("set up search")?;
        let config = session.supervisor.host.config()?;
        let invalid = |message: String| Code::INVALID_CONFIG.because(message);
        match (&config.search, source) {
            (Some(_), Some(_)) => {
                return Err(invalid(
                    "config.toml has [search], whose endpoint would be used in place of this model"
                        .into(),
                ));
            }
            // The endpoint may have another model behind the same name by now, so drop the stored vectors if it
            // answers.
            (Some(_), None) => {
                let embedder = Embedder::open(session, &config).map_err(invalid)?;
                embedder
                    .embed(&["a first try"], TextKind::Query, &config)
                    .map_err(|error| invalid(error.into_message()))?;
                session.store.write(|tx| tx.remove_vectors(None))?;
            }
            #[cfg(feature = "model")]
            (None, source) => setup::install(session, source.unwrap_or(setup::DEFAULT))?,
            #[cfg(not(feature = "model"))]
            (None, _) => return Err(invalid(super::embedder::NO_MODEL.into())),
        }
        let mut cache = lock(&self.cache);
        let index = cache.refresh(session, 0)?;
        let model = cache.model(session, &config, &self.bar).map_err(invalid)?;
        let digest = model.as_ref().map(|model| model.info.digest.as_str());
        session.store.write(|tx| tx.remove_vectors(digest))?;
        let name = model.map(|model| model.info.name).unwrap_or_default();
        Ok((name, index.entries.len()))
    }

    fn score_query(
        &self,
        model: ReadyModel,
        query: &str,
        config: &Config,
    ) -> Result<QueryScores, String> {
        let began = Instant::now();
        let vector = model
            .embedder
            .embed(&[query], TextKind::Query, config)
            .map_err(|error| {
                if let EmbedError::Unavailable(why) = &error {
                    lock(&self.cache).note_failure(why);
                }
                error.into_message()
            })?;
        Ok(QueryScores {
            embedding_time: began.elapsed(),
            cosines: model.semantic.scores(&vector.concat())?,
            sure_cosine: model.semantic.sure_cosine,
            model: model.info.name,
        })
    }
}

/// The best `count` of `ranked` that can be called now, and the position of each in `index`. Health changes too often
/// to be indexed, so it is looked up here.
fn best_hits(
    session: &AdminSession,
    index: &Index,
    mut ranked: Vec<(usize, f32)>,
    count: usize,
    ranking: &'static str,
) -> Result<(Vec<Hit>, Vec<usize>), Failure> {
    let mut hits = Vec::new();
    let mut positions = Vec::new();
    while hits.len() < count
        && let Some((position, score)) = take_best(&mut ranked)
    {
        let listing = match session.find(&index.entries[position].name) {
            Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => return Err(failure),
            // An unhealthy skill is found again once its trial is due, or no call would ever heal it.
            Ok(listing) if !listing.is_refusing && !listing.deprecated => listing,
            _ => continue,
        };
        let boundary = listing.search_metadata().boundary;
        let score = (f64::from(score) * 1e4).round() / 1e4;
        hits.push(Hit {
            skill_id: listing.skill_id,
            version: listing.version,
            score,
            description: listing.description,
            boundary,
            ranking,
        });
        positions.push(position);
    }
    Ok((hits, positions))
}
