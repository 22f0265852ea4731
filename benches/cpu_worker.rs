//! einfuse's side of the CPU benchmarks: `cpu_worker MODEL THREADS [GRADIENT ...]`.
//!
//! It answers each line `[command, inputs file]` with a line of JSON, as `cpu_worker.py` does for other runtimes.

use std::error::Error;
use std::time::Instant;

use einfuse::{Device, Model, Session, SessionOptions, Shapes, Tensor, Tensors};
use serde_json::{Value, json};

const GENERATED_TOKENS: usize = 64;

fn timed<T>(work: impl FnOnce() -> einfuse::Result<T>) -> einfuse::Result<(f64, T)> {
    let started = Instant::now();
    let result = work()?;
    Ok((1e3 * started.elapsed().as_secs_f64(), result))
}

/// Greedy decoding of one sequence, from its last token and the cache of those before it.
fn generate(session: &Session, given: &Tensors) -> einfuse::Result<Vec<i64>> {
    let is_past = |name: &str| name.starts_with("past_key_values.");
    let mut cache =
        session.state([("past_key_values.*", "present.*")], given.iter().filter(|x| is_past(x.0)))?;
    let mut inputs: Tensors = given.clone().into_iter().filter(|(name, _)| !is_past(name)).collect();
    let mut tokens = Vec::new();
    while tokens.len() < GENERATED_TOKENS {
        let outputs = session.run_with_state(&inputs, &mut cache)?;
        let logits = outputs["logits"].values::<f32>()?;
        let token = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0) as i64;
        let mask = [&inputs["attention_mask"].values::<i64>()?[..], &[1]].concat();
        inputs.insert("input_ids", Tensor::new([1, 1], vec![token])?);
        inputs.insert("attention_mask", Tensor::new([1, mask.len()], mask)?);
        if let Some(position) = inputs.remove("position_ids") {
            inputs.insert("position_ids", Tensor::new([1, 1], vec![position.values::<i64>()?[0] + 1])?);
        }
        tokens.push(token);
    }
    Ok(tokens)
}

fn answer(session: &Session, command: &str, inputs: &Tensors) -> Result<Value, Box<dyn Error>> {
    let shapes = Shapes::new().inputs(inputs);
    Ok(match command {
        "run" => json!({"ms": timed(|| session.run(inputs))?.0}),
        "bind" => json!({"ms": timed(|| session.prepare(&shapes))?.0}),
        "generate" => {
            let (ms, tokens) = timed(|| generate(session, inputs))?;
            json!({"ms": ms, "tokens": tokens})
        }
        "profile" => {
            let steps = session.plan(&shapes)?.steps().into_iter().zip(session.profile(inputs)?.steps);
            Value::from_iter(steps.map(|(step, time)| {
                json!({"kind": step.kind, "ms": 1e3 * time.as_secs_f64(), "flops": step.flops, "bytes": step.bytes})
            }))
        }
        _ => return Err(format!("there is no command `{command}`").into()),
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, threads, gradients @ ..] = &arguments[..] else {
        return Err("this is a part of cpu.py and attention_backward.py; run those instead".into());
    };
    let options = SessionOptions::new().device(Device::Cpu).threads(threads.parse()?);
    let (ms, session) =
        timed(|| Session::with_options(&Model::load(model)?.with_gradients(gradients), &options))?;
    println!("{}", json!({"ms": ms, "name": format!("einfuse ({})", session.device_name())}));

    let (mut loaded, mut inputs) = (String::new(), Tensors::new());
    for line in std::io::stdin().lines() {
        let [command, path]: [String; 2] = serde_json::from_str(&line?)?;
        if path != loaded {
            // Copies, so that no run is the first to touch the pages of a mapped file.
            let copies = Tensors::load(&path)?.into_iter().map(|(name, x)| {
                Ok((name, Tensor::from_bytes(x.dtype(), x.shape(), x.bytes()?.into_owned())?))
            });
            (inputs, loaded) = (copies.collect::<einfuse::Result<_>>()?, path);
        }
        println!("{}", answer(&session, &command, &inputs)?);
    }
    Ok(())
}
