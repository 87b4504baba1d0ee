"""Predicts the memory of a model's step on a batch, from a trace that never runs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.graph import Value, within
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.memory.liveness import profile_of
from tf_accum.compiler.memory.profile import Peak, Profile
from tf_accum.compiler.nest.findings import NestFindings, findings_of_nests
from tf_accum.compiler.nest.fitting import Fitting
from tf_accum.compiler.nest.nesting import Nested
from tf_accum.compiler.schedule.findings import Findings, findings_of, joined_pairs
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.sweep.planner import works_on_images
from tf_accum.compiler.trace.markers import tensors_in
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import tiled
from tf_accum.overrides import overriding
from tf_accum.runtime.meters import Meter
from tf_accum.training.sizing import shapes
from tf_accum.training.sizing.decisions import Room, Way
from tf_accum.training.sizing.rooms import setting_for

GRADIENTS = "gradients"
# What the process holds while TensorFlow optimizes a step's graph: for any, and for each op in it.
_GRAPH_BYTES, _GRAPH_BYTES_UNDER_XLA = (16 << 20, 56 << 10), (80 << 20, 128 << 10)
_GRAPH_UNIT = 16 << 20
# An eager op overwrites no input, and Python holds on to tensors that a graph would free.
_EAGER_GROWTH = 2
# An allocator hands out a larger free block rather than leave a sliver of it.
_ROUNDING = 1.04
# Those that the input pipeline may make while a step runs.
_BATCHES_AHEAD = 2
# Of a step's peak. Smaller tensors are beneath the notice of a nest.
_PAIRS_WORTH_SHARING = 1 / 8
# The extra time of a plan, as a part of the plain step's, past which sweeps are tried too.
_WORTH_SWEEPING = 1


@dataclasses.dataclass
class Trace:
    """A step that has been recorded aside, with what its graph does not show.

    Attributes:
        window_bytes: Those of a window that lasts from batch to batch.
        gradient_bytes: Those of the dense gradients.
        update_bytes: What the update takes beside the gradients.
        merged: For a schedule, gives what `profile_of` takes under that name.
        can_shelve: Whether what it keeps may leave the device, because it runs in this process.
        sharers: The replicas that each compute a share of its rows.
    """

    recording: Recording
    window_bytes: int = 0
    gradient_bytes: int = 0
    update_bytes: int = 0
    merged: Callable[[Schedule], dict[Value, int]] | None = None
    can_shelve: bool = False
    sharers: int = 1

    @functools.cached_property
    def schedule(self) -> Schedule | None:
        """None if the layers' calls would be split one by one."""
        recording = self.recording
        found = make_schedule(recording.graph, recording.parts, 1, for_xla=recording.for_xla)
        return None if tiled.leaves_layers_whole(found) and self.sharers == 1 else found

    @functools.cached_property
    def findings(self) -> Findings | None:
        return findings_of(self.schedule, self.recording.parts) if self.schedule else None


class Forecast:
    """For one batch on one replica. Its methods give bytes."""

    def __init__(self, trace: Trace, batch: Any, model: keras.Model) -> None:
        self.trace, recording = trace, trace.recording
        graph, parts = recording.read(recording.outputs), _parts_of(batch)
        count = shapes.Shape.of([batch]).rows
        self._room = Room(
            0, part_shapes(batch), count, shapes.longest_row(batch), trace.update_bytes
        )
        self._extents = Extents(graph, self._room.shapes, self._room.longest_row, count)
        self.batch_bytes = sum(map(self._extents.bytes, graph.inputs[: len(parts)]))
        ops = sum(1 for _ in within(graph.nodes))
        base, each = _GRAPH_BYTES_UNDER_XLA if recording.for_xla else _GRAPH_BYTES
        self.graph_bytes = math.ceil((base + each * ops) / _GRAPH_UNIT) * _GRAPH_UNIT
        self._is_eager = model.run_eagerly
        self._growth = _EAGER_GROWTH if self._is_eager else _ROUNDING
        self._setting = setting_for(model, recording, count, trace.update_bytes)
        self._nested: dict[tuple[int, bool], Nested] = {}
        self._whole = profile_of(graph, self._extents, self._setting)

    @functools.cached_property
    def _cut(self) -> Profile | None:
        """Only a batch that does not fit needs a schedule."""
        if (schedule := self.trace.schedule) is None:
            return None
        self._extents.bind(schedule.graph)
        merged = self.trace.merged(schedule) if self.trace.merged else None
        return profile_of(schedule, self._extents, self._setting, merged)

    def room(self, need: float) -> Room:
        """That in which the step's `need` is at most so many bytes, if it can be."""
        return self._room._replace(
            bytes=max(int((need - self.trace.window_bytes) / self._growth), 1)
        )

    def nested(self, way: Way) -> Nested:
        """For a way that has a room."""
        assert way.room
        if (key := (way.room.bytes, way.shelf is not None)) not in self._nested:
            self._nested[key] = self._fitted(*key)
        return self._nested[key]

    def _fitted(self, room: int, shelves: bool) -> Nested:
        """The first that fits, or the one that comes nearest."""
        assert self.trace.schedule
        found = list[Nested]()
        for fitting in self._fittings(shelves):
            found.append(fitting.within(self.trace.schedule, room, shelves=shelves))
            if found[-1].peak <= room:
                break
        return min(found, key=lambda each: each.peak)

    def _fittings(self, shelves: bool) -> Iterator[Fitting]:
        """Sweeps come late, because their graph serves only one size of image.

        They weigh the shelf against a deeper halo themselves, so they get one if there is any.
        Parameter servers have none. Their workers also read their own batches, of any size.
        """
        trace, has_images = self.trace, self._has_images
        plain = Fitting(trace.recording, self._extents, self._setting, trace.merged)
        swept = dataclasses.replace(
            plain, setting=dataclasses.replace(self._setting, may_sweep=True)
        )
        fixed = dataclasses.replace(swept, images=self._room.with_images().images)
        if not (has_images and shelves) or fixed.fixed_shapes:
            yield plain
        if has_images and (shelves or not trace.can_shelve):
            yield fixed if shelves else swept

    @functools.cached_property
    def _has_images(self) -> bool:
        return any(map(works_on_images, self._extents.graph.nodes))

    def is_quicker_with_sweeps(self, way: Way) -> bool:
        """For a way that has a room, and no shelf. They are tried only if it is slow."""
        if not self._has_images or (extra := self.nested(way).extra_time) <= _WORTH_SWEEPING:
            return False
        other = self.nested(way._replace(shelf=0))
        return other.has_sweeps and other.extra_time < extra

    def need_with_shared_pairs(self) -> int | None:
        """If its loops would join a loss's pairs: its need with only a replica's share of those."""
        if self.trace.sharers == 1 or not (schedule := self._cut and self.trace.schedule):
            return None
        pairs = max(map(self._extents.bytes, joined_pairs(schedule)), default=0)
        peak = self.peak(Way(1, 0))
        if pairs < _PAIRS_WORTH_SHARING * peak.total:
            return None
        return self.need(Way(1)) - peak.held + peak.held // self.trace.sharers

    def nest_findings(self, way: Way) -> NestFindings:
        return findings_of_nests(self.nested(way), self._extents)

    @property
    def is_guessed(self) -> bool:
        """Whether some sizes depend on values, and so may be far smaller."""
        return self._extents.is_guessed or self._is_eager

    @property
    def can_cut(self) -> bool:
        return self._cut is not None

    @property
    def can_shelve(self) -> bool:
        return bool(self.trace.can_shelve and self._cut and self._cut.kept)

    @property
    def typical_row(self) -> float:
        """See `Profile`."""
        return self._cut.typical_row if self._cut else 0

    def peak(self, way: Way) -> Peak:
        """With a shelf, it leaves out what stays on the device within `way.shelf`."""
        found = self._profile(way).peak(way.size or 1, shelves=way.shelf is not None)
        if way.size is None and self.trace.sharers > 1 and self._cut:
            # Each replica has its share of the activations, beside all that the loops join.
            joined = self._cut.peak(shelves=True)
            found = Peak((found.tiles + found.held) // self.trace.sharers, joined.sums, joined.held)
        tiles, held = int(self._growth * found.tiles), int(self._growth * found.held)
        return Peak(tiles, found.sums + self.trace.window_bytes, held)

    def need(self, way: Way) -> int:
        return self.peak(way).total + (way.shelf or 0)

    def excused_bytes(self, meter: Meter) -> int:
        """What a measurement may include that the step does not need."""
        kinds = (node.kind for node in within(self._extents.graph.nodes))
        uses_cudnn = any("Conv" in kind or "Cudnn" in kind for kind in kinds)
        return _BATCHES_AHEAD * self.batch_bytes + meter.spare_workspace() * uses_cudnn

    def by_owner(self, way: Way) -> dict[str, int]:
        """What the tensors of each layer, loss or metric take at the peak."""
        found = self._profile(way).by_owner(way.size or 1, shelves=way.shelf is not None)
        found = {owner: int(self._growth * size) for owner, size in found.items()}
        return found | {GRADIENTS: self.peak(way).sums}

    def _profile(self, way: Way) -> Profile:
        return self.nested(way).profile if way.room else (way.size and self._cut) or self._whole


class Forecaster:
    """For one of a model's steps. It traces once, and again when a size first varies.

    Attributes:
        wanted: While it traces: takes the `Trace`, which the step then makes in place of running.
        error: What kept the latest trace from being made, if anything did.
    """

    def __init__(self, model: keras.Model, name: str) -> None:
        self._model, self._name = model, name
        self.wanted: list[Trace] | None = None
        self.forget()

    def forget(self) -> None:
        """For when the step may have changed."""
        self._specs: Any = None
        self._trace: Trace | None = None
        self.error: Exception | None = None

    def forecast(self, batch: Any, specs: Any = None) -> Forecast | None:
        """None if the step cannot be traced whole. `specs` are those of the real step's graph."""
        trace = self.trace(batch := rows.as_tensors(batch), specs)
        return Forecast(trace, batch, self._model) if trace else None

    def trace(self, batch: Any, specs: Any = None) -> Trace | None:
        """Likewise, for a batch of tensors."""
        if self._model.run_eagerly and not self._may_trace_eager_step():
            return None
        specs = rows.common_specs(rows.specs_of(batch, any_rows=False), specs or self._specs)
        if self._specs is None or repr(specs) != repr(self._specs):
            self._specs, self._trace = specs, self._traced(specs)
        return self._trace

    def _may_trace_eager_step(self) -> bool:
        """A `build` may assign to variables, which in a trace would never happen."""
        is_built = models.is_all_built(self._model)
        return is_built and not models.own_method(self._model, self._name)

    def _traced(self, specs: Any) -> Trace | None:
        model, found = self._model, list[Trace]()
        # If an error is the step's own, the real step raises it again.
        with overriding(self, wanted=found):
            step = getattr(model, self._name)
            self.error = tracing.on_one_replica(model.distribute_strategy, step, specs)
        return next(iter(found), None)


def part_shapes(batch: Any) -> tuple[tuple[int, ...], ...]:
    """As a `Room` has them."""
    return tuple(tuple(part.shape) for part in _parts_of(rows.as_tensors(batch)))


def _parts_of(batch: Any) -> list[Any]:
    """As the recording counts them."""
    leaves = tf.nest.flatten(batch)
    return tf.nest.flatten([x if isinstance(x, tf.TensorSpec) else tensors_in(x) for x in leaves])
