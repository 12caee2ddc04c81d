//! A skill's name as a tool. Clients take only 64 of `A-Za-z0-9_-`. It follows from the id alone, so it
//! never changes, and no two ids have the same.

use sha2::{Digest, Sha256};

const MAX_LENGTH: usize = 64;
/// No id has a capital, so a name with one is never a plain id's.
const MARK: &str = "-X";
const HASH_DIGITS: usize = 24;

/// Each dot becomes `__`. An id that cannot be read back from that is cut short and gets a hash.
pub fn of(id: &str) -> String {
    let name = id.replace('.', "__");
    if name.len() <= MAX_LENGTH && name.replace("__", ".") == id {
        return name;
    }
    let start = &name[..name.len().min(MAX_LENGTH - MARK.len() - HASH_DIGITS)];
    format!(
        "{start}{MARK}{}",
        &hex::encode(Sha256::digest(id))[..HASH_DIGITS]
    )
}

/// The id, unless the name has a hash in it.
pub fn plain(name: &str) -> Option<String> {
    (!name.contains(MARK)).then(|| name.replace("__", "."))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn names_fit_and_never_collide(ids in prop::collection::btree_set(r"(a{60})?[a_]{1,2}(\.[a_]{1,2}){0,2}", 1..60)) {
            let names = std::collections::BTreeSet::from_iter(ids.iter().map(|id| of(id)));
            prop_assert_eq!(names.len(), ids.len());
            for id in ids {
                let name = of(&id);
                prop_assert!(name.len() <= MAX_LENGTH && !name.contains('.') && plain(&name).is_none_or(|back| back == id));
            }
        }
    }
}
