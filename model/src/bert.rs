//! The BERT encoder, for one text at a time. Each matrix of states has a row for each token.
//!
//! Tensor frameworks such as Candle have this encoder too, but compiling one adds minutes to the install.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::num::NonZeroUsize;

use ndarray::{Array1, Array2, ArrayViewMut1, Axis, s};
use serde::Deserialize;

use crate::Error;
use crate::weights::Weights;

/// The part of config.json that the encoder needs.
#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    type_vocab_size: NonZeroUsize,
    pub max_position_embeddings: usize,
    hidden_size: NonZeroUsize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: NonZeroUsize,
    hidden_act: Activation,
    layer_norm_eps: f32,
    /// Only absolute position embeddings are supported. Parsing this field refuses any other kind.
    #[serde(default, rename = "position_embedding_type")]
    _positions: Positions,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Positions {
    #[default]
    Absolute,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    Gelu,
    GeluApproximate,
    Relu,
}

impl Activation {
    fn apply(self, x: f32) -> f32 {
        match self {
            Self::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
            Self::GeluApproximate => {
                let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x.powi(3));
                0.5 * x * (1.0 + inner.tanh())
            }
            Self::Relu => x.max(0.0),
        }
    }
}

pub struct Bert {
    words: Array2<f32>,
    positions: Array2<f32>,
    /// A text is one segment, so all of its tokens have the first type.
    first_token_type: Array1<f32>,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    pub fn load(weights: &Weights, config: &Config) -> Result<Self, Error> {
        let width = config.hidden_size.get();
        if width % config.num_attention_heads != 0 {
            return Err("its hidden_size is not a multiple of its num_attention_heads".into());
        }
        let table = |name, rows| {
            weights.get(
                &format!("embeddings.{name}_embeddings.weight"),
                (rows, width),
            )
        };
        let token_types = table("token_type", config.type_vocab_size.get())?;
        Ok(Self {
            words: table("word", config.vocab_size)?,
            positions: table("position", config.max_position_embeddings)?,
            first_token_type: token_types.row(0).to_owned(),
            norm: LayerNorm::load(weights, "embeddings", config)?,
            layers: (0..config.num_hidden_layers)
                .map(|index| Layer::load(weights, &format!("encoder.layer.{index}"), config))
                .collect::<Result<_, _>>()?,
        })
    }

    /// The last layer's states for these tokens. There is at least one row.
    pub fn encode(&self, tokens: &[u32]) -> Result<Array2<f32>, Error> {
        let rows = Vec::from_iter(tokens.iter().map(|&token| token as usize));
        if !(1..=self.positions.nrows()).contains(&rows.len()) {
            return Err(format!("it cannot read a text of {} tokens", rows.len()).into());
        }
        if rows.iter().any(|&row| row >= self.words.nrows()) {
            return Err("its tokenizer has tokens that its weights lack".into());
        }
        let embedded = self.words.select(Axis(0), &rows)
            + &self.first_token_type
            + self.positions.slice(s![..rows.len(), ..]);
        let mut states = self.norm.apply(embedded);
        for layer in &self.layers {
            states = layer.apply(&states);
        }
        Ok(states)
    }
}

/// Self-attention, and then a feed-forward network. Each is added to its input and normalised.
struct Layer {
    head_width: usize,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    intermediate: Linear,
    activation: Activation,
    output: Linear,
    output_norm: LayerNorm,
}

impl Layer {
    fn load(weights: &Weights, layer: &str, config: &Config) -> Result<Self, Error> {
        let width = config.hidden_size.get();
        let intermediate_width = config.intermediate_size;
        let linear = |name, inputs, outputs| {
            Linear::load(weights, &format!("{layer}.{name}"), inputs, outputs)
        };
        let norm = |name| LayerNorm::load(weights, &format!("{layer}.{name}"), config);
        Ok(Self {
            head_width: width / config.num_attention_heads,
            query: linear("attention.self.query", width, width)?,
            key: linear("attention.self.key", width, width)?,
            value: linear("attention.self.value", width, width)?,
            attention_output: linear("attention.output.dense", width, width)?,
            attention_norm: norm("attention.output")?,
            intermediate: linear("intermediate.dense", width, intermediate_width)?,
            activation: config.hidden_act,
            output: linear("output.dense", intermediate_width, width)?,
            output_norm: norm("output")?,
        })
    }

    fn apply(&self, states: &Array2<f32>) -> Array2<f32> {
        let attended = self.attention_output.apply(&self.attend(states));
        let states = self.attention_norm.apply(attended + states);
        let widened = self.intermediate.apply(&states);
        let activated = widened.mapv_into(|x| self.activation.apply(x));
        self.output_norm
            .apply(self.output.apply(&activated) + states)
    }

    /// Each head has its own columns of the queries, keys and values, and fills the same columns of the result.
    fn attend(&self, states: &Array2<f32>) -> Array2<f32> {
        let queries = self.query.apply(states) / (self.head_width as f32).sqrt();
        let keys = self.key.apply(states);
        let values = self.value.apply(states);
        let mut attended = Array2::zeros(states.dim());
        for first in (0..states.ncols()).step_by(self.head_width) {
            let head = s![.., first..first + self.head_width];
            let mut scores = queries.slice(head).dot(&keys.slice(head).t());
            scores.rows_mut().into_iter().for_each(softmax);
            attended
                .slice_mut(head)
                .assign(&scores.dot(&values.slice(head)));
        }
        attended
    }
}

fn softmax(mut scores: ArrayViewMut1<f32>) {
    // Subtracting the highest changes no result, and keeps `exp` from overflowing.
    let highest = scores.fold(f32::NEG_INFINITY, |highest, &score| highest.max(score));
    scores.mapv_inplace(|score| (score - highest).exp());
    scores /= scores.sum();
}

struct Linear {
    /// A row for each output.
    weight: Array2<f32>,
    bias: Array1<f32>,
}

impl Linear {
    fn load(weights: &Weights, name: &str, inputs: usize, outputs: usize) -> Result<Self, Error> {
        Ok(Self {
            weight: weights.get(&format!("{name}.weight"), (outputs, inputs))?,
            bias: weights.get(&format!("{name}.bias"), outputs)?,
        })
    }

    fn apply(&self, states: &Array2<f32>) -> Array2<f32> {
        states.dot(&self.weight.t()) + &self.bias
    }
}

struct LayerNorm {
    scale: Array1<f32>,
    shift: Array1<f32>,
    epsilon: f32,
}

impl LayerNorm {
    fn load(weights: &Weights, parent: &str, config: &Config) -> Result<Self, Error> {
        let get = |in_pytorch, in_tensorflow| {
            let name = |part| format!("{parent}.LayerNorm.{part}");
            let width = config.hidden_size.get();
            weights
                .get(&name(in_pytorch), width)
                .or_else(|error| weights.get(&name(in_tensorflow), width).or(Err(error)))
        };
        Ok(Self {
            scale: get("weight", "gamma")?,
            shift: get("bias", "beta")?,
            epsilon: config.layer_norm_eps,
        })
    }

    fn apply(&self, mut states: Array2<f32>) -> Array2<f32> {
        let width = states.ncols() as f32;
        for mut row in states.rows_mut() {
            row -= row.sum() / width;
            row /= (row.dot(&row) / width + self.epsilon).sqrt();
        }
        states * &self.scale + &self.shift
    }
}
