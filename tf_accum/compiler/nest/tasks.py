"""A nest's steps with their times and bytes, so that many orders can be tried quickly."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum.compiler.effects import Effect
from tf_accum.compiler.graph import (
    MARKER,
    ROW_WISE,
    STORE,
    SWEEP,
    Graph,
    Node,
    Value,
    is_on_demand,
    within,
)
from tf_accum.compiler.memory import buffers
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.liveness import profile_of
from tf_accum.compiler.nest import timing
from tf_accum.compiler.schedule import extremes
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.schedule import Loop, Schedule

# A CPU is fastest with tiles whose tensors fit in its caches. But if each tile also reads a tensor
# of about that size, such as all the keys, its own should be some times larger.
_AMPLE_BYTES, _AMPLE_OVER_REPEATED = 4 << 20, 4


class Tiles(NamedTuple):
    """How a loop's memory and time depend on the size of its tiles.

    Attributes:
        units: The length of its axis.
        ample: The largest size that brings speed.
        bytes: Those for each unit in a tile.
        seconds: Those for each tile, whatever its size.
    """

    units: int
    ample: int
    bytes: float
    seconds: float

    def size_within(self, room: float) -> int:
        """One that leaves no short tile at the end."""
        most = int(min(max(room / max(self.bytes, 1), 1), self.ample))
        return math.ceil(self.units / math.ceil(self.units / most))


@dataclasses.dataclass(eq=False)
class Task:
    """A whole node, or a loop.

    Attributes:
        step: A node or a loop; or the kind of node for one half of a `trips.Trip`.
        scratch: The bytes that it takes as it runs, beside its outputs and its tiles.
        may_repeat: Whether running it again later would give the same, and do nothing else.
        views: For an output with no buffer of its own, the inputs whose buffers it holds on to.
        overwritten: The inputs whose buffers its first output can take.
    """

    step: Any
    inputs: list[Value]
    outputs: list[Value]
    seconds: float
    scratch: float = 0
    may_repeat: bool = True
    views: dict[Value, list[Value]] = dataclasses.field(default_factory=dict)
    overwritten: Collection[Value] = ()
    tiles: Tiles | None = None


class Action(NamedTuple):
    """One run of a task. Its inputs and outputs are values, or `Again`s of them."""

    task: Task
    inputs: Sequence[Any]
    outputs: Sequence[Any]


@dataclasses.dataclass(eq=False)
class Again:
    """A value where it has been recomputed, or has come back from a trip."""

    value: Value


class Estimate(NamedTuple):
    """For some actions in order.

    Attributes:
        peak: In bytes, if each loop had the smallest tiles.
        sizes: For each action, that of its tiles.
        used: The peak with tiles of those sizes.
    """

    peak: float
    seconds: float
    sizes: list[int]
    used: float


class Tasks:
    """Those of a schedule that `fuse` has made.

    Args:
        lasting: The outputs that are needed to the end. The others are added to a sum at once.
    """

    def __init__(
        self, schedule: Schedule, extents: Extents, setting: Setting, lasting: Collection[Value]
    ) -> None:
        self.schedule, self.lasting = schedule, lasting
        self._extents, self._setting = extents, dataclasses.replace(setting, copied_parts=0)
        self.bytes: dict[Value, float] = {}
        steps = [x for x in schedule.steps if isinstance(x, Loop) or not is_on_demand(x)]
        self._writers = [x for x in schedule.graph.nodes if x.effect > Effect.CHECKS]
        self.all = [self._loop(x) if isinstance(x, Loop) else self._node(x) for x in steps]
        compared = {x for each in extremes.matches_in(schedule.graph) for x in each.sources}
        for task in self.all:
            task.may_repeat &= compared.isdisjoint(task.outputs)
            task.inputs = [x for x in dict.fromkeys(task.inputs) if x in self.bytes]

    def _is_written(self, handle: Value) -> bool:
        """Whether a variable may have changed by the time of a second read."""

        def may_write(node: Node) -> bool:
            markers = (x.payload for x in within([node]) if x.kind == MARKER)
            # A handle that an op has chosen may be any of them.
            handles = (x for x in node.inputs if x.dtype == tf.resource)
            return any(x.uses_variables for x in markers) or any(
                x is handle or x.node or handle.node for x in handles
            )

        return any(map(may_write, self._writers))

    def _node(self, node: Node) -> Task:
        extents, tables = self._extents, self.schedule.shared_tables
        task = Task(node, node.inputs, node.outputs, timing.seconds_of(node, extents))
        handles = [value for value in node.inputs if value.dtype == tf.resource]
        task.may_repeat = node.effect <= Effect.READS and not any(map(self._is_written, handles))
        task.may_repeat &= node.kind not in (STORE, SWEEP)  # They have been weighed already.
        self.bytes.update((value, extents.bytes(value)) for value in node.outputs)
        if node.bodies or node.kind == ROW_WISE:
            self._function(node, task)
            return task
        for value in node.outputs:
            if (shared := buffers.shared_inputs(node, value, tables)) is not None:
                task.views[value] = shared
        scratch = buffers.scratch_of(node, extents, self._setting)
        task.scratch = sum(min(each.bytes, each.most) for each in scratch)
        if node.kind == MARKER and node.payload.uses_variables and node.inputs:
            task.scratch += self._setting.update_bytes
        task.overwritten = [
            x for y in node.outputs for x in node.inputs if buffers.may_overwrite(node, x, y)
        ]
        return task

    def _function(self, node: Node, task: Task) -> None:
        """What is left when it ends is in its outputs: in its lists, as far as no other has it."""
        profile = profile_of(Graph([], [node], node.outputs), self._extents, self._setting)
        end = max((each.last for each in profile.buffers), default=0)
        left = sum(x.bytes * x.copies * x.share for x in profile.buffers if x.last == end)
        lists = [value for value in node.outputs if value.dtype == tf.variant]
        rest = max(left - sum(self.bytes[value] for value in node.outputs), 0)
        self.bytes.update((value, rest / len(lists)) for value in lists)
        task.scratch = max(profile.peak().total - left, 0)

    def _loop(self, loop: Loop) -> Task:
        extents, tiling, size_of = self._extents, self.schedule.tiling, self._extents.bytes
        taken, units = tiling.taken_by(loop.nodes), extents.number(loop.axis.length)
        self.bytes.update((value, size_of(value)) for value in loop.exits)
        joined = [x for x in loop.exits if isinstance(tiling.layout_of(x), int)]
        made = [
            x for node in loop.nodes for x in node.outputs if isinstance(tiling.layout_of(x), int)
        ]
        repeated = [size_of(x) for x in loop.exits if x not in joined] * 2 + [
            size_of(value)
            for node in filter(is_costly, loop.nodes)
            for place, value in enumerate(node.inputs)
            if place not in tiling.cuts[node].factor.ins
        ]
        large = (_AMPLE_OVER_REPEATED * size for size in repeated if size > _AMPLE_BYTES / 2)
        ample = max(large, default=_AMPLE_BYTES) * units / max(map(size_of, made), default=1)
        ample = min(math.ceil(ample), units) if self._setting.is_on_cpu else units
        profile = profile_of(
            Schedule(Graph([], [], loop.exits), tiling, [loop]), extents, self._setting
        )
        fixed, for_a_unit = profile.peak(1).total, profile.peak(units // 2).tiles / (units // 2)
        turn = (
            timing.TURN_SECONDS
            + timing.OP_SECONDS * len(loop.nodes)
            + timing.BYTE_SECONDS * 2 * sum(repeated)
        )
        seconds = sum(timing.seconds_of(node, extents, is_tiled=True) for node in loop.nodes)
        seconds += timing.BYTE_SECONDS * 2 * sum(map(size_of, joined))
        scratch = max(fixed - for_a_unit - sum(map(size_of, loop.exits)), 0)
        task = Task(loop, [value for value, _ in taken], loop.exits, seconds, scratch)
        task.tiles = Tiles(units, ample, for_a_unit, turn)
        return task

    @functools.cached_property
    def as_traced(self) -> list[Action]:
        return [Action(task, task.inputs, task.outputs) for task in self.all]

    @functools.cached_property
    def least_peak(self) -> float:
        """No order takes fewer bytes."""
        results = (self.bytes[x] for task in self.all for x in task.outputs if x not in task.views)
        return max(results, default=0)

    def alive(self, actions: Sequence[Action], lasting: Collection[Value]) -> np.ndarray:
        """The bytes during each action, but for a loop's tiles."""
        held: dict[Any, Sequence[int]] = {}
        sizes, firsts, lasts = list[float](), list[int](), list[int]()
        overwriting: list[tuple[int, list[int]]] = []
        for now, (task, inputs, outputs) in enumerate(actions):
            given = {value_in(each): held.get(each, ()) for each in inputs}
            for own in given.values():
                for buffer in own:
                    lasts[buffer] = now
            for each in outputs:
                if (value := value_in(each)) in task.views:
                    held[each] = [x for source in task.views[value] for x in given.get(source, ())]
                    continue
                if task.overwritten:
                    sources = [x for source in task.overwritten for x in given.get(source, ())]
                    overwriting.append((len(sizes), sources))
                held[each] = [len(sizes)]
                sizes.append(self.bytes[value])
                firsts.append(now)
                lasts.append(now)
        for buffer in (x for value in lasting for x in held.get(value, ())):
            lasts[buffer] = len(actions) - 1
        for buffer, sources in overwriting:
            firsts[buffer] += any(lasts[each] == firsts[buffer] for each in sources)
        changes = np.bincount(np.array(firsts, int), sizes, len(actions) + 1)
        changes -= np.bincount(np.array(lasts, int) + 1, sizes, len(actions) + 1)
        return np.cumsum(changes)[:-1] + [action.task.scratch for action in actions]

    def estimate(self, actions: Sequence[Action], room: float) -> Estimate:
        """Each loop gets the tiles that there is room for."""
        alive, sizes = self.alive(actions, self.lasting), [0] * len(actions)
        seconds = sum(action.task.seconds for action in actions)
        used = alive.copy()
        for now, action in enumerate(actions):
            if tiles := action.task.tiles:
                sizes[now] = tiles.size_within(room - alive[now])
                seconds += tiles.seconds * math.ceil(tiles.units / sizes[now])
                alive[now] += tiles.bytes
                used[now] += tiles.bytes * sizes[now]
        return Estimate(float(alive.max(initial=0)), seconds, sizes, float(used.max(initial=0)))


def value_in(each: Any) -> Value:
    return each.value if type(each) is Again else each
