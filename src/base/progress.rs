//! Progress bars. They go to stderr, and only if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

#[cfg(any(feature = "model", feature = "oci"))]
pub fn bytes(what: &str, total: Option<u64>) -> ProgressBar {
    bar(
        what,
        total,
        "{msg:24!} {wide_bar} {bytes}/{total_bytes} {eta:>4}",
    )
}

pub fn count(what: &str, total: usize) -> ProgressBar {
    bar(
        what,
        Some(total as u64),
        "{msg:24!} {wide_bar} {pos}/{len} {eta:>4}",
    )
}

fn bar(what: &str, total: Option<u64>, form: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(form).expect("it is constant");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style)
        .with_message(super::text::printable(what))
        .with_finish(ProgressFinish::AndClear)
}
