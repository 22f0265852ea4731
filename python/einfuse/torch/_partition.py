"""Cuts Dynamo's graph into segments that einfuse runs, and nodes that stay in PyTorch.

The result is an outer graph, with one call for each segment. A segment stays open for as long as it can, so a
node that needs nothing from it runs before it, and does not cut it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from . import _nodes
from ._export import Exporter
from ._functional import NOT_COMPUTED
from ._graph import Graph
from ._saved import saved_memory
from ._segment import Segment, Uncompilable, draw_seed
from ._symbols import SYMBOLIC, Symbols
from ._trace import DATA, Base, Trace, View

_NOT_RUN = object()
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, fall_back: Callable[[str, str], None], tunes: bool = False) -> None:
        """`fall_back` is told of whatever stays in PyTorch, and why."""
        self._module, self._fall_back = module, fall_back
        partition = Partition(module, fall_back, tunes)
        try:
            self._outer = partition.run()
            for segment in partition.segments:
                segment.prepare(tunes)
        except Uncompilable as reason:
            fall_back("a whole graph", str(reason))
            self._outer = module
        # The positions of the inputs that it writes to.
        self.written = partition.written_inputs()
        examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
        frozen = [n for n, x in enumerate(examples) if torch.is_tensor(x) and not x.requires_grad]
        self._frozen = frozen if partition.has_gradients else []

    def run(self, *inputs: Any) -> Any:
        # Fake tensors have no memory.
        if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FAKE) is not None:
            return self._module.forward(*inputs)
        if self.written and _shares_memory(inputs, self.written):
            self._fall_back("a call whose inputs share memory", "it writes to one of them")
            return self._module.forward(*inputs)
        # Dynamo 2.11 does not guard on this.
        for position in self._frozen:
            if inputs[position].requires_grad:
                reason = "it was frozen when the graph was compiled; `torch.compiler.reset()` compiles it again"
                self._fall_back("a graph whose parameter now needs a gradient", reason)
                return self._module.forward(*inputs)
        return self._outer.forward(*inputs)

    def run_checkpointed(self, *inputs: Any) -> Any:
        """A checkpoint refuses arguments that change. Dynamo made these ones arguments, as it does a norm's counter."""
        changing = {position: inputs[position] for position in self.written}

        def run(*arguments: Any) -> Any:
            return self.run(*(changing.get(position, x) for position, x in enumerate(arguments)))

        return checkpoint(run, *(None if n in changing else x for n, x in enumerate(inputs)), use_reentrant=False)


def _shares_memory(inputs: Sequence[Any], positions: set[int]) -> bool:
    """Dynamo does not guard on this, and a segment delays its writes."""
    storages = ((x.untyped_storage(), n in positions) for n, x in enumerate(inputs) if _nodes.has_memory(x))
    spans = sorted((each.data_ptr(), each.nbytes(), is_written) for each, is_written in storages)
    end = end_of_written = 0
    for start, length, is_written in spans:
        if length and start < (end if is_written else end_of_written):
            return True
        end = max(end, start + length)
        end_of_written = max(end_of_written, start + length) if is_written else end_of_written
    return False


class Partition:
    def __init__(self, module: fx.GraphModule, fall_back: Callable[[str, str], None], tunes: bool = False) -> None:
        self._module, self._fall_back, self._tunes = module, fall_back, tunes
        self._outer = fx.Graph()
        self._root = torch.nn.Module()
        self._symbols = Symbols(self._outer)
        self._position = {node: position for position, node in enumerate(module.graph.nodes)}
        # For each of Dynamo's nodes, its result in fake tensors.
        self._values: dict[fx.Node, Any] = {}
        # In the outer graph: the copies of Dynamo's nodes, and each tensor by the identity of its fake.
        self._copies: dict[fx.Node, fx.Node] = {}
        self._tensors: dict[int, fx.Node] = {}
        # The inputs of which the outer graph has made no view, so that a write to one can wait.
        self._private: set[int] = set()
        # The memory that the graph writes to.
        self._written: set[int] = set()
        self.segments: list[Segment] = []
        # The memory of what the graph returns, in Dynamo's fakes.
        self._returned = _nodes.memories(module.graph.output_node().all_input_nodes)
        # A mask must not depend on where the graph is cut, which `no_grad` changes, or a reentrant checkpoint would
        # differentiate another. So a call draws one seed for each device, and the dropouts are numbered throughout.
        self._seeds: dict[torch.device, fx.Node] = {}
        self._streams = itertools.count()
        # Whether any node is run with gradients enabled.
        self.has_gradients = False
        self._reshaped = _nodes.reshaped_in_place(module.graph)
        # The memory that `.data` has been taken of.
        self._unversioned: set[int] = set()
        # Whether gradients were enabled before the node that is being visited.
        self._had_gradients = False
        self._open()

    def run(self) -> fx.GraphModule:
        """Gives the outer graph."""
        self._take_placeholders()
        with _nodes.tracing():
            for node in self._module.graph.nodes:
                self._visit(node)
        return fx.GraphModule(self._root, self._outer)

    def written_inputs(self) -> set[int]:
        inputs = map(self._values.get, self._module.graph.find_nodes(op="placeholder"))
        return {n for n, x in enumerate(inputs) if _nodes.has_memory(x) and _nodes.memory_of(x) in self._written}

    def _take_placeholders(self) -> None:
        """They come first, since a tensor may precede the symbols of its shape, or be their only source."""
        given = self._module.graph.find_nodes(op="placeholder")
        self._copies.update((node, self._outer.placeholder(node.name)) for node in given)
        for node in given:
            self._symbols.define(node.meta.get("example_value"), self._copies[node])
        for node in given:
            example = node.meta.get("example_value")
            for axis, length in enumerate(example.shape if type(example) is FakeTensor else []):
                if not self._symbols.covers(length):
                    self._symbols.define(length, self._outer.call_method("size", (self._copies[node], axis)))

    def _visit(self, node: fx.Node) -> None:
        example = node.meta.get("example_value")
        self._had_gradients = torch.is_grad_enabled()
        self.has_gradients |= self._had_gradients
        if node.op == "output":
            self._close(node)
            self._copy(node)
        elif node.op in ("placeholder", "get_attr"):
            self._take_input(node, example)
        elif example is not None and (numbers := tree_leaves(example)) and all(map(self._symbols.covers, numbers)):
            self._values[node] = example
        elif _nodes.reads_float_argument(node):
            self._keep(node, cuts=False)
        elif _nodes.is_checkpoint(node):
            self._keep_checkpoint(node)
        elif reason := _nodes.why_opaque(node, self._values, self._symbols):
            if node.target is not operator.getitem and any(map(torch.is_tensor, tree_leaves(example))):
                self._fall_back(_nodes.describe(node), reason)
            self._keep(node, cuts=True)
        else:
            self._attempt(node)

    def _take_input(self, node: fx.Node, example: Any) -> None:
        if node.op == "get_attr":
            attribute = _nodes.attribute(node)
            self._copies[node] = self._attach(node.name, attribute)
            # A graph within the graph is traced by whatever calls it.
            example = attribute if isinstance(attribute, fx.GraphModule) else example
        self._record(node, self._fresh(example))
        if node.op == "placeholder":
            self._private.add(id(self._values[node]))

    def _attempt(self, node: fx.Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        operands = self._operands(node)
        with self._trace.attempt(_nodes.label(node), node.target) as outcome:
            with detect_fake_mode(), enable_python_dispatcher(), self._trace:
                result = _nodes.call(node, args, kwargs)
            torch.set_autocast_cache_enabled(False)
            used = tree_leaves(_nodes.used_results(node, result))
            new = [x for x in used if torch.is_tensor(x) and not any(x is y for y in operands)]
            if not outcome.refusal and (reason := self._why_unfinished(new)):
                outcome.refusal = "", reason
        if node.target is DATA:
            self._unversioned.add(_nodes.memory_of(result))
        self._note_writes(outcome.written)
        if outcome.refusal:
            inner, reason = outcome.refusal
            if not outcome.is_quiet:
                self._fall_back(_nodes.describe(node, inner), reason)
            self._keep(node, cuts=bool(outcome.written) or not new, result=result)
        elif outcome.calls or _nodes.only_selects(node, result):
            self._values[node] = result
            self._absorbed.append(node)
            self._uses_gradients |= self._had_gradients
        else:
            self._keep(node, cuts=not _nodes.is_transparent(node), result=result)

    def _why_unfinished(self, results: list[FakeTensor]) -> str | None:
        for result in results:
            if not self._trace.computes(result) and id(result) not in self._tensors:
                return NOT_COMPUTED
            if torch.is_grad_enabled() and result.requires_grad and not result._is_view() and result.is_leaf:
                return "it makes a leaf that needs a gradient"
        return None

    def _keep(self, node: fx.Node, cuts: bool, result: Any = _NOT_RUN) -> None:
        """Leaves a node to PyTorch."""
        operands, written = self._operands(node), {id(base.tensor) for base in self._trace.written_inputs}
        if cuts or any(id(x) not in self._tensors or id(x) in written for x in operands):
            self._close(node)
        self._private.difference_update(map(id, operands))
        self._copies[node] = self._copy(node)
        example = node.meta.get("example_value")
        self._symbols.define(example, self._copies[node])
        if result is _NOT_RUN:
            self._check_examples([node])
        self._record(node, self._fresh(example) if result is _NOT_RUN else result)

    def _keep_checkpoint(self, node: fx.Node) -> None:
        """Compiles the region, and leaves PyTorch to run it again in the backward pass."""
        self._check_examples(node.all_input_nodes)
        region = CompiledGraph(_nodes.attribute(node.args[0]), self._fall_back, self._tunes)
        self._keep(node, cuts=True)
        self._note_writes([self._values[node.args[1 + position]] for position in region.written])
        copy = self._copies[node]
        copy.op, copy.target, copy.kwargs = "call_method", "run_checkpointed", {}
        with self._outer.inserting_before(copy):
            copy.update_arg(0, self._attach(f"region_{node.name}", region))

    def _check_examples(self, nodes: list[fx.Node]) -> None:
        examples = filter(torch.is_tensor, tree_leaves([node.meta.get("example_value") for node in nodes]))
        if not self._reshaped.isdisjoint(map(id, examples)):
            raise Uncompilable("it changes in place the shape of a tensor that a graph within it takes or gives")

    def _note_writes(self, tensors: list[FakeTensor]) -> None:
        written = set(map(_nodes.memory_of, tensors))
        self._written |= written
        # Autograd does not notice a write through `.data`, and differentiates with whatever that left.
        if changed := written & self._unversioned:
            results = [x for x in tree_leaves(list(self._values.values())) if isinstance(x, FakeTensor)]
            if changed & saved_memory(results):
                raise Uncompilable("it changes a tensor that a gradient needs, by way of `.data`")

    def _operands(self, node: fx.Node) -> list[Any]:
        return [x for x in tree_leaves([self._values[each] for each in node.all_input_nodes]) if torch.is_tensor(x)]

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.op == "call_module":
            setattr(self._root, node.name, self._module.get_submodule(node.target))
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        target = node.name if node.op == "call_module" else node.target
        return self._outer.create_node(node.op, target, args, kwargs, node.name)

    def _argument(self, node: fx.Node) -> Any:
        def outer(value: Any) -> Any:
            if torch.is_tensor(value):
                return self._tensors[id(value)]
            return self._symbols.emit(value.node.expr) if isinstance(value, SYMBOLIC) else value

        return self._copies[node] if node in self._copies else map_aggregate(self._values[node], outer)

    def _attach(self, name: str, attribute: object) -> fx.Node:
        setattr(self._root, name, attribute)
        return self._outer.create_node("get_attr", name)

    def _fresh(self, example: Any) -> Any:
        """New fakes like Dynamo's, whose own history must not be added to."""
        if isinstance(example, list | tuple):
            return [self._fresh(each) for each in example]
        is_copied = torch.is_tensor(example) and _nodes.is_plain(example, self._symbols)
        return _nodes.fake_like(example) if is_copied else example

    def _record(self, node: fx.Node, value: Any) -> None:
        def note(part: Any, outer: fx.Node) -> None:
            if torch.is_tensor(part):
                self._tensors.setdefault(id(part), outer)
            elif isinstance(part, list | tuple):
                for position, each in enumerate(part):
                    note(each, self._outer.call_function(operator.getitem, (outer, position)))

        self._values[node] = value
        note(value, self._copies[node])

    def _open(self) -> None:
        def name_of(tensor: FakeTensor) -> str | None:
            return _nodes.readable(self._tensors[id(tensor)].name) if id(tensor) in self._tensors else None

        self._trace = Trace(Graph(self._symbols, self._streams), name_of, self._private)
        self._absorbed: list[fx.Node] = []
        self._uses_gradients = False

    def _close(self, before: fx.Node) -> None:
        """Ends the open segment, giving the outer graph whatever this node and later ones need of it."""
        trace, start = self._trace, self._position[before]
        live = [node for node in self._absorbed if any(self._position[user] >= start for user in node.users)]
        wanted = self._made_by(live)
        returned = self._made_by([node for node in live if _nodes.memories([node]) & self._returned])
        switches = self._uses_gradients and not self._had_gradients
        if switches:
            self._outer.call_function(torch._C._set_grad_enabled, (True,))
        Exporter(trace, self._outer, self._tensors, self._call_segment).run(wanted, returned)
        if switches:
            self._outer.call_function(torch._C._set_grad_enabled, (False,))
        self._private.difference_update(id(each.base.tensor) for each in wanted)
        self._open()

    def _made_by(self, nodes: list[fx.Node]) -> list[Base | View]:
        """Those of their tensors that only the open trace has."""
        trace, tensors = self._trace, filter(torch.is_tensor, tree_leaves([self._values[node] for node in nodes]))
        return [trace.tensors[id(x)] for x in tensors if id(x) not in self._tensors and trace.computes(x)]

    def _call_segment(self, segment: Segment, arguments: list[fx.Node]) -> fx.Node:
        self.segments.append(segment)
        attached = self._attach(f"segment_{len(self.segments)}", segment)
        if segment.is_random and segment.device not in self._seeds:
            with self._outer.inserting_before(next(x for x in self._outer.nodes if x.op != "placeholder")):
                self._seeds[segment.device] = self._outer.call_function(draw_seed, (segment.device,))
        seed = self._seeds[segment.device] if segment.is_random else None
        return self._outer.call_method("run", (attached, seed, *arguments))
