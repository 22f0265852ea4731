//! Whatever a file holds, the front end gives a graph or an error.

use einfuse_core::{DType, Tensor};
use einfuse_onnx::Model;

use crate::author::*;

#[test]
fn damage_to_any_byte_is_survived() {
    let draft = Draft::new(&[
        "a = Conv(x, w) pads=[1,1] strides=[2]",
        "b = MaxPool(a) kernel_shape=[2]",
        "c = Reshape(b, shape)",
        "d = Slice(c, zero, shape)",
        "y = Softmax(d) axis=-1",
    ]);
    let draft = draft.input("x", DType::F32, "n, 1, 8").weight("w", noise(&[2, 1, 3], 0));
    let whole = draft.weight("shape", ints(&[2, -1])).weight("zero", ints(&[0, 0])).bytes();
    let build = |bytes: Vec<u8>| {
        let model = Model::from_bytes(bytes, None)?;
        einfuse_ir::build(&model, &request(&model, &[("x", counting(&[2, 1, 8]))]))
    };
    assert!(build(whole.clone()).is_ok());
    let mut refused = 0;
    for position in 0..whole.len() {
        assert!(build(whole[..position].to_vec()).is_err());
        for byte in [0, 1, 0x7f, 0x80, 0xff] {
            let mut damaged = whole.clone();
            damaged[position] = byte;
            refused += usize::from(build(damaged).is_err());
        }
    }
    assert!(refused > whole.len());
}

/// The operators that the manual lists.
fn operators() -> Vec<String> {
    let page = einfuse_onnx::operator_manual();
    let lists = page.split_once("\n## Operators").unwrap().1.lines().filter(|line| line.starts_with('`'));
    lists.flat_map(|line| line.split(", ")).map(|name| name.trim_matches('`').into()).collect()
}

#[test]
fn every_operator_survives_ill_fitting_inputs() {
    let tensors: [Tensor; 12] = [
        counting(&[]),
        counting(&[0]),
        counting(&[2]),
        counting(&[2, 2]),
        counting(&[1, 2, 2]),
        counting(&[1, 0, 2, 2]),
        counting(&[1, 2, 2, 2]),
        tensor(DType::Bool, &[1], &[1.0]),
        int(0),
        ints(&[]),
        ints(&[1, -1]),
        ints(&[i64::MAX, i64::MIN]),
    ];
    let (mut state, mut ran) = (1_usize, 0);
    let mut draw = |limit: usize| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 33) % limit
    };
    for operator in operators() {
        for round in 0..300 {
            let names = &["a", "b", "c", "d", "e"][..[0, 1, 2, 2, 2, 3, 3, 3, 4, 5][round % 10]];
            let inputs: Vec<Tensor> = names.iter().map(|_| tensors[draw(tensors.len())].clone()).collect();
            let node = format!("y = {operator}({})", names.join(", "));
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| try_apply(&node, &inputs)));
            ran += usize::from(outcome.unwrap_or_else(|_| panic!("{node} panics on {inputs:?}")).is_ok());
        }
    }
    assert!(ran > 1000, "only {ran} of the calls fitted");
}
