//! Tuning, by a clock that counts the simulator's work. A library's call is then the fastest.

use std::fs;
use std::path::{Path, PathBuf};

use einfuse_cuda::{Engine, Options, Progress};
use einfuse_plan::*;
use einfuse_simulator::control::{count, set};
use tempfile::TempDir;

use crate::attention::band;
use crate::cublaslt::{biased, product};
use crate::gradients::gradients;
use crate::harness::{
    Implementation, Implementations, assert_close, inputs, on_cpu, options, run, tolerance,
};
use crate::sketch::Sketch;

/// A cache with no choices, but with the kernels that other tests have compiled.
struct Cache(TempDir);

impl Cache {
    fn new() -> Self {
        let (folder, kernels) =
            (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
        fs::create_dir_all(&kernels).unwrap();
        std::os::unix::fs::symlink(kernels, folder.path().join("kernels")).unwrap();
        Self(folder)
    }

    fn options(&self) -> Options {
        let options = options(2);
        set("CLOCK", "work");
        Options { cache: Some(self.0.path().into()), cublaslt: true, ..options }
    }

    fn engine(&self) -> Engine {
        crate::harness::open(self.options()).unwrap()
    }

    fn only_record(&self) -> PathBuf {
        let only_child = |folder: PathBuf, _| {
            let children: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
            <[_; 1]>::try_from(children).unwrap()[0].clone()
        };
        ["step", "libraries", "bucket"].into_iter().fold(self.0.path().join("tuning"), only_child)
    }
}

fn layer(rows: i64) -> Sketch {
    product(&format!("m=?{rows} n=24 k=32"), Math::F32, ["mk", "kn", "mn"], biased)
}

/// How many steps got a choice, and what went wrong on the way.
fn tune(engine: &Engine, sketch: &Sketch) -> (usize, Vec<Progress>) {
    let mut told = Vec::new();
    let tuned = engine.tune(&sketch.plan(), &sketch.sizes, &mut |progress| told.push(progress)).unwrap();
    told.retain(|progress| !matches!(progress, Progress::Trying { .. }));
    (tuned, told)
}

/// Checks the sketch against the CPU, and gives what ran its last step.
fn check(engine: &Engine, sketch: &Sketch, math: Math) -> Implementation {
    let executable = engine.load(sketch.plan()).unwrap();
    let ran = executable.implementations(&sketch.sizes).unwrap().pop().unwrap();
    let actual = run(&executable, &sketch.sizes, &inputs(sketch, &sketch.sizes)).unwrap();
    assert_close(&actual, &on_cpu(sketch, &sketch.sizes), 2.0 * tolerance(math), &ran.reason);
    ran
}

fn is_tuned(engine: &Engine, rows: i64) -> bool {
    check(engine, &layer(rows), Math::F32).reason.contains("; tuned: best of ")
}

#[test]
#[ignore = "needs NVRTC"]
fn candidates_that_are_wrong_or_fail_are_reported_and_dropped() {
    let cache = Cache::new();
    let engine = cache.engine();
    set("CUBLASLT", "faulty");
    let (tuned, told) = tune(&engine, &layer(40));
    let ran = check(&engine, &layer(40), Math::F32);
    set("CUBLASLT", "");

    let [Progress::Dropped { candidate, cause: wrong, .. }, Progress::Dropped { cause: failed, .. }] =
        &told[..]
    else {
        panic!("{told:?}")
    };
    assert!(tuned == 1 && candidate.starts_with("cublaslt (its heuristic's choice 1,"), "{candidate}");
    assert!(wrong.starts_with("element 959 is ") && failed.starts_with("cuBLASLt failed"), "{told:?}");
    assert!(ran.to_string().starts_with("cublaslt: its heuristic's choice 3,"), "{ran}");
    assert_eq!(ran.reason.matches("; dropped cublaslt").count(), 2, "{ran}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_choice_serves_its_bucket_in_later_engines_and_is_made_once() {
    let cache = Cache::new();
    assert!(!is_tuned(&cache.engine(), 40));
    assert_eq!(tune(&cache.engine(), &layer(40)), (1, vec![]));

    let later = cache.engine();
    assert_eq!([32, 33, 64, 65].map(|rows| is_tuned(&later, rows)), [false, true, true, false]);
    let launches = count("launches");
    assert_eq!((tune(&later, &layer(50)), count("launches")), ((0, vec![]), launches));
    assert_eq!(tune(&later, &layer(65)), (1, vec![]));
    assert!(is_tuned(&later, 100) && is_tuned(&later, 40));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_choice_holds_for_one_device_and_one_library() {
    let cache = Cache::new();
    tune(&cache.engine(), &layer(40));
    assert!(cache.only_record().ends_with("cublaslt-13.1.0/up-to-64"), "{:?}", cache.only_record());
    let options = cache.options();
    for other in
        [Options { multiprocessors: Some(3), ..options.clone() }, Options { cublaslt: false, ..options }]
    {
        assert!(!is_tuned(&crate::harness::open(other).unwrap(), 40));
    }
    let options = cache.options();
    set("ARCH", "sm_90");
    assert!(!is_tuned(&crate::harness::open(options).unwrap(), 40));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_damaged_record_is_ignored_and_then_replaced() {
    let cache = Cache::new();
    tune(&cache.engine(), &layer(40));
    let (path, whole) = (cache.only_record(), fs::read(cache.only_record()).unwrap());
    let mut flipped = whole.clone();
    flipped[40] ^= 1;
    for damaged in [&whole[..0], &whole[..whole.len() / 2], &whole[..whole.len() - 1], &flipped] {
        fs::write(&path, damaged).unwrap();
        assert!(!is_tuned(&cache.engine(), 40));
    }
    assert_eq!(tune(&cache.engine(), &layer(40)), (1, vec![]));
    assert_eq!(fs::read(path).unwrap(), whole);
}

#[test]
#[ignore = "needs NVRTC"]
fn choices_last_as_long_as_the_engine_if_the_cache_cannot_be_written() {
    let cache = Cache::new();
    fs::write(cache.0.path().join("tuning"), "not a folder").unwrap();
    let engine = cache.engine();
    assert_eq!(tune(&engine, &layer(40)), (1, vec![]));
    assert!(is_tuned(&engine, 40) && !is_tuned(&cache.engine(), 40));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_step_that_cannot_be_tried_stays_untuned_and_leaks_nothing() {
    let cache = Cache::new();
    let engine = cache.engine();
    tune(&engine, &layer(40));
    let live = || count("handles_created") - count("handles_destroyed");
    let before = live();
    let (tuned, told) = tune(&engine, &layer(1 << 30));
    assert!(matches!(&told[..], [Progress::Skipped { cause, .. }] if cause.contains("no room")), "{told:?}");
    assert_eq!((tuned, live()), (0, before));
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_for_an_attention_and_its_gradients_agrees_with_the_baseline() {
    let causal = |s: &mut Sketch, kernel: &mut Attention| band(s, kernel, None, Some(0));
    let sketch = gradients("b=1 g=2 i=70 j=70 d=16 e=16", Math::Bf16, causal, |_, _, _| {});
    let cache = Cache::new();
    let options = cache.options();
    set("ARCH", "sm_90");
    let engine = crate::harness::open(options).unwrap();
    // The gradient's two launches are one choice.
    assert_eq!(tune(&engine, &sketch), (2, vec![]));
    let ran = check(&engine, &sketch, Math::Bf16);
    assert!(ran.name == "flash_attention_dkv" && ran.reason.contains("; tuned: best of 1"), "{ran}");
}
