//! Greedy text generation with SmolLM2, whose key/value cache grows on the device.
//!
//! ```sh
//! python examples/export_smollm2.py smollm2 --prompt "The capital of France is"
//! cargo run --release --example generate -- smollm2
//! ```
//!
//! The script also records the tokens that PyTorch chooses, and this fails unless it chooses the same.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use einfuse::{Model, Session, State, Tensor, Tensors};

/// Feeds the model some tokens, and returns the likeliest next one.
fn advance(session: &Session, cache: &mut State, tokens: &[i64]) -> einfuse::Result<i64> {
    let (old, new) = (cache.length()?, tokens.len());
    let inputs = [
        ("input_ids", Tensor::new([1, new], tokens.to_vec())?),
        ("position_ids", Tensor::new([1, new], (old as i64..).take(new).collect())?),
        ("attention_mask", Tensor::new([1, old + new], vec![1_i64; old + new])?),
    ];
    let outputs = session.run_with_state(inputs, cache)?;
    let logits = outputs["logits"].values::<f32>()?;
    let last = &logits[logits.len() / new * (new - 1)..];
    Ok((0..last.len()).max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap_or(0) as i64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: generate FOLDER")?);
    let session = Session::new(&Model::load(folder.join("model.onnx"))?)?;
    let text = Tensors::load(folder.join("text.safetensors"))?;
    let (prompt, expected) = (text["prompt"].values::<i64>()?, text["pytorch_tokens"].values::<i64>()?);
    let (spellings, starts) = (text["spellings"].bytes()?, text["spelling_starts"].values::<i64>()?);
    let show = |token: i64| {
        let [start, end] = [token, token + 1].map(|token| starts[token as usize] as usize);
        std::io::stdout().write_all(&spellings[start..end]).and_then(|()| std::io::stdout().flush())
    };

    prompt.iter().try_for_each(|&token| show(token))?;
    let mut cache = session.state([("past_key_values.*", "present.*")], &Tensors::new())?;
    let (mut generated, mut times) = (Vec::new(), Vec::new());
    while generated.len() < expected.len() {
        let started = Instant::now();
        let token = advance(&session, &mut cache, generated.last().map_or(&prompt, std::slice::from_ref))?;
        times.push(started.elapsed());
        generated.push(token);
        show(token)?;
    }

    if generated != *expected {
        return Err(format!("einfuse chose the tokens {generated:?}, but PyTorch chose {expected:?}").into());
    }
    times.sort();
    let (count, plans, device) = (generated.len(), session.counters().plans_made, session.device());
    let median = times.get(count / 2).ok_or("there are no tokens to generate")?;
    println!(
        "\n\nAll {count} tokens match PyTorch's. {plans} plans on {device}; the median token took {median:.1?}."
    );
    Ok(())
}
