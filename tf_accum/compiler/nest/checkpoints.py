"""Chooses what the forward pass keeps for the backward pass, and what that computes again.

The forward pass is cut into *segments*, at the places where least passes from one to the next. The
backward pass can then recompute one segment at a time. Within them, a minimum cut finds the least
sum of the bytes that are kept and the time that is spent again, at a given price of time in bytes.
"""

import collections
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tf_accum.compiler import mincut
from tf_accum.compiler.graph import Node, has_effect
from tf_accum.compiler.nest import timing
from tf_accum.compiler.nest.tasks import Action, Again, Tasks, value_in
from tf_accum.compiler.nest.trips import Trip, Trips


class Checkpoints:
    """For some actions, which go by their places. They may be the result of another instance.

    No op says which pass it is of. The forward one is taken to end where most waits for later.

    Attributes:
        turn: The number of actions in the forward pass.
    """

    def __init__(self, tasks: Tasks, actions: Sequence[Action], trips: Trips) -> None:
        self._tasks, self._actions, self._trips = tasks, actions, trips
        waiting = tasks.alive(actions, ()) - [action.task.scratch for action in actions]
        self.turn = int(waiting.argmax()) + 1 if actions else 0
        self._makers = {x: place for place, action in enumerate(actions) for x in action.outputs}
        later = (x for action in actions[self.turn :] for x in action.inputs)
        self._saved = dict.fromkeys(x for x in later if self._makers[x] < self.turn)
        # For each value of the forward pass: what keeping it takes, and its last use there.
        self._bytes: dict[Any, float] = {}
        self._last: dict[Any, int] = {}
        self._crossings: dict[int, frozenset[Any]] = {}
        for place, (task, inputs, outputs) in enumerate(actions[: self.turn]):
            self._last.update(dict.fromkeys([*inputs, *outputs], place))
            for own, value in zip(outputs, task.outputs, strict=True):
                shared = (
                    self._bytes[x] for x in inputs if value_in(x) in task.views.get(value, ())
                )
                is_view = value in task.views
                self._bytes[own] = sum(shared) if is_view else trips.bytes_to_keep(value)

    @functools.cached_property
    def price(self) -> float:
        """In bytes for a second: that at which keeping all costs as much as recomputing all."""
        seconds = sum(action.task.seconds for action in self._actions[: self.turn])
        return sum(map(self._bytes.__getitem__, self._saved)) / max(seconds, timing.OP_SECONDS)

    def _crossing(self, segments: int) -> frozenset[Any]:
        """The values that pass between so many segments."""
        if segments not in self._crossings:
            even = self._between(np.ones(segments))
            each = sum(map(self._bytes.__getitem__, even)) / max(segments - 1, 1)
            # While a segment is recomputed, those before it are still kept. So it gets less.
            more = each * ((segments - 1) / 2 - np.arange(segments))
            shares = np.maximum(self._sums[0][-1] / segments + more, 1)
            self._crossings[segments] = self._between(shares)
        return self._crossings[segments]

    @functools.cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Before each action: the bytes for the backward pass, and those for the rest of this."""
        saved, crossing = np.zeros(self.turn + 1), np.zeros(self.turn + 1)
        for value, size in self._bytes.items():
            after = self._makers[value] + 1
            saved[after] += size * (value in self._saved)
            crossing[after] += size
            crossing[self._last[value] + 1] -= size
        return saved.cumsum(), crossing.cumsum()

    def _between(self, shares: np.ndarray) -> frozenset[Any]:
        """The values that pass between segments with about those shares of what is saved."""
        (saved, crossing), starts = self._sums, np.zeros(self.turn + 1, int)
        shares = shares * saved[-1] / shares.sum()
        middles = np.searchsorted(saved, shares.cumsum() - shares / 2)
        for i, (first, last) in enumerate(itertools.pairwise(middles)):
            distance = np.abs(saved[first : last + 1] - shares[: i + 1].sum())
            starts[first + np.argmin(crossing[first : last + 1] + distance / 4)] = 1
        segment = starts.cumsum().tolist()
        return frozenset(
            x for x, at in self._last.items() if segment[at] > segment[self._makers[x]]
        )

    def to_repeat(self, segments: int, price: float, stop: int) -> frozenset[int]:
        """The actions that run again. None is at the place `stop` or after it."""
        fixed = self._crossing(segments).union(self._tasks.lasting)
        costs, edges = dict[int, float](), list[tuple[Any, Any, float]]()
        for place, (task, inputs, outputs) in enumerate(self._actions[: self.turn]):
            is_free = task.may_repeat and place < stop and fixed.isdisjoint(outputs)
            costs[place] = 1 + task.seconds * price if is_free else mincut.NEVER
            edges += [(value, place, mincut.NEVER) for value in inputs]
            edges += [(place, x, self._bytes[x]) for x in outputs if x not in fixed]
        return frozenset(mincut.cheapest(costs, edges, self._saved).intersection(costs))

    def actions(self, repeated: Collection[int], *, shelves: bool) -> list[Action]:
        """With a trip for each tensor that is kept, and is worth one."""
        needed = [*self._saved, *(x for i in sorted(repeated) for x in self._actions[i].inputs)]
        kept = dict.fromkeys(x for x in needed if self._makers[x] not in repeated)
        options = ((x, self._trips.find(x, self._bytes[x], shelves=shelves)) for x in kept)
        return self.in_order(repeated, {value: trip for value, trip in options if trip})

    def in_order(self, repeated: Collection[int], trips: Mapping[Any, Trip]) -> list[Action]:
        """An action runs again, and a tensor comes back, just before it is first needed."""
        leaving = collections.defaultdict(list)
        for value, trip in trips.items():
            leaving[self._last[value]].append(trip.there)
        found: list[Action] = []
        for place, action in enumerate(self._actions[: self.turn]):
            found += [action, *leaving[place]]
        latest: dict[Any, Again] = {}
        for place in range(self.turn, len(self._actions)):
            for due in self._due(place, repeated, latest):
                task, inputs, outputs = self._actions[due]
                for value in (x for x in inputs if x in trips and x not in latest):
                    found.append(trips[value].back)
                    (latest[value],) = found[-1].outputs
                if due != place:
                    latest.update((x, Again(value_in(x))) for x in outputs)
                own = ([latest.get(x, x) for x in values] for values in (inputs, outputs))
                found.append(Action(task, *own))
        return self._pruned(found)

    def _due(self, place: int, repeated: Collection[int], done: Collection[Any]) -> list[int]:
        """An action, after those that have yet to run again for it."""
        found, pending = {place}, [place]
        while pending:
            for value in self._actions[pending.pop()].inputs:
                if (maker := self._makers[value]) in repeated and not (
                    value in done or maker in found
                ):
                    found.add(maker)
                    pending.append(maker)
        return sorted(found)

    def _pruned(self, actions: list[Action]) -> list[Action]:
        """Less the first runs of what only the backward pass needs."""
        needed, left = set[Any](self._tasks.schedule.graph.outputs), []
        for action in reversed(actions):
            step = action.task.step
            if (isinstance(step, Node) and has_effect(step)) or not needed.isdisjoint(
                action.outputs
            ):
                needed.update(action.inputs)
                left.append(action)
        return left[::-1]
