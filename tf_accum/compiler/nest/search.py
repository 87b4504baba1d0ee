"""Finds the quickest schedule for a nest's graph that fits in some room.

It tries loops around the largest tensors, then around smaller ones too. For each it tries to keep
everything, and then to recompute more and more. Where it may, it first cuts images into sweeps,
and does the same for what those leave whole.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tf_accum.compiler.graph import LOAD, STORE, Graph, Node
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest import timing
from tf_accum.compiler.nest.checkpoints import Checkpoints
from tf_accum.compiler.nest.fusion import fuse
from tf_accum.compiler.nest.sequence import in_sequence
from tf_accum.compiler.nest.tasks import Action, Estimate, Tasks
from tf_accum.compiler.nest.transient import Transients
from tf_accum.compiler.nest.trips import Trips
from tf_accum.compiler.rules import expansions
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.propagation import PossibleCuts
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.sweep import planner

# As parts of the room: a tensor that no step waits for; the least that may be worth a loop; and
# what a tile of that should be able to shrink to.
_SMALL, _LEAST_LARGE, _TILE = 1 / 2048, 1 / 128, 1 / 32
# A tensor that is worth slower ops, if those let it be cut.
_IN_THE_WAY = 1 / 4
# The largest that is packed into bits.
_LARGEST_MASK = 1 / 16
_SEGMENTS = 1, 2, 3, 4, 6, 8, 11, 14, 18, 24, 32, 64
_MOST_RISES = 2
# Of time in bytes, as multiples of `Checkpoints.price`.
_PRICES = 1 / 256, 1 / 16, 1 / 4, 1, 4
_PRICE_OF_CHEAP_OPS = 2
# Recomputing those twice may help a schedule that takes up to so many times the room.
_WITHIN_REACH = 2
_MOST_SWEEPINGS = 2
# Sweeps that fit, and take at most so many times the plain time, end the search.
_QUICK_ENOUGH = 3


class Candidate(NamedTuple):
    """`recipe` has the segments and the price by which it recomputes, if it does."""

    tasks: Tasks
    actions: Sequence[Action]
    estimate: Estimate
    checkpoints: Checkpoints | None = None
    recipe: tuple[int, float] = (1, 0)


@dataclasses.dataclass
class Search:
    """For one nest.

    Attributes:
        sums: The places of the graph's outputs that are added to a sum as soon as they are made.
        room: In bytes.
        shelves: Whether what is kept goes to the shelf.
        tables: A schedule's `shared_tables`.
        exact: The keys of values that another part of the step computes too, and must have alike
            to the last bit.
    """

    graph: Graph
    extents: Extents
    setting: Setting
    sums: Collection[int]
    room: float
    shelves: bool
    tables: frozenset
    exact: Collection[Any]

    def __post_init__(self) -> None:
        self._small, self._cuts = self.room * _SMALL, PossibleCuts(self.setting.compiles)
        self._traced: dict[Tasks, Checkpoints] = {}
        nodes = (node for node in self.graph.nodes if node.kind not in (LOAD, STORE))
        self.plain_seconds = sum(timing.seconds_of(node, self.extents) for node in nodes)
        extremes.give_own_extremes(self.graph)
        large = self._large(self.graph, _LEAST_LARGE)
        expansions.expand(self.graph, {x for x in large if x.kind not in expansions.SLOWER})

    def best(self, room: float) -> Candidate:
        """If none fits, the one that comes nearest. `room` may be less than at first."""
        swept = self._with_sweeps(room) if self.setting.may_sweep else None
        if swept and _rank(swept, room) <= (room, _QUICK_ENOUGH * self.plain_seconds):
            return swept
        plain = self._without_sweeps(room)
        return min(plain, swept or plain, key=lambda each: _rank(each, room))

    def _with_sweeps(self, room: float) -> Candidate | None:
        """If what they leave whole takes more than they have allowed for, they get less room."""
        if not any(map(planner.works_on_images, self.graph.nodes)):
            return None
        found, own = list[Candidate](), room
        while len(found) < _MOST_SWEEPINGS and (
            graph := self._planner.within(own, shelves=self.shelves)
        ):
            found.append(dataclasses.replace(self, graph=graph)._without_sweeps(room))
            if not 0 < (excess := found[-1].estimate.peak - room) < own / 4:
                break
            own -= 1.25 * excess
        return min(found, key=lambda each: _rank(each, room), default=None)

    @functools.cached_property
    def _planner(self) -> planner.Planner:
        return planner.Planner(self.graph, self.extents, self.setting, self.room, self.exact)

    def _without_sweeps(self, room: float) -> Candidate:
        best: Candidate | None = None
        for candidates in (self._once, self._twice):
            for tasks in sorted(self._all_tasks, key=lambda each: each.least_peak > room):
                at_least = max(tasks.least_peak, room), sum(task.seconds for task in tasks.all)
                if best and _rank(best, room) <= at_least:
                    continue
                for candidate in candidates(tasks, room):
                    best = min(best or candidate, candidate, key=lambda each: _rank(each, room))
            assert best is not None
            if not room < best.estimate.peak < room * _WITHIN_REACH:
                break
        assert best is not None
        return self._with_less_repeated(best, room)

    def schedule_of(self, candidate: Candidate) -> Schedule:
        return in_sequence(
            candidate.tasks, candidate.actions, candidate.estimate.sizes, self._small
        )

    @functools.cached_property
    def _all_tasks(self) -> list[Tasks]:
        """If a softmax keeps a large tensor from being cut, also those with it spelled out."""
        found = list(self._fused(self.graph))
        made = (x for task in found[-1].all for x in task.outputs if x not in task.views)
        if all(found[-1].bytes[value] <= self.room * _IN_THE_WAY for value in made):
            return found
        graph = self.graph.copy()
        blocking = {x for x in self._large(graph, _IN_THE_WAY) if x.kind in expansions.SLOWER}
        return found + (list(self._fused(graph))[1:] if expansions.expand(graph, blocking) else [])

    def _large(self, graph: Graph, share: float) -> set[Node]:
        """Those that may be rewritten, and have a tensor of more than that share of the room."""
        least, size_of = self.room * share, self.extents.bytes
        found = (x for x in graph.nodes if any(size_of(y) > least for y in x.inputs + x.outputs))
        return set(found) - extremes.leading_to(graph, self.exact)

    def _fused(self, graph: Graph) -> Iterator[Tasks]:
        """With no loops at first. Each later one takes in the tensors of the next smaller order."""
        sizes = {self.extents.bytes(value) for node in graph.nodes for value in node.outputs}
        orders = {
            int(math.log2(min(x, self.room))) for x in sizes if x > max(self.room * _LEAST_LARGE, 1)
        }
        seen, pinned = [], extremes.leading_to(graph, self.exact)
        for large in [math.inf, *(2**order - 1 for order in sorted(orders, reverse=True))]:
            transients = Transients(
                graph, self.extents, self._cuts, large, self.room * _TILE, pinned
            )
            if transients.values not in seen:
                seen.append(transients.values)
                schedule = fuse(graph, self.extents, transients, self._small)
                schedule.shared_tables = self.tables
                outputs = enumerate(schedule.graph.outputs)
                lasting = {value for place, value in outputs if place not in self.sums}
                yield Tasks(schedule, self.extents, self.setting, lasting)

    def _once(self, tasks: Tasks, room: float) -> Iterator[Candidate]:
        yield (plain := Candidate(tasks, tasks.as_traced, tasks.estimate(tasks.as_traced, room)))
        unbounded = tasks.estimate(tasks.as_traced, math.inf)
        if plain.estimate.peak <= room and plain.estimate == unbounded:
            return
        yield from self._recomputing(tasks, self._as_traced(tasks), room)

    def _twice(self, tasks: Tasks, room: float) -> Iterator[Candidate]:
        """A segment that is recomputed need not keep the results of its cheap ops either."""
        once = self._as_traced(tasks)
        cheap = once.to_repeat(1, once.price * _PRICE_OF_CHEAP_OPS, once.turn)
        return self._recomputing(tasks, self._checkpoints(tasks, once.in_order(cheap, {})), room)

    def _as_traced(self, tasks: Tasks) -> Checkpoints:
        if tasks not in self._traced:
            self._traced[tasks] = self._checkpoints(tasks, tasks.as_traced)
        return self._traced[tasks]

    def _checkpoints(self, tasks: Tasks, actions: Sequence[Action]) -> Checkpoints:
        return Checkpoints(tasks, actions, Trips(tasks, self._small, self.room * _LARGEST_MASK))

    def _recomputing(
        self, tasks: Tasks, checkpoints: Checkpoints, room: float
    ) -> Iterator[Candidate]:
        """With ever more segments, until that only takes more memory."""
        least, rises = math.inf, 0
        for segments in _SEGMENTS:
            peaks = []
            for price in (checkpoints.price * each for each in _PRICES):
                repeated = checkpoints.to_repeat(segments, price, checkpoints.turn)
                actions = checkpoints.actions(repeated, shelves=self.shelves)
                estimate = tasks.estimate(actions, room)
                yield Candidate(tasks, actions, estimate, checkpoints, (segments, price))
                peaks.append(estimate.peak)
                if estimate.peak > room:  # A higher price would keep still more.
                    break
            least, rises = min(least, peaks[0]), rises + 1 if peaks[0] >= least else 0
            if rises > _MOST_RISES:
                return

    def _with_less_repeated(self, best: Candidate, room: float) -> Candidate:
        """As far as there is room, the end of the forward pass keeps all that it would."""
        tasks, checkpoints = best.tasks, best.checkpoints
        if checkpoints is None or best.estimate.peak > room:
            return best
        found = [best]

        def is_no_worse(stop: int) -> bool:
            actions = checkpoints.actions(
                checkpoints.to_repeat(*best.recipe, stop), shelves=self.shelves
            )
            found.append(best._replace(actions=actions, estimate=tasks.estimate(actions, room)))
            return _rank(found[-1], room) <= _rank(best, room)

        bisect.bisect_left(range(checkpoints.turn), True, key=is_no_worse)
        return min(found, key=lambda each: _rank(each, room))


def _rank(candidate: Candidate, room: float) -> tuple[float, float]:
    return max(candidate.estimate.peak, room), candidate.estimate.seconds
