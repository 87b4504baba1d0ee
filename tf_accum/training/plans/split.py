"""The plans that cut a batch. They name two kinds of schedule, and run alike."""

import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.optimizers import clips_on_each_replica
from tf_accum.registry import ComponentSpec, register
from tf_accum.training.plans import whole_batch
from tf_accum.training.plans.plan import Batch, Gathered, Plan
from tf_accum.training.plans.weighing import weigh
from tf_accum.training.source import Applied
from tf_accum.windows.window import MicroBatch


class _Split(Plan):
    """The optimizer gets the batch's gradient from within the step, as under plain Keras."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return None if spec.options["micro_batch_size"] else "there is no micro_batch_size"

    def run(self, batch: Batch) -> Gathered:
        assert batch.splitter is not None
        source, windows = batch.source, batch.windows
        if batch.compiled:
            return Gathered([], batch.compiled.emit(windows, in_one_pass=isinstance(self, OnePass)))
        with batch.splitter.splitting():
            if windows is None:
                logs = source.run_unwatched(batch.data)
            elif windows.spans_batches:
                logs = whole_batch.run_through(batch, batch.data)
            else:
                logs = source.run_unwatched(batch.data, functools.partial(add, batch))
        return Gathered([], logs)


@register
class TwoPasses(_Split):
    """For any schedule, and for a step whose layers are split one call at a time."""


@register
class OnePass(_Split):
    """The forward and backward passes share a loop, so hooks can see each micro-batch."""

    better_than = ("TwoPasses",)

    def objection(self, spec: ComponentSpec) -> str | None:
        return super().objection(spec) or spec.options["coupling"]


def add(batch: Batch, applied: Applied, rows: tf.Tensor) -> None:
    """Keras adds up the replicas' gradients, whatever their rows."""
    source, windows = batch.source, batch.windows
    assert windows is not None
    grads: Any = applied.grads
    if applied.weight is not None:
        own, _ = weigh(batch, applied, rows)
    else:
        if replicas.apart() > 1:  # A loss of no rows may have a gradient of NaN.
            grads = gradients.each_times(grads, rows > 0)
        own = MicroBatch(grads, 1.0, float(1 if source.summing else replicas.apart()))
    given = windows.contribution(own, applied.trace.value)
    if applied.weight is None and replicas.apart() > 1 and clips_on_each_replica(windows.optimizer):
        given = _clipped(given, windows.optimizer, merges=not windows.keeps_slices)
    windows.add(given)


def _clipped(given: Contribution, optimizer: Any, *, merges: bool) -> Contribution:
    """Keras clips each replica's gradients before it adds them up."""
    grads, scale = list(given.batch.grads), optimizers.loss_scale(optimizer)
    if merges:
        grads = list(map(gradients.distinct_rows, grads))
    own = optimizers.clipped(optimizer, gradients.each_times(grads, 1 / scale))
    if optimizers.loss_scaler(optimizer):  # Clipping must not hide an overflow.
        scale = tf.where(gradients.all_finite(grads), scale, math.nan)
    batch = given.batch._replace(grads=gradients.each_times(own, scale))
    return dataclasses.replace(given, batch=batch, is_clipped=True)
