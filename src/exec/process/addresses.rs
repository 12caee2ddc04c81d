//! Puts the addresses of a call's clients into its arguments and variables.

use std::ops::Range;

use crate::broker::Egress;
use crate::manifest::client_address::ClientAddress;

/// Text with places for clients' addresses, which are known only once the call has its network access.
#[derive(Default)]
pub struct Unaddressed {
    pub text: String,
    /// In order, and not overlapping.
    pub places: Vec<(Range<usize>, ClientAddress)>,
}

impl Unaddressed {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.places.is_empty()
    }

    pub fn push_address(&mut self, address: &ClientAddress) {
        let end = self.text.len();
        self.places.push((end..end, address.clone()));
    }

    /// Checks that the caller's value at `value` in the text cannot change an address that it is next to.
    pub fn check_value(&self, value: Range<usize>) -> Result<(), &'static str> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-._~%".contains(character);
        let joins = |between: &str| {
            between
                .chars()
                .all(|character| is_plain(character) || ":@".contains(character))
        };
        let inserted = &self.text[value.clone()];
        if inserted.is_empty() {
            return Ok(());
        }
        let mut places = self.places.iter().map(|(place, _)| place);
        if let Some(before) = places.clone().rfind(|place| place.end <= value.start)
            && joins(&self.text[before.end..value.start])
            && !inserted.starts_with(['/', '?', '#'])
        {
            return Err("follows a client's address, and so must begin with /, ? or #");
        }
        let after = places.find(|place| place.start >= value.end);
        match after
            .map(|place| &self.text[value.end..place.start])
            .filter(|between| joins(between))
        {
            Some(between) if !between.contains('@') => {
                Err("would become part of a client's address")
            }
            Some(_) if !inserted.chars().all(is_plain) => {
                Err("comes before the @ of a client's address, and so must be percent-encoded")
            }
            _ => Ok(()),
        }
    }

    pub fn fill(&self, egress: &Egress) -> String {
        let mut filled = String::new();
        let mut copied = 0;
        for (place, address) in &self.places {
            // A skill is loaded only with every client that it needs, and each of those has its variable.
            let variable = address.client.variable();
            let found = egress.env.iter().find(|(name, _)| *name == *variable);
            filled += &self.text[copied..place.start];
            filled.extend(found.map(|(_, value)| address.part_of(&value.to_string_lossy())));
            copied = place.end;
        }
        filled + &self.text[copied..]
    }
}

impl From<String> for Unaddressed {
    fn from(text: String) -> Self {
        Self {
            text,
            places: Vec::new(),
        }
    }
}
