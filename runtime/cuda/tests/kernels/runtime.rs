//! The engine: what is compiled, uploaded and captured, and what happens when something fails.

use std::sync::Arc;

use einfuse_cuda::{Error, Executable, Input, Options, Output, survey};
use einfuse_cuda_kernels::Error::TooLarge;
use einfuse_plan::*;
use einfuse_runtime::DeviceMemory;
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
        let kernel = Matmul { batch, rows, columns, depth, a, b, paired: None, math, epilogue, form };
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
    // Three tiles for the product and one pointwise kernel, whatever the number of layers.
    assert_eq!((loaded.kernels_compiled, loaded.weights_uploaded), (4, 3));
    let second = engine.load(s.plan()).unwrap();
    for m in [1, 300, 17, 64] {
        check_rows(&s, &first, m);
        check_rows(&s, &second, m + 1);
    }
    let after = engine.counters();
    assert_eq!((after.kernels_compiled, after.weight_bytes, after.graphs_captured), (4, 3 * 1024, 0));
    drop((first, second));
    assert_eq!(engine.counters().weight_bytes, 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn only_sizes_that_repeat_or_were_prepared_are_captured() {
    let (s, engine) = (layers(), crate::harness::open(Options { most_graphs: 2, ..options(2) }).unwrap());
    let executable = engine.load(s.plan()).unwrap();
    let after = |sizes: &[i64]| {
        sizes.iter().for_each(|&m| check_rows(&s, &executable, m));
        let counters = engine.counters();
        [counters.graphs_captured, counters.graphs_replayed, counters.graphs_kept]
    };
    assert_eq!(after(&[20]), [0, 0, 0]);
    assert_eq!(after(&[20, 20]), [1, 2, 1]);
    executable.prepare(&rows(7)).unwrap();
    assert_eq!(after(&[7]), [2, 3, 2]);
    assert_eq!(after(&[1, 2, 3, 4, 20, 7]), [2, 5, 2]);
    assert_eq!(after(&[4]), [3, 6, 2]);
    // The arena moves. The prepared graph is captured again at once, and the other when it next runs.
    assert_eq!(after(&[200]), [4, 6, 1]);
    assert_eq!(after(&[7, 4]), [5, 8, 2]);
    drop(executable);
    assert_eq!(engine.counters().graphs_kept, 0);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_capture_follows_only_a_run_that_succeeded_and_fails_only_once() {
    let (s, engine) = (layers(), engine(2));
    let executable = engine.load(s.plan()).unwrap();
    for _ in ["the first launch", "the capture"] {
        set("FAIL", "cuLaunchKernel:1");
        run(&executable, &rows(3), &inputs(&s, &rows(3))).unwrap_err();
        set("FAIL", "");
        check_rows(&s, &executable, 3);
    }
    assert_eq!((count("captures_begun"), engine.counters().graphs_captured), (1, 0));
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
    assert_eq!((engine.counters().graphs_captured, engine.counters().graphs_replayed), (2, 4));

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
    assert_eq!(engine.counters().graphs_replayed, 9);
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
    assert_eq!(load(folder.path().into()), (4, 0));
    let file = folder.path().join("kernels").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::File::options().write(true).open(&file).unwrap().set_len(100).unwrap();
    assert_eq!(load(folder.path().into()), (1, 3));
    assert_eq!(load(folder.path().into()), (0, 4));
    // No one can make a folder inside a file.
    assert_eq!(load(file.join("cache")), (4, 0));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_read_of_a_dead_buffer_is_caught() {
    let mut plan = Arc::unwrap_or_clone(layers().plan());
    // The fourth step now reads where the first wrote, and nothing has written since.
    plan.steps.remove(2);
    let executable = engine(2).load(Arc::new(plan)).unwrap();
    let result = run(&executable, &rows(5), &inputs(&layers(), &rows(5)));
    assert!(matches!(result, Err(Error::Driver { call: "cuLaunchKernel", .. })), "{result:?}");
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
