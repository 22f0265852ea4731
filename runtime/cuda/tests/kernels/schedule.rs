//! Selection by itself, which needs neither a driver nor NVRTC.

use einfuse_cuda_kernels::tuning::{Bucket, Choice, Record, Tuned};
use einfuse_cuda_kernels::{
    Alternative, Availability, Error, Launch, Libraries, Schedule, Tuning, candidates, select,
};
use einfuse_plan::{Bound, DType, Hardware, Kernel, Math, Matmul, Target};

use crate::cublaslt::{biased, product};
use crate::fused::{Case, Second};
use crate::gradients::gradients;
use crate::loops::norm_and_softmax;
use crate::matmul::{convolution, plain};
use crate::sketch::Sketch;

fn a100() -> Hardware {
    Hardware::typical(Target::Cuda(80))
}

fn schedule(sketch: &Sketch, libraries: &Libraries, tuning: &Tuning) -> Schedule {
    select(&sketch.plan(), &a100(), libraries, &sketch.sizes, tuning).unwrap()
}

/// The main launch of each of the first step's alternatives.
fn mains(schedule: &Schedule) -> Vec<&'static str> {
    schedule.steps[0].iter().filter_map(Alternative::main).map(Launch::name).collect()
}

fn layer(rows: i64) -> Sketch {
    product(&format!("m=?{rows} n=256 k=256"), Math::Bf16, ["mk", "kn", "mn"], biased)
}

#[test]
fn a_library_call_is_followed_by_its_fallback() {
    let (usual, untuned) = (Libraries::default(), Tuning::default());
    let large = schedule(&layer(1 << 15), &usual, &untuned);
    assert_eq!(mains(&large), ["cublaslt", "gemm"]);
    assert!(large.kernels().is_empty() && large.summary()[0][0].blocks.is_none());
    assert_eq!(mains(&schedule(&layer(64), &usual, &untuned)), ["gemm"]);

    let convolution = convolution("m=?1 y=8 x=8 n=16 c=16", Math::F16);
    let offered = mains(&schedule(&convolution, &usual, &untuned));
    assert!(matches!(offered[..], ["cudnn", .., "implicit_gemm"]), "{offered:?}");
    let without = Libraries { cudnn: Availability::Unavailable("it is absent".into()), ..usual };
    let own = schedule(&convolution, &without, &untuned);
    assert!(mains(&own) == ["implicit_gemm"] && own.summary()[0][0].reason.ends_with("; it is absent"));
}

#[test]
fn a_record_serves_its_bucket_and_no_size_needs_a_kernel_that_is_not_a_candidate() {
    let (tuned, libraries) = (layer(100), Libraries::default());
    let bucket = Bucket::around(&tuned.plan().steps[0].extents, &tuned.sizes);
    let record = Record { choice: Choice::Cublaslt([7; 8]), summary: "it won".into() };
    let tuning = Tuning([(0, Tuned::ByBucket([(bucket, record)].into()))].into());
    let loaded = candidates(&tuned.plan(), &a100(), &libraries, &tuning).unwrap();
    for rows in [1, 64, 65, 128, 129, 10_000] {
        let schedule = schedule(&layer(rows), &libraries, &tuning);
        let expected: &[_] = if (65..=128).contains(&rows) { &["cublaslt", "gemm"] } else { &["gemm"] };
        assert_eq!(mains(&schedule), expected, "{rows} rows");
        let mut needed = schedule.steps[0].iter().flat_map(Alternative::kernels);
        assert!(
            needed.all(|kernel| loaded[0].kernels().any(|other| other.text == kernel.text)),
            "{rows} rows"
        );
    }
}

#[test]
fn deep_products_and_long_rows_fill_three_quarters_of_the_gpu() {
    let sides =
        [(1024, 640, 8192), (192, 320, 32768), (96, 1024, 4096), (24, 48, 100_000), (1536, 1536, 16384)];
    let products =
        sides.iter().flat_map(|(m, n, k)| ["", "?"].map(|named| format!("m={named}{m} n={n} k={named}{k}")));
    let products = products.map(|axes| (plain(&axes, Math::Bf16, ["km", "kn", "mn"]), axes));
    let rows = ["r=?3 c=500001", "r=16 c=?65536"]
        .map(|axes| (norm_and_softmax(axes, DType::F32, "rc"), axes.into()));
    let libraries = Libraries { cublaslt: Availability::Unavailable(String::new()), ..Libraries::default() };
    for (sketch, axes) in products.chain(rows) {
        for hardware in [80, 86, 90].map(|capability| Hardware::typical(Target::Cuda(capability))) {
            let schedule =
                select(&sketch.plan(), &hardware, &libraries, &sketch.sizes, &Tuning::default()).unwrap();
            for launch in schedule.summary().concat() {
                assert!(
                    launch.blocks >= Some(hardware.processors * 3 / 4),
                    "{axes} on {}: {launch:?}",
                    hardware.target
                );
            }
        }
    }
}

#[test]
fn cublaslt_gets_no_product_that_it_would_do_only_a_part_of() {
    let offered = |change: fn(&mut Matmul)| {
        let (sketch, libraries) = (layer(1 << 15), Libraries::default());
        let mut plan = (*sketch.plan()).clone();
        let Kernel::Matmul(product) = &mut plan.steps[0].kernel else { unreachable!() };
        change(product);
        mains(&select(&plan, &a100(), &libraries, &sketch.sizes, &Tuning::default()).unwrap())
            .contains(&"cublaslt")
    };
    assert!(offered(|_| {}));
    assert!(!offered(|product| product.paired = Some(product.b.clone())));
    assert!(!offered(|product| product.epilogue.totals = product.epilogue.stores.clone()));
    assert!(!offered(|product| {
        let store = &mut product.epilogue.stores[0];
        store.bounds.push(Bound { coordinate: store.index.clone(), limit: 8.into() });
    }));
}

#[test]
fn every_product_and_attention_fits_the_shared_memory_of_the_smallest_gpus() {
    for (capability, math) in [(86, Math::Bf16), (89, Math::Tf32), (120, Math::F32)] {
        let hardware = Hardware::typical(Target::Cuda(capability));
        let products = [Second::None, Second::Input]
            .map(|second| Case { math, ..Case::new("m=?1 h=1 n=4096 k=4096", second, "t") }.sketch());
        let heads = [64, 96, 128, 192, 256, 512].map(|head| {
            gradients(&format!("b=?1 i=?1 j=?1 d={head} e={head}"), math, |_, _| {}, |_, _, _| {})
        });
        for (case, sketch) in products.iter().chain(&heads).enumerate() {
            let steps =
                candidates(&sketch.plan(), &hardware, &Libraries::default(), &Tuning::default()).unwrap();
            assert!(
                steps.iter().flat_map(|step| step.kernels()).all(|kernel| kernel.shared_bytes <= 99 << 10),
                "{math:?}, case {case}"
            );
        }
    }
}

#[test]
fn a_gpu_that_is_too_old_has_no_schedule() {
    let old = Hardware::typical(Target::Cuda(75));
    let error = candidates(&layer(1).plan(), &old, &Libraries::default(), &Tuning::default()).err();
    assert_eq!(error, Some(Error::Target(Target::Cuda(75))));
}
