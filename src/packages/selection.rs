//! Which of a skill's requirements it gets, when it cannot have them all.

use crate::result::Failure;

/// Once so many requirements were left out, a group that fails is left out whole.
const MAX_LEFT_OUT: usize = 20;

/// What some requirements resolve to, or why they do not.
pub type Resolved<T> = Result<T, String>;

pub struct Selection<T, R> {
    /// `None` if nothing could be kept.
    pub resolved: Option<T>,
    /// Each with the reason.
    pub left_out: Vec<(R, String)>,
}

/// Keeps each of `all` that resolves together with those that were kept before it.
pub fn select<T, R: Clone>(
    all: &[R],
    mut resolve: impl FnMut(&[R]) -> Result<Resolved<T>, Failure>,
) -> Result<Selection<T, R>, Failure> {
    let mut selection = Selection {
        resolved: None,
        left_out: Vec::new(),
    };
    let mut kept = Vec::new();
    // A group that fails is halved, so a few bad requirements among many take few tries.
    let mut groups = vec![all];
    while let Some(group) = groups.pop() {
        match (resolve(&[&kept, group].concat())?, group) {
            (Ok(resolved), _) => {
                kept.extend_from_slice(group);
                selection.resolved = Some(resolved);
            }
            (Err(_), []) => {}
            (Err(reason), [one]) => selection.left_out.push((one.clone(), reason)),
            (Err(_), _) if selection.left_out.len() >= MAX_LEFT_OUT => {
                let reason = "too many others had failed to try it alone";
                selection
                    .left_out
                    .extend(group.iter().map(|one| (one.clone(), reason.into())));
            }
            (Err(_), _) => {
                let (first, second) = group.split_at(group.len() / 2);
                groups.extend([second, first]);
            }
        }
    }
    Ok(selection)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_earlier_of_two_that_conflict_is_kept(all in prop::collection::vec(0..20_u8, 1..12)) {
            // 0 never resolves, and two numbers conflict if they add up to 19.
            let is_fine = |some: &[u8]| some.iter().all(|one| *one > 0 && !some.contains(&(19 - one)));
            let mut wanted = Vec::new();
            for one in &all {
                if is_fine(&[&wanted[..], &[*one]].concat()) {
                    wanted.push(*one);
                }
            }
            let resolve = |some: &[u8]| Ok(if is_fine(some) { Ok(some.to_vec()) } else { Err(String::new()) });
            let selection = select(&all, resolve).unwrap();
            prop_assert_eq!(selection.left_out.len() + wanted.len(), all.len());
            prop_assert_eq!(selection.resolved.unwrap_or_default(), wanted);
        }
    }
}
