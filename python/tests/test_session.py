"""`einfuse.Session`, and the command."""

import contextlib
import gc
import importlib.metadata
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import einfuse
import ml_dtypes
import numpy as np
import pytest
import torch
from einfuse import _native

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def doubler(tmp_path):
    def make(dtype="f32", **options):
        path = tmp_path / f"{dtype}.ein"
        path.write_text(f"dim m, n\ninput X: {dtype}[m, n]\nindex i < m, j < n\noutput Y[i, j] = X[i, j] + X[i, j]\n")
        return einfuse.Session(path, "cpu", **options)

    return make


def test_uploads_and_runs_that_do_not_wait_are_plain_on_the_cpu(doubler):
    session, x = doubler(), np.ones((300, 7), np.float32)
    there = session.upload(x)
    x[:] = 5
    session.prepare({"X": there})
    y = session.run({"X": there}, wait=False)["Y"]
    session.wait()
    assert isinstance(y, np.ndarray) and (y == 2).all()


def test_attention_is_fused_and_right():
    session = einfuse.Session(EXAMPLES / "attention.ein", dims={"tokens": 20})
    q, k, v = torch.randn(3, 8, 20, 64)
    outputs = session.run({"Q": q, "K": k.numpy(), "V": v})
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    np.testing.assert_allclose(outputs["O"], expected, atol=1e-5)
    assert [step["kind"] for step in session.plan()["steps"]] == ["attention"]
    assert session.explain().startswith("fused      attention")


def test_a_plan_lists_its_launches(doubler):
    session = doubler()
    session.run({"X": np.ones((2, 3), np.float32)})
    [step] = session.plan()["steps"]
    assert [(launch["name"], launch["blocks"]) for launch in step["launches"]] == [("pointwise", 1)]
    assert session.kernels() == ""
    with pytest.raises(ValueError, match="cuda or ptx"):
        session.kernels(format="sass")


def test_the_plan_is_for_given_inputs_or_the_latest_run(doubler):
    session = doubler()
    assert session.plan()["dims"] == {"m": 1, "n": 1}
    session.run({"X": np.ones((2, 3), np.float32)})
    assert session.plan({"X": np.ones((4, 5), np.float32)})["dims"] == {"m": 4, "n": 5}
    assert session.plan()["dims"] == {"m": 2, "n": 3}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_any_layout(doubler, convert):
    session, x = doubler(), np.arange(9000, dtype=np.float32).reshape(90, 100)
    for given in [x, x.T, x[1:, ::3], x[:0], x[:1]]:
        np.testing.assert_array_equal(session.run({"X": convert(given)})["Y"], given * 2)


def test_arrays_that_only_numpy_has(doubler):
    session, x = doubler(), np.arange(6, dtype=np.float32).reshape(2, 3)
    for given in [x[::-1], x.astype(">f4"), np.broadcast_to(x[0], (2, 3))]:
        np.testing.assert_array_equal(session.run({"X": given})["Y"], given * 2)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", "bfloat16"), ("f16", "float16"), ("u8", "uint8"), ("i64", "int64")]
)
def test_element_types(doubler, name, dtype):
    session, array = doubler(name), np.array([[1, 2]], getattr(ml_dtypes, dtype, dtype))
    for given in [array, torch.tensor([[1, 2]], dtype=getattr(torch, dtype))]:
        output = session.run({"X": given})["Y"]
        assert (output.dtype, output.tolist()) == (array.dtype, [[2, 4]])


def test_nothing_is_copied_and_outputs_outlive_the_session(doubler):
    session, x = doubler(), np.ones((1000, 1000), np.float32)
    tracemalloc.start()
    outputs = [session.run({"X": given})["Y"] for given in (x, torch.from_numpy(x))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    session.run({"X": x * 5})
    del session
    gc.collect()
    assert all((output == 2).all() for output in outputs)


def test_an_input_that_decides_a_shape_may_be_overwritten_afterwards(tmp_path):
    from onnx import TensorProto, helper, save

    ports = [helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in ("shape", "zeros")]
    graph = helper.make_graph([helper.make_node("ConstantOfShape", ["shape"], ["zeros"])], "g", ports[:1], ports[1:])
    save(helper.make_model(graph), tmp_path / "model.onnx")
    session, shape = einfuse.Session(tmp_path / "model.onnx", "cpu"), np.array([0])
    for shape[0] in [3, 5]:
        assert session.run({"shape": shape})["zeros"].shape == (shape[0],)


def test_threads_share_a_session(doubler):
    session = doubler()

    def run(n):
        return (session.run({"X": np.full((n, 700), n, np.float32)})["Y"] == 2 * n).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(1, 200)))


def test_a_run_releases_the_gil():
    session = einfuse.Session(EXAMPLES / "attention.ein", "cpu")
    inputs, has_run = dict.fromkeys("QKV", np.ones((8, 512, 64), np.float32)), threading.Event()
    native = [(name, given.tensor) for name, given in session._borrow(inputs).items()]
    started = threading.Lock()
    started.acquire()
    other = threading.Thread(target=lambda: started.acquire() and has_run.set())
    other.start()
    # With no switching by time, the other thread can run only while this one gives the GIL up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        started.release()
        assert any(session._native.run(native, False, True) and has_run.is_set() for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_signal_stops_a_run_between_steps(tmp_path):
    """Only the last step would notice the bad index."""
    steps = "".join(f"T{n + 1}[i, j] = tanh(sum(k) T{n}[i, k] * T0[k, j])\n" for n in range(200))
    path = tmp_path / "long.ein"
    path.write_text(f"dim n\ninput T0: f32[n, n]\ninput row: i64\nindex i, j, k < n\n{steps}output Y[j] = T200[row, j]")
    session, small = einfuse.Session(path, "cpu"), {"T0": np.zeros((2, 2), np.float32), "row": np.int64(0)}
    session.run(small)

    def handler(*_):
        assert session.run(small)["Y"].tolist() == [0, 0]
        raise TimeoutError

    previous = signal.signal(signal.SIGPROF, handler)
    try:
        with pytest.raises(TimeoutError) as raised:
            signal.setitimer(signal.ITIMER_PROF, 0.05)
            session.run({"T0": np.zeros((1500, 1500), np.float32), "row": np.int64(9999)})
    finally:
        signal.signal(signal.SIGPROF, previous)
    assert not isinstance(raised.value.__context__, IndexError)
    assert session.run(small)["Y"].tolist() == [0, 0]


def test_read_only_and_lazily_negated_tensors(doubler):
    class ReadOnly:
        array = np.frombuffer(np.float32([1, 2]).tobytes(), np.float32).reshape(1, 2)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert doubler().run({"X": ReadOnly()})["Y"].tolist() == [[2, 4]]
    assert doubler().run({"X": torch.tensor([[1j, 2j]]).conj().imag})["Y"].tolist() == [[-2, -4]]


def test_pytorch_exports_a_tensor_with_its_device_and_stream_current(doubler, monkeypatch):
    current = []

    @contextlib.contextmanager
    def device(ordinal):
        current.append(ordinal)
        try:
            yield
        finally:
            current.pop()

    def export(*_, stream, **__):
        raise BufferError(f"the current device is {current}, and the stream {stream}")

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=77))
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (2, 1))
    monkeypatch.setattr(torch.Tensor, "__dlpack__", export)
    with pytest.raises(ValueError, match=r"the current device is \[1\], and the stream 77"):
        doubler().run({"X": torch.ones(1, 1)})
    assert not current


def test_a_model_can_be_given_as_bytes():
    onnx = _native.encode([("x", 1, [2])], [], [("negate", "Neg", ["x"], ["y"], [])], ["y"])
    session = pickle.loads(pickle.dumps(einfuse.Session(onnx, "cpu")))
    assert session.run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]
    for mistake in [b"\xff" * 100_000, "x" * 100_000]:
        with pytest.raises(ValueError, match=r"^.{1,300}$"):
            einfuse.Session(mistake)


def parse(graph):
    import onnx

    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}').SerializeToString()


def test_inputs_and_outputs_have_types_and_named_dimensions(doubler):
    session = doubler("bf16", dims={"n": 3})
    assert session.inputs == (("X", ml_dtypes.bfloat16, ("m", 3)),)
    assert session.outputs == (("Y", ml_dtypes.bfloat16, ("m", 3)),)
    assert (session.dims, session.metadata, session.counters()["plans_made"]) == ({"m": None, "n": 3}, {}, 0)

    session = einfuse.Session(parse("g (float[n, ?] x) => (float[] y) { y = Concat<axis = 0>(x, x) }"), "cpu")
    assert [port.shape for port in session.inputs + session.outputs] == [("n", "x_dim1"), ("2*n", "x_dim1")]


def test_a_length_that_holds_only_for_some_sizes_is_not_listed():
    graph = "g (float[n] x) => (float[] y) <int64[1] a = {0}, int64[1] b = {2}> { y = Slice(x, a, b) }"
    assert einfuse.Session(parse(graph), "cpu").outputs[0].shape == (None,)
    assert einfuse.Session(parse(graph), "cpu", dims={"n": 1}).outputs[0].shape == (1,)


def test_outputs_are_selected():
    model = parse("g (float[n] x) => (float[n] y) { a = Neg(x)  b = Greater(x, a)  y = Unheard(a) }")
    session, inputs = einfuse.Session(model, "cpu", outputs=["b", "a"]), {"x": np.float32([1])}
    assert session.outputs == (("b", bool, ("n",)), ("a", np.float32, ("n",)))
    assert pickle.loads(pickle.dumps(session.select_outputs(["a"]))).run(inputs) == {"a": -1}
    assert session.select_outputs(["b"]).run(inputs) == {"b": True}
    assert list(session.run(inputs)) == ["b", "a"]
    with pytest.raises(ValueError, match="no tensor named `c`"):
        session.select_outputs(["c"])
    with pytest.raises(TypeError, match="list of names"):
        session.select_outputs("a")


@pytest.mark.parametrize("sizes", [{"shapes": {"X": (2, 3)}}, {"dims": {"m": 2, "n": np.int64(3)}}])
def test_preparing_for_sizes_leaves_a_run_nothing_to_plan(doubler, sizes):
    session = doubler(tune=True)
    session.tune(**sizes)
    session.prepare(**sizes)
    assert session.plan(**sizes)["dims"] == {"m": 2, "n": 3} and session.counters()["runs"] == 0
    profile = session.profile({"X": np.ones((2, 3), np.float32)})
    assert [(step["kind"], step["ms"] >= 0) for step in profile["steps"]] == [("pointwise", True)]
    assert (session.counters()["plans_made"], session.counters()["runs"]) == (1, 1)
    with pytest.raises(ValueError, match="no size is given for dimension `n`"):
        session.prepare(dims={"m": 2})


def test_max_plans_and_seed():
    model = parse("g (int64[1] s) => (float[] y) { y = ConstantOfShape(s) }")
    for most in [1, 2]:
        session = einfuse.Session(model, "cpu", max_plans=most)
        assert [session.run({"s": np.int64([n])})["y"].size for n in (3, 0)] == [3, 0]
        assert session.counters()["plans_kept"] == most

    model = parse("g (float[n] x) => (float[n] y) <float p = {0.5}, bool on = {1}> { y = Dropout(x, p, on) }")
    masks = [einfuse.Session(model, "cpu", seed=n).run({"x": np.ones(99, "f")})["y"].tolist() for n in (1, 1, 2)]
    assert masks[0] == masks[1] != masks[2]


def test_a_pickle_keeps_the_path_and_the_options(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    pickled = pickle.dumps(einfuse.Session("attention.ein", "cpu", precision="bf16", dims={"tokens": 9}))
    monkeypatch.chdir("/")
    plan = pickle.loads(pickled).plan()
    assert (plan["target"], plan["steps"][0]["precision"], plan["inputs"][0]["shape"]) == ("cpu", "bf16", [8, 9, 64])


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_workers_take_a_session_that_has_run(doubler, method):
    session, batches = doubler(threads=2), [{"X": np.full((500, 500), n, np.float32)} for n in range(3)]
    session.run(batches[0])
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert [outputs["Y"].max() for outputs in pool.map_async(session.run, batches).get(120)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ({}, ValueError, "input `X` is missing"),
        ({"x": np.ones((1, 1), np.float32)}, ValueError, "did you mean `X`"),
        ({"X": np.ones((1, 1))}, TypeError, "input `X` must be f32, but is f64"),
        ({"X": np.ones(1, np.float32)}, ValueError, r"input `X` has shape \[1\]"),
        ({"X": None}, TypeError, "input `X`: elements of type object"),
        ({"X": torch.ones(1, 1, dtype=torch.complex64)}, TypeError, "input `X`: elements of DLPack type 5"),
        ({"X": torch.ones(1, 1, requires_grad=True)}, ValueError, "input `X`: .*detach"),
        ([1], TypeError, "must be a mapping"),
    ],
)
def test_bad_inputs(doubler, inputs, kind, message):
    with pytest.raises(kind, match=message):
        doubler().run(inputs)


def test_bad_models_and_options(doubler):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        einfuse.Session("absent.onnx")
    with pytest.raises(ValueError, match="expected auto, cpu, cuda or cuda:N, found `tpu`"):
        einfuse.Session(EXAMPLES / "attention.ein", "tpu")
    with pytest.raises(RuntimeError):
        einfuse.Session(EXAMPLES / "attention.ein", "cuda:99")
    with pytest.raises(ValueError, match="`threads` cannot be -1"):
        doubler(threads=-1)
    with pytest.raises(ValueError, match="expected off, conv or all"):
        doubler(cudnn="some")


def test_the_command():
    [script] = importlib.metadata.entry_points(group="console_scripts", name="einfuse")
    command = [sys.executable, "-m", script.module, "plan", EXAMPLES / "attention.ein", "--expect"]
    assert [subprocess.run([*command, f"attention={count}"]).returncode for count in (1, 2)] == [0, 3]


def test_the_import_loads_little_beyond_numpy():
    program = "import numpy, sys; before = {*sys.modules}; import einfuse; print(*{*sys.modules} - before)"
    added = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in added} == {"einfuse"}
