"""Joins a recorded step to the compiler's view of memory, for a forecast and a real step alike."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_accum.compiler.graph import Value
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest.nesting import Nesting
from tf_accum.compiler.schedule.schedule import Schedule
from tf_accum.compiler.trace.recording import Recording
from tf_accum.internals import graphs
from tf_accum.runtime.meters import meter_for
from tf_accum.training.sizing.decisions import Room


def setting_for(model: keras.Model, recording: Recording, rows: int, **more: Any) -> Setting:
    """Use it eagerly. `more` are further fields."""
    strategy = model.distribute_strategy
    is_on_cpu = meter_for(strategy).is_of_host
    return Setting(
        rows,
        recording.for_xla,
        unfolds=is_on_cpu and not (recording.for_xla or graphs.uses_onednn()),
        # Replicas get their batches on their own devices.
        copied_parts=0 if is_on_cpu or strategy.num_replicas_in_sync > 1 else recording.parts,
        is_on_cpu=is_on_cpu,
        **more,
    )


def fitted(
    model: keras.Model,
    recording: Recording,
    schedule: Schedule,
    room: Room,
    merged: Mapping[Value, int],
    *,
    shelves: bool,
) -> Schedule:
    """A real step's schedule with nests. A size that its trace leaves open is the room's."""
    graph = recording.read(recording.outputs)
    shapes = [
        [m if n is None else n for n, m in zip(value.shape.with_rank(len(own)), own, strict=True)]
        for value, own in zip(graph.inputs, room.shapes, strict=False)
    ]
    rows = min(max((shape[0] for shape in shapes if shape), default=1), room.rows)
    extents = Extents(graph, shapes, room.longest_row, rows)
    extents.bind(schedule.graph)
    with tf.init_scope():
        setting = setting_for(model, recording, rows)
    return Nesting(schedule, extents, setting, merged, shelves).within(room.bytes).schedule
