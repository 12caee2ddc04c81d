//! Compiles a decision tree to classic BPF, with each switch as a binary search.
//!
//! When the kernel loads a filter, it runs the filter once for every system call number, to cache
//! those that are always allowed. With a linear chain that takes milliseconds, and with a search a
//! fraction of one.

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
        Answer::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Answer::Deny(_) | Answer::Kill | Answer::Note(_) | Answer::Ask(_) => {
            libc::SECCOMP_RET_USER_NOTIF
        }
    }
}

/// An instruction's position, counted from the program's end.
#[derive(Clone, Copy)]
struct Label(usize);

/// BPF only jumps forward, so writing a program from its end means that every target's position is
/// known.
#[derive(Default)]
struct Program<'a> {
    reversed: Vec<Instruction>,
    /// The trees that are already compiled, so that a branch to an equal tree can reuse their code.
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
        let taken = self.search(above);
        let not_taken = self.search(below);
        let taken = self.within_reach(taken);
        let not_taken = self.within_reach(not_taken);
        let jt = self.distance(taken) as u8;
        let jf = self.distance(not_taken) as u8;
        let label = self.push(BPF_JMP | BPF_JGE, above[0].0);
        self.reversed[label.0].jt = jt;
        self.reversed[label.0].jf = jf;
        label
    }

    /// Returns a label that a conditional jump can reach. Such a jump skips at most 255
    /// instructions, so a farther target gets an unconditional jump in between. One instruction is
    /// kept free, in case the other branch needs such a jump too.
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
