//! A sentence-transformers model of the BERT family, run on the CPU.

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use serde_json::Value;
use tokenizers::{Tokenizer, TruncationParams};

use super::embedder::Side;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
/// A plain BERT model has none of these.
pub const OPTIONAL: [&str; 3] = [
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

type Error = Box<dyn std::error::Error + Send + Sync>;

pub struct Model {
    bert: BertModel,
    tokenizer: Tokenizer,
    /// Whether a text's vector is its first token's, and not the mean of all.
    takes_first: bool,
    /// What goes before a query, and before a document.
    prompts: [String; 2],
}

/// So that a model of another kind is refused before its weights are fetched.
pub fn config(folder: &Path) -> Result<Config, Error> {
    let bytes = fs::read(folder.join(CONFIG))?;
    match &serde_json::from_slice::<Value>(&bytes)?["model_type"] {
        kind if kind == "bert" => Ok(serde_json::from_slice(&bytes)?),
        kind => Err(format!("its model_type is {kind}, and only \"bert\" is run here; an endpoint can serve any other").into()),
    }
}

impl Model {
    pub fn load(folder: &Path) -> Result<Self, String> {
        Self::read(folder).map_err(|error| format!("cannot load the model: {error}"))
    }

    fn read(folder: &Path) -> Result<Self, Error> {
        let config = config(folder)?;
        let [pooling, sentence, general] = OPTIONAL.map(|name| {
            fs::read(folder.join(name))
                .map_or(Ok(Value::Null), |bytes| serde_json::from_slice(&bytes))
        });
        let (pooling, sentence, general) = (pooling?, sentence?, general?);
        // What tokenizer.json says of padding and length is left over from its training.
        let max_length = sentence["max_seq_length"]
            .as_u64()
            .map_or(usize::MAX, |most| most as usize)
            .clamp(16, config.max_position_embeddings.max(16));
        let mut tokenizer = Tokenizer::from_file(folder.join(TOKENIZER))?;
        tokenizer
            .with_padding(None)
            .with_truncation(Some(TruncationParams {
                max_length,
                ..TruncationParams::default()
            }))?;
        let weights = VarBuilder::from_buffered_safetensors(
            fs::read(folder.join(WEIGHTS))?,
            DType::F32,
            &Device::Cpu,
        )?;
        Ok(Self {
            bert: BertModel::load(weights, &config)?,
            tokenizer,
            takes_first: pooling["pooling_mode_cls_token"] == true,
            prompts: ["query", "document"]
                .map(|side| general["prompts"][side].as_str().unwrap_or_default().into()),
        })
    }

    pub fn embed(&self, text: &str, side: Side) -> Result<Vec<f32>, String> {
        let embed = || -> Result<_, Error> {
            let prompt = &self.prompts[usize::from(side == Side::Document)];
            let tokens = self.tokenizer.encode([prompt, text].concat(), true)?;
            let ids = Tensor::new(tokens.get_ids(), &Device::Cpu)?.unsqueeze(0)?;
            let states = self.bert.forward(&ids, &ids.zeros_like()?, None)?.i(0)?;
            Ok(if self.takes_first {
                states.i(0)
            } else {
                states.mean(0)
            }?
            .to_vec1()?)
        };
        embed().map_err(|error| format!("the model failed: {error}"))
    }
}
