//! Graphs that are built node by node, and their updates.

use einfuse_simulator::control::count;

use crate::harness::*;
use crate::rig::*;

pub fn new_graph() -> usize {
    let mut graph = NULL;
    cu!(cuGraphCreate(&raw mut graph, 0));
    graph
}

/// Calls with a `CUDA_KERNEL_NODE_PARAMS` for one thread.
fn with_parameters(kernel: &Kernel, buffers: [u64; 2], call: impl FnOnce(*const usize) -> u32) -> u32 {
    let (arguments, ones) = (buffers.each_ref(), 1 << 32 | 1);
    call(
        [kernel.function, ones, ones, ones, 0, arguments.as_ptr().expose_provenance(), NULL, NULL, NULL]
            .as_ptr(),
    )
}

pub fn add_kernel(graph: usize, after: &[usize], kernel: &Kernel, buffers: [u64; 2]) -> usize {
    let mut node = NULL;
    let add = |parameters| {
        status!(cuGraphAddKernelNode_v2(&raw mut node, graph, after.as_ptr(), after.len(), parameters))
    };
    assert_eq!(with_parameters(kernel, buffers, add), 0);
    node
}

pub fn add_edge(graph: usize, [from, to]: [usize; 2], is_programmatic: bool) -> u32 {
    let data = [is_programmatic.into(), 0u8, is_programmatic.into(), 0, 0, 0, 0, 0];
    status!(cuGraphAddDependencies_v2(graph, &raw const from, &raw const to, data.as_ptr(), 1usize))
}

/// A `CUDA_MEMSET_NODE_PARAMS`, padded to be a `CUgraphNodeParams` from its third word on.
fn fill(address: u64, value: u32, words: u64) -> [u64; 32] {
    let mut parameters = [0; 32];
    parameters[..7].copy_from_slice(&[2, 0, address, 0, 4 << 32 | u64::from(value), words, 1]);
    parameters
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
fn nodes_of_every_kind_run_in_the_order_of_their_edges() {
    let rig = Rig::new();
    let ([graph, inner], result) = ([new_graph(), new_graph()], allocate(4));
    let [mut first, mut child, mut copy] = [NULL; 3];
    add_kernel(inner, &[], &rig.kernel, [rig.counter; 2]);
    cu!(cuGraphAddChildGraphNode(&raw mut child, graph, NULL, 0usize, inner));
    cu!(cuGraphDestroy(inner));
    let mut parameters = [0; 25];
    [parameters[4], parameters[6], parameters[15], parameters[17]] = [2, rig.counter, 2, result];
    parameters[22..].copy_from_slice(&[4, 1, 1]);
    cu!(cuGraphAddMemcpyNode(&raw mut copy, graph, &raw const child, 1usize, parameters.as_ptr(), NULL));
    cu!(cuGraphAddNode_v2(&raw mut first, graph, NULL, NULL, 0usize, fill(rig.counter, 40, 1).as_ptr()));
    assert_race(status!(cuGraphLaunch(instantiate(graph), NULL)), "another branch of a graph");

    assert_eq!(add_edge(graph, [first, child], false), 0);
    cu!(cuGraphLaunch(instantiate(graph), NULL));
    assert_eq!((download::<u32>(result, 1)[0], count("captures_begun")), (41, 0));

    assert_fault(add_edge(graph, [first, child], false), INVALID_VALUE, "exists already");
    assert_fault(add_edge(graph, [first, copy], true), INVALID_VALUE, "must join two kernels");
    assert_eq!(add_edge(graph, [copy, first], false), 0);
    assert_fault(status!(cuGraphInstantiateWithFlags(&raw mut copy, graph, 0u64)), INVALID_VALUE, "cycle");
}

#[test]
fn an_update_changes_later_launches_alone() {
    let rig = Rig::new();
    let (graph, results, mut first) = (new_graph(), allocate(8), NULL);
    cu!(cuGraphAddMemsetNode(
        &raw mut first,
        graph,
        NULL,
        0usize,
        fill(rig.counter, 10, 1)[2..].as_ptr(),
        NULL
    ));
    let second = add_kernel(graph, &[first], &rig.kernel, [rig.counter, results]);
    let executable = instantiate(graph);
    let set_fill = |node, words| {
        status!(cuGraphExecMemsetNodeSetParams(
            executable,
            node,
            fill(rig.counter, 20, words)[2..].as_ptr(),
            NULL
        ))
    };
    let set_kernel = |parameters| status!(cuGraphExecKernelNodeSetParams_v2(executable, second, parameters));
    // The launches of one executable graph follow each other, even in different streams.
    cu!(cuGraphLaunch(executable, rig.stream));
    assert_eq!(
        [set_fill(first, 1), with_parameters(&rig.kernel, [rig.counter, results + 4], set_kernel)],
        [0; 2]
    );
    cu!(cuGraphLaunch(executable, NULL));
    assert_eq!(download::<u32>(results, 2), [11, 21]);
    assert_eq!(["graphs_instantiated", "node_updates"].map(count), [1, 2]);

    assert_fault(set_fill(first, 2), INVALID_VALUE, "Parameters");
    assert_fault(set_fill(second, 1), INVALID_VALUE, "NodeType");
    cu!(cuGraphDestroy(graph));
    assert_fault(set_fill(first, 1), INVALID_VALUE, "graph was destroyed");
}

#[test]
fn a_whole_graph_can_replace_one_of_the_same_shape() {
    let rig = Rig::new();
    let (executable, graph, other) = (rig.graph(), new_graph(), allocate(4));
    let mut result = [NULL; 3];
    let node = add_kernel(graph, &[], &rig.kernel, [rig.counter, other]);
    cu!(cuGraphExecUpdate_v2(executable, graph, result.as_mut_ptr()));
    add_kernel(graph, &[node], &rig.kernel, [other; 2]);
    assert_fault(status!(cuGraphExecUpdate_v2(executable, graph, result.as_mut_ptr())), 910, "Topology");
    cu!(cuGraphLaunch(executable, NULL));
    assert_eq!([result[0] as u32, rig.value(), download(other, 1)[0]], [2, 0, 1]);
}
