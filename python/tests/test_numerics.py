"""Masked rows, NaNs and the rounding of 16-bit floats."""

import contextlib
import math

import pytest
import torch
from comparing import check, count
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

HALVES = [torch.float16, torch.bfloat16]


def operands():
    """Query 1 sees no key."""
    visible = torch.ones(6, 7, dtype=torch.bool).tril()
    visible[1] = False
    return [torch.randn(2, 1, length, 8, requires_grad=True) for length in (6, 7, 7)], visible


def bias(visible):
    return torch.where(visible, 0, -math.inf)


def fused(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible)


def by_maximum(q, k, v, visible):
    scores = q @ k.mT + bias(visible)
    has_key = scores.amax(-1, keepdim=True) != -math.inf
    return scores.where(has_key, 0).softmax(-1).where(has_key, 0) @ v


def by_all(q, k, v, visible):
    scores = (q @ k.mT).masked_fill(~visible, -math.inf)
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0) @ v


def by_any(q, k, v, visible):
    scores = (q @ k.mT).masked_fill(~visible, -math.inf)
    return scores.softmax(-1).where((scores != -math.inf).any(-1, keepdim=True), 0) @ v


def by_mask(q, k, v, visible):
    scores = (q @ k.mT).masked_fill(~visible, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True)).where(visible, 0) @ v


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("attend", [fused, "math", by_maximum, by_all, by_any, by_mask])
def test_only_a_row_with_no_key_is_cleared(attend, has_gradients):
    (q, k, v), visible = operands()
    backend = sdpa_kernel(SDPBackend.MATH) if attend == "math" else contextlib.nullcontext()
    attend = fused if attend == "math" else attend
    with backend, torch.set_grad_enabled(has_gradients):
        plans = check(attend, q, k, v, visible, tolerance=1e-4)
        assert (count(plans, "attention"), count(plans, "matmul")) == (1, 0)
        assert (count(plans, "attention_backward") >= 2) == has_gradients

        q.detach()[1, 0, 4, 2] = math.nan
        result = torch.compile(attend, backend="einfuse")(q, k, v, visible)
    assert result.isnan().any(-1).nonzero().tolist() == [[1, 0, 4]] and not result[:, :, 1].any()
    if has_gradients:
        for gradient in torch.autograd.grad(result.sum(), [q, k, v]):
            assert gradient[0].isfinite().all() and gradient[1, 0, 4].isnan().all()


def test_a_guard_against_nan_clears_every_nan_row():
    def attend(q, k, v, visible):
        return (q @ k.mT + bias(visible)).softmax(-1).nan_to_num() @ v

    (q, k, v), visible = operands()
    q.detach()[1, 0, 4, 2] = math.nan
    with torch.no_grad():
        assert count(check(attend, q, k, v, visible), "attention") == 1


def test_a_guard_on_the_columns_is_not_one_on_the_rows():
    def attend(q, v, visible):
        scores = q @ q.mT + bias(visible)
        return scores.softmax(-1).masked_fill(scores.amax(-2).unsqueeze(-1) == -math.inf, 0) @ v

    check(attend, torch.randn(6, 8), torch.randn(6, 8), torch.arange(6).expand(6, 6) < 4)


def test_an_unfused_empty_row_passes_no_gradient():
    scores = torch.tensor([[1, -math.inf, 2], [-math.inf] * 3, [0, math.nan, 1]], requires_grad=True)
    check(lambda x: torch.ops.aten._safe_softmax(x * 2, -1), scores)


def test_a_factor_of_zero_and_a_choice_stay_apart():
    x, keep = torch.tensor([1, math.nan, math.inf, 2]), torch.tensor([True, False, False, False])
    check(lambda x, keep: (x.exp() * keep, x.exp().where(keep, 0)), x, keep)


def test_scores_are_compared_with_a_threshold_that_rounds_as_they_do():
    def best_only(q, k, v):
        scores = q @ k.mT / 3
        return scores.masked_fill(scores < scores.topk(2).values[..., 1:], -math.inf).softmax(-1) @ v

    def with_best(q, k, v):
        scores = q @ k.mT / 3 / 7
        return scores.softmax(-1) @ v, scores.argmax(-1)

    for attend in [best_only, with_best]:
        check(attend, *torch.randn(3, 2, 40, 24), tolerance=1e-4)


def compensated(total, term):
    lost = torch.zeros_like(total)
    for _ in range(80):
        due = term + lost
        moved = total + due
        total, lost = moved, due - (moved - total)
    return total


TELLING = {
    "an output that is read": lambda a, b: (a + b, (a + b) - a),
    "through a view": lambda a, b: ((a + b).T, (a + b) - a),
    "through a choice": lambda a, b: ((a + b).relu(), (a + b) - a),
    "through a join": lambda a, b: (torch.cat([a + b, b]), (a + b) - a),
    "beside the same sum in f32": lambda a, b: (a + b, a.float() + b.float() - (a + b).float()),
    "widened": lambda a, b: (a * b).float(),
    "down and up": lambda a, b: (a.float() * b.float()).to(a.dtype).float() * 3,
    "equal": lambda a, b: a + b / 512 == a,
    "ordered": lambda a, b: a * b / b > a,
    "overflow": lambda a, b: ((a * 256) * (b * 256)).float().isinf(),
    "overflow on the way": lambda a, b: ((a * 256) * (b * 256) / 256).isfinite(),
    "overflow of a constant": lambda a, b: (a < torch.full_like(a, 300) * 300, (a.new_full([], 300) * 300).isinf()),
    "a constant": lambda a, b: a.new_full([], 3) / 7 == a.clamp(3 / 7, 3 / 7),
    "underflow": lambda a, b: ((a / 8192) * (b / 8192)).bool(),
    "whole": lambda a, b: ((a * 100).floor(), (b * 255 + 0.5).long(), (a * b * 90.3).round()),
    "remainder": lambda a, b: (a * b).fmod(0.125),
    "position of the maximum": lambda a, b: (a / 256 + 1).argmax(-1),
    "less the maximum": lambda a, b: ((a * b).amax(-1), a * b - (a * b).amax(-1, keepdim=True)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", TELLING)
def test_a_half_is_rounded_where_the_program_can_tell(name, dtype):
    check(TELLING[name], *torch.randn(2, 9, 20).to(dtype), tolerance=0)


def test_a_guard_sees_a_product_overflow():
    x = torch.tensor([[200, 200], [1, 2]], dtype=torch.float16)
    check(lambda x, w: ((x @ w.T).nan_to_num(), (x * w * 1.5).sum(-1).isinf()), x, x.clone(), tolerance=0)


def test_a_sum_stays_compensated_from_one_step_to_the_next():
    total, term = torch.ones(4, dtype=torch.bfloat16), torch.full([4], 2**-9 * 0.7, dtype=torch.bfloat16)
    assert count(check(compensated, total, term, tolerance=2**-9), "pointwise") > 1


@pytest.mark.parametrize("dtype", HALVES)
def test_the_backward_pass_finds_the_maxima_that_the_forward_pass_did(dtype):
    def greatest(a, b, index):
        return (a * b + a).amax(-1), a.scatter_reduce(1, index, a * b + b, "amax")

    a, b = (torch.randn(5, 12, dtype=dtype, requires_grad=True) for _ in range(2))
    check(greatest, a, b, torch.randint(3, [5, 12]), tolerance=5e-2)


def test_regrouped_factors_stay_in_range():
    a, c = torch.full([4, 1, 8], 300.0).half(), torch.full([1, 5, 8], 2.0**-10).half()
    check(lambda a, b, c: (a * c * b).sum(-1), a, a.clone(), c)
