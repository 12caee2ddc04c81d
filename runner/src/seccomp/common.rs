//! Building blocks that several files of rules share.

use libc::EPERM;

use super::tree::Word::Low;
use super::tree::{Answer, Tree};

pub const DENY: Answer = Answer::Deny(EPERM);

/// The bits of a socket's type that are not flags.
pub const SOCKET_TYPE_MASK: u32 = 0xf;

/// Denies a set-uid or set-gid bit in the argument `mode`. Such a file, left in a granted folder,
/// would let other users act as the operator.
pub fn deny_set_id(mode: usize, then: impl Into<Tree>) -> Tree {
    Tree::any_bit(Low(mode), libc::S_ISUID | libc::S_ISGID, DENY, then)
}
