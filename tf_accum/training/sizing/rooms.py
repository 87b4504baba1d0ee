"""Joins a recorded step to the compiler's view of memory, for a forecast and a real step alike."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.extents import Extents
from tf_accum.compiler.nest.fitting import Fitting
from tf_accum.compiler.trace.recording import Recording
from tf_accum.internals import graphs
from tf_accum.runtime.meters import meter_for
from tf_accum.training.sizing.decisions import Room

_ONE_SIZE = (
    "Images that are cut into tiles must have one size on all replicas, and in all the batches "
    "that predict takes in one execution."
)


def setting_for(model: keras.Model, recording: Recording, rows: int, update_bytes: int) -> Setting:
    """Use it eagerly."""
    strategy = model.distribute_strategy
    is_on_cpu = meter_for(strategy).is_of_host
    return Setting(
        rows,
        recording.for_xla,
        unfolds=is_on_cpu and not (recording.for_xla or graphs.uses_onednn()),
        # Replicas get their batches on their own devices.
        copied_parts=0 if is_on_cpu or strategy.num_replicas_in_sync > 1 else recording.parts,
        update_bytes=update_bytes,
        is_on_cpu=is_on_cpu,
    )


def fitting_for(model: keras.Model, recording: Recording, room: Room, outputs: Any) -> Fitting:
    """For a trace that will run. A size that it leaves open is that of the room's batch."""
    graph = recording.read(outputs)
    shapes = [
        [m if n is None else n for n, m in zip(value.shape.with_rank(len(own)), own, strict=True)]
        for value, own in zip(graph.inputs, room.shapes, strict=False)
    ]
    rows = min(max((shape[0] for shape in shapes if shape), default=1), room.rows)
    with tf.init_scope():
        setting = setting_for(model, recording, rows, room.update_bytes)
    # A loop within XLA allows no tiles of several shapes.
    has_sweeps = room.is_for_one_size and not recording.is_within_xla
    setting = dataclasses.replace(setting, may_sweep=has_sweeps)
    extents = Extents(graph, shapes, room.longest_row, rows)
    return Fitting(recording, extents, setting, images=room.images if has_sweeps else ())


def checks_for(fitting: Fitting) -> list[tf.Operation]:
    """That the batch has the shapes which its schedule takes for granted."""
    checks = []
    for place, (_, *shape) in fitting.fixed_shapes.items():
        found = devices.shape_of(fitting.recording.arguments[place])[1:]
        with devices.on_host():
            why = ["This step is tiled for rows of shape", shape, "but got", found, _ONE_SIZE]
            checks.append(tf.Assert(tf.reduce_all(tf.equal(found, shape)), why, len(shape)))
    return checks
