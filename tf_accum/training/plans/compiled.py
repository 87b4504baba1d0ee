"""A model's step, traced once with the batch's own shapes, and scheduled in tiles."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.emit.program import Sink
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.compiler.graph import MARKER, Graph, Value
from tf_accum.compiler.schedule.findings import findings_of
from tf_accum.compiler.schedule.mixing import mixing_in
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.schedule.trimming import trim
from tf_accum.compiler.trace.markers import Markers, with_tensors
from tf_accum.compiler.trace.owners import BACKWARD, STEP
from tf_accum.distribute.team import Team
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import attributes, tiled
from tf_accum.frameworks.calls.naming import naming
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.internals import graphs
from tf_accum.runtime import shelved
from tf_accum.training.plans.gathering import UpdateMarker, WindowSink
from tf_accum.training.plans.watching import WatchedSink
from tf_accum.training.sizing import rooms
from tf_accum.windows.window import Kind


@dataclasses.dataclass
class Deferred:
    """What a step leaves to be done when it is emitted.

    Attributes:
        updates: Its calls of the model's optimizer, by the functions of their markers.
        may_pool: Whether it has been traced so that replicas can give what one device would.
        pools: Whether they are to. That is set once it has been scheduled.
    """

    markers: Markers
    updates: dict[Any, UpdateMarker] = dataclasses.field(default_factory=dict)
    may_pool: bool = False
    pools: bool = False

    def only_update_in(self, graph: Graph) -> UpdateMarker | None:
        """Tells each update its node. Returns the step's update, if it has just one."""
        for node in graph.nodes:
            if node.kind == MARKER and node.payload.fn in self.updates:
                self.updates[node.payload.fn].node = node
        return next((x for x in self.updates.values() if x.node and len(self.updates) == 1), None)

    def merged(self, windows: Any, schedule: Schedule) -> dict[Value, int]:
        """What `profile_of` takes under that name."""
        if not any(Kind.SPARSE in each.kinds for each in self.updates.values()):
            return {}
        sink = WindowSink.of(windows, schedule, self.only_update_in(schedule.graph))
        return sink.table_bytes() if sink else {}


class Trimmed(NamedTuple):
    """The places of the batch's tensors that have padding, and what sorts their rows."""

    places: Collection[int]
    bands: Callable[[], Bands]


class CompiledStep:
    """Making one runs the step's Python, and neither runs an op nor adds one to the current graph.

    Attributes:
        obstacle: Why it cannot be used, if it cannot. The trace has then been undone.
        findings: Otherwise, what `explain` says of it.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable[[Deferred, Any], Any],
        data: Any,
        splitter: Splitter,
        *,
        trimmed: Trimmed | None = None,
        trusted: Container[str] = (),
    ) -> None:
        """`trusted` names the layers and losses that are to count as declared row-wise."""
        self._model, self._data, self._tiles, self._trimmed = model, data, splitter.tiles, trimmed
        self._recording = recording = splitter.tiles.recording(is_of_step=True)
        self._deferred = Deferred(recording.markers)
        self._left = attributes.Attributes(models.layers_of(model))
        is_eager, self._generators = tf.executing_eagerly(), attributes.python_generators()

        def run(own: Any) -> Any:
            with naming(model, recording.owners, self._left, with_losses=True, trusted=trusted):
                result = step(self._deferred, own)
            # After an eager step, Python can read the tensors that it has left on a layer.
            return result, self._left.tensors(recording.traced) if is_eager else []

        try:
            with splitter.splittable():
                recording.record(run, data, trimmed.places if trimmed else ())
        except Exception as error:
            if not (is_eager or trimmed) and replicas.apart() == 1:
                raise
            # It may need a tensor's value, or the result of a `merge_call`.
            reason: str | None = f"cannot be traced as a whole ({type(error).__name__})"
        else:
            reason = tiled.obstacle_to(recording, self._left) if is_eager else None
        self.obstacle = Cause(STEP, reason) if reason else self._scheduled()
        if self.obstacle:
            self.undo()

    def _scheduled(self) -> Cause | None:
        recording, trims = self._recording, self._trimmed is not None
        tiles = dataclasses.replace(self._tiles, size=1) if trims else self._tiles
        self.schedule = tiles.schedule(recording.graph, recording.parts)
        self.findings = findings_of(self.schedule, recording.parts)
        # Calls that are split one by one cannot be shared, so each replica then runs them whole.
        if tiled.leaves_layers_whole(self.schedule) and not replicas.act_as_one():
            return Cause(STEP, "calls layers in a loop or a branch")
        if trims:
            return next(iter(self.findings.causes), None) or trim(self.schedule, recording.parts)
        return None

    def undo(self) -> None:
        """For one that will not be emitted."""
        self._left.restore(self._recording.traced)
        attributes.set_python_generators(self._generators)

    def emit(self, windows: Any = None, *, in_one_pass: bool = False) -> Any:
        """Runs the step, or adds it to the current graph. Returns what the step returned."""
        recording = self._recording
        if self._deferred.may_pool:
            self._deferred.pools = all(
                replicas.local_values(in_one_pass and self._keeps_rows_apart())
            )
        schedule, tiles = self.schedule, self._tiles
        by_rows, checks = schedule, []
        if tiles.room:
            fitting = rooms.fitting_for(self._model, recording, tiles.room, recording.outputs)
            fitting.merged = functools.partial(self._deferred.merged, windows)
            nested = fitting.within(schedule, tiles.room.bytes, shelves=tiles.shelf is not None)
            self.findings = nested.findings(schedule, self.findings)
            schedule, by_rows, checks = nested.schedule, nested.by_rows, rooms.checks_for(fitting)
        options = {
            "sink": self._sink(by_rows, windows, in_one_pass),
            "packs": in_one_pass,
            "bands": self._trimmed and self._trimmed.bands,
            "team": Team() if replicas.act_as_one() else None,
        }
        with shelved.step(tiles.shelf), tf.control_dependencies(checks):
            outputs = iter(tiles.emit(self._data, schedule, recording.arguments, **options))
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

    def _sink(self, schedule: Schedule, windows: Any, in_one_pass: bool) -> Sink | None:
        if not self._deferred.updates:
            return None
        only = self._deferred.only_update_in(schedule.graph)
        if not windows.watches_micro_batches:
            is_one_tile = replicas.act_as_one() and self._tiles.size is rows.ALL
            return (
                None
                if graphs.under_xla() or is_one_tile
                else WindowSink.of(windows, schedule, only)
            )
        if (
            only
            and only.is_weighed()
            and in_one_pass
            and (sink := WatchedSink.of(windows, schedule, only))
        ):
            return sink
        # A hook that gets the batch's gradient expects its slices.
        return WindowSink.of(windows, schedule, None) if windows.gathers_any_sum else None
