//! What the simulator counts.

use std::process::Command;

use einfuse_simulator::control::{count, set};

use crate::harness::*;

fn counted<const N: usize>(names: [&str; N], body: &str) -> [u64; N] {
    let before = names.map(count);
    run(32, body);
    std::array::from_fn(|index| count(names[index]) - before[index])
}

#[test]
fn global_traffic() {
    let read = |stride: u32, offset: u32| {
        let body =
            format!("mad.wide.u32 %d0, thread, {stride}, input; ld.global.u32 result, [%d0+{offset}];");
        counted(["global_bytes_read", "uncoalesced_sectors", "global_bytes_written"], &body)
    };
    assert_eq!(read(4, 0), [128, 0, 128]);
    assert_eq!(read(0, 0), [32, 0, 128]);
    assert_eq!(read(4, 4), [160, 1, 128]);
    assert_eq!(read(64, 0), [1024, 28, 128]);
}

#[test]
fn a_sector_is_distinct_once_in_each_launch() {
    start();
    let body = "mad.wide.u32 %d0, thread, 64, input; ld.global.u8 %r0, [%d0+1]; ld.global.u32 %r0, [%d0+8];
        ld.global.u32 result, [input+32]; prefetch.global.L2 [input+96];";
    let kernel = Kernel::load(&module("", body), "planted").unwrap();
    let (input, output) = (upload(&[0u32; 512]).to_le_bytes(), allocate(128).to_le_bytes());
    let written = count("distinct_bytes_written");
    assert_eq!([0; 2].map(|_| kernel.launch([3, 32, 0], NULL, &[&input, &output])), [0; 2]);
    assert_eq!(count("global_bytes_read"), 2 * 3 * 65 * 32);
    assert_eq!(
        [count("distinct_bytes_read"), count("distinct_bytes_written") - written],
        [2 * 33 * 32, 2 * 128]
    );
}

#[test]
fn bank_conflicts() {
    let store = |stride: u32, access: &str| {
        let body = format!("mad.lo.u32 %r0, thread, {stride}, tile; st.shared.{access};");
        counted(["bank_conflicts"], &body)[0]
    };
    assert_eq!([0, 4, 8, 128, 132].map(|stride| store(stride, "u32 [%r0], 0")), [0, 0, 1, 31, 0]);
    assert_eq!([16, 32, 128, 144].map(|stride| store(stride, "v4.u32 [%r0], {0, 0, 0, 0}")), [0, 4, 28, 0]);
    assert_eq!(store(2, "u16 [%r0], 0"), 0);
    let looped = "mad.lo.u32 %r0, thread, 8, tile; st.shared.u32 [%r0], 0;
        AGAIN: ld.shared.u32 %r1, [%r0]; add.u32 result, result, 1; setp.lt.u32 %p0, result, 3;
        @%p0 bra AGAIN;";
    assert_eq!(counted(["bank_conflicts", "bank_conflicts_in_loops"], looped), [4, 3]);
}

#[test]
fn a_launch_can_be_cut_to_its_first_blocks() {
    start();
    set("BLOCKS", "3");
    let (kernel, output) = (Kernel::load(&module("", ""), "planted").unwrap(), allocate(4).to_le_bytes());
    assert_eq!(kernel.launch([1 << 30, 1, 0], NULL, &[&output, &output]), 0);
    assert_eq!([count("launches"), count("blocks")], [1, 3]);
}

#[test]
fn the_report_is_left_in_a_file() {
    let path =
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("report-{}.json", std::process::id()));
    let mut other_test = Command::new(std::env::current_exe().unwrap());
    other_test.args(["--exact", "counts::global_traffic"]).env("EINFUSE_SIMULATOR_REPORT", &path);
    assert!(other_test.output().unwrap().status.success());
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    std::fs::remove_file(path).unwrap();
    assert_eq!([&report["launches"], &report["mma"], &report["wgmma"], &report["cudnn"]], [4, 0, 0, 0]);
    assert_eq!(report["kernels"][3]["kernel"], "planted");
    assert_eq!(report["kernels"][3]["uncoalesced_sectors"], 28);
}
