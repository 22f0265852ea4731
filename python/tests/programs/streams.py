"""Runs plans as the PyTorch back end does: on the caller's streams and memory, and within the caller's graphs."""

import ctypes
import threading

import numpy as np
import pytest
from driver import call, count, create, download, fall_behind
from einfuse import _native

ROWS, WIDTH, DEPTH = 3, 4, 4096
GLOBAL_CAPTURE, NON_BLOCKING = 0, 1

# A lookup, a product so deep that blocks share its sums, and a step that cannot join it.
inputs = [("table", 1, [5, DEPTH]), ("ids", 7, ["n"]), ("w", 1, [DEPTH, WIDTH])]
nodes = [
    ("look", "Gather", ["table", "ids"], ["x"], []),
    ("multiply", "MatMul", ["x", "w"], ["p"], []),
    ("run", "CumSum", ["p", "one"], ["y"], []),
]
onnx = _native.encode(inputs, [("one", 7, [], np.int64(1).tobytes())], nodes, ["y"])
random = np.random.default_rng(0)
table, w = (random.integers(-2, 3, shape).astype(np.float32) for shape in [(5, DEPTH), (DEPTH, WIDTH)])


def load():
    program = _native.Program(onnx, [], ("cuda:0", 0, (False, False), False), False)
    return program.passes([("table", table.shape), ("ids", [ROWS]), ("w", w.shape)])[0][0]


def upload(array):
    address = create("cuMemAlloc_v2", array.nbytes)
    call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)
    call("cuCtxSynchronize")
    return address


class Call:
    """The memory of one call. Its workspace starts as another tensor's leavings."""

    def __init__(self, ids):
        self.ids, self.bytes = ids, forward.workspace_bytes()
        self.workspace = upload(np.full(self.bytes, 0xAB, np.uint8))
        self.ports = [shared[0], upload(np.array(ids, np.int64)), shared[1], create("cuMemAlloc_v2", 4 * ROWS * WIDTH)]

    def enqueue(self, stream):
        forward.enqueue(self.ports, stream, self.workspace, self.bytes)

    def result(self, stream):
        return download(self.ports[-1], ROWS * WIDTH, stream).reshape(ROWS, WIDTH)

    def check(self, stream):
        np.testing.assert_array_equal(self.result(stream), (table[self.ids] @ w).cumsum(1))


forward = load()
context = create("cuDevicePrimaryCtxRetain", 0)
call("cuCtxPushCurrent_v2", context)
shared, streams = [upload(table), upload(w)], [create("cuStreamCreate", NON_BLOCKING) for _ in range(2)]

# A bad index leaves NaN, and is the error of the next call.
bad, good = Call([0, 5, 1]), Call([0, 1, 2])
bad.enqueue(streams[0])
assert np.isnan(bad.result(streams[0])).all(1).tolist() == [False, True, False]
with pytest.raises(IndexError, match="of an earlier run"):
    good.enqueue(streams[0])
with pytest.raises(ValueError, match="`ids` is not aligned"):
    forward.enqueue([good.ports[0], good.ports[1] + 8, *good.ports[2:]], 0, good.workspace, good.bytes)
with pytest.raises(RuntimeError, match="the workspace needs"):
    forward.enqueue(good.ports, 0, good.workspace, good.bytes - 1)

# Calls on several streams, each with its own addresses, share one graph. None waits or allocates.
fall_behind()
calls = [(Call([n, 4, -1 - n]), stream) for n, stream in enumerate([*streams, 0, *streams])]
names = ["host_waits", "allocations", "captures_begun", "graphs_instantiated", "graph_launches"]
before = [count(name) for name in names]
for each, stream in calls:
    each.enqueue(stream)
assert [count(name) - earlier for name, earlier in zip(names, before, strict=True)] == [0, 0, 0, 1, len(calls)]
for each, stream in calls:
    each.check(stream)


# Another thread may wait for the whole device at any moment, also while a graph is built.
def synchronize():
    call("cuCtxPushCurrent_v2", context)
    while not stop.is_set():
        call("cuCtxSynchronize")
    finished.set()


stop, finished, forward = threading.Event(), threading.Event(), load()
(thread := threading.Thread(target=synchronize, daemon=True)).start()
for _ in range(4):
    good.enqueue(streams[0])
stop.set()
thread.join()
good.check(streams[0])
assert finished.is_set()

# An outer graph records the launches, which still overlap, and outlives the plan. Earlier calls are still pending.
captured, graph = Call([3, 3, 0]), ctypes.c_uint64()
good.enqueue(streams[1])
call("cuStreamBeginCapture_v2", streams[0], GLOBAL_CAPTURE)
captured.enqueue(streams[0])
call("cuStreamEndCapture", streams[0], ctypes.byref(graph))
executable = create("cuGraphInstantiateWithFlags", graph, 0)
call("cuGraphDestroy", graph)
call("cuCtxSynchronize")
forward = load()
good.enqueue(streams[1])
overlapped = count("dependent_launches")
for _ in range(2):
    call("cuGraphLaunch", executable, streams[0])
    captured.check(streams[0])
assert count("dependent_launches") > overlapped

call("cuGraphExecDestroy", executable)
call("cuCtxSynchronize")
good.enqueue(streams[1])
call("cuCtxSynchronize")
assert count("faults") == 0
