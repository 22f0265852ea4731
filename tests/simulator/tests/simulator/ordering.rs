//! Races that give the right result in the order that the simulator happens to run, and would not on a GPU.

use crate::harness::*;

/// Each thread moves its word of the input to the other warp, and reads what took its place.
const SWAP: &str = "ld.global.u32 %r0, [in]; bar.sync 0; xor.b64 %d0, in, 128; st.global.u32 [%d0], %r0;
    bar.sync 1; ld.global.u32 result, [in];";

/// Two mbarriers for one arrival each. `%p1` holds in the first thread of the second warp.
const MBARRIERS: &str =
    "@first mbarrier.init.shared.b64 [tile], 1; @first mbarrier.init.shared.b64 [tile+8], 1;
    setp.eq.u32 %p1, thread, 32; bar.sync 0;";
const END_PHASE: &str = "@%p1 mbarrier.arrive.shared.b64 _, [tile];";

/// Runs blocks of one thread, with the block's number in `%r0`.
fn in_blocks(blocks: u32, body: &str) -> u32 {
    start();
    let kernel = Kernel::load(&module("", &format!("mov.u32 %r0, %ctaid.x; {body}")), "planted").unwrap();
    let [input, output] = [[0u32; 8]; 2].map(|zeros| upload(&zeros).to_le_bytes());
    kernel.launch([blocks, 1, 0], NULL, &[&input, &output])
}

#[test]
fn races_in_global_memory_within_a_block() {
    assert_eq!(run(64, SWAP), each_thread(64, |thread| thread ^ 32));
    plant(64, SWAP, ["bar.sync 0;", ""], FAILED, "read not ordered after a write by thread 0 of block 0");
    plant(64, SWAP, ["bar.sync 1;", ""], FAILED, "write not ordered after a read by thread 32");
    let late =
        "ld.global.u32 result, [input]; bar.sync 0; setp.eq.u32 %p0, thread, 63; @%p0 st.u8 [input+3], 9;";
    plant(64, late, ["bar.sync 0;", ""], FAILED, "after a read by several threads of block 0");
}

#[test]
fn a_read_only_load_must_not_follow_even_its_own_threads_write() {
    let sound = "st.global.u32 [in], 5; ld.global.u32 result, [in];";
    plant(1, sound, ["ld.global", "ld.global.nc"], FAILED, "read not ordered after a write by thread 0");
}

#[test]
fn races_between_blocks() {
    let own_byte = "mad.wide.u32 %d0, %r0, 1, input; ld.u8 %r1, [%d0]; st.u8 [%d0], %r0;";
    for sound in [
        own_byte,
        "st.u32 [input], 7;",
        "st.volatile.u32 [input], %r0;",
        "st.volatile.v4.u32 [input], {%r0, %r0, %r0, %r0};",
        "red.add.u32 [input], %r0;",
    ] {
        assert_eq!(in_blocks(3, sound), 0, "{sound}");
    }
    let last_writes = "setp.eq.u32 %p0, %r0, 2; @%p0 st.u16 [input+14], 1;";
    for (racy, message) in [
        ("st.u32 [input], %r0;", "write not ordered after a write by thread 0 of block 0"),
        ("ld.u32 %r1, [input]; red.add.u32 [input], 1;", "read not ordered after a write"),
        ("ld.relaxed.gpu.v2.u32 {%r1, %r2}, [input]; st.relaxed.gpu.u32 [input], 1;", "read not ordered"),
        ("st.u32 [input], 0; red.add.u32 [input], 1;", "write not ordered after a write"),
        (&format!("ld.v2.u64 {{%d0, %d1}}, [input]; {last_writes}"), "after a read by several blocks"),
        (&format!("cp.async.cg.shared.global [tile], [input], 16; {last_writes}"), "by several blocks"),
    ] {
        assert_fault(in_blocks(3, racy), FAILED, message);
    }
}

/// The second warp of each of three blocks leaves a part, and that of the last to arrive adds them up. The
/// ticket is the word at `input`, and the last block resets it.
const LAST_BLOCK: &str =
    "mov.u32 %r0, %ctaid.x; mad.wide.u32 %d0, %r0, 4, input; setp.eq.u32 %p1, thread, 32;
    add.u32 %r1, %r0, 10; @%p1 st.global.u32 [%d0+4], %r1; bar.sync 0; membar.gl;
    setp.ne.u32 %p0, 0, 0; @first atom.global.add.u32 %r2, [input], 1; @first setp.eq.u32 %p0, %r2, 2;
    fence.acq_rel.gpu; bar.red.or.pred %p0, 1, %p0; @!%p0 exit;
    @first st.global.u32 [input], 0; @!%p1 exit;
    ld.global.cg.u32 %r3, [input+4]; ld.global.u32 %r4, [input+8]; add.u32 %r3, %r3, %r4;
    add.u32 %r3, %r3, %r1; st.global.u32 [input+4], %r3; exit;";

#[test]
fn fences_hand_data_over_to_the_last_block_to_arrive() {
    let run = |edits: &[[&str; 2]]| {
        start();
        let body = edits.iter().fold(LAST_BLOCK.to_owned(), |body, [old, new]| body.replacen(old, new, 1));
        let (kernel, words) = (Kernel::load(&module("", &body), "planted").unwrap(), upload(&[0u32; 4]));
        match kernel.launch([3, 64, 0], NULL, &[&words.to_le_bytes()[..]; 2]) {
            0 => Ok(download::<u32>(words, 2)),
            status => Err(status),
        }
    };
    let (no_release, no_acquire) = (["membar.gl;", ""], ["fence.acq_rel.gpu;", ""]);
    let writers_fence = ["bar.sync 0; membar.gl;", "membar.gl; bar.sync 0;"];
    for sound in [&[][..], &[writers_fence], &[no_release, no_acquire, ["atom", "atom.acq_rel.gpu"]]] {
        assert_eq!(run(sound), Ok(vec![0, 33]), "{sound:?}");
    }
    for racy in [
        &[no_release][..],
        &[no_acquire],
        &[["membar.gl", "membar.cta"]],
        &[["bar.sync 0;", ""]],
        &[["global.cg", "global.nc"]],
        &[no_acquire, ["atom", "atom.release.gpu"]],
        &[no_release, ["atom", "atom.acquire.gpu"]],
    ] {
        assert_race(run(racy).err().unwrap_or(0), "not ordered after a write");
    }
}

#[test]
fn a_phase_must_not_end_before_its_waiters_have_seen_the_one_before() {
    let (see, answer) = (
        "mbarrier.try_wait.parity.shared.b64 %p0, [tile], 0;",
        "@first mbarrier.arrive.shared.b64 _, [tile+8];",
    );
    let sound = format!(
        "{MBARRIERS} @first_warp bra WAIT; {END_PHASE} mbarrier.try_wait.parity.shared.b64 %p0, [tile+8], 0;
        {END_PHASE} bra END; WAIT: {see} {answer} END:"
    );
    let swapped = [&format!("{see} {answer}")[..], &format!("{answer} {see}")];
    plant(64, &sound, swapped, FAILED, "can end before warp 0 sees the one before");
}

#[test]
fn a_wait_must_follow_the_phase_before_its_own() {
    let sound = format!(
        "{MBARRIERS} {END_PHASE} bar.sync 1; {END_PHASE}
        @first_warp mbarrier.try_wait.parity.shared.b64 %p0, [tile], 1;"
    );
    plant(64, &sound, ["bar.sync 1;", ""], FAILED, "can come a phase early");
}

#[test]
fn an_arrival_must_follow_the_barriers_last_round() {
    let round = "@first_warp bar.sync 1, 64; @!first_warp bar.arrive 1, 64;";
    let early = "an arrival at barrier 1 can come before its last round ends";
    plant(64, &format!("{round} bar.sync 0; {round}"), ["bar.sync 0;", ""], FAILED, early);
    assert_fails(32, "bar.arrive 1, 64; bar.arrive 1, 64;", FAILED, early);
}

/// Three blocks each write a word, meet at a barrier, read the next block's word, meet again, and write what they read.
const TWO_BARRIERS: &str = "mad.wide.u32 %d0, %r0, 4, input; add.u32 %r1, %r0, 1; rem.u32 %r2, %r1, 3;
    mad.wide.u32 %d1, %r2, 4, input; st.global.u32 [%d0+4], %r1; red.release.gpu.global.add.u32 [input], 1;
    FIRST: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r3, [input]; setp.lt.u32 %p0, %r3, 3; @%p0 bra FIRST;
    ld.global.u32 %r4, [%d1+4]; red.release.gpu.global.add.u32 [input], 1;
    SECOND: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r3, [input]; setp.lt.u32 %p0, %r3, 6; @%p0 bra SECOND;
    LAST: st.global.u32 [%d0+4], %r4;";

#[test]
fn blocks_that_sleep_can_wait_for_each_other() {
    assert_eq!(in_blocks(3, TWO_BARRIERS), 0);
    let no_second_wait = ["SECOND:", "bra LAST; SECOND:"];
    for [old, new] in [["red.release", "red.relaxed"], ["ld.acquire", "ld.relaxed"], no_second_wait] {
        assert_race(in_blocks(3, &TWO_BARRIERS.replacen(old, new, 1)), "not ordered after a");
    }
}
