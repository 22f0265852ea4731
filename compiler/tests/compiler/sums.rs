//! Sums take just their own terms, and lose none of them.

use std::collections::HashMap;

use einfuse_compiler::{Options, compile_gradients_with};
use einfuse_ir::{Builder, ConvAxis, Coordinate, Result, Value};
use einfuse_plan::{DType, Dim, Func, Reduction, Scalar, Target, Tensor};
use einfuse_testkit::request;

use crate::harness::execute;

/// `f` of ones, and its gradient when element `at` of that result has the gradient `seed(at)`.
fn with_gradient(
    dtype: DType,
    shape: &[i64],
    seed: impl Fn(i64) -> f64,
    f: impl Fn(&mut Builder, &Value) -> Result<Value>,
) -> [Vec<f64>; 2] {
    let request = request(1);
    let compiled = compile_gradients_with(&request, &Options::new(Target::Cpu), &["x".into()], |b| {
        let x = b.input("x".into(), dtype, &dims(shape))?;
        let y = f(b, &x)?;
        b.output("y".into(), &y);
        Ok(())
    });
    let plan = compiled.unwrap().plan;
    let inputs = plan.inputs.iter().map(|port| {
        let buffer = &plan.buffers[port.buffer];
        let value = |at| match buffer.dtype {
            DType::I64 => Scalar::Int(0),
            _ => Scalar::Float(if port.name == "grad_output.y".into() { seed(at) } else { 1.0 }),
        };
        (port.name, Tensor::from_scalars(buffer.dtype, (0..buffer.len.generous()).map(value)))
    });
    let outputs = execute(&plan, &request.sizes, &HashMap::from_iter(inputs)).unwrap();
    [0, 1].map(|n| outputs[n].1.scalars().map(Scalar::to_f64).collect())
}

fn dims(shape: &[i64]) -> Vec<Dim> {
    shape.iter().copied().map(Dim::new).collect()
}

#[test]
fn sixteen_bit_scatters_do_not_stall() {
    for dtype in [DType::F16, DType::Bf16] {
        let positions = |b: &mut Builder| b.input("at".into(), DType::I64, &dims(&[4096]));
        let [counts, _] = with_gradient(
            dtype,
            &[4096],
            |_| 1.0,
            |b, x| {
                let (zeros, at) = (b.full(dtype, Scalar::Float(0.0), &dims(&[2]))?, positions(b)?);
                b.scatter(&zeros, x, &[Coordinate::Lookup(at)], Some(Reduction::Sum))
            },
        );
        assert_eq!(counts, [4096.0, 0.0], "{dtype}");

        let [_, of_embedding] = with_gradient(
            dtype,
            &[2, 2],
            |_| 1.0,
            |b, x| {
                let at = positions(b)?;
                b.take(x, 0, &at)
            },
        );
        assert_eq!(of_embedding, [4096.0, 4096.0, 0.0, 0.0], "{dtype}");
    }
}

#[test]
fn the_gradients_of_a_weight_that_is_used_many_times_all_count() {
    // The last use has the gradient 256, beside which `bf16` would lose each of the others.
    let seed = |at| if at >= 4 * 32 { 256.0 } else { 1.0 };
    let [_, gradient] = with_gradient(DType::Bf16, &[4, 4], seed, |b, w| {
        let mut uses = Vec::new();
        for step in 0..33 {
            let row = b.input(format!("row {step}").as_str().into(), DType::Bf16, &dims(&[4]))?;
            let product = b.matmul(&row, w)?;
            uses.push(b.binary(Func::Mul, &product, &row)?);
        }
        b.concat(&uses, 0)
    });
    assert_eq!(gradient, [288.0; 16]);
}

#[test]
fn a_nan_gradient_of_a_strided_convolution_reaches_only_its_window() {
    for (taps, stride) in [(3, 2), (1, 2), (2, 3), (5, 3)] {
        let seed = |at| if at == 1 { f64::NAN } else { 1.0 };
        let [_, gradient] = with_gradient(DType::F32, &[1, 1, 12], seed, |b, x| {
            let w = b.input("w".into(), DType::F32, &dims(&[1, 1, taps]))?;
            b.conv(x, &w, 1, &[ConvAxis { stride, dilation: 1, padding: (0, 0) }])
        });
        let spoilt = (0..12).filter(|&pixel| gradient[pixel as usize].is_nan());
        assert!(spoilt.eq(stride..stride + taps), "{taps} taps, stride {stride}: {gradient:?}");
    }
}
