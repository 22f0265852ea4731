"""Writes a finished trace into the outer graph: a call of its segment, its writes, and the views of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from ._encode import encode
from ._graph import Input, inverse
from ._nodes import memory_of
from ._segment import Segment
from ._symbols import SYMBOLIC
from ._trace import Base, Trace, View


class Exporter:
    def __init__(self, trace: Trace, outer: fx.Graph, tensors: dict[int, fx.Node]) -> None:
        """`tensors` has the outer graph's node for each fake's identity, and gains those that are exported."""
        self._trace, self._outer, self._tensors = trace, outer, tensors
        self._nodes: dict[Base | View, fx.Node] = {}
        # By the name of each of the segment's ports.
        self.memories: dict[str, int] = {}

    def run(self, wanted: Sequence[Base | View], attach: Callable[[Segment], fx.Node]) -> Segment | None:
        """Gives the segment, if there is anything to compute.

        It computes only bases, laid out as in eager code. PyTorch makes the views, so they alias as they should.
        """
        made = dict.fromkeys(each.base for each in wanted if not each.base.is_input)
        bases = [*made, *self._trace.written_inputs.values()]
        segment = self._call(bases, attach) if bases else None
        self._tensors.update({id(each.tensor): self._node(each) for each in wanted})
        return segment

    def _call(self, bases: list[Base], attach: Callable[[Segment], fx.Node]) -> Segment:
        trace, outer = self._trace, self._outer
        trace.graph.label = "output"
        outputs = [trace.contents[base].permute(base.order).op("Identity") for base in bases]
        onnx, inputs = encode(trace.graph, outputs)
        segment = Segment(onnx, [each.value for each in inputs], outputs, trace.device)
        results = outer.call_method("run", (attach(segment), *map(self._input, inputs)))
        for position, (base, output) in enumerate(zip(bases, outputs, strict=True)):
            result = outer.call_method("__getitem__", (results, position))
            result = self._moved(self._permuted(result, inverse(base.order)), trace.device, base.device)
            if base.is_input:
                outer.call_method("copy_", (self._node(base), result))
            else:
                self._nodes[base], self.memories[output.name] = result, memory_of(base.tensor)
        return segment

    def _input(self, given: Input) -> fx.Node:
        device, base = self._trace.device, given.origin
        if isinstance(base, Base):
            self.memories[given.value.name] = memory_of(base.tensor)
            return self._moved(self._permuted(self._node(base), base.order), base.device, device)
        number, options = self._trace.graph.symbols.emit(given.origin), {"dtype": given.value.dtype, "device": device}
        if given.value.rank:
            return self._outer.call_function(torch.empty, ([number, 0],), options)
        return self._outer.call_function(torch.full, ([], number), options)

    def _node(self, found: Base | View) -> fx.Node:
        if isinstance(found, Base):
            return self._tensors[id(found.tensor)] if found.is_input else self._nodes[found]
        if found not in self._nodes:
            node = self._node(found.parent)
            if found.is_detached and not found.parent.is_detached:
                node = self._outer.call_method("detach", (node,))
            arguments = map_aggregate(found.arguments, self._number)
            self._nodes[found] = self._outer.call_function(found.operator, (node, *arguments))
        return self._nodes[found]

    def _number(self, value: Any) -> Any:
        return self._trace.graph.symbols.emit(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def _permuted(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        return node if list(order) == sorted(order) else self._outer.call_method("permute", (node, order))

    def _moved(self, node: fx.Node, source: torch.device, target: torch.device) -> fx.Node:
        return node if source == target else self._outer.call_method("to", (node, target))
