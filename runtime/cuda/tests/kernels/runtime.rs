//! The engine: what is compiled, uploaded and made a graph, and what happens when something fails.

use std::sync::Arc;

use einfuse_cuda::{Error, Executable, Input, Options, Output, survey};
use einfuse_cuda_kernels::Error::TooLarge;
use einfuse_plan::*;
use einfuse_runtime::{DeviceMemory, Rows};
use einfuse_simulator::control::{count, set};

use crate::harness::{assert_close, engine, inputs, on_cpu, options, run};
use crate::sketch::{Sketch, apply};

/// Three identical layers, each a product with its own weight and a pointwise step, over `m` rows.
fn layers() -> Sketch {
    let mut s = Sketch::new("m=?5 n=16 k=16");
    let mut x = s.input(DType::F32, "mn");
    for layer in 0..3 {
        let (a, b) = (Operand::new(x.buffer, s.index("mk")), s.weight(DType::F32, "kn"));
        let (y, mut epilogue) = (s.temporary(DType::F32, "mn"), Program::default());
        let product = epilogue.push(DType::F32, Op::Product);
        epilogue.stores.push(Store::new(product, y.buffer, y.index.clone()));
        let [batch, rows, columns, depth] = ["", "m", "n", "k"].map(|role| s.axes(role));
        let (math, form) = (Math::F32, Form::Plain);
        let kernel =
            Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form };
        s.step(Kernel::Matmul(Box::new(kernel)));

        x = if layer == 2 { s.output(DType::F32, "mn") } else { s.temporary(DType::F32, "mn") };
        let mut program = Program::default();
        let y = s.load(&mut program, &y);
        let value = apply(&mut program, Func::Tanh, &[y]);
        program.stores.push(Store::new(value, x.buffer, x.index.clone()));
        s.run_loop("mn", "", program);
    }
    s
}

/// The variants of the product and one pointwise kernel, whatever the number of layers.
const KERNELS: usize = 5;

fn rows(m: i64) -> Sizes {
    [("m", m)].into_iter().collect()
}

fn check_rows(s: &Sketch, executable: &Executable, m: i64) {
    let actual = run(executable, &rows(m), &inputs(s, &rows(m))).unwrap();
    assert_close(&actual, &on_cpu(s, &rows(m)), 1e-5, &format!("{m} rows"));
}

#[test]
#[ignore = "needs NVRTC"]
fn new_sizes_and_new_plans_compile_and_upload_nothing() {
    let (s, engine) = (layers(), crate::harness::open(Options { cache: None, ..options(2) }).unwrap());
    let first = engine.load(s.plan()).unwrap();
    let loaded = engine.counters();
    assert_eq!((loaded.kernels_compiled, loaded.weights_uploaded), (KERNELS, 3));
    let second = engine.load(s.plan()).unwrap();
    for m in [1, 300, 17, 64] {
        check_rows(&s, &first, m);
        check_rows(&s, &second, m + 1);
    }
    let after = engine.counters();
    assert_eq!((after.kernels_compiled, after.weight_bytes), (KERNELS, 3 * 1024));
    drop((first, second));
    assert_eq!(engine.counters().weight_bytes, 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn one_graph_serves_all_sizes_that_launch_the_same_kernels() {
    let (s, engine) = (layers(), engine(2));
    let executable = engine.load(s.plan()).unwrap();
    let after = |sizes: &[i64]| {
        sizes.iter().for_each(|&m| check_rows(&s, &executable, m));
        let counters = engine.counters();
        [counters.graphs_captured, counters.graphs_replayed]
    };
    assert_eq!(after(&[300]), [0, 0]);
    // The arena moves on the way.
    assert_eq!(after(&[301, 290, 700, 300]), [1, 4]);
    let updates = count("node_updates");
    assert_eq!((after(&[300]), count("node_updates")), ([1, 5], updates));
    // So few rows take another kernel.
    executable.prepare(&rows(2)).unwrap();
    assert_eq!(after(&[2, 300, 2]), [2, 8]);
    assert_eq!(count("captures_begun"), 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_graph_that_cannot_be_built_fails_only_one_run() {
    let (s, engine) = (layers(), engine(2));
    let executable = engine.load(s.plan()).unwrap();
    check_rows(&s, &executable, 3);
    set("FAIL", "cuGraphInstantiate:1");
    run(&executable, &rows(3), &inputs(&s, &rows(3))).unwrap_err();
    set("FAIL", "");
    check_rows(&s, &executable, 3);
    assert_eq!(engine.counters().graphs_captured, 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn an_output_in_place_starts_as_its_input_wherever_it_lies() {
    let mut s = Sketch::new("m=?5 n=16");
    let (x, total, mut program) = (s.input(DType::F32, "mn"), s.output(DType::F32, "mn"), Program::default());
    let terms = [s.load(&mut program, &x), s.load(&mut program, &total)];
    let sum = apply(&mut program, Func::Add, &terms);
    program.stores.push(Store::new(sum, total.buffer, total.index.clone()));
    s.run_loop("mn", "", program);
    let mut plan = Arc::unwrap_or_clone(s.plan());
    plan.outputs[0].in_place = Some(InPlace { input: "total".into(), filled: None });
    let engine = engine(2);
    let executable = engine.load(Arc::new(plan)).unwrap();
    let all = |value: f32| value.to_le_bytes().repeat(48);

    let mut total = all(10.0);
    executable.prepare(&rows(3)).unwrap();
    executable.run(&rows(3), &[&all(1.0)], &mut [&mut total]).unwrap();
    assert_eq!(total, all(11.0));
    let mut there = engine.allocate(total.len()).unwrap();
    there.write(&total).unwrap();
    for step in [2.0, 3.0] {
        executable.start(&rows(3), &[Input::Host(&all(step))], &mut [Output::Device(&mut *there)]).unwrap();
    }
    there.read(&mut total).unwrap();
    assert_eq!(total, all(16.0));
}

#[test]
#[ignore = "needs NVRTC"]
fn copies_of_any_length_keep_their_order_without_a_wait() {
    let engine = engine(2);
    // Several blocks of the ring, and a part of one.
    let bytes: Vec<_> = (0..5_000_001_u32).map(|n| (n % 251) as u8).collect();
    let (mut whole, mut part) = (engine.allocate(bytes.len()).unwrap(), engine.allocate(8).unwrap());
    set("LAG", "1000");
    let waits = count("host_waits");
    whole.write(&bytes).unwrap();
    let rows = Rows { count: 2, bytes: 3, from: (1, 251 * 19_000 + 10), to: (0, 5) };
    part.copy_from(&*whole, rows).unwrap();
    whole.write(&[9; 4]).unwrap();
    assert_eq!(count("host_waits"), waits);
    assert!(part.copy_from(&*whole, Rows { count: 3, ..rows }).is_err());
    let (mut copied, mut all) = ([0xff; 8], vec![0; bytes.len()]);
    part.read(&mut copied).and(whole.read(&mut all)).unwrap();
    assert_eq!(copied, [1, 2, 3, 0, 0, 11, 12, 13]);
    assert!(all[..4] == [9; 4] && all[4..] == bytes[4..]);
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_that_no_plan_uses_are_unloaded_past_a_limit() {
    let (s, other) = (layers(), crate::loops::gather([0, 1, 2], ""));
    for (most_idle_kernels, reloads) in [(100, false), (0, true)] {
        let engine = crate::harness::open(Options { most_idle_kernels, ..options(2) }).unwrap();
        drop(engine.load(s.plan()).unwrap());
        let _in_use = engine.load(other.plan()).unwrap();
        let loaded = count("modules_loaded");
        engine.load(other.plan()).unwrap();
        assert_eq!(count("modules_loaded"), loaded);
        check_rows(&s, &engine.load(s.plan()).unwrap(), 3);
        assert_eq!(count("modules_loaded") > loaded, reloads);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn tensors_stay_on_the_device_under_a_graph() {
    let (s, engine, sizes) = (layers(), engine(2), rows(5));
    let executable = engine.load(s.plan()).unwrap();
    let mut on_host = inputs(&s, &sizes);
    // The second buffer has room to spare, as a cache would.
    let (mut state, mut next) =
        (engine.allocate(on_host[0].bytes().len()).unwrap(), engine.allocate(1000).unwrap());
    state.write(on_host[0].bytes()).unwrap();
    for _ in 0..6 {
        executable.run_with(&sizes, &[Input::Device(&*state)], &mut [Output::Device(&mut *next)]).unwrap();
        std::mem::swap(&mut state, &mut next);
    }
    assert_eq!((engine.counters().graphs_captured, engine.counters().graphs_replayed), (1, 5));

    let mut bytes = vec![0; 320];
    executable.run_with(&sizes, &[Input::Device(&*state)], &mut [Output::Host(&mut bytes)]).unwrap();
    for _ in 0..7 {
        on_host = run(&executable, &sizes, &on_host).unwrap();
    }
    assert_eq!(bytes, on_host[0].bytes()[..]);

    next.write(&[1, 2, 3]).unwrap();
    next.read(&mut bytes[..3]).unwrap();
    assert_eq!(bytes[..3], [1, 2, 3]);
    assert_eq!(
        state.write(&[0; 321]).unwrap_err().to_string(),
        "the copy needs 321 bytes, but 320 were given"
    );
    let short = executable.run_with(&rows(6), &[Input::Device(&*state)], &mut [Output::Device(&mut *next)]);
    assert_eq!(short.unwrap_err().to_string(), "t0 needs 384 bytes, but 320 were given");
}

#[test]
#[ignore = "needs NVRTC"]
fn threads_share_an_executable() {
    let (s, engine) = (layers(), engine(2));
    let executable = engine.load(s.plan()).unwrap();
    std::thread::scope(|scope| {
        for m in [3, 40, 90] {
            let (s, executable) = (&s, &executable);
            scope.spawn(move || (0..4).for_each(|_| check_rows(s, executable, m)));
        }
    });
    assert!(engine.counters().graphs_replayed >= 9);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_profile_times_each_step_of_a_real_run() {
    let (s, sizes) = (layers(), rows(9));
    let (executable, mut output) = (engine(2).load(s.plan()).unwrap(), vec![0; 9 * 64]);
    let inputs = inputs(&s, &sizes);
    let profile =
        executable.profile(&sizes, &[Input::Host(inputs[0].bytes())], &mut [Output::Host(&mut output)]);
    assert_eq!(profile.unwrap().steps.len(), 6);
    assert_eq!(output, run(&executable, &sizes, &inputs).unwrap()[0].bytes()[..]);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_disk_cache_is_used_repaired_and_optional() {
    let (s, folder) = (layers(), tempfile::tempdir().unwrap());
    let load = |cache: std::path::PathBuf| {
        let engine = crate::harness::open(Options { cache: Some(cache), ..options(2) }).unwrap();
        check_rows(&s, &engine.load(s.plan()).unwrap(), 3);
        (engine.counters().kernels_compiled, engine.counters().kernels_read_from_cache)
    };
    assert_eq!(load(folder.path().into()), (KERNELS, 0));
    let file = folder.path().join("kernels").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::File::options().write(true).open(&file).unwrap().set_len(100).unwrap();
    assert_eq!(load(folder.path().into()), (1, KERNELS - 1));
    assert_eq!(load(folder.path().into()), (0, KERNELS));
    // No one can make a folder inside a file.
    assert_eq!(load(file.join("cache")), (KERNELS, 0));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_read_of_a_dead_buffer_is_caught() {
    let mut plan = Arc::unwrap_or_clone(layers().plan());
    // The fourth step now reads where the first wrote, and nothing has written since.
    plan.steps.remove(2);
    let executable = engine(2).load(Arc::new(plan)).unwrap();
    let result = run(&executable, &rows(5), &inputs(&layers(), &rows(5)));
    assert!(matches!(result, Err(Error::Driver { call: "cuLaunchKernelEx", .. })), "{result:?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn misuse_is_named() {
    let (s, engine) = (layers(), engine(2));
    let executable = engine.load(s.plan()).unwrap();
    let error = |sizes: &Sizes, inputs: &[&[u8]]| {
        executable.run(sizes, inputs, &mut [&mut [0; 64]]).unwrap_err().to_string()
    };
    assert_eq!(error(&rows(1), &[]), "the plan has 1 inputs, but 0 were given");
    assert_eq!(error(&rows(1), &[&[0; 63]]), "t0 needs 64 bytes, but 63 were given");
    assert_eq!(error(&rows(0), &[&[]]), "the plan does not admit the sizes [m=0]");
    assert!(matches!(
        executable.prepare(&rows(1 << 40)),
        Err(Error::Schedule(TooLarge { what: "rows", .. }))
    ));
    set("MEMORY", "1000000000");
    assert!(matches!(executable.prepare(&rows(1 << 30)), Err(Error::OutOfMemory { .. })));
    set("MEMORY", "");
    assert!(matches!(
        crate::harness::open(Options { ordinal: 9, ..Options::default() }),
        Err(Error::NoSuchDevice { ordinal: 9, .. })
    ));
    check_rows(&s, &executable, 2);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_failure_of_any_driver_call_is_an_error_and_leaks_nothing() {
    let (s, sizes) = (layers(), rows(5));
    let (inputs, options) = (inputs(&s, &sizes), options(2));
    let session = || -> Result<_, Error> {
        let executable = crate::harness::open(options.clone())?.load(s.plan())?;
        run(&executable, &sizes, &inputs)?;
        run(&executable, &sizes, &inputs)
    };
    let expected = session().unwrap();
    let mut failures = 0;
    loop {
        set("FAIL", &format!("cu:{}", failures + 1));
        let result = session();
        assert_eq!(count("captures_begun"), count("captures_ended"), "after {result:?}");
        match result {
            Ok(actual) => break assert_eq!(actual, expected),
            Err(_) => failures += 1,
        }
        assert_eq!(count("handles_created"), count("handles_destroyed"), "after failure {failures}");
    }
    set("FAIL", "");
    assert!(failures > 50, "{failures}");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_survey_lists_what_an_engine_uses() {
    let (engine, survey) = (engine(2), survey());
    assert_eq!(survey.devices.unwrap()[0], *engine.device());
    assert_eq!(engine.target(), Target::Cuda(80));
    assert_eq!(survey.libraries[0].1.as_ref().unwrap().path, einfuse_simulator::control::library_path());
    assert!(matches!(survey.libraries[1], ("NVRTC", Ok(_))));
}
