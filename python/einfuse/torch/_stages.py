"""Cuts a graph wherever one of its results feeds another.

A plan is one node to autograd. So a gradient with respect to a result, or a hook on it, sees only the paths that leave
the plan through that result. Each node goes to the first stage that needs it, which keeps a pattern such as attention
whole unless a part of it is a result, and so is stored anyway.
"""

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
    graph: Graph, results: Sequence[Value], taps: Mapping[str, Value | None], costly: Container[str]
) -> list[Stage]:
    """Stages that compute the results, in order.

    A tap is a value whose readers must take it from PyTorch. Each is given with the result that it is a view of, if
    any. Another value that several stages need is passed on if it is `costly`, and is otherwise computed again.
    """
    levels: dict[str, int] = defaultdict(int)

    def ready(name: str) -> int:
        """The first level that can take a tap from PyTorch."""
        result = taps[name]
        return levels[result.name] + 1 if result else 0

    # A tap's reader need not wait for it if no result's gradient comes that way, as with a count of right answers.
    has_gradient = {result.name for result in results}
    for node in reversed(graph.nodes):
        if any(y.name in has_gradient for y in node.results):
            has_gradient.update(x.name for x in _differentiable(node))

    for node in graph.nodes:
        is_on_path = any(y.name in has_gradient for y in node.results)
        after = [ready(x.name) for x in _differentiable(node) if is_on_path and x.name in taps]
        level = max([0, *after, *(levels[x.name] for x in node.operands if x)])
        levels.update((result.name, level) for result in node.results)

    stages: list[Stage] = []
    makers: dict[str, Stage] = {}
    for level in sorted({levels[result.name] for result in results}):
        stage = Stage(outputs={y.name: y for y in results if levels[y.name] == level})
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
    return stages


def _differentiable(node: Node) -> list[Value]:
    """The operands that it passes a gradient to."""
    is_differentiable = node.operator != DETACH and any(result.sources for result in node.results)
    return [x for x in node.operands if x and x.sources] if is_differentiable else []
