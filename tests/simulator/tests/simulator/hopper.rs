//! Missing waits, fences and phases around Hopper's asynchronous instructions.

use einfuse_simulator::control::set;

use crate::harness::*;

/// Fills 2 KiB with f16 ones, multiplies them as 64 × 16 by 16 × 8 twice, and then overwrites them.
const PRODUCT: &str = "mad.lo.u32 %r8, thread, 16, tile; mov.b32 %r9, 0x3c003c00;
    st.shared.v4.b32 [%r8], {%r9, %r9, %r9, %r9}; fence.proxy.async; bar.sync 0;
    mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; or.b64 %d0, %d0, 0xc000001000010000;
    add.u32 %r4, %r9, 0; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d0, %d0, 0, 1, 1, 0, 0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4},
    %d0, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned; mov.b32 %r5, %r3; wgmma.wait_group.sync.aligned 0;
    cvt.rzi.u32.f32 result, %r5; bar.sync 1; st.shared.b32 [%r8], 0;";

/// Thread 0 fills a stage twice, and the second warp empties it. `[tile+4096]` is full, `[tile+4104]` is
/// empty.
const RING: &str =
    "@first mbarrier.init.shared.b64 [tile+4096], 1; @first mbarrier.init.shared.b64 [tile+4104], 32;
    fence.mbarrier_init.release.cluster; bar.sync 0; mov.u32 %r0, 0; @!first_warp bra EMPTY; @!first bra END;
    FILL: xor.b32 %r1, %r0, 1; mbarrier.try_wait.parity.shared.b64 %p0, [tile+4104], %r1;
    mbarrier.arrive.expect_tx.shared.b64 _, [tile+4096], 256; mad.wide.u32 %d0, %r0, 256, input;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%d0], 256, [tile+4096];
    add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 2; @%p0 bra FILL; bra END;
    EMPTY: mbarrier.try_wait.parity.shared.b64 %p0, [tile+4096], %r0; ld.shared.u32 %r2, [slot];
    mbarrier.arrive.shared.b64 _, [tile+4104]; add.u32 result, result, %r2;
    add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 2; @%p0 bra EMPTY; END:";

const STORE: &str = "st.shared.u32 [slot], 5; fence.proxy.async.shared::cta; bar.sync 0;
    @first cp.async.bulk.global.shared::cta.bulk_group [input], [tile], 256; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0; bar.sync 1; st.shared.u32 [slot], 6; ld.global.u32 result, [in];";

#[test]
fn a_product_lands_only_at_its_wait() {
    assert_eq!(run(128, PRODUCT), [32; 128]);
    let early = "an accumulator is read before the wait";
    plant(128, PRODUCT, ["wait_group.sync.aligned 0", "wait_group.sync.aligned 1"], FAILED, early);
    plant(128, PRODUCT, ["wgmma.commit_group.sync.aligned;", ""], FAILED, early);
    plant(128, PRODUCT, ["mov.b32 %r5", "add.u32 %r4, 0, 0; mov.b32 %r5"], FAILED, "operand is overwritten");
}

#[test]
fn a_product_reads_shared_memory_until_its_wait() {
    let overwrite = "bar.sync 2; st.shared.b32 [%r8], 0; mov.b32 %r5";
    plant(128, PRODUCT, ["mov.b32 %r5", overwrite], FAILED, "write before the wait for a wgmma");
    let late = format!("{} @first st.shared.b32 [tile], 0;", PRODUCT.replace("st.shared.b32 [%r8], 0;", ""));
    plant(128, &late, ["bar.sync 1;", ""], FAILED, "race");
}

#[test]
fn a_product_needs_both_fences() {
    plant(128, PRODUCT, ["wgmma.fence.sync.aligned;", ""], FAILED, "no wgmma.fence");
    plant(
        128,
        PRODUCT,
        ["fence.sync.aligned;", "fence.sync.aligned; add.u32 %r4, %r9, 0;"],
        FAILED,
        "no wgmma.fence",
    );
    plant(128, PRODUCT, ["fence.proxy.async;", ""], FAILED, "no fence.proxy.async");
    run(128, &PRODUCT.replace("fence.proxy.async; bar.sync 0;", "bar.sync 0; fence.proxy.async;"));
}

#[test]
fn only_strict_mode_needs_a_proxy_fence_after_cp_async() {
    let copied = "cp.async.cg.shared.global [%r8], [input], 16; cp.async.wait_all;";
    let body = PRODUCT.replace("st.shared.v4.b32 [%r8], {%r9, %r9, %r9, %r9};", copied);
    plant(128, &body, ["fence.proxy.async;", ""], FAILED, "no fence.proxy.async");
    set("STRICT", "0");
    let kernel = Kernel::load(&module("", &body.replace("fence.proxy.async;", "")), "planted").unwrap();
    let buffer = upload(&[0u32; 128]).to_le_bytes();
    assert_eq!(kernel.launch([1, 128, 0], NULL, &[&buffer, &buffer]), 0);
}

#[test]
fn a_product_needs_one_warpgroup_and_a_confirmed_layout() {
    assert_fails(96, PRODUCT, ILLEGAL_INSTRUCTION, "whole warpgroup");
    plant(
        128,
        PRODUCT,
        ["wgmma.mma_async", "@first_warp wgmma.mma_async"],
        ILLEGAL_INSTRUCTION,
        "different wgmma",
    );
    plant(128, PRODUCT, ["0xc000", "0x0000"], 801, "no swizzle");
    plant(128, PRODUCT, ["%d0, tile", "%d0, tile+128"], MISALIGNED, "swizzle of 32 bytes");
}

#[test]
fn a_bulk_load_lands_only_with_its_phase() {
    assert_eq!(run(64, RING), each_thread(64, |thread| if thread < 32 { 0 } else { 2 * thread + 64 }));
    let hasty = "ld.shared.u32 %r2, [tile]; @%p0 bra FILL;";
    plant(64, RING, ["@%p0 bra FILL;", hasty], FAILED, "no wait for the mbarrier phase");
    plant(64, RING, ["[tile+4096], %r0;", "[tile+4096], 1;"], FAILED, "thread 32");
    plant(64, RING, ["mbarrier.try_wait.parity.shared.b64 %p0, [tile+4104], %r1;", ""], FAILED, "race");
    let (read, release) = ("ld.shared.u32 %r2, [slot];", "mbarrier.arrive.shared.b64 _, [tile+4104];");
    let eager = RING.replace(release, "").replace(read, &format!("{release} {read}"));
    assert_fails(64, &eager, FAILED, "after a read by thread 32");
}

#[test]
fn wrong_counts_and_phases_deadlock() {
    plant(64, RING, ["[tile+4096], 256", "[tile+4096], 272"], TIMEOUT, "lacks 0 arrivals and 16 bytes");
    plant(64, RING, ["[tile+4104], 32", "[tile+4104], 33"], TIMEOUT, "lacks 1 arrivals");
    plant(64, RING, ["xor.b32 %r1, %r0, 1", "mov.b32 %r1, %r0"], TIMEOUT, "every thread is waiting");
}

#[test]
fn an_mbarrier_must_be_initialised_in_plain_sight() {
    plant(64, RING, ["bar.sync 0;", ""], FAILED, "no barrier after a write by thread 0");
    plant(64, RING, ["fence.mbarrier_init.release.cluster;", ""], FAILED, "no fence.mbarrier_init");
    let overwritten = "@first st.shared.u32 [tile+4096], 0; bar.sync 0;";
    plant(64, RING, ["bar.sync 0;", overwritten], ILLEGAL_INSTRUCTION, "no live mbarrier");
}

#[test]
fn a_block_must_wait_for_its_bulk_loads() {
    plant(64, RING, ["@%p0 bra EMPTY;", ""], FAILED, "ends with no wait for a bulk copy");
}

#[test]
fn a_bulk_store_reads_until_its_wait() {
    assert_eq!(run(64, STORE), [5; 64]);
    plant(64, STORE, ["fence.proxy.async.shared::cta;", ""], FAILED, "no fence.proxy.async");
    plant(64, STORE, ["wait_group 0", "wait_group 1"], FAILED, "before the wait for a bulk store");
    let one_warp = STORE.replace("256", "128");
    plant(32, &one_warp, ["bar.sync 1;", ""], FAILED, "no barrier after the wait for a bulk store");
    let unfinished = STORE.split("cp.async.bulk.wait_group").next().unwrap();
    assert_fails(64, unfinished, FAILED, "exits with no wait for its bulk store");
}

#[test]
fn registers_must_be_given_up_before_they_are_taken() {
    start();
    let output = allocate(1024).to_le_bytes();
    let launch = |kept: u32| {
        let body = format!(
            "setp.lt.u32 %p0, thread, 128; @%p0 setmaxnreg.inc.sync.aligned.u32 216; \
             @!%p0 setmaxnreg.dec.sync.aligned.u32 {kept};"
        );
        let ptx = module("", &body).replace(".maxntid 256", ".maxntid 256 .minnctapersm 2");
        Kernel::load(&ptx, "planted").unwrap().launch([1, 256, 0], NULL, &[&output, &output])
    };
    assert_eq!(launch(40), 0);
    assert_fault(launch(48), TIMEOUT, "deadlock");
    assert_fault(launch(136), ILLEGAL_INSTRUCTION, "from 128 to 136");
}
