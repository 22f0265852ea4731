//! Capture, and the calls that spoil it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use einfuse_simulator::control::{count, set};

use crate::harness::*;
use crate::rig::*;

#[test]
fn captured_work_runs_only_when_its_graph_is_launched() {
    let rig = Rig::new();
    let graph = rig.graph();
    assert_eq!((rig.value(), count("launches")), (0, 0));
    (0..3).for_each(|_| cu!(cuGraphLaunch(graph, rig.stream)));
    assert_eq!((rig.value(), count("launches")), (3, 3));
}

#[test]
fn marking_memory_unwritten_is_recorded_too() {
    let rig = Rig::new();
    let graph = rig.capture(|| cu!(einfuseSimulatorMarkUnwritten(rig.counter, 4usize, rig.stream))).unwrap();
    assert_eq!(rig.value(), 0);
    cu!(cuGraphLaunch(graph, rig.stream));
    let mut host = 0u32;
    assert_fault(
        status!(cuMemcpyDtoH_v2(&raw mut host, rig.counter, 4usize)),
        FAILED,
        "read of unwritten memory",
    );
}

#[test]
fn illegal_calls_invalidate_a_capture() {
    let rig = Rig::new();
    let (graph, mut word) = (rig.graph(), 0u64);
    let host = &raw mut word;
    let calls: [&dyn Fn() -> u32; 9] = [
        &|| status!(cuMemAlloc_v2(host, 4usize)),
        &|| status!(cuMemAllocAsync(host, 4usize, rig.stream)),
        &|| status!(cuMemFree_v2(rig.counter)),
        &|| status!(cuMemcpyDtoH_v2(host, rig.counter, 4usize)),
        &|| status!(cuMemcpyHtoDAsync_v2(rig.counter, host, 4usize, rig.stream)),
        &|| status!(cuStreamSynchronize(rig.stream)),
        &|| status!(cuCtxSynchronize()),
        &|| status!(cuModuleUnload(rig.kernel.module)),
        &|| status!(cuGraphLaunch(graph, rig.stream)),
    ];
    for call in calls {
        let outcome = rig.capture(|| {
            assert_eq!(rig.capture_status(), 1);
            assert_fault(call(), ILLEGAL_IN_CAPTURE, "illegal during capture");
            assert_eq!((rig.capture_status(), rig.launch()), (2, CAPTURE_INVALIDATED));
        });
        assert_eq!((outcome, rig.capture_status()), (Err(CAPTURE_INVALIDATED), 0));
    }
    assert_fault(status!(cuStreamBeginCapture_v2(NULL, THREAD_LOCAL)), ILLEGAL_IN_CAPTURE, "default stream");
}

#[test]
fn an_injected_failure_spoils_a_capture_but_lets_it_end() {
    let rig = Rig::new();
    for call in ["cuLaunchKernel:1", "cuStreamEndCapture:1"] {
        set("FAIL", call);
        assert_eq!((rig.capture(|| _ = rig.launch()), rig.capture_status()), (Err(CAPTURE_INVALIDATED), 0));
    }
    assert_eq!([count("captures_begun"), count("captures_ended")], [2, 2]);
}

#[test]
fn no_thread_may_wait_for_the_device_during_a_capture() {
    let (rig, mut handle) = (Rig::new(), NULL);
    cu!(cudnnCreate(&raw mut handle));
    let wait = || assert_fault(status!(cuCtxSynchronize()), ILLEGAL_IN_CAPTURE, "on any thread");
    let destroy = || assert_fault(status!(cudnnDestroy(handle)), 5000, "on any thread");
    for mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
        assert_eq!(rig.capture_in(mode, || on_another_thread(wait)), Err(CAPTURE_INVALIDATED));
        assert_eq!(rig.capture_in(mode, || on_another_thread(destroy)), Err(CAPTURE_INVALIDATED));
    }
}

#[test]
fn the_modes_say_who_may_make_an_unsafe_call() {
    let rig = Rig::new();
    let event = record(rig.stream);
    let query = |mut mode: u32| {
        cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
        _ = status!(cuEventQuery(event));
        cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
    };
    // The capture's mode, the caller's, and whether the capture survives a call by its own thread and by another.
    for (mode, own, expected) in [
        (GLOBAL, GLOBAL, [false, false]),
        (GLOBAL, THREAD_LOCAL, [false, true]),
        (GLOBAL, RELAXED, [true, true]),
        (THREAD_LOCAL, GLOBAL, [false, true]),
        (RELAXED, GLOBAL, [true, true]),
    ] {
        let outcomes =
            [rig.capture_in(mode, || query(own)), rig.capture_in(mode, || on_another_thread(|| query(own)))];
        assert_eq!(outcomes.map(|outcome| outcome.is_ok()), expected, "{mode}, {own}");
    }
}

#[test]
fn events_draw_other_streams_into_a_capture() {
    let rig = Rig::new();
    let fork = |joins: bool, races: bool| {
        let side = new_stream();
        rig.capture(|| {
            cu!(cuStreamWaitEvent(side, record(rig.stream), 0));
            assert_eq!(rig.launch_on(side, [rig.counter; 2]), 0);
            if races {
                assert_eq!(rig.launch(), 0);
            }
            if joins {
                cu!(cuStreamWaitEvent(rig.stream, record(side), 0));
            }
            assert_eq!(rig.launch(), 0);
        })
    };
    cu!(cuGraphLaunch(fork(true, false).unwrap(), rig.stream));
    assert_eq!(rig.value(), 2);
    assert_race(status!(cuGraphLaunch(fork(true, true).unwrap(), rig.stream)), "another branch of a graph");
    assert_fault(fork(false, false).unwrap_err(), 904, "nothing waits for its work");

    let outside = record(new_stream());
    let wait = || assert_fault(status!(cuStreamWaitEvent(rig.stream, outside, 0)), 905, "from outside");
    assert_eq!(rig.capture(wait), Err(CAPTURE_INVALIDATED));
    let query = || assert_fault(status!(cuEventQuery(record(rig.stream))), 907, "recorded during capture");
    assert_eq!(rig.capture_in(RELAXED, query), Err(CAPTURE_INVALIDATED));
}

#[test]
fn a_user_object_lasts_until_its_graphs_and_their_launches_are_gone() {
    static STATUS_IN_DESTRUCTOR: AtomicU32 = AtomicU32::new(0);
    extern "C" fn destroy(_: usize) {
        STATUS_IN_DESTRUCTOR.store(status!(cuInit(0)), Relaxed);
    }
    let rig = Rig::new();
    let retain = || {
        let (mut status, mut graph, mut object) = (0u32, NULL, NULL);
        cu!(cuStreamGetCaptureInfo_v2(rig.stream, &raw mut status, NULL, &raw mut graph, NULL, NULL));
        cu!(cuUserObjectCreate(&raw mut object, NULL, destroy as extern "C" fn(usize), 1, 1));
        cu!(cuGraphRetainUserObject(graph, object, 1, 1));
        assert_eq!((status, rig.launch()), (1, 0));
    };
    let executable = rig.capture(retain).unwrap();
    cu!(cuGraphLaunch(executable, rig.stream));
    cu!(cuGraphExecDestroy(executable));
    assert_eq!(STATUS_IN_DESTRUCTOR.load(Relaxed), 0);
    assert_eq!((rig.value(), STATUS_IN_DESTRUCTOR.load(Relaxed)), (1, 800));
}
