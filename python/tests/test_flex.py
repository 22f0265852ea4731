"""`flex_attention` is the same kernel as the plain code that it stands for."""

import pytest
import torch
from comparing import check, compiled, count, variable
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

QUERIES, KEYS = 24, 40
DOCUMENTS = torch.arange(KEYS) // 7


@pytest.fixture(autouse=True)
def gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them at the door for want of a kernel of its own, though its eager code computes them."""
    monkeypatch.setattr(flex, "_validate_device", lambda query, key, value: None)


def operands(heads=4, **options):
    return variable(2, 4, QUERIES, 8, **options), *(variable(2, heads, KEYS, n, **options) for n in (8, 16))


def blocks(mask_mod):
    return create_block_mask(mask_mod, 2, None, QUERIES, KEYS, device="cpu", BLOCK_SIZE=8)


def is_one_kernel_each_way(plans):
    kernels = [count(plans, kind) for kind in ("attention", "matmul", "head_matmul")]
    return kernels == [1, 0, 0] and count(plans, "attention_backward") in (2, 3)


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (j <= i) & (i - j < 5),
        lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) | (j < b),
        lambda b, h, i, j: (i % 3 > 0) & (j <= i),
    ],
    ids=["window", "documents", "hidden rows"],
)
def test_masks_with_the_log_sum_exp(mask_mod):
    mask = blocks(mask_mod)

    def attend(q, k, v):
        output, statistics = flex_attention(
            q, k, v, block_mask=mask, scale=0.3, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return output, statistics.lse

    assert is_one_kernel_each_way(check(attend, *operands(heads=2)))


@pytest.mark.parametrize(
    ("shape", "modify"),
    [
        ([4], lambda x, s, b, h, i, j: 5 * torch.tanh(s / 5) + x[h] * (j - i)),
        ([4, QUERIES, KEYS], lambda x, s, b, h, i, j: s + x[h, i, j]),
        ([2, 9], lambda x, s, b, h, i, j: s * x[1, 0] + x[b, (i - j).clamp(-4, 4)]),
    ],
    ids=["slopes", "matrix", "table"],
)
def test_captured_tensors_get_gradients(shape, modify):
    def attend(q, k, v, x):
        return flex_attention(q, k, v, lambda *point: modify(x, *point))

    assert is_one_kernel_each_way(check(attend, *operands(), variable(*shape)))


def test_a_block_mask_means_what_its_function_says():
    tables = blocks(lambda b, h, i, j: j < 8)
    mask = BlockMask.from_kv_blocks(
        tables.full_kv_num_blocks, tables.full_kv_indices, BLOCK_SIZE=8, mask_mod=lambda b, h, i, j: j <= i
    )
    check(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), *operands())


def test_a_block_mask_may_be_made_within_the_graph():
    def attend(q, k, v, documents):
        documents = documents.add_(1) // 2
        return flex_attention(q, k, v, block_mask=blocks(lambda b, h, i, j: documents[i] == documents[j]))

    assert is_one_kernel_each_way(check(attend, *operands(), DOCUMENTS))


def test_lengths_layouts_and_autocast():
    def attend(q, k):
        with torch.autocast("cpu"):
            return flex_attention(q.transpose(1, 2), k, k, lambda s, b, h, i, j: s.where(j <= i, -torch.inf))

    run = compiled(attend, dynamic=True)
    for length in (20, 33):
        q, k = torch.randn(2, length, 4, 8), torch.randn(2, 4, length + 3, 8)
        torch.testing.assert_close(run(q, k), attend(q, k), atol=3e-2, rtol=3e-2, check_stride=True)


def test_a_modifier_that_einfuse_lacks_leaves_the_call_to_pytorch():
    def attend(q, k, v):
        return flex_attention(q + 1, k, v, lambda s, b, h, i, j: s + torch.lgamma(j + 1.0) / 50) * 2

    with pytest.warns(UserWarning, match=r"`flex_attention` \(aten.lgamma\) stays in PyTorch"):
        check(attend, *operands(), options={})
