//! A sentence-transformers model of the BERT family, run on the CPU. It is a crate of its own so that even a
//! debug build can optimise it. Its API is not promised.

mod bert;
#[cfg(test)]
mod tests;
mod weights;

use std::fs;
use std::path::Path;

use ndarray::Axis;
use rayon::prelude::*;
use serde_json::Value;
use tokenizers::{Tokenizer, TruncationParams};

use crate::bert::{Bert, Config};
use crate::weights::Weights;

/// The file that describes the model's architecture.
pub const CONFIG: &str = "config.json";
/// The file that describes the model's tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// The file with the model's weights.
pub const WEIGHTS: &str = "model.safetensors";
/// The files with sentence-transformers settings. A plain BERT model has none of them.
pub const OPTIONAL: [&str; 3] = [
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

type Error = Box<dyn std::error::Error + Send + Sync>;

/// A model that is loaded into memory.
pub struct Model {
    bert: Bert,
    tokenizer: Tokenizer,
    /// Whether a text's vector is its first token's, and not the mean of all.
    uses_cls_token: bool,
    /// The text that the model wants before a query.
    query_prompt: String,
    /// The text that the model wants before a document.
    document_prompt: String,
}

/// Refuses a model of another kind. This reads only [`CONFIG`], so it can come before the weights are fetched.
pub fn check_kind(folder: &Path) -> Result<(), Error> {
    config(folder).map(drop)
}

fn config(folder: &Path) -> Result<Config, Error> {
    let bytes = fs::read(folder.join(CONFIG))?;
    match &serde_json::from_slice::<Value>(&bytes)?["model_type"] {
        kind if kind == "bert" => Ok(serde_json::from_slice(&bytes)?),
        kind => Err(format!("its model_type is {kind}, and only \"bert\" is run here; an endpoint can serve any other").into()),
    }
}

impl Model {
    /// Reads the model whose files are in `folder`.
    pub fn load(folder: &Path) -> Result<Self, String> {
        Self::read(folder).map_err(|error| format!("cannot load the model: {error}"))
    }

    fn read(folder: &Path) -> Result<Self, Error> {
        let config = config(folder)?;
        let [pooling, sentence, general] = OPTIONAL.map(|name| {
            fs::read(folder.join(name))
                .map_or(Ok(Value::Null), |bytes| serde_json::from_slice(&bytes))
        });
        let pooling = pooling?;
        let sentence = sentence?;
        let general = general?;
        let prompt = |kind| general["prompts"][kind].as_str().unwrap_or_default().into();
        // What tokenizer.json says of padding and length is left over from its training.
        let max_length = sentence["max_seq_length"]
            .as_u64()
            .map_or(usize::MAX, |length| length as usize)
            .clamp(16, config.max_position_embeddings.max(16));
        // `Tokenizer::from_file` is generic, so it would compile all of its parser again in this crate.
        let mut tokenizer: Tokenizer = fs::read_to_string(folder.join(TOKENIZER))?.parse()?;
        tokenizer
            .with_padding(None)
            .with_truncation(Some(TruncationParams {
                max_length,
                ..TruncationParams::default()
            }))?;
        let weights = fs::read(folder.join(WEIGHTS))?;
        Ok(Self {
            bert: Bert::load(&Weights::new(&weights)?, &config)?,
            tokenizer,
            uses_cls_token: pooling["pooling_mode_cls_token"] == true,
            query_prompt: prompt("query"),
            document_prompt: prompt("document"),
        })
    }

    /// A vector for each of these queries.
    pub fn embed_queries(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, String> {
        self.embed_all(&self.query_prompt, texts)
    }

    /// A vector for each of these texts that are searched.
    pub fn embed_documents(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, String> {
        self.embed_all(&self.document_prompt, texts)
    }

    fn embed_all(&self, prompt: &str, texts: &[&str]) -> Result<Vec<Vec<f32>>, String> {
        texts
            .par_iter()
            .map(|text| self.embed([prompt, text].concat()))
            .collect::<Result<_, _>>()
            .map_err(|error| format!("the model failed: {error}"))
    }

    fn embed(&self, text: String) -> Result<Vec<f32>, Error> {
        let tokens = self.tokenizer.encode(text, true)?;
        let states = self.bert.encode(tokens.get_ids())?;
        Ok(if self.uses_cls_token {
            states.row(0).to_vec()
        } else {
            (states.sum_axis(Axis(0)) / states.nrows() as f32).to_vec()
        })
    }
}
