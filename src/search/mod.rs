//! Finds the few skills that fit a query: by their words (BM25), and by embeddings too if there is a model.

pub mod catalog;
mod embedder;
mod entry;
pub mod eval;
pub mod folders;
mod index;
mod lexical;
mod searcher;
mod semantic;
#[cfg(feature = "model")]
mod setup;
mod terms;

pub use searcher::{Found, Hit, Searcher};
