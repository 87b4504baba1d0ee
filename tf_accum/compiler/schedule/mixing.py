"""Finds the code in which one row's result depends on other rows.

A schedule is exact with or without such code. But by default replicas never see each other's rows,
so for them it matters.
"""

from collections.abc import Iterator

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import MARKER, Graph, Node
from tf_accum.compiler.rules.factor import REDUCED, Combine
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule.propagation import PossibleCuts
from tf_accum.compiler.schedule.rows import cut_rows
from tf_accum.compiler.schedule.tiling import Tiling

COMPARES_ROWS = "compares rows"


def mixing_in(graph: Graph, parts: int) -> Iterator[tuple[Node, Cause]]:
    """For a graph that has been through `infer`, whose first `parts` inputs are the batch."""
    tiling = cut_rows(graph, parts, 1, PossibleCuts())
    batch = {each for each in graph.inputs[:parts] if each.dims and each.dims[0] != 1}
    for node in graph.nodes:
        cut = tiling.cuts.get(node)
        for place, value in enumerate(node.inputs) if node.kind != MARKER else ():
            layout = 0 if value in batch else tiling.layout_of(value)
            if isinstance(layout, int) and not (cut and cut.factor.ins.get(place) == layout):
                yield node, cause_of_joining(node, place, layout, tiling)
        if cut and (reduced := REDUCED.intersection(cut.factor.outs.values())):
            yield node, cause_of_reducing(node, next(iter(reduced)))
        elif _moves_state(node):
            yield node, Cause(node.owner, "keeps state that moves with each batch", True)


def is_initializer(node: Node) -> bool:
    """Whether it gives a new variable its first value."""
    return any(each.node and each.node.kind == "VarIsInitializedOp" for each in node.inputs)


def _moves_state(node: Node) -> bool:
    """A seed is an integer, and does not count."""
    if is_initializer(node):
        return False
    writes = node.effect in (Effect.SCATTERS, Effect.ASSIGNS) and node.kind != MARKER
    return writes and any(each.dtype.is_floating for each in node.inputs)


def cause_of_reducing(node: Node, layout: object) -> Cause:
    reason = "sums over rows" if layout == Combine.SUM else "reduces the rows to one"
    return Cause(node.owner, reason, True)


def cause_of_joining(node: Node, place: int, layout: object, tiling: Tiling) -> Cause:
    """Why a node takes all rows of an input at once."""
    along = [factor for factor in factors_of(node) if factor.ins.get(place) == layout]
    if node in tiling.cuts or along:
        return Cause(node.owner, COMPARES_ROWS, node in tiling.cuts or not along[0].is_separable)
    return Cause(node.owner, f"uses {node.op.type} in a way that is not known to keep rows apart")
