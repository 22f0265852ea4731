//! The driver's own rules: copies, events, threads, architectures and injected failures.

use einfuse_simulator::control::{count, set};

use crate::harness::*;
use crate::rig::*;

#[test]
fn exactly_the_marked_bytes_become_unwritten() {
    start();
    for marked in [1..2, 3..13, 4..12, 6..14, 5..5] {
        let (address, mut byte) = (upload(&[0u8; 14]), 0u8);
        cu!(einfuseSimulatorMarkUnwritten(address + marked.start, marked.end - marked.start, NULL));
        let unwritten =
            (0..14).filter(|at| status!(cuMemcpyDtoH_v2(&raw mut byte, address + at, 1usize)) != 0);
        assert_eq!(Vec::from_iter(unwritten), Vec::from_iter(marked));
    }
}

#[test]
fn copies_and_fills_are_exact_and_bounded() {
    start();
    let (from, to) = (upload(&[1u8, 2, 3, 4, 5, 6, 7]), allocate(10));
    cu!(cuMemsetD16_v2(to, 0x0908u16, 5usize));
    cu!(cuMemcpyDtoD_v2(to + 3, from + 1, 6usize));
    assert_eq!(download::<u8>(to, 10), [8, 9, 8, 2, 3, 4, 5, 6, 7, 9]);
    assert_fault(status!(cuMemcpyDtoD_v2(to, from, 8usize)), ILLEGAL_ADDRESS, "out of bounds");
    assert_fault(status!(cuMemsetD32_v2(to, 0, 3usize)), ILLEGAL_ADDRESS, "out of bounds");
    let mut start = 0u64;
    cu!(cuPointerGetAttribute(&raw mut start, 11, to + 9));
    assert_eq!(start, to);
}

#[test]
fn copies_and_fills_take_rows() {
    start();
    let (from, to) = (upload(&[1u8, 2, 3, 4, 5, 6]), allocate(8));
    cu!(cuMemsetD2D8Async(to, 4usize, 9u8, 3usize, 2usize, NULL));
    cu!(cuMemsetD2D8Async(to + 3, 4usize, 8u8, 1usize, 2usize, NULL));
    // A `CUDA_MEMCPY2D`: two bytes of each of two rows, from the second column to the first.
    let copy = |pitch: u64| [1, 0, 2, 0, from, 0, 3, 0, 0, 2, 0, to, 0, pitch, 2, 2];
    cu!(cuMemcpy2DAsync_v2(copy(4).as_ptr(), NULL));
    assert_eq!(download::<u8>(to, 8), [2, 3, 9, 8, 5, 6, 9, 8]);
    assert_fault(status!(cuMemcpy2DAsync_v2(copy(1).as_ptr(), NULL)), INVALID_VALUE, "a pitch of 1");
}

#[test]
fn events_have_times_once_recorded() {
    let rig = Rig::new();
    let (mut events, mut milliseconds) = ([NULL; 2], -1f32);
    events.iter_mut().for_each(|event| cu!(cuEventCreate(&raw mut *event, 0)));
    cu!(cuEventRecord(events[0], rig.stream));
    assert_fault(
        status!(cuEventElapsedTime(&raw mut milliseconds, events[0], events[1])),
        400,
        "not been recorded",
    );
    cu!(cuEventRecord(events[1], rig.stream));
    cu!(cuEventElapsedTime(&raw mut milliseconds, events[0], events[1]));
    assert!(milliseconds >= 0.0);
}

#[test]
fn threads_do_not_disturb_each_other() {
    let work = || {
        let rig = Rig::new();
        for round in 1..=50 {
            cu!(cuGraphLaunch(rig.graph(), rig.stream));
            assert_eq!(rig.capture(|| _ = status!(cuCtxSynchronize())), Err(CAPTURE_INVALIDATED));
            assert_eq!(rig.value(), round);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn each_thread_needs_a_current_context() {
    start();
    std::thread::spawn(|| assert_fault(status!(cuCtxSynchronize()), 201, "no context is current"))
        .join()
        .unwrap();
}

#[test]
fn it_poses_as_each_architecture() {
    start();
    for (arch, expected) in [
        ("sm_90", [9, 0, 227 << 10]),
        ("sm_120", [12, 0, 99 << 10]),
        ("sm_89", [8, 9, 99 << 10]),
        ("sm_86", [8, 6, 99 << 10]),
        ("sm_80", [8, 0, 163 << 10]),
    ] {
        set("ARCH", arch);
        let attributes = [75, 76, 97].map(|attribute| {
            let mut value = 0;
            cu!(cuDeviceGetAttribute(&raw mut value, attribute, 0));
            value
        });
        assert_eq!(attributes, expected);
        let kernel = Kernel::load(&module("", "").replace("sm_90a", arch), "planted").unwrap();
        let room = expected[2] - 8192;
        cu!(cuFuncSetAttribute(kernel.function, 8, room));
        assert_fault(
            status!(cuFuncSetAttribute(kernel.function, 8, room + 1)),
            INVALID_VALUE,
            "past the limit",
        );
        assert_eq!(Kernel::load(&module("", ""), "planted").is_ok(), arch == "sm_90");
    }
    let hopper = module("", "elect.sync _|%p0, -1;");
    let load = |ptx: &str| Kernel::load(ptx, "planted").err().unwrap_or(0);
    assert_fault(load(&hopper), INVALID_PTX, "cannot run on sm_80");
    assert_fault(load(&hopper.replace("sm_90a", "sm_80")), INVALID_PTX, "needs sm_90");
    assert_fault(load("\x7fELF"), 209, "not machine code");
}

#[test]
fn a_chosen_allocation_or_launch_fails() {
    let rig = Rig::new();
    let mut address = 0u64;
    set("FAIL", "cuMemAlloc:2");
    assert_eq!([0; 3].map(|_| status!(cuMemAlloc_v2(&raw mut address, 4usize))), [0, OUT_OF_MEMORY, 0]);
    set("FAIL", "cuLaunchKernel:1");
    assert_eq!([rig.launch(), rig.launch(), rig.value()], [FAILED, 0, 1]);
    set("MEMORY", "1000");
    assert_fault(status!(cuMemAlloc_v2(&raw mut address, 1001usize)), OUT_OF_MEMORY, "1001 bytes");
}

#[test]
fn leaks_show_in_the_count_of_handles() {
    let rig = Rig::new();
    let live = || count("handles_created") - count("handles_destroyed");
    assert_eq!(live(), 3);
    set("FAIL", "cu:1");
    cu!(cuMemFree_v2(rig.counter));
    cu!(cuModuleUnload(rig.kernel.module));
    cu!(cuStreamDestroy_v2(rig.stream));
    assert_eq!(live(), 0);
}

#[test]
fn an_old_driver_refuses_new_ptx() {
    start();
    let mut version = 0;
    set("DRIVER_VERSION", "12040");
    cu!(cuDriverGetVersion(&raw mut version));
    assert_eq!(version, 12040);
    assert_fault(Kernel::load(&module("", ""), "planted").err().unwrap_or(0), 222, "PTX 8.7 is too new");
    set("DRIVER_VERSION", "12080");
    assert!(Kernel::load(&module("", ""), "planted").is_ok());
}
