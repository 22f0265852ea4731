"""A cut-down text-to-speech model, which runs again on the simulator, and its parts, beside onnxruntime."""

import os

import einfuse
import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

DEVICE = os.environ.get("DEVICE_UNDER_TEST", "cpu")
HEADER = '<ir_version: 10, opset_import: ["": 18]>'

# A masked selection bends the durations, their sum is the number of frames, and a vocoder makes 8 samples of each.
VOICE = """
voice (int64[1, n] phonemes, float[1] slowness) => (float[1, 1, samples] audio, float[1, 1, n] durations)
<int64 zero = {0}, int64 one = {1}, int64 last = {2}, int64[1] front = {0}, float limit = {0.5}>
{
    embedded = Gather(table, phonemes)
    columns = Transpose<perm = [0, 2, 1]>(embedded)
    mixed = Conv<pads = [1, 1]>(columns, encoder)
    text = Relu(mixed)

    logs = Conv(text, timing)
    sizes = Abs(logs)
    inside = Less(sizes, limit)
    found = NonZero(inside)
    places = Transpose(found)
    picked = GatherND(logs, places)
    bent = Tanh(picked)
    shaped = ScatterND(logs, places, bent)
    lengths = Exp(shaped)
    slowed = Mul(lengths, slowness)
    durations = Ceil(slowed)

    whole = Cast<to = 7>(durations)
    total = ReduceSum<keepdims = 0>(whole)
    frames = Range(zero, total, one)
    ends = CumSum(whole, last)
    starts = Sub(ends, whole)
    row = Unsqueeze(frames, front)
    column = Transpose(row)
    begun = GreaterOrEqual(column, starts)
    unfinished = Less(column, ends)
    during = And(begun, unfinished)
    path = Cast<to = 1>(during)
    alignment = Transpose<perm = [0, 2, 1]>(path)
    stretched = MatMul(text, alignment)

    coarse = ConvTranspose<strides = [4], pads = [2, 2]>(stretched, first, bias)
    normal = InstanceNormalization(coarse, gain, bias)
    wave = Sin(normal)
    ripple = Mul(wave, wave)
    snake = Add(normal, ripple)
    branch = Conv<dilations = [3], pads = [6, 6]>(snake, residual, bias)
    joined = Add(branch, coarse)
    active = LeakyRelu<alpha = 0.1>(joined)
    fine = ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(active, second)
    signal = Conv<pads = [3, 3]>(fine, final)
    audio = Tanh(signal)
}
"""


def with_weights(text, **shapes):
    model, random = parser.parse_model(HEADER + text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else 1)
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    return model.SerializeToString()


def assert_agree(session, oracle, feed):
    results = session.run(feed)
    for port, expected in zip(oracle.get_outputs(), oracle.run(None, feed), strict=True):
        assert results[port.name].shape == expected.shape
        np.testing.assert_allclose(results[port.name], expected, rtol=0, atol=1e-4)


def test_a_voice_says_any_sentence_with_the_plans_of_its_first():
    model = with_weights(
        VOICE,
        table=(20, 16),
        encoder=(16, 16, 3),
        timing=(1, 16, 1),
        first=(16, 8, 8),
        bias=(8,),
        gain=(8,),
        residual=(8, 8, 5),
        second=(8, 8, 3),
        final=(1, 8, 7),
    )
    session, oracle = einfuse.Session(model, DEVICE), onnxruntime.InferenceSession(model)
    random, plans = np.random.default_rng(1), []
    for length, slowness in [(11, 1.0), (14, 2.5), (9, 1.5)]:
        feed = {"phonemes": random.integers(0, 20, (1, length)), "slowness": np.float32([slowness])}
        assert_agree(session, oracle, feed)
        plans.append(session.counters()["plans_made"])
    assert plans == plans[:1] * 3


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("taps", "strides", "dilations"),
    [([3, 3], [2, 2], [1, 1]), ([3, 2], [2, 5], [7, 3]), ([5, 4], [4, 6], [3, 4]), ([2, 7], [3, 3], [1, 1])],
)
def test_the_phases_of_a_transposed_convolution_are_interleaved(taps, strides, dilations, groups):
    node = f"ConvTranspose<strides = {strides}, dilations = {dilations}, group = {groups}, pads = [1, 0, 0, 1]>"
    model = with_weights(f"g (float[b, 16, h, w] x) => (float[b, c, i, j] y) {{ y = {node}(x, f) }}", f=(16, 3, *taps))
    feed = {"x": np.random.default_rng(1).standard_normal((2, 16, 5, 9)).astype(np.float32)}
    assert_agree(einfuse.Session(model, "cpu"), onnxruntime.InferenceSession(model), feed)


def test_a_faint_bin_does_not_cancel_to_a_phase_of_zero_over_zero():
    text = """g (float[1, n] x, float[20] window) => (float[1, frames, 11, 2] y) <int64 hop = {5}> {
        y = STFT(x, hop, window)
    }"""
    signal = np.float32(-0.09 + 1e-7 * np.random.default_rng(0).standard_normal((1, 50_000)))
    feed = {"x": signal, "window": np.float32(np.hanning(21)[:20])}
    spectrum = einfuse.Session(with_weights(text), "cpu").run(feed)["y"]
    assert spectrum.any(axis=-1).all()


@pytest.mark.parametrize(
    "node",
    [
        'Pad<mode = "reflect">(x, margins)',
        'Resize<mode = "linear">(x, "", scales)',
        "ConvTranspose<strides = [2], group = 20>(last, filters)",
        "Conv<pads = [2, 2]>(last, single)",
        "InstanceNormalization(last, gain, gain)",
    ],
)
def test_work_along_a_long_signal_in_either_layout(node):
    text = f"""g (float[b, 20, t] x) => (float[b, c, u] y)
    <int64[6] margins = {{0, 0, 3, 0, 0, 5}}, float[3] scales = {{1.0, 1.0, 3.0}}> {{
        last = Conv(x, mixer)
        y = {node}
    }}"""
    model = with_weights(text, mixer=(20, 20, 1), filters=(20, 1, 6), single=(1, 20, 5), gain=(20,))
    signal = np.cumsum(np.random.default_rng(1).standard_normal((1, 20, 700)), axis=-1) / 30
    session = einfuse.Session(model, "cpu", threads=2)
    assert_agree(session, onnxruntime.InferenceSession(model), {"x": np.float32(signal)})
