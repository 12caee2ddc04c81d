//! What a search reads: the skills' words and vectors, kept up with the registry and the model.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::Meaning;
use super::embedder::{Embedder, Label};
use super::lexical::Lexical;
use super::semantic::{Maker, Semantic};
use crate::admin::AdminSession;
use crate::base::id::SkillName;
use crate::config::Config;
use crate::manifest::blurb::Blurb;
use crate::policy::access::Caller;
use crate::result::Failure;

/// The share of the lexical score beside a model's.
const LEXICAL_SHARE: f32 = 0.2;
/// How long a model or an endpoint that has failed is left alone.
const REST: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct State {
    index: Arc<Index>,
    pub embedder: Option<(Label, Arc<Embedder>)>,
    semantic: Option<Arc<Semantic>>,
    /// Why the model could not be used, and when.
    pub trouble: Option<(String, Instant)>,
}

#[derive(Default)]
pub struct Index {
    /// What the entries were read at.
    edition: Option<(i64, u64)>,
    pub entries: Vec<Entry>,
    lexical: Lexical,
}

/// A model, with its name and the vectors of an index's entries.
pub type Ready = (String, Arc<Embedder>, Arc<Semantic>);

pub struct Entry {
    pub name: SkillName,
    pub description: Option<String>,
    pub blurb: Blurb,
    permissions: BTreeSet<String>,
}

impl State {
    pub fn refresh(&mut self, session: &AdminSession, folders: u64) -> Result<Arc<Index>, Failure> {
        let edition = Some((session.store.look(|tx| tx.edition())?, folders));
        if self.index.edition != edition {
            let listings = AdminSession {
                caller: Caller::ourselves(),
                ..*session
            }
            .list(false)?
            .into_iter();
            let entries = Vec::from_iter(listings.filter_map(|listing| {
                Some(Entry {
                    blurb: listing.blurb(),
                    description: listing.description,
                    permissions: listing.permissions,
                    name: listing.skill_id.try_into().ok()?,
                })
            }));
            (self.index, self.semantic) = (
                Arc::new(Index {
                    edition,
                    lexical: Lexical::new(&entries),
                    entries,
                }),
                None,
            );
        }
        Ok(Arc::clone(&self.index))
    }

    /// `None` if there is no model.
    pub fn ready(
        &mut self,
        session: &AdminSession,
        config: &Config,
        bar: &ProgressBar,
    ) -> Result<Option<Ready>, String> {
        if let Some((why, _)) = self
            .trouble
            .as_ref()
            .filter(|(_, since)| since.elapsed() < REST)
        {
            return Err(why.clone());
        }
        self.load(session, config, bar)
            .inspect_err(|why| self.trouble = Some((why.clone(), Instant::now())))
    }

    fn load(
        &mut self,
        session: &AdminSession,
        config: &Config,
        bar: &ProgressBar,
    ) -> Result<Option<Ready>, String> {
        let wanted = Label::find(session, config)?;
        if self.embedder.as_ref().map(|(label, _)| label) != wanted.as_ref() {
            // The old model's memory is given back before the new one takes its own.
            (self.embedder, self.semantic) = (None, None);
            self.embedder = wanted
                .map(|label| {
                    Embedder::open(session, config).map(|embedder| (label, embedder.into()))
                })
                .transpose()?;
        }
        let Some((label, embedder)) = &self.embedder else {
            return Ok(None);
        };
        let semantic = match &mut self.semantic {
            Some(semantic) => semantic,
            none => {
                let made = Semantic::new(
                    &self.index.entries,
                    &Maker {
                        embedder,
                        digest: &label.digest,
                        store: session.store,
                        config,
                        bar,
                    },
                );
                bar.finish_and_clear();
                none.insert(made?.into())
            }
        };
        Ok(Some((
            label.name.clone(),
            Arc::clone(embedder),
            Arc::clone(semantic),
        )))
    }
}

impl Index {
    /// The entries that the caller may call and that match at all, with their scores.
    pub(super) fn rank(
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
        let words = self.lexical.scores(query);
        let cosine = |index: &usize| meaning?.cosines[*index];
        let most_words = open
            .iter()
            .map(|index| words[*index])
            .fold(f32::MIN_POSITIVE, f32::max);
        let (least, most) = open
            .iter()
            .filter_map(cosine)
            .fold((f32::MAX, f32::MIN), |(least, most), one| {
                (least.min(one), most.max(one))
            });
        let scored = open.iter().filter_map(|&index| {
            let lexical = words[index] / most_words;
            let score = match cosine(&index) {
                Some(cosine) => {
                    let semantic = if most > least {
                        (cosine - least) / (most - least)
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
pub fn best(ranked: &mut Vec<(usize, f32)>) -> Option<(usize, f32)> {
    let (place, _) = ranked
        .iter()
        .enumerate()
        .max_by(|(_, one), (_, other)| one.1.total_cmp(&other.1).then(other.0.cmp(&one.0)))?;
    Some(ranked.swap_remove(place))
}
