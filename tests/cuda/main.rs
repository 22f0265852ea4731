//! The whole path through CUDA, on the simulator. `scripts/test` fetches NVRTC and runs these.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod state;
mod tuning;
mod waiting;

use std::process::Command;
use std::sync::Once;

use einfuse::{Device, Error, Model, Precision, Session, SessionOptions, Shapes, Tensor};
use einfuse_simulator::control;

use self::common::families::{self, BERT, Family, GPT2, LLAMA, RESNET, VIT, WHISPER};
use self::common::training;

/// Every test starts here.
fn use_simulator() {
    static ENVIRONMENT: Once = Once::new();
    // SAFETY: no test reads the environment before this has run.
    ENVIRONMENT.call_once(|| unsafe {
        std::env::set_var("EINFUSE_LIBCUDA", control::library_path());
        std::env::set_var("EINFUSE_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
        std::env::set_var("EINFUSE_SIMULATOR_STRICT", "1");
    });
}

/// A kernel is assembled for this GPU before the simulator is given its PTX.
fn simulated(arch: &str) -> SessionOptions {
    use_simulator();
    control::set("ARCH", arch);
    SessionOptions::new().device(Device::Cuda(0))
}

fn on(arch: &str, precision: Option<Precision>) -> impl Fn(&Model) -> Session {
    let options = simulated(arch).precision(precision);
    move |model| Session::with_options(model, &options).unwrap_or_else(|error| panic!("{error}"))
}

fn check_on_tensor_cores(family: &Family) {
    let open = on("sm_90", Some(Precision::F16));
    let products = || ["mma", "wgmma", "cudnn"].map(control::count).iter().sum::<u64>();
    let before = products();
    family.check(open);
    assert!(products() > before);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_session_launches_and_prints_the_kernels_that_its_plan_lists() {
    let model = Model::load("examples/attention.ein").unwrap();
    for arch in ["sm_80", "sm_90"] {
        let options = simulated(arch).precision(Precision::Bf16).dim("heads", 1).dim("tokens", 40);
        let session = Session::with_options(&model, &options).unwrap();
        let plan = session.plan(&Shapes::new()).unwrap();
        let launches: Vec<_> = plan.steps().into_iter().flat_map(|step| step.launches).collect();
        let before = control::count("launches");
        session.run(&plan.random_inputs(0).unwrap()).unwrap();
        assert_eq!(control::count("launches") - before, launches.len() as u64);
        let (cuda, ptx) = (plan.to_cuda().unwrap(), plan.to_ptx().unwrap());
        for launch in launches {
            assert!(cuda.contains(&format!("// {} for {arch}: ", launch.name)), "{cuda}");
            assert!(ptx.contains(&format!(".entry {}", launch.name)), "{}", launch.name);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn bert() {
    check_on_tensor_cores(&BERT);
}

#[test]
#[ignore = "needs NVRTC"]
fn bert_in_its_own_precision_on_sm_80() {
    BERT.check(on("sm_80", None));
}

#[test]
#[ignore = "needs NVRTC"]
fn gpt2() {
    check_on_tensor_cores(&GPT2);
}

#[test]
#[ignore = "needs NVRTC"]
fn llama() {
    check_on_tensor_cores(&LLAMA);
}

#[test]
#[ignore = "needs NVRTC"]
fn llama_decodes_with_its_cache_on_the_device() {
    let open = on("sm_90", Some(Precision::F16));
    families::check_decoding(open);
}

#[test]
#[ignore = "needs NVRTC"]
fn vit() {
    check_on_tensor_cores(&VIT);
}

#[test]
#[ignore = "needs NVRTC"]
fn resnet() {
    check_on_tensor_cores(&RESNET);
}

#[test]
#[ignore = "needs NVRTC"]
fn whisper() {
    check_on_tensor_cores(&WHISPER);
}

#[test]
#[ignore = "needs NVRTC"]
fn split_plans_agree_with_one() {
    training::check_split(&simulated("sm_90"));
}

#[test]
#[ignore = "needs NVRTC"]
fn the_direct_kernels_agree_with_spelled_out_attention() {
    training::check_flash_attention(&simulated("sm_80"));
}

#[test]
#[ignore = "needs NVRTC"]
fn each_replay_draws_the_mask_that_the_cpu_does() {
    let gpu = simulated("sm_90").seed(3);
    assert!(training::masks(&gpu) == training::masks(&gpu.clone().device(Device::Cpu)));
}

const LOOKUP: &str = "dim n\ninput T: f32[3]\ninput P: i64[n]\nindex i < n\noutput Y[i] = 2 * T[P[i]]";

fn lookup_inputs(positions: &[i64]) -> [(&'static str, Tensor); 2] {
    let table = Tensor::new([3], vec![1.0_f32, 2.0, 3.0]).unwrap();
    [("T", table), ("P", Tensor::new([positions.len()], positions.to_vec()).unwrap())]
}

#[test]
#[ignore = "needs NVRTC"]
fn one_graph_serves_every_length_from_the_second_run_on() {
    let session = on("sm_90", None)(&Model::from_ein(LOOKUP).unwrap());
    let run = |length: usize| {
        let outputs = session.run(lookup_inputs(&vec![2; length])).unwrap();
        assert_eq!(outputs["Y"].values::<f32>().unwrap(), vec![6.0; length]);
        (session.counters().graphs_captured, session.counters().graphs_replayed)
    };
    assert_eq!([4, 5, 4, 4].map(run), [(0, 0), (1, 1), (1, 2), (1, 3)]);
    session.prepare(&Shapes::new().dim("n", 9)).unwrap();
    assert_eq!(run(9), (1, 4));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_tensor_that_is_fed_back_on_the_device_settles_into_replayed_graphs() {
    let model = Model::from_ein("input X: f32[100]\nindex i < 100\noutput Y[i] = X[99 - i] + 1").unwrap();
    let session = on("sm_90", None)(&model);
    let mut state = Tensor::zeros(einfuse::DType::F32, [100]).unwrap();
    for _ in 0..20 {
        state = session.run_on_device([("X", &state)]).unwrap()["Y"].clone();
    }
    assert!(session.counters().graphs_replayed >= 16, "{:?}", session.counters());

    // It outlives its session, and another can read it.
    drop(session);
    let cpu = Session::with_options(&model, &SessionOptions::new().device(Device::Cpu)).unwrap();
    assert_eq!(state.device(), Device::Cuda(0));
    assert_eq!(cpu.run([("X", &state)]).unwrap()["Y"].values::<f32>().unwrap(), vec![21.0; 100]);
}

#[test]
#[ignore = "needs NVRTC"]
fn an_index_out_of_range_fails_that_run_only() {
    let session = on("sm_90", None)(&Model::from_ein(LOOKUP).unwrap());
    assert!(matches!(session.run(lookup_inputs(&[0, 3])), Err(Error::IndexOutOfRange(_))));
    assert_eq!(*session.run(lookup_inputs(&[0, -1])).unwrap()["Y"].values::<f32>().unwrap(), [2.0, 6.0]);
}

/// Standard output and standard error of a command that succeeds.
fn einfuse(arch: &str, arguments: &str) -> (String, String) {
    use_simulator();
    let mut command = Command::new(env!("CARGO_BIN_EXE_einfuse"));
    let output = command.env("EINFUSE_SIMULATOR_ARCH", arch).args(arguments.split(' ')).output().unwrap();
    let [results, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{results}{notes}");
    (results, notes)
}

fn self_test(arch: &str) {
    let (results, _) = einfuse(arch, "doctor --self-test --device cuda");
    assert!(results.contains(&format!("{arch}): ")) && results.ends_with(" passed, 0 failed\n"), "{results}");
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_assembles_and_passes_the_self_test_on_sm_80() {
    self_test("sm_80");
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_assembles_and_passes_the_self_test_on_sm_90() {
    self_test("sm_90");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_attached_gpu_is_the_default_device_and_target() {
    let (plan, _) = einfuse("sm_80", "plan examples/attention.ein --format json");
    assert!(plan.contains(r#""target": "sm_80""#), "{plan}");
    let (results, notes) =
        einfuse("sm_80", "bench examples/attention.ein --dim tokens=9 --runs 2 --format json");
    assert!(notes.contains("running on cuda:0") && results.contains("flash_attention"), "{results}{notes}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_run_says_what_runs_its_convolutions() {
    let check = "check examples/convolution.ein --dim images=1 --dim side=9 --precision f16";
    let [offered, own] = ["conv", "off"].map(|steps| einfuse("sm_90", &format!("{check} --cudnn {steps}")).1);
    assert!(offered.contains("1 convolution runs on cudnn"), "{offered}");
    assert!(own.contains("1 convolution runs on") && !own.contains("runs on cudnn"), "{own}");
}

#[test]
#[ignore = "needs NVRTC"]
fn attention_and_its_gradients_run_on_cudnn_when_asked() {
    let check = "check examples/attention.ein --dim tokens=9 --precision bf16 --grad Q,K,V --cudnn all";
    let (_, notes) = einfuse("sm_80", check);
    assert!(notes.contains("2 attention steps run on cudnn"), "{notes}");
}
