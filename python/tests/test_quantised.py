"""Each way to spell a quantised model in ONNX, against NumPy, and what it is recognised as."""

import einfuse
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

U8, I8, F32 = np.uint8, np.int8, np.float32


class Model:
    """`model.Operator(*inputs, **attributes)` adds a node. An array among the inputs becomes a weight."""

    def __init__(self):
        self.nodes, self.weights, self.feed = [], [], {}
        self.random = np.random.default_rng(0)

    def input(self, array):
        name = f"input{len(self.feed)}"
        self.feed[name] = array
        return name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"value{len(self.nodes)}.{n}" for n in range(outputs)]
            domain = "com.microsoft" if operator.startswith("ms_") else ""
            inputs = [self.name(x) for x in inputs]
            self.nodes.append(
                helper.make_node(operator.removeprefix("ms_"), inputs, names, domain=domain, **attributes)
            )
            return names if outputs > 1 else names[0]

        return add

    def name(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        self.weights.append(x if isinstance(x, TensorProto) else numpy_helper.from_array(np.asarray(x)))
        self.weights[-1].name = f"weight{len(self.weights)}"
        return self.weights[-1].name

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(F32)

    def scales(self, *shape, dtype=F32):
        return self.random.uniform(0.01, 0.03, shape).astype(dtype)

    def codes(self, dtype, *shape, bits=8):
        least = -(1 << bits - 1) if dtype == I8 else 0
        return self.random.integers(least, least + (1 << bits), shape).astype(dtype)

    def file(self, output):
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in self.feed.items()}
        # The first axis of each input is left open.
        shapes = {name: [f"{name}.length", *x.shape[1:]] for name, x in self.feed.items()}
        inputs = [helper.make_tensor_value_info(name, types[name], shapes[name]) for name in self.feed]
        graph = helper.make_graph(self.nodes, "", inputs, [helper.make_empty_tensor_value_info(output)], self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def check(self, output, expected, *found, tolerance=1e-5, **options):
        """Compares the output, looks for some phrases in the explanation, and gives the plan."""
        session = einfuse.Session(self.file(output), "cpu", **options)
        result = session.run(self.feed)[output]
        assert result.shape == expected.shape
        if expected.dtype in (U8, I8):
            # A value within rounding of a half may go either way.
            gaps = np.abs(result.astype(int) - expected)
            assert result.dtype == expected.dtype and gaps.max() <= 1 and gaps.mean() < 0.01
        elif expected.dtype.kind == "i":
            np.testing.assert_array_equal(result, expected)
        else:
            assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)
        assert all(phrase in session.explain() for phrase in found), session.explain()
        return session.plan()


@pytest.fixture
def m():
    return Model()


def pack(codes, bits):
    """Along the last axis, low bits first."""
    each = 8 // bits
    codes = np.pad(codes.astype(U8) & (1 << bits) - 1, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    return sum(codes[..., n::each] << n * bits for n in range(each)).astype(U8)


def nibbles(codes):
    kind = TensorProto.INT4 if codes.dtype == I8 else TensorProto.UINT4
    return TensorProto(data_type=kind, dims=codes.shape, raw_data=pack(codes.ravel(), 4).tobytes())


def dequantise(codes, scale, zero=0):
    return (codes.astype(np.float64) - zero) * scale


def quantise(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return (np.round(x / scale) + zero).clip(limits.min, limits.max).astype(zero.dtype)


def by_range(x):
    least, greatest = min(x.min(), F32(0)), max(x.max(), F32(0))
    scale = (greatest - least) / F32(255)
    zero = U8(np.round(-least / scale))
    return quantise(x, scale, zero), scale, zero


def convolve(x, w, groups=1, stride=1, padding=0):
    tensors = (torch.from_numpy(each.astype(np.float64)) for each in (x, w))
    return torch.conv2d(*tensors, stride=stride, padding=padding, groups=groups).numpy()


def kernels(plan):
    return [step["kernel"] for step in plan["steps"]]


def weight_bytes(plan):
    return sum(buffer["bytes"] for buffer in plan["buffers"] if buffer["place"] == "weight")


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros", "dtype"),
    [
        (4, 32, 96, None, F32),
        (4, 16, 40, "packed", F32),
        (4, 128, 200, "float", F32),
        (4, 32, 64, "packed", np.float16),
        (8, 64, 128, "packed", F32),
        (8, 16, 48, None, F32),
        (2, 32, 80, "packed", F32),
    ],
)
@pytest.mark.parametrize("accuracy", [0, 4])
def test_matmul_n_bits(m, rows, bits, block, depth, zeros, dtype, accuracy):
    columns, blocks = 21, -(-depth // block)
    codes, scales = m.codes(U8, columns, blocks, block, bits=bits), m.scales(columns, blocks, dtype=dtype)
    zero = m.codes(U8, columns, blocks, bits=bits) if zeros else np.full(scales.shape, 1 << bits - 1)
    zero = (zero + 0.25).astype(dtype) if zeros == "float" else zero
    given = {None: None, "packed": pack(zero, bits), "float": zero}[zeros]
    x, bias = m.floats(rows, depth).astype(dtype), m.floats(columns).astype(dtype)
    sizes = dict(K=depth, N=columns, bits=bits, block_size=block, accuracy_level=accuracy)
    y = m.ms_MatMulNBits(m.input(x), pack(codes, bits), scales, given, None, bias, **sizes)
    w = dequantise(codes, scales[..., None], zero[..., None]).reshape(columns, -1)[:, :depth]

    rounds = accuracy == 4 and bits > 2
    tolerance = 1e-2 if rounds else 1e-5 if dtype == F32 else 2e-3
    plan = m.check(y, x @ w.T + bias, f"{max(bits, 4)}-bit weights in blocks of {block}", tolerance=tolerance)
    assert kernels(plan) == ["rounding_gemm" if rounds else "unpacking_gemm" if rows == 1 else "decoding_gemm"]
    assert weight_bytes(plan) < 1.5 * codes.size
    if rounds and dtype == F32:
        m.check(y, x @ w.T + bias, precision="f32")


@pytest.mark.parametrize("dtype", [F32, np.float16])
@pytest.mark.parametrize("is_normal", [0, 1])
def test_levels_of_bitsandbytes(m, dtype, is_normal):
    """The weight has an odd number of codes, and its blocks run across its rows."""
    levels = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    levels = np.concatenate([levels, -levels])
    if is_normal:
        below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, n).double()).numpy() for n in (8, 9))
        levels = np.concatenate([-below[:0:-1], above]) / above[-1]
    codes, scales, x = m.codes(U8, 7 * 21 + 1, bits=4), m.scales(10, dtype=dtype), m.floats(3, 21).astype(dtype)
    y = m.ms_MatMulBnb4(
        m.input(x), codes[::2] << 4 | codes[1::2], scales, K=21, N=7, block_size=16, quant_type=is_normal
    )
    w = (levels[codes[:-1]] * scales.repeat(16)[: 7 * 21]).reshape(7, 21)
    m.check(y, x @ w.T, "unpacked at load", tolerance=1e-5 if dtype == F32 else 2e-3)


# For each format: the elements and the bytes of a block, and the bits that a code is kept in.
GGUF = dict(
    q1_0=(128, 18, 4), q2_0=(64, 18, 4), q4_0=(32, 18, 4), q4_1=(32, 20, 4), q5_0=(32, 22, 8), q5_1=(32, 24, 8),
    q8_0=(32, 34, 8), q8_1=(32, 36, 8), q2_k=(256, 84, 4), q3_k=(256, 110, 4), q4_k=(256, 144, 4), q5_k=(256, 176, 8),
    q6_k=(256, 210, 8), q8_k=(256, 292, 8), iq4_nl=(32, 18, 8), iq4_xs=(256, 136, 8), tq1_0=(256, 54, 4),
    tq2_0=(256, 66, 4), mxfp4=(32, 17, 8), nvfp4=(64, 36, 8),
)  # fmt: skip


@pytest.mark.parametrize("name", GGUF)
def test_gguf_weights_stay_packed(m, name):
    elements, size, bits = GGUF[name]
    blocks = m.codes(U8, 10 * 512 // elements, size)
    # Without this bit every scale is small and finite. One block's scale is 0.
    blocks[:, ::2] &= 0x7F if name == "mxfp4" else 0xFF
    blocks[:, 1::2] &= 0xBF
    blocks[1, :2] = 0
    attributes = {"format": f"gguf:{name}", "shape": [10, 512]}
    node = helper.make_node("DequantizePacked", ["x"], ["y"], **attributes)
    [w], x = ReferenceEvaluator(node).run(None, {"x": blocks.ravel()}), m.floats(3, 512)
    y = m.Gemm(m.input(x), m.DequantizePacked(blocks.ravel(), **attributes), transB=1)
    m.check(y, x @ w.astype(np.float64).T, f"{bits}-bit weights in blocks")
    m.check(m.DequantizePacked(m.input(blocks.ravel()), **attributes), w, tolerance=1e-7)


def test_unpacked_codes_stay_narrow(m):
    codes, scales, x = m.codes(U8, 19, 64, bits=3), m.scales(19, 2), m.floats(2, 64)
    words = np.packbits(np.unpackbits(codes[..., None], -1, 3, "little").reshape(19, -1), -1, "little").view("<u4")
    w = m.DequantizeLinear(m.Unpack(words, np.int64(64), bits=3), scales, block_size=32)
    m.check(m.Gemm(m.input(x), w, transB=1), x @ dequantise(codes, scales.repeat(32, 1)).T, "4-bit weights")


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("depth", "block"), [(64, 32), (70, 32), (37, "channel"), (37, "tensor")])
def test_dequantised_weights_stay_packed(m, dtype, bits, has_zeros, depth, block):
    shape = {"tensor": (), "channel": (19,)}.get(block, (-(-depth // 32), 19))
    codes, scales, zeros = m.codes(dtype, depth, 19, bits=bits), m.scales(*shape), m.codes(dtype, *shape, bits=bits)
    store = nibbles if bits == 4 else np.asarray
    attributes = dict(axis=0, block_size=32) if block == 32 else dict(axis=1)
    w = m.DequantizeLinear(store(codes), scales, store(zeros) if has_zeros else None, **attributes)
    x = m.floats(2, 3, depth)
    spread = (lambda each: each.repeat(32, 0)[:depth]) if block == 32 else np.asarray
    expected = x @ dequantise(codes, spread(scales), spread(zeros) * has_zeros)
    m.check(
        m.MatMul(m.input(x), w), expected, f"{bits}-bit weights {'in blocks of 32' if block == 32 else 'by channel'}"
    )


def test_plain_arithmetic_is_recognised_too(m):
    codes, scales, zeros, x = m.codes(U8, 20, 3, 16, bits=4), m.scales(20, 3, 1), m.floats(20, 3, 1), m.floats(5, 48)
    w = m.Mul(scales, m.Sub(m.Cast(codes, to=TensorProto.FLOAT), zeros))
    y = m.Gemm(m.input(x), m.Reshape(w, np.array([20, 48])), transB=1)
    m.check(y, x @ dequantise(codes, scales, zeros).reshape(20, 48).T, "4-bit weights in blocks of 16")


def test_a_weight_that_cannot_stay_packed_says_why(m):
    codes, scales, x = m.codes(I8, 32, 20), m.scales(32), m.floats(5, 32)
    y = m.MatMul(m.input(x), m.DequantizeLinear(codes, scales, axis=0))
    m.check(y, x @ dequantise(codes, scales[:, None]), "quantised weight", "scales do not each cover a multiple of 16")


def test_sibling_products_merge_and_stay_packed(m):
    x, parts, expected = m.floats(3, 64), [], []
    name = m.input(x)
    for columns in (24, 8, 11):
        codes, scales = m.codes(U8, columns, 2, 32, bits=4), m.scales(columns, 2)
        parts.append(m.ms_MatMulNBits(name, pack(codes, 4), scales, K=64, N=columns, block_size=32))
        expected.append(x @ dequantise(codes, scales[..., None], 8).reshape(columns, 64).T)
    plan = m.check(m.Concat(*parts, axis=1), np.concatenate(expected, 1))
    assert kernels(plan).count("unpacking_gemm") == 1 and weight_bytes(plan) == 43 * (32 + 8)


@pytest.mark.parametrize("spelling", ["bytes", "packed bytes", "int4", "dequantise first", "gather first"])
def test_embeddings_stay_packed(m, spelling):
    bits, dtype = (8 if spelling in ("bytes", "gather first") else 4), (U8 if "bytes" in spelling else I8)
    codes, scales, zeros = m.codes(dtype, 300, 96, bits=bits), m.scales(300, 3), m.codes(dtype, 300, 3, bits=bits)
    ids, table = np.array([[5, 299, 0], [-1, 7, 5]]), dequantise(codes, scales.repeat(32, 1), zeros.repeat(32, 1))
    if "bytes" in spelling:
        y = m.ms_GatherBlockQuantized(
            pack(codes, bits), m.input(ids), scales, pack(zeros, bits), bits=bits, block_size=32
        )
    elif spelling == "int4":
        y = m.ms_GatherBlockQuantized(nibbles(codes), m.input(ids), scales, nibbles(zeros), block_size=32)
    elif spelling == "dequantise first":
        y = m.Gather(m.DequantizeLinear(nibbles(codes), scales, nibbles(zeros), block_size=32), m.input(ids))
    else:
        y, table = m.DequantizeLinear(m.Gather(codes, m.input(ids)), F32(0.5), I8(3)), dequantise(codes, 0.5, 3)
    plan = m.check(y, table[ids], "lookup in a packed table")
    assert weight_bytes(plan) < codes.size * (bits / 8 + 0.25)


def test_a_head_that_is_tied_to_the_embedding(m):
    codes, scales, ids = m.codes(I8, 200, 64), m.scales(200), np.array([3, 150])
    table, floats = m.DequantizeLinear(codes, scales, axis=0), dequantise(codes, scales[:, None])
    y = m.MatMul(m.Gather(table, m.input(ids)), m.Transpose(table))
    m.check(y, floats[ids] @ floats.T, "lookup in a packed table", "8-bit weights by channel")


@pytest.mark.parametrize("first", [U8, I8])
@pytest.mark.parametrize("second", [U8, I8])
@pytest.mark.parametrize("is_weight", [True, False])
def test_integer_products_are_exact(m, first, second, is_weight):
    a, b, zero, zeros = m.codes(first, 2, 7, 203), m.codes(second, 203, 37), m.codes(first), m.codes(second, 37)
    a[0, 0], b[:, 0], b[:, 1] = np.iinfo(first).max, np.iinfo(second).max, np.iinfo(second).min
    y = m.MatMulInteger(m.input(a), b if is_weight else m.input(b), zero, zeros)
    plan = m.check(y, (a.astype(int) - zero) @ (b.astype(int) - zeros), "product of 8-bit integers")
    assert "integer_gemm" in kernels(plan)


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("spelling", ["separate", "scaled", "fused"])
def test_dynamic_quantisation(m, dtype, spelling):
    x, w, scales, zeros, bias = m.floats(6, 50), m.codes(dtype, 50, 23), m.scales(23), m.codes(dtype, 23), m.floats(23)
    if spelling == "fused":
        y = m.ms_DynamicQuantizeMatMul(m.input(x), w, scales, zeros, bias)
    else:
        codes, scale, zero = m.DynamicQuantizeLinear(m.input(x), outputs=3)
        if spelling == "scaled":
            y = m.ms_MatMulIntegerToFloat(codes, w, scale, scales, zero, zeros, bias)
        else:
            y = m.Add(m.Mul(m.Cast(m.MatMulInteger(codes, w, zero, zeros), to=1), m.Mul(scale, scales)), bias)
    m.check(y, dequantise(*by_range(x)) @ dequantise(w, scales, zeros) + bias, "product of 8-bit integers")


CONVOLUTIONS = [
    (1, 3, 20, 2, 1),
    (1, 16, 9, 1, 1),
    (1, 8, 8, 1, 0),
    (2, 12, 10, 1, 2),
    (19, 19, 19, 2, 1),
    (6, 6, 12, 1, 1),
]


@pytest.mark.parametrize(("groups", "inputs", "outputs", "stride", "padding"), CONVOLUTIONS)
@pytest.mark.parametrize(("zero", "has_zeros"), [(U8(0), False), (U8(131), True), (I8(-128), False), (I8(5), False)])
@pytest.mark.parametrize("spelling", ["QDQ", "QOperator"])
def test_static_convolutions(m, groups, inputs, outputs, stride, padding, zero, has_zeros, spelling):
    x, w = m.floats(2, inputs, 7, 9), m.codes(I8, outputs, inputs // groups, 3, 3)
    scales, zeros, bias = m.scales(outputs) / 8, m.codes(I8, outputs, bits=4) * I8(has_zeros), m.codes(I8, outputs)
    scale, result = F32(0.02), (F32(0.05), zero.dtype.type(7))
    attributes = dict(group=groups, strides=[stride] * 2, pads=[padding] * 4)
    image = m.QuantizeLinear(m.input(x), scale, zero)
    if spelling == "QDQ":
        operands = m.DequantizeLinear(image, scale, zero), m.DequantizeLinear(w, scales, zeros, axis=0)
        y = m.Conv(*operands, m.DequantizeLinear(bias.astype(np.int32), scale * scales, axis=0), **attributes)
        y = m.QuantizeLinear(y, *result)
    else:
        y = m.QLinearConv(image, scale, zero, w, scales, zeros, *result, bias.astype(np.int32), **attributes)
    filters = dequantise(w, scales[:, None, None, None], zeros[:, None, None, None])
    sums = convolve(dequantise(quantise(x, scale, zero), scale, zero), filters, groups, stride, padding)
    expected = quantise(sums + (bias * scale * scales)[:, None, None], *result)
    plan = m.check(y, expected, "convolution of 8-bit integers")
    assert [step["precision"] for step in plan["steps"] if step["kind"] == "conv"] == ["i8"]


@pytest.mark.parametrize(("groups", "inputs", "outputs", "stride", "padding"), CONVOLUTIONS)
def test_padding_takes_a_zero_point_that_is_data(m, groups, inputs, outputs, stride, padding):
    x, w = m.floats(1, inputs, 6, 5), m.codes(U8, outputs, inputs // groups, 3, 3)
    codes, _, zero = m.DynamicQuantizeLinear(m.input(x), outputs=3)
    y = m.ConvInteger(codes, w, zero, U8(100), group=groups, strides=[stride] * 2, pads=[padding] * 4)
    codes, _, zero = by_range(x)
    expected = convolve(dequantise(codes, 1, zero), dequantise(w, 1, 100), groups, stride, padding)
    m.check(y, expected.astype(int), "convolution of 8-bit integers")


@pytest.mark.parametrize("side", [2, 7])
def test_a_filter_alone_stays_packed(m, side):
    x, w, scales, bias = m.floats(1, 10, side, side), m.codes(I8, 20, 5, 3, 3), m.scales(20), m.floats(20)
    y = m.Conv(m.input(x), m.DequantizeLinear(w, scales, axis=0), bias, group=2, pads=[1] * 4)
    expected = convolve(x, dequantise(w, scales[:, None, None, None]), 2, padding=1) + bias[:, None, None]
    plan = m.check(m.Mul(y, F32(3)), 3 * expected, "convolution with 8-bit weights by channel")
    assert kernels(plan) == ["unpacking_gemm" if side == 2 else "decoding_gemm"]


@pytest.mark.parametrize("zero", [U8(0), I8(-128)])
def test_a_residual_block_stores_only_bytes(m, zero):
    scale, x = F32(0.03), m.floats(1, 16, 6, 6)
    rounded = lambda name: m.DequantizeLinear(m.QuantizeLinear(name, scale, zero), scale, zero)  # noqa: E731
    y = shortcut = rounded(m.input(x))
    expected = first = dequantise(quantise(x, scale, zero), scale, zero)
    for _ in range(2):
        w = m.codes(I8, 16, 16, 3, 3)
        y = rounded(m.Conv(y, m.DequantizeLinear(w, F32(0.001)), pads=[1] * 4))
        expected = dequantise(quantise(convolve(expected, w * 0.001, padding=1), scale, zero), scale, zero)
    plan = m.check(rounded(m.Add(y, shortcut)), (expected + first).clip(0, 255 * scale), tolerance=1e-2)
    assert len(plan["steps"]) == 3
    assert [buffer["dtype"] for buffer in plan["buffers"] if buffer["place"] == "arena"] == ["u8", "u8"]


@pytest.mark.parametrize("requantises", [False, True])
def test_q_gemm(m, requantises):
    a, b, scales, bias = m.codes(U8, 5, 40), m.codes(I8, 13, 40), m.scales(13), m.codes(I8, 13).astype(np.int32)
    result = (F32(0.4), U8(120)) if requantises else ()
    y = m.ms_QGemm(m.input(a), F32(0.1), U8(9), b, scales, np.zeros(13, I8), bias, *result, transB=1, alpha=0.5)
    expected = 0.5 * (dequantise(a, 1, 9) @ b.T + bias) * 0.1 * scales
    m.check(y, quantise(expected, *result) if requantises else expected, "product of 8-bit integers")


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(
    ("operator", "attributes", "function"),
    [
        ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
        ("LeakyRelu", dict(alpha=0.3), lambda x: np.where(x < 0, 0.3 * x, x)),
        ("Softmax", dict(opset=13, axis=1), lambda x: softmax(x, 1)),
        ("Softmax", dict(opset=11, axis=2), lambda x: softmax(x, (2, 3))),
        ("ReduceMean", dict(axes=[1], keepdims=0), lambda x: x.mean(1)),
        ("GlobalAveragePool", {}, lambda x: x.mean((2, 3), keepdims=True)),
        ("GlobalAveragePool", dict(channels_last=1), lambda x: x.mean((1, 2), keepdims=True)),
        ("AveragePool", dict(kernel_shape=[1, 3], strides=[1, 3]), lambda x: x.reshape(2, 3, 4, 2, 3).mean(-1)),
    ],
)
def test_q_linear_functions(m, dtype, operator, attributes, function):
    x, given, result = m.codes(dtype, 2, 3, 4, 6), (F32(0.0213), dtype(40)), (F32(0.0171), dtype(11))
    y = getattr(m, f"ms_QLinear{operator}")(m.input(x), *given, *result, **attributes)
    m.check(y, quantise(function(dequantise(x, *given)), *result))


@pytest.mark.parametrize("operator", ["Add", "Mul", "Concat", "Where"])
def test_q_linear_combinations(m, operator):
    a, b = (m.codes(U8, 4, 50), F32(0.0213), U8(40)), (m.codes(U8, 4, 50), F32(0.0127), U8(200))
    x, y, result, condition = dequantise(*a), dequantise(*b), (F32(0.0371), U8(100)), m.floats(4, 50) > 0
    operands = m.input(a[0]), *a[1:], m.input(b[0]), *b[1:]
    if operator == "Concat":
        output = m.ms_QLinearConcat(*result, *operands, axis=1)
    else:
        output = getattr(m, f"ms_QLinear{operator}")(*[condition] * (operator == "Where"), *operands, *result)
    expected = {"Add": x + y, "Mul": x * y, "Concat": np.hstack([x, y]), "Where": np.where(condition, x, y)}
    m.check(output, quantise(expected[operator], *result))


def test_other_operators_refuse_four_bits(m):
    y = m.QuantizeLinear(m.input(m.floats(4)), F32(1), nibbles(np.array(0, I8)))
    with pytest.raises(Exception, match="4-bit integers can only be read by"):
        einfuse.Session(m.file(y), "cpu").run(m.feed)
