"""Functions to trace in place of those that PyTorch expands, for fake tensors, into something unlike eager code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import _reduction
from torch.nn import functional as F


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Each class is looked up, which refuses one out of range."""
    if num_classes <= 0 or tensor.dtype != torch.int64:
        return F.one_hot(tensor, num_classes)
    classes = torch.arange(num_classes, device=tensor.device)
    return (classes.index_select(0, tensor.flatten()).view(*tensor.shape, 1) == classes).long()


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Tensor:
    """When it is idle, eager code returns the input itself, and its expansion a copy. ATen calls the switch `train`."""
    return F.dropout(input, p, True, inplace) if training and train and p != 0 else input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Eager code has no fused kernel for dropout on the CPU, and its expansion widens 16-bit operands to `float32`."""
    operands = [query, key, value, attn_mask]
    is_cast = torch.is_autocast_enabled("cpu") and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cpu") if is_cast else query.dtype
    is_by_head = query.dim() == key.dim() == value.dim() == 4 and all(
        statically_known_true(x.shape[0] == query.shape[0]) and statically_known_true(query.shape[1] % x.shape[1] == 0)
        for x in (key, value)
    )
    if not (query.is_cpu and dropout_p and dtype.itemsize == 2 and is_by_head):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    operands = [x.to(dtype) if is_cast and x is not None and x.is_floating_point() else x for x in operands]
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    return fused(*operands, True, dropout_p, is_causal, scale=options.get("scale"))[0].contiguous()


def _with_our_attention(function: Any) -> Callable[..., Any]:
    """A copy of a function that calls attention itself, out of Dynamo's sight."""
    names = function.__globals__ | {"scaled_dot_product_attention": _attention}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Eager code broadcasts before it normalises, which would hide the product in a matrix of all pairs."""
    shape, dtype = torch.broadcast_shapes(x1.shape, x2.shape), torch.result_type(x1, x2)

    def unit(x: Tensor) -> Tensor:
        lengths = [length if axis == dim % len(shape) else -1 for axis, length in enumerate(shape)]
        x = x[(None,) * (len(shape) - x.dim())].to(dtype).expand(lengths)
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        # A norm that is raised to `eps` keeps its gradient.
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    return (unit(x1) * unit(x2)).sum(dim)


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """As a mask, which a kernel can apply to scores that it never stores."""
    if x.dim() != 2 or wrap:
        return x.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


def _rounded_factors(image: Tensor, lengths: Sequence[int], mode: str) -> tuple[int, ...]:
    """If an axis grows by one of these, the kernel that eager code picks ignores the scale that was asked for."""
    if mode in ("linear", "bilinear", "trilinear"):
        return (1,) if image.is_cpu or image.shape[2:] == tuple(lengths) else ()
    if mode != "nearest":
        return ()
    if not image.is_cpu:
        return (1,) if len(lengths) == 2 else ()
    is_by_channel = suggest_memory_format(image) != torch.contiguous_format and image.shape[1] > 3
    return (1, 2) if is_by_channel or (len(lengths) == 2 and sum(lengths) <= 128) else ()


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    given = input.shape[2:]
    scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(given)
    if scale_factor is not None and not antialias and any(scale % 1 for scale in scales):
        lengths = [torch.sym_int(length * scale) for length, scale in zip(given, scales, strict=True)]
        factors = _rounded_factors(input, lengths, mode)
        scale_factor = [
            next((float(factor) for factor in factors if new == old * factor), scale)
            for old, new, scale in zip(given, lengths, scales, strict=True)
        ]
    return F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


def blends_bytes(function: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
    """Eager code interpolates `uint8` in fixed point, which its expansion misses by one here and there."""
    if function is not F.interpolate or result.dtype != torch.uint8:
        return False
    return (args[3] if args[3:] else kwargs.get("mode")) in ("bilinear", "bicubic")


def _hinge(shortfall: Tensor, is_rival: Tensor) -> Tensor:
    """Eager code counts only a positive shortfall, so 0 passes no gradient, and NaN is passed over."""
    return shortfall.where(is_rival & (shortfall > 0), 0)


def _reduced(losses: Tensor, size_average: bool | None, reduce: bool | None, reduction: str) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce, emit_warning=False)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    is_rival = torch.arange(scores.shape[1], device=scores.device) != labels
    losses = _hinge(margin - scores.gather(1, labels) + scores, is_rival).pow(p).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).index_select(0, labels[:, 0])
    return _reduced(losses.reshape(target.shape), size_average, reduce, reduction)


def _multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    scores, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    # A row's labels end at its first -1.
    is_label = (labels == -1).cumsum(1) == 0
    is_named = is_label[:, :, None] & (labels[:, :, None] == torch.arange(scores.shape[1], device=scores.device))
    chosen = scores.gather(1, labels.where(labels != -1, 0))
    hinges = _hinge(1 - chosen[:, :, None] + scores[:, None], is_label[:, :, None] & ~is_named.any(1, keepdim=True))
    return _reduced(hinges.mean(2).sum(1).reshape(input.shape[:-1]), size_average, reduce, reduction)


class _GroupedProduct(torch.autograd.Function):
    """Saves what transformers' own `Function` does. That one hides from the trace which operands need gradients."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, offs: Tensor, has_gradients: bool) -> Any:
        context.save_for_backward(input, weight)
        with (
            torch.set_grad_enabled(has_gradients),
            torch.autograd.forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return torch.ops.transformers.grouped_mm_fallback(input, weight, offs)


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    return _GroupedProduct.apply(input, weight, offs, torch.is_grad_enabled())


# By function, or by the name of a method or of a library's own operator.
SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([F.dropout, torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default], _dropout),
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _with_our_attention(F.multi_head_attention_forward),
    F.cosine_similarity: _cosine_similarity,
    "fill_diagonal_": _fill_diagonal,
    F.one_hot: _one_hot,
    **dict.fromkeys(["transformers.grouped_mm_fallback", "transformers.grouped_mm_fallback.default"], _grouped_mm),
    F.interpolate: _interpolate,
    F.multi_margin_loss: _multi_margin_loss,
    F.multilabel_margin_loss: _multilabel_margin_loss,
}
