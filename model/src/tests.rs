//! The encoder, on a tiny model that is made here. tests/promises/models.rs has real ones.

use half::{bf16, f16};
use ndarray::Array2;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::Error;
use crate::bert::Bert;
use crate::weights::Weights;

const TOKENS: [u32; 3] = [4, 0, 2];

/// A model as its files would describe it.
struct Tiny {
    config: Value,
    /// Each tensor's name and shape.
    tensors: Vec<(String, Vec<usize>)>,
    dtype: Dtype,
}

impl Tiny {
    fn new() -> Self {
        let mut tensors = Vec::new();
        for (table, rows) in [("word", 5), ("position", 3), ("token_type", 2)] {
            let name = format!("embeddings.{table}_embeddings.weight");
            tensors.push((name, vec![rows, 4]));
        }
        for (part, shape) in [
            ("embeddings.LayerNorm", vec![4]),
            ("encoder.layer.0.attention.self.query", vec![4, 4]),
            ("encoder.layer.0.attention.self.key", vec![4, 4]),
            ("encoder.layer.0.attention.self.value", vec![4, 4]),
            ("encoder.layer.0.attention.output.dense", vec![4, 4]),
            ("encoder.layer.0.attention.output.LayerNorm", vec![4]),
            ("encoder.layer.0.intermediate.dense", vec![6, 4]),
            ("encoder.layer.0.output.dense", vec![4, 6]),
            ("encoder.layer.0.output.LayerNorm", vec![4]),
        ] {
            tensors.push((format!("{part}.bias"), vec![shape[0]]));
            tensors.push((format!("{part}.weight"), shape));
        }
        Self {
            config: json!({
                "vocab_size": 5, "type_vocab_size": 2, "max_position_embeddings": 3, "hidden_size": 4,
                "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_act": "gelu",
                "layer_norm_eps": 1e-12,
            }),
            tensors,
            dtype: Dtype::F32,
        }
    }

    fn with(key: &str, value: impl Into<Value>) -> Self {
        let mut model = Self::new();
        model.config[key] = value.into();
        model
    }

    /// Eighths from -1 to 1, which each type of float holds exactly.
    fn numbers(&self, seed: usize, count: usize) -> Vec<u8> {
        let numbers = (seed..seed + count).map(|index| (index * index % 17) as f32 / 8.0 - 1.0);
        Vec::from_iter(numbers.flat_map(|number| match self.dtype {
            Dtype::F16 => f16::from_f32(number).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(number).to_le_bytes().to_vec(),
            Dtype::F64 => f64::from(number).to_le_bytes().to_vec(),
            _ => number.to_le_bytes().to_vec(),
        }))
    }

    fn encode(&self, tokens: &[u32]) -> Result<Array2<f32>, Error> {
        let data = Vec::from_iter(
            (0..)
                .zip(&self.tensors)
                .map(|(seed, (_, shape))| self.numbers(seed, shape.iter().product())),
        );
        let views = self.tensors.iter().zip(&data).map(|((name, shape), data)| {
            let view = TensorView::new(self.dtype, shape.clone(), data).unwrap();
            (name, view)
        });
        let file = safetensors::serialize(views, None).unwrap();
        let config = serde_json::from_value(self.config.clone())?;
        Bert::load(&Weights::new(&file)?, &config)?.encode(tokens)
    }
}

/// The values are the last token's, from `BertModel` of the Python package transformers, with the same weights.
#[test]
fn each_activation_gives_the_states_that_pytorch_gives() {
    for (activation, wanted) in [
        ("gelu", [-0.41891, -0.677806, 1.0, -0.964443]),
        ("geluapproximate", [-0.418846, -0.677601, 1.0, -0.964142]),
        ("relu", [-0.440733, -0.498401, 1.0, -1.030315]),
    ] {
        let model = Tiny::with("hidden_act", activation);
        let states = model.encode(&TOKENS).unwrap();
        assert_eq!(states.dim(), (3, 4));
        let errors = (&states.row(2) - &ndarray::arr1(&wanted)).abs();
        assert!(
            errors.iter().all(|&error| error < 1e-5),
            "{activation}: {states}"
        );
    }
}

#[test]
fn each_way_to_save_a_model_gives_the_same_states() {
    let wanted = Tiny::new().encode(&TOKENS).unwrap();
    for dtype in [Dtype::F16, Dtype::BF16, Dtype::F64] {
        let mut model = Tiny::new();
        model.dtype = dtype;
        assert_eq!(model.encode(&TOKENS).unwrap(), wanted, "{dtype}");
    }
    let mut from_tensorflow = Tiny::new();
    for (name, _) in &mut from_tensorflow.tensors {
        *name = format!("bert.{name}")
            .replace("Norm.weight", "Norm.gamma")
            .replace("Norm.bias", "Norm.beta");
    }
    assert_eq!(from_tensorflow.encode(&TOKENS).unwrap(), wanted);
    let mut mixed = Tiny::new();
    for (name, _) in &mut mixed.tensors {
        *name = name.replace("Norm.bias", "Norm.beta");
    }
    assert_eq!(mixed.encode(&TOKENS).unwrap(), wanted);
}

#[test]
fn a_model_that_cannot_be_run_is_refused_with_the_cause() {
    let mut quantised = Tiny::new();
    quantised.dtype = Dtype::I32;
    for (model, cause) in [
        (quantised, "holds I32"),
        (Tiny::with("num_hidden_layers", 2), "no encoder.layer.1."),
        (Tiny::with("vocab_size", 9), "shape [5, 4], not [9, 4]"),
        (Tiny::with("num_attention_heads", 3), "not a multiple"),
        (Tiny::with("num_attention_heads", 0), "nonzero"),
        (Tiny::with("hidden_act", "silu"), "silu"),
        (Tiny::with("position_embedding_type", "rotary"), "rotary"),
    ] {
        let error = model.encode(&TOKENS).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn tokens_that_do_not_fit_the_model_are_an_error() {
    for (tokens, cause) in [
        (&[][..], "0 tokens"),
        (&[1; 4], "4 tokens"),
        (&[5], "tokens that its weights lack"),
    ] {
        let error = Tiny::new().encode(tokens).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
