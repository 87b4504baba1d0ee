"""From a traced graph to its schedule."""

import collections
from collections.abc import Callable, Container
from typing import Any

from tf_accum.compiler.graph import Graph, Node
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.schedule import extremes, keeping
from tf_accum.compiler.schedule.costs import is_costly, size_of
from tf_accum.compiler.schedule.levels import Levels
from tf_accum.compiler.schedule.propagation import PossibleCuts
from tf_accum.compiler.schedule.rows import cut_rows, drop_idle_cuts
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.compiler.schedule.tiling import Axis

# A loop is small if no tensor in it is larger than this many times the largest part of the batch.
_SMALL = 2


def make_schedule(
    graph: Graph,
    parts: int,
    size: int,
    *,
    for_xla: bool = False,
    whole: Container[Any] = (),
    complete: Callable[[Node], list[Any]] | None = None,
) -> Schedule:
    """Simplifies the graph, whose first `parts` inputs are the batch, and schedules it.

    Args:
        size: The fewest rows that a tile may be given. An axis that is no longer is not cut.
        for_xla: Whether XLA will compile the tiles.
        whole: The keys of nodes that are not to be cut, and that no loop is to come between.
        complete: As `infer` takes it.
    """
    infer(graph, complete)
    simplify(graph)
    together = {node for node in graph.nodes if node.key in whole}
    tiling = cut_rows(graph, parts, size, PossibleCuts(for_xla), together)
    drop_idle_cuts(graph, tiling)
    levels = Levels(graph, tiling, together)
    loops: dict[tuple[Axis, int], Loop] = {}
    for node in sorted(levels.roots, key=lambda each: (levels.of[each], each.place)):
        key = tiling.cuts[node].axis, levels.of[node]
        loops.setdefault(key, Loop(*key)).roots.append(node)
    for value in levels.exits:
        loops[tiling.spreads[value].axis, levels.of[value.node]].exits.append(value)
    by_axis = collections.defaultdict(list)
    for loop in loops.values():
        by_axis[loop.axis].append(loop)
    matches = list(extremes.matches_in(graph)) if len(loops) > 1 else []
    for own in by_axis.values():
        keeping.supply(own, tiling, levels, matches, for_xla=for_xla)
    room = _SMALL * max(map(size_of, graph.inputs[:parts]), default=0)
    for loop in loops.values():
        is_alone = not (any(map(is_costly, loop.nodes)) or loop.fetched or loop.kept)
        loop.is_small = is_alone and all(size_of(x) <= room for n in loop.nodes for x in n.outputs)

    def turn(step: Node | Loop) -> tuple[int, int]:
        return (step.level, 1) if isinstance(step, Loop) else (levels.of[step], 0)

    whole = [node for node in graph.nodes if node not in tiling.cuts]
    return Schedule(graph, tiling, sorted([*whole, *loops.values()], key=turn))
