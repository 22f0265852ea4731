"""Writes nodes of a graph as an ONNX model."""

from collections.abc import Sequence

from .. import _native
from ._graph import DETACH, ELEMENT_TYPES, Graph, Length, Node, Value


def encode(graph: Graph, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> bytes:
    is_differentiated = any(output.sources for output in outputs)
    needed = {x.name for node in nodes for x in node.operands if x}
    declared = [(x.name, ELEMENT_TYPES[x.dtype], [_declared(length) for length in x.shape]) for x in inputs]
    constants = [
        (x.name, ELEMENT_TYPES[dtype], shape, data)
        for (dtype, shape, data), x in graph.constants.items()
        if x.name in needed
    ]
    encoded = [
        (
            node.name,
            "Identity" if node.operator == DETACH and not is_differentiated else node.operator,
            [x.name if x else "" for x in node.operands],
            [y.name for y in node.results],
            list(node.attributes.items()),
        )
        for node in nodes
    ]
    return _native.encode(declared, constants, encoded, [output.name for output in outputs])


def _declared(length: Length) -> int | str:
    if isinstance(length, int):
        return length
    return int(length.node.expr) if length.node.expr.is_number else str(length.node.expr)
