"""Finds the tensors that meet their own extremes, and so must keep every last bit.

The gradient of `reduce_max(x)` goes to where `x == reduce_max(x)`. If `x` had been computed again,
in other tiles, it could round otherwise. Nothing would then be equal, and the gradient is NaN. So
is `sqrt(x - reduce_min(x))`, and `x >= sort(x)[-k]` would keep one element too few.
"""

import heapq
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tf_accum.compiler.graph import MOMENTS, Graph, Node, Value, ancestors
from tf_accum.compiler.schedule.costs import is_costly

_names = str.split
# The last bit of an input can change their result outright, or take it out of their domain.
_ABRUPT = frozenset(
    _names(
        "Equal Greater GreaterEqual Less LessEqual NotEqual Ceil Floor Sign "
        "Acos Asin Atanh Log Log1p Pow Rsqrt Sqrt Xlogy"
    )
)
# Each element of their results is one of their first input's.
_CHOOSING = frozenset(_names("GatherNd GatherV2 MatrixDiagPartV3 Max MaxPool Min TopKV2"))
# Their results are no longer at such an edge. So a softmax may subtract its maximum.
_SMOOTHING = frozenset(["Exp", "Mean", "Sum", MOMENTS])
_MOST_OPS_BETWEEN = 16


class Match(NamedTuple):
    """An abrupt op whose inputs follow from some tensors, and from chosen elements of the same.

    Attributes:
        between: The values on the way from those `sources` to the op, in the graph's order.
    """

    node: Node
    sources: list[Value]
    between: list[Value]


def matches_in(graph: Graph) -> Iterator[Match]:
    after_a_choice = set[Value]()
    for node in graph.nodes:
        is_after = not after_a_choice.isdisjoint(node.inputs)
        if is_after and _is_abrupt(node) and (match := _match_at(node)).sources:
            yield match
        if _is_passed(node) and (is_after or node.kind in _CHOOSING):
            after_a_choice.update(value for value in node.outputs if value.dtype.is_floating)


def _is_abrupt(node: Node) -> bool:
    return node.kind in _ABRUPT or (node.kind == "Cast" and not node.outputs[0].dtype.is_floating)


def _is_passed(node: Node) -> bool:
    is_plain = not (node.effect or node.bodies or is_costly(node) or node.kind in _SMOOTHING)
    return is_plain or node.kind in _CHOOSING


def _match_at(abrupt: Node) -> Match:
    """Walks back, latest value first. A source is reached both with a choice and without."""
    ways: dict[Value, set[bool]] = {}
    pending, sources, passed = list[Any](), list[Value](), list[Value]()

    def reach(node: Node, is_chosen: set[bool], depth: int) -> None:
        for value in (x for x in node.inputs if x.node and x.dtype.is_floating):
            if value not in ways:
                heapq.heappush(pending, (-value.node.place, value.index, depth, value))
            ways.setdefault(value, set()).update({True} if node.kind in _CHOOSING else is_chosen)

    reach(abrupt, {False}, 0)
    while pending:
        *_, depth, value = heapq.heappop(pending)
        is_source = len(ways[value]) > 1
        sources += [value] * is_source
        if _is_passed(value.node) and depth < _MOST_OPS_BETWEEN:
            passed.append(value)
            reach(value.node, {False} if is_source else ways[value], depth + 1)
    reached, between = set(sources), []
    for value in reversed(passed):
        if not reached.isdisjoint(value.node.inputs):
            reached.add(value)
            between.append(value)
    return Match(abrupt, sources, between)


def give_own_extremes(graph: Graph) -> None:
    """Each such op gets copies of those between it and its sources, to run beside it."""
    copies: dict[Node, list[Node]] = {}
    for match in list(matches_in(graph)):
        twins: dict[Value, Value] = {}
        for node in dict.fromkeys(value.node for value in match.between):
            twin = node.copy([twins.get(x, x) for x in node.inputs], node.after)
            twins.update(zip(node.outputs, twin.outputs, strict=True))
            copies.setdefault(match.node, []).append(twin)
        match.node.inputs = [twins.get(x, x) for x in match.node.inputs]
    graph.nodes = [each for node in graph.nodes for each in [*copies.get(node, ()), node]]
    graph.prune()


def leading_to(graph: Graph, keys: Collection[Any]) -> set[Node]:
    """The nodes on which the values with those keys depend."""
    ends = (node for node in graph.nodes if any(value.key in keys for value in node.outputs))
    return ancestors(ends, graph.nodes)
