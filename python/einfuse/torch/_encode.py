"""Writes the part of a graph that some outputs need as an ONNX model."""

from collections.abc import Sequence

from .. import _native
from ._graph import DETACH, ELEMENT_TYPES, Graph, Input, Length, Value


def encode(graph: Graph, outputs: Sequence[Value]) -> tuple[bytes, list[Input]]:
    is_differentiated = any(output.sources for output in outputs)
    needed, nodes = {output.name for output in outputs}, []
    for name, operator, operands, results, attributes in reversed(graph.nodes):
        taken, given = [x.name if x else "" for x in operands], [y.name for y in results]
        if not needed.isdisjoint(given):
            needed.update(taken)
            operator = "Identity" if operator == DETACH and not is_differentiated else operator
            nodes.append((name, operator, taken, given, list(attributes.items())))
    inputs = [each for name, each in graph.inputs.items() if name in needed]
    declared = [(x.name, ELEMENT_TYPES[x.dtype], [*map(_declared, x.shape)]) for x in (each.value for each in inputs)]
    constants = [
        (x.name, ELEMENT_TYPES[dtype], shape, data)
        for (dtype, shape, data), x in graph.constants.items()
        if x.name in needed
    ]
    return _native.encode(declared, constants, nodes[::-1], [output.name for output in outputs]), inputs


def _declared(length: Length) -> int | str:
    if isinstance(length, int):
        return length
    return int(length.node.expr) if length.node.expr.is_number else str(length.node.expr)
