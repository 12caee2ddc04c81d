//! Embeddings. They can be made again, so none is worth waiting for the disk.

use super::Tx;
use crate::result::Failure;

impl Tx<'_> {
    /// Each of a model's, with the key of its text.
    pub fn vectors(
        &self,
        model: &str,
        mut take: impl FnMut(String, Vec<f32>),
    ) -> Result<(), Failure> {
        self.each(
            "SELECT text, vector FROM vectors WHERE model = ?",
            &[&model],
            |row| Ok((row.get(0)?, row.get(1)?)),
            |(text, bytes): (String, Vec<u8>)| {
                take(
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

    /// But for those of the models whose keys begin with `kept`. A server then reads its own anew.
    pub fn forget_vectors(&self, kept: Option<&str>) -> Result<(), Failure> {
        self.run(
            "DELETE FROM vectors WHERE model NOT LIKE ?",
            &[&kept.map_or(String::new(), |kept| format!("{kept}%"))],
        )?;
        self.next_edition()
    }
}
