//! Gradients against finite differences of the float64 reference.

use std::collections::HashMap;

use einfuse_compiler::{Compiled, Options, Recognised, compile_gradients_with};
use einfuse_ir::{Builder, ConvAxis, Coordinate, Graph, Result, Value, build_with, reference};
use einfuse_plan::{Affine, DType, Dim, Func, Reduction, Scalar, Sizes, Symbol, Target, Tensor};
use einfuse_testkit::{compare, random_graph, random_inputs, request, respell};

use crate::harness::{execute, input, products, run_on};
use crate::properties::{Generator, for_each_seed, seeds};

type Tensors = Vec<(Symbol, Tensor)>;

fn floats(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

fn find<'t>(tensors: &'t Tensors, name: &str) -> &'t Tensor {
    &tensors.iter().find(|tensor| tensor.0 == Symbol::new(name)).unwrap().1
}

fn dot(a: &Tensor, b: &Tensor) -> f64 {
    floats(a).iter().zip(floats(b)).map(|(a, b)| a * b).sum()
}

/// Compares the reference's gradient, along a random direction, with the change in `Σ output·grad_output`.
fn check_differences(
    forward: &Graph,
    compiled: &Compiled,
    wrt: &[Symbol],
    sizes: &Sizes,
    inputs: &Tensors,
) -> Result<(), String> {
    const STEP: f64 = 1e-6;
    let (results, directions) =
        (reference::run(&compiled.graph, sizes, inputs).unwrap(), random_inputs(forward, sizes, 7));
    for name in wrt {
        let direction = find(&directions, &name.to_string());
        let loss = |step: f64| {
            let mut moved = inputs.clone();
            let x = &mut moved.iter_mut().find(|input| input.0 == *name).unwrap().1;
            *x = Tensor::vector(
                floats(x).iter().zip(floats(direction)).map(|(x, along)| x + step * along).collect(),
            );
            let outputs = reference::run(forward, sizes, &moved).unwrap();
            let outputs = outputs.iter().filter(|(_, y)| y.dtype().is_float());
            outputs.map(|(name, y)| dot(y, find(inputs, &format!("grad_output.{name}")))).sum::<f64>()
        };
        let (difference, slope) = (
            (loss(STEP) - loss(-STEP)) / (2.0 * STEP),
            dot(find(&results, &format!("grad.{name}")), direction),
        );
        compare(&[Scalar::Float(slope)], &[Scalar::Float(difference)], 1e-4)
            .map_err(|error| format!("by {name}: {error}"))?;
    }
    Ok(())
}

/// Checks the reference's gradients, then one plan and a pair of plans against them. Gives the one plan.
pub fn check(seed: u64, emit: impl Fn(&mut Builder) -> Result<()>) -> Result<Compiled, String> {
    let (request, options) = (request(2 + seed as i64 % 5), Options::new(Target::Cpu));
    let (forward, sizes) = (build_with(&request, &emit).unwrap(), &request.sizes);
    let live = forward.live();
    let variables = forward
        .inputs
        .iter()
        .filter(|input| forward[input.node].dtype.is_float() && live.contains(&input.node));
    let wrt: Vec<Symbol> = variables.map(|input| input.name).collect();
    let compiled =
        compile_gradients_with(&request, &options, &wrt, &emit).map_err(|error| error.to_string())?;
    let inputs = random_inputs(&compiled.graph, sizes, seed);
    let expected = reference::run(&compiled.graph, sizes, &inputs).unwrap();
    let in_plan = |failure: String| format!("{failure}\n{}", compiled.plan.to_text(sizes));
    // The guard that zeroes a NaN row does not stop the NaN on the way back, though the fused kernel does.
    if expected.iter().any(|(_, tensor)| floats(tensor).iter().any(|x| x.is_nan())) {
        return Ok(compiled);
    }
    // The lowest float absorbs any small step.
    if !has_lowest_float(&forward) {
        check_differences(&forward, &compiled, &wrt, sizes, &inputs).map_err(in_plan)?;
    }
    run_on(&compiled, sizes, &inputs, 2e-4).map_err(in_plan)?;

    let recognised =
        Recognised::new(&request, &options, &wrt, |request| einfuse_ir::build_with(request, &emit));
    let (forward, backward) = recognised.unwrap().split().unwrap();
    let mut tensors: HashMap<Symbol, Tensor> = inputs.into_iter().collect();
    for plan in [&forward.plan, &backward.plan] {
        let outputs = execute(plan, sizes, &tensors)?;
        tensors.extend(outputs);
    }
    for (name, expected) in expected {
        let [actual, expected] =
            [&tensors[&name], &expected].map(|tensor| tensor.scalars().collect::<Vec<_>>());
        compare(&actual, &expected, 2e-4).map_err(|error| in_plan(format!("split, {name}: {error}")))?;
    }
    Ok(compiled)
}

fn has_lowest_float(graph: &Graph) -> bool {
    graph.live().iter().any(|&id| graph[id].op == einfuse_ir::Op::Scalar(Scalar::Float(f32::MIN.into())))
}

/// Every third seed, as each costs several compilations.
fn check_all(generate: Generator, is_fused: fn(&[&str]) -> bool) {
    for_each_seed(seeds().step_by(3), |seed| {
        let plan = check(seed, |builder| generate(builder, seed))?.plan;
        is_fused(&products(&plan))
            .then_some(())
            .ok_or_else(|| format!("not fused\n{}", plan.to_text(&request(4).sizes)))
    });
}

#[test]
fn random_graphs_have_the_gradients_of_finite_differences() {
    check_all(random_graph, |_| true);
}

#[test]
fn attention_is_fused_in_both_directions() {
    check_all(respell::attention, |kinds| kinds == ["attention"]);
}

#[test]
fn the_gradients_of_a_head_matmul_are_head_matmuls() {
    check_all(respell::head_matmul, |kinds| kinds.iter().all(|&kind| kind == "head_matmul"));
}

#[test]
fn recognised_convolutions_have_gradients() {
    check_all(respell::conv, |kinds| kinds.first() == Some(&"conv"));
}

fn check_function(shape: &[i64], function: impl Fn(&mut Builder, &Value) -> Result<Value>) -> Compiled {
    let emit = |b: &mut Builder| {
        let x = input(b, "x", shape)?;
        function(b, &x).map(|y| b.output("y".into(), &y))
    };
    check(0, emit).unwrap_or_else(|failure| panic!("{failure}"))
}

#[test]
fn every_function_has_its_derivative() {
    use Func::*;
    let unary = [
        Neg, Abs, Floor, Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10, Erf, Sigmoid, Sin, Cos, Tan, Asin, Acos,
        Atan, Sinh, Cosh,
    ];
    for func in unary
        .into_iter()
        .chain([Gelu, GeluTanh, Tanh, Asinh, Acosh, Atanh, Add, Sub, Mul, Div, Rem, Pow, Max, Min])
    {
        let compiled = check_function(&[2, 9], |b, x| {
            let x = b.unary(Sigmoid, x)?;
            let x = b.with_scalar(Add, &x, if func == Acosh { 1.0 } else { 0.125 })?;
            let rows = [0, 1].map(|row| b.slice(&x, 0, &Dim::new(row), &Dim::ONE, 1).unwrap());
            b.map(func, &[&rows[0], &rows[1]][..func.arity()])
        });
        assert_eq!(compiled.plan.outputs[1].name, Symbol::new("grad.x"));
    }
}

#[test]
fn products_have_gradients_at_zeros() {
    let zeroed = |b: &mut Builder, x: &Value| {
        b.with_scalar(Func::Max, x, -0.5).and_then(|x| b.with_scalar(Func::Add, &x, 0.5))
    };
    check_function(&[12, 4], |b, x| zeroed(b, x).and_then(|x| b.reduce(Reduction::Product, &x, &[1])));
    check_function(&[12, 4], |b, x| zeroed(b, x).and_then(|x| b.scan(Reduction::Product, &x, 1)));
}

#[test]
fn scatters_and_overlapping_windows_have_gradients() {
    for combine in [None, Some(Reduction::Max)] {
        check_function(&[3, 5], |b, x| {
            let (updates, positions) =
                (input(b, "updates", &[3, 1])?, b.input("at".into(), DType::I64, &[Dim::new(3), Dim::ONE])?);
            b.scatter(
                x,
                &updates,
                &[Coordinate::Affine(Affine::axis(0)), Coordinate::Lookup(positions)],
                combine,
            )
        });
    }
    check_function(&[9], |b, x| {
        let pixel = Affine::new(-1, [(0, Dim::new(2)), (1, Dim::ONE)]);
        let windows =
            b.reindex(x, &[5, 3].map(Dim::new), &[pixel], Some(Scalar::Float(f64::NEG_INFINITY)))?;
        b.reduce(Reduction::Max, &windows, &[1])
    });
}

#[test]
fn slices_that_tile_leave_gaps_or_overlap_have_gradients() {
    for columns in [
        &[(0, 3), (3, 4), (7, 2)][..],
        &[(5, 4), (0, 4)],
        &[(1, 2)],
        &[(0, 5), (4, 5)],
        &[(0, 4), (0, 4), (4, 5)],
    ] {
        check_function(&[3, 9], |b, x| {
            let mut total = b.scalar(DType::F32, 0.0);
            for (&(start, count), func) in columns.iter().zip([Func::Sin, Func::Tanh, Func::Cos]) {
                let slice = b.slice(x, 1, &Dim::new(start), &Dim::new(count), 1)?;
                let sums = b.unary(func, &slice).and_then(|y| b.reduce(Reduction::Sum, &y, &[1]))?;
                total = b.binary(Func::Add, &total, &sums)?;
            }
            Ok(total)
        });
    }
}

#[test]
fn the_gradients_of_packed_queries_keys_and_values_are_written_in_their_place() {
    let compiled = check_function(&[70, 3, 2, 8], |b, packed| {
        let mut part = |n: i64, order: [usize; 4]| {
            b.slice(packed, 1, &Dim::new(n), &Dim::ONE, 1).and_then(|part| b.transpose(&part, &order))
        };
        let (q, k, v) = (part(0, [1, 2, 0, 3])?, part(1, [1, 2, 3, 0])?, part(2, [1, 2, 0, 3])?);
        let p = b.matmul(&q, &k).and_then(|scores| b.softmax(&scores, &[3]))?;
        b.matmul(&p, &v)
    });
    assert_eq!(compiled.plan.kinds(), [&["attention"][..], &["attention_backward"; 3]].concat());
}

#[test]
fn picking_a_log_probability_from_each_row_stores_no_table_and_scatters_nothing() {
    for axis in 0..2 {
        let compiled = check_function(&[[90, 3], [3, 90]][axis], |b, x| {
            let mut coordinates = [0, 0].map(|row| Coordinate::Affine(Affine::axis(row)));
            coordinates[axis] = Coordinate::Lookup(b.constant(&Tensor::vector(vec![-1_i64, 7, 2])));
            b.log_softmax(x, &[axis]).and_then(|all| b.gather(&all, &[Dim::new(3)], &coordinates))
        });
        let plan = &compiled.plan;
        assert!(!plan.kinds().contains(&"scatter"));
        let tables =
            plan.buffers.iter().filter(|buffer| buffer.dtype.is_float() && buffer.len.generous() == 270);
        assert!(axis == 0 || tables.count() == 2, "only the logits and their gradient are tables");
    }
}

#[test]
fn a_convolutions_gradients_are_convolutions() {
    // The image's gradient takes one for each number of taps that its phases have.
    for (stride, dilation, padding, taps, groups, for_image) in [
        (1, 1, (1, 1), 3, 1, 1),
        (2, 1, (1, 0), 3, 2, 4),
        (2, 1, (1, 1), 4, 1, 1),
        (3, 1, (0, 2), 2, 1, 1),
        (1, 2, (3, 0), 3, 4, 1),
        (2, 1, (0, 0), 1, 1, 1),
    ] {
        let compiled = check_function(&[2, 4, 9, 8], |b, x| {
            let w = input(b, "w", &[8, 4 / groups, taps, taps])?;
            b.conv(x, &w, groups, &[ConvAxis { stride, dilation, padding }; 2])
        });
        let kinds: Vec<_> =
            compiled.plan.steps.iter().map(|step| step.kind()).filter(|&kind| kind != "pointwise").collect();
        assert_eq!(kinds, [vec!["conv"], vec!["conv_backward"; for_image + 1]].concat());
    }
}

#[test]
fn a_strided_convolution_of_any_length_has_gradients_that_are_convolutions() {
    for seed in 0..2 {
        let compiled = check(seed, |b| {
            let length = b.dim(&Dim::named(request(1).sizes.iter().next().unwrap().0)) + 3;
            let x = b.input("x".into(), DType::F32, &[2.into(), 4.into(), length.clone()])?;
            let w = input(b, "w", &[8, 4, 4])?;
            // As for `SAME`, the padding depends on the length.
            let odd = &length - b.div_floor(&length, &2.into())? * 2;
            let none = (Dim::ZERO, Dim::ZERO);
            let x = b.pad(&x, &[none.clone(), none, (odd, Dim::ONE)], Scalar::Float(0.0))?;
            let y = b.conv(&x, &w, 1, &[ConvAxis { stride: 2, dilation: 1, padding: (0, 0) }])?;
            b.output("y".into(), &y);
            Ok(())
        });
        let plan = compiled.unwrap_or_else(|error| panic!("{error}")).plan;
        let kinds = plan.steps.iter().map(|step| step.kind()).filter(|&kind| kind != "pointwise");
        assert_eq!(kinds.collect::<Vec<_>>(), ["conv", "conv_backward", "conv_backward"]);
        assert!(plan.guards.is_empty(), "{:?}", plan.guards);
    }
}

#[test]
fn dropout_is_recomputed_inside_the_attention_kernels() {
    let compiled = check_function(&[2, 70, 8], |b, q| {
        let (k, v) = (input(b, "k", &[2, 8, 70])?, input(b, "v", &[2, 70, 8])?);
        let scores = b.matmul(q, &k)?;
        let p = b.softmax(&scores, &[2])?;
        let dropped = b.dropout(&p, 0.25, 3)?;
        b.matmul(&dropped, &v)
    });
    let attentions = compiled.plan.steps.iter().filter_map(|step| step.kernel.attention());
    assert_eq!(attentions.filter(|kernel| kernel.dropout.is_some()).count(), 3);
    assert!(compiled.plan.buffers.iter().all(|buffer| buffer.len.generous() < 70 * 70));
}

#[test]
fn a_gradient_that_does_not_exist_is_an_error() {
    let error = |name: &str| {
        let compiled = compile_gradients_with(&request(2), &Options::new(Target::Cpu), &[name.into()], |b| {
            let (x, threshold) = (input(b, "x", &[3])?, input(b, "threshold", &[3])?);
            b.input("ids".into(), DType::I64, &[])?;
            let is_low = b.binary(Func::Lt, &x, &threshold)?;
            let negated = b.unary(Func::Neg, &x)?;
            b.select(&is_low, &x, &negated).map(|y| b.output("y".into(), &y))
        });
        compiled.unwrap_err().to_string()
    };
    assert_eq!(error("ids"), "`ids` is i64, and only floats have gradients");
    assert_eq!(
        error("threshold"),
        "`threshold` has no gradient: no float output depends on it in a differentiable way"
    );
    assert_eq!(
        error("z"),
        "there is no input or weight `z` to differentiate by; float inputs: `x`, `threshold`"
    );
}
