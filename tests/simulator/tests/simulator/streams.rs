//! Work that the host has not waited for: races between streams, and early use of what it holds.

use std::sync::atomic::Ordering::Relaxed;

use einfuse_simulator::control::{count, set};

use crate::harness::*;
use crate::rig::*;

const PER_THREAD: usize = 2;

#[test]
fn streams_race_on_the_bytes_that_one_of_them_writes() {
    let rig = Rig::new();
    let words = upload(&[0u32; 3]);
    let [a, b, c] = [0, 4, 8].map(|offset| words + offset);
    let beside = |buffers| {
        cu!(cuCtxSynchronize());
        assert_eq!(rig.launch_on(rig.stream, [a, b]), 0);
        rig.launch_on(new_stream(), buffers)
    };
    assert_eq!(beside([a, c]), 0);
    assert_race(beside([b, c]), "a read by kernel `planted` is not ordered after a write");
    assert_race(beside([c, b]), "a write by kernel `planted` is not ordered after a write");
    assert_race(beside([c, a]), "a write by kernel `planted` is not ordered after a read");
    assert_race(status!(cuMemsetD8Async(b + 3, 0u8, 1usize, NULL)), "a write by a fill");
    let mut host = 0u32;
    assert_race(status!(cuMemcpyDtoH_v2(&raw mut host, b, 4usize)), "a read by a copy");
}

#[test]
fn events_and_waits_order_streams() {
    let rig = Rig::new();
    let [second, third] = [new_stream(), new_stream()];
    let orders: [&dyn Fn(); 6] = [
        &|| cu!(cuStreamWaitEvent(second, record(rig.stream), 0)),
        &|| {
            cu!(cuStreamWaitEvent(third, record(rig.stream), 0));
            cu!(cuStreamWaitEvent(second, record(third), 0));
        },
        &|| cu!(cuEventSynchronize(record(rig.stream))),
        &|| cu!(cuEventQuery(record(rig.stream))),
        &|| cu!(cuStreamSynchronize(rig.stream)),
        &|| on_another_thread(|| cu!(cuCtxSynchronize())),
    ];
    for order in orders {
        assert_eq!(rig.launch(), 0);
        order();
        assert_eq!(rig.launch_on(second, [rig.counter; 2]), 0);
        cu!(cuStreamSynchronize(second));
    }
    let too_early = record(rig.stream);
    assert_eq!(rig.launch(), 0);
    cu!(cuStreamWaitEvent(second, too_early, 0));
    cu!(cuEventSynchronize(too_early));
    assert_race(rig.launch_on(second, [rig.counter; 2]), "in another stream");
}

#[test]
fn the_default_stream_orders_itself_with_blocking_streams_only() {
    let (rig, mut blocking) = (Rig::new(), NULL);
    cu!(cuStreamCreate(&raw mut blocking, 0));
    let in_turn = |streams: &[usize]| {
        cu!(cuCtxSynchronize());
        streams.iter().map(|&stream| rig.launch_on(stream, [rig.counter; 2])).sum()
    };
    assert_eq!(in_turn(&[blocking, NULL, PER_THREAD, NULL, blocking]), 0);
    for racing in [[NULL, rig.stream], [rig.stream, NULL], [blocking, PER_THREAD]] {
        assert_race(in_turn(&racing), "in another stream");
    }
    assert_eq!(in_turn(&[PER_THREAD]), 0);
    on_another_thread(|| assert_race(rig.launch_on(PER_THREAD, [rig.counter; 2]), "in another stream"));
}

#[test]
fn nothing_may_be_freed_or_unloaded_under_pending_work() {
    let release = |waits: bool| {
        let (rig, pinned) = (Rig::new(), pin::<1>().as_ptr());
        assert_eq!(rig.launch(), 0);
        cu!(cuMemcpyDtoHAsync_v2(pinned, rig.counter, 4usize, rig.stream));
        cu!(cuStreamSynchronize(if waits { rig.stream } else { NULL }));
        [
            status!(cuModuleUnload(rig.kernel.module)),
            status!(cuMemFreeHost(pinned)),
            status!(cuMemFree_v2(rig.counter)),
        ]
    };
    assert_eq!(release(true), [0; 3]);
    for status in release(false) {
        assert_race(status, "memory is freed before the host has waited for kernel `planted`");
    }
}

#[test]
fn pooled_memory_belongs_to_its_stream() {
    let rig = Rig::new();
    let allocate = || {
        let mut address = 0u64;
        cu!(cuMemAllocAsync(&raw mut address, 4usize, rig.stream));
        address
    };
    let [first, second] = [allocate(), allocate()];
    assert_race(rig.launch_on(NULL, [rig.counter, first]), "after a write by an allocation");
    assert_eq!([first, second].map(|to| rig.launch_on(rig.stream, [rig.counter, to])), [0; 2]);
    cu!(cuMemFreeAsync(first, rig.stream));
    assert_race(status!(cuMemFreeAsync(second, NULL)), "in another stream");
}

#[test]
fn pinned_copies_are_asynchronous() {
    let (rig, [word, neighbour]) = (Rig::new(), pin());
    let download = || cu!(cuMemcpyDtoHAsync_v2(word.as_ptr(), rig.counter, 4usize, rig.stream));
    let upload = || cu!(cuMemcpyHtoDAsync_v2(rig.counter, word.as_ptr(), 4usize, rig.stream));
    word.store(7, Relaxed);
    upload();
    neighbour.store(1, Relaxed);
    assert_eq!(rig.launch(), 0);
    download();
    upload();
    assert_eq!(word.load(Relaxed), 7);
    assert_eq!((rig.value(), word.load(Relaxed)), (8, 8));
    for copy in [&upload as &dyn Fn(), &download] {
        copy();
        // Another stream's wait is not the host's.
        cu!(cuStreamWaitEvent(NULL, record(rig.stream), 0));
        word.fetch_add(1, Relaxed);
        assert_race(
            status!(cuStreamSynchronize(rig.stream)),
            "changed before the host had waited for a copy",
        );
    }
}

#[test]
fn a_kernels_write_to_mapped_memory_lands_when_the_host_knows_it_is_over() {
    let (rig, [from, to], mut mapped) = (Rig::new(), pin(), 0u64);
    cu!(cuMemHostGetDevicePointer_v2(&raw mut mapped, from.as_ptr(), 0));
    from.store(5, Relaxed);
    to.store(0, Relaxed);
    assert_eq!(rig.launch_on(rig.stream, [mapped, mapped + 4]), 0);
    set("LAG", "2");
    let polls = [0; 3].map(|_| (status!(cuStreamQuery(rig.stream)), to.load(Relaxed)));
    assert_eq!(polls, [(NOT_READY, 0), (NOT_READY, 0), (0, 6)]);
    assert_eq!(rig.launch_on(rig.stream, [mapped, mapped + 4]), 0);
    from.store(9, Relaxed);
    assert_race(status!(cuStreamSynchronize(rig.stream)), "before the host had waited for kernel `planted`");
}

#[test]
fn the_hosts_waits_are_counted() {
    let rig = Rig::new();
    let (stream, device, mut pageable) = (rig.stream, allocate(1 << 17), vec![0u8; 1 << 17]);
    let (host, pinned) = (pageable.as_mut_ptr(), pin::<1>().as_ptr());
    let calls: [(u64, &dyn Fn() -> u32); 10] = [
        (0, &|| rig.launch()),
        (0, &|| status!(cuStreamQuery(stream))),
        (0, &|| status!(cuMemcpyHtoDAsync_v2(device, host, 4usize, stream))),
        (1, &|| status!(cuMemcpyHtoDAsync_v2(device, host, 1usize << 17, stream))),
        (0, &|| status!(cuMemcpyDtoHAsync_v2(pinned, device, 4usize, stream))),
        (1, &|| status!(cuMemcpyDtoHAsync_v2(host, device, 4usize, stream))),
        (1, &|| status!(cuEventSynchronize(record(stream)))),
        (1, &|| status!(cuStreamSynchronize(stream))),
        (1, &|| status!(cuCtxSynchronize())),
        (1, &|| status!(cuMemFree_v2(device))),
    ];
    for (index, (waits, call)) in calls.into_iter().enumerate() {
        let before = count("host_waits");
        assert_eq!((call(), count("host_waits") - before), (0, waits), "call {index}");
    }
}
