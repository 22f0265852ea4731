"""Cut-down quantised models on the simulator, against the CPU. The arguments are the decoder's precisions."""

import sys
from pathlib import Path

import einfuse
import numpy as np
import onnx
from driver import count

sys.path.append(str(Path(__file__).parents[1]))

from test_quantised import F32, I8, U8, Model, pack

LAYERS, HIDDEN, INNER, WORDS, HEADS, SHARED, WIDTH, PAST = 2, 512, 768, 1024, 8, 2, 64, 150


def counts():
    return np.array([count(name) for name in ("launches", "global_bytes_read", "mma")])


def sessions(m, outputs, open_axes, precision):
    """For the simulator, and for the CPU with nothing rounded. Only the `open_axes` of some inputs may change."""
    model = onnx.load_from_string(m.file(outputs[0]))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs[1:]))
    model.graph.ClearField("input")
    for name, x in m.feed.items():
        shape = ["past" if open_axes.get(name) == axis else length for axis, length in enumerate(x.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    file = model.SerializeToString()
    return einfuse.Session(file, "cuda", precision=precision), einfuse.Session(file, "cpu", precision="f32")


def assert_close(actual, expected, tolerance):
    error = np.linalg.norm(np.asarray(actual, F32) - expected) / np.linalg.norm(expected.astype(F32))
    assert error <= tolerance, error


def table(m, columns, depth):
    return pack(m.codes(U8, columns, depth // 32, 32, bits=4), 4), m.scales(columns, depth // 32) / 2


def project(m, x, columns, depth, weight=None):
    return m.ms_MatMulNBits(x, *weight or table(m, columns, depth), K=depth, N=columns, bits=4, block_size=32)


def decode(precision):
    """A language model in 4 bits, spelled as onnxruntime's builder spells one."""
    m = Model()
    ids, last, total = map(m.input, [np.array([[3]]), np.int32([PAST]), np.array(PAST + 1, np.int32)])
    turns = m.floats(PAST + 8, WIDTH // 2)
    codes, scales = words = table(m, WORDS, HIDDEN)
    x = m.ms_GatherBlockQuantized(codes.reshape(WORDS, -1), ids, scales, bits=4, block_size=32)
    normed, pairs = m.SimplifiedLayerNormalization(x, 1 + m.floats(HIDDEN) / 8), {}

    def add_and_norm(x, update):
        normed, _, _, x = m.ms_SkipSimplifiedLayerNormalization(x, update, 1 + m.floats(HIDDEN) / 8, outputs=4)
        m.nodes[-1].output[1:3] = ["", ""]
        return x, normed

    for _ in range(LAYERS):
        past = [m.input(m.floats(1, SHARED, PAST, WIDTH)) for _ in "kv"]
        operands = project(m, normed, (HEADS + 2 * SHARED) * WIDTH, HIDDEN), None, None, *past, last, total
        attended, *present = m.ms_GroupQueryAttention(
            *operands, np.cos(turns), np.sin(turns), outputs=3, num_heads=HEADS, kv_num_heads=SHARED, do_rotary=1
        )
        pairs |= zip(past, present, strict=True)
        x, normed = add_and_norm(x, project(m, attended, HIDDEN, HIDDEN))
        gate, up = (project(m, normed, INNER, HIDDEN) for _ in range(2))
        x, normed = add_and_norm(x, project(m, m.Mul(m.Mul(gate, m.Sigmoid(gate)), up), HIDDEN, INNER))
    logits = project(m, normed, WORDS, HIDDEN, words)

    gpu, cpu = sessions(m, [logits, *pairs.values()], dict.fromkeys(pairs, 2), precision)
    states = [session.state(pairs, {name: m.feed[name] for name in pairs}) for session in (gpu, cpu)]
    for length in range(PAST + 1, PAST + 4):
        feed = {ids: np.array([[length]]), last: np.int32([length - 1]), total: np.array(length, np.int32)}
        before = counts()
        actual = np.asarray(gpu.run(feed, state=states[0])[logits])
        launches, read, _ = counts() - before
        assert_close(
            actual, cpu.run(feed, state=states[1])[logits], {"bf16": 4e-2, "f16": 5e-3, "f32": 2e-5}[precision]
        )

    in_a_layer = ((2 * HEADS + 2 * SHARED) * WIDTH + 3 * INNER) * HIDDEN
    needed = (LAYERS * in_a_layer + WORDS * HIDDEN) // 32 * 20 + sum(m.feed[name].nbytes for name in pairs)
    print(f"a token in {precision} takes {launches} launches, and reads {read / needed:.3f} times what it must")
    assert launches <= 6 * LAYERS + 6 and read <= 1.15 * needed


def classify():
    """Static 8-bit convolutions with a shortcut, a dynamically quantised product, and a 4-bit one with many rows."""
    m, scale, zero = Model(), F32(0.03), U8(120)

    def rounded(x):
        return m.DequantizeLinear(m.QuantizeLinear(x, scale, zero), scale, zero)

    def convolve(x, inputs, outputs, **attributes):
        filters = m.DequantizeLinear(m.codes(I8, outputs, inputs, 3, 3), m.scales(outputs) / 16, axis=0)
        return m.Conv(x, filters, pads=[1] * 4, **attributes)

    x = rounded(m.Relu(convolve(rounded(m.input(m.floats(1, 3, 12, 12))), 3, 32, strides=[2, 2])))
    x = rounded(m.Add(convolve(rounded(convolve(x, 1, 32, group=32)), 32, 32), x))
    codes, step, middle = m.DynamicQuantizeLinear(m.Transpose(m.Reshape(x, np.array([32, 36]))), outputs=3)
    sums = m.MatMulInteger(codes, m.codes(I8, 32, 64), middle, m.codes(I8, 64, bits=3))
    y = project(m, m.Mul(m.Cast(sums, to=onnx.TensorProto.FLOAT), m.Mul(step, m.scales(64))), 24, 64)

    gpu, cpu = sessions(m, [y], {}, None)
    before = counts()
    # A value within rounding of a half may go either way.
    assert_close(gpu.run(m.feed)[y], cpu.run(m.feed)[y], 5e-3)
    precisions = [step.get("precision") for step in gpu.plan()["steps"] if step["kind"] == "conv"]
    assert precisions == ["i8"] * 3 and (counts() - before)[2] > 0, precisions


classify()
for precision in sys.argv[1:]:
    decode(precision)
