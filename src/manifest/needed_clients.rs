//! Tells a placeholder for a client's address from a field of the input, by the clients that the manifest needs.

use std::collections::BTreeSet;
use std::ops::Range;

use super::client_address::{CLIENTS, ClientAddress};
use super::command::Word;
use super::skill_toml::Manifest;
use super::template::{Field, Piece, Template};
use crate::base::names::ClientName;

/// The clients that a manifest needs. Only these have an address in its placeholders.
pub struct NeededClients(BTreeSet<ClientName>);

impl NeededClients {
    pub fn by(manifest: &Manifest) -> Self {
        Self(manifest.needs.clients().cloned().collect())
    }

    fn address(&self, name: &str) -> Option<ClientAddress> {
        ClientAddress::parse(name).filter(|address| self.0.contains(&address.client))
    }

    /// Turns each placeholder in `words` that names a client's address from a field of the input into that address.
    pub fn resolve(&self, words: &mut [Word]) {
        for word in words {
            match word {
                Word::One(Template(pieces)) => {
                    for piece in pieces {
                        if let Piece::Field(field) = piece
                            && let Some(address) = self.address(field.as_str())
                        {
                            *piece = Piece::Client(address);
                        }
                    }
                }
                Word::When(_, words) => self.resolve(words),
                Word::Each(_) => {}
            }
        }
    }

    /// The addresses in a value of `[env]`, each with its place. Any other braces there are plain text.
    pub fn addresses_in(&self, value: &str) -> Vec<(Range<usize>, ClientAddress)> {
        let found =
            placeholders(value).filter_map(|(place, name)| Some((place, self.address(name)?)));
        found.collect()
    }

    /// The first placeholder in a value of `[env]` that was meant as a client's address and is none, and what is wrong.
    pub fn mistake_in<'a>(&self, value: &'a str) -> Option<(&'a str, String)> {
        let mut others = placeholders(value).filter(|(_, name)| self.address(name).is_none());
        others.find_map(|(_, name)| Some((name, self.mistake(name)?)))
    }

    /// What is wrong, if a field of the input looks as if it was meant as a client's address.
    pub fn mistake(&self, name: &str) -> Option<String> {
        let client = name
            .strip_prefix(CLIENTS)?
            .strip_prefix('.')?
            .split('.')
            .next()?;
        let is_needed = self.0.contains(&client.to_owned().try_into().ok()?);
        let is_index = client.bytes().all(|byte| byte.is_ascii_digit());
        let reason = match (is_needed, ClientAddress::parse(name)) {
            (true, Some(_)) => "works only in an argument of command, and in [env]".into(),
            (true, None) => {
                format!("is no part of the address of {client}, which has a url, a host and a port")
            }
            (false, Some(_)) if !is_index => format!("needs {client:?} in needs.clients"),
            (false, _) => return None,
        };
        Some(format!("{{{{{name}}}}} {reason}"))
    }
}

/// The place and the name of each `{{name}}` in `text`.
fn placeholders(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    let mut searched = 0;
    text.match_indices("}}").filter_map(move |(close, _)| {
        let from = std::mem::replace(&mut searched, close + 2);
        let open = from + text[from..close].rfind("{{")?;
        let name = text[open + 2..close].trim_matches(' ');
        Field::try_from(name.to_owned()).ok()?;
        Some((open..close + 2, name))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_is_found_among_any_other_braces(before in "[{}é a.]{0,8}", after in "[{}é a.]{0,8}") {
            let needed = NeededClients(["db".to_owned().try_into().unwrap()].into());
            let placeholder = "{{ clients.db.port }}";
            let found = needed.addresses_in(&[&before, placeholder, &after].concat());
            let [(place, address)] = &found[..] else { panic!("{found:?}") };
            prop_assert_eq!(place, &(before.len()..before.len() + placeholder.len()));
            prop_assert_eq!(address.part_of("127.0.0.1:9"), "9");
        }
    }
}
