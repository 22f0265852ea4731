//! Divergence, calls, and the ways of addressing memory.

use crate::harness::*;

#[test]
fn lanes_meet_again_after_code_that_is_laid_out_backwards() {
    let body = "mov.u32 %r0, 0; bra HEAD;
        DONE: activemask.b32 %r1; setp.ne.u32 %p0, %r1, -1; @%p0 trap; bra END;
        HEAD: setp.ge.u32 %p0, %r0, thread; @%p0 bra DONE; and.b32 %r1, thread, 1; setp.eq.u32 %p1, %r1, 1;
        @%p1 bra ODD;
        JOIN: activemask.b32 %r1; popc.b32 %r1, %r1; add.u32 result, result, %r1; add.u32 %r0, %r0, 1;
        bra HEAD;
        ODD: add.u32 result, result, 1000; bra JOIN;
        END:";
    assert_eq!(
        run(32, body),
        each_thread(32, |thread| (0..thread).map(|i| 31 - i + thread % 2 * 1000).sum())
    );
}

#[test]
fn a_switch_sends_each_lane_its_own_way() {
    let body = "rem.u32 %r0, thread, 3; TABLE: .branchtargets A, B, C; brx.idx %r0, TABLE;
        A: mov.u32 %r1, 10; bra END; B: mov.u32 %r1, 20; bra END; C: mov.u32 %r1, 30;
        END: shfl.sync.bfly.b32 result, %r1, 1, 31, -1;";
    assert_eq!(run(32, body), each_thread(32, |thread| 10 + (thread ^ 1) % 3 * 10));
    plant(32, body, ["thread, 3", "thread, 4"], ILLEGAL_INSTRUCTION, "past its table");
}

#[test]
fn calls_pass_arguments_and_return_early() {
    let callee =
        ".func (.param .b32 answer) clamp(.param .align 4 .b8 pair[8]) { .reg .b32 %r<2>; .reg .pred %p;
        ld.param.u32 %r0, [pair]; ld.param.u32 %r1, [pair+4]; st.param.b32 [answer], %r0;
        setp.lt.u32 %p, %r0, %r1; @%p ret; st.param.b32 [answer], %r1; ret; }";
    let body = "{ .param .align 4 .b8 given[8]; .param .b32 taken; st.param.b32 [given], thread;
        st.param.b32 [given+4], 9;
        st.param.b32 [taken], 77; @!first call (taken), clamp, (given); ld.param.b32 result, [taken]; }";
    assert_eq!(
        try_run(40, callee, body),
        Ok(each_thread(40, |thread| if thread == 0 { 77 } else { thread.min(9) }))
    );
}

#[test]
fn one_generic_load_reaches_several_spaces() {
    let table = ".const .align 4 .b8 table[8] = {1, 0, 0, 0, 2, 1};";
    let body = ".local .b32 own; st.local.u32 [own], 11; st.shared.u32 [tile], 22; bar.sync 0;
        cvta.local.u64 %d0, own; setp.eq.u32 %p0, thread, 1; @%p0 cvta.shared.u64 %d0, tile;
        setp.eq.u32 %p0, thread, 2; @%p0 cvta.const.u64 %d0, table+4; setp.eq.u32 %p0, thread, 3;
        @%p0 mov.u64 %d0, in;
        ld.u32 result, [%d0];";
    assert_eq!(try_run(4, table, body), Ok(vec![11, 22, 258, 3]));
}

#[test]
fn shuffles_keep_to_their_segments() {
    let shuffle = |how: &str| run(32, &format!("shfl.sync.{how}, -1; @!%p0 add.u32 result, result, 100;"));
    assert_eq!(
        shuffle("up.b32 result|%p0, thread, 2, 0x1800"),
        each_thread(32, |t| if t % 8 < 2 { t + 100 } else { t - 2 })
    );
    assert_eq!(
        shuffle("down.b32 result|%p0, thread, 3, 0x101f"),
        each_thread(32, |t| if t % 16 > 12 { t + 100 } else { t + 3 })
    );
    assert_eq!(shuffle("idx.b32 result|%p0, thread, 5, 0x1c1f"), each_thread(32, |t| t / 4 * 4 + 1));
}

#[test]
fn votes_and_reductions_leave_out_lanes_that_have_exited() {
    let survivors = |body: &str| run(64, &format!("@first exit; setp.lt.u32 %p0, thread, 4; {body}"))[1];
    assert_eq!(survivors("vote.sync.ballot.b32 result, %p0, -1;"), 0b1110);
    assert_eq!(survivors("vote.sync.all.pred %p1, !first, -1; selp.u32 result, 1, 0, %p1;"), 1);
    assert_eq!(survivors("redux.sync.min.u32 result, thread, -1;"), 1);
    assert_eq!(survivors("redux.sync.add.s32 result, thread, -1;"), 496);
    assert_eq!(survivors("bar.red.popc.u32 result, 0, !%p0;"), 60);
    assert_eq!(survivors("shr.u32 %r0, thread, 2; match.any.sync.b32 result, %r0, -1;"), 0b1110);
}

#[test]
fn a_spinning_warp_lets_another_run() {
    let body = "@!first_warp st.volatile.global.u32 [input], 5;
        SPIN: ld.volatile.global.u32 result, [input]; setp.eq.u32 %p0, result, 0; @%p0 bra SPIN;";
    assert_eq!(run(64, body), [5; 64]);
}

#[test]
fn compare_and_swap_has_one_winner_a_round() {
    let body = "RETRY: ld.volatile.global.u32 %r0, [input]; add.u32 %r1, %r0, 1;
        atom.global.cas.b32 result, [input], %r0, %r1; setp.ne.u32 %p0, result, %r0; @%p0 bra RETRY;";
    let mut tickets = run(64, body);
    tickets.sort_unstable();
    assert_eq!(tickets, each_thread(64, |thread| thread));
}
