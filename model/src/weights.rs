//! Reads a model's weights from a safetensors file.

use half::{bf16, f16};
use ndarray::{Array, Dimension, IntoDimension};
use safetensors::{Dtype, SafeTensors};

use crate::Error;

/// The tensors of one file, by name.
pub struct Weights<'file> {
    tensors: SafeTensors<'file>,
    /// What comes before each name. A model that was saved with a task's head has its encoder under `bert.`.
    prefix: &'static str,
}

impl<'file> Weights<'file> {
    pub fn new(file: &'file [u8]) -> Result<Self, Error> {
        let tensors = SafeTensors::deserialize(file)?;
        let is_prefixed = tensors.tensor("embeddings.word_embeddings.weight").is_err();
        let prefix = if is_prefixed { "bert." } else { "" };
        Ok(Self { tensors, prefix })
    }

    /// The tensor called `name`, which must have this shape.
    pub fn get<D: Dimension>(
        &self,
        name: &str,
        shape: impl IntoDimension<Dim = D>,
    ) -> Result<Array<f32, D>, Error> {
        let shape = shape.into_dimension();
        let tensor = self
            .tensors
            .tensor(&[self.prefix, name].concat())
            .map_err(|_| format!("its weights have no {name}"))?;
        if tensor.shape() != shape.slice() {
            let found = tensor.shape();
            let wanted = shape.slice();
            return Err(format!("{name} has the shape {found:?}, not {wanted:?}").into());
        }
        let numbers = match tensor.dtype() {
            Dtype::F16 => decode(tensor.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => decode(tensor.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F32 => decode(tensor.data(), f32::from_le_bytes),
            Dtype::F64 => decode(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
            other => {
                let known = "only F16, BF16, F32 and F64 can be read";
                return Err(format!("{name} holds {other}; {known}").into());
            }
        };
        Ok(Array::from_shape_vec(shape, numbers)?)
    }
}

fn decode<const SIZE: usize>(bytes: &[u8], number: impl Fn([u8; SIZE]) -> f32) -> Vec<f32> {
    let (numbers, _) = bytes.as_chunks();
    numbers.iter().copied().map(number).collect()
}
