//! `check`.

use serde_json::json;

use super::arguments::{CheckArguments, Format};
use super::comparison::Comparison;
use super::run::{Job, described};
use super::terminal::{note, table};
use super::{Report, inputs};
use crate::{Error, Result, progress};

pub fn check(arguments: &CheckArguments) -> Result<Report> {
    let Job { session, plan, inputs, .. } = arguments.execution.start()?;
    let outputs = session.run(&inputs)?;
    let names: Vec<&str> = outputs.iter().map(|(name, _)| name).collect();
    let (against, expected) = if arguments.expected.is_empty() {
        (
            "the unfused float64 reference",
            progress::during("running the reference", || plan.reference(&inputs))?,
        )
    } else {
        let entries = inputs::read(&arguments.expected, &names)?.into_iter();
        ("the expected tensors", entries.map(|(name, tensor)| Ok((name, tensor?))).collect::<Result<_>>()?)
    };
    if expected.is_empty() {
        return Err(Error::InvalidTensor("there is no expected tensor to compare with".into()));
    }

    let rtol = arguments.rtol.unwrap_or_else(|| plan.tolerance());
    let mut rows = vec![["output", "type", "max error", "atol", "result"].map(String::from).to_vec()];
    let (mut entries, mut failures) = (Vec::new(), Vec::new());
    for (name, want) in &expected {
        let got = outputs.get(name).ok_or_else(|| Error::unknown("output", name, &names))?;
        let (max_error, atol, fault) = if got.shape() == want.shape() {
            let comparison = Comparison::new(got, want, rtol, arguments.atol)?;
            (comparison.max_error, comparison.atol, comparison.fault(got.shape()))
        } else {
            (
                f64::NAN,
                f64::NAN,
                Some(format!("its shape is {:?}, but should be {:?}", got.shape(), want.shape())),
            )
        };
        let result = if fault.is_some() { "FAILED" } else { "ok" };
        rows.push(vec![
            name.into(),
            format!("{got:?}"),
            format!("{max_error:.1e}"),
            format!("{atol:.1e}"),
            result.into(),
        ]);
        entries.push(json!({"name": name, "passed": fault.is_none(), "max_error": max_error, "atol": atol}));
        failures.extend(fault.map(|fault| format!("output `{name}`: {fault}")));
    }
    for name in names.iter().filter(|name| expected.get(name).is_none()) {
        note(format_args!("output `{name}` has no expected tensor, and was not checked"));
    }

    let results = match arguments.execution.format {
        Format::Text => {
            let device = described(&session);
            format!("device   {device}\nagainst  {against}, with rtol {rtol:e}\n\n{}", table(rows, &[2, 3]))
        }
        Format::Json => {
            let (device, passed) = (session.device().to_string(), failures.is_empty());
            format!("{:#}", json!({"device": device, "passed": passed, "rtol": rtol, "outputs": entries}))
        }
    };
    Ok(Report { results, failures })
}
