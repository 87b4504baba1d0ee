"""The plan that is always right: the step runs whole, and the model's blocks in micro-batches."""

import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.optimizers import clips_on_each_replica
from tf_accum.plans import whole_batch
from tf_accum.plans.plan import Batch, Gathered, Plan
from tf_accum.registry import ComponentSpec, register
from tf_accum.sources.source import Applied
from tf_accum.sources.weighing import weigh
from tf_accum.windows.window import MicroBatch


@register
class TwoPasses(Plan):
    """The optimizer gets the batch's gradient from within the step, as under plain Keras."""

    def objection(self, spec: ComponentSpec) -> str | None:
        return None if spec.options["micro_batch_size"] else "there is no micro_batch_size"

    def run(self, batch: Batch) -> Gathered:
        assert batch.splitter is not None
        source, windows = batch.source, batch.windows
        if batch.compiled:
            return Gathered([], batch.compiled.emit(windows))
        with batch.splitter.splitting():
            if windows is None:
                logs = source.run_unwatched(batch.data)
            elif windows.spans_batches:
                logs = whole_batch.run_through(batch, batch.data)
            else:
                logs = source.run_unwatched(batch.data, functools.partial(add, batch))
        return Gathered([], logs)


def add(batch: Batch, applied: Applied, rows: tf.Tensor) -> None:
    """Keras adds up the replicas' gradients, whatever their rows."""
    source, windows = batch.source, batch.windows
    assert windows is not None
    grads: Any = applied.grads
    if applied.weight is not None:
        own = weigh(applied, rows, source.summing, source.exactness)
    else:
        if replicas.count() > 1:  # A loss of no rows may have a gradient of NaN.
            grads = gradients.each_times(grads, rows > 0)
        own = MicroBatch(grads, 1.0, float(1 if source.summing else replicas.count()))
    given = windows.contribution(own, applied.trace.value)
    if applied.weight is None and replicas.count() > 1 and clips_on_each_replica(windows.optimizer):
        given = _clipped(given, windows.optimizer, merges=not source.wants_keys)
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
