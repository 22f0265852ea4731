"""`flex_attention`, spelled out as plain code. The compiler finds in it the same kernel, and the same tiles to skip."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from . import _nodes
from ._graph import HALVES, inverse
from ._symbols import hint


def spell_out(module: fx.GraphModule) -> None:
    """Replaces each call. As in eager code, a block mask means what its `mask_mod` says, so its tables are not made."""
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            spell_out(child)
    tables: list[fx.Node] = []
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        q, k, v, score_mod, (*blocks, mask_mod), scale, _, *captures = node.args
        node.target, node.args = flex_attention, (q, k, v, scale, score_mod, mask_mod, *captures)
        tables += [each for each in blocks if isinstance(each, fx.Node)]
    if tables:
        _drop(module.graph, tables)
        module.recompile()


def _drop(graph: fx.Graph, tables: Iterable[fx.Node]) -> None:
    """Erases the work that serves only these. It sorts under `vmap`, which would keep the whole graph in PyTorch."""
    regions = _mapped_regions(graph)
    suspects = {node for node in _needed_by(tables, regions) if node.op != "placeholder"}
    kept = _needed_by((node for node in graph.nodes if node not in suspects), regions)
    # Whatever shares memory with a tensor that stays may write to it.
    memory = _nodes.memories(kept - regions.keys())
    kept |= _needed_by((node for node in suspects - regions.keys() if _nodes.memories([node]) & memory), regions)
    for node in reversed(graph.nodes):
        if node not in kept:
            graph.erase_node(node)


def _mapped_regions(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node under `vmap`, all those of the outermost one. They stay or go together."""
    regions: dict[fx.Node, list[fx.Node]] = {}
    region: list[fx.Node] = []
    depth = 0
    for node in graph.nodes:
        step = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(_nodes.name(node), 0)
        if depth or step or _nodes.name(node) == "lazy_load_decompositions":
            region.append(node)
            regions[node] = region
        depth += step
        if step and not depth:
            region = []
    return regions


def _needed_by(roots: Iterable[fx.Node], regions: Mapping[fx.Node, list[fx.Node]]) -> set[fx.Node]:
    needed, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [*node.all_input_nodes, *regions.get(node, [])]
    return needed


class _ScalarIndices(TorchFunctionMode):
    """Makes `table[i]` a lookup. Python's indexing would ask for the value of a tensor that has no axes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(index, Tensor | int | torch.SymInt) for index in indices):
                for axis, index in reversed(list(enumerate(indices))):
                    table = table if isinstance(index, Tensor) else table.select(axis, index)
                looked_up = [index for index in indices if isinstance(index, Tensor)]
                return torch.ops.aten.index(table, looked_up) if looked_up else table
        return function(*args, **(kwargs or {}))


def _everywhere(modifier: Callable[..., Any], like: Tensor, scores: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    """Applies a function of any score, and of its batch, head, query and key, at each point of `like`."""

    def at_one_point(*arguments: Tensor) -> Any:
        return modifier(*arguments, *captured)

    mapped = at_one_point
    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * len(scores), *(0 if other == axis else None for other in range(4))))
    with _ScalarIndices():
        return mapped(*scores, *(torch.arange(length, device=like.device) for length in like.shape))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and greatest score in units of ln 2."""
    group = query.shape[1] // key.shape[1]
    key, value = (x.to(query.dtype).unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    product = query @ key.mT
    scores = (product.float() if product.dtype in HALVES else product) * scale
    is_visible = _everywhere(mask_mod, scores, [], mask_captures)
    scores = torch.where(
        is_visible, _everywhere(score_mod, scores, [scores], score_captures).to(scores.dtype), -math.inf
    )
    output = torch._safe_softmax(scores, -1).to(product.dtype) @ value

    # The output lies in memory as the queries do, but always with its width innermost.
    order = [*sorted(range(3), key=lambda axis: -hint(query.stride(axis))), 3]
    output = output.permute(order).contiguous().permute(inverse(order))
    return output, scores.logsumexp(-1) / math.log(2), scores.detach().amax(-1) / math.log(2)
