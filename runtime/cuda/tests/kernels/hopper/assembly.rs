//! What can be known of the kernels' speed without a GPU: their machine code, and their memory traffic.

use einfuse_cuda::{Assembled, Input, Options, Output};
use einfuse_plan::*;
use einfuse_runtime::DeviceMemory;
use einfuse_simulator::control::{count, set};
use xxhash_rust::xxh3::xxh3_128;

use super::attention::{alibi, soft_cap};
use super::engine;
use super::gradient::{constant_slope, gradient};
use super::machine_code::hazard;
use crate::attention::band;
use crate::fused::{Case, Second};
use crate::harness::{Implementations, assemble_steps, disassemble, options};
use crate::sketch::Sketch;

/// 32 heads of 128 by 128, whose results lie as their inputs do.
fn per_head(rows: &str) -> Sketch {
    let mut s = Sketch::new(&format!("b=32 m={rows} n=128 k=128"));
    let (a, b, math) = (s.input(DType::Bf16, "mbk"), s.weight(DType::Bf16, "bkn"), Math::Bf16);
    let mut epilogue = Program::default();
    let sum = epilogue.push(DType::F32, Op::Product);
    s.emit(&mut epilogue, sum, DType::Bf16, "mbn");
    let [batch, rows, columns, depth] = ["b", "m", "n", "k"].map(|role| s.axes(role));
    let form = Form::PerHead;
    let kernel =
        Matmul { batch, rows, columns, depth, a, b, paired: None, groups: None, math, epilogue, form };
    s.step(Kernel::Matmul(Box::new(kernel)));
    s
}

/// Attention in bf16 over 1,024 tokens, a length that is named if `named` is `?`.
fn attention_case(head: usize, named: &str, modifier: &str) -> Sketch {
    let axes = format!("b=8 g=2 i={named}1024 j={named}1024 d={head} e={head}");
    let adjust = |s: &mut Sketch, kernel: &mut Attention| {
        s.retype(kernel.epilogue.stores[0].buffer, DType::Bf16);
        if modifier != "plain" {
            band(s, kernel, (modifier == "window").then_some(-200), Some(0));
        }
        match modifier {
            "soft cap" => return soft_cap(kernel),
            "ALiBi" => alibi(s, kernel),
            _ => {}
        }
        constant_slope()
    };
    gradient(&axes, Math::Bf16, if matches!(modifier, "plain" | "causal") { "qkv" } else { "" }, adjust)
}

pub fn faults_in(kernel: &Assembled) -> Vec<String> {
    let code = disassemble(kernel);
    // With fewer registers at entry than a block may have, `setmaxnreg` would wait for ever.
    let starves = code.contains("USETMAXREG") && ![168, 128].contains(&kernel.registers);
    let faults = [
        (kernel.spill_bytes > 0, format!("spills {} bytes", kernel.spill_bytes)),
        (kernel.is_serialised, "has serialised wgmma".into()),
        (!code.contains("HGMMA") || !code.contains("UTMALDG"), "lacks HGMMA or UTMALDG".into()),
        (kernel.ptx.contains("setmaxnreg") != code.contains("USETMAXREG"), "lost its setmaxnreg".into()),
        (kernel.ptx.contains("cvt.rn.f32.s64"), "converts from 64 bits".into()),
        (starves, format!("starts with {} registers", kernel.registers)),
    ];
    faults.into_iter().filter_map(|(holds, fault)| holds.then_some(fault)).chain(hazard(&code)).collect()
}

/// Runs the first block of each launch, on zeros, and gives how much it added to each counter.
fn sample<const N: usize>(sketch: &Sketch, counters: [&str; N]) -> [u64; N] {
    let (engine, plan) = (engine(132), sketch.plan());
    let zeros = |port: &Port| {
        let mut buffer = engine.allocate(plan.buffers[port.buffer].bytes(&sketch.sizes)).unwrap();
        buffer.write(&vec![0; buffer.capacity()]).unwrap();
        buffer
    };
    let [inputs, mut outputs] =
        [&plan.inputs, &plan.outputs].map(|ports| ports.iter().map(zeros).collect::<Vec<_>>());
    let inputs: Vec<_> = inputs.iter().map(|buffer| Input::Device(&**buffer)).collect();
    let mut outputs: Vec<_> = outputs.iter_mut().map(|buffer| Output::Device(&mut **buffer)).collect();
    let (executable, before) = (engine.load(plan.clone()).unwrap(), counters.map(count));
    set("BLOCKS", "1");
    let ran = executable.run_with(&sketch.sizes, &inputs, &mut outputs);
    set("BLOCKS", "");
    ran.unwrap();
    std::array::from_fn(|n| count(counters[n]) - before[n])
}

fn assert_clean(cases: impl IntoIterator<Item = (String, Sketch)>) {
    let mut faults = Vec::new();
    for (case, sketch) in cases {
        let [products, conflicts] = sample(&sketch, ["wgmma", "bank_conflicts_in_loops"]);
        assert!(products > 0 && conflicts == 0, "{case}: {products} products, {conflicts} bank conflicts");
        let mut steps = assemble_steps(&sketch.plan(), 90).unwrap();
        steps.iter_mut().for_each(|kernels| kernels.retain(|kernel| kernel.ptx.contains("wgmma")));
        assert!(steps.iter().all(|kernels| !kernels.is_empty()), "{case}");
        for (n, kernel) in steps.iter().flatten().enumerate() {
            faults
                .extend(faults_in(kernel).iter().map(|fault| format!("{case}: {} {n} {fault}", kernel.name)));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn assert_attention_is_clean(head: usize, with_named_length: &[&'static str]) {
    let cases = ["plain", "causal", "soft cap", "ALiBi", "window"].map(|modifier| ("", modifier));
    let case =
        |(named, modifier)| (format!("{named}{head}, {modifier}"), attention_case(head, named, modifier));
    assert_clean(
        cases.into_iter().chain(with_named_length.iter().map(|&modifier| ("?", modifier))).map(case),
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn attention_on_heads_of_64_is_clean() {
    assert_attention_is_clean(64, &["plain"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn attention_on_heads_of_128_is_clean() {
    assert_attention_is_clean(128, &["causal", "ALiBi"]);
}

#[test]
#[ignore = "needs NVRTC"]
fn products_are_clean() {
    let product = crate::matmul::plain("m=?1024 n=768 k=768", Math::Bf16, ["mk", "nk", "mn"]);
    assert_clean([("per-head product".into(), per_head("?512")), ("product".into(), product)]);
}

#[test]
#[ignore = "needs NVRTC"]
fn paired_products_totals_and_shared_depths_are_clean() {
    let cases = [
        Case::new("m=?1024 h=12 n=32 k=1024", Second::Halves, "s"),
        Case::new("m=4096 h=1 n=4096 k=1024", Second::Weight, "y"),
        Case::new("m=4096 h=1 n=2048 k=1024", Second::None, "yr"),
        Case::new("m=4096 h=1 n=2048 k=512", Second::None, "yc"),
    ];
    let steps = cases.iter().flat_map(|case| {
        assemble_steps(&case.sketch().plan(), 90)
            .unwrap()
            .concat()
            .into_iter()
            .map(move |kernel| (case, kernel))
    });
    let products = steps.filter(|(_, kernel)| kernel.ptx.contains("wgmma"));
    let faults = Vec::from_iter(products.map(|(case, kernel)| (case, faults_in(&kernel))));
    assert!(faults.len() > cases.len() && faults.iter().all(|(_, faults)| faults.is_empty()), "{faults:#?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_serialised_kernel_is_reported_even_from_the_cache() {
    let (cache, sketch) = (tempfile::tempdir().unwrap(), per_head("512"));
    let reason = || {
        let options = Options { cache: Some(cache.path().into()), ..options(132) };
        set("ARCH", "sm_90");
        let executable = crate::harness::open(options).unwrap().load(sketch.plan()).unwrap();
        executable.implementations(&sketch.sizes).unwrap().remove(0).reason
    };
    assert!(!reason().contains("serialised"));

    // An entry starts with its checksum, and ends with the assembler's report.
    let complaint = b"wgmma.mma_async instructions are serialized";
    for entry in std::fs::read_dir(cache.path().join("kernels")).unwrap() {
        let path = entry.unwrap().path();
        let file = std::fs::read(&path).unwrap();
        let body = [&file[16..file.len() - complaint.len()], complaint].concat();
        std::fs::write(path, [&xxh3_128(&body).to_le_bytes()[..], &body].concat()).unwrap();
    }
    assert!(reason().contains("NVRTC serialised its wgmma"));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_per_head_product_moves_little_more_than_its_input_and_output() {
    let counters = ["global_bytes_read", "global_bytes_written", "uncoalesced_sectors"];
    let [read, written, wasted] = sample(&per_head("16384"), counters);
    // Four blocks share a head, and each element of the input gives one of the output.
    assert_eq!((written, wasted), (16384 / 4 * 128 * 2, 0));
    assert!((read + written) as f64 <= 1.1 * (2 * written) as f64, "{read} bytes read for {written} written");
}
