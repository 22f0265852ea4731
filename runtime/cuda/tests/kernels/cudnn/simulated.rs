//! The descriptors and pointers that cuDNN would be given, evaluated by the simulator, against the float64 reference.

use einfuse_compiler::Compiled;
use einfuse_cuda::{Engine, Executable};
use einfuse_cuda_kernels::{Libraries, Tuning, select};
use einfuse_plan::{DType, Dim, Func, Math, Scalar, Sizes, Tensor};
use einfuse_simulator::control;
use einfuse_testkit::{LENGTH, check_run, random_inputs, respell};

use crate::harness::Implementations;

use super::layers::{self, Finish, Layer, axis};
use super::{choices, compile, engine, resnet, sizes};
use crate::sketch::random;

/// Relative to the largest output. That of f32 is far too tight for TF32.
pub fn tolerance(math: Math) -> f64 {
    match math {
        Math::F16 | Math::Tf32 => 2e-3,
        Math::Bf16 => 2e-2,
        _ => 2e-6,
    }
}

pub fn try_run(
    compiled: &Compiled,
    executable: &Executable,
    sizes: &Sizes,
    tolerance: f64,
) -> Result<(), String> {
    let inputs = random_inputs(&compiled.graph, sizes, 1);
    check_run(&compiled.graph, &compiled.plan, sizes, &inputs, tolerance, |inputs, outputs| {
        executable.run(sizes, inputs, outputs).map_err(|error| error.to_string())
    })
}

/// Checks a layer at two sizes, and gives what ran it and the number of calls to cuDNN in a run.
fn check(engine: &Engine, layer: &Layer) -> (String, u64) {
    let compiled = layer.compile();
    let executable = engine.load(compiled.plan.clone()).unwrap();
    let [choice] = &choices(&executable, &sizes(3))[..] else { panic!("{layer:?} is not one convolution") };
    let calls = control::count("cudnn");
    for length in [3, 5] {
        let outcome = try_run(&compiled, &executable, &sizes(length), tolerance(layer.math()));
        outcome.unwrap_or_else(|error| panic!("{layer:?} ({choice}): {error}"));
    }
    (choice.to_string(), (control::count("cudnn") - calls) / 2)
}

#[test]
#[ignore = "needs NVRTC"]
fn each_layer_takes_its_route_and_keeps_its_meaning() {
    let engine = engine("precompiled");
    for (layer, route) in layers::precompiled() {
        let (choice, calls) = check(&engine, &layer);
        assert!(calls == 1 && super::route_of(&choice) == route, "{layer:?}: {choice}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn other_epilogues_are_compiled_into_the_call_unless_the_shape_varies() {
    let engine = engine("all");
    for layer in layers::compiled() {
        // The first load may try the engine's ReLU on a NaN.
        engine.load(layer.compile().plan).unwrap();
        let launches = control::count("launches");
        let (choice, _) = check(&engine, &layer);
        assert!(choice.ends_with("compiled into the same call"), "{layer:?}: {choice}");
        assert_eq!(control::count("launches") - launches, 2);
        let (choice, _) = check(&engine, &Layer { image: vec![0, 8, 5, 6], ..layer });
        assert!(choice.ends_with("after it does the epilogue"), "{choice}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_spelling_of_a_convolution_runs_on_cudnn() {
    let engine = engine("all");
    for seed in 0..40 {
        let math = [Math::F32, Math::F16][seed as usize % 2];
        let compiled = compile(Some(math), |b| respell::conv(b, seed));
        let executable = engine.load(compiled.plan.clone()).unwrap();
        let choices = choices(&executable, &sizes(3));
        assert!(choices.len() == 1 && choices[0].name == "cudnn", "seed {seed}: {choices:?}");
        let outcome = try_run(&compiled, &executable, &sizes(3), tolerance(math));
        outcome.unwrap_or_else(|error| panic!("seed {seed} ({}): {error}", choices[0]));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn both_gradients_run_on_cudnn_or_else_on_our_kernel() {
    for (engines, is_taken) in [("all", true), ("none", false)] {
        for layer in layers::trained() {
            let compiled = layer.differentiate();
            let executable = engine(engines).load(compiled.plan.clone()).unwrap();
            let all = executable.implementations(&sizes(3)).unwrap().into_iter().zip(&compiled.plan.steps);
            let ran: Vec<_> =
                all.filter(|(_, step)| step.kind() == "conv_backward").map(|(ran, _)| ran).collect();
            assert!(
                ran.len() >= 2 && ran.iter().all(|ran| (ran.name == "cudnn") == is_taken),
                "{layer:?}: {ran:#?}"
            );
            try_run(&compiled, &executable, &sizes(3), tolerance(layer.math())).unwrap();
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_small_resnet_runs_in_every_precision() {
    let weights = |shape: Vec<usize>, terms: usize| {
        let values = random(DType::F32, shape.iter().product(), terms);
        let scaled =
            values.scalars().map(|value| Scalar::Float(value.to_f64() * (3.0 / terms as f64).sqrt()));
        Tensor::from_scalars(DType::F32, scaled).reshaped(shape).unwrap()
    };
    for batch in [Dim::new(2), Dim::named(LENGTH.into())] {
        for math in [Math::F32, Math::Tf32, Math::F16, Math::Bf16] {
            let image = [batch.clone(), Dim::new(3), Dim::new(16), Dim::new(16)];
            let compiled = compile(Some(math), |b| resnet::emit(b, &image, 8, &[2, 1], &weights));
            let (engine, launches) = (engine("all"), control::count("launches"));
            let executable = engine.load(compiled.plan.clone()).unwrap();
            executable.schedule(&sizes(3)).unwrap();
            let calls = control::count("cudnn");
            try_run(&compiled, &executable, &sizes(3), tolerance(math)).unwrap();
            assert_eq!(
                control::count("cudnn") - calls,
                12,
                "{math:?}: {:?}",
                choices(&executable, &sizes(3))
            );
            // With the probes of cuDNN's ReLU, which came before the run.
            let schedule = select(
                &compiled.plan,
                engine.hardware(),
                &Libraries::default(),
                &sizes(3),
                &Tuning::default(),
            );
            let listed = schedule.unwrap().summary().concat();
            assert_eq!(listed.len() as u64, control::count("launches") - launches, "{math:?}: {listed:#?}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_result_that_is_kept_in_f32_does_not_overflow_in_f16() {
    for (engines, images) in [("all", 2), ("precompiled", 2), ("all", 0)] {
        let compiled = compile(Some(Math::F16), |b| {
            let images = if images == 0 { b.dim(&Dim::named(LENGTH.into())) } else { Dim::new(images) };
            let x = b.input("x".into(), DType::F32, &[images, Dim::new(8), Dim::new(4), Dim::new(4)])?;
            let w = b.constant(&Tensor::vector(vec![500f32; 8 * 8 * 9]).reshaped(vec![8, 8, 3, 3]).unwrap());
            let x = b.with_scalar(Func::Add, &x, 100.0)?;
            let y = b.conv(&x, &w, 1, &[axis(1, 1, (1, 1)); 2])?;
            b.output("y".into(), &y);
            Ok(())
        });
        let executable = engine(engines).load(compiled.plan.clone()).unwrap();
        assert_eq!(choices(&executable, &sizes(3))[0].name, "cudnn");
        try_run(&compiled, &executable, &sizes(3), tolerance(Math::F16)).unwrap();
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_relu_is_left_to_cudnn_only_if_it_keeps_a_nan() {
    let compiled = compile(None, |b| {
        let x = b.input("x".into(), DType::F16, &[2, 8, 4, 4].map(Dim::new))?;
        let w = b.constant(&random(DType::F16, 8 * 8 * 9, 1).reshaped(vec![8, 8, 3, 3]).unwrap());
        let y = b.conv(&x, &w, 1, &[axis(1, 1, (1, 1)); 2])?;
        let y = b.with_scalar(Func::Max, &y, 0.0)?;
        b.output("y".into(), &y);
        Ok(())
    });
    let nans = [Tensor::from_scalars(DType::F16, vec![Scalar::Float(f64::NAN); 2 * 8 * 4 * 4])];
    for (engines, is_fused) in [("all", true), ("lossy", false)] {
        let executable = engine(engines).load(compiled.plan.clone()).unwrap();
        let choice = choices(&executable, &sizes(3)).remove(0);
        assert!(choice.name == "cudnn" && choice.reason.contains("same call") == is_fused, "{choice}");
        let outputs = crate::harness::run(&executable, &sizes(3), &nans).unwrap();
        assert!(outputs[0].scalars().all(|value| value.to_f64().is_nan()), "{choice}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn only_preparing_records_the_call_into_a_graph() {
    let compiled = Layer { finish: Finish::Clip, filter_is_input: true, ..Layer::default() }.compile();
    for prepares in [false, true] {
        let engine = engine("all");
        let executable = engine.load(compiled.plan.clone()).unwrap();
        let run = || try_run(&compiled, &executable, &sizes(3), tolerance(Math::F16)).unwrap();
        if prepares {
            executable.prepare(&sizes(3)).unwrap()
        } else {
            run()
        }
        let counts =
            || ["graph_launches", "cudnn", "launches", "allocations", "captures_begun"].map(control::count);
        let before = counts();
        run();
        assert_eq!([0, 1, 2, 3, 4].map(|n| counts()[n] - before[n]), [prepares.into(), 1, 3, 0, 0]);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_filter_is_packed_once_for_every_plan_and_size() {
    let (engine, layer) =
        (engine("all"), Layer { image: vec![0, 8, 5, 6], finish: Finish::Nothing, ..Layer::default() });
    let compiled = layer.compile();
    let executables = [0, 1].map(|_| engine.load(compiled.plan.clone()).unwrap());
    let kernels = control::count("modules_loaded");
    for (executable, length) in executables.iter().zip([3, 7]) {
        try_run(&compiled, executable, &sizes(length), tolerance(Math::F16)).unwrap();
    }
    let counters = engine.counters();
    assert_eq!(
        (counters.weights_uploaded, counters.weight_bytes),
        (1, 2 * layer.filter.iter().product::<usize>())
    );
    assert_eq!(control::count("modules_loaded"), kernels);
}

#[test]
#[ignore = "needs NVRTC"]
fn an_engine_may_end_while_another_captures() {
    let compiled = Layer { image: vec![0, 8, 3, 3], ..Layer::default() }.compile();
    let load = || engine("all").load(compiled.plan.clone()).unwrap();
    std::thread::scope(|scope| {
        let ending = scope.spawn(|| {
            (0..20).for_each(|_| drop(load()));
            control::count("faults")
        });
        while !ending.is_finished() {
            let executable = load();
            (1..30).for_each(|length| executable.prepare(&sizes(length)).unwrap());
        }
        assert_eq!(ending.join().unwrap(), 0);
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn an_answer_is_asked_for_once_for_each_shape() {
    let (engine, compiled) = (engine("all"), Layer { image: vec![0, 8, 5, 6], ..Layer::default() }.compile());
    let choice = |length| choices(&engine.load(compiled.plan.clone()).unwrap(), &sizes(length))[0].name;
    assert_eq!(choice(3), "cudnn");
    control::set("CUDNN", "none");
    assert_eq!([3, 4].map(choice), ["cudnn", "implicit_gemm"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn our_kernel_runs_where_cudnn_does_not_and_says_why() {
    let falls_back = |engine: &Engine, layer: &Layer, reason: &str| {
        let (choice, calls) = check(engine, layer);
        assert!(calls == 0 && choice.starts_with("implicit_gemm") && choice.ends_with(reason), "{choice}");
    };
    let layer = Layer::default;
    for image in [vec![2, 8, 5, 6], vec![0, 8, 5, 6]] {
        let reason = "cuDNN declined: it has no engine for the graph (EINFUSE_SIMULATOR_CUDNN is none)";
        falls_back(&engine("none"), &Layer { image, ..layer() }, reason);
    }
    falls_back(&engine("all"), &Layer { dtype: DType::F64, ..layer() }, "it is not used for f64");
    let four_axes = Layer { image: vec![1, 8, 2, 2, 2, 2], filter: vec![8, 8, 2, 2, 2, 2], ..layer() };
    falls_back(&engine("all"), &four_axes, "it takes 3 spatial axes, not 4");
    falls_back(&crate::harness::engine(4), &layer(), "cuDNN is turned off");
    control::set("FAIL", "cudnnCreate:2");
    falls_back(&engine("all"), &layer(), "cudnnCreate gave status 5000: cudnnCreate: injected failure");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_failure_of_any_cudnn_call_gives_an_error_or_the_right_result_and_leaks_nothing() {
    let compiled = Layer { finish: Finish::Nothing, ..Layer::default() }.compile();
    let live = || control::count("handles_created") - control::count("handles_destroyed");
    let mut errors = 0;
    for ordinal in 1.. {
        let (faults, handles, engine) = (control::count("faults"), live(), engine("all"));
        control::set("FAIL", &format!("cudnn:{ordinal}"));
        let executable = engine.load(compiled.plan.clone()).unwrap();
        let run = || try_run(&compiled, &executable, &sizes(3), tolerance(Math::F16));
        // The second run is captured.
        if let Err(error) = run().and_then(|()| run()) {
            assert!(error.starts_with("cuDNN failed") && error.ends_with("injected failure"), "{error}");
            errors += 1;
        }
        control::set("FAIL", "");
        run().unwrap();
        drop((executable, engine));
        assert_eq!(live(), handles);
        if control::count("faults") == faults {
            break;
        }
    }
    assert!(errors > 0);
}
