//! Checks that launches which overlap give the same bits as plain ones.

use crate::{DType, Graph, Model, Result, Session, SessionOptions, Shapes, Tensor, shape};

pub const DTYPE: DType = DType::Bf16;
const WIDTH: usize = 64;
/// A token's, and a prompt's.
const ROWS: [usize; 2] = [1, 40];
/// The first is made a launch at a time, and the others as a graph.
const RUNS: u64 = 3;

/// Short steps that each read what the last wrote, in memory that the arena reuses at once.
fn model() -> Result<Model> {
    let graph = Graph::new();
    let mut x = graph.input("x", DTYPE, shape!["rows", WIDTH]);
    for layer in 0..3 {
        let weight = super::cases::weight(&graph, &format!("w{layer}"), DTYPE, &[WIDTH, WIDTH], 1.0)?;
        x = x.matmul(&weight).layer_norm(1e-5);
    }
    graph.output("y", &x);
    graph.build()
}

pub fn check(options: &SessionOptions) -> Result<Option<String>> {
    let open = |model, overlap| Session::with_options(model, &SessionOptions { overlap, ..options.clone() });
    let model = model()?;
    let (overlapping, plain) = (open(&model, true)?, open(&model, false)?);
    for rows in ROWS {
        let plan = plain.plan(&Shapes::new().dim("rows", rows))?;
        // Each run has other inputs, so that what an earlier one left in the arena is a wrong answer.
        let inputs = (0..RUNS).map(|seed| plan.random_inputs(seed)).collect::<Result<Vec<_>>>()?;
        let queued = |inputs| Ok(overlapping.enqueue(inputs)?["y"].clone());
        let results = inputs.iter().map(queued).collect::<Result<Vec<Tensor>>>()?;
        for (inputs, result) in inputs.iter().zip(results) {
            if result.bytes()? != plain.run(inputs)?["y"].bytes()? {
                return Ok(Some(format!(
                    "at {rows} rows, overlapping launches give other bits than plain ones"
                )));
            }
        }
    }
    Ok(None)
}
