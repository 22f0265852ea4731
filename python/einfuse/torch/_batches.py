"""Backward passes under `vmap`, as `jacobian(vectorize=True)` and `is_grads_batched` make them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]

_functorch: Any = torch._C._functorch
# Autograd itself still uses an older `vmap`, which has at most this many levels.
_OLDER_LEVELS = 64


def for_each_in_batch(run: Callable[..., Tensors], gradients: Tensors) -> Tensors:
    """Calls `run` on plain tensors, once for each element of any batch that the gradients are part of."""
    if batched := list(filter(_functorch.is_batchedtensor, gradients)):
        level = max(map(_functorch.maybe_get_level, batched))
        parts = (_functorch._unwrap_batched(x, level) for x in batched)
        size = next(x.shape[axis] for x, axis in parts if axis is not None)
        remove, add = _functorch._remove_batch_dim, _functorch._add_batch_dim
    elif batched := list(filter(_functorch.is_legacy_batchedtensor, gradients)):
        remove, add = torch._remove_batch_dim, torch._add_batch_dim
        # A tensor that lacks a level gets a batch of the size that is asked for.
        sizes = ((level, len(remove(batched[0], level, 0, 0))) for level in range(1, _OLDER_LEVELS))
        level, size = next((level, size) for level, size in sizes if size)
    else:
        return run(*gradients)
    stacks = [remove(x, level, size, 0) for x in gradients]
    results = [for_each_in_batch(run, [stack[n] for stack in stacks]) for n in range(size)]
    return [add(torch.stack(parts), 0, level) for parts in zip(*results, strict=True)]
