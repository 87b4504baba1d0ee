"""Rewrites the ops on large tensors that would stand in the way of sweeps."""

from collections.abc import Collection

from tf_accum.compiler.graph import MAX_POOL_GRADIENT, Graph, Node, Value
from tf_accum.compiler.rules import resampling
from tf_accum.compiler.rules.contents import Unknown
from tf_accum.compiler.rules.variance import split_variance


def prepare(graph: Graph, large: Collection[Node]) -> None:
    nodes, halves, replacements = list[Node](), dict[Value, Node](), dict[Value, Value]()
    for node in graph.nodes:
        if node not in large:
            nodes.append(node)
        elif own := _resampling(node):
            replacements[node.outputs[0]] = own[-1].outputs[0]
            nodes += own
        elif node.kind in ("MaxPoolGrad", "MaxPool3DGrad"):
            node.kind, node.inputs = MAX_POOL_GRADIENT, node.inputs[::2]
            nodes.append(node)
        else:
            nodes += filter(None, [split_variance(node, halves, _is_over_pixels), node])
    graph.nodes = nodes
    graph.replace(replacements)
    graph.prune()


def _resampling(node: Node) -> list[Node]:
    if node.kind not in resampling.RESIZING | resampling.SHIFTING:
        return []
    try:
        return resampling.spelled_out(node)
    except Unknown:
        return []


def _is_over_pixels(axes: list[int], rank: int) -> bool:
    """As for a group norm. One over each pixel's channels takes no sweep of its own anyway."""
    return 0 not in axes and axes != [rank - 1]
