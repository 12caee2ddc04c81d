//! `[search]`: an OpenAI-compatible embeddings endpoint, in place of a model of our own.

use std::collections::BTreeMap;

use serde::Deserialize;
use url::Url;

use super::secrets::WithSecrets;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// With or without `/embeddings` at its end.
    pub url: Url,
    pub model: String,
    #[serde(default)]
    pub headers: BTreeMap<String, WithSecrets>,
}
