"""Shows each micro-batch's own gradient to the hooks, the noise scale and the accumulator.

A tile gives a term of the batch's gradient. Divided by the tile's share of the rows, or of the
tokens that the loss counts, that is the gradient of the micro-batch's own loss.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_accum import devices, gradients, replicas
from tf_accum.compiler.effects import UNKEPT
from tf_accum.compiler.emit.program import Turn
from tf_accum.compiler.emit.terms import NotLinear, Terms
from tf_accum.compiler.emit.tiles import Division
from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.hooks import noise_scale
from tf_accum.training.plans import buckets
from tf_accum.training.plans.gathering import (
    UpdateMarker,
    emptied_window,
    has_rows_in,
    joined_slices,
    lookups_in,
    of_all_replicas,
)
from tf_accum.windows.window import NEGLIGIBLE_WEIGHT, Gradient, Kind, MicroBatch, kinds_of


class WatchedSink:
    """For a step of one pass, whose gradients are linear in that loop's sums."""

    def __init__(self, windows: Any, schedule: Schedule, loop: Loop, update: UpdateMarker) -> None:
        self.loop, self._windows, self._update = loop, windows, update
        self._specs, self._terms = windows.variables.specs, Terms(schedule, loop)
        self._dense: dict[int, Value] = {}
        # For each lookup: its values, its ids, and whether each tile has its own.
        self._sparse: dict[int, list[tuple[Value, Value, bool]]] = {}
        self.wanted, self.supplies = self._terms.wanted, list[Value]()
        for i, own in update.values().items():
            if len(own) == 1:
                self._terms.add(self._dense.setdefault(i, own[0]))
            else:
                self._sparse[i] = [self._lookup(schedule, *pair) for pair in lookups_in(*own)]
        self._factor, mask = update.factor_and_mask()
        self._mask = self._usable(mask)
        if not self._terms.is_ready(self._factor):
            raise NotLinear
        self.wanted[self._factor] = None
        hooked = windows.hooks.places(windows.variables.index)
        # An optimizer that treats each slice apart gets them as they are, or as hooks leave them.
        self._kept = [i for i in self._sparse if windows.keeps_slices and i in hooked]
        self._passed = {i for i in self._sparse if windows.keeps_slices and i not in hooked}
        self.unused = update.inputs_for(update.values().keys() - self._passed)

    @classmethod
    def of(cls, windows: Any, schedule: Schedule, update: UpdateMarker) -> "WatchedSink | None":
        """None if a micro-batch has no gradient of its own."""
        passes = [loop for loop in schedule.loops if loop.is_a_pass]
        loops = passes or [loop for loop in schedule.loops if not loop.is_small]
        try:
            return cls(windows, schedule, loops[0], update) if len(loops) == 1 else None
        except NotLinear:
            return None

    def _lookup(self, schedule: Schedule, values: Value, ids: Value) -> tuple[Value, Value, bool]:
        if has_rows_in(self.loop, schedule, values, ids):
            self.wanted.update({values: 0, ids: 0})
            return values, ids, True
        if not self._terms.is_ready(ids):
            raise NotLinear
        self._terms.add(values)
        self._terms.add(ids)
        return values, ids, False

    def _usable(self, mask: Value | None) -> Value | None:
        if not (mask and mask.dims and self._terms.is_ready(mask)):
            return None
        if not dims.are_expected_equal(mask.dims[0], self.loop.axis.length):
            return None
        self.wanted[mask] = 0
        return mask

    def begin(self, turns: Any) -> list[Any]:
        self._window = emptied_window(self._windows)
        lists = [
            tf.TensorArray(dtype, turns, element_shape=shape, infer_shape=False)
            for spec in map(self._specs.__getitem__, self._kept)
            for dtype, shape in ((spec.dtype, [None, *spec.shape[1:]]), (tf.int64, [None]))
        ]
        return [tf.zeros([2], tf.float64), *lists]

    def add(self, states: list[Any], parts: Mapping[Value, tf.Tensor], turn: Turn) -> list[Any]:
        windows, (noise, *lists) = self._windows, states
        weight, total = self._weights(parts, turn)
        with devices.on_host():
            share, scale = weight / total, total / weight
        raw = windows.without_strays(self._gradients(parts, turn, share))
        # Keras has divided a mean by the number of replicas.
        factor = tf.where(parts[self._factor] != 0, parts[self._factor], 1)
        grads = windows.hooked(raw, 1.0 if windows.summing else scale * replicas.apart() / factor)
        batch, norm = MicroBatch(grads, weight, scale, measure=windows.measures), 0
        for i in (*self._passed, *self._kept):
            grad = grads[i]
            is_sparse = isinstance(grad, tf.IndexedSlices)
            if i in self._kept:
                spec, at = self._specs[i], 2 * self._kept.index(i)
                values = grad.values if is_sparse else tf.zeros([0, *spec.shape[1:]], spec.dtype)
                ids = tf.cast(grad.indices if is_sparse else tf.zeros([0]), tf.int64)
                lists[at : at + 2] = (
                    lists[at].write(turn.index, values),
                    lists[at + 1].write(turn.index, ids),
                )
            if is_sparse:
                norm += (
                    gradients.squared_norm([gradients.distinct_rows(grad)]) if batch.measure else 0
                )
                grads[i] = None
        self._kinds = kinds_of(grads)
        with tf.name_scope(UNKEPT):
            added = buckets.add(self._window, batch, raw)
        if batch.measure:
            loss_scale = optimizers.loss_scale(windows.optimizer)
            sample = noise_scale.measurement(batch, added.squared_norm + norm, loss_scale)
            noise += sample / tf.stack([1, total * factor])
        # The last is announced with the update.
        windows.announce_micro_batch(added.count, when=turn.index < turn.count - 1)
        return [noise, *lists]

    def _weights(self, parts: Mapping[Value, tf.Tensor], turn: Turn) -> tuple[tf.Tensor, tf.Tensor]:
        """The micro-batch's and the batch's: their tokens if the loss counts any, or their rows."""
        with devices.on_host():
            weight, total = (tf.cast(x, tf.float64) for x in (turn.tile.count, turn.tile.total))
        if self._mask is None:
            return weight, total
        masks = parts[self._mask], turn.whole.whole(self._mask)
        counts = tf.stack([tf.math.count_nonzero(each, dtype=tf.float64) for each in masks])
        with devices.on_host():  # One copy fetches both.
            own, tokens = tf.unstack(counts)
            own = tf.maximum(own, NEGLIGIBLE_WEIGHT)
            return tf.where(tokens > 0, own, weight), tf.where(tokens > 0, tokens, total)

    def _gradients(
        self, parts: Mapping[Value, tf.Tensor], turn: Turn, share: tf.Tensor
    ) -> list[Gradient]:
        terms = self._terms
        scope = terms.evaluate(turn.whole, parts, share)
        grads: list[Gradient] = [None] * len(self._specs)
        for i, value in self._dense.items():
            grads[i] = terms.term_of(value, scope, share)
        for i, lookups in self._sparse.items():
            pairs = [
                (parts[values], parts[ids])
                if is_own
                else (terms.term_of(values, scope, share), scope.whole(ids))
                for values, ids, is_own in lookups
            ]
            grads[i] = joined_slices(pairs, self._specs[i])
        return grads

    def end(self, states: list[Any], division: Division) -> list[tf.Tensor]:
        update, (noise, *lists) = self._update, states
        with tf.name_scope(UNKEPT):
            taken = self._window.take(self._kinds, None, 0.0)
        grads = list(taken.grads)
        if replicas.act_as_one():  # The window's mean is over this replica's part of the weight.
            total, noise = division.combined([taken.total_weight, noise], [Combine.SUM] * 2)
            grads = gradients.each_times(grads, taken.total_weight / total)
        for i, values, ids in zip(self._kept, lists[::2], lists[1::2], strict=True):
            if self._kinds[i] == Kind.NONE:
                grads[i] = joined_slices([(values.concat(), ids.concat())], self._specs[i])
        grads = of_all_replicas(grads, division)
        update.gathered = {i: grads[i] for i in update.values().keys() - self._passed}
        update.noise, update.is_hooked = noise if self._windows.measures else None, True
        return []
