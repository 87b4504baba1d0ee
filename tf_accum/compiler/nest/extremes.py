"""Finds the tensors that are compared with their own extremes, and so must keep every last bit.

The gradient of `reduce_max(x)` goes to where `x == reduce_max(x)`. If `x` had been computed again,
in other tiles, it could round otherwise. Nothing would then be equal, and the gradient is NaN.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tf_accum.compiler.graph import Graph, Node, Value

_COMPARING = frozenset({"Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"})
# Each element of their results is one of their first input's.
_CHOOSING = frozenset(
    {"GatherNd", "GatherV2", "MatrixDiagPartV3", "Max", "MaxPool", "Min", "TopKV2"}
)
_MOVING = frozenset(
    {
        "BroadcastTo",
        "Cast",
        "ExpandDims",
        "Reshape",
        "Slice",
        "Squeeze",
        "StridedSlice",
        "Tile",
        "Transpose",
    }
)


class Match(NamedTuple):
    """A comparison of a tensor with some of its own elements.

    Attributes:
        paths: For each input of the comparison, the values from that back to the `source`.
    """

    comparison: Node
    source: Value
    paths: list[list[Value]]

    @property
    def between(self) -> list[Value]:
        return [value for path in self.paths for value in path]


def matches_in(graph: Graph) -> Iterator[Match]:
    for node in graph.nodes:
        if node.kind in _COMPARING and node.inputs[0].dtype.is_floating:
            paths = list(map(_back_from, node.inputs))
            if source := next((value for value in paths[0] if value in paths[1]), None):
                match = Match(node, source, [path[: path.index(source)] for path in paths])
                if any(value.node.kind in _CHOOSING for value in match.between):
                    yield match


def _back_from(value: Value) -> list[Value]:
    path = [value]
    while (node := path[-1].node) and node.kind in _CHOOSING | _MOVING:
        path.append(node.inputs[0])
    return path


def give_own_extremes(graph: Graph) -> None:
    """Each such comparison gets copies of the ops on its paths, which can then run beside it."""
    copies: dict[Node, list[Node]] = {}
    for match in list(matches_in(graph)):
        for place, path in enumerate(match.paths):
            latest = match.source
            for value in reversed(path):
                twin = value.node.copy([latest, *value.node.inputs[1:]], value.node.after)
                copies.setdefault(match.comparison, []).append(twin)
                latest = twin.outputs[value.index]
            match.comparison.inputs[place] = latest
    graph.nodes = [each for node in graph.nodes for each in [*copies.get(node, ()), node]]
    graph.prune()


def leading_to(graph: Graph, keys: Collection[Any]) -> set[Node]:
    """The nodes on which the values with those keys depend."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or any(value.key in keys for value in node.outputs):
            found.update([node, *(value.node for value in node.inputs if value.node)])
    return found
