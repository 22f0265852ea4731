//! Each fault that a kernel can commit, planted in a kernel that is otherwise sound.

use crate::harness::*;

const COPY: &str = "ld.global.u32 result, [in+3968];";

/// Each thread reads its neighbour's word, in the other warp when there are two, and then overwrites its own.
const EXCHANGE: &str = "st.shared.u32 [slot], thread; bar.sync 0;
    xor.b32 %r0, slot, 128; ld.shared.u32 result, [%r0]; bar.sync 1; st.shared.u32 [slot], result;";

/// Two groups of copies, of which the first is read by another thread.
const PIPELINE: &str = "cp.async.ca.shared.global [slot], [in], 4; cp.async.commit_group;
    cp.async.ca.shared.global [slot+1024], [in], 4; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0; xor.b32 %r0, slot, 128; ld.shared.u32 result, [%r0];";

#[test]
fn a_fault_names_the_kernel_line_thread_and_address() {
    let place =
        "kernel `planted`, block [0, 0, 0]: thread 31, PTX line 3: access of 4 bytes is out of bounds";
    plant(32, COPY, ["3968", "3972"], ILLEGAL_ADDRESS, place);
    assert_fails(
        32,
        "ld.global.u32 result, [in+3972];",
        ILLEGAL_ADDRESS,
        "(offset 4096 in an allocation of 4096",
    );
    assert_eq!(run(32, COPY), each_thread(32, |thread| 992 + thread), "a fault does not stick");
}

#[test]
fn unknown_instructions_modifiers_and_names() {
    let sound = "add.s32 result, thread, 1;";
    plant(1, sound, ["add", "frob"], INVALID_PTX, "PTX line 3, `frob.s32`: unknown instruction");
    plant(1, sound, ["add", "add.frob"], INVALID_PTX, "`.frob` is not understood");
    plant(1, sound, ["thread", "%r16"], INVALID_PTX, "unknown name `%r16`");
    plant(1, sound, [", 1", ", 1, 2"], INVALID_PTX, "too many operands");
    plant(1, sound, ["s32", "s64"], INVALID_PTX, "of 64 bits");
}

#[test]
fn truncated_ptx_is_refused() {
    start();
    let ptx = module("", PIPELINE);
    for end in ptx.find(".entry").unwrap() + 2..ptx.len() {
        assert_eq!(Kernel::load(&ptx[..end], "planted").err(), Some(INVALID_PTX), "{}", &ptx[..end]);
    }
}

#[test]
fn out_of_bounds_in_each_space() {
    assert_fails(1, "st.global.u32 [in+-4], 0;", ILLEGAL_ADDRESS, "offset -4");
    assert_fails(1, "mov.u64 %d0, 0; ld.u32 result, [%d0];", ILLEGAL_ADDRESS, "in no allocation");
    plant(1, "st.shared.u32 [tile+8188], 0;", ["8188", "8192"], ILLEGAL_ADDRESS, "offset 8192 of 8192");
    plant(
        1,
        ".local .b32 frame[2]; st.local.u32 [frame+4], 0;",
        ["+4", "+8"],
        ILLEGAL_ADDRESS,
        "local address",
    );
    plant(1, "ld.param.u32 result, [to+4];", ["+4", "+8"], ILLEGAL_ADDRESS, "parameter address");
    plant(64, PIPELINE, ["[in]", "[in+4000]"], ILLEGAL_ADDRESS, "out of bounds");
}

#[test]
fn misaligned_accesses() {
    plant(1, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [in+16];", ["+16", "+8"], MISALIGNED, "multiple of 16");
    plant(1, "st.shared.u64 [tile+8], in;", ["+8", "+4"], MISALIGNED, "multiple of 8");
    plant(1, "cp.async.cg.shared.global [tile], [in+16], 16;", ["+16", "+4"], MISALIGNED, "multiple of 16");
    plant(1, "atom.global.add.u32 result, [in+4], 1;", ["+4", "+2"], MISALIGNED, "multiple of 4");
}

#[test]
fn reads_of_unwritten_memory() {
    plant(1, "st.shared.u32 [tile], 0; ld.shared.u32 result, [tile];", ["u32", "u16"], FAILED, "unwritten");
    let local = ".local .b32 frame[2]; st.local.u32 [frame+4], 0; ld.local.u32 result, [frame+4];";
    plant(1, local, ["+4", ""], FAILED, "unwritten memory at local");

    start();
    let kernel = Kernel::load(&module("", "ld.global.u32 result, [in];"), "planted").unwrap();
    let (input, output) = (allocate(8), allocate(8));
    let launch = || kernel.launch([1, 2, 0], NULL, &[&input.to_le_bytes(), &output.to_le_bytes()]);
    cu!(cuMemsetD8_v2(input, 1u8, 7usize));
    assert_fault(launch(), FAILED, "thread 1, PTX line 3: read of unwritten memory");
    cu!(cuMemsetD8_v2(input + 7, 1u8, 1usize));
    assert_eq!(launch(), 0);
    cu!(einfuseSimulatorMarkUnwritten(input + 2, 1usize, NULL));
    assert_fault(launch(), FAILED, "(offset 2 in");
}

#[test]
fn shared_memory_does_not_carry_over_between_blocks() {
    start();
    let body = "mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 0; @%p0 st.shared.u32 [tile], 1;
        ld.shared.u32 result, [tile];";
    let (kernel, output) = (Kernel::load(&module("", body), "planted").unwrap(), allocate(4).to_le_bytes());
    assert_fault(kernel.launch([2, 1, 0], NULL, &[&output, &output]), FAILED, "block [1, 0, 0]");
}

#[test]
fn races_between_warps() {
    assert_eq!(run(64, EXCHANGE), each_thread(64, |thread| thread ^ 32));
    plant(64, EXCHANGE, ["bar.sync 1;", ""], FAILED, "race: read with no barrier after a write by thread");
    let slow_reader = "st.shared.u32 [slot], 1; bar.sync 0; @!first_warp ld.shared.u32 result, [tile];
        bar.sync 1; @first st.shared.u32 [tile], 2;";
    plant(64, slow_reader, ["bar.sync 1;", ""], FAILED, "race: write with no barrier after a read by warp 1");
    let early_reader = "@first st.shared.u32 [tile], 1; bar.sync 0; ld.shared.u32 result, [tile];";
    plant(64, early_reader, ["bar.sync 0", "bar.warp.sync -1"], FAILED, "after a write by thread 0");
    plant(
        64,
        "st.shared.u32 [tile], 7;",
        ["7", "thread"],
        FAILED,
        "race: write with no barrier after a write",
    );
}

#[test]
fn races_between_lanes() {
    let sound =
        "st.shared.u32 [slot], thread; bar.warp.sync -1; xor.b32 %r0, slot, 4; ld.shared.u32 result, [%r0];
        bar.warp.sync 0xffffffff; st.shared.u32 [slot], 0;";
    plant(32, sound, ["bar.warp.sync -1;", ""], FAILED, "read with no barrier after a write by thread 1");
    plant(
        32,
        sound,
        ["bar.warp.sync 0xffffffff;", ""],
        FAILED,
        "write with no barrier after a read by thread 1",
    );
}

#[test]
fn neighbouring_bytes_and_atomics_do_not_race() {
    let bytes =
        "add.u32 %r0, thread, tile; st.shared.u8 [%r0], thread; bar.sync 0; ld.shared.u32 result, [tile+32];";
    assert_eq!(run(64, bytes), [0x2322_2120; 64]);
    let sum = "@first st.shared.u32 [tile], 0; bar.sync 0; red.shared.add.u32 [tile], thread;
        bar.sync 1; ld.shared.u32 result, [tile];";
    assert_eq!(run(64, sum), [2016; 64]);
    plant(64, sum, ["bar.sync 1;", ""], FAILED, "race");
}

#[test]
fn a_named_barrier_orders_only_the_warps_at_it() {
    let sound = "setp.lt.u32 %p0, thread, 64; @first st.shared.u32 [tile], 5; @first_warp bar.arrive 1, 64;
        @first_warp bra END; @%p0 bar.sync 1, 64; @%p0 ld.shared.u32 result, [tile]; END:";
    assert_eq!(run(96, sound), each_thread(96, |thread| if thread / 32 == 1 { 5 } else { 0 }));
    plant(96, sound, ["@%p0 ld", "ld"], FAILED, "thread 64, PTX line 3: race");
}

#[test]
fn a_copy_lands_only_at_its_wait() {
    assert_eq!(run(64, PIPELINE), each_thread(64, |thread| thread ^ 32));
    let early = "before the wait for a cp.async";
    plant(64, PIPELINE, ["wait_group 1", "wait_group 2"], FAILED, early);
    plant(64, PIPELINE, ["[%r0]", "[%r0+1024]"], FAILED, early);
    plant(64, PIPELINE, ["cp.async.commit_group;", ""], FAILED, early);
    plant(
        64,
        PIPELINE,
        ["cp.async.wait_group 1; bar.sync 0;", "bar.sync 0; cp.async.wait_group 1;"],
        FAILED,
        "race",
    );
    let refill = format!("{PIPELINE} bar.sync 1; cp.async.ca.shared.global [slot], [in], 4;");
    plant(64, &refill, ["bar.sync 1;", ""], FAILED, "race");
}

#[test]
fn a_short_copy_fills_with_zeros_and_an_empty_one_reads_nothing() {
    let body = "st.shared.u32 [slot], 99; bar.sync 0; mov.u64 %d0, 1;
        @first cp.async.cg.shared.global [tile], [input+16], 16, 8;
        @first cp.async.cg.shared.global [tile+16], [%d0], 16, 0;
        cp.async.wait_all; bar.sync 0; ld.shared.u32 result, [slot];";
    assert_eq!(run(9, body), [4, 5, 0, 0, 0, 0, 0, 0, 99]);
}

#[test]
fn deadlocks() {
    let waiting = "deadlock: every thread is waiting";
    plant(64, "@first_warp bar.sync 0; @!first_warp bar.sync 0;", ["sync 0", "sync 1"], TIMEOUT, waiting);
    plant(64, "bar.sync 0, 64;", ["64", "96"], TIMEOUT, "warp 1 lanes 0xffffffff at PTX line 3");
    let shuffle = "@!first bra SKIP; shfl.sync.idx.b32 result, thread, 0, 31, 1; SKIP: bar.sync 0;";
    plant(32, shuffle, ["31, 1", "31, 3"], TIMEOUT, waiting);
    assert_fails(1, "SPIN: bra SPIN;", TIMEOUT, "the block does not end");
}

#[test]
fn a_matrix_instruction_needs_a_whole_warp() {
    let body = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0,%r1,%r2,%r3}, {%r4,%r5},
        {%r6}, {%r0,%r1,%r2,%r3};";
    run(32, body);
    assert_fails(48, body, ILLEGAL_INSTRUCTION, "needs a whole warp");
}

#[test]
fn a_trap_fails_the_launch() {
    assert_fails(64, "@!first_warp trap;", FAILED, "thread 32, PTX line 3: the kernel trapped");
}

#[test]
fn launches_past_the_limits() {
    start();
    let (kernel, output) = (Kernel::load(&module("", ""), "planted").unwrap(), allocate(1024).to_le_bytes());
    let launch = |shape| kernel.launch(shape, NULL, &[&output, &output]);
    assert_eq!(launch([1, 256, 40 << 10]), 0);
    assert_fault(launch([0, 32, 0]), INVALID_VALUE, "grid [0, 1, 1]");
    assert_fault(launch([1, 1025, 0]), INVALID_VALUE, "block [1025, 1, 1]");
    assert_fault(launch([1, 288, 0]), 701, "limit of 256 threads");
    assert_fault(launch([1, 32, (40 << 10) + 1]), INVALID_VALUE, "dynamic shared memory");
    let arguments = [output.as_ptr(); 2];
    let tall =
        status!(cuLaunchKernel(kernel.function, 1, 65536, 1, 1, 1, 1, 0, NULL, arguments.as_ptr(), NULL));
    assert_fault(tall, INVALID_VALUE, "grid [1, 65536, 1]");
    assert_fault(status!(cuFuncSetAttribute(kernel.function, 8, 220 << 10)), INVALID_VALUE, "past the limit");
    cu!(cuFuncSetAttribute(kernel.function, 8, 219 << 10));
    assert_eq!(launch([1, 32, 219 << 10]), 0);
}
