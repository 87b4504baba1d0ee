"""Schedules and emits what has been recorded of a model's step, or of one layer's call."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.emit import program
from tf_accum.compiler.graph import CALL, Graph, Value, within
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.markers import tensors_in
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks.calls import attributes
from tf_accum.internals import copies, graphs
from tf_accum.runtime import shelved
from tf_accum.runtime.kept import Listed
from tf_accum.runtime.shelf import Shelf


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How work is cut, and where its tensors go.

    Attributes:
        size: The most rows of a micro-batch.
        compiles: Whether XLA compiles the work on each.
        shelf: Takes what is kept between loops past a limit, if there is one.
        room: If a step's work on one row is to be cut further: a `sizing.decisions.Room`.
    """

    size: rows.Size
    compiles: bool = False
    shelf: Shelf | None = None
    room: Any = None

    def recording(self, *, is_of_step: bool = False) -> Recording:
        return Recording(self.compiles and not tf.executing_eagerly(), is_of_step)

    def schedule(self, graph: Graph, parts: int) -> Schedule:
        for_xla = graphs.under_xla() or (self.compiles and not tf.executing_eagerly())
        is_any = callable(self.size) or self.room or replicas.act_as_one()
        return make_schedule(graph, parts, 1 if is_any else self.size, for_xla=for_xla)  # type: ignore[arg-type]

    def emit(
        self, data: Any, schedule: Schedule, arguments: Sequence[tf.Tensor], **options: Any
    ) -> list[tf.Tensor]:
        """`data` is the batch, whose rows the size counts. `options` are further `EmitOptions`."""
        settings = program.EmitOptions(
            self.size() if callable(self.size) else self.size,
            _rows_of(data),
            self._place_for,
            self.compiles and not (tf.executing_eagerly() or graphs.under_xla()),
            pieces=self.shelf and shelved.InPieces(self.shelf),
            **options,
        )
        written = {x for n in schedule.graph.nodes if n.effect > Effect.CHECKS for x in n.inputs}
        pairs = zip(schedule.graph.inputs, arguments, strict=True)
        handles = [handle for own, handle in pairs if own in written and own.dtype == tf.resource]
        handles = list(map(settings.team.own_copy, handles)) if settings.team else handles
        with tf.control_dependencies(shelved.remember(self.shelf, handles) if self.shelf else []):
            return program.emit(schedule, arguments, settings)

    def _place_for(self, value: Value) -> Listed:
        return Listed() if value.dtype in (tf.string, tf.variant) else shelved.place(self.shelf)


def _rows_of(data: Any) -> Any:
    """Those of its longest part. A value such as a graph has parts of its own."""
    parts = [[x] if tf.is_tensor(x) else tensors_in(x) for x in tf.nest.flatten(data)]
    counts = [
        rows.count(x, tf.int32) if x.shape[:1] == [None] or not x.shape.rank else x.shape[0]
        for x in tf.nest.flatten(parts)
        if rows.has_rows(x)
    ]
    if all(isinstance(each, int) for each in counts):
        return max(counts, default=1)
    return functools.reduce(tf.maximum, counts)


def leaves_layers_whole(schedule: Schedule) -> bool:
    """Whether it calls a layer within a loop or a branch that cannot be cut as a whole."""
    return any(
        is_costly(inner) and inner.owner != node.owner
        for node in schedule.graph.nodes
        if node.bodies and node.kind != CALL and node not in schedule.tiling.cuts
        for inner in within([node])
    )


def obstacle_to(recording: Recording, left: attributes.Attributes) -> str | None:
    """Why a recording cannot stand in for the eager code that it was traced from."""
    if kind := attributes.foreign_type(left.values()):
        return f"gives out a {kind.__name__}"
    # The seeds that a trace gives to stateful random ops would be the same each time.
    if tf.executing_eagerly() and any(
        x.effect == Effect.DRAWS for x in within(recording.graph.nodes)
    ):
        return "draws from TensorFlow's stateful generator, and not from keras.random"
    return None


def carry_on_from(recording: Recording) -> None:
    """Tells the tapes and the enclosing trace what the recorded code would have told them."""
    copies.watch_variables(recording.traced)
    copies.continue_op_seeds(recording.traced)
