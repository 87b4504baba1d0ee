"""Emits a part of a graph as it was traced, with no loops."""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.emit.tiles import Sizes
from tf_accum.compiler.graph import Graph, Node, Value


def leading_to(graph: Graph, ends: Iterable[Node], given: Iterable[Value] = ()) -> list[Node]:
    """In order: the ends, and the nodes that they need if those values are given."""
    found, known = set(ends), set(given)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(value.node for value in node.inputs if value not in known)
    return [node for node in graph.nodes if node in found]


def evaluate(
    graph: Graph,
    given: Mapping[Value, tf.Tensor],
    wanted: Sequence[Value],
    effects: Iterable[Node] = (),
) -> Scope:
    """Returns a scope that has the `wanted` values. It also runs the nodes in `effects`."""
    scope: Scope = Scope(Sizes(lambda value: scope.whole(value)), tensors=dict(given))
    ends = [*(value.node for value in wanted if value not in given), *effects]
    scope.run(leading_to(graph, ends, given), {*wanted, *graph.inputs})
    return scope
