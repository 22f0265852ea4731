//! Programmatic dependent launch.

use einfuse_simulator::control::{count, last_fault, set};

use crate::graphs::{add_edge, add_kernel, new_graph};
use crate::harness::*;
use crate::rig::*;

const SIGNAL: &str = "griddepcontrol.launch_dependents;";
const WAIT: &str = "griddepcontrol.wait;";
const READ: &str = "ld.global.u32 result, [in];";

fn load(body: &str) -> Kernel {
    Kernel::load(&module("", body), "planted").unwrap()
}

/// Launches two blocks of two warps as a dependent.
fn launch(kernel: &Kernel, buffers: [u64; 2], stream: usize) -> u32 {
    let (attribute, arguments) = ([6usize, 1, 0, 0, 0, 0, 0, 0, 0], buffers.each_ref());
    let configuration =
        [1 << 32 | 2, 64 << 32 | 1, 1 << 32 | 1, 0, stream, attribute.as_ptr().expose_provenance(), 1];
    status!(cuLaunchKernelEx(configuration.as_ptr(), kernel.function, arguments.as_ptr(), NULL))
}

/// Runs a chain of kernels, each from one of five buffers to another, and gives the first failure.
fn chain(links: &[(&str, [usize; 2])]) -> u32 {
    start();
    let buffers = [0; 5].map(|_| upload(&[0u32; 64]));
    let mut statuses =
        links.iter().map(|(body, ends)| launch(&load(body), ends.map(|end| buffers[end]), NULL));
    statuses.find(|&status| status != 0).unwrap_or(0)
}

#[test]
fn before_its_wait_a_kernel_may_touch_only_what_the_launch_ahead_leaves_alone() {
    let second = |body: String, ends| chain(&[(READ, [0, 1]), (&body, ends)]);
    let early_write = format!("st.global.u32 [out], 0; {WAIT}");
    assert_eq!(second(format!("{SIGNAL} {WAIT} {READ}"), [1, 0]), 0);
    assert_eq!(["launches", "dependent_launches"].map(count), [2, 1]);
    assert_eq!(second(format!("{READ} {WAIT}"), [0, 1]), 0);
    assert_eq!(second(early_write.clone(), [0, 2]), 0);
    let prefetches = "prefetch.global.L2 [in]; @first cp.async.bulk.prefetch.L2.global [input], 256;";
    assert_eq!(second(format!("{prefetches} {WAIT}"), [1, 2]), 0, "{}", last_fault());

    let message = "PTX line 3: race: a read before griddepcontrol.wait conflicts with kernel `planted`";
    assert_race(second(format!("{READ} {WAIT}"), [1, 2]), message);
    assert_race(second(format!("cp.async.cg.shared.global [tile], [input], 16; {WAIT}"), [1, 2]), message);
    for target in [0, 1] {
        assert_race(second(early_write.clone(), [2, target]), "a write before griddepcontrol.wait");
    }
    let read_only = format!("{WAIT} ld.global.nc.u32 result, [in];");
    assert_eq!(second(read_only.clone(), [0, 2]), 0);
    assert_race(second(read_only, [1, 2]), "an ld.global.nc, which may move before");
}

#[test]
fn a_barrier_passes_a_wait_on() {
    let second = |barrier| chain(&[(READ, [0, 1]), (&format!("@first {WAIT} {barrier} {READ}"), [1, 2])]);
    assert_eq!(second("bar.sync 0;"), 0);
    assert_race(second(""), "thread 1, PTX line 3");
    assert_race(second("bar.warp.sync -1;"), "thread 32, PTX line 3");
}

#[test]
fn a_chain_of_three_is_ordered_only_if_every_block_between_waits() {
    let last = format!("{WAIT} {READ}");
    let with_middle = |middle: &str| chain(&[(READ, [0, 1]), (middle, [2, 3]), (&last, [1, 4])]);
    assert_eq!(with_middle(&format!("{SIGNAL} {WAIT}")), 0);
    let only_one_block = format!("mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 0; @%p0 {WAIT}");
    assert_race(with_middle(&only_one_block), "a block of a launch between them never reached");
}

#[test]
fn a_signal_before_the_wait_leaves_earlier_launches_running() {
    let last = format!("{READ} {WAIT}");
    let with_middle = |middle: String| chain(&[(READ, [0, 1]), (&middle, [2, 3]), (&last, [1, 4])]);
    assert_eq!(with_middle(format!("{WAIT} {SIGNAL}")), 0);
    assert_race(with_middle(format!("{SIGNAL} {WAIT}")), "a read before griddepcontrol.wait");
}

#[test]
fn graphs_keep_their_programmatic_edges() {
    let rig = Rig::new();
    let [a, b, dead] = [0; 3].map(|_| upload(&[0u32; 64]));
    for (body, expected) in [(format!("{WAIT} {READ}"), 0), (format!("{READ} {WAIT}"), FAILED)] {
        let kernel = load(&body);
        let captured = rig.capture(|| {
            assert_eq!(launch(&kernel, [a, b], rig.stream), 0);
            cu!(einfuseSimulatorMarkUnwritten(dead, 4usize, rig.stream));
            assert_eq!(launch(&kernel, [b, a], rig.stream), 0);
        });
        let built = new_graph();
        let nodes = [[a, b], [b, a]].map(|buffers| add_kernel(built, &[], &kernel, buffers));
        assert_eq!(add_edge(built, nodes, true), 0);
        for executable in [captured.unwrap(), instantiate(built)] {
            let before = count("dependent_launches");
            assert_eq!(status!(cuGraphLaunch(executable, rig.stream)), expected);
            assert_eq!(count("dependent_launches") - before, 1);
        }
    }
}

#[test]
fn older_gpus_refuse_it() {
    start();
    set("ARCH", "sm_89");
    let load = |body| Kernel::load(&module("", body).replace("sm_90a", "sm_89"), "planted");
    assert_fault(load(WAIT).err().unwrap_or(0), INVALID_PTX, "needs sm_90");
    assert_fault(launch(&load("").unwrap(), [allocate(256); 2], NULL), NOT_SUPPORTED, "needs sm_90");
}
