"""Adds a micro-batch's gradients as the backward pass gives them, so that few are alive at once."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices, gradients
from tf_accum.internals import copies, graphs
from tf_accum.registry.builtin import Builtin
from tf_accum.windows.accumulate import NativeAccumulator
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import Added, Gradient, MicroBatch

_MOST_BUCKETS = 16
# Each costs an op, which for less would take more time than the memory is worth.
_LEAST_BYTES = 1 << 20


def add(
    window: LazyWindow,
    batch: MicroBatch,
    raw: Sequence[Gradient],
    trace: Any = None,
    *,
    has_own_weight: bool = False,
) -> Added:
    """As `window.add`, but the count is of buckets. `raw` are the gradients before their hooks."""
    # A component of the user's, and a trace, expect one call for each micro-batch.
    is_apart = trace is None and isinstance(window.component, Builtin)
    buckets = _buckets(batch.grads, raw) if is_apart and not tf.executing_eagerly() else []
    if len(buckets) < 2 or graphs.under_xla():
        return window.add(batch, trace)
    with devices.on_host():
        count = len(buckets)
        share = batch._replace(weight=batch.weight / count, scale=batch.scale * count)
    # Otherwise an add may need a later gradient, which then must not wait for it.
    is_plain = not has_own_weight and all(
        grad is None or grad is own for grad, own in zip(batch.grads, raw, strict=True)
    )
    throttles = is_plain and isinstance(window.component, NativeAccumulator)
    results: list[Added] = []
    for bucket in map(set, buckets):
        # The backward pass may get only one bucket ahead of the adds.
        for i in bucket if throttles and len(results) > 1 else ():
            copies.wait_for(gradients.values_of(raw[i]).op, results[-2].count.op)
        grads = [grad if i in bucket else None for i, grad in enumerate(batch.grads)]
        results.append(window.add(share._replace(grads=grads)))
    return results[-1]._replace(squared_norm=tf.add_n([each.squared_norm for each in results]))


def _buckets(grads: Sequence[Gradient], raw: Sequence[Gradient]) -> list[list[int]]:
    """The gradients' places, in the order in which they are made. One op's stay together."""
    places = {op: i for i, op in enumerate(tf.compat.v1.get_default_graph().get_operations())}

    def turn(i: int) -> int:
        return places.get(getattr(gradients.values_of(raw[i]), "op", None), -1)

    sizes = {i: gradients.dense_bytes([grad]) for i, grad in enumerate(grads) if grad is not None}
    room = max(sum(sizes.values()) / _MOST_BUCKETS, _LEAST_BYTES)
    buckets: list[list[int]] = []
    for _, together in itertools.groupby(sorted(sizes, key=turn), turn):
        if not buckets or sum(sizes[i] for i in buckets[-1]) >= room:
            buckets.append([])
        buckets[-1] += together
    return buckets
