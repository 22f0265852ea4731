//! The command line. It is in the library so that other front ends can offer it, but is not a stable API.

mod arguments;
mod bench;
mod check;
mod comparison;
mod doctor;
mod inputs;
mod inspect;
mod run;
mod self_test;
mod terminal;
mod tuning;

use std::ffi::OsString;

use clap::Parser;

use self::arguments::{Arguments, Command};
use crate::Error;

const SUCCESS: u8 = 0;
const ERROR: u8 = 1;
const WRONG_USAGE: u8 = 2;
const FAILED_CHECK: u8 = 3;

/// What a command has to say.
struct Report {
    results: String,
    /// Why a check failed, if one did.
    failures: Vec<String>,
}

impl From<String> for Report {
    fn from(results: String) -> Self {
        Self { results, failures: Vec::new() }
    }
}

/// Runs a command line, whose first word is the program's name, and returns the exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments.command,
        Err(error) => {
            // There is nowhere to report that the help could not be printed.
            let _ = error.print();
            return if error.use_stderr() { WRONG_USAGE } else { SUCCESS };
        }
    };
    let report = match &command {
        Command::Plan(arguments) => inspect::plan(arguments),
        Command::Explain(arguments) => inspect::explain(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::check(arguments),
        Command::Bench(arguments) => bench::bench(arguments),
        Command::Doctor(arguments) => doctor::doctor(arguments),
    };
    match report.and_then(|report| terminal::print(&report.results).map(|()| report.failures)) {
        Ok(failures) if failures.is_empty() => SUCCESS,
        Ok(failures) => {
            failures.iter().for_each(|failure| terminal::tell("failed", failure));
            FAILED_CHECK
        }
        Err(error) => {
            terminal::tell("error", &error);
            help(&error).into_iter().for_each(|help| terminal::tell("help", help));
            ERROR
        }
    }
}

/// Says how to fix an error, in terms of the command line's options.
fn help(error: &Error) -> Option<String> {
    Some(match error {
        Error::UnboundDimensions { names } => {
            let flags = names.iter().map(|name| format!("--dim {}", quoted(&format!("{name}=N"))));
            format!("add {}, or give tensors with --input", flags.collect::<Vec<_>>().join(" "))
        }
        Error::NeedsValues { name } => format!("add --input {}", quoted(&format!("{name}=FILE.npy"))),
        Error::DimensionConflict { name, sizes, sources } if sources[0] == crate::shapes::IN_THE_MODEL => {
            format!("to override the model's value, add --dim {}", quoted(&format!("{name}={}", sizes[1])))
        }
        Error::IndexOutOfRange(_) => {
            "check the values of the input or weight that this index comes from".into()
        }
        Error::DeviceUnavailable(_) => {
            "`einfuse doctor` lists what was found, and the CPU needs none of it".into()
        }
        _ => return None,
    })
}

/// A word as a shell needs it.
fn quoted(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_alphanumeric() || "_-.=/:".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
