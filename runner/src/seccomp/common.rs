//! Building blocks that several files of rules share.

use libc::EPERM;

use super::tree::Word::{High, Low};
use super::tree::{Answer, Question, Tree};

pub const DENY: Answer = Answer::Deny(EPERM);

/// Denies a set-uid or set-gid bit in the argument `mode`. Such a file, left in a granted folder,
/// would let other users act as the operator.
pub fn deny_set_id(mode: usize, then: impl Into<Tree>) -> Tree {
    Tree::any_bit(Low(mode), libc::S_ISUID | libc::S_ISGID, DENY, then)
}

/// Like [`deny_set_id`], but a folder may be set-gid. Only init can tell a folder from a file.
pub fn changing_mode(mode: usize, then: Answer) -> Tree {
    let ask = Answer::Ask(Question::Attributes);
    let set_gid = Tree::any_bit(Low(mode), libc::S_ISGID, ask, then);
    Tree::any_bit(Low(mode), libc::S_ISUID, DENY, set_gid)
}

/// Allows a system call of the runner's own, which has `token` in an `argument` that the kernel
/// ignores.
pub fn with_token(argument: usize, token: u64, otherwise: Tree) -> Tree {
    let high = [((token >> 32) as u32, Answer::Allow)];
    let high = Tree::one_of(High(argument), high, otherwise.clone());
    Tree::one_of(Low(argument), [(token as u32, high)], otherwise)
}

/// Chooses `large` if the 64-bit `argument` is `least` or more.
pub fn by_size(argument: usize, least: u32, large: Tree, small: Tree) -> Tree {
    let low = Tree::at_least(Low(argument), least, large.clone(), small);
    Tree::at_least(High(argument), 1, large, low)
}
