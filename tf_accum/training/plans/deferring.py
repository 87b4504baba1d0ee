"""Runs a step in a trace, where each call of the model's optimizer only leaves a marker."""

import contextlib
import dataclasses
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.compiler.trace.markers import tensors_in
from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks import models
from tf_accum.training import global_batch
from tf_accum.training.losses.terms import Share
from tf_accum.training.plans import split, whole_batch
from tf_accum.training.plans.compiled import Deferred
from tf_accum.training.plans.gathering import UpdateMarker
from tf_accum.training.plans.plan import Batch
from tf_accum.training.plans.pooling import Pooling
from tf_accum.training.plans.weighing import weigh
from tf_accum.training.source import Applied
from tf_accum.windows.window import Gradient, kinds_of


def run_deferring(batch: Batch, deferred: Deferred, data: Any, *, pools: bool = True) -> Any:
    """`pools` says whether the replicas' losses may be rescaled to their common divisors."""
    model = batch.source.model
    with global_batch.on_one_device(model) if batch.is_shared else contextlib.nullcontext():
        return _run(batch, deferred, data, pools)


def _run(batch: Batch, deferred: Deferred, data: Any, pools: bool) -> Any:
    source, windows = batch.source, batch.windows
    has_replicas = replicas.count() > 1
    spans_batches = windows is not None and windows.spans_batches
    # A window weighs each replica's gradient by itself.
    may_pool = (
        pools
        and has_replicas
        and not (spans_batches or models.own_method(source.model, source.name))
    )
    pooling = Pooling(deferred) if may_pool else None
    if windows is None:
        is_pooled = pooling and source.name == "test_step"
        return (
            source.run_through(data, Share(pooling=pooling), None)
            if is_pooled
            else source.run_unwatched(data)
        )
    # Only then does anything ask what the loss has divided by.
    is_weighed = windows.spans_batches or (windows.watches_micro_batches and not has_replicas)

    def defer(applied: Applied, rows: tf.Tensor) -> None:
        call = windows.calls.latest
        update = UpdateMarker(
            kinds_of(applied.grads), lambda: is_weighed or bool(pooling and pooling.applies)
        )
        parts = [list(map(tf.identity, _parts_of(grad))) for grad in applied.grads]
        shapes = [getattr(grad, "dense_shape", None) for grad in applied.grads]
        masks = tensors_in([term.mask for term in applied.terms if len(applied.terms) == 1])
        factor = tf.constant(1, tf.float64)
        if pooling:
            own_rows, rows = rows, pooling.evened_rows(rows)
            factor = pooling.factors[0] if masks else tf.math.divide_no_nan(own_rows, rows)
        update.has_weight, update.has_mask = applied.weight is not None, bool(masks)

        def resume(parts: Any, _: Any, shapes: Any, own: Applied, rows: Any, *more: Any) -> None:
            windows.calls.note(dataclasses.replace(call, args=more[0], kwargs=more[1]))
            given = enumerate(zip(parts, shapes, strict=True))
            grads = [
                update.gathered[i] if i in update.gathered else _gradient(*x) for i, x in given
            ]
            own = own._replace(grads=list(map(_with_wide_ids, grads)) if has_replicas else grads)
            if update.is_hooked:
                windows.add(_after_hooks(batch, own, rows, update.noise))
            elif update.is_weighed():
                whole_batch.add(batch, own, rows)
            else:
                split.add(batch, own, rows)

        deferred.updates[resume] = update
        terms = [term._replace(mask=None) for term in applied.terms]
        rest = applied._replace(grads=(), terms=terms), rows, call.args, call.kwargs
        deferred.markers.defer(resume, parts, [factor, *masks], shapes, *rest)

    notes_masks = windows.watches_micro_batches
    if not (notes_masks and is_weighed) and not (has_replicas and (is_weighed or pooling)):
        return source.run_unwatched(data, defer)
    return source.run_through(data, Share(notes_masks, pooling), defer)


def _parts_of(grad: Gradient) -> list[tf.Tensor]:
    if isinstance(grad, tf.IndexedSlices):
        return [grad.values, grad.indices]
    return [] if grad is None else [grad]


def _gradient(parts: list[tf.Tensor], shape: Any) -> Gradient:
    return tf.IndexedSlices(*parts, shape) if len(parts) > 1 else next(iter(parts), None)


def _with_wide_ids(grad: Gradient) -> Gradient:
    """Replicas must agree on their dtype, though only some may have had them from a window."""
    if not isinstance(grad, tf.IndexedSlices):
        return grad
    return tf.IndexedSlices(grad.values, tf.cast(grad.indices, tf.int64), grad.dense_shape)


def _after_hooks(batch: Batch, applied: Applied, rows: tf.Tensor, noise: Any) -> Contribution:
    own, sign = weigh(batch, applied, rows)
    if noise is not None:
        noise *= tf.stack([1, tf.convert_to_tensor(own.weight * own.scale**2, tf.float64)])
    return Contribution(
        own._replace(measure=noise is not None), applied.trace.value, noise, sign=sign
    )
