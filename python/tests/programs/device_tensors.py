"""Plays another CUDA library, with memory and a stream of its own, on the simulator."""

import ctypes
import pickle
import sys
from pathlib import Path

import einfuse
import numpy as np
import pytest
from driver import call, count, create, download, fall_behind
from einfuse import _native

COUNT = 5000
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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

fall_behind()


def fill(address, value, stream):
    call("cuMemsetD32Async", address, int(np.float32(value).view(np.uint32)), COUNT, stream)


# A consumer's stream follows the run, and the memory is not reused before that stream has read it.
for stream in [None, x.stream]:
    waits, copy = count("host_waits"), create("cuMemAlloc_v2", 4 * COUNT)
    imported = _native.Imported(session.run({"X": y}, wait=False)["Y"].__dlpack__(stream=stream))
    dtype, shape, _, device, address = imported.describe()
    assert (dtype, shape, device, count("host_waits")) == ("float32", [COUNT], "cuda:0", waits)
    call("cuMemcpyDtoDAsync_v2", copy, address, 4 * COUNT, stream)
    del imported
    later = [session.run({"X": np.zeros(COUNT, np.float32)}, wait=False) for _ in range(3)]
    assert count("host_waits") == waits and (download(copy, COUNT, stream) == 12).all()
imported = _native.Imported(session.run({"X": y}, wait=False)["Y"].__dlpack__(stream=-1))
assert (download(imported.describe()[-1], COUNT, x.stream) == 12).all()

# Inputs may be changed as soon as a run or an upload returns: at once on the host, and in stream order on the GPU.
array, pinned, there = np.ones(COUNT, np.float32), Foreign(0), Foreign(1)
call("cuStreamSynchronize", pinned.stream)
pinned.staging[:] = 1
waits, inputs = count("host_waits"), [array, pinned.staging, there]
results = [session.run({"X": x}, wait=False)["Y"] for x in [*inputs, *map(session.upload, inputs)]]
array[:] = pinned.staging[:] = 5
fill(there.address, 5, None)
assert count("host_waits") == waits and all((np.asarray(y) == 2).all() for y in results)

with pytest.raises(ValueError, match="input `X`: a tensor on a GPU must be contiguous"):
    session.run({"X": Foreign(1, stride=2)})
with pytest.raises(ValueError, match="input `X`: it is on cuda:0, and the session on cpu"):
    einfuse.Session(path, "cpu").run({"X": Foreign(1)})
assert count("faults") == 0
