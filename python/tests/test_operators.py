"""Each operator's values and gradients, at ordinary points and at its kinks."""

import math

import pytest
import torch
from comparing import check, compiled, count, variable
from torch import nn
from torch.nn import functional as F

aten = torch.ops.aten

KINKS = torch.tensor([-800, -3, -1, -0.5, 0, 0, 0.5, 1, 1, 2.5, 3, 6, 800], dtype=torch.float64, requires_grad=True)
TIES = torch.tensor([[1, 3, 3, 0], [2, 2, 2, 2], [0, 0, 0, 0]], dtype=torch.float64, requires_grad=True)
ROW = TIES[0].detach().clone().requires_grad_()
WHOLE = torch.tensor([[7, -7, 0, 5], [-1, 12, 3, -9], [2, 2, -2, 1]])
FRACTIONS = torch.linspace(0.1, 0.9, 5, dtype=torch.float64, requires_grad=True)
NOT_FINITE = torch.tensor([1, math.inf, math.nan, -math.inf], requires_grad=True)
IDS = torch.tensor([[0, 2, 2], [1, 0, 2]])
X, Y, CUBE, IMAGE = variable(3, 4), variable(3, 4), variable(3, 4, 5), variable(2, 4, 7, 6)


def each(names, module=torch):
    functions = [getattr(module, name) for name in names.split()]
    return lambda *args: [function(*args) for function in functions]


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def batch_norm(x, weight, bias, mean, variance):
    trained = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3)
    return trained, F.batch_norm(x, None, None, training=True), F.batch_norm(x, mean.clone(), variance.clone(), weight)


def resized(x):
    """Scales that some kernels round to 1 or 2, and others do not."""
    images = [x[0], x, x.repeat(1, 1, 1, 22), x.repeat(1, 1, 1, 22).contiguous(memory_format=torch.channels_last)]
    scales = [[1.1], [1.1, 2.1], [2.1, 1], [2.1, 1]]
    linear = {3: "linear", 4: "bilinear"}
    return [
        F.interpolate(image, scale_factor=scale, mode=mode)
        for image, scale in zip(images, scales, strict=True)
        for mode in ["nearest", "nearest-exact", linear[image.dim()]]
    ]


def sampled(x, grid):
    return [
        F.grid_sample(x, grid, mode, padding, is_aligned)
        for mode in ["nearest", "bilinear", "bicubic"]
        for padding in ["zeros", "border", "reflection"]
        for is_aligned in [False, True]
    ]


# fmt: off
CASES = {
    "functions": (each("abs atan asinh cos cosh erf exp exp2 expm1 neg reciprocal sigmoid sin sinh tan tanh"), X),
    "functions on (0, 1)": (each("acos asin atanh log log2 log10 log1p rsqrt sqrt"), FRACTIONS),
    "functions of integers": (each("abs neg sign floor round trunc sin sigmoid isnan isinf bitwise_not relu"), WHOLE),
    "rounding": (each("floor ceil round trunc sign abs"), KINKS),
    "activations": (each("relu relu6 gelu silu mish elu selu celu softplus logsigmoid leaky_relu hardtanh", F), KINKS),
    "hard activations": (each("hardswish hardsigmoid", F), KINKS.detach().float().requires_grad_()),
    "activations with settings": (lambda x: [
        F.gelu(x, approximate="tanh"), F.elu(x, 0.3), F.softplus(x, 2, 5), F.threshold(x, 0.5, 9), F.prelu(x, x[3:4])
    ], KINKS),
    "clamps": (lambda x: [x.clamp(-1, 1), x.clamp_min(0), x.clamp_max(3), x.clamp(min=x.flip(0) + 0.25)], KINKS),
    "clamps by tensors": (lambda x, y: [x.clamp(min=y), x.clamp(y - 1, y), x.clamp_max(y.detach())], TIES, ROW),
    "NaN keeps its gradient": (lambda x: [x.relu(), x.maximum(x.flip(0)), x.max(0)], NOT_FINITE),
    "NaN's rank": (lambda x: [
        x.topk(2), x.topk(3, largest=False), F.pad(x, (70, 0)).topk(2), x.argmin(),
        F.max_pool1d(x.repeat(1, 2), 8, return_indices=True),
    ], NOT_FINITE),
    "subtracting tied extremes": (lambda x: [x - x.max(1, keepdim=True).values, x - x.min(0).values], TIES),
    "remainders and rounded quotients of multiples": (lambda x, y: [
        x % (y + 1), x % (-1 - y), x.div(y, rounding_mode="floor"), x.div(y, rounding_mode="trunc")
    ], TIES, ROW),
    "extremes of pairs": (lambda x: [x.maximum(x.flip(0)), x.minimum(x.new_ones(()))], KINKS),
    "arithmetic": (lambda x, y: [
        x + y, x.sub(y, alpha=3), 2 - x, x * y, x / y, x**3, 2**x, x.abs() ** y, x.abs() ** -0.5, x % y, x.fmod(y),
        x.div(y, rounding_mode="trunc"), x.addcmul(x, y, value=2), x.addcdiv(x, y), x.lerp(y, 0.3), F.glu(x),
    ], X, Y),
    "floor division": (lambda x: [x // 0.1, x // 0, x // -math.inf], KINKS.detach()),
    "integers": (lambda n: [
        n // 3, n // -2, n % 3, n.fmod(3), n / 2, n**2, n * 1.5, n & 5, n | 2, n ^ 3, n << 2, n >> 1, n.byte() + 250,
        n.div(2, rounding_mode="trunc"), n.int() + n, (n > 0) + (n < -5), (n > 0) * (n < 6), n.logical_xor(n - 2),
    ], WHOLE),
    "the ends of an integer type": (lambda n: [
        n // 10, n // -3, n % 10, n.div(7, rounding_mode="floor"), n // n.flip(0), n.byte() // 7
    ], torch.tensor([-128, -125, -7, 7, 127], dtype=torch.int8)),
    "comparisons": (lambda n, x: [n == 2, n != 2.5, n < 2.5, n <= x, n.byte() > n, x >= 0, ~(x > n)], WHOLE, X),
    "choices": (lambda x, y: [torch.where(x > y, x, 2.0), x.masked_fill(y > 0, -1), x.tril(), x.triu(-1)], X, Y),
    "not finite": (each("nan_to_num isnan isinf isposinf isneginf"), NOT_FINITE.detach()),
    "factories": (lambda x: [
        x.new_full((2,), 3), torch.ones_like(x), torch.zeros(2, 0), torch.arange(2, 11, 3), torch.arange(0, 1, 0.3),
        torch.eye(3), torch.linspace(0, 1, 5), torch.tensor([[1.5, 2], [3, 4]]), x.to(torch.int32), x.float(),
    ], X),
    "evenly spaced positions": (lambda: [
        torch.linspace(0, last, count, dtype=dtype).long()
        for last, count in [(7, 1), (9, 2), (26, 23), (30, 46), (-62, 15), (100, 31)]
        for dtype in [torch.float32, torch.int16]
    ],),
    "views": (lambda x: [y * 2 for y in (
        x.view(12, 5), x.permute(2, 0, 1), x[1].t(), x.transpose(-1, 0), x[-1, 1:-1, ::2], x[:, None].squeeze(),
        x[:1].expand(3, 4, 5), x.unfold(2, 2, 3), x.diagonal(1, 0, 2), x.diagonal(-1), x[5:], *x.unbind(1),
        *x.split(2, -1), *x.split([1, 2]),
    )], CUBE),
    "joins": (lambda x, y: [
        torch.cat([x, y.float(), torch.empty(0)], 1), torch.stack([x, y], -1), x.repeat(2, 1, 3), x.flip(0, 1),
        x.roll(1, 1), x.repeat_interleave(2, 0), x[0].diag_embed(),
    ], X, Y),
    "pads": (lambda x: [F.pad(x, (1, -2, 0, 3), value=2), *(F.pad(x, (1, 2, 2, 0), mode) for mode in (
        "reflect", "replicate", "circular"
    ))], IMAGE),
    "pads that also crop": (lambda x: [
        F.pad(x, (-4, 4, 5, -3), mode) for mode in ("reflect", "replicate")
    ], IMAGE),
    "whole reductions": (each("sum mean prod max min argmax argmin var std any all"), TIES),
    "reductions": (each("sum mean prod amax amin max min argmax logsumexp cumsum cumprod any all"), TIES, 1),
    "moments and norms": (lambda x: [
        x.std(1), torch.var_mean(x, 0, correction=0, keepdim=True), torch.std_mean(x, 1), x.norm(dim=1), x.norm(1),
        x.norm(math.inf, 0), F.normalize(x),
    ], TIES),
    "reductions of scalars": (lambda x: each("sum amax max argmin cumsum softmax log_softmax")(x, 0), variable()),
    "softmax and top k": (lambda x: [x.softmax(0), x.log_softmax(-1), x.topk(2), x.topk(1, 0, largest=False)], X),
    "embedding": (lambda x, i: [F.embedding(i, x), F.embedding(i.int(), x, padding_idx=2), F.one_hot(i, 4)], X, IDS),
    "indexing": (lambda x, i: [
        x[i - 2], x[:, i], x[i, :, i[0]], x[:, i[:, :1], i], x.index_select(1, i[0]), x[0].gather(1, i)
    ], CUBE, IDS),
    "scatters": (lambda x, y, i: [
        x.scatter(1, i[:, :2], y.detach()), x.scatter(1, i, 5.0), x.scatter_add(0, i, y[:2, :3]),
        x.index_add(0, i[0], y),
        x.index_put((i[0],), y[0], accumulate=True), x.index_copy(0, i[1], y), x.index_fill(1, i[0], y[0, 0]),
        x.scatter_reduce(0, i, y[:2, :3], "amax"),
    ], X, Y, IDS),
    "assignments": (lambda x, i: [
        written(x, (slice(None), i[1]), x[0, 0]), written(x, (i[1], slice(None), i[0]), 1), written(x, x > 0, 0.5)
    ], CUBE, IDS),
    "products": (lambda x, y, z: [
        x @ y.T, x @ y[0], x[0] @ y[1], x @ z, torch.addmm(x[:, :1], x, y.T, beta=2, alpha=3),
        F.linear(z.mT, y, x[:, 0]), x[0].outer(y[0]),
        torch.baddbmm(x[:, :1, None] / 0, z, z.mT, beta=0).detach(), torch.einsum("ab,abc->ca", x, z),
    ], X, Y, CUBE),
    "an empty batch": (lambda x, w: F.linear(x, w, w[:, 0]).sum(), variable(0, 4), X),
    "convolutions": (lambda x, w: [
        F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 2), groups=2), F.conv2d(x, w, padding="same", dilation=2, groups=2),
        F.conv_transpose2d(x, w, None, 2, 1, 1), F.conv1d(x[:, :2, 0], w[:, :, 0]), F.unfold(x, 2, padding=1),
    ], IMAGE, variable(4, 2, 3, 3)),
    "pools": (lambda x: [
        F.max_pool2d(x.round().detach() + (x - x.detach()), 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 2), F.max_pool3d(x, 2), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool3d(x, 2),
        F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
        F.adaptive_avg_pool2d(x[0], (11, 2)), F.adaptive_avg_pool3d(x, (3, 2, 4)),
        F.adaptive_max_pool1d(x[0], 1), *F.adaptive_max_pool2d(x.relu(), (3, 4), True),
        *F.adaptive_max_pool3d(x, (1, 11, 2), True),
    ], IMAGE),
    "resizing": (lambda x: [
        F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 4), mode="bilinear"), F.pixel_shuffle(x, 2),
        F.grid_sample(x, x[..., :2], align_corners=False),
    ], IMAGE),
    "resizing by nearly whole scales": (resized, IMAGE.detach().float()),
    "sampling on pixels and borders": (
        sampled, variable(1, 2, 5, 4), (torch.arange(-20, 22).double() / 8).view(1, 3, 7, 2).repeat(1, 2, 1, 1).add(
            torch.tensor([0, 0.125]).repeat_interleave(3).view(6, 1, 1)
        ).requires_grad_(),
    ),
    "norms": (lambda x, w: [
        F.layer_norm(x, [7, 6]), F.layer_norm(x.movedim(1, -1), [4], w, w * 2), F.rms_norm(x, [6]),
        F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w),
    ], IMAGE, variable(4)),
    "batch norm": (batch_norm, IMAGE, variable(4), variable(4), torch.zeros(4).double(), torch.ones(4).double()),
    "losses": (lambda x, y, classes: [
        F.cross_entropy(x, classes, ignore_index=0),
        F.cross_entropy(x, classes, y[0].detach().abs(), label_smoothing=0.1),
        F.nll_loss(x[0], classes[0], reduction="none"), F.cross_entropy(x.T[None], classes[None]), F.mse_loss(x, y),
        F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    ], X, Y, IDS[1]),
    "entropies": (lambda p: [
        torch.xlogy(p, p.flip(0)), torch.special.entr(p), F.kl_div(p.log(), p.detach().round(), reduction="sum"),
    ], FRACTIONS),
    "entropies at their limits": (lambda x: [
        torch.xlogy(x[:, None], x), torch.special.entr(x), torch.logaddexp(x[:, None], x), x.count_nonzero()
    ], torch.tensor([0, -1, 2, math.inf, -math.inf, math.nan])),
    "all pairs": (lambda x, y: [
        torch.cdist(x, y), torch.cdist(x, x, 1), torch.cdist(x, y[None], compute_mode="use_mm_for_euclid_dist"),
        F.cosine_similarity(x[:, None], y, -1), F.cosine_similarity(x, y[:, :1], eps=3), torch.logaddexp(x[:, None], x),
        (x @ y.T).fill_diagonal_(-9), (x @ y.T).diag(), x.trace(),
    ], TIES, Y),
    "losses on their margin": (lambda x, classes, labels: [
        F.multi_margin_loss(x, classes), F.multi_margin_loss(x, classes, 2, 2, x[0].detach(), reduction="none"),
        F.multi_margin_loss(x[0], classes[0], reduction="sum"), F.multilabel_margin_loss(x, labels),
        F.multilabel_margin_loss(x[0], labels[0], reduction="none"),
    ], TIES, IDS[0], torch.tensor([[0, 2, -1, 1], [-1, 0, 0, 0], [3, 3, 1, -1]])),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    check(*CASES[name])


def test_a_number_is_not_rounded_to_a_16_bit_type():
    x = torch.randn(1000).bfloat16()
    assert torch.equal(compiled(lambda x: x * 0.044715)(x), x * 0.044715)


def test_a_scalar_tensor_is_not_rounded_to_a_16_bit_type():
    def scale(x, small, count):
        return x * small, x / count, x // count[None], x.div(count, rounding_mode="trunc"), x == small, x < count

    x = torch.tensor([60000, -1000, 0], dtype=torch.float16)
    check(scale, x, torch.tensor(1e-8), torch.tensor(100_000), tolerance=0)


@pytest.mark.parametrize(("dtype", "doublings", "digits"), [(torch.float32, 127, 38), (torch.float64, 1023, 22)])
def test_logarithms_of_powers_are_whole(dtype, doublings, digits):
    for logarithm, base, powers in [(torch.log2, 2, range(-doublings, doublings)), (torch.log10, 10, range(digits))]:
        x = torch.tensor([float(base**power) for power in powers], dtype=dtype)
        assert compiled(lambda x, f: f(x))(x, logarithm).tolist() == list(powers)


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:2], i),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_position_outside_its_axis_is_an_error(name):
    for position in [-1, 3]:
        with pytest.raises(IndexError, match=f"index {position} is out of range for an axis of length 3"):
            compiled(LOOKUPS[name])(X, torch.tensor([0, position]))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod], ids=lambda f: f.__name__)
def test_dividing_an_integer_by_zero_is_an_error(divide):
    run = compiled(lambda a, b: divide(a, b))
    with pytest.raises(RuntimeError, match="divided by zero"):
        run(WHOLE, WHOLE)
    assert torch.equal(run(WHOLE, WHOLE * 2 + 1), divide(WHOLE, WHOLE * 2 + 1))


def test_blending_bytes_is_left_to_pytorch():
    image = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    check(lambda x: F.interpolate(x, (20, 7)), image)
    with pytest.warns(UserWarning, match="fixed point"):
        check(lambda x: F.interpolate(x, (20, 7), mode="bilinear"), image, options={})


def test_a_fill_that_overflows_is_left_for_pytorch_to_refuse():
    x = X.detach().half()
    check(lambda x: torch.where(x > 0, x, -1e9), x)
    with pytest.warns(UserWarning, match="overflows"), pytest.raises(RuntimeError, match="without overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9), options={})(x)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout2d(0.25)], ids=str)
def test_dropout_keeps_the_mean_and_its_mask(layer):
    x = torch.ones(50, 80, 1, 2, requires_grad=True)
    y = compiled(layer)(x)
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert y.mean().item() == pytest.approx(1, abs=0.04)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def by_hand(shift):
    def attention(q, k, v):
        scores = torch.einsum("bhid,bhjd->bhij", q, k)
        weights = (scores - shift(scores)).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    return attention


HIDES_A_ROW = torch.arange(5)[:, None] > torch.arange(7)
ATTENTIONS = {
    "shifted by amax": by_hand(lambda scores: scores.amax(-1, keepdim=True)),
    "shifted by a detached amax": by_hand(lambda scores: scores.amax(-1, keepdim=True).detach()),
    "shifted by max": by_hand(lambda scores: scores.max(-1).values.unsqueeze(-1)),
    "shifted by a detached max": by_hand(lambda scores: scores.detach().max(-1, keepdim=True).values),
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2),
    "a row with no key": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, HIDES_A_ROW),
    "a trained bias": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[..., :7]),
    "grouped heads": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_fuses_in_both_directions(name):
    plans = check(ATTENTIONS[name], variable(2, 4, 5, 8), variable(2, 4, 7, 8), variable(2, 4, 7, 8))
    assert count(plans, "attention") == 1 and count(plans, "attention_backward") >= 2


def test_the_kernels_that_pytorch_picks_on_a_gpu():
    """They need no CPU kernel, since only einfuse's runs."""
    q, k, bias = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 7, 8), torch.randn(1, 2, 5, 7)

    def on_a_gpu(q, k, bias):
        return [
            aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0],
            aten._scaled_dot_product_efficient_attention(q, k, k, None, False, is_causal=True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, k, bias, False, scale=0.3)[0],
            aten._fused_rms_norm(q, [8], k[0, 0, 0], None)[0],
        ]

    expected = [
        F.scaled_dot_product_attention(q, k, k, torch.ones(5, 7, dtype=torch.bool).tril(2)),
        F.scaled_dot_product_attention(q, k, k, is_causal=True),
        F.scaled_dot_product_attention(q, k, k, bias, scale=0.3),
        F.rms_norm(q, [8], k[0, 0, 0]),
    ]
    torch.testing.assert_close(compiled(on_a_gpu)(q, k, bias), expected)
