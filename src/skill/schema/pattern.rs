//! What a regular expression costs, from its shape alone.

use fancy_regex::Expr;

use crate::text;

/// How often one match may backtrack. Only look-around and back-references backtrack at all.
pub const BACKTRACK_LIMIT: usize = 20_000;
/// The most states in one pattern, with its repetitions written out.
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
        Ok(Self {
            states,
            backtracks: tree.expr.has_descendant_or_self(|part| !is_regular(part)),
        })
    }

    /// An upper bound on the steps of matching `length` bytes.
    pub fn steps(self, length: usize) -> u64 {
        let length = length as u64;
        if self.backtracks {
            // Each backtrack may scan the text again.
            4000 + length * (200 + self.states)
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

/// Whether an automaton can match it, in time linear in the text.
fn is_regular(expression: &Expr) -> bool {
    use fancy_regex::Assertion::{EndText, StartText};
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
