//! Whole layers, from the graph builder through the compiler, against the float64 reference.

use einfuse_compiler::{Options, compile_with};
use einfuse_ir::{Builder, ConvAxis, Request, Result, Value, reference};
use einfuse_plan::{Affine, DType, Dim, Func, Math, Reduction, Scalar, Sizes, Tensor};

use einfuse_testkit::{check_run, random_graph, random_inputs, request, respell};

use crate::harness::{Implementations, engine, engine_as, run, tolerance};
use crate::sketch::random;

const WIDTH: i64 = 64;

fn dim(name: &str) -> Dim {
    Dim::named(name.into())
}

/// Seeded, and scaled so that a product with it keeps the size of its other operand.
fn weight(b: &mut Builder, shape: &[usize], terms: usize) -> Value {
    let values = random(DType::F32, shape.iter().product(), b.graph().node_count());
    let scaled = values.scalars().map(|value| Scalar::Float(value.to_f64() * (3.0 / terms as f64).sqrt()));
    b.constant(&Tensor::from_scalars(DType::F32, scaled).reshaped(shape.into()).unwrap())
}

fn linear(b: &mut Builder, x: &Value, outputs: i64) -> Result<Value> {
    let inputs = b.size_of(&x.shape[x.rank() - 1]) as usize;
    let (w, bias) = (weight(b, &[inputs, outputs as usize], inputs), weight(b, &[outputs as usize], 9));
    let product = b.matmul(x, &w)?;
    b.binary(Func::Add, &product, &bias)
}

fn rms_norm(b: &mut Builder, x: &Value) -> Result<Value> {
    let squares = b.binary(Func::Mul, x, x)?;
    let mean = b.mean(&squares, &[2])?;
    let root = b.unary(Func::Sqrt, &mean)?;
    b.binary(Func::Div, x, &root)
}

/// Embeddings, grouped heads over a growing cache under a causal and a padding mask, and a gated MLP.
fn decoder(b: &mut Builder) -> Result<()> {
    let (batch, length, past) = (dim("batch"), dim("length"), dim("past"));
    let (total, head) = (&past + &length, Dim::new(16));
    let tokens = b.input("tokens".into(), DType::I64, &[batch.clone(), length.clone()])?;
    let table = weight(b, &[10, WIDTH as usize], 1);
    let x = b.take(&table, 0, &tokens)?;
    let normed = rms_norm(b, &x)?;
    let heads = |b: &mut Builder, group: i64| {
        let projected = linear(b, &normed, 32 * group)?;
        let split =
            b.reshape(&projected, &[batch.clone(), length.clone(), 2.into(), group.into(), head.clone()])?;
        b.transpose(&split, &[0, 2, 3, 1, 4])
    };
    let q = heads(b, 2)?;
    let mut cached = |name: &str| {
        let old = b.input(
            name.into(),
            DType::F32,
            &[batch.clone(), 2.into(), 1.into(), past.clone(), head.clone()],
        )?;
        let new = heads(b, 1)?;
        let all = b.concat(&[old, new], 3)?;
        b.output(format!("new {name}").as_str().into(), &all);
        Ok::<_, einfuse_ir::Error>(all)
    };
    let (k, v) = (cached("keys")?, cached("values")?);

    let k = b.transpose(&k, &[0, 1, 2, 4, 3])?;
    let scores = b.matmul(&q, &k)?;
    let scores = b.with_scalar(Func::Mul, &scores, 0.25)?;
    let ahead =
        b.index(&[length.clone(), total.clone()], &(Affine::axis(1) - &Affine::new(past, [(0, Dim::ONE)])))?;
    let causal = b.with_scalar(Func::Le, &ahead, 0.0)?;
    let real = b.input("real".into(), DType::Bool, &[batch.clone(), 1.into(), 1.into(), 1.into(), total])?;
    let seen = b.binary(Func::And, &causal, &real)?;
    let lowest = b.scalar(DType::F32, f32::MIN.into());
    let scores = b.select(&seen, &scores, &lowest)?;
    let weights = b.softmax(&scores, &[4])?;
    let mixed = b.matmul(&weights, &v)?;
    let mixed = b.transpose(&mixed, &[0, 3, 1, 2, 4])?;
    let mixed = b.reshape(&mixed, &x.shape)?;
    let attended = linear(b, &mixed, WIDTH)?;
    let x = b.binary(Func::Add, &x, &attended)?;

    let normed = rms_norm(b, &x)?;
    let (gate, up) = (linear(b, &normed, 72)?, linear(b, &normed, 72)?);
    let gate = b.unary(Func::Sigmoid, &gate)?;
    let gated = b.binary(Func::Mul, &gate, &up)?;
    let down = linear(b, &gated, WIDTH)?;
    let x = b.binary(Func::Add, &x, &down)?;
    b.output("hidden".into(), &x);
    Ok(())
}

/// A channels-first image through a strided, a depthwise and a pointwise convolution, then pooled.
fn convolutional(b: &mut Builder) -> Result<()> {
    let mut x =
        b.input("image".into(), DType::F32, &[dim("batch"), 3.into(), dim("height"), dim("width")])?;
    for (shape, groups, stride) in [([16, 3, 3, 3], 1, 2), ([16, 1, 3, 3], 16, 1), ([24, 16, 1, 1], 1, 1)] {
        let (filter, margin) = (weight(b, &shape, shape[1..].iter().product()), shape[2] as i64 / 2);
        x = b.conv(&x, &filter, groups, &[ConvAxis { stride, dilation: 1, padding: (margin, margin) }; 2])?;
        x = b.with_scalar(Func::Max, &x, 0.0)?;
    }
    let pooled = b.reduce(Reduction::Max, &x, &[2, 3])?;
    b.output("features".into(), &x);
    b.output("pooled".into(), &pooled);
    Ok(())
}

/// Compiles once for the first sizes, runs at each of them, and gives the kernels that ran.
fn check(emit: fn(&mut Builder) -> Result<()>, math: Math, all_sizes: &[Sizes]) -> Vec<&'static str> {
    let (engine, request) = (engine(4), Request { sizes: all_sizes[0].clone(), ..Request::default() });
    let compiled =
        compile_with(&request, &Options { precision: Some(math), ..Options::new(engine.target()) }, emit)
            .unwrap();
    let (plan, executable) = (&compiled.plan, engine.load(compiled.plan.clone()).unwrap());
    for sizes in all_sizes {
        let named = plan.inputs.iter().map(|port| {
            let buffer = &plan.buffers[port.buffer];
            let shape = port.shape.iter().map(|extent| extent.eval(sizes) as usize).collect();
            (
                port.name,
                random(buffer.dtype, buffer.len.eval(sizes) as usize, port.buffer).reshaped(shape).unwrap(),
            )
        });
        let named: Vec<_> = named.collect();
        let inputs: Vec<_> = named.iter().map(|input| input.1.clone()).collect();
        let actual = run(&executable, sizes, &inputs).unwrap();
        for (actual, (name, expected)) in
            actual.iter().zip(reference::run(&compiled.graph, sizes, &named).unwrap())
        {
            assert_eq!(actual.len(), expected.len());
            for (got, wanted) in actual.scalars().zip(expected.scalars()) {
                let error = (got.to_f64() - wanted.to_f64()).abs();
                assert!(error <= tolerance(math), "{math:?} {sizes:?}: {name} has {got}, not {wanted}");
            }
        }
    }
    executable.implementations(&all_sizes[0]).unwrap().iter().map(|step| step.name).collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn a_decoder_layer_takes_a_prompt_and_then_tokens() {
    let sizes = [[2, 70, 3], [1, 1, 300], [3, 5, 1]]
        .map(|sizes| ["batch", "length", "past"].into_iter().zip(sizes).collect());
    for math in [Math::F32, Math::Bf16] {
        let kernels = check(decoder, math, &sizes);
        assert!(kernels.contains(&"flash_attention"), "{kernels:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_convolutional_network_takes_any_batch_and_image() {
    let sizes = [[1, 15, 13], [5, 6, 9], [2, 1, 2]]
        .map(|sizes| ["batch", "height", "width"].into_iter().zip(sizes).collect());
    for math in [Math::Tf32, Math::F16] {
        let kernels = check(convolutional, math, &sizes);
        assert!(kernels.contains(&"implicit_gemm") && kernels.contains(&"depthwise_conv"), "{kernels:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_product_is_not_paired_with_one_that_makes_its_operand() {
    let powers = |b: &mut Builder| {
        let shape = [8, 8].map(Dim::new);
        let (x, w) = (b.input("x".into(), DType::F32, &shape)?, b.input("w".into(), DType::F32, &shape)?);
        let once = b.matmul(&x, &w)?;
        b.matmul(&x, &once).map(|twice| b.output("y".into(), &twice))
    };
    assert_eq!(check(powers, Math::F32, &[Sizes::default()]).len(), 2);
}

#[test]
#[ignore = "needs NVRTC"]
fn random_graphs_match_the_reference() {
    let engine = engine(4);
    for seed in crate::random::seeds() {
        for generate in [
            random_graph,
            respell::attention,
            respell::head_matmul,
            respell::conv,
            respell::projections,
            respell::column_sums,
            respell::square_matrices,
        ] {
            let request = request(2 + seed as i64 % 11);
            let compiled =
                compile_with(&request, &Options::new(engine.target()), |b| generate(b, seed)).unwrap();
            let (plan, sizes) = (&compiled.plan, &request.sizes);
            let run = |inputs: &[&[u8]], outputs: &mut [&mut [u8]]| {
                let result = engine.load(plan.clone()).and_then(|loaded| loaded.run(sizes, inputs, outputs));
                result.map_err(|error| error.to_string())
            };
            let inputs = random_inputs(&compiled.graph, sizes, seed);
            let result = check_run(&compiled.graph, plan, sizes, &inputs, 2e-4, run);
            assert_eq!(result, Ok(()), "seed {seed}\n{}", plan.to_text(sizes));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn merged_projections_match_the_reference_on_hopper() {
    let (engine, request) = (engine_as("sm_90", 4), request(21));
    let options = Options { precision: Some(Math::Bf16), ..Options::new(engine.target()) };
    let before = einfuse_simulator::control::count("wgmma");
    for seed in 0..4 {
        let compiled = compile_with(&request, &options, |b| respell::projections(b, seed)).unwrap();
        let (plan, sizes) = (&compiled.plan, &request.sizes);
        let run = |inputs: &[&[u8]], outputs: &mut [&mut [u8]]| {
            let result = engine.load(plan.clone()).and_then(|loaded| loaded.run(sizes, inputs, outputs));
            result.map_err(|error| error.to_string())
        };
        let result =
            check_run(&compiled.graph, plan, sizes, &random_inputs(&compiled.graph, sizes, seed), 5e-2, run);
        assert_eq!(result, Ok(()), "seed {seed}\n{}", plan.to_text(sizes));
    }
    assert!(einfuse_simulator::control::count("wgmma") > before);
}
