//! A vector for each skill, and the cosine that a query must reach to be a sure match.

use std::collections::{BTreeMap, HashMap};

use indicatif::ProgressBar;

use super::embedder::{EmbedError, Embedder, TextKind, dot, normalize};
use super::entry::Entry;
use super::terms::words;
use crate::base::digest::sha256;
use crate::base::stats;
use crate::config::Config;
use crate::store::Database;

/// How many texts are embedded before their vectors are stored, so that an interrupted run keeps its work.
const BATCH_SIZE: usize = 64;
/// A sure match reaches this percentile of the cosines of `CALIBRATION_PAIRS`.
const SURE_PERCENTILE: usize = 90;
/// Queries, each with a skill that plainly serves it. No fixed threshold suits every model: one gives unrelated texts a
/// higher cosine than another gives these pairs.
const CALIBRATION_PAIRS: [(&str, &str); 12] = [
    (
        "will I need an umbrella in Oslo tomorrow",
        "weather forecast: Current weather and the forecast for a city.",
    ),
    (
        "make this photo small enough to email",
        "image resize: Scales a picture to a given width.",
    ),
    (
        "how much is 40 dollars in yen",
        "currency convert: Converts an amount between currencies at today's rate.",
    ),
    (
        "put lunch with Sam in my diary for Friday",
        "calendar add: Creates an event in the user's calendar.",
    ),
    (
        "what does this German letter say",
        "text translate: Translates text between languages.",
    ),
    (
        "where is my order, it should have come on Monday",
        "parcel track: Follows a shipment by its tracking number.",
    ),
    (
        "give me the gist of this long report",
        "document summary: Summarizes a document in a few sentences.",
    ),
    (
        "the customer wants their money back",
        "payment refund: Refunds a card payment to the customer.",
    ),
    (
        "cheapest way to fly to Lisbon in May",
        "flight search: Finds flights and fares between two airports.",
    ),
    (
        "what can I cook with leeks and eggs",
        "recipe find: Suggests recipes from a list of ingredients.",
    ),
    (
        "which rows of the orders table are over 100",
        "sql query: Runs a query on a database, and returns the rows.",
    ),
    (
        "why is the server so slow",
        "system load: Reports a machine's processor and memory use.",
    ),
];

pub struct SemanticIndex {
    /// Each entry's vector. `None` if the endpoint refused all of the entry's texts.
    vectors: Vec<Option<Vec<f32>>>,
    /// The cosine of a very good match, for this model.
    pub sure_cosine: f32,
}

/// Gets the vectors of texts from the store, and embeds and stores those that are missing.
pub struct VectorCache<'a> {
    pub embedder: &'a Embedder,
    /// The model's digest.
    pub digest: &'a str,
    pub store: &'a Database,
    pub config: &'a Config,
    /// Shows the progress of embedding the missing texts.
    pub bar: &'a ProgressBar,
}

impl SemanticIndex {
    /// A skill's vector is the mean of its description's and its examples'.
    pub fn new(entries: &[Entry], cache: &VectorCache) -> Result<Self, String> {
        let texts = Vec::from_iter(entries.iter().map(|entry| {
            let tags = Some(entry.search_metadata.tags.join(", "))
                .filter(|tags| !tags.is_empty())
                .map(|tags| format!(" ({tags})"));
            let name = words(entry.name.id.as_str()).join(" ");
            let summary = format!(
                "{name}: {}{}",
                entry.description.as_deref().unwrap_or_default(),
                tags.unwrap_or_default()
            );
            Vec::from_iter(
                std::iter::once(summary).chain(entry.search_metadata.examples.iter().cloned()),
            )
        }));
        let queries = cache.vectors(CALIBRATION_PAIRS.map(|(query, _)| query), TextKind::Query)?;
        let documents = cache.vectors(
            texts
                .iter()
                .flatten()
                .map(String::as_str)
                .chain(CALIBRATION_PAIRS.map(|(_, skill)| skill)),
            TextKind::Document,
        )?;
        let length = queries.values().next().map_or(0, Vec::len);
        let mean = |texts: &Vec<String>| {
            let mut sum = vec![0.0; length];
            for vector in texts.iter().filter_map(|text| documents.get(text.as_str())) {
                sum.iter_mut()
                    .zip(vector)
                    .for_each(|(sum, number)| *sum += number);
            }
            normalize(&mut sum);
            sum.iter().any(|number| *number != 0.0).then_some(sum)
        };
        let cosines = CALIBRATION_PAIRS.iter().filter_map(|(query, skill)| {
            Some(f64::from(dot(queries.get(query)?, documents.get(skill)?)))
        });
        Ok(Self {
            vectors: texts.iter().map(mean).collect(),
            sure_cosine: stats::percentile(cosines, SURE_PERCENTILE).unwrap_or(1.0) as f32,
        })
    }

    /// The cosine of `query` with each entry's vector.
    pub fn scores(&self, query: &[f32]) -> Result<Vec<Option<f32>>, String> {
        if self
            .vectors
            .iter()
            .flatten()
            .any(|vector| vector.len() != query.len())
        {
            return Err("its vectors no longer have the length of those that are stored; run `sandbox search --setup`".into());
        }
        Ok(self
            .vectors
            .iter()
            .map(|vector| Some(dot(vector.as_ref()?, query)))
            .collect())
    }
}

impl VectorCache<'_> {
    /// A skill's text that is refused gets an empty vector, so that it spoils no other's and is not sent again.
    fn embed(&self, texts: &[&str], kind: TextKind) -> Result<Vec<Vec<f32>>, EmbedError> {
        match (self.embedder.embed(texts, kind, self.config), kind, texts) {
            // The text is to blame only if the endpoint accepts a text that is known to be good.
            (Err(EmbedError::Refused(_)), TextKind::Document, [_]) => self
                .embedder
                .embed(&[CALIBRATION_PAIRS[0].1], kind, self.config)
                .map(|_| vec![Vec::new()]),
            (Err(EmbedError::Refused(_)), TextKind::Document, _) => {
                let (one, other) = texts.split_at(texts.len() / 2);
                Ok([self.embed(one, kind)?, self.embed(other, kind)?].concat())
            }
            (vectors, ..) => vectors,
        }
    }

    /// The vector of each of `texts`. Only those that the store lacks are embedded.
    fn vectors<'t>(
        &self,
        texts: impl IntoIterator<Item = &'t str>,
        kind: TextKind,
    ) -> Result<HashMap<&'t str, Vec<f32>>, String> {
        let model = format!("{} {}", self.digest, kind as u8);
        let mut missing = BTreeMap::from_iter(
            texts
                .into_iter()
                .map(|text| (sha256(text)[..32].to_owned(), text)),
        );
        let mut found = HashMap::new();
        let read = self.store.read_or_empty(|tx| {
            tx.vectors(&model, |key, vector| {
                found.extend(missing.remove(&key).map(|text| (text, vector)))
            })
        });
        read.map_err(|failure| failure.message)?;
        self.bar.inc_length(missing.len() as u64);
        for batch in Vec::from_iter(missing).chunks(BATCH_SIZE) {
            let texts = Vec::from_iter(batch.iter().map(|(_, text)| *text));
            let vectors = self.embed(&texts, kind).map_err(EmbedError::into_message)?;
            // The error is ignored: on a full disk, searching is only slower.
            let _ = self.store.write(|tx| {
                batch
                    .iter()
                    .zip(&vectors)
                    .try_for_each(|((key, _), vector)| tx.set_vector(&model, key, vector))
            });
            found.extend(texts.into_iter().zip(vectors));
            self.bar.inc(batch.len() as u64);
        }
        Ok(found)
    }
}
