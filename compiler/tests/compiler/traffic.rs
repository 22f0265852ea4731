//! What passes between steps is as narrow, and as little, as it can be.

use einfuse_compiler::{Options, compile_with};
use einfuse_ir::{Builder, ConvAxis, Result, Value};
use einfuse_plan::{Affine, DType, Dim, Func, Math, Place, Reduction, Scalar, Target};
use einfuse_testkit::{LENGTH, random_inputs, random_tensor, request};

use crate::harness::{input, run, run_on};

#[test]
fn a_residual_network_keeps_only_sixteen_bit_images() {
    let options = Options { precision: Some(Math::F16), ..Options::new(Target::Cpu) };
    let compiled = compile_with(&request(1), &options, |b| {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut conv = |b: &mut Builder, x: &Value| -> Result<Value> {
            let [w, bias] = [vec![4, 4, 3, 3], vec![4, 1, 1]]
                .map(|shape| b.constant(&random_tensor(&mut rng, DType::F32, shape)));
            let y = b.conv(x, &w, 1, &[ConvAxis { stride: 1, dilation: 1, padding: (1, 1) }; 2])?;
            b.binary(Func::Add, &y, &bias)
        };
        let x = input(b, "x", &[1, 4, 6, 6])?;
        let stem = conv(b, &x)?;
        let mut window = [0, 1, 2, 3].map(Affine::axis);
        window[3] = Affine::new(-1, [(3, Dim::ONE), (4, Dim::ONE)]);
        let shape = [1, 4, 6, 6, 3].map(Dim::new);
        let windows = b.reindex(&stem, &shape, &window, Some(Scalar::Float(f64::NEG_INFINITY)))?;
        let mut x = b.reduce(Reduction::Max, &windows, &[4]).and_then(|x| b.reshape(&x, &shape[..4]))?;
        for has_projection in [true, false, false] {
            let shortcut = if has_projection { conv(b, &x)? } else { x.clone() };
            let branch = conv(b, &x).and_then(|y| b.unary(Func::Tanh, &y)).and_then(|y| conv(b, &y))?;
            x = b.binary(Func::Add, &branch, &shortcut).and_then(|y| b.unary(Func::Tanh, &y))?;
        }
        b.output("y".into(), &x);
        Ok(())
    });
    let (compiled, sizes) = (compiled.unwrap(), request(1).sizes);
    let kept = compiled.plan.buffers.iter().filter(|buffer| buffer.place == Place::Arena);
    assert_eq!(kept.map(|buffer| buffer.dtype).collect::<Vec<_>>(), [DType::F16; 8]);
    run_on(&compiled, &sizes, &random_inputs(&compiled.graph, &sizes, 0), 0.05).unwrap();
}

#[test]
fn inputs_of_one_length_are_converted_together() {
    let compiled = compile_with(&request(1), &Options::new(Target::Cpu), |b| {
        for (name, len) in [("a", 70), ("b", 9), ("c", 70), ("d", 70)] {
            let converted = input(b, name, &[len]).and_then(|x| b.cast(&x, DType::F64))?;
            b.output(name.to_uppercase().as_str().into(), &converted);
        }
        Ok(())
    });
    let compiled = compiled.unwrap();
    assert_eq!(compiled.plan.steps.iter().map(|step| step.writes().len()).collect::<Vec<_>>(), [3, 1]);
    run(&compiled, &request(1).sizes, 0).unwrap();
}

/// A language model finds where packed sequences start in this way, and builds its mask from that.
#[test]
fn counting_the_jumps_in_positions_that_have_none_takes_no_work() {
    for (first, kinds) in [(-1, &["pointwise"][..]), (-5, &["pointwise", "scan"])] {
        let compiled = compile_with(&request(100), &Options::new(Target::Cpu), |b| {
            let length = Dim::named(LENGTH.into());
            let positions = b.index(std::slice::from_ref(&length), &Affine::axis(0))?;
            let before = b.full(DType::I64, Scalar::Int(first), &[Dim::ONE])?;
            let all = b.concat(&[before, positions.clone()], 0)?;
            let steps =
                b.slice(&all, 0, &Dim::ZERO, &length, 1).and_then(|x| b.binary(Func::Sub, &positions, &x))?;
            let jumps = b.with_scalar(Func::Eq, &steps, 1.0).and_then(|x| b.unary(Func::Not, &x))?;
            let counts = b.cast(&jumps, DType::I64).and_then(|x| b.scan(Reduction::Sum, &x, 0))?;
            b.output("counts".into(), &counts);
            Ok(())
        });
        let compiled = compiled.unwrap();
        assert!(compiled.plan.kinds().ends_with(kinds), "{:?}", compiled.plan.kinds());
        run(&compiled, &request(100).sizes, 0).unwrap();
    }
}
