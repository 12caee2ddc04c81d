//! The system calls that init must see before they run, to count what a call adds to its write
//! grants. Writes themselves are not among them: init measures the files that were opened.

use super::common::by_size;
use super::context::RuleContext;
use super::tree::Operand::{At, Path};
use super::tree::Word::Low;
use super::tree::{Answer, Change, Event, Tree};

/// The flags with which `open` can change a file.
pub const WRITING: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;

/// A smaller `fallocate` is measured like a write.
const LARGE_ALLOCATION: u32 = 1 << 20;

/// The rule for the allowed system call `name`. `usual` is its rule otherwise.
pub fn rule(name: &str, usual: Tree, context: &RuleContext) -> Tree {
    let noted = |change| {
        usual.map(&|answer| match answer {
            Answer::Allow => Answer::Note(Event::Change(change)),
            other => other,
        })
    };
    let opening = |flags| {
        let writing = noted(Change::Open(flags));
        Tree::any_bit(Low(flags), WRITING as u32, writing, usual.clone())
    };
    match name {
        // This can fill a disk, or scratch space, between two samples.
        "fallocate" => by_size(3, LARGE_ALLOCATION, noted(Change::Allocate), usual.clone()),
        _ if !context.has_write_grant => usual,
        "open" => opening(1),
        "openat" => opening(2),
        "creat" | "truncate" => noted(Change::Write(Path(0))),
        "mkdir" | "mknod" => noted(Change::Create(Path(0))),
        "mkdirat" | "mknodat" => noted(Change::Create(At(0))),
        "symlink" => noted(Change::Create(Path(1))),
        "symlinkat" => noted(Change::Create(At(1))),
        "unlink" | "rmdir" => noted(Change::Remove(Path(0))),
        "unlinkat" => noted(Change::Remove(At(0))),
        "link" => noted(Change::Link(Path(0), Path(1))),
        "linkat" => noted(Change::Link(At(0), At(2))),
        "rename" => noted(Change::Move(Path(0), Path(1))),
        "renameat" => noted(Change::Move(At(0), At(2))),
        "renameat2" => {
            // An exchange removes neither file.
            let exchange = noted(Change::Link(At(0), At(2)));
            let replace = noted(Change::Move(At(0), At(2)));
            Tree::any_bit(Low(4), libc::RENAME_EXCHANGE, exchange, replace)
        }
        // An undumpable process would hide its files from init. The request succeeds with no effect:
        // there are no core dumps in a sandbox anyway.
        "prctl" => {
            let dumpable = (libc::PR_SET_DUMPABLE as u32, Answer::Fail(0));
            Tree::one_of(Low(0), [dumpable], usual)
        }
        _ => usual,
    }
}
