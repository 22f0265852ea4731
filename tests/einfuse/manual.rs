//! The manual's examples work. Its Rust ones are documentation tests.

use std::path::Path;

use einfuse::{CompileOptions, Model, Shapes, Target};

use crate::command_line::command;

fn blocks<'a>(page: &'a str, language: &'a str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn programs_compile() {
    let programs = blocks(include_str!("../../docs/ein.md"), "ein\n");
    assert!(!programs.is_empty());
    for program in programs {
        let model = Model::from_ein(program).unwrap_or_else(|error| panic!("{error}"));
        let dims = model.dims().into_iter();
        let shapes = dims.fold(Shapes::new(), |shapes, (name, size)| shapes.dim(name, size.unwrap_or(10)));
        model
            .compile(&shapes, &CompileOptions::new().target(Target::Cpu))
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn commands_on_the_examples_succeed() {
    let scripts = [include_str!("../../docs/command-line.md"), include_str!("../../docs/gradients.md")]
        .map(|page| blocks(page, "sh\n"))
        .concat();
    let lines: Vec<&str> =
        scripts.iter().flat_map(|script| script.lines()).filter(|line| line.contains("examples/")).collect();
    assert!(!lines.is_empty());
    for line in lines {
        let words = line.split_whitespace().skip(1).map(|word| word.trim_matches('\''));
        let output = command(Path::new(".")).args(words).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn the_manual_quotes_what_is_printed() {
    let pages = [include_str!("../../README.md"), include_str!("../../docs/explain.md")];
    let transcripts = pages.map(|page| blocks(page, "text\n$ einfuse ")).concat();
    assert!(!transcripts.is_empty());
    for transcript in transcripts {
        let (arguments, quoted) = transcript.split_once('\n').unwrap();
        let output = command(Path::new(".")).args(arguments.split(' ')).output().unwrap();
        assert!(String::from_utf8(output.stdout).unwrap().starts_with(quoted), "{arguments}");
    }
}
