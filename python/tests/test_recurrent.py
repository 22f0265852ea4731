"""Recurrent layers against onnxruntime, and linear attention against its definition."""

import einfuse
import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

F32, I32 = np.float32, np.int32
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
# The number of parameters that each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
ACTIVATIONS |= {"ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def serialised(nodes, tensors, fed, outputs, opset=14):
    """`fed` gives the shapes of the tensors that are inputs. The others are weights."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensors[name].dtype), shape)
        for name, shape in fed.items()
    ]
    weights = [numpy_helper.from_array(x, name) for name, x in tensors.items() if name not in fed]
    graph = helper.make_graph(nodes, "g", ports, list(map(helper.make_empty_tensor_value_info, outputs)), weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class Layer:
    """One node with every optional input. X has open frames and rows, and the states and lengths are inputs too."""

    def __init__(self, kind, frames=5, batch=3, hidden=6, seed=0, **attributes):
        self.random, self.kind = np.random.default_rng(seed), kind
        self.attributes = {"hidden_size": hidden, **attributes}
        ways, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * hidden
        shapes = {"X": (frames, batch, 4), "W": (ways, rows, 4), "R": (ways, rows, hidden), "B": (ways, 2 * rows)}
        shapes |= {"lens": (batch,), "h": (ways, batch, hidden)}
        shapes |= {"c": (ways, batch, hidden), "P": (ways, 3 * hidden)} if kind == "LSTM" else {}
        self.names = list(shapes)
        self.tensors = {name: self.random.uniform(-1, 1, shape).astype(F32) for name, shape in shapes.items()}
        self.tensors["R"] /= F32(hidden**0.5)
        self.tensors["lens"] = I32([frames, 0, frames // 2] * batch)[:batch]
        state = [ways, "batch", hidden]
        self.fed = {"X": ["frames", "batch", 4], "lens": ["batch"], "h": state, "c": state}
        self.outputs = ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]

    def without(self, *names):
        self.tensors = {name: x for name, x in self.tensors.items() if name not in names}
        return self

    def file(self, opset=14):
        inputs = [name if name in self.tensors else "" for name in self.names]
        domain = "" if self.kind in GATES else "com.microsoft"
        node = helper.make_node(self.kind, inputs, self.outputs, domain=domain, **self.attributes)
        return serialised([node], self.tensors, {name: self.fed[name] for name in self.feed()}, self.outputs, opset)

    def feed(self):
        return {name: x for name, x in self.tensors.items() if name in self.fed}

    def run(self, device="cpu", opset=14, **options):
        results = einfuse.Session(self.file(opset), device, **options).run(self.feed())
        return [np.asarray(results[name]) for name in self.outputs]

    def expected(self):
        return onnxruntime.InferenceSession(self.file()).run(None, self.feed())


def assert_close(actual, expected, tolerance=2e-5):
    for result, wanted in zip(actual, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def random_layer(seed, **sizes):
    random = np.random.default_rng(seed)
    kind, direction = list(GATES)[seed % 3], ["forward", "reverse", "bidirectional"][seed // 3 % 3]
    attributes = {"direction": direction} | ({"clip": 0.7} if random.random() < 0.3 else {})
    if kind != "RNN":
        attributes["input_forget" if kind == "LSTM" else "linear_before_reset"] = int(random.integers(2))
    if random.random() < 0.6:
        # onnxruntime's RNN takes an alpha and a beta for every function, whether or not it has a use for them.
        choices = [name for name, count in ACTIVATIONS.items() if kind != "RNN" or count != 1 or seed // 3 % 3 < 2]
        names = [str(name) for name in random.choice(choices, FUNCTIONS[kind] * (1 + (direction == "bidirectional")))]
        names = sorted(names, key=lambda name: -ACTIVATIONS[name]) if kind == "RNN" else names
        attributes["activations"] = names
        for position, parameter in enumerate(["activation_alpha", "activation_beta"]):
            count = sum(kind == "RNN" or ACTIVATIONS[name] > position for name in names)
            attributes |= {parameter: random.uniform(0.2, 0.8, count).tolist()} if count else {}
    layer = Layer(kind, seed=seed, **sizes, **attributes)
    if random.random() < 0.3:
        layer.fed |= {name: x.shape for name, x in layer.tensors.items() if name in "WRBP"}
    return layer.without(*(name for name in ["B", "lens", "h", "c", "P"] if random.random() < 0.4))


@pytest.mark.parametrize("seed", range(54))
def test_random_layers(seed):
    layer = random_layer(seed)
    assert_close(layer.run(), layer.expected(), 1e-4)


@pytest.mark.parametrize("kind", GATES)
def test_the_batch_may_come_first(kind):
    layer = Layer(kind, direction="bidirectional")
    y, *states = layer.expected()
    layer.attributes["layout"] = 1
    for name in layer.feed().keys() - {"lens"}:
        layer.tensors[name], (first, second, last) = layer.tensors[name].swapaxes(0, 1), layer.fed[name]
        layer.fed[name] = [second, first, last]
    assert_close(layer.run(), [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-5)])
def test_other_floats_in_the_first_opset(dtype, tolerance):
    layer = Layer("LSTM", direction="reverse")
    expected = layer.expected()
    layer.tensors = {name: x if name == "lens" else x.astype(dtype) for name, x in layer.tensors.items()}
    layer.attributes["output_sequence"] = 1
    results = layer.run(opset=1)
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_close(results, expected, tolerance)


def test_no_frames_and_no_rows():
    y, h, c = Layer("LSTM", frames=0).run()
    assert (y.shape, h.shape, h.any(), c.any()) == ((0, 1, 3, 6), (1, 3, 6), False, False)
    assert [result.shape for result in Layer("GRU", batch=0).run()] == [(5, 1, 0, 6), (1, 0, 6)]


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_beyond_the_frames_is_refused(length):
    layer = Layer("GRU")
    layer.tensors["lens"][2] = length
    with pytest.raises(IndexError, match=f"length is {length}, but must be from 0 to the 5 frames"):
        layer.run()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"activations": ["Tanh", "Swish", "Tanh"]}, "names `Swish`, which is not one of Relu"),
        ({"activations": ["Tanh"]}, "names 1 functions, and must name 3"),
        ({"hidden_size": 5}, r"W must have the shape \[1, 20, 4\]"),
        ({"clip": -1.0}, "`clip` must be positive"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    with pytest.raises(ValueError, match=message):
        Layer("LSTM", **attributes).run()


def quantised_layer(by_column):
    layer = Layer("LSTM", hidden=32, direction="bidirectional")
    layer.kind = "DynamicQuantizeLSTM"
    for name in "WR":
        weights = layer.tensors[name].swapaxes(1, 2)
        scale = np.abs(weights).max(axis=1 if by_column else (1, 2)) / F32(63)
        layer.tensors[name] = np.round(weights / scale.reshape(2, 1, -1)).astype(np.int8)
        layer.tensors |= {f"{name}.scale": scale, f"{name}.zero": np.zeros(scale.shape, np.int8)}
        layer.names += [f"{name}.scale", f"{name}.zero"]
    return layer


@pytest.mark.parametrize("by_column", [False, True])
def test_quantised_weights(by_column):
    layer = quantised_layer(by_column)
    assert_close(layer.run(), layer.expected(), 1e-2)


def tagger(hidden):
    """Two LSTMs in both directions and a GRU, joined as PyTorch's exporter joins them."""
    random, nodes, x, width = np.random.default_rng(0), [], "x", 8
    tensors = {"x": np.empty(0, F32), "joined": np.array([0, 0, -1])}
    for n, (kind, ways) in enumerate([("LSTM", 2), ("LSTM", 2), ("GRU", 1)]):
        rows = GATES[kind] * hidden
        shapes = {f"W{n}": (ways, rows, width), f"R{n}": (ways, rows, hidden), f"B{n}": (ways, 2 * rows)}
        tensors |= {name: (random.uniform(-1, 1, shape) / hidden**0.5).astype(F32) for name, shape in shapes.items()}
        own = {"direction": "bidirectional"} if ways == 2 else {"linear_before_reset": 1}
        nodes.append(helper.make_node(kind, [x, *shapes], [f"y{n}"], hidden_size=hidden, **own))
        nodes.append(helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [f"t{n}", "joined"], [x := f"x{n}"]))
        width = ways * hidden
    return serialised(nodes, tensors, {"x": ["frames", "batch", 8]}, [x])


def check_tagger(device, hidden, all_sizes, tolerance=2e-5, **options):
    file = tagger(hidden)
    session, reference = einfuse.Session(file, device, **options), onnxruntime.InferenceSession(file)
    for sizes in all_sizes:
        feed = {"x": np.random.default_rng(1).standard_normal((*sizes, 8)).astype(F32)}
        assert_close([np.asarray(session.run(feed)["x2"])], reference.run(None, feed), tolerance)
    return session


def test_one_plan_takes_a_tagger_through_any_frames():
    plan = check_tagger("cpu", 80, [(40, 2), (1, 1), (7, 9)], threads=2).plan()
    kinds = [step["kind"] for step in plan["steps"]]
    assert (kinds.count("matmul"), kinds.count("recurrence"), plan["guards"]) == (3, 3, [])
    assert len(kinds) <= 9


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
def test_linear_attention_needs_no_plan_for_each_length(rule):
    random, widths = np.random.default_rng(0), {"q": 24, "k": 12, "v": 140}
    widths |= {"decay": 12, "beta": 2} if rule == "gated_delta" else {}
    names = [*"qkv", "past", *list(widths)[3:]]
    node = helper.make_node("LinearAttention", names, ["y", "present"], update_rule=rule, q_num_heads=4, kv_num_heads=2)
    shapes = {name: [1, "tokens", width] for name, width in widths.items()} | {"past": [1, 2, 6, 70]}
    file = serialised([node], dict.fromkeys(shapes, np.empty(0, F32)), shapes, node.output, opset=29)
    session, guards = einfuse.Session(file, "cpu"), set()
    for tokens in [1, 2, 8, 9, 64, 65, 200]:
        sized = {name: [tokens if length == "tokens" else length for length in shape] for name, shape in shapes.items()}
        feed = {name: random.uniform(-0.5, 0.5, shape).astype(F32) for name, shape in sized.items()}
        feed |= {name: sign * np.abs(feed[name]) for name, sign in [("decay", -1), ("beta", 1)] if name in feed}
        assert_close(list(session.run(feed).values()), ReferenceEvaluator(file).run(None, feed))
        guards.add(str(session.plan()["guards"]))
    assert len(guards) == 3, guards
