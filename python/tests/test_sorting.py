"""Sorting against PyTorch, and the ONNX operators that select by value against onnxruntime."""

import math

import numpy as np
import pytest
import torch
from comparing import check, compiled, count, new_plans, variable
from test_onnx_operators import F32, I64, Fed, Node

EDGES = torch.tensor([[0.0, math.nan, -0.0, math.inf, 2, 0], [2, -math.inf, 2, -math.inf, 1, -math.inf]])


@pytest.fixture
def random():
    return np.random.default_rng(0)


def sorts(x):
    return [x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.T.argsort(dim=0, stable=True)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_a_sort_is_stable(dtype):
    x = EDGES if dtype.is_floating_point else EDGES.nan_to_num(3, 9, -9)
    check(sorts, x.to(dtype).requires_grad_(dtype.is_floating_point))


def test_elements_at_given_ranks():
    def ranked(x):
        return [x.msort(), x.kthvalue(3), x.kthvalue(1, 0, True), x.median(1), x.median(), x[0, 0].sort(), x.topk(0)]

    check(ranked, variable(4, 6))


def test_medians_of_ties_and_nans():
    def medians(x):
        return [x.median(1), x.nanmedian(1), x[1].median(), x.nanmedian(), x.median(), x[:, 1:2].nanmedian(1)]

    check(medians, EDGES.clone().requires_grad_())


def test_one_plan_serves_every_length_and_k():
    run = compiled(lambda x, k: x.topk(k), dynamic=True)
    with new_plans() as plans:
        for n, k in [(50, 3), (9000, 7), (700, 700), (20, 2)]:
            x = torch.randn(4, n, dtype=torch.float64)
            torch.testing.assert_close(tuple(run(x, k)), tuple(x.topk(k)))
    assert len(plans) == count(plans, "sort") == 1


def test_a_choice_of_one_needs_no_sort():
    assert count(check(lambda x: [x.topk(1), x.topk(1, largest=False)], variable(3, 9)), "sort") == 0


@pytest.mark.parametrize(("axis", "length"), [(None, 6000), (None, 9), (0, 100), (-1, 2), (1, 25)])
def test_compress(random, axis, length):
    x = random.standard_normal((100, 20, 3)).astype(F32)
    for share in (0, 0.3, 1):
        Node("Compress", Fed(x), Fed(random.random(length) < share), axis=axis).matches_onnxruntime()


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((90, 70), None), ((1,), 0), ((300, 5), 0), ((2, 40, 3), -2)])
def test_unique(random, shape, axis, is_sorted):
    x = random.integers(-1, 50 if axis is None else 1, shape).astype(F32)
    Node("Unique", Fed(x), outputs=4, axis=axis, sorted=is_sorted).matches_onnxruntime()


def test_unique_joins_nans_and_zeros():
    values, *others = Node("Unique", Fed(F32([math.nan, 0, 1, -0.0, math.nan])), outputs=4).run()
    np.testing.assert_array_equal(values, [0, 1, math.nan])
    assert [each.tolist() for each in others] == [[1, 2, 0], [2, 0, 1, 0, 2], [2, 1, 2]]


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", [(), (0, 0.5), (9,), (2**63 - 1, 0.3), (40, 0.5, 0.6), (5, 0.5, 2.0)], ids=str)
def test_non_max_suppression(random, centred, limits):
    boxes = (random.random((2, 700, 4)) * 20).astype(F32)
    scores = random.random((2, 3, 700)).round(2).astype(F32)
    limits = [dtype([limit]) for dtype, limit in zip([I64, F32, F32], limits, strict=False)]
    for given in (limits, map(Fed, limits)):
        Node("NonMaxSuppression", Fed(boxes), Fed(scores), *given, center_point_box=centred).matches_onnxruntime()


def test_selecting_from_nothing():
    boxes, scores, none = np.zeros((1, 0, 4), F32), np.zeros((1, 2, 0), F32), np.zeros(0, I64)
    Node("NonMaxSuppression", Fed(boxes), Fed(scores), I64([5])).gives(none.reshape(0, 3))
    Node("NonZero", Fed(scores)).gives(none.reshape(3, 0))
    Node("Unique", Fed(scores), outputs=4).gives(*[none] * 4)


def test_an_overlap_past_one_is_refused():
    with pytest.raises(ValueError, match="must be from 0 to 1"):
        Node("NonMaxSuppression", Fed(np.ones((1, 2, 4), F32)), Fed(np.ones((1, 1, 2), F32)), I64([5]), F32([2])).run()
