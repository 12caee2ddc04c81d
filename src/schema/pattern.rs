//! What a regular expression costs, from its shape alone.

use fancy_regex::Assertion::{EndText, StartText};
use fancy_regex::Expr;

use crate::base::text;

/// How many times one match may backtrack. Only look-around, `\b` and back-references backtrack at all.
pub const BACKTRACK_LIMIT: usize = 5000;
/// The maximum number of states in one pattern, with its repetitions written out.
const MAX_STATES: u64 = 20_000;

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub states: u64,
    backtracks: bool,
}

impl Pattern {
    pub fn new(written: &str) -> Result<Self, String> {
        let shown = text::shorten(written, 80);
        let translated = jsonschema_regex::to_rust_regex(written).ok();
        let tree = translated.and_then(|translated| Expr::parse_tree(&translated).ok());
        let tree = tree.ok_or_else(|| {
            format!("has the pattern {shown:?}, which is not a regular expression")
        })?;
        let states = states(&tree.expr);
        if states > MAX_STATES {
            return Err(format!(
                "has the pattern {shown:?}, whose repetitions multiply to more than {MAX_STATES} states"
            ));
        }
        if tree.expr.has_descendant_or_self(has_unbounded_loop) {
            return Err(format!(
                "has the pattern {shown:?}, which explodes: it repeats a look-around or a back-reference inside a look-around"
            ));
        }
        Ok(Self {
            states,
            backtracks: !is_linear(&tree.expr),
        })
    }

    /// An upper bound on the steps of matching `length` bytes.
    pub fn steps(self, length: usize) -> u64 {
        let length = length as u64;
        if self.backtracks {
            // Each backtrack, and a look-around at each place in the text, may scan all of it again.
            let scans = BACKTRACK_LIMIT as u64 + length;
            scans
                .saturating_mul(length + 16)
                .saturating_mul(self.states)
                / 16
        } else {
            1 + length * self.states / 8
        }
    }
}

fn states(expression: &Expr) -> u64 {
    let inner = expression
        .children_iter()
        .map(states)
        .fold(0, u64::saturating_add);
    match expression {
        Expr::Repeat {
            lo, hi: usize::MAX, ..
        } => inner.saturating_mul(*lo.max(&1) as u64),
        Expr::Repeat { hi, .. } => inner.saturating_mul(*hi as u64),
        // A Unicode class, such as all letters, is hundreds of byte ranges.
        Expr::Delegate { inner: class, .. } if class.contains("\\p") || class.contains("\\P") => 20,
        Expr::Delegate { inner: class, .. } => 1 + class.len() as u64 / 64,
        // A pattern that calls its own groups has no size that its shape shows.
        Expr::SubroutineCall(_) | Expr::AstNode(..) => u64::MAX,
        _ => inner.max(1),
    }
}

/// Whether matching is a fixed number of passes by an automaton. That includes the usual way to
/// combine rules: `^`, some look-aheads, and then a regular expression.
fn is_linear(expression: &Expr) -> bool {
    use fancy_regex::LookAround::{LookAhead, LookAheadNeg};
    let looks_ahead = |part: &&Expr| matches!(part, Expr::LookAround(inner, LookAhead | LookAheadNeg) if !has_irregular(inner));
    match expression {
        Expr::Concat(parts) if parts.first() == Some(&Expr::Assertion(StartText)) => {
            !parts[1..].iter().skip_while(looks_ahead).any(has_irregular)
        }
        _ => !has_irregular(expression),
    }
}

/// The work inside a look-around or an atomic group is forgotten when it succeeds, so no limit on
/// backtracking bounds a loop of further look-arounds there.
fn has_unbounded_loop(part: &Expr) -> bool {
    let irregular_loop =
        |inner: &Expr| matches!(inner, Expr::Repeat { hi: 2.., .. }) && has_irregular(inner);
    !is_regular(part) && part.has_descendant(irregular_loop)
}

fn has_irregular(expression: &Expr) -> bool {
    expression.has_descendant_or_self(|part| !is_regular(part))
}

/// Whether an automaton can match this part, leaving aside the parts in it.
fn is_regular(expression: &Expr) -> bool {
    matches!(
        expression,
        Expr::Empty
            | Expr::Any { .. }
            | Expr::Assertion(StartText | EndText)
            | Expr::Literal { .. }
            | Expr::Concat(_)
            | Expr::Alt(_)
            | Expr::Group(_)
            | Expr::Repeat { .. }
            | Expr::Delegate { .. }
    )
}
