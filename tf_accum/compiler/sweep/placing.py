"""Shares the room among the tensors that are held and the tiles, and writes down the outcome."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_accum.compiler.graph import LOAD, STORE, SWEEP, Graph, Node, Value, receipt_for
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.sweep.grids import Grids
from tf_accum.compiler.sweep.sweep import Sweep, SweepPlan


class Placed(NamedTuple):
    """Each step is a whole node or a sweep's `SweepPlan`. `peak` is the most during any sweep."""

    steps: list[Any]
    peak: float
    seconds: float


class Placing:
    """For the steps that a `Holding` has made of a graph."""

    def __init__(self, graph: Graph, steps: Sequence[Any], extents: Extents) -> None:
        sweeps = [step for step in steps if isinstance(step, Sweep)]
        whole = [*graph.outputs, *(x.value for own in sweeps for x in own.reads if x.is_whole)]
        for node in (x for x in steps if isinstance(x, Node) and x.kind != STORE):
            whole += node.inputs
        given = [x for own in sweeps for x in own.results if not own.part_of(x).is_whole]
        loaded = [x.outputs[0] for x in graph.nodes if x.kind == LOAD]
        stored = {x.inputs[0] for x in graph.nodes if x.kind == STORE}
        needed = set(whole)
        # What comes from another loop, or goes to one, lies on the shelf in any case.
        self._shelved = frozenset([*loaded, *stored.intersection(given)]) - needed
        self._steps = [x for x in steps if not self._is_absorbed(x)]
        lives = _lives(graph, self._steps, extents)
        moments = np.arange(len(self._steps))
        changes = np.zeros(len(self._steps) + 1)
        self._movable: dict[Value, np.ndarray] = {}
        self._uses = {value: life.uses for value, life in lives.items()}
        for value in given:
            if value not in needed and value not in self._shelved:
                life = lives[value]
                self._movable[value] = life.bytes * (
                    (life.first <= moments) & (moments <= life.last)
                )
        for life in (life for value, life in lives.items() if value not in self._shelved):
            changes[life.first] += life.bytes
            changes[life.last + 1] -= life.bytes
        self._alive = changes.cumsum()[:-1]
        self._fixed = self._alive - sum(self._movable.values())
        self.sweeps = {i: x for i, x in enumerate(self._steps) if isinstance(x, Sweep)}

    def _is_absorbed(self, step: Any) -> bool:
        if isinstance(step, Sweep) or step.kind not in (LOAD, STORE):
            return False
        return (step.outputs if step.kind == LOAD else step.inputs)[0] in self._shelved

    def least_peak(self, *, shelves: bool) -> float:
        """However small the tiles are."""
        alive = self._fixed if shelves else self._alive
        return float(alive[list(self.sweeps)].max(initial=0))

    def within(
        self, room: float, grids_of: Callable[[Sweep], Grids], for_tiles: float, for_held: float
    ) -> Placed:
        """Shelves tensors until the tiles can have up to `for_tiles` bytes, if that is not 0.

        Those that it leaves in memory then also take no more than `for_held`.
        """
        alive, shelved = self._alive.copy(), set(self._shelved)
        if for_tiles:
            allowed = np.full(len(alive), room)
            for now, sweep in self.sweeps.items():
                allowed[now] -= grids_of(sweep).best(for_tiles, self._shelved).bytes
            allowed = np.minimum(allowed, self._fixed + for_held)
            while value := self._next_to_shelve(alive - allowed, shelved):
                alive -= self._movable[value]
                shelved.add(value)
        plans = {
            now: grids_of(sweep).best(room - alive[now], frozenset(shelved))
            for now, sweep in self.sweeps.items()
        }
        peak = max(alive[now] + plan.bytes for now, plan in plans.items())
        steps = [plans.get(now, step) for now, step in enumerate(self._steps)]
        return Placed(steps, peak, sum(plan.seconds for plan in plans.values()))

    def _next_to_shelve(self, excess: np.ndarray, shelved: set[Value]) -> Value | None:
        """That which takes most off the excess, for the bytes that are then written and read."""
        excess = np.maximum(excess, 0)
        gains = {
            value: np.minimum(own, excess).sum() / (own.max() * (2 + self._uses[value]))
            for value, own in self._movable.items()
            if value not in shelved
        }
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and gains[best] > 0 else None


@dataclasses.dataclass
class _Life:
    bytes: float
    first: int
    last: int
    uses: int = 0


def _lives(graph: Graph, steps: Sequence[Any], extents: Extents) -> dict[Value, _Life]:
    """A view has the life of what it shows."""
    lives, shown = dict[Value, _Life](), dict[Value, list[_Life]]()
    for now, step in enumerate(steps):
        for life in (life for value in step.inputs for life in shown.get(value, ())):
            life.last, life.uses = now, life.uses + 1
        for value in step.results if isinstance(step, Sweep) else step.outputs:
            shared = None if isinstance(step, Sweep) else buffers.shared_inputs(step, value)
            if shared is None:
                lives[value] = _Life(extents.bytes(value), now, now)
            own = (life for each in shared or () for life in shown.get(each, ()))
            shown[value] = [lives[value]] if shared is None else list(own)
    for life in (life for value in graph.outputs for life in shown.get(value, ())):
        life.last = len(steps) - 1
    return lives


def graph_of(placed: Placed, old: Graph, extents: Extents) -> Graph:
    """A new one, in which each sweep is one node."""
    inputs = [dataclasses.replace(value, users=[]) for value in old.inputs]
    made: dict[Any, Any] = dict(zip(old.inputs, inputs, strict=True))
    receipts = {x.outputs[0]: made[x.inputs[0]] for x in old.nodes if x.kind == LOAD}
    nodes, latest = list[Node](), list[Node]()
    for step in placed.steps:
        if isinstance(step, Node):
            made[step] = node = step.copy(
                [made[x] for x in step.inputs], [made[x] for x in step.after]
            )
            made.update(zip(step.outputs, node.outputs, strict=True))
        else:
            node = _node_for(step, made, receipts, extents)
            node.after, latest = [*node.after, *latest], [node]
        nodes.append(node)
    for node in old.nodes:
        if node.kind == STORE and node not in made:
            made[node.outputs[0]] = receipts[node.inputs[0]]
    graph = Graph(inputs, nodes, [made[value] for value in old.outputs])
    graph.prune()
    return graph


def _node_for(
    plan: SweepPlan, made: dict[Any, Any], receipts: dict[Value, Value], extents: Extents
) -> Node:
    sweep = plan.sweep
    largest = max(sweep.cuts, key=lambda each: max(map(extents.bytes, each.outputs)))
    inputs = [(receipts if x in plan.shelved else made)[x] for x in sweep.inputs]
    after = list(dict.fromkeys(made[x] for each in sweep.cuts for x in each.after))
    node = Node(SWEEP, largest.op, inputs, largest.owner, after=after, payload=plan)
    for place, value in enumerate(sweep.results):
        if value in plan.shelved:
            own = receipts[value] = receipt_for(value, node, place)
        else:
            own = made[value] = dataclasses.replace(value, node=node, index=place, users=[])
        node.outputs.append(own)
    return node
