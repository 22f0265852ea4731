"""onnxruntime's fused operators against onnxruntime, and ONNX's rarer ones against their definitions."""

from types import SimpleNamespace

import einfuse
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

F32, I32, I64 = np.float32, np.int32, np.int64
SEED = "einfuse.seed"


class Fed:
    """An input of the model, whose first axis is left open. Other arrays are weights."""

    def __init__(self, array):
        self.array = np.asarray(array)


class Node:
    """A model of one node."""

    def __init__(self, operator, *inputs, outputs=1, opset=22, **attributes):
        names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
        given = dict(zip(names, inputs, strict=True))
        self.feed = {name: x.array for name, x in given.items() if isinstance(x, Fed)}
        self.outputs = [f"y{n}" for n in range(outputs)]
        weights = [numpy_helper.from_array(np.asarray(x), n) for n, x in given.items() if n and n not in self.feed]
        ports = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [f"{n}.length", *x.shape[1:]])
            for n, x in self.feed.items()
        ]
        domain = "com.microsoft" if operator.startswith("ms.") else ""
        node = helper.make_node(operator.removeprefix("ms."), names, self.outputs, domain=domain, **attributes)
        graph = helper.make_graph(
            [node], "g", ports, list(map(helper.make_empty_tensor_value_info, self.outputs)), weights
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self.session = einfuse.Session(self.model.SerializeToString(), "cpu")

    def run(self, **further):
        results = self.session.run(self.feed | further)
        return [results[name] for name in self.outputs]

    def gives(self, *expected, tolerance=2e-5):
        for result, wanted in zip(self.run(), expected, strict=True):
            assert result.shape == wanted.shape
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))
        return self

    def matches_onnxruntime(self):
        return self.gives(*onnxruntime.InferenceSession(self.model.SerializeToString()).run(None, self.feed))

    def matches_definition(self):
        return self.gives(*ReferenceEvaluator(self.model).run(None, self.feed))

    def has_fused_attention(self):
        return [step["kind"] for step in self.session.plan()["steps"]].count("attention") == 1


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def floats(random):
    return lambda *shape: random.standard_normal(shape).astype(F32)


def mask_of(form, random, queries, keys):
    """For a batch of two. Some leave a query no key."""
    forms = {"ends": [keys, 0], "spans": [keys, keys - 2, 2, 1]}
    shapes = {"keys": (2, keys), "pairs": (2, queries, keys)}
    return form and Fed(I32(forms[form] if form in forms else random.integers(0, 2, shapes[form])))


@pytest.mark.parametrize("form", [None, "ends", "spans", "keys", "pairs"])
@pytest.mark.parametrize(("past", "unidirectional"), [(0, 0), (3, 1)])
def test_attention(random, floats, form, past, unidirectional):
    inputs = [Fed(floats(2, 5, 12)), floats(12, 48) / 3, floats(48), mask_of(form, random, 5, past + 5)]
    inputs += [Fed(floats(2, 2, 2, past, 8))] if past else [None, Fed(floats(1, 2, 5, 5))]
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -30.0}
    assert (
        Node("ms.Attention", *inputs, outputs=2 if past else 1, **options).matches_onnxruntime().has_fused_attention()
    )


@pytest.mark.parametrize("queries", [1, 2, 4, 6])
def test_causal_attention_on_another_number_of_keys(floats, queries):
    inputs = Fed(floats(2, queries, 8)), Fed(floats(2, 4, 8)), Fed(floats(2, 4, 8))
    Node("ms.MultiHeadAttention", *inputs, num_heads=2, unidirectional=1).matches_onnxruntime()


def test_attention_with_narrow_values(floats):
    inputs = Fed(floats(2, 5, 12)), floats(12, 40) / 3, floats(40)
    Node("ms.Attention", *inputs, num_heads=2, qkv_hidden_sizes=[16, 16, 8], scale=0.1).matches_onnxruntime()


def test_attention_takes_its_part_of_a_mask_for_the_longest_sequence(random, floats):
    inputs, past = (Fed(floats(2, 4, 8)), floats(8, 24) / 3, floats(24)), Fed(floats(2, 2, 2, 3, 4))
    mask = I32(random.integers(0, 2, (2, 1, 9, 9)))
    expected = Node("ms.Attention", *inputs, Fed(mask[:, 0, 3:7, :7].copy()), past, outputs=2, num_heads=2).run()
    Node("ms.Attention", *inputs, Fed(mask), past, outputs=2, num_heads=2).gives(*expected)


@pytest.mark.parametrize("columns", [(), (48,)])
def test_quantised_attention(random, floats, columns):
    x, w = random.integers(0, 128, (2, 5, 16), np.uint8), random.integers(-64, 64, (16, 48), np.int8)
    scales, zeros = F32(random.uniform(0.005, 0.01, columns)), np.zeros(columns, np.int8)
    inputs = Fed(x), w, floats(48), F32(0.02), scales, Fed(I32([8, 6])), np.uint8(60), zeros, Fed(floats(2, 2, 2, 3, 8))
    node = Node("ms.QAttention", *inputs, outputs=2, num_heads=2, unidirectional=1)
    assert node.matches_onnxruntime().has_fused_attention()


@pytest.mark.parametrize("form", [None, "ends", "keys", "pairs"])
@pytest.mark.parametrize("kind", ["cross", "kept", "cached"])
def test_multi_head_attention(random, floats, form, kind):
    shape = {"cross": (2, 7, 16), "kept": (2, 2, 7, 8), "cached": (2, 4, 16)}[kind]
    inputs = [Fed(floats(2, 4, 16)), Fed(floats(*shape)), Fed(floats(*shape)), floats(48)]
    inputs += [mask_of(form, random, 4, 7), Fed(floats(2, 1, 4, 7))]
    options = {"num_heads": 2, "mask_filter_value": -30.0}
    if kind == "cached":
        inputs += [Fed(floats(2, 2, 3, 8)), Fed(floats(2, 2, 3, 8))]
        options |= {"outputs": 3, "unidirectional": 1}
    assert Node("ms.MultiHeadAttention", *inputs, **options).matches_onnxruntime().has_fused_attention()


def test_scores_of_multi_head_attention(floats):
    inputs = [Fed(floats(2, 4, 16)) for _ in "qkv"] + [None, Fed(I32([4, 2])), Fed(floats(1, 2, 4, 4))]
    node = Node("ms.MultiHeadAttention", *inputs, outputs=4, num_heads=2, mask_filter_value=-30.0)
    node.model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    node.matches_onnxruntime()


def test_packed_heads(floats):
    packed, bias = floats(2, 5, 2, 3, 8), floats(48)
    q, k, v = (Fed(packed[:, :, :, n].reshape(2, 5, 16)) for n in range(3))
    expected = Node("ms.MultiHeadAttention", q, k, v, bias, num_heads=2).run()
    Node("ms.MultiHeadAttention", Fed(packed), None, None, bias, num_heads=2).gives(*expected)
    Node("ms.MultiHeadAttention", q, Fed(packed[:, :, :, 1:].copy()), None, bias, num_heads=2).gives(*expected)


@pytest.mark.parametrize("is_full", [False, True])
def test_embeddings(random, floats, is_full):
    def ids(limit, rows=2):
        return Fed(random.integers(0, limit, (rows, 5), I32)) if is_full else None

    words, segments = Fed(random.integers(0, 11, (2, 5), I32)), floats(2, 8) if is_full else None
    inputs = words, ids(2), floats(11, 8), floats(9, 8), segments, floats(8), floats(8), ids(2), ids(9, rows=1)
    node = Node("ms.EmbedLayerNormalization", *inputs, outputs=3, epsilon=1e-3).matches_onnxruntime()
    words.array[0, 0] = -1
    with pytest.raises(IndexError):
        node.run()


def test_quantised_embeddings(random):
    words, segments, mask = (Fed(random.integers(0, limit, (2, 5), I32)) for limit in (11, 2, 2))
    codes = [random.integers(0, 256, shape, np.uint8) for shape in [(11, 8), (9, 8), (2, 8), 8, 8]]
    inputs = words, segments, *codes, mask, *F32(random.uniform(0.01, 0.03, 5)), *random.integers(99, 150, 5, np.uint8)
    Node("ms.QEmbedLayerNormalization", *inputs, outputs=2, epsilon=1e-5).matches_onnxruntime()


@pytest.mark.parametrize(
    "flags", ["", "transA transBatchB", "transB transBatchA", "transA transB transBatchA transBatchB"]
)
def test_fused_matmul(floats, flags):
    options = dict.fromkeys(flags.split(), 1)
    Node("ms.FusedMatMul", Fed(floats(3, 3, 3, 3)), Fed(floats(3, 3, 3, 3)), alpha=0.3, **options).matches_onnxruntime()


@pytest.mark.parametrize(
    ("activation", "values"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4]), ("Clip", [-1.0, 2.0])],
)
def test_fused_activations(floats, activation, values):
    inputs = Fed(floats(2, 4, 5, 5)), floats(6, 2, 3, 3), floats(6), Fed(floats(2, 6, 5, 5))
    options = {"activation_params": values} if values else {}
    Node("ms.FusedConv", *inputs, activation=activation, group=2, pads=[1] * 4, **options).matches_onnxruntime()
    if activation != "Clip":
        options = dict(zip(["activation_alpha", "activation_beta"], values, strict=False))
        inputs = Fed(floats(3, 4)), floats(5, 4), floats(5)
        Node("ms.FusedGemm", *inputs, activation=activation, alpha=0.5, transB=1, **options).matches_onnxruntime()


@pytest.mark.parametrize(("shape", "is_inner"), [((2, 1, 1, 5), 1), ((1, 1, 4, 5), 0)])
def test_bias_softmax(floats, shape, is_inner):
    x, bias = floats(2, 3, 4, 5), floats(*shape)
    weights = np.exp(x + bias)
    node = Node("ms.BiasSoftmax", Fed(x), bias, axis=3, is_inner_broadcast=is_inner)
    node.gives(weights / weights.sum(-1, keepdims=True))


NETWORK = """
<ir_version: 10, opset_import: ["": 19]>
network (float[batch, 3, 12, 10] x) => (float[batch, 20, 12, 10] y) <float[4] twice = {1, 1, 2, 2}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
    b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 32>(c, depthwise)
    e = Conv<pads = [1, 0, 0, 0]>(d, square)
    f = Add(e, c)
    g = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(f)
    h = GlobalAveragePool(g)
    i = Add(g, h)
    j = Resize<mode = "linear">(i, , twice)
    k = Concat<axis = 1>(j, b)
    y = Conv(k, last)
}
"""


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_network_at_onnxruntime_s_highest_level(floats, tmp_path, is_quantised):
    model, path, feed = parser.parse_model(NETWORK), tmp_path / "model.onnx", {"x": floats(2, 3, 12, 10)}
    shapes = dict(first=(32, 3, 3, 3), bias=(32,), depthwise=(32, 1, 3, 3), square=(32, 32, 2, 1), last=(20, 64, 1, 1))
    model.graph.initializer.extend(numpy_helper.from_array(floats(*shape) / 4, name) for name, shape in shapes.items())
    path.write_bytes(model.SerializeToString())
    if is_quantised:
        samples = SimpleNamespace(get_next=[None, feed].pop)
        quantization.quantize_static(
            path, path, samples, activation_type=quantization.QuantType.QUInt8, reduce_range=True
        )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    [expected] = onnxruntime.InferenceSession(path, options).run(None, feed)
    session = einfuse.Session(options.optimized_model_filepath, "cpu")
    error = np.linalg.norm(session.run(feed)["y"] - expected) / np.linalg.norm(expected)
    assert error < (1e-2 if is_quantised else 1e-5)
    assert [step["kind"] for step in session.plan()["steps"]].count("conv") == 4


def test_sequence_map(floats):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 19]>
        rows (float[n, 3] x, float[3] w) => (float[n, 3] y) {
            rows = SplitToSequence(x)
            mapped = SequenceMap<body = each (row, factor) => (product) { product = Mul(row, factor) }>(rows, w)
            y = ConcatFromSequence<axis = 0>(mapped)
        }""")
    session, w = einfuse.Session(model.SerializeToString(), "cpu"), floats(3)
    for x in floats(2, 3), floats(20, 3):
        np.testing.assert_array_equal(session.run({"x": x, "w": w})["y"], x * w)


def test_gemm_fast_gelu(floats):
    x, w, bias = floats(2, 3, 4), floats(4, 5), floats(5)
    Node("ms.GemmFastGelu", Fed(x), w, bias).gives(*Node("Gelu", Fed(x @ w + bias), approximate="tanh").run())


# One product, one split, several splits, a prime, and a multiple of a large prime.
@pytest.mark.parametrize("length", [1, 15, 600, 8192, 521, 2 * 523])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
def test_dft(floats, length, parts, inverse, onesided):
    x = floats(2, length * 3 // 4 + 2, 2, parts)
    Node("DFT", Fed(x), I64(length), I64(1), inverse=inverse, onesided=onesided).matches_definition()


def test_a_real_spectrum_has_no_rounding_error_to_decide_its_phase(floats):
    (y,) = Node("DFT", Fed(floats(3, 20, 1)), onesided=1).run()
    assert y.shape == (3, 11, 2) and not y[:, [0, 10], 1].any()


@pytest.mark.parametrize(("length", "parts"), [(20, 1), (20, 2), (1024, 1)])
def test_stft(floats, length, parts):
    Node("STFT", Fed(floats(2, length + 30, parts)), I64(7), floats(length), onesided=parts % 2).matches_definition()


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (80, 400)])
def test_mel_weights(bands, length):
    Node("MelWeightMatrix", I64(bands), I64(length), I64(16000), F32(20), F32(7600)).matches_definition()


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("origin", ["half_pixel", "output_half_pixel"])
def test_roi_align(floats, mode, origin):
    boxes = F32([[1, 2, 9, 11], [-7, -5, 30, 8], [4, 4, 4.2, 4.3]])
    options = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "coordinate_transformation_mode": origin}
    inputs = Fed(floats(2, 3, 6, 7)), Fed(boxes), Fed(I64([1, 0, 1]))
    Node("RoiAlign", *inputs, mode=mode, sampling_ratio=2, **options).matches_definition()
    Node("RoiAlign", *inputs, opset=16, mode=mode, **options).matches_onnxruntime()


def test_roi_align_counts_the_samples_of_whole_and_empty_bins(floats):
    boxes = F32([[0, 0, 7 * n, 21 - 7 * n] for n in range(4)])
    inputs = Fed(floats(1, 2, 22, 22)), Fed(boxes), Fed(I64([0] * 4))
    Node("RoiAlign", *inputs, opset=16, output_height=7, output_width=7).matches_onnxruntime()


def test_max_roi_pool(floats):
    boxes = F32([[1, 1, 3, 9, 11], [0, -7, -5, 30, 8], [1, 4, 4, 4.2, 3], [0, 40, 2, 50, 9]])
    inputs = Fed(floats(2, 3, 6, 7)), Fed(boxes)
    Node("MaxRoiPool", *inputs, opset=21, pooled_shape=[3, 2], spatial_scale=0.5).matches_onnxruntime()


@pytest.mark.parametrize("order", [1, 2, 3, 9])
def test_determinant(floats, order):
    x = floats(4, order, order)
    x[0, 0, 0] = x[1, :, 0] = 0
    x[2] = np.eye(order)[::-1]
    Node("Det", Fed(x)).gives(np.linalg.det(x))


@pytest.mark.parametrize(("radix", "digits"), [(2, 1), (8, 1), (64, 1), (256, 1), (3, 5), (5, 3), (3, 39), (16, 2)])
@pytest.mark.parametrize(("word", "axis"), [(TensorProto.UINT8, -1), (TensorProto.UINT32, 0)])
def test_pack_and_unpack(random, radix, digits, word, axis):
    codes = random.integers(0, radix, (43, 11), np.uint8)
    form = {"bits": radix.bit_length() - 1} if digits == 1 else {"radix": radix, "group_size": digits}
    packed = Node("Pack", Fed(codes), opset=29, axis=axis, output_type=word, **form)
    [words] = packed.run()
    np.testing.assert_array_equal(words, ReferenceEvaluator(packed.model).run(None, packed.feed)[0], strict=True)
    Node("Unpack", Fed(words), I64(codes.shape[axis]), opset=29, axis=axis, **form).gives(codes)


def test_deformable_convolution(floats):
    inputs = (
        Fed(floats(2, 4, 5, 6)),
        floats(6, 2, 2, 3),
        Fed(floats(2, 24, 3, 5) * 2),
        floats(6),
        Fed(floats(2, 12, 3, 5)),
    )
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 1]}
    Node("DeformConv", *inputs, **options).matches_onnxruntime()


@pytest.mark.parametrize("width", [2, 4, 8])
def test_bit_cast(random, width):
    real, whole = np.dtype(f"f{width}"), np.dtype(f"i{width}")
    limits = np.finfo(real)
    powers = np.ldexp(real.type(1), np.arange(limits.minexp - limits.nmant, limits.maxexp))
    x = np.concatenate([powers, np.nextafter(powers, real.type(0)), np.array([limits.max, np.inf], real)])
    x = np.concatenate([x, -x, np.frombuffer(random.bytes(8000), real)])
    x[np.isnan(x)] = np.nan
    for source, target in [(x, x.view(whole)), (x.view(whole), x), (x, x.view(f"u{width}"))]:
        (y,) = Node("BitCast", Fed(source), opset=26, to=helper.np_dtype_to_tensor_dtype(target.dtype)).run()
        assert y.dtype == target.dtype
        np.testing.assert_array_equal(y, target)
        assert (y.view(whole) == target.view(whole))[~np.isnan(x)].all()


@pytest.mark.parametrize(
    ("rule", "decays", "tokens", "heads", "outputs"),
    [
        ("linear", 0, 70, (4, 0), 2),
        ("gated", 4, 70, (2, 4), 2),
        ("delta", 0, 70, (4, 0), 2),
        ("gated_delta", 1, 150, (2, 4), 2),
        ("gated_delta", 4, 70, (4, 0), 2),
        ("gated_delta", 1, 3, (4, 0), 3),
        ("gated_delta", 4, 1, (2, 0), 2),
    ],
)
def test_linear_attention(random, floats, rule, decays, tokens, heads, outputs):
    states = heads[1] or 2
    # Keys that are nearly alike are the hard case for a chunk's triangular system.
    keys = (1 + floats(2, tokens, 8) / 10) / 2
    decay = -np.abs(floats(2, tokens, states * decays)) / 10
    decay[0, tokens // 3] = -np.inf
    inputs = (
        Fed(floats(2, tokens, heads[0] * 4)),
        Fed(keys),
        Fed(floats(2, tokens, states * 3)),
        Fed(floats(2, states, 4, 3)),
    )
    gates = Fed(decay) if decays else None, Fed(random.random((2, tokens, states), F32)) if "delta" in rule else None
    options = {"update_rule": rule, "q_num_heads": heads[0], "kv_num_heads": 2, "v_num_heads": heads[1]}
    Node("LinearAttention", *inputs, *gates, outputs=outputs, opset=29, **options).matches_definition()


@pytest.mark.parametrize(("queries", "keys", "values"), [(4, 2, 2), (2, 2, 4)])
def test_onnxruntimes_linear_attention(random, floats, queries, keys, values):
    inputs = [
        floats(2, 21, queries * 4),
        floats(2, 21, keys * 4) / 3,
        floats(2, 21, values * 3),
        floats(2, values, 4, 3),
    ]
    inputs += [-random.random((2, 21, values), F32), random.random((2, 21, values), F32)]
    options = {"q_num_heads": queries, "kv_num_heads": values}
    Node("ms.LinearAttention", *map(Fed, inputs), outputs=2, **options).matches_onnxruntime()


def test_onnxruntimes_causal_convolution(floats):
    inputs = Fed(floats(2, 5, 7)), floats(5, 1, 4), floats(5), Fed(floats(2, 5, 3))
    Node("ms.CausalConvWithState", *inputs, outputs=2, ndim=1, activation="silu").matches_onnxruntime()


def test_uniform_and_normal_numbers():
    uniform = Node("RandomUniform", shape=[200, 100], low=2.0, high=4.0)
    normal = Node("RandomNormalLike", Fed(np.zeros((200, 100), F32)), mean=3.0, scale=2.0, dtype=TensorProto.DOUBLE)
    for node, dtype, deviation, within_one in [(uniform, F32, 3**-0.5, 0.577), (normal, np.float64, 2, 0.683)]:
        first, again, other = (node.run(**{SEED: np.array(seed, np.uint64)})[0] for seed in (7, 7, 8))
        assert first.shape == (200, 100) and first.dtype == dtype and (first == again).all()
        assert (node.run()[0] != node.run()[0]).mean() > 0.99
        standard = (first.ravel() - 3) / deviation
        correlations = [np.corrcoef(standard[1:], y)[0, 1] for y in (standard[:-1], other.ravel()[1:])]
        found = [standard.mean(), standard.std(), (np.abs(standard) < 1).mean(), *correlations]
        np.testing.assert_allclose(found, [0, 1, within_one, 0, 0], atol=0.03)


def test_bernoulli_and_multinomial():
    seed, chances = {SEED: np.array(7, np.uint64)}, F32([0, 0.1, 0.3, 0.6, 0])
    (flips,) = Node("Bernoulli", Fed(np.tile(chances, (10000, 1)))).run(**seed)
    logits = np.where(chances > 0, np.log(chances + 1e-30) + 5, -np.inf)
    (classes,) = Node("Multinomial", Fed(logits[None]), sample_size=10000).run(**seed)
    assert flips.dtype == F32 and classes.dtype == I32 and classes.shape == (1, 10000)
    for found in flips.mean(0), np.bincount(classes[0], minlength=5) / 10000:
        np.testing.assert_allclose(found, chances, rtol=0.1)


def test_batch_norm_of_each_feature(floats):
    x, (scale, bias, mean), variance = floats(2, 3, 4), floats(3, 3, 4), floats(3, 4) ** 2
    node = Node("BatchNormalization", Fed(x), scale, bias, mean, variance, opset=8, spatial=0)
    node.gives((x - mean) / np.sqrt(variance + 1e-5) * scale + bias)


@pytest.mark.parametrize(
    "x", [np.ones((2, 3), I64), F32([[[0, np.nan], [2, 0]], [[0, 0], [0, -1]]]), np.zeros((2, 2), bool)]
)
def test_non_zero(x):
    Node("NonZero", x).gives(np.array(x.nonzero()))
    Node("NonZero", Fed(x)).gives(np.array(x.nonzero()))


@pytest.mark.parametrize("normalises", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_a_mixture_of_experts(floats, activation, normalises):
    attributes, first = {"k": 2, "activation_type": activation, "normalize_routing_weights": normalises}, 6
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
        first = 12
    weights = [floats(5, first, 8), floats(5, first), floats(5, 8, 6), floats(5, 8)]
    Node("ms.MoE", Fed(floats(11, 8)), Fed(floats(11, 5)), *weights, **attributes).matches_onnxruntime()


def test_an_experts_gate_and_value_may_lie_in_turn_in_halves_or_apart(floats):
    tokens, (gate, value), down = [Fed(floats(7, 8)), Fed(floats(7, 3))], floats(2, 3, 6, 8), floats(3, 8, 6)

    def mixture(fusion, first, *third):
        return Node("ms.MoE", *tokens, first, None, down, *third, k=2, activation_type="swiglu", swiglu_fusion=fusion)

    (expected,) = mixture(1, np.stack([gate, value], 2).reshape(3, 12, 8)).matches_onnxruntime().run()
    mixture(2, np.concatenate([gate, value], 1)).gives(expected)
    mixture(0, gate, None, value).gives(expected)


def test_a_grouped_matmul_multiplies_each_token_by_its_own_groups(floats, random):
    x, weights, bias, chosen = floats(9, 4), floats(6, 5, 4), floats(6, 5), random.integers(0, 5, (9, 3))
    node = Node("GroupedMatMul", Fed(x), weights, Fed(chosen), bias, transB=1, opset=29)
    node.gives(np.einsum("mk,msnk->msn", x, weights[chosen]) + bias[chosen])
    assert sum(step["flops"] for step in node.session.plan()["steps"] if "matmul" in step["kind"]) == 2 * 27 * 5 * 4
    for stray in [-1, 6]:
        with pytest.raises(Exception, match=r"out of range|outside"):
            node.run(x2=np.full_like(chosen, stray))
