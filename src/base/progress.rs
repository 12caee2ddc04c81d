//! Progress bars. They go to stderr, and only if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

#[cfg(any(feature = "model", feature = "oci"))]
pub fn bytes(label: &str, total: Option<u64>) -> ProgressBar {
    bar(
        label,
        total,
        "{msg:24!} {wide_bar} {bytes}/{total_bytes} {eta:>4}",
    )
}

/// For a download whose size is not known.
pub fn download(label: &str) -> ProgressBar {
    bar(label, None, "{wide_msg} {bytes} {elapsed:>4}")
}

pub fn count(label: &str, total: usize) -> ProgressBar {
    bar(
        label,
        Some(total as u64),
        "{msg:24!} {wide_bar} {pos}/{len} {eta:>4}",
    )
}

fn bar(label: &str, total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is a constant");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style)
        .with_message(super::text::printable(label))
        .with_finish(ProgressFinish::AndClear)
}
