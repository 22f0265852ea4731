//! Progress bars. They are drawn on standard error if it is a terminal, and leave nothing behind.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const REDRAW_INTERVAL: Duration = Duration::from_millis(120);

/// Shows a spinner, for work of unknown length.
pub fn during<T>(doing: &str, work: impl FnOnce() -> T) -> T {
    let _spinner = start(doing, None, "{spinner} {prefix} {elapsed}");
    work()
}

#[cfg(feature = "cli")]
pub fn counter(doing: &str, count: usize) -> ProgressBar {
    start(doing, Some(count as u64), "{prefix} [{bar:30}] {pos}/{len} {eta} {wide_msg}")
}

pub fn transfer(doing: &str, bytes: Option<u64>) -> ProgressBar {
    start(doing, bytes, "{prefix} [{bar:30}] {bytes}/{total_bytes} {bytes_per_sec}")
}

fn start(doing: &str, length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style.progress_chars("=> ")).with_prefix(doing.to_owned());
    let bar = bar.with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(REDRAW_INTERVAL);
    }
    bar
}
