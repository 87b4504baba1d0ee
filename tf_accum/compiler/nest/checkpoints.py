"""Chooses what the forward pass keeps for the backward pass, and what that computes again.

The forward pass is cut into *segments*, at the places where least passes from one to the next. The
backward pass can then recompute one segment at a time. Within them, a minimum cut finds the least
sum of the bytes that are kept and the time that is spent again, at a given price of time in bytes.
"""

import functools
import itertools
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf
from scipy import sparse
from scipy.sparse import csgraph

from tf_accum.compiler.graph import SHELVE, UNSHELVE, Value, has_effect
from tf_accum.compiler.nest import timing
from tf_accum.compiler.nest.tasks import Action, Again, Task, Tasks

# SciPy's capacities are int32. All the bytes together count as the first of these.
_ALL_BYTES, _UNCUTTABLE = 1 << 26, 1 << 30
_SOURCE, _SINK = 0, 1


class Checkpoints:
    """No op says which pass it is of. The forward one ends where most waits for a later op.

    Args:
        small: A tensor of no more bytes than this is not worth a trip to the shelf.
    """

    def __init__(self, tasks: Tasks, small: float) -> None:
        self._tasks, self._small = tasks, small
        waiting = tasks.alive(tasks.as_traced, ()) - [task.scratch for task in tasks.all]
        self.turn = int(waiting.argmax()) + 1 if tasks.all else 0
        self._forward, self._backward = tasks.all[: self.turn], tasks.all[self.turn :]
        self._places = {task: place for place, task in enumerate(self._forward)}
        self._saved = dict.fromkeys(
            x for task in self._backward for x in task.inputs if tasks.makers[x] in self._places
        )
        # For each value of the forward pass: what keeping it takes, and its last use there.
        self._bytes: dict[Value, float] = {}
        self._last: dict[Value, int] = {}
        self._crossings: dict[int, frozenset[Value]] = {}
        for place, task in enumerate(self._forward):
            self._last.update(dict.fromkeys([*task.inputs, *task.outputs], place))
            for value in task.outputs:
                shared = (self._bytes.get(each, 0) for each in task.views.get(value, ()))
                self._bytes[value] = sum(shared) if value in task.views else tasks.bytes[value]

    @functools.cached_property
    def price(self) -> float:
        """In bytes for a second: that at which keeping all costs as much as recomputing all."""
        seconds = sum(task.seconds for task in self._forward)
        return sum(map(self._bytes.__getitem__, self._saved)) / max(seconds, timing.OP_SECONDS)

    def _crossing(self, segments: int) -> frozenset[Value]:
        """The values that pass between so many segments."""
        if segments not in self._crossings:
            even = self._between(np.ones(segments))
            each = sum(map(self._bytes.__getitem__, even)) / max(segments - 1, 1)
            # While a segment is recomputed, those before it are still kept. So it gets less.
            shares = self._sums[0][-1] / segments + each * (
                (segments - 1) / 2 - np.arange(segments)
            )
            self._crossings[segments] = self._between(np.maximum(shares, 1))
        return self._crossings[segments]

    @functools.cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Before each task: the bytes for the backward pass, and those for the rest of this one."""
        saved, crossing = np.zeros(self.turn + 1), np.zeros(self.turn + 1)
        for value, size in self._bytes.items():
            after = self._places[self._tasks.makers[value]] + 1
            saved[after] += size * (value in self._saved)
            crossing[after] += size
            crossing[self._last[value] + 1] -= size
        return saved.cumsum(), crossing.cumsum()

    def _between(self, shares: np.ndarray) -> frozenset[Value]:
        """The values that pass between segments with about those shares of what is saved."""
        (saved, crossing), starts = self._sums, np.zeros(self.turn + 1, int)
        shares = shares * saved[-1] / shares.sum()
        middles = np.searchsorted(saved, shares.cumsum() - shares / 2)
        for i, (first, last) in enumerate(itertools.pairwise(middles)):
            distance = np.abs(saved[first : last + 1] - shares[: i + 1].sum())
            starts[first + np.argmin(crossing[first : last + 1] + distance / 4)] = 1
        segment, makers = starts.cumsum(), self._tasks.makers
        return frozenset(
            x for x, last in self._last.items() if segment[last] != segment[self._places[makers[x]]]
        )

    def to_repeat(self, segments: int, price: float, stop: int) -> frozenset[Task]:
        """The tasks that run again. None is at the place `stop` or after it."""
        fixed = self._crossing(segments).union(self._tasks.lasting)
        vertices = {x: i for i, x in enumerate([*self._forward, *self._bytes], _SINK + 1)}
        scale = _ALL_BYTES / max(sum(self._bytes.values()), 1)
        # What runs again, and what the backward pass needs, ends up on the sink's side.
        edges = [(vertices[value], _SINK, _UNCUTTABLE) for value in self._saved]
        for place, task in enumerate(self._forward):
            own, cost = vertices[task], min(1 + int(task.seconds * price * scale), _UNCUTTABLE)
            is_free = task.may_repeat and place < stop and fixed.isdisjoint(task.outputs)
            edges.append((_SOURCE, own, cost if is_free else _UNCUTTABLE))
            edges += [(vertices[value], own, _UNCUTTABLE) for value in task.inputs]
            kept = (value for value in task.outputs if value not in fixed)
            edges += [(own, vertices[x], int(self._bytes[x] * scale)) for x in kept]
        tails, heads, capacities = np.array(edges, np.int32).reshape(-1, 3).T
        network = sparse.csr_matrix((capacities, (tails, heads)), [len(vertices) + 2] * 2)
        spare = (network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow) > 0
        reached = set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False))
        return frozenset(task for task in self._forward if vertices[task] in reached)

    def actions(self, repeated: Collection[Task], *, shelves: bool) -> list[Action]:
        """A task runs again just before its result is first needed."""
        makers = self._tasks.makers
        needed = [
            *self._saved,
            *(x for task in self._forward if task in repeated for x in task.inputs),
        ]
        shelved = dict.fromkeys(
            x
            for x in needed
            if shelves and makers[x] not in repeated and self._is_worth_shelving(x)
        )
        receipts = {value: self._receipt(value) for value in shelved}
        leaving: dict[int, list[Action]] = {}
        for value, (there, _) in receipts.items():
            leaving.setdefault(self._last[value], []).append(there)
        actions: list[Action] = []
        for place, action in enumerate(self._tasks.as_traced[: self.turn]):
            actions += [action, *leaving.get(place, ())]

        def latest(value: Value) -> Value | Again:
            return Again(value) if value in shelved or makers[value] in repeated else value

        done: set[Task | Value] = set()

        def before(task: Task) -> Iterator[Action]:
            for value in task.inputs:
                if value in shelved and value not in done:
                    done.add(value)
                    yield receipts[value][1]

        for task in self._backward:
            for due in self._due(task, repeated, done):
                inputs, outputs = list(map(latest, due.inputs)), list(map(Again, due.outputs))
                actions += [*before(due), Action(due, inputs, outputs)]
            actions += [*before(task), Action(task, list(map(latest, task.inputs)), task.outputs)]
        return self._pruned(actions)

    def _due(self, task: Task, repeated: Collection[Task], done: set) -> list[Task]:
        """Those that must run again before it."""
        found, pending = [], [task]
        while pending:
            for maker in map(self._tasks.makers.__getitem__, pending.pop().inputs):
                if maker in repeated and maker not in done:
                    done.add(maker)
                    found.append(maker)
                    pending.append(maker)
        return sorted(found, key=self._places.__getitem__)

    def _is_worth_shelving(self, value: Value) -> bool:
        is_plain = value.dtype not in (tf.resource, tf.string, tf.variant)
        return is_plain and self._bytes[value] > self._small and value not in self._tasks.lasting

    def _receipt(self, value: Value) -> tuple[Action, Action]:
        """The actions that take a value to the shelf, and back."""
        size = self._tasks.bytes[value]
        seconds = timing.SHELF_SECONDS * size / 2
        there, back = Task(SHELVE, [value], [], seconds), Task(UNSHELVE, [], [value], seconds, size)
        return Action(there, [value], []), Action(back, [], [Again(value)])

    def _pruned(self, actions: list[Action]) -> list[Action]:
        """Less the first runs of what only the backward pass needs."""
        needed, left = set(self._tasks.schedule.graph.outputs), []
        for action in reversed(actions):
            step = action.task.step
            is_due = step == SHELVE or (hasattr(step, "effect") and has_effect(step))
            if is_due or not needed.isdisjoint(action.outputs):
                needed.update(action.inputs)
                left.append(action)
        return left[::-1]
