"""A model's step, traced once with the batch's own shapes, and scheduled in tiles."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.blocks import shelved
from tf_accum.blocks.kept import Listed
from tf_accum.blocks.splitter import Splitter
from tf_accum.compiler.effects import Effect
from tf_accum.compiler.emit.program import Settings, Sink, emit
from tf_accum.compiler.graph import CALL, MARKER, Value, within
from tf_accum.compiler.schedule.costs import is_costly
from tf_accum.compiler.schedule.findings import findings_of
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.markers import Markers, with_tensors
from tf_accum.compiler.trace.owners import Owners
from tf_accum.compiler.trace.recording import record
from tf_accum.internals import copies
from tf_accum.plans.gathering import Update, WindowSink
from tf_accum.plans.naming import naming
from tf_accum.plans.watching import WatchedSink
from tf_accum.rowwise import trace


@dataclasses.dataclass
class Deferred:
    """What a step leaves to be done when it is emitted.

    Attributes:
        updates: Its calls of the model's optimizer, by the functions of their markers.
    """

    markers: Markers = dataclasses.field(default_factory=Markers)
    updates: dict[Any, Update] = dataclasses.field(default_factory=dict)


class TracedStep:
    """Making one runs the step's Python, and adds no op to the current graph."""

    def __init__(
        self, model: keras.Model, step: Callable[[Deferred, Any], Any], data: Any, *, for_xla: bool
    ) -> None:
        self.data, self.deferred, self.for_xla = data, Deferred(), for_xla
        owners = Owners()

        def run(own: Any) -> Any:
            trace.note_running()
            with naming(model, owners):
                return step(self.deferred, own)

        self.recording = record(run, data, self.deferred.markers, owners, for_xla=for_xla)


class CompiledStep:
    """A traced step with its schedule.

    Attributes:
        findings: What `explain` says of it.
        has_window: Whether its gradients have gathered in the batch's window.
    """

    def __init__(self, traced: TracedStep, splitter: Splitter) -> None:
        self._traced, self._splitter = traced, splitter
        recording, size = traced.recording, splitter.size
        least = 1 if callable(size) else size
        self.schedule = make_schedule(
            recording.graph, recording.parts, least, for_xla=traced.for_xla
        )
        self.findings = findings_of(self.schedule, recording.parts)
        self.has_window = False

    @property
    def leaves_layers_whole(self) -> bool:
        """Whether it calls a layer within a loop or a branch that cannot be cut as a whole."""
        return any(
            is_costly(inner) and inner.owner != node.owner
            for node in self.schedule.graph.nodes
            if node.bodies and node.kind != CALL and node not in self.schedule.tiling.cuts
            for inner in within([node])
        )

    def emit(self, windows: Any = None, *, in_one_pass: bool = False) -> Any:
        """Adds the step to the current graph, and returns what the step returned."""
        recording, shelf, size = self._traced.recording, self._splitter.shelf, self._splitter.size
        with contextlib.ExitStack() as stack:
            if shelf and self.findings.kept:
                stack.enter_context(shelved.step(shelf))
                stack.enter_context(
                    tf.control_dependencies(shelved.remember(shelf, self._written()))
                )
            settings = Settings(
                size() if callable(size) else size,
                self._rows(),
                functools.partial(_place_for, shelf),
                self._traced.for_xla,
                self._sink(windows, in_one_pass),
            )
            self.has_window = settings.sink is not None
            outputs = iter(emit(self.schedule, recording.arguments, settings))
        copies.watch_variables(recording.traced)
        copies.continue_op_seeds(recording.traced)
        return with_tensors(recording.result, lambda _: next(outputs))

    def _rows(self) -> Any:
        data = self._traced.data
        known, parts = rows.most_known(data), rows.parts_of(data).values()
        if known is not None or not parts:
            return known or 1
        return tf.reduce_max([rows.count(part) for part in parts])

    def _written(self) -> list[tf.Tensor]:
        """The handles of the variables that the step itself may change."""
        graph = self.schedule.graph
        written = {x for node in graph.nodes if node.effect > Effect.CHECKS for x in node.inputs}
        pairs = zip(graph.inputs, self._traced.recording.arguments, strict=True)
        return [
            handle for value, handle in pairs if value in written and value.dtype == tf.resource
        ]

    def _sink(self, windows: Any, in_one_pass: bool) -> Sink | None:
        updates = self._traced.deferred.updates
        for node in self.schedule.graph.nodes:
            if node.kind == MARKER and node.payload.fn in updates:
                updates[node.payload.fn].node = node
        if not updates:
            return None
        only = next((each for each in updates.values() if each.node and len(updates) == 1), None)
        is_watched = windows.watches_micro_batches and replicas.count() == 1
        if (
            only
            and in_one_pass
            and is_watched
            and (sink := WatchedSink.of(windows, self.schedule, only))
        ):
            return sink
        if not windows.gathers_any_sum:
            return None
        # A hook that gets the batch's gradient expects its slices.
        return WindowSink.of(
            windows, self.schedule, None if windows.watches_micro_batches else only
        )


def _place_for(shelf: Any, value: Value) -> Listed:
    return Listed() if value.dtype in (tf.string, tf.variant) else shelved.place(shelf)
