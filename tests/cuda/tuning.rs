//! Tuning through a session and the command line. By the simulator's count of work, a library's call wins.

use std::path::Path;
use std::process::Command;

use einfuse::{Cudnn, Device, Model, Session, SessionOptions, Shapes};
use einfuse_simulator::control;

use crate::{simulated, use_simulator};

const ATTENTION: &str = "
dim tokens
input Q, K, V: f16[2, tokens, 8]
index h < 2, i, j < tokens, d, e < 8
score[h, i, j] = where(j <= i, sum(d) Q[h, i, d] * K[h, j, d], -inf)
output O[h, i, e] = sum(j) exp(score[h, i, j] - logsumexp(j) score[h, i, j]) * V[h, j, e]";

#[test]
#[ignore = "needs NVRTC"]
fn preparing_tunes_and_running_does_not() {
    let options = simulated("sm_80").tune(true);
    control::set("CLOCK", "work");
    // No other test leaves choices here.
    let _ = std::fs::remove_dir_all(Path::new(env!("CARGO_TARGET_TMPDIR")).join("tuning"));
    let model = Model::from_ein(ATTENTION).unwrap().with_gradients(["Q", "K", "V"]);
    let session = Session::with_options(&model, &options).unwrap();
    let cpu = Session::with_options(&model, &SessionOptions::new().device(Device::Cpu)).unwrap();
    let shapes = |tokens| Shapes::new().dim("tokens", tokens);
    // How many steps are tuned, and how many run in cuDNN, once the results are found right.
    let check = |tokens| {
        let inputs = session.plan(&shapes(tokens)).unwrap().random_inputs(0).unwrap();
        let (actual, expected) = (session.run(&inputs).unwrap(), cpu.run(&inputs).unwrap());
        for (name, expected) in &expected {
            let mut pairs = actual[name].iter_f64().unwrap().zip(expected.iter_f64().unwrap());
            assert!(pairs.all(|(got, wanted)| (got - wanted).abs() < 0.03), "{name}, at {tokens} tokens");
        }
        let choices = session.kernel_choices(&shapes(tokens)).unwrap();
        assert!(choices.iter().all(|choice| !choice.reason.contains("dropped")), "{choices:?}");
        let tuned: Vec<_> = choices.iter().filter(|choice| choice.reason.contains("; tuned: ")).collect();
        (tuned.len(), tuned.iter().filter(|choice| choice.name == "cudnn").count())
    };
    assert_eq!(check(12), (0, 0));
    session.prepare(&shapes(12)).unwrap();
    session.prepare(&shapes(20)).unwrap();

    // Tuning for the second shape has loaded the plan again, and the first is still prepared.
    let before = session.counters();
    assert_eq!(check(12), (3, 1));
    assert_eq!(session.counters().graphs_replayed, before.graphs_replayed + 1);
    // cuDNN would compile for another length, so the best of our kernels serves the rest of the bucket.
    assert_eq!([check(13), check(40)], [(3, 0), (0, 0)]);
    let after = session.counters();
    assert_eq!((after.plans_made, after.kernels_compiled), (1, before.kernels_compiled));

    // Only when it is asked for does cuDNN's one call for all the gradients run against our two.
    let options = options.cudnn(Cudnn::All);
    let session = Session::with_options(&model, &options).unwrap();
    session.prepare(&shapes(12)).unwrap();
    let last = session.kernel_choices(&shapes(12)).unwrap().pop().unwrap();
    assert!(last.name == "cudnn" && last.reason.ends_with(", as untuned"), "{last:?}");

    // Its atomics rule it out of a deterministic session, whatever tuning chose for another.
    let session = Session::with_options(&model, &options.deterministic(true)).unwrap();
    session.prepare(&shapes(12)).unwrap();
    assert_eq!(session.kernel_choices(&shapes(12)).unwrap().pop().unwrap().name, "flash_attention_dkv");
}

#[test]
#[ignore = "needs NVRTC"]
fn bench_shows_what_won_and_what_was_dropped() {
    use_simulator();
    let (cache, kernels) =
        (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    std::fs::create_dir_all(&kernels).unwrap();
    std::os::unix::fs::symlink(kernels, cache.path().join("kernels")).unwrap();
    let model = cache.path().join("model.ein");
    let program = "
input X: f32[4, 8, 6] pad 0
input W: f32[8, 8, 3]
input A, B: f32[24, 24]
index n < 4, c, o < 8, x < 6, tap < 3, i, j, k < 24
output Y[n, o, x] = sum(c, tap) X[n, c, x + tap - 1] * W[o, c, tap]
output C[i, j] = sum(k) A[i, k] * B[k, j]";
    std::fs::write(&model, program).unwrap();
    let einfuse = |arguments: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_einfuse"));
        command.env("EINFUSE_SIMULATOR_CLOCK", "work").env("EINFUSE_SIMULATOR_CUBLASLT", "faulty");
        command.env("EINFUSE_CACHE_DIR", cache.path()).args(arguments.split(' ')).arg(&model);
        let output = command.output().unwrap();
        let [results, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{results}{notes}");
        (results, notes)
    };
    let (_, notes) = einfuse("check --device cuda --tune on");
    assert_eq!(notes.matches(": dropped cublaslt (").count(), 2, "{notes}");

    let (results, notes) = einfuse("bench --device cuda --runs 1");
    let won: Vec<_> = results.lines().filter(|line| line.contains("; tuned: best of ")).collect();
    assert!(
        won.len() == 2 && won.iter().any(|line| line.contains("cublaslt  its heuristic's choice 3")),
        "{results}"
    );
    assert!(results.contains("on the GPU") && !notes.contains("tuning step"), "{results}{notes}");
    assert!(einfuse("run --device cpu --tune on").1.contains("there is nothing to tune on the CPU"));
}
