"""Writes a finished trace into the outer graph: calls of its segments, its writes, and the views of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate

from ._encode import encode
from ._graph import Node, Value, inverse
from ._nodes import memory_of
from ._saved import saved_memory
from ._segment import Segment
from ._stages import Stage, cut
from ._symbols import SYMBOLIC
from ._trace import Base, Trace, View


@dataclass
class _Port:
    """An input or output of a segment, with its axes in the order of its memory."""

    value: Value
    # The tensor, if code outside the segments can reach it.
    tensor: FakeTensor | None
    # The tensor's axes in that order.
    order: tuple[int, ...] = ()


class Exporter:
    def __init__(
        self,
        trace: Trace,
        outer: fx.Graph,
        tensors: dict[int, fx.Node],
        call: Callable[[Segment, list[fx.Node]], fx.Node],
    ) -> None:
        """`tensors` has the outer graph's node for each fake's identity, and gains those that are exported."""
        self._trace, self._outer, self._tensors, self._call_segment = trace, outer, tensors, call
        # By the name of a value: the tensor that it is, and the outer graph's node once a segment has given it.
        self._found: dict[str, Base | View] = {}
        self._results: dict[str, fx.Node] = {}
        self._nodes: dict[Base | View, fx.Node] = {}

    def run(self, wanted: Sequence[Base | View], returned: Sequence[Base | View]) -> None:
        """Gives the outer graph the wanted tensors, of which the caller gets those that are `returned`.

        Segments compute only bases, laid out as in eager code. PyTorch makes the views, so they alias as they should.
        """
        trace = self._trace
        bases = [*dict.fromkeys(each.base for each in wanted if not each.base.is_input), *trace.written_inputs]
        results = [trace.contents[base].value for base in bases]
        self._found = {value.name: base for value, base in zip(results, bases, strict=True)}
        visible = {trace.contents[found.base].value.name for found in returned}
        stages = cut(trace.graph, results, visible, self._taps(returned), trace.speller.costly)
        unwritten = dict(trace.written_inputs)
        for position, (stage, relied) in enumerate(zip(stages, self._relied_on(stages), strict=True)):
            in_place = self._in_place(stage, stages[position + 1 :])
            if counted := [
                self._node(base) for base in (trace.inputs[x] for x in in_place.values()) if unwritten.pop(base)
            ]:
                self._outer.call_function(torch.autograd.graph.increment_version, (counted,))
            self._call(stage, relied, in_place)
        for base, is_counted in unwritten.items():
            target = self._node(base) if is_counted else self._outer.call_function(getattr, (self._node(base), "data"))
            self._outer.call_method("copy_", (target, self._result(base)))
        self._tensors.update({id(each.tensor): self._node(each) for each in wanted})

    def _in_place(self, stage: Stage, later: Sequence[Stage]) -> dict[str, str]:
        """The outputs that it can write straight into inputs, touching only what changes, each with its input."""
        trace = self._trace
        patched = {y: trace.graph.patched_input(value) for y, value in stage.outputs.items()}
        return {
            y: x
            for y, x in patched.items()
            if x in stage.inputs
            and (base := trace.inputs.get(x)) is self._found.get(y)
            and base
            and base.tensor.fake_device == trace.speller.device
            and not any(x in other.inputs for other in later)
        }

    def _taps(self, returned: Sequence[Base | View]) -> dict[str, Value | None]:
        taps: dict[str, Value | None] = {}
        for found in returned:
            contents = self._trace.contents[found.base]
            if found is contents.owner:
                taps[contents.value.name] = contents.value
            elif isinstance(found, View) and (value := self._trace.reads.get((found, contents.value))):
                taps[value.name], self._found[value.name] = None if found.base.is_input else contents.value, found
        return taps

    def _relied_on(self, stages: Sequence[Stage]) -> list[dict[str, set[int]]]:
        """For each differentiable output of each stage, the memory that eager code needs for any gradient of it."""
        histories = [base.history for base in self._trace.inputs.values()]
        relied: dict[str, set[int]] = {}
        for stage in reversed(stages):
            for name, sources in stage.sources.items():
                if sources and name in self._found:
                    owner = self._trace.contents[self._found[name].base].owner
                    relied[name] = saved_memory([owner.tensor], histories)
                if name in relied:
                    relied |= {x: relied.get(x, relied[name]) & relied[name] for x in sources}
        return [{name: relied[name] for name in stage.outputs if name in relied} for stage in stages]

    def _call(self, stage: Stage, relied: dict[str, set[int]], in_place: dict[str, str]) -> None:
        trace, outer = self._trace, self._outer
        first: list[Node] = []
        last: list[Node] = []
        inputs = {name: self._input(value, first) for name, value in stage.inputs.items()}
        # Those in place come first, as `Pass` expects.
        outputs = {name: self._output(stage.outputs[name], last) for name in {**in_place, **stage.outputs}}
        new = [name for name in outputs if name not in in_place]
        taken, given = ([port.value for port in side.values()] for side in (inputs, outputs))
        segment = Segment(
            encode(trace.graph, taken, [*first, *stage.nodes, *last], given),
            taken,
            {outputs[y].value.name: {inputs[x].value.name for x in stage.sources[y]} for y in new},
            {outputs[y].value.name: x for y, x in in_place.items()},
            {port.value.name: port.order for port in outputs.values() if list(port.order) != sorted(port.order)},
            self._volatile(stage, inputs | outputs, relied),
            trace.speller.device,
            is_random=any(node.operator == "Dropout" for node in stage.nodes),
        )
        results = self._call_segment(segment, [self._argument(name) for name in stage.inputs])
        self._results |= {name: outer.call_method("__getitem__", (results, n)) for n, name in enumerate(new)}
        self._results |= {y: self._node(trace.inputs[x]) for y, x in in_place.items()}

    def _volatile(self, stage: Stage, ports: dict[str, _Port], relied: dict[str, set[int]]) -> set[str]:
        """The ports that may be changed after the call, with no harm to a gradient in eager code."""
        reads = stage.ancestors(passes_gradients=False)
        written = {memory_of(base.tensor) for base in self._trace.written_inputs}

        def is_volatile(name: str, memory: int) -> bool:
            readers = [y for y in relied if name in reads[y] or name in stage.outputs]
            return memory in written or any(memory not in relied[y] for y in readers)

        reachable = ((name, port.value, port.tensor) for name, port in ports.items() if port.tensor is not None)
        return {value.name for name, value, tensor in reachable if is_volatile(name, memory_of(tensor))}

    def _input(self, value: Value, nodes: list[Node]) -> _Port:
        if given := self._trace.graph.inputs.get(value.name):
            return _Port(value, given.origin if isinstance(given.origin, FakeTensor) else None)
        port = self._port(value, f"from {value.name}")
        nodes.append(Node(port.value.name, "Transpose", [port.value], [value], _permutation(inverse(port.order))))
        return port

    def _output(self, value: Value, nodes: list[Node]) -> _Port:
        port = self._port(value, f"output:{len(nodes)}")
        nodes.append(Node(port.value.name, "Transpose", [value], [port.value], _permutation(port.order)))
        return port

    def _port(self, value: Value, name: str) -> _Port:
        found = self._found.get(value.name)
        shape = found.shape if found else self._trace.speller.costly[value.name].shape
        order = found.order if found else tuple(range(len(shape)))
        stored = replace(value, name=name, shape=tuple(shape[axis] for axis in order))
        return _Port(stored, found.tensor if found else None, order)

    def _argument(self, name: str) -> fx.Node:
        """What the outer graph gives a segment for an input."""
        device, given = self._trace.speller.device, self._trace.graph.inputs.get(name)
        if given and not isinstance(given.origin, FakeTensor):
            number, options = (
                self._trace.graph.symbols.emit(given.origin),
                {"dtype": given.value.dtype, "device": device},
            )
            if given.value.rank:
                return self._outer.call_function(torch.empty, ([number, 0],), options)
            return self._outer.call_function(torch.full, ([], number), options)
        found = self._trace.inputs[name] if given else self._found.get(name)
        if found is None:
            return self._results[name]
        node = self._result(found) if isinstance(found, Base) and not given else self._node(found)
        tensor = found.tensor
        if tensor.fake_device.type == "cpu" != device.type and not tensor.dim() and not tensor.requires_grad:
            # As in eager code, a scalar on the host becomes a kernel's argument. A copy would wait for the stream.
            return self._outer.call_function(torch.full, ([], node), {"dtype": tensor.dtype, "device": device})
        return self._moved(self._permuted(node, found.order), tensor.fake_device, device)

    def _result(self, base: Base) -> fx.Node:
        """What a segment computed for it, with its history."""
        contents = self._trace.contents[base]
        node = self._results[contents.value.name]
        if base.is_input or contents.owner not in self._nodes:
            node = self._moved(node, self._trace.speller.device, base.tensor.fake_device)
        return node if base.is_input else self._nodes.setdefault(contents.owner, node)

    def _node(self, found: Base | View) -> fx.Node:
        if isinstance(found, Base) and found.is_input:
            return self._tensors[id(found.tensor)]
        if found is self._trace.contents[found.base].owner:
            return self._result(found.base)
        if found not in self._nodes:
            self._nodes[found] = self._view(found) if isinstance(found, View) else self._detached(self._result(found))
        return self._nodes[found]

    def _view(self, view: View) -> fx.Node:
        parent = self._node(view.parent)
        operands = self._detached(parent) if view.is_inert else parent, *map_aggregate(view.arguments, self._number)
        return self._outer.call_function(view.operator, operands)

    def _number(self, value: Any) -> Any:
        return self._trace.graph.symbols.emit(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def _detached(self, node: fx.Node) -> fx.Node:
        return self._outer.call_method("detach", (node,))

    def _permuted(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        return node if list(order) == sorted(order) else self._outer.call_method("permute", (node, order))

    def _moved(self, node: fx.Node, source: torch.device, target: torch.device) -> fx.Node:
        return node if source == target else self._outer.call_method("to", (node, target))


def _permutation(order: Sequence[int]) -> dict[str, Any]:
    return {"perm": list(order)} if order else {}
