"""Records a model's step as the compiler would, for a forecast. Nothing is emitted or run."""

import functools
from typing import Any

import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.calls.naming import record_aside
from tf_accum.frameworks.keras3.optimizers import is_linear
from tf_accum.training.accumulation import Accumulation
from tf_accum.training.plans.compiled import Deferred
from tf_accum.training.plans.deferring import run_deferring
from tf_accum.training.plans.plan import Batch
from tf_accum.training.sizing.forecast import Trace
from tf_accum.training.sizing.refusals import bytes_of
from tf_accum.training.source import GradientSource
from tf_accum.windows.window import Kind

# An update that is not fused has temporary tensors for up to this many variables at once.
_SIDE_BY_SIDE = 8
# An all-reduce makes a weighted copy of the gradients, and a summed one.
_EXCHANGE_COPIES = 2


def trace(source: GradientSource, to: Accumulation | None, data: Any) -> Trace:
    """In a graph. `to` takes the step's gradients."""
    model, data = source.model, rows.as_tensors(data)
    recording = Recording(source.compiles and not model.run_eagerly, is_of_step=True)
    deferred = Deferred(recording.markers)
    run = functools.partial(
        run_deferring, Batch(data, None, source, to, is_shared=replicas.act_as_one()), deferred
    )
    with models.splittable(model):
        record_aside(model, recording, run, data)
    sharers = replicas.count() // replicas.apart()
    if to is None or not deferred.updates:
        is_remote = isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy)
        return Trace(recording, can_shelve=not is_remote, sharers=sharers)
    kinds_given = next(iter(deferred.updates.values())).kinds
    pairs = list(zip(to.owners, kinds_given, strict=True))
    dense, sparse = ([x for x, own in pairs if own == kind] for kind in (Kind.DENSE, Kind.SPARSE))
    runs_here = to.placement.runs_here
    update = _EXCHANGE_COPIES * bytes_of(dense) * (replicas.count() > 1)
    if runs_here and not _is_fused(model, to):
        is_sparse_cheap = kinds.is_keras2(model) or is_linear(to.optimizer)
        sizes = sorted(bytes_of([x]) for x in dense + ([] if is_sparse_cheap else sparse))
        update += max(2 * sum(sizes[-1:]), sum(sizes[-_SIDE_BY_SIDE:]))
    window = bytes_of(dense) * (to.spans_batches and runs_here)
    merged = functools.partial(deferred.merged, to)
    return Trace(recording, window, bytes_of(dense), update, merged, runs_here, sharers)


def _is_fused(model: Any, accumulation: Accumulation) -> bool:
    with tf.init_scope():
        return not kinds.is_keras2(model) and accumulation.fuses_update()
