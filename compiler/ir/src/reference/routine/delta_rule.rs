//! The states of linear attention, one column at a time.

use einfuse_core::{DeltaRule, Scalar, Sizes};

pub(super) fn evaluate(rule: &DeltaRule, args: &[&[Scalar]], sizes: &Sizes) -> Vec<Scalar> {
    let [heads, chunks, tokens, depth, width] =
        [&rule.heads, &rule.chunks, &rule.tokens, &rule.depth, &rule.width]
            .map(|dim| dim.eval(sizes) as usize);
    let [initial, decays, keys, values, recall] =
        [0, 1, 2, 3, 4].map(|arg| move |at: usize| args[arg][at].to_f64());
    let mut result = vec![Scalar::Float(0.0); heads * (chunks + 1) * depth * width];
    for (head, column) in (0..heads).flat_map(|head| (0..width).map(move |column| (head, column))) {
        let mut state = Vec::from_iter((0..depth).map(|k| initial((head * depth + k) * width + column)));
        for n in 0..=chunks {
            if n > 0 {
                let chunk = head * chunks + n - 1;
                let update = |token: usize| {
                    let recalled = || (0..depth).map(|k| recall(token * depth + k) * state[k]).sum();
                    (token, values(token * width + column) + if rule.recalls { recalled() } else { 0.0 })
                };
                let updates = Vec::from_iter((chunk * tokens..(chunk + 1) * tokens).map(update));
                for (k, element) in state.iter_mut().enumerate() {
                    let added: f64 =
                        updates.iter().map(|(token, update)| keys(token * depth + k) * update).sum();
                    *element = *element * decays(chunk * depth + k) + added;
                }
            }
            for (k, &element) in state.iter().enumerate() {
                result[((head * (chunks + 1) + n) * depth + k) * width + column] = Scalar::Float(element);
            }
        }
    }
    result
}
