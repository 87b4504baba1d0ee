"""A model's step, traced once with the batch's own shapes, and scheduled in tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.emit.program import Sink
from tf_accum.compiler.graph import MARKER
from tf_accum.compiler.schedule.findings import findings_of
from tf_accum.compiler.schedule.mixing import mixing_in
from tf_accum.compiler.trace.markers import Markers, with_tensors
from tf_accum.compiler.trace.owners import BACKWARD, STEP
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import attributes, tiled
from tf_accum.frameworks.calls.naming import naming
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.internals import graphs
from tf_accum.plans.gathering import Update, WindowSink
from tf_accum.plans.watching import WatchedSink
from tf_accum.runtime import shelved


@dataclasses.dataclass
class Deferred:
    """What a step leaves to be done when it is emitted.

    Attributes:
        updates: Its calls of the model's optimizer, by the functions of their markers.
        pools: Is set before then, if replicas are to give what one device would.
    """

    markers: Markers
    updates: dict[Any, Update] = dataclasses.field(default_factory=dict)
    pools: bool = False


class CompiledStep:
    """Making one runs the step's Python, and neither runs an op nor adds one to the current graph.

    Attributes:
        obstacle: Why it cannot be used, if it cannot. The trace has then been undone.
        findings: Otherwise, what `explain` says of it.
        has_window: Whether its gradients have gathered in the batch's window.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable[[Deferred, Any], Any],
        data: Any,
        splitter: Splitter,
    ) -> None:
        self._data, self._tiles, self.has_window = data, splitter.tiles, False
        self._recording = recording = splitter.tiles.recording()
        self._deferred = Deferred(recording.markers)
        self._left = attributes.Attributes(models.layers_of(model))
        is_eager, generators = tf.executing_eagerly(), attributes.python_generators()

        def run(own: Any) -> Any:
            with naming(model, recording.owners, self._left, with_losses=True):
                result = step(self._deferred, own)
            # After an eager step, Python can read the tensors that it has left on a layer.
            return result, self._left.tensors(recording.traced) if is_eager else []

        try:
            with splitter.splittable():
                recording.record(run, data)
        except Exception as error:
            if not is_eager and replicas.count() == 1:
                raise
            # It may need a tensor's value, or the result of a `merge_call`.
            deed: str | None = f"cannot be traced as a whole ({type(error).__name__})"
        else:
            deed = tiled.obstacle_to(recording, self._left) if is_eager else None
        if deed is None:
            self.schedule = self._tiles.schedule(recording.graph, recording.parts)
            self.findings = findings_of(self.schedule, recording.parts)
            if tiled.leaves_layers_whole(self.schedule):
                deed = "calls layers in a loop or a branch"
        self.obstacle = None if deed is None else Cause(STEP, deed)
        if deed is not None:
            self._left.restore(recording.traced)
            attributes.set_python_generators(generators)

    def emit(self, windows: Any = None, *, in_one_pass: bool = False) -> Any:
        """Runs the step, or adds it to the current graph. Returns what the step returned."""
        recording = self._recording
        if replicas.count() > 1 and self._deferred.updates:
            self._deferred.pools = all(
                replicas.local_values(in_one_pass and self._keeps_rows_apart())
            )
        sink = self._sink(windows, in_one_pass)
        self.has_window = sink is not None
        with shelved.step(self._tiles.shelf):
            outputs = iter(self._tiles.emit(self._data, self.schedule, recording.arguments, sink))
        tiled.carry_on_from(recording)
        result, left = with_tensors(recording.result, lambda _: next(outputs))
        if left:
            wholes = dict(zip((each.name for each in recording.result[1]), left, strict=True))
            self._left.replace(recording.traced, lambda each: wholes[each.name])
        return result

    def _keeps_rows_apart(self) -> bool:
        """In the layers and losses, but for a loss's own mean."""
        return not any(
            (
                node.owner.startswith(("layer", "model"))
                or (node.owner.startswith("the loss") and node.kind != "Mean")
            )
            and not node.op.name.startswith(BACKWARD)
            for node, _ in mixing_in(self.schedule.graph, self._recording.parts)
        )

    def _sink(self, windows: Any, in_one_pass: bool) -> Sink | None:
        updates, schedule = self._deferred.updates, self.schedule
        for node in schedule.graph.nodes:
            if node.kind == MARKER and node.payload.fn in updates:
                updates[node.payload.fn].node = node
        if not updates:
            return None
        only = next((each for each in updates.values() if each.node and len(updates) == 1), None)
        if not windows.watches_micro_batches:
            return None if graphs.under_xla() else WindowSink.of(windows, schedule, only)
        if (
            only
            and only.is_weighed()
            and in_one_pass
            and (sink := WatchedSink.of(windows, schedule, only))
        ):
            return sink
        # A hook that gets the batch's gradient expects its slices.
        return WindowSink.of(windows, schedule, None) if windows.gathers_any_sum else None
