//! Finds the few skills that fit a request: by their words, and with a model by their meaning too.

pub mod catalog;
mod embedder;
pub mod eval;
mod index;
mod lexical;

mod semantic;
#[cfg(feature = "model")]
mod setup;
mod terms;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use schemars::JsonSchema;
use semver::Version;
use serde::Serialize;

use crate::admin::AdminSession;
use crate::base::sync::lock;
use crate::config::Config;
use crate::result::{Code, Failure};
use embedder::{Embedder, Side, Trouble};
use index::{Ready, State, best};

const MAX_QUERY: usize = 4096;
const MAX_TOP: usize = 100;
/// How many hits there are when the best is a sure match, and when it is not.
const FEW: usize = 5;
const MORE: usize = 8;
/// Without a model, a match is sure if the next has at most this much of its score.
const CLEAR_LEAD: f32 = 0.6;
#[cfg(not(feature = "model"))]
const NO_MODEL: &str =
    "this build has no model feature; config.toml can name an embeddings endpoint";

/// An index that follows the registry, the served folders and the model. Searches wait for each other only while it is
/// being made.
pub struct Searcher {
    state: Mutex<State>,
    /// It shows the embedding of skills that are new.
    bar: ProgressBar,
}

#[derive(Serialize, JsonSchema)]
pub struct Hit {
    pub skill_id: String,
    #[schemars(with = "String")]
    pub version: Version,
    /// From 0 to 1, beside the others for this query.
    pub score: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// What it cannot do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    /// `lexical`, or `semantic` where a model has joined that.
    pub ranking: &'static str,
}

pub struct Found {
    pub hits: Vec<Hit>,
    pub ranking: &'static str,
    pub model: Option<String>,
    /// Whether the best is a sure match.
    pub is_sure: bool,
    /// Why the model was not used, if there is one.
    pub warning: Option<String>,
    /// How long the query took to embed.
    pub embedding: Option<Duration>,
}

/// What a model makes of a query.
struct Meaning {
    cosines: Vec<Option<f32>>,
    sure: f32,
    model: String,
    took: Duration,
}

impl Searcher {
    pub fn new(bar: ProgressBar) -> Self {
        Self {
            state: Mutex::default(),
            bar,
        }
    }

    /// `folders` changes when the served folders do.
    pub fn search(
        &self,
        session: &AdminSession,
        folders: u64,
        query: &str,
        top: Option<usize>,
    ) -> Result<Found, Failure> {
        if query.trim().is_empty() || query.len() > MAX_QUERY {
            return Err(Code::BAD_REQUEST.because(format!(
                "a query must have 1 to {MAX_QUERY} bytes, and not only spaces"
            )));
        } else if top.is_some_and(|top| !(1..=MAX_TOP).contains(&top)) {
            return Err(Code::BAD_REQUEST.because(format!("top must be from 1 to {MAX_TOP}")));
        }
        let config = session.supervisor.host.config()?;
        let (index, ready) = {
            let mut state = lock(&self.state);
            (
                state.refresh(session, folders)?,
                state.ready(session, &config, &self.bar),
            )
        };
        let (meaning, warning) = match ready.and_then(|ready| {
            ready
                .map(|ready| self.meaning(ready, query, &config))
                .transpose()
        }) {
            Ok(meaning) => (meaning, None),
            Err(why) => (
                None,
                Some(format!(
                    "the ranking is lexical, as the model cannot be used: {why}"
                )),
            ),
        };
        let ranking = meaning.as_ref().map_or("lexical", |_| "semantic");
        let mut ranked = index.rank(&session.caller, &config, query, meaning.as_ref());
        let mut hits = Vec::new();
        let mut places = Vec::new();
        // Health changes too often for the index, so it is looked up for the few that could be shown.
        while let Some((place, score)) =
            best(&mut ranked).filter(|_| hits.len() < top.unwrap_or(MORE).max(2))
        {
            let listing = match session.find(&index.entries[place].name) {
                Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => return Err(failure),
                // Once its trial is due it must be found again, or no call would ever heal it.
                Ok(listing) if !listing.is_refusing && !listing.deprecated => listing,
                _ => continue,
            };
            let boundary = listing.blurb().boundary;
            let score = (f64::from(score) * 1e4).round() / 1e4;
            hits.push(Hit {
                skill_id: listing.skill_id,
                version: listing.version,
                score,
                description: listing.description,
                boundary,
                ranking,
            });
            places.push(place);
        }
        let is_sure = match (&meaning, &hits[..]) {
            (_, []) => false,
            (Some(meaning), _) => meaning.cosines[places[0]] >= Some(meaning.sure),
            (None, [first, rest @ ..]) => rest
                .first()
                .is_none_or(|next| next.score <= first.score * f64::from(CLEAR_LEAD)),
        };
        hits.truncate(top.unwrap_or(if is_sure { FEW } else { MORE }));
        let (model, embedding) = meaning.map(|meaning| (meaning.model, meaning.took)).unzip();
        Ok(Found {
            hits,
            ranking,
            model,
            is_sure,
            warning,
            embedding,
        })
    }

    /// Gets the model `source` unless there is an endpoint, and embeds every skill. Returns its name, and how many those are.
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
            // If it answers: it may have another model behind the same name by now.
            (Some(_), None) => {
                let answered = Embedder::open(session, &config).and_then(|embedder| {
                    embedder
                        .embed(&["a first try"], Side::Query, &config)
                        .map_err(Trouble::why)
                });
                answered
                    .map_err(invalid)
                    .and_then(|_| session.store.write(|tx| tx.forget_vectors(None)))?;
            }
            #[cfg(feature = "model")]
            (None, source) => setup::install(session, source.unwrap_or(setup::DEFAULT))?,
            #[cfg(not(feature = "model"))]
            (None, _) => return Err(invalid(NO_MODEL.into())),
        }
        let mut state = lock(&self.state);
        let index = state.refresh(session, 0)?;
        let ready = state.ready(session, &config, &self.bar).map_err(invalid)?;
        session.store.write(|tx| {
            tx.forget_vectors(
                state
                    .embedder
                    .as_ref()
                    .map(|(label, _)| label.digest.as_str()),
            )
        })?;
        Ok((
            ready.map(|(name, ..)| name).unwrap_or_default(),
            index.entries.len(),
        ))
    }

    fn meaning(
        &self,
        (model, embedder, semantic): Ready,
        query: &str,
        config: &Config,
    ) -> Result<Meaning, String> {
        let began = Instant::now();
        let vector = embedder
            .embed(&[query], Side::Query, config)
            .map_err(|trouble| {
                if let Trouble::Down(why) = &trouble {
                    lock(&self.state).trouble = Some((why.clone(), Instant::now()));
                }
                trouble.why()
            })?;
        Ok(Meaning {
            took: began.elapsed(),
            cosines: semantic.scores(&vector.concat())?,
            sure: semantic.sure,
            model,
        })
    }
}
