//! Finds the few skills that fit a request: by their words, and with a model by their meaning too.

pub mod catalog;
mod embedder;
pub mod eval;
mod lexical;
#[cfg(feature = "model")]
mod model;
mod semantic;
#[cfg(feature = "model")]
mod setup;
mod terms;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use schemars::JsonSchema;
use semver::Version;
use serde::Serialize;

use crate::access::Caller;
use crate::admin::Desk;
use crate::config::Config;
use crate::failure::{Code, Failure};
use crate::skill::card::Blurb;
use crate::skill::id::SkillName;
use crate::{Health, text};
use embedder::{Embedder, Label, Side};
use lexical::Lexical;
use semantic::{Maker, Semantic};

const MAX_QUERY: usize = 4096;
const MAX_TOP: usize = 100;
/// How many hits there are when the best is a sure match, and when it is not.
const FEW: usize = 5;
const MORE: usize = 8;
/// The share of the lexical score beside a model's.
const LEXICAL_SHARE: f32 = 0.2;
/// Without a model, a match is sure if the next has at most this much of its score.
const CLEAR_LEAD: f32 = 0.6;
/// How long a model or an endpoint that has failed is left alone.
const REST: Duration = Duration::from_secs(5);
#[cfg(not(feature = "model"))]
const NO_MODEL: &str =
    "this build has no model feature; config.toml can name an embeddings endpoint";

/// An index that follows the registry, the served folders and the model.
pub struct Searcher {
    /// What the entries were read at.
    edition: Option<(i64, u64)>,
    entries: Vec<Entry>,
    lexical: Lexical,
    embedder: Option<(Label, Embedder)>,
    semantic: Option<Semantic>,
    /// Why there was no vector the last time, and when.
    trouble: Option<(String, Instant)>,
    bar: ProgressBar,
}

struct Entry {
    name: SkillName,
    description: Option<String>,
    blurb: Blurb,
    permissions: BTreeSet<String>,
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
    cosines: Vec<f32>,
    sure: f32,
    model: String,
    took: Duration,
}

impl Searcher {
    /// `bar` shows the embedding of skills that are new.
    pub fn new(bar: ProgressBar) -> Self {
        Self {
            edition: None,
            entries: Vec::new(),
            lexical: Lexical::default(),
            embedder: None,
            semantic: None,
            trouble: None,
            bar,
        }
    }

    /// `folders` changes when the served folders do.
    pub fn search(
        &mut self,
        desk: &Desk,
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
        let config = desk.sandbox.host.config()?;
        self.refresh(desk, folders)?;
        self.trouble.take_if(|(_, since)| since.elapsed() > REST);
        let meaning = match self.trouble {
            Some(_) => None,
            None => self
                .meaning(desk, &config, query)
                .map_err(|why| self.trouble = Some((why, Instant::now())))
                .ok()
                .flatten(),
        };
        let ranking = meaning.as_ref().map_or("lexical", |_| "semantic");
        let (mut ranked, mut hits, mut places) = (
            self.rank(&desk.caller, &config, query, meaning.as_ref()),
            Vec::new(),
            Vec::new(),
        );
        // Health changes too often for the index, so it is looked up for the few that could be shown.
        while let Some((index, score)) =
            best(&mut ranked).filter(|_| hits.len() < top.unwrap_or(MORE).max(2))
        {
            let listing = match desk.find(&self.entries[index].name) {
                Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => return Err(failure),
                Ok(listing) if listing.health == Health::Healthy && !listing.deprecated => listing,
                _ => continue,
            };
            let (boundary, score) = (
                listing.blurb().boundary,
                (f64::from(score) * 1e4).round() / 1e4,
            );
            hits.push(Hit {
                skill_id: listing.skill_id,
                version: listing.version,
                score,
                description: self.entries[index].description.clone(),
                boundary,
                ranking,
            });
            places.push(index);
        }
        let is_sure = match (&meaning, &hits[..]) {
            (_, []) => false,
            (Some(meaning), _) => meaning.cosines[places[0]] >= meaning.sure,
            (None, [first, rest @ ..]) => rest
                .first()
                .is_none_or(|next| next.score <= first.score * f64::from(CLEAR_LEAD)),
        };
        hits.truncate(top.unwrap_or(if is_sure { FEW } else { MORE }));
        let (model, embedding) = meaning.map(|meaning| (meaning.model, meaning.took)).unzip();
        let warning = self
            .trouble
            .as_ref()
            .map(|(why, _)| format!("the ranking is lexical, as the model cannot be used: {why}"));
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
        &mut self,
        desk: &Desk,
        source: Option<&str>,
    ) -> Result<(String, usize), Failure> {
        desk.require_admin("set up search")?;
        let (config, invalid) = (desk.sandbox.host.config()?, |message: String| {
            Code::INVALID_CONFIG.because(message)
        });
        match (&config.search, source) {
            (Some(_), Some(_)) => {
                return Err(invalid(
                    "config.toml has [search], whose endpoint would be used in place of this model"
                        .into(),
                ));
            }
            // It may have another model behind the same name by now.
            (Some(_), None) => desk.store.write(|tx| tx.forget_vectors(None))?,
            #[cfg(feature = "model")]
            (None, source) => setup::install(desk, source.unwrap_or(setup::DEFAULT))?,
            #[cfg(not(feature = "model"))]
            (None, _) => return Err(invalid(NO_MODEL.into())),
        }
        self.refresh(desk, 0)?;
        let meaning = self
            .meaning(desk, &config, "a first try")
            .map_err(invalid)?;
        desk.store.write(|tx| {
            tx.forget_vectors(
                self.embedder
                    .as_ref()
                    .map(|(label, _)| label.digest.as_str()),
            )
        })?;
        Ok((
            meaning.map(|meaning| meaning.model).unwrap_or_default(),
            self.entries.len(),
        ))
    }

    fn refresh(&mut self, desk: &Desk, folders: u64) -> Result<(), Failure> {
        let edition = Some((desk.store.look(|tx| tx.edition())?, folders));
        if self.edition == edition {
            return Ok(());
        }
        let listings = Desk {
            caller: Caller::ourselves(),
            ..*desk
        }
        .list(false)?
        .into_iter();
        let entries = listings.filter_map(|listing| {
            Some(Entry {
                blurb: listing.blurb(),
                description: listing
                    .description
                    .map(|words| text::shorten(&words, 4096).into()),
                permissions: listing.permissions,
                name: listing.skill_id.try_into().ok()?,
            })
        });
        self.entries = entries.collect();
        (self.lexical, self.semantic, self.edition) = (Lexical::new(&self.entries), None, edition);
        Ok(())
    }

    fn meaning(
        &mut self,
        desk: &Desk,
        config: &Config,
        query: &str,
    ) -> Result<Option<Meaning>, String> {
        let wanted = Label::find(desk, config)?;
        if self.embedder.as_ref().map(|(label, _)| label) != wanted.as_ref() {
            // The old model's memory is given back before the new one takes its own.
            (self.embedder, self.semantic) = (None, None);
            self.embedder = wanted
                .map(|label| Embedder::open(desk, config).map(|embedder| (label, embedder)))
                .transpose()?;
        }
        let Some((label, embedder)) = &self.embedder else {
            return Ok(None);
        };
        let semantic = match &mut self.semantic {
            Some(semantic) => semantic,
            none => {
                let made = Semantic::new(
                    &self.entries,
                    &Maker {
                        embedder,
                        digest: &label.digest,
                        store: desk.store,
                        config,
                        bar: &self.bar,
                    },
                );
                self.bar.finish_and_clear();
                none.insert(made?)
            }
        };
        let began = Instant::now();
        let (vector, took) = (
            embedder.embed(&[query], Side::Query, config)?.concat(),
            began.elapsed(),
        );
        Ok(Some(Meaning {
            cosines: semantic.scores(&vector)?,
            sure: semantic.sure,
            model: label.name.clone(),
            took,
        }))
    }

    /// The entries that the caller may call and that match at all, with their scores.
    fn rank(
        &self,
        caller: &Caller,
        config: &Config,
        query: &str,
        meaning: Option<&Meaning>,
    ) -> Vec<(usize, f32)> {
        let open = Vec::from_iter((0..self.entries.len()).filter(|index| {
            self.entries[*index]
                .permissions
                .iter()
                .all(|name| caller.holds(name))
        }));
        let range = |scores: &[f32]| {
            open.iter()
                .fold((f32::MAX, f32::MIN), |(least, most), index| {
                    (least.min(scores[*index]), most.max(scores[*index]))
                })
        };
        let words = self.lexical.scores(query);
        let (most, cosines) = (
            range(&words).1.max(f32::MIN_POSITIVE),
            meaning.map(|meaning| (&meaning.cosines, range(&meaning.cosines))),
        );
        let scored = open.iter().filter_map(|&index| {
            let lexical = words[index] / most;
            let score = match cosines {
                Some((cosines, (least, most))) => {
                    let semantic = if most > least {
                        (cosines[index] - least) / (most - least)
                    } else {
                        1.0
                    };
                    LEXICAL_SHARE * lexical + (1.0 - LEXICAL_SHARE) * semantic
                }
                None => Some(lexical).filter(|score| *score > 0.0)?,
            };
            let weight = config
                .skills
                .get(&self.entries[index].name.id)
                .and_then(|given| given.weight)
                .map_or(1.0, |share| share.0 as f32);
            (weight > 0.0).then_some((index, score * weight))
        });
        scored.collect()
    }
}

/// Takes out the highest, and of equals the first by id.
fn best(ranked: &mut Vec<(usize, f32)>) -> Option<(usize, f32)> {
    let (place, _) = ranked
        .iter()
        .enumerate()
        .max_by(|(_, one), (_, other)| one.1.total_cmp(&other.1).then(other.0.cmp(&one.0)))?;
    Some(ranked.swap_remove(place))
}
