//! The search index: the skills' terms and vectors, rebuilt when the registry or the model changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::embedder::{Embedder, ModelInfo};
use super::entry::Entry;
use super::lexical::LexicalIndex;
use super::semantic::{SemanticIndex, VectorCache};
use crate::admin::AdminSession;
use crate::config::Config;
use crate::policy::access::Caller;
use crate::result::Failure;

/// The lexical score's weight in the total, when there is a model.
const LEXICAL_SHARE: f32 = 0.2;
/// How long to wait before using a model or an endpoint again after it has failed.
const RETRY_DELAY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct IndexCache {
    index: Arc<Index>,
    embedder: Option<(ModelInfo, Arc<Embedder>)>,
    semantic: Option<Arc<SemanticIndex>>,
    /// Why the model could not be used, and when.
    last_failure: Option<(String, Instant)>,
}

#[derive(Default)]
pub struct Index {
    /// The editions of the registry and of the served folders when the entries were read.
    edition: Option<(i64, u64)>,
    pub entries: Vec<Entry>,
    lexical: LexicalIndex,
}

/// A loaded model, with the vectors of the index's entries.
pub struct ReadyModel {
    pub info: ModelInfo,
    pub embedder: Arc<Embedder>,
    pub semantic: Arc<SemanticIndex>,
}

impl IndexCache {
    /// The current index, rebuilt first if the registry or the served folders have changed.
    pub fn refresh(
        &mut self,
        session: &AdminSession,
        folders_edition: u64,
    ) -> Result<Arc<Index>, Failure> {
        let edition = Some((
            session.store.read_or_empty(|tx| tx.catalog_revision())?,
            folders_edition,
        ));
        if self.index.edition != edition {
            let listings = AdminSession {
                caller: Caller::ourselves(),
                ..*session
            }
            .list(false)?
            .into_iter();
            let entries = Vec::from_iter(listings.filter_map(|listing| {
                Some(Entry {
                    search_metadata: listing.search_metadata(),
                    description: listing.description,
                    permissions: listing.permissions,
                    name: listing.skill_id.try_into().ok()?,
                })
            }));
            self.index = Arc::new(Index {
                edition,
                lexical: LexicalIndex::new(&entries),
                entries,
            });
            self.semantic = None;
        }
        Ok(Arc::clone(&self.index))
    }

    /// The model, loaded and with every entry embedded. `None` if no model is set up.
    pub fn model(
        &mut self,
        session: &AdminSession,
        config: &Config,
        bar: &ProgressBar,
    ) -> Result<Option<ReadyModel>, String> {
        if let Some((why, since)) = &self.last_failure
            && since.elapsed() < RETRY_DELAY
        {
            return Err(why.clone());
        }
        self.load(session, config, bar)
            .inspect_err(|why| self.note_failure(why))
    }

    /// Stops the model from being used for [`RETRY_DELAY`].
    pub fn note_failure(&mut self, why: &str) {
        self.last_failure = Some((why.into(), Instant::now()));
    }

    fn load(
        &mut self,
        session: &AdminSession,
        config: &Config,
        bar: &ProgressBar,
    ) -> Result<Option<ReadyModel>, String> {
        let wanted = ModelInfo::find(session, config)?;
        if self.embedder.as_ref().map(|(info, _)| info) != wanted.as_ref() {
            // Free the old model's memory before loading the new one.
            self.embedder = None;
            self.semantic = None;
            self.embedder = wanted
                .map(|info| Embedder::open(session, config).map(|embedder| (info, embedder.into())))
                .transpose()?;
        }
        let Some((info, embedder)) = &self.embedder else {
            return Ok(None);
        };
        let semantic = match &mut self.semantic {
            Some(semantic) => semantic,
            none => {
                let made = SemanticIndex::new(
                    &self.index.entries,
                    &VectorCache {
                        embedder,
                        digest: &info.digest,
                        store: session.store,
                        config,
                        bar,
                    },
                );
                bar.finish_and_clear();
                none.insert(made?.into())
            }
        };
        Ok(Some(ReadyModel {
            info: info.clone(),
            embedder: Arc::clone(embedder),
            semantic: Arc::clone(semantic),
        }))
    }
}

impl Index {
    /// The position and score of each entry that the caller may call and that matches at all. `cosines` has the model's
    /// score for each entry.
    pub fn rank(
        &self,
        caller: &Caller,
        config: &Config,
        query: &str,
        cosines: Option<&[Option<f32>]>,
    ) -> Vec<(usize, f32)> {
        let allowed = Vec::from_iter((0..self.entries.len()).filter(|index| {
            self.entries[*index]
                .permissions
                .iter()
                .all(|name| caller.holds(name))
        }));
        let lexical_scores = self.lexical.scores(query, &allowed);
        let cosine = |index: &usize| cosines?[*index];
        let max_lexical = allowed
            .iter()
            .map(|index| lexical_scores[*index])
            .fold(f32::MIN_POSITIVE, f32::max);
        let (min, max) = allowed
            .iter()
            .filter_map(cosine)
            .fold((f32::MAX, f32::MIN), |(min, max), one| {
                (min.min(one), max.max(one))
            });
        let scored = allowed.iter().filter_map(|&index| {
            let lexical = lexical_scores[index] / max_lexical;
            let score = match cosine(&index) {
                Some(cosine) => {
                    let semantic = if max > min {
                        (cosine - min) / (max - min)
                    } else {
                        1.0
                    };
                    LEXICAL_SHARE * lexical + (1.0 - LEXICAL_SHARE) * semantic
                }
                None if lexical > 0.0 => lexical,
                None => return None,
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

/// Removes and returns the entry with the highest score. Of equal scores, the first by id wins.
pub fn take_best(ranked: &mut Vec<(usize, f32)>) -> Option<(usize, f32)> {
    let (position, _) = ranked
        .iter()
        .enumerate()
        .max_by(|(_, one), (_, other)| one.1.total_cmp(&other.1).then(other.0.cmp(&one.0)))?;
    Some(ranked.swap_remove(position))
}
