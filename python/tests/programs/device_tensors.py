"""Plays another CUDA library, with memory and a stream of its own, on the simulator."""

import ctypes
import os
import pickle
import sys
from pathlib import Path

import einfuse
import numpy as np
import pytest
from einfuse import _native

COUNT = 5000
driver = ctypes.CDLL(os.environ["EINFUSE_LIBCUDA"])
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(name, *arguments):
    assert getattr(driver, name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)) == 0, name


def create(name, *arguments):
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def count(name):
    result = ctypes.c_uint64()
    call("einfuseSimulatorCount", name.encode(), ctypes.byref(result))
    return result.value


def download(address):
    values = np.empty(COUNT, np.float32)
    call("cuMemcpyDtoH_v2", values.ctypes.data, address, values.nbytes)
    return values


class Foreign:
    """A tensor whose upload is still on its stream.

    The simulator faults if pinned memory changes before anything has waited for a copy from it.
    """

    def __init__(self, value, offset=0, stride=1):
        self.stream, self.stride = create("cuStreamCreate", 1), stride
        self.address = create("cuMemAlloc_v2", 4 * COUNT + offset) + offset
        pinned = create("cuMemHostAlloc", 4 * COUNT, 0)
        self.staging = np.ctypeslib.as_array((ctypes.c_float * COUNT).from_address(pinned))
        self.staging[:] = value
        call("cuMemcpyHtoDAsync_v2", self.address, pinned, 4 * COUNT, self.stream)

    def assert_upload_was_awaited(self):
        self.staging[:] = -1
        call("cuStreamSynchronize", self.stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        event = create("cuEventCreate", 0)
        call("cuEventRecord", event, self.stream)
        call("cuStreamWaitEvent", stream, event, 0)
        # NumPy's capsule, with its address and device type replaced.
        capsule = np.empty(COUNT * self.stride, np.float32)[:: self.stride].__dlpack__()
        start = capsule_pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(start).value, ctypes.c_int32.from_address(start + 8).value = self.address, 2
        return capsule


path = Path(sys.argv[1]) / "double.ein"
path.write_text("dim n\ninput X: f32[n]\nindex i < n\noutput Y[i] = 2 * X[i]\n")
session = einfuse.Session(path)
assert session.device == "cuda:0"


class Wary(Foreign):
    def __init__(self):
        pass

    def __dlpack__(self, stream):
        raise BufferError(f"the current context is {create('cuCtxGetCurrent')}")


# A producer is asked for its tensor while the session's device is current, and the caller's is then put back.
context = create("cuDevicePrimaryCtxRetain", 0)
with pytest.raises(ValueError, match=f"the current context is {context}$"):
    session.run({"X": Wary()})
assert create("cuCtxGetCurrent") == 0
call("cuCtxPushCurrent_v2", context)
assert session.run({"X": np.ones(3, np.float32)})["Y"].tolist() == [2, 2, 2]

for offset in [0, 4]:
    x = Foreign(3, offset)
    y = session.run({"X": x})["Y"]
    x.assert_upload_was_awaited()
    assert (y.device, y.shape, y.dtype) == ("cuda:0", (COUNT,), np.float32)
    assert (np.asarray(session.run({"X": y})["Y"]) == 12).all()
    assert (np.from_dlpack(y, device="cpu") == 6).all() and (pickle.loads(pickle.dumps(y)) == 6).all()

# Memory that went to the default stream is reused. What went to another may still be in use there, so it is freed.
for stream, is_reused in [(None, True), (x.stream, False)]:
    imported = _native.Imported(session.run({"X": y})["Y"].__dlpack__(stream=stream))
    dtype, shape, _, device, address = imported.describe()
    assert (dtype, shape, device) == ("float32", [COUNT], "cuda:0") and (download(address) == 12).all()
    del imported
    assert (driver.cuMemsetD8Async(ctypes.c_uint64(address), 0, ctypes.c_size_t(1), None) == 0) == is_reused

with pytest.raises(ValueError, match="input `X`: a tensor on a GPU must be contiguous"):
    session.run({"X": Foreign(1, stride=2)})
with pytest.raises(ValueError, match="input `X`: it is on cuda:0, and the session on cpu"):
    einfuse.Session(path, "cpu").run({"X": Foreign(1)})

# As the PyTorch back end runs: on the caller's stream, into the caller's memory, with a graph once addresses repeat.
onnx = _native.encode([("x", 1, ["n"])], [], [("negate", "Neg", ["x"], ["y"], [])], ["y"])
[forward], _ = _native.Program(onnx, [], "cuda:0", 0, (False, False), False).passes([("x", [COUNT])])
x, result = Foreign(7), create("cuMemAlloc_v2", 4 * COUNT)
for _ in range(3):
    forward.run([x.address], [result], x.stream)
    x.assert_upload_was_awaited()
assert (download(result) == -7).all() and count("graph_launches") >= 2
with pytest.raises(ValueError, match="not aligned"):
    forward.run([x.address + 4], [result], x.stream)
