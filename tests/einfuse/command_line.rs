//! The `einfuse` command, as a script sees it.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use einfuse::{DType, Tensor, Tensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::{counting, onnx, values};

const DOUBLE: &str =
    "dim rows, width = 2\ninput X: f32[rows, width]\ninput N: i32[rows]\nindex i < rows, j < width
output Y[i, j] = 2 * X[i, j] + N[i]";

/// A folder with `double.ein`, `attention.ein`, and inputs for the first.
struct Folder(TempDir);

#[derive(Debug)]
struct Outcome {
    status: i32,
    results: String,
    notes: String,
}

/// The command, on a machine that has no CUDA driver whatever this one has.
pub fn command(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_einfuse"));
    command.current_dir(folder).env("EINFUSE_LIBCUDA", folder.join("no-driver.so"));
    command
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("double.ein", DOUBLE);
        folder.write("attention.ein", include_str!("../../examples/attention.ein"));
        folder.save(
            "in.safetensors",
            [("X", counting(&[2, 2])), ("N", Tensor::new([2], vec![10, 20]).unwrap())],
        );
        folder
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(file), contents).unwrap();
    }

    fn save<const N: usize>(&self, file: &str, tensors: [(&str, Tensor); N]) {
        Tensors::from_iter(tensors).save(self.0.path().join(file)).unwrap();
    }

    fn output(&self, file: &str) -> Vec<f64> {
        values(&Tensors::load(self.0.path().join(file)).unwrap()["Y"])
    }

    /// Runs a command line, which must end with this status and have this in its notes.
    #[track_caller]
    fn expect(&self, arguments: &str, status: i32, note: &str) -> Outcome {
        let output = command(self.0.path()).args(arguments.split_whitespace()).output().unwrap();
        let [results, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let outcome = Outcome { status: output.status.code().unwrap(), results, notes };
        assert!(outcome.status == status && outcome.notes.contains(note), "{arguments}: {outcome:#?}");
        outcome
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.expect(&format!("{arguments} --format json"), 0, "").results).unwrap()
    }
}

#[test]
fn plan_needs_no_device() {
    let folder = Folder::new();
    let plan = folder.json("plan attention.ein --precision fp16");
    assert_eq!(
        (&plan["format"], &plan["target"], &plan["steps"][0]["kind"]),
        (&1.into(), &"sm_90".into(), &"attention".into())
    );
    assert_eq!(folder.json("plan attention.ein --target cpu")["target"], "cpu");
    assert!(folder.expect("explain attention.ein", 0, "").results.contains("causal"));
}

#[test]
fn plan_lists_launches_and_prints_their_source() {
    let folder = Folder::new();
    let step = &folder.json("plan attention.ein")["steps"][0];
    let launch = &step["launches"][0];
    assert_eq!((&step["kernel"], &launch["name"]), (&"flash_attention".into(), &"flash_attention".into()));
    assert!(
        launch["reason"].is_string()
            && launch["blocks"].as_u64() > Some(0)
            && launch["floor_us"].as_f64() > Some(0.0)
    );
    for format in ["text", "html", "svg", "dot"] {
        let shown = folder.expect(&format!("plan attention.ein --format {format}"), 0, "").results;
        assert!(shown.contains("blocks, floor") && shown.contains("not a measurement"), "{shown}");
    }
    assert!(folder.expect("plan attention.ein --format cuda", 0, "").results.contains("__global__"));
    folder.expect("plan attention.ein --format ptx --target cpu", 1, "the CPU has no generated kernels");
}

#[test]
fn expectations_guard_a_plan() {
    let folder = Folder::new();
    folder.expect("plan attention.ein --expect attention=1 --expect steps<=1 --expect conv<1", 0, "");
    let outcome = folder.expect(
        "plan attention.ein --expect attention>=2",
        3,
        "expected attention>=2, but the plan has 1",
    );
    assert!(outcome.results.contains("flash_attention"));
}

#[test]
fn wrong_usage_is_status_2() {
    let folder = Folder::new();
    for (arguments, note) in [
        ("", "Usage"),
        ("plan", "<MODEL>"),
        ("plan double.ein --expect atention=1", "`atention` is not one of steps, attention"),
        ("plan double.ein --dim rows=-1", "as in batch=8"),
        ("plan double.ein --shape X=2xx", "as in input_ids=8x128"),
        ("plan double.ein --target sm_75", "sm_80 or later"),
        ("run double.ein --device gpu", "auto, cpu, cuda or cuda:N"),
        ("run double.ein --precision int8", "f32, tf32, f16 or bf16"),
        ("check double.ein --rtol nan", "0 or more"),
        ("bench double.ein --runs 0", "--runs"),
    ] {
        assert_eq!(folder.expect(arguments, 2, note).results, "");
    }
}

#[test]
fn errors_are_status_1_and_show_the_mend() {
    let folder = Folder::new();
    folder.write("typo.ein", DOUBLE.replace("2 * X", "2 * x"));
    folder.write("reshape.onnx", onnx::reshaping("y"));
    folder.write("model.txt", DOUBLE);
    folder.save("short.npz", [("X", counting(&[2, 2]))]);
    folder.save("misnamed.npz", [("X", counting(&[2, 2])), ("n", counting(&[2]))]);
    folder.save("huge.npy", [("N", Tensor::new([2], vec![1_i64 << 40, 0]).unwrap())]);
    folder.save("float.npy", [("N", counting(&[2]))]);
    for (arguments, note) in [
        ("plan double.ein", "add --dim rows=N"),
        ("plan double.ein --shape X=4x3", "add --dim width=3"),
        (
            "plan double.ein --shape X=4x2 --shape N=5",
            "4 by axis 0 of input `X` [4, 2], but 5 by axis 0 of input `N` [5]",
        ),
        ("plan typo.ein", "--> typo.ein:5:22"),
        ("plan reshape.onnx --dim length=4", "add --input shape=FILE.npy"),
        ("plan absent.onnx", "absent.onnx: No such file"),
        ("plan model.txt", "not an .onnx or .ein file"),
        ("run double.ein --input short.npz", "input `N` is missing; the model takes `X` and `N`"),
        ("run double.ein --input misnamed.npz", "no input `n` (did you mean `N`?)"),
        ("run double.ein --input short.npz --input N=huge.npy", "which i32 cannot"),
        ("run double.ein --input short.npz --input N=float.npy", "must be i32, but is f32"),
        ("run double.ein --input float.npy", "write NAME=float.npy"),
        ("run double.ein --input double.ein", "not a whole .safetensors or .npz file"),
        ("run double.ein --dim rows=2 --output nowhere/out.npz", "nowhere/out.npz"),
        ("run double.ein --dim rows=2 --device cuda", "EINFUSE_LIBCUDA"),
        ("run double.ein --dim rows=18446744073709551615", "2^48"),
    ] {
        assert_eq!(folder.expect(arguments, 1, note).results, "");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_one_error() {
    let folder = Folder::new();
    for file in ["full.npz", "full.npy", "full.safetensors"] {
        std::os::unix::fs::symlink("/dev/full", folder.0.path().join(file)).unwrap();
        let arguments = format!("run double.ein --dim rows=10000 --device cpu --output {file}");
        let outcome = folder.expect(&arguments, 1, "No space left");
        assert_eq!(outcome.notes.matches("No space left").count(), 1, "{outcome:?}");
    }
}

#[test]
fn an_array_of_no_known_type_matters_only_if_it_is_an_input() {
    let folder = Folder::new();
    folder.write("strings.npz", include_bytes!("numpy/strings.npz"));
    folder.write("words.ein", "input words: f32\noutput Y = words");
    folder.expect("run double.ein -i in.safetensors -i strings.npz", 0, "ignoring `words`");
    folder.expect("run words.ein -i strings.npz", 1, "not numbers or booleans");
}

#[test]
fn run_says_what_it_chose_and_saves_its_outputs() {
    let folder = Folder::new();
    let outcome = folder.expect(
        "run double.ein --input in.safetensors --output out.safetensors",
        0,
        "running on the CPU",
    );
    assert_eq!(folder.output("out.safetensors"), [10.0, 12.0, 24.0, 26.0]);
    assert!(outcome.results.ends_with("Y       f32[2, 2]   10   26    18  10 12 24 26\n"), "{outcome:?}");
    let results = folder.json("run double.ein --input in.safetensors --device cpu --threads 1");
    assert_eq!((&results["device"], &results["outputs"][0]["max"]), (&"cpu".into(), &26.0.into()));
}

#[test]
fn plain_conversions_are_made_with_a_note() {
    let folder = Folder::new();
    folder.save("x.npy", [("", counting(&[1, 2]).cast(DType::F64).unwrap())]);
    folder.save("rest.npz", [("N", Tensor::new([1], vec![-7_i64]).unwrap()), ("spare", counting(&[1]))]);
    let outcome = folder.expect(
        "run double.ein --input X=x.npy --input rest.npz --output out.npz",
        0,
        "`X` from f64 to f32",
    );
    assert!(outcome.notes.contains("`N` from i64 to i32") && outcome.notes.contains("ignoring `spare`"));
    assert_eq!(folder.output("out.npz"), [-7.0, -5.0]);
}

#[test]
fn random_inputs_follow_the_seed() {
    let folder = Folder::new();
    let [first, again, other] = [1, 1, 2].map(|seed| {
        folder.expect(
            &format!("run double.ein --dim rows=3 --dim width=5 --seed {seed} -o out.npz"),
            0,
            "random inputs",
        );
        folder.output("out.npz")
    });
    assert!(first.len() == 15 && first == again && first != other);
}

#[test]
fn check_compares_with_the_reference_or_a_file() {
    let folder = Folder::new();
    assert_eq!(folder.json("check attention.ein --dim tokens=33")["passed"], true);
    assert_eq!(folder.json("check attention.ein --dim tokens=33 --precision bf16")["rtol"], 0.06);
    folder.expect("check attention.ein --dim tokens=33 --rtol 0", 3, "elements differ");

    let check = |expected: Tensor, options: &str, status, note| {
        folder.save("want.npz", [("Y", expected)]);
        folder.expect(
            &format!("check double.ein --input in.safetensors --expected want.npz {options}"),
            status,
            note,
        );
    };
    let ending = |last: f32| Tensor::new([2, 2], vec![10.0, 12.0, 24.0, last]).unwrap();
    check(ending(26.0), "", 0, "");
    check(ending(26.5), "", 3, "1 of 4 elements differ; the worst, at [1, 1]");
    check(ending(26.5), "--atol 0.6", 0, "");
    check(ending(f32::NAN), "--atol 1e9", 3, "should be NaN");
    check(counting(&[4]), "", 3, "should be [4]");
}

#[test]
fn grad_adds_inputs_and_outputs() {
    let folder = Folder::new();
    folder.expect("plan attention.ein --grad Q,K,V --expect attention_backward>=2 --expect matmul=0", 0, "");
    assert_eq!(folder.json("check attention.ein --grad Q,V --dim tokens=9")["outputs"][2]["name"], "grad.V");
    folder.expect("run double.ein --grad X --input in.safetensors", 1, "input `grad_output.Y` is missing");
    folder.expect("plan double.ein --grad N --dim rows=1", 1, "`N`");

    folder.save("dy.npy", [("", counting(&[2, 2]).cast(DType::F64).unwrap())]);
    folder.expect(
        "run double.ein --grad X -i in.safetensors -i grad_output.Y=dy.npy -o out.npz",
        0,
        "from f64 to f32",
    );
    assert_eq!(
        values(&Tensors::load(folder.0.path().join("out.npz")).unwrap()["grad.X"]),
        [0.0, 2.0, 4.0, 6.0]
    );
}

#[test]
fn bench_reports_times_by_step() {
    let folder = Folder::new();
    let results = folder.json("bench attention.ein --dim tokens=16 --runs 3");
    let [median, p99, compile] =
        ["median_ms", "p99_ms", "compile_ms"].map(|key| results[key].as_f64().unwrap());
    assert!(
        0.0 < median && median <= p99 && compile > 0.0 && results["steps"][0]["ms"].is_f64(),
        "{results}"
    );
    assert!(folder.expect("bench double.ein --dim rows=4", 0, "").results.contains("of 20 runs"));
}

#[test]
fn doctor_says_how_to_get_what_is_missing_and_tests_the_cpu() {
    let folder = Folder::new();
    let results = folder.expect("doctor --self-test", 0, "running on the CPU").results;
    assert!(results.contains("Set EINFUSE_LIBCUDA") && results.ends_with(" passed, 0 failed\n"), "{results}");
    assert_eq!(folder.json("doctor")["libraries"][0]["found"], false);
    folder.expect("doctor --self-test --device cuda", 1, "not available");
}

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    let folder = Folder::new();
    let name = "y\u{1b}[2J\u{9b}\r\u{202e}\nforged";
    folder.write("model.onnx", onnx::reshaping(name));
    folder.save("in.npz", [("x", counting(&[4])), ("shape", Tensor::new([2], vec![2_i64, 2]).unwrap())]);
    for command in ["plan", "explain", "run", "check", "bench", "plan --format json"] {
        let Outcome { results, notes, .. } =
            folder.expect(&format!("{command} model.onnx --input in.npz"), 0, "");
        let printed = results + &notes;
        assert!(
            !printed.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']) && !printed.contains("\nforged"),
            "{printed:?}"
        );
    }
    assert_eq!(folder.json("run model.onnx --input in.npz")["outputs"][0]["name"], name);
    folder.expect("check model.onnx --input in.npz --expected in.npz", 1, r"y\u001b[2J");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(folder.0.path())
        .args(["plan", "attention.ein"])
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}
