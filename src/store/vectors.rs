//! Embeddings. They can be computed again, so no write of one needs to wait for the disk.

use super::Tx;
use crate::result::Failure;

impl Tx<'_> {
    /// Passes each of a model's vectors to `visit`, with the key of its text.
    pub fn vectors(
        &self,
        model: &str,
        mut visit: impl FnMut(String, Vec<f32>),
    ) -> Result<(), Failure> {
        self.each(
            "SELECT text, vector FROM vectors WHERE model = ?",
            &[&model],
            |row| Ok((row.get(0)?, row.get(1)?)),
            |(text, bytes): (String, Vec<u8>)| {
                visit(
                    text,
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .copied()
                        .map(f32::from_le_bytes)
                        .collect(),
                );
                Ok(())
            },
        )
    }

    pub fn set_vector(&self, model: &str, text: &str, vector: &[f32]) -> Result<(), Failure> {
        let bytes = Vec::from_iter(vector.iter().flat_map(|number| number.to_le_bytes()));
        self.run(
            "INSERT INTO vectors VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            &[&model, &text, &bytes],
        )
        .map(drop)
    }

    /// Removes all vectors, except those of models whose keys begin with `keep_prefix`. Servers then reload theirs.
    pub fn remove_vectors(&self, keep_prefix: Option<&str>) -> Result<(), Failure> {
        self.run(
            "DELETE FROM vectors WHERE model NOT LIKE ?",
            &[&keep_prefix.map_or(String::new(), |prefix| format!("{prefix}%"))],
        )?;
        self.bump_catalog_revision()
    }
}
