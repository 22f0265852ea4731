//! The driver's own rules: lifetimes, capture, pinned memory, threads and injected failures.

use einfuse_simulator::control::{count, set};

use crate::harness::*;

const THREAD_LOCAL: u32 = 1;

/// A stream, and a kernel that adds one to a counter.
struct Rig {
    stream: usize,
    kernel: Kernel,
    counter: u64,
}

impl Rig {
    fn new() -> Self {
        start();
        let mut stream = NULL;
        cu!(cuStreamCreate(&raw mut stream, 1));
        let ptx = module("", "ld.global.u32 result, [in]; add.u32 result, result, 1;");
        Self { stream, kernel: Kernel::load(&ptx, "planted").unwrap(), counter: upload(&[0u32]) }
    }

    fn launch(&self) -> u32 {
        self.kernel.launch([1, 1, 0], self.stream, &[&self.counter.to_le_bytes()[..]; 2])
    }

    fn capture(&self, record: impl FnOnce()) -> Result<usize, u32> {
        let (mut graph, mut executable) = (NULL, NULL);
        cu!(cuStreamBeginCapture_v2(self.stream, THREAD_LOCAL));
        record();
        match status!(cuStreamEndCapture(self.stream, &raw mut graph)) {
            0 => cu!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0u64)),
            status => return Err(status),
        }
        cu!(cuGraphDestroy(graph));
        Ok(executable)
    }

    fn graph(&self) -> usize {
        self.capture(|| assert_eq!(self.launch(), 0)).unwrap()
    }

    fn capture_status(&self) -> u32 {
        let mut status = 9;
        cu!(cuStreamIsCapturing(self.stream, &raw mut status));
        status
    }

    fn value(&self) -> u32 {
        download(self.counter, 1)[0]
    }
}

#[test]
fn no_thread_may_destroy_a_librarys_handle_during_a_capture() {
    let (rig, mut handle) = (Rig::new(), NULL);
    cu!(cudnnCreate(&raw mut handle));
    let destroy = move || assert_fault(status!(cudnnDestroy(handle)), 5000, "void another thread's capture");
    rig.capture(|| std::thread::spawn(destroy).join().unwrap()).unwrap();
}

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
fn a_graph_keeps_neither_buffers_nor_modules_alive() {
    let rig = Rig::new();
    let graph = rig.graph();
    cu!(cuMemFree_v2(rig.counter));
    assert_fault(status!(cuGraphLaunch(graph, rig.stream)), ILLEGAL_ADDRESS, "was freed");
    cu!(cuModuleUnload(rig.kernel.module));
    assert_fault(status!(cuGraphLaunch(graph, rig.stream)), 400, "not a function of a loaded module");
    assert_fault(status!(cuMemFree_v2(rig.counter)), INVALID_VALUE, "not the start of a live allocation");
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
fn pinned_copies_are_asynchronous() {
    let rig = Rig::new();
    let mut pinned = std::ptr::null_mut::<u32>();
    cu!(cuMemHostAlloc(&raw mut pinned, 4usize, 0));
    // SAFETY: the buffer holds one word, and is never freed.
    let replace = |value| unsafe { pinned.replace(value) };
    replace(7);
    cu!(cuMemcpyDtoHAsync_v2(pinned, rig.counter, 4usize, rig.stream));
    assert_eq!(replace(7), 7);
    cu!(cuStreamSynchronize(rig.stream));
    assert_eq!(replace(8), 0);
    cu!(cuMemcpyHtoDAsync_v2(rig.counter, pinned, 4usize, rig.stream));
    replace(9);
    assert_fault(status!(cuStreamSynchronize(rig.stream)), FAILED, "changed before its copy was waited for");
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
fn it_poses_as_either_architecture() {
    start();
    for (arch, expected) in [("sm_90", [9, 227 << 10]), ("sm_80", [8, 163 << 10])] {
        set("ARCH", arch);
        let attributes = [75, 97].map(|attribute| {
            let mut value = 0;
            cu!(cuDeviceGetAttribute(&raw mut value, attribute, 0));
            value
        });
        assert_eq!(attributes, expected);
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
fn an_injected_failure_spoils_a_capture_but_lets_it_end() {
    let rig = Rig::new();
    for call in ["cuLaunchKernel:1", "cuStreamEndCapture:1"] {
        set("FAIL", call);
        assert_eq!((rig.capture(|| _ = rig.launch()), rig.capture_status()), (Err(CAPTURE_INVALIDATED), 0));
    }
    assert_eq!([count("captures_begun"), count("captures_ended")], [2, 2]);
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
