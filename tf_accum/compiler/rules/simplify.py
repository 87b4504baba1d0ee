"""Rewrites a graph with what inference has shown, so that no shape waits for a tensor's values."""

import numpy as np

from tf_accum.compiler.graph import SIZES, SUM_TO, Graph, Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.variance import split_variance


def simplify(graph: Graph) -> None:
    replacements: dict[Value, Value] = {}
    nodes, halves = list[Node](), dict[Value, Node]()
    for node in graph.nodes:
        nodes += filter(None, [split_variance(node, halves, lambda axes, _: 0 in axes), node])
        for body in node.bodies:
            simplify(body)
        if node.kind == SUM_TO and summed_axes(node) == []:
            replacements[node.outputs[0]] = node.inputs[0]
        elif node.kind not in ("Const", SIZES):
            for value in filter(_is_known, node.outputs):
                nodes.append(_sizes_for(value))
                replacements[value] = nodes[-1].outputs[0]
    graph.nodes = nodes
    graph.replace(replacements)
    graph.prune()


def summed_axes(node: Node) -> list[int] | None:
    """Those of a `SumTo`'s input, if they are known before it runs."""
    before, after = node.inputs[0].dims, node.outputs[0].dims
    if before is None or after is None or len(after) > len(before):
        return None
    axes = list(range(extra := len(before) - len(after)))
    for axis, (old, new) in enumerate(zip(before[extra:], after, strict=True), extra):
        if new == 1 != old:
            axes.append(axis)
        elif old != new or any(symbol.varies for symbol in dims.symbols_in(old)):
            return None
    return axes


def _is_known(value: Value) -> bool:
    is_integer = value.dtype.is_integer and value.contents is not None
    return is_integer and all(map(dims.follows_from_inputs, np.ravel(value.contents)))


def _sizes_for(value: Value) -> Node:
    node = Node(SIZES, value.node.op, [], value.node.owner, payload=value.contents)
    node.outputs = [Value(value.tensor, value.shape, node, 0, value.dims, value.contents)]
    return node
