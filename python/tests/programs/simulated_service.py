"""The CUDA provider and IO binding, and a session's queries, on the simulator."""

import ctypes

import driver
import einfuse
import einfuse.onnxruntime as ort
import numpy as np
from einfuse import _native

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
nodes = [("negate", "Neg", ["x"], ["y"], []), ("double", "Add", ["x", "x"], ["z"], [])]
model, x = _native.encode([("x", 1, ["n"])], [], nodes, ["y", "z"]), np.arange(8, dtype=np.float32)

assert (ort.get_device(), ort.get_available_providers()) == ("GPU", [CUDA, CPU])
session = ort.InferenceSession(model, providers=[(CUDA, {"device_id": 0, "cudnn_conv_algo_search": "DEFAULT"})])
on_cpu = ort.InferenceSession(model, providers=[CPU, CUDA])
assert (session._session.device, on_cpu._session.device) == ("cuda:0", "cpu")
try:
    ort.InferenceSession(model, providers=[CUDA], provider_options=[{"device_id": 99}])
except ort.capi.onnxruntime_pybind11_state.EPFail:
    pass
else:
    raise AssertionError("an absent GPU was accepted")

driver.fall_behind()
given = ort.OrtValue.ortvalue_from_numpy(x, "cuda")
for each in session, on_cpu:
    assert [y.tolist() for y in each.run(None, {"x": given})] == [(-x).tolist(), (2 * x).tolist()]

target, binding = ort.OrtValue.ortvalue_from_shape_and_type([9], np.float32, "cuda"), session.io_binding()
binding.bind_input("x", "cuda", 0, np.float32, [8], given.data_ptr())
binding.bind_output("y", "cuda", 0, np.float32, [8], target.data_ptr() + ctypes.sizeof(ctypes.c_float))
binding.bind_output("z", "cuda")
for gain in 1, 2, 3:
    given.update_inplace(gain * x)
    session.run_with_iobinding(binding)
    assert target.numpy().tolist() == [0, *(-gain * x)]
z = binding.get_outputs()[1]
assert z.device_name() == "cuda" and z.numpy().tolist() == (6 * x).tolist()

binding.bind_ortvalue_input("x", ort.OrtValue.from_dlpack(z))
binding.bind_ortvalue_output("z", z)
binding.bind_output("y")
session.run_with_iobinding(binding)
assert [y.device_name() for y in binding.get_outputs()] == ["cpu", "cuda"]
assert [y.tolist() for y in binding.copy_outputs_to_cpu()] == [(-6 * x).tolist(), (12 * x).tolist()]

own = einfuse.Session(model, "cuda", cudnn="off", deterministic=True)
own.tune(dims={"n": 8})
own.prepare(shapes={"x": [8]})
assert own.counters()["graphs_captured"] == 1 and own.fallback_reason is None and "sm_" in own.device_name
assert len(own.profile({"x": own.upload(x)})["steps"]) == len(own.plan({"x": x})["steps"])
