"""`einfuse.onnxruntime`. What is expected here is what onnxruntime 1.32 does, but for what einfuse refuses."""

import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

import einfuse.onnxruntime as ort
import numpy as np
import onnx
import pytest
from einfuse.onnxruntime.capi import onnxruntime_pybind11_state as errors


def parse(graph, version=9):
    return onnx.parser.parse_model(f'<ir_version: {version}, opset_import: ["" : 17]> {graph}')


def session_of(graph, *arguments):
    return ort.InferenceSession(parse(graph).SerializeToString(), *arguments)


GRAPH = """
    affine (float[rows, ?, 2] x, int64[1] k, float[2] w) => (float[?, ?, ?] y, float[a, b, c] z, int64[] s, float[1] p)
    <float[2] w = {1, 2}> { y = Add(x, w)  z = Neg(x)  s = Shape(x)  p = Gather(w, k) }
"""
FEED = {"x": np.float32([[[10, 20]]]), "k": np.int64([1])}


@pytest.fixture
def session():
    return session_of(GRAPH)


def described(ports):
    return [(port.name, port.type, port.shape) for port in ports]


def test_inputs_and_outputs_are_declared_and_then_inferred(session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["rows", None, 2]), ("k", "tensor(int64)", [1])]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
    assert described(session.get_outputs()) == [
        ("y", "tensor(float)", ["rows", None, 2]),
        ("z", "tensor(float)", ["a", "b", 2]),
        ("s", "tensor(int64)", [3]),
        ("p", "tensor(float)", [1]),
    ]
    assert ort.InferenceSession(parse(GRAPH, 3).SerializeToString()).get_overridable_initializers() == []


def test_metadata_from_a_file_of_any_name(tmp_path):
    model = parse(GRAPH)
    model.producer_name, model.model_version, model.domain, model.doc_string = "maker", 7, "org", "text"
    onnx.helper.set_model_props(model, {"labels": "猫\ndog"})
    (tmp_path / "weights.bin").write_bytes(model.SerializeToString())
    meta = ort.InferenceSession(tmp_path / "weights.bin").get_modelmeta()
    assert (meta.producer_name, meta.version, meta.domain, meta.description) == ("maker", 7, "org", "text")
    assert (meta.graph_name, meta.custom_metadata_map) == ("affine", {"labels": "猫\ndog"})


def test_results_come_in_the_order_asked_for(session):
    y, z, s, p = [[[11, 22]]], [[[-10, -20]]], [1, 1, 2], [2]
    assert [x.tolist() for x in session.run(None, FEED)] == [x.tolist() for x in session.run([], FEED)] == [y, z, s, p]
    for choice in range(1, 16):
        names, expected = zip(
            *[x for n, x in enumerate(zip("pszy", [p, s, z, y], strict=True)) if choice >> n & 1], strict=True
        )
        assert tuple(x.tolist() for x in session.run(names * 2, FEED)) == expected * 2


def test_lists_take_the_inputs_type(session):
    assert session.run(["y"], {"x": [[[1, 2]]], "k": [0]})[0].tolist() == [[[2, 4]]]


def test_a_listed_weight_can_be_replaced_for_one_run(session):
    assert session.run(["y"], FEED | {"w": np.float32([5, 6])})[0].tolist() == [[[15, 26]]]
    assert session.run(["y"], FEED)[0].tolist() == [[[11, 22]]]


def test_axes_of_one_name_may_differ_and_a_scalar_may_have_axes():
    session = session_of("g (float[n, n] x, float gain) => (float[n, n] y) { y = Mul(x, gain) }")
    for shape, gain in [((2, 2), np.array(3, "f")), ((2, 5), np.array(3, "f")), ((4, 1), np.float32([3]))]:
        [y] = session.run(None, {"x": np.ones(shape, "f"), "gain": gain})
        np.testing.assert_array_equal(y, np.full(shape, 3, "f"), strict=True)


def test_an_input_of_no_declared_rank_takes_any():
    session = session_of("g (float[] x) => (int64[] s) { s = Shape(x) }")
    assert session.get_inputs()[0].shape == []
    for shape in [[2, 3], [], [4], [5, 1]]:
        assert session.run(None, {"x": np.ones(shape, "f")})[0].tolist() == shape


@pytest.mark.parametrize(
    ("names", "feed", "kind", "message"),
    [
        (["q"], FEED, errors.InvalidArgument, "Invalid output name: q"),
        ("y", FEED, TypeError, "list of names"),
        (None, {"x": FEED["x"]}, ValueError, r"Required inputs \(\['k'\]\) are missing"),
        (None, FEED | {"u": FEED["x"]}, errors.InvalidArgument, "Invalid input name: u"),
        (None, FEED | {"x": np.ones((1, 1, 2))}, errors.InvalidArgument, r"Actual: \(tensor\(double\)\)"),
        (None, FEED | {"x": np.ones(2, "f")}, errors.InvalidArgument, "Invalid rank"),
        (None, FEED | {"x": np.ones((1, 1, 3), "f")}, errors.InvalidArgument, "invalid dimensions"),
        (None, FEED | {"k": np.int64([2])}, errors.InvalidArgument, "2"),
    ],
)
def test_bad_runs(session, names, feed, kind, message):
    with pytest.raises(kind, match=message):
        session.run(names, feed)


def test_bad_models(tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(errors.InvalidGraph, match="nothing defines"):
        session_of("g (float[1] x) => (float[1] y) { y = Neg(q) }")
    with pytest.raises(errors.NotImplemented, match="Unheard"):
        session_of("g (float[1] x) => (float[1] y) { y = Unheard(x) }")


def test_options_are_honoured_accepted_or_refused(tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 3, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_free_dimension_override_by_name("rows", 1)
    options.add_free_dimension_override_by_name("absent", 9)
    session = session_of(GRAPH, options)
    assert "3 threads" in session._session.device_name
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [1, None, 2]
    with pytest.raises(errors.InvalidArgument, match="invalid dimensions"):
        session.run(None, FEED | {"x": np.ones((2, 1, 2), "f")})
    assert session.run(["p"], FEED) == ort.InferenceSession(tmp_path / "saved.onnx").run(["p"], FEED) == [2]
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events] == ["session_initialization", "model_run"]

    with pytest.raises(errors.NotImplemented, match="set_denormal_as_zero"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(errors.NotImplemented, match="add_initializer"):
        options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(FEED["x"]))
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    with pytest.raises(TypeError):
        options.intra_op_num_threads = "1"


def test_an_absent_provider_is_passed_over():
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = session_of(GRAPH, None, [("CoreMLExecutionProvider", {"a": 1}), "CPUExecutionProvider"])
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    with pytest.raises(ValueError, match="same length"):
        session.set_providers(["CPUExecutionProvider"], [])


def test_terminate_stops_a_run_between_steps():
    """Only the last step would notice the bad index."""
    steps = " ".join(f"p{n} = MatMul(t{n}, t0) t{n + 1} = Tanh(p{n})" for n in range(100))
    session = session_of(f"g (float[n, n] t0, int64 k) => (float[n] y) {{ {steps} y = Gather(t100, k) }}")
    options, small = ort.RunOptions(), {"t0": [[0, 0], [0, 0]], "k": 0}
    session.run(None, small, options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for feed in [{"t0": np.zeros((1500, 1500), "f"), "k": 9999}, small]:
        with pytest.raises(errors.Fail, match="terminate"):
            session.run(None, feed, options)
    options.terminate = False
    assert session.run(None, small, options)[0].tolist() == [0, 0]


def test_run_async_reports_results_and_errors(session):
    calls = queue.Queue()
    session.run_async(["p"], FEED, lambda *arguments: calls.put(arguments), "mine")
    assert calls.get(timeout=60) == ([2], "mine", "")
    session.run_async(["q"], FEED, lambda *arguments: calls.put(arguments), None)
    assert "Invalid output name" in calls.get(timeout=60)[2]


def test_bound_memory_is_read_and_written_at_each_run(session):
    x, z = FEED["x"].copy(), np.zeros((1, 1, 2), "f")
    binding, k = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.int64([0]))
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("k", k)
    binding.bind_output("p")
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    session.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x += 1
    k.update_inplace(np.int64([1]))
    session.run_with_iobinding(binding)
    assert [output.tolist() for output in first] == [[1], [[[-10, -20]]]] and z.tolist() == [[[-11, -21]]]
    p, bound = binding.get_outputs()
    assert (p.numpy().tolist(), p.shape(), p.data_type(), p.device_name()) == ([2], [1], "tensor(float)", "cpu")
    assert bound.data_ptr() == z.ctypes.data

    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32))
    x += 1
    with pytest.raises(RuntimeError, match="output `y`"):
        session.run_with_iobinding(binding)
    assert z.tolist() == [[[-11, -21]]]


def test_values_share_memory(session):
    x = FEED["x"].copy()
    value = ort.OrtValue.from_dlpack(ort.OrtValue.ortvalue_from_numpy(x))
    x[:] = 1
    assert np.shares_memory(np.from_dlpack(value), x)
    assert session.run_with_ort_values(["z"], FEED | {"x": value})[0].numpy().tolist() == [[[-1, -1]]]
    with pytest.raises(RuntimeError, match="cannot be updated"):
        value.update_inplace(np.ones(3, "f"))


def test_it_stands_in_for_the_package():
    program = """
import sys, einfuse.onnxruntime as ort
sys.modules["onnxruntime"] = ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, SessionOptions
from onnxruntime.capi import _pybind_state
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert _pybind_state.get_available_providers() == ort.get_available_providers()
assert TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__ == "float32"
try:
    InferenceSession(b"", SessionOptions())
except InvalidProtobuf:
    sys.exit(7)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7
