//! Turns a decision tree into classic BPF, each switch as a binary search.
//!
//! When it loads a filter, the kernel runs it once for every call number, to cache the ones that are
//! always allowed. A linear chain makes that take milliseconds; a search takes a fraction of one.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET};

use super::tree::{Answer, Tree};
use crate::sys::Instruction;

pub fn compile(tree: &Tree) -> Vec<Instruction> {
    let mut program = Program::default();
    program.tree(tree);
    program.reversed.reverse();
    program.reversed
}

pub fn return_value(answer: Answer) -> u32 {
    match answer {
        Answer::Allow => libc::SECCOMP_RET_ALLOW,
        Answer::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Answer::Die => libc::SECCOMP_RET_KILL_PROCESS,
        Answer::Deny(_) | Answer::Kill | Answer::Note(_) | Answer::Ask(_) => {
            libc::SECCOMP_RET_USER_NOTIF
        }
    }
}

/// An instruction's place, counted from the program's end.
#[derive(Clone, Copy)]
struct Label(usize);

/// BPF only jumps forward, so a program written from its end knows every target's place.
#[derive(Default)]
struct Program<'a> {
    reversed: Vec<Instruction>,
    /// Trees that are already in the program, for the next branch that leads to an equal one.
    written: Vec<(&'a Tree, Label)>,
}

impl<'a> Program<'a> {
    fn tree(&mut self, tree: &'a Tree) -> Label {
        if let Some((_, label)) = self.written.iter().find(|(known, _)| *known == tree) {
            return *label;
        }
        let label = match tree {
            Tree::Leaf(answer) => self.push(BPF_RET, return_value(*answer)),
            Tree::Switch { word, mask, ranges } => {
                self.search(ranges);
                if *mask != u32::MAX {
                    self.push(BPF_ALU | BPF_AND, *mask);
                }
                self.push(BPF_LD | BPF_ABS, word.offset())
            }
        };
        self.written.push((tree, label));
        label
    }

    /// With two ranges or more, the search begins at the instruction that was pushed last.
    fn search(&mut self, ranges: &'a [(u32, Tree)]) -> Label {
        if let [(_, only)] = ranges {
            return self.tree(only);
        }
        let (below, above) = ranges.split_at(ranges.len() / 2);
        let (taken, not_taken) = (self.search(above), self.search(below));
        let (taken, not_taken) = (self.within_reach(taken), self.within_reach(not_taken));
        let (jt, jf) = (self.distance(taken) as u8, self.distance(not_taken) as u8);
        let label = self.push(BPF_JMP | BPF_JGE, above[0].0);
        (self.reversed[label.0].jt, self.reversed[label.0].jf) = (jt, jf);
        label
    }

    /// A conditional jump skips at most 255 instructions, and an unconditional one any number.
    /// One place is kept free for the other branch's stepping stone.
    fn within_reach(&mut self, target: Label) -> Label {
        match self.distance(target) {
            0..255 => target,
            far => self.push(BPF_JMP | BPF_JA, far as u32),
        }
    }

    /// How many instructions the next one to be pushed must skip to reach `target`.
    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - target.0 - 1
    }

    fn push(&mut self, code: u32, k: u32) -> Label {
        self.reversed.push(Instruction {
            code: code as u16,
            jt: 0,
            jf: 0,
            k,
        });
        Label(self.reversed.len() - 1)
    }
}
