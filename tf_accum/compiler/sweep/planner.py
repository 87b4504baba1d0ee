"""Finds the quickest sweeps for a nest's graph that fit in some room.

It tries several depths of halo, and for each several prices of holding a tensor.
"""

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

from tf_accum.compiler.graph import LOAD, STORE, Graph, Node
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest import timing
from tf_accum.compiler.rules import sliding
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.propagation import PossibleCuts
from tf_accum.compiler.sweep.axes import follow_axes
from tf_accum.compiler.sweep.grids import Grids
from tf_accum.compiler.sweep.holding import Flows, Holding
from tf_accum.compiler.sweep.placing import Placed, Placing, graph_of
from tf_accum.compiler.sweep.preparation import prepare
from tf_accum.compiler.sweep.sweep import Sweep

# Of the room. An op with no larger tensor runs whole.
_SMALL = 1 / 256
_DEPTHS = 2, 4, 1, 8, 16, math.inf
# For holding a byte, as multiples of the time that the shelf takes for it.
_PRICES, _PRICES_WITHOUT_THE_SHELF = (1, 1 / 4, 4, 16), (1 / 4, 1, 4, 16, 64, 1024)
# Of the room: what tensors leave to the tiles, by going to the shelf.
_FOR_TILES = 1 / 8, 1 / 4, 1 / 2, 1
# Likewise: what they may take on a CPU, if there is a shelf. Large tensors that come and go leave
# gaps in the heap. And the system keeps the shelf's file in memory while it has any to spare.
_HELD_ON_A_CPU = 1 / 4


def works_on_images(node: Node) -> bool:
    return sliding.is_of_images(node) or node.kind in (LOAD, STORE)


class Planner:
    """For one graph, which it leaves as it is. The arguments are as for a `nest.search.Search`."""

    def __init__(
        self, graph: Graph, extents: Extents, setting: Setting, room: float, exact: Collection[Any]
    ) -> None:
        self._graph, self._extents, self._setting = graph.copy(), extents, setting
        graph, small = self._graph, room * _SMALL
        large = {
            x for x in graph.nodes if any(extents.bytes(y) > small for y in x.inputs + x.outputs)
        }
        pinned = extremes.leading_to(graph, exact)
        prepare(graph, large - pinned)
        cuts = follow_axes(graph, extents, PossibleCuts(setting.compiles), small, pinned)
        self._flows = Flows(graph, cuts, extents)
        self._placings: dict[Any, Placing] = {}
        self._grids: dict[Any, Grids] = {}

    def within(self, room: float, *, shelves: bool) -> Graph | None:
        """A graph with sweeps that fit, or that come nearest. None if nothing can be swept."""
        best: Placed | None = None
        for_held = room * (_HELD_ON_A_CPU if self._setting.is_on_cpu else 1)

        def rank(peak: float, seconds: float) -> tuple[float, float]:
            return max(peak, room), seconds

        placings = self._all_placings(_PRICES if shelves else _PRICES_WITHOUT_THE_SHELF)
        bounds = {x: rank(x.least_peak(shelves=shelves), self._least_seconds(x)) for x in placings}
        for placing in sorted(bounds, key=bounds.__getitem__):
            if best and rank(*best[1:]) <= bounds[placing]:
                break
            for share in _FOR_TILES if shelves else [0]:
                placed = placing.within(room, self._grids_of, room * share, for_held)
                best = min(best or placed, placed, key=lambda each: rank(*each[1:]))
        return best and graph_of(best, self._graph, self._extents)

    def _all_placings(self, prices: Collection[float]) -> Iterator[Placing]:
        for place, levels in enumerate(self._all_levels):
            for price in prices:
                if (place, price) not in self._placings:
                    holding = Holding(
                        self._flows, levels, self._extents, price * timing.PIECES_SECONDS
                    )
                    self._placings[place, price] = Placing(
                        self._graph, holding.steps(), self._extents
                    )
                if self._placings[place, price].sweeps:
                    yield self._placings[place, price]

    @functools.cached_property
    def _all_levels(self) -> list[dict[Node, int]]:
        """Norms end each sweep early, and then most depths give the same."""
        found: list[dict[Node, int]] = []
        for levels in map(self._flows.levels, _DEPTHS if self._flows.cuts else ()):
            found += [levels] * (levels not in found)
        return found

    def _least_seconds(self, placing: Placing) -> float:
        nodes = (node for sweep in placing.sweeps.values() for node in sweep.cuts)
        return sum(map(self._flows.seconds.__getitem__, nodes))

    def _grids_of(self, sweep: Sweep) -> Grids:
        if (key := (tuple(sweep.cuts), frozenset(sweep.results))) not in self._grids:
            self._grids[key] = Grids(sweep, self._flows.seconds, self._extents, self._setting)
        return self._grids[key]
