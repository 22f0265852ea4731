"""Cuts a graph wherever one of its results feeds another, and between results that have nothing to do with each other.

A plan is one node to autograd. So a gradient with respect to a result, or a hook on it, sees only the paths that leave
the plan through that result, and the gradient of any result sets off and frees all that lies behind the plan.

Each node goes to the first stage that needs it, which keeps a pattern such as attention whole unless a part of it is a
result, and so is stored anyway.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from ._graph import DETACH, Graph, Node, Value


@dataclass
class Stage:
    nodes: list[Node] = field(default_factory=list)
    # By name. An input is one of the graph's, a tap, or an output of an earlier stage.
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)

    @functools.cached_property
    def sources(self) -> dict[str, set[str]]:
        """For each output of a finished stage, the inputs that it passes a gradient to."""
        return self.ancestors(passes_gradients=True)

    def ancestors(self, passes_gradients: bool) -> dict[str, set[str]]:
        """For each output, the inputs that it is computed from, or only those that it passes a gradient to."""
        bits = {name: 1 << position for position, name in enumerate(self.inputs)}
        masks = dict(bits)
        for node in self.nodes:
            mask = 0
            for operand in _differentiable(node) if passes_gradients else filter(None, node.operands):
                mask |= masks.get(operand.name, 0)
            masks.update((result.name, mask) for result in node.results)
        return {
            name: {
                x for x, bit in bits.items() if masks.get(name, 0) & bit and (output.sources or not passes_gradients)
            }
            for name, output in self.outputs.items()
        }


def cut(
    graph: Graph,
    results: Sequence[Value],
    visible: Container[str],
    taps: Mapping[str, Value | None],
    costly: Container[str],
) -> list[Stage]:
    """Stages that compute the results, in order. The caller gets those that are `visible`.

    A tap is a value whose readers must take it from PyTorch. Each is given with the result that it is a view of, if
    any. Another value that several stages need is passed on if it is `costly`, and is otherwise computed again.
    """
    # The edges that some result's gradient passes along. A count of right answers, say, need not wait for a tap.
    edges: dict[str, list[Value]] = {}
    has_gradient = {result.name for result in results}
    for node in reversed(graph.nodes):
        if any(y.name in has_gradient for y in node.results):
            edges[node.name] = _differentiable(node)
            has_gradient.update(x.name for x in edges[node.name])

    levels: dict[str, int] = defaultdict(int)

    def ready(name: str) -> int:
        """The first level that can take a tap from PyTorch."""
        result = taps[name]
        return levels[result.name] + 1 if result else 0

    for node in graph.nodes:
        after = [ready(x.name) for x in edges.get(node.name, []) if x.name in taps]
        level = max([0, *after, *(levels[x.name] for x in node.operands if x)])
        levels.update((result.name, level) for result in node.results)

    groups = _groups(graph, edges, results, visible, costly)
    places = {y.name: (levels[y.name], group) for y, group in zip(results, groups, strict=True)}
    stages: list[Stage] = []
    makers: dict[str, Stage] = {}
    for level, group in sorted(set(places.values())):
        # An earlier stage may have had to compute one, to read it detached.
        for y in (y for y in results if places[y.name] == (level, group) and y.name in makers):
            makers[y.name].outputs.setdefault(y.name, y)
        stage = Stage(outputs={y.name: y for y in results if places[y.name] == (level, group) and y.name not in makers})
        needed = dict(stage.outputs)
        for node in reversed(graph.nodes):
            wanted = [needed[y.name] for y in node.results if y.name in needed]
            given = [y for y in wanted if y.name in makers or (y.name in taps and ready(y.name) <= level)]
            stage.inputs.update((y.name, y) for y in given)
            if len(given) < len(wanted):
                stage.nodes.append(node)
                needed.update((x.name, x) for x in node.operands if x)
        stage.nodes.reverse()
        stage.inputs = {name: x.value for name, x in graph.inputs.items() if name in needed} | stage.inputs
        for name in filter(makers.__contains__, stage.inputs):
            makers[name].outputs.setdefault(name, needed[name])
        makers |= {name: stage for name in needed if name not in stage.inputs and name in costly}
        makers |= dict.fromkeys(stage.outputs, stage)
        stages.append(stage)
    return [stage for stage in stages if stage.outputs]


def _groups(
    graph: Graph,
    edges: Mapping[str, list[Value]],
    results: Sequence[Value],
    visible: Container[str],
    costly: Container[str],
) -> list[int]:
    """A number for each result. Two differ only if their gradients share no work and go to different inputs."""
    # For each value that takes work, a bit for each costly value that its gradient passes through.
    work: dict[str, int] = defaultdict(int)
    # The same through any operand, for a result with no gradient to join the work that it reads.
    reads: dict[str, int] = defaultdict(int)
    for position, node in enumerate(graph.nodes):
        passed = functools.reduce(int.__or__, (work[x.name] for x in edges.get(node.name, [])), 0)
        read = functools.reduce(int.__or__, (reads[x.name] for x in node.operands if x), 0)
        for y in node.results:
            work[y.name] = passed | (y.name in costly and bool(edges.get(node.name))) << position
            reads[y.name] = read | work[y.name]

    # The results that only PyTorch's nodes read have a bit in common, so that they stay together.
    components: list[tuple[int, int]] = []
    for y in (y for y in results if y.sources):
        mask, sources = work[y.name] | (y.name not in visible) << len(graph.nodes), y.sources
        for other in [other for other in components if other[0] & mask]:
            components.remove(other)
            mask, sources = mask | other[0], sources | other[1]
        components.append((mask, sources))
    order = list(dict.fromkeys(sources for _, sources in components))

    def group(y: Value) -> int:
        own = work[y.name] if y.sources else reads[y.name]
        return max((order.index(sources) for mask, sources in components if mask & own), default=0)

    return [group(y) for y in results]


def _differentiable(node: Node) -> list[Value]:
    """The operands that it passes a gradient to."""
    is_differentiable = node.operator != DETACH and any(result.sources for result in node.results)
    return [x for x in node.operands if x and x.sources] if is_differentiable else []
