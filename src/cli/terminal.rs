//! All that the commands print goes through here, since a model's names may hold a terminal's escape codes.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use clap::builder::styling::AnsiColor;
use einfuse_plan::printable;

use crate::{Error, Result};

/// Prints results. A reader that has had enough, as `head` does, is not an error.
pub fn print(text: &str) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    match writeln!(io::stdout().lock(), "{}", printable(text.trim_end())) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::io(Path::new("standard output"))(error))
        }
        _ => Ok(()),
    }
}

/// The label has a colour on a terminal, unless `NO_COLOR` is set.
pub fn tell(label: &str, message: impl Display) {
    let colour = if matches!(label, "note" | "help") { AnsiColor::Cyan } else { AnsiColor::Red };
    let style = colour.on_default().bold();
    // There is nowhere to report that standard error is closed.
    let _ =
        writeln!(anstream::stderr().lock(), "{style}{label}:{style:#} {}", printable(&message.to_string()));
}

pub fn note(message: impl Display) {
    tell("note", message);
}

/// Lines of cells in aligned columns. The columns numbered in `numeric` are aligned on the right.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>, numeric: &[usize]) -> String {
    let one_line = |cell: String| cell.replace('\n', "\\u000a");
    let rows: Vec<Vec<String>> =
        rows.into_iter().map(|row| row.into_iter().map(one_line).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            let padding = " ".repeat(width - cell.chars().count());
            if numeric.contains(&column) { padding + cell } else { cell.clone() + &padding }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    });
    lines.collect()
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}

pub fn time(duration: Duration) -> String {
    let time = milliseconds(duration);
    format!(
        "{time:.*} ms",
        if time < 1.0 {
            3
        } else if time < 100.0 {
            2
        } else {
            0
        }
    )
}

/// To about five significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size.fract() == 0.0 && size < 1e9 => format!("{value}"),
        size @ 1e-3..1e5 => format!("{value:.*}", (4 - size.log10().floor() as i32) as usize),
        _ => format!("{value:.4e}"),
    }
}
