"""Fits a recorded step into some room, where tiles of rows are not enough."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tf_accum.compiler.graph import Node, Value, ancestors
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents, proven_shapes
from tf_accum.compiler.nest.nesting import Nested, Nesting
from tf_accum.compiler.schedule.findings import only_for_the_update
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.recording import Recording

# Of the room: a tensor of all rows that is in the way. And of that one: those that go with it.
_IN_THE_WAY, _ALIKE = 1 / 8, 1 / 16


@dataclasses.dataclass
class Fitting:
    """For one batch.

    Attributes:
        merged: For a schedule, gives what `profile_of` takes under that name.
        images: For each part of the batch, whether the schedule need only serve rows of its shape
            in this one. Sweeps need that, if the trace has left the shape open.
    """

    recording: Recording
    extents: Extents
    setting: Setting
    merged: Callable[[Schedule], Mapping[Value, int]] | None = None
    images: Sequence[bool] = ()

    def within(self, schedule: Schedule, room: float, *, shelves: bool = False) -> Nested:
        """Gives nests to the recording's schedule for tiles of one row, or to another in its place.

        A symmetric loss needs its pairs by rows and by columns. Loops over rows have to join them,
        so they are better left out of those loops, to a nest that makes them along either axis.
        """
        is_trimmed = any(loop.is_trimmed for loop in schedule.loops)
        if self.fixed_shapes and not is_trimmed:
            schedule = self._scheduled()
        nested = self.with_nests(schedule, room, shelves=shelves)
        if nested.peak <= room or is_trimmed or not (whole := self._around_pairs(schedule, room)):
            return nested
        other = self.with_nests(self._scheduled(whole), room, shelves=shelves)
        return min(nested, other, key=lambda each: each.peak)

    @property
    def fixed_shapes(self) -> dict[int, list[int | None]]:
        """For the parts of the batch that the trace has left open, by their places."""
        parts = itertools.compress(enumerate(self.extents.graph.inputs), self.images)
        is_open = {i: x for i, x in parts if x.dims and not x.shape[1:].is_fully_defined()}
        return {i: [value.shape[0], *value.dims[1:]] for i, value in is_open.items()}

    def _scheduled(self, whole: Container[Any] = ()) -> Schedule:
        recording, fixed = self.recording, self.fixed_shapes
        graph, complete = recording.read(recording.outputs), proven_shapes if fixed else None
        for place, shape in fixed.items():
            graph.inputs[place].dims = shape
        return make_schedule(
            graph, recording.parts, 1, for_xla=recording.for_xla, whole=whole, complete=complete
        )

    def with_nests(self, schedule: Schedule, room: float, *, shelves: bool = False) -> Nested:
        self.extents.bind(schedule.graph)
        merged = self.merged(schedule) if self.merged else None
        return Nesting(schedule, self.extents, self.setting, merged, shelves).within(room)

    def _around_pairs(self, schedule: Schedule, room: float) -> set[Any]:
        """The keys of the nodes that work on large tensors which loops give or take whole."""
        size_of, tiling, nodes = self.extents.bytes, schedule.tiling, schedule.graph.nodes
        loops = [loop for loop in schedule.loops if not loop.is_small]
        held = [x for loop in loops for x in loop.exits if isinstance(tiling.layout_of(x), int)]
        # The slices of a sparse gradient have to be joined anyway.
        for_update = only_for_the_update(schedule)
        held = [x for x in held if not for_update.issuperset(user for user, _ in x.users)]
        held += [x for loop in loops for x, own in tiling.taken_by(loop.nodes) if own is not None]
        held = [x for x in held if x.node and size_of(x) > room * _IN_THE_WAY]
        least = max(room * _IN_THE_WAY, _ALIKE * max(map(size_of, held), default=0))
        found, pending = set[Node](), [value.node for value in held]
        while pending:
            if (node := pending.pop()) and node not in found:
                found.add(node)
                for value in (x for x in [*node.inputs, *node.outputs] if size_of(x) > least):
                    pending += [value.node, *(user for user, _ in value.users)]
        # No loop may come between them.
        after = set(found)
        for node in nodes:
            if any(value.node in after for value in node.inputs):
                after.add(node)
        return {node.key for node in after & ancestors(found, nodes) if node.key}
