"""PyTorch's fused attention and encoder kernels, spelled out. The compiler recognises them as any other spelling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from .._graph import Length, Number, Value
from .elementwise import dropout
from .reductions import fold
from .table import Call, Results, spells, with_axis


def attend(
    q: Value, k: Value, v: Value, mask: Value | None, dropout_p: Number, diagonal: Length | None, scale: Number | None
) -> Value:
    """Operands are `[batch, head, position, width]`. With a diagonal, query i sees the keys up to i + diagonal."""
    (_, heads, queries, depth), keys = q.shape, k.shape[2]
    scores = q.op("MatMul", _repeated(k, heads).permute([0, 1, 3, 2])).widen()
    scores = scores * (1 / scores.coerce(depth).op("Sqrt") if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if diagonal is not None:
        last = q.graph.arange(queries).reshape([queries, 1]) + diagonal
        scores = scores.where(q.graph.arange(keys) <= last, -math.inf)
    leaves_a_key = mask is None and (diagonal is None or statically_known_true(diagonal >= 0))
    probabilities = scores.op("Softmax", axis=-1) if leaves_a_key else _softmax_or_zeros(scores, -1)
    return dropout(probabilities, dropout_p).to(v.dtype).op("MatMul", _repeated(v, heads))


@spells("_safe_softmax")
def _safe_softmax(c: Call, x: Value, dim: int, dtype: object = None) -> Value:
    return _softmax_or_zeros(with_axis(c.value(x)), dim).reshape(c.shape)


def _softmax_or_zeros(scores: Value, axis: int) -> Value:
    """Zeros for a row of -inf. Replacing such scores first keeps NaN out of the gradients."""
    is_empty = fold(scores, "ReduceMax", [axis]).equals(-math.inf)
    return scores.unless(is_empty, 0).op("Softmax", axis=axis).unless(is_empty, 0)


def _repeated(x: Value, heads: Length) -> Value:
    batch, own, *rest = x.shape
    if own == heads:
        return x
    return x.reshape([batch, own, 1, *rest]).expand([batch, own, heads // own, *rest]).reshape([batch, heads, *rest])


@spells("_scaled_dot_product_flash_attention_for_cpu")
def _flash_on_cpu(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: Number = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Number | None = None,
) -> Results:
    return [attend(q, k, v, attn_mask, dropout_p, 0 if is_causal else None, scale)]


@spells("_scaled_dot_product_flash_attention.default")
def _flash(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: Number = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: Number | None = None,
) -> Results:
    # This one lines the last query up with the last key.
    return [attend(q, k, v, None, dropout_p, k.shape[2] - q.shape[2] if is_causal else None, scale)]


@spells("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _with_bias(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: Number = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: Number | None = None,
) -> Results:
    return [attend(q, k, v, bias, dropout_p, 0 if is_causal else None, scale)]


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Tensor]:
    parts = zip([query, key, value], qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, [heads, -1]).transpose(1, 2) for part in parts)
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        # Type 1 has a row for each sequence. Even a mask of floats only says what is hidden.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return [output, weights.mean(1) if average_weights else weights] if need_weights else [output]


def _encoder_layer(x: Tensor, width: int, heads: int, *settings: Any) -> Tensor:
    projections, (uses_gelu, norms_first, eps), norms, layers = (
        settings[:4],
        settings[4:7],
        settings[7:11],
        settings[11:15],
    )
    mask, mask_type = (*settings[15:], None, None)[:2]

    def attention(x: Tensor) -> Tensor:
        arguments: list[Any] = [x, x, x, width, heads, *projections, mask, False, False, mask_type]
        return _multi_head_attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *layers[:2])), *layers[2:])

    for block, norm in [(attention, norms[:2]), (feed_forward, norms[2:])]:
        x = (
            x + block(F.layer_norm(x, [width], *norm, eps))
            if norms_first
            else F.layer_norm(x + block(x), [width], *norm, eps)
        )
    return x


# The kernels that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
