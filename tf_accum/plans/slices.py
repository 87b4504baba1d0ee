"""Keeps a sparse gradient's slices apart, as the whole batch would give them to the optimizer."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import gradients


class Slices(NamedTuple):
    """Some micro-batches' weighted slices of one gradient. `keys` is as from `lookups.keys_of`."""

    values: tf.Tensor
    indices: tf.Tensor
    keys: tf.Tensor | None

    @classmethod
    def of(cls, grad: tf.IndexedSlices, factor: Any, keys: tf.Tensor | None) -> "Slices":
        wide = gradients.sum_dtype(grad.dtype)
        values = tf.math.multiply_no_nan(tf.cast(grad.values, wide), tf.cast(factor, wide))
        return cls(values, tf.cast(grad.indices, tf.int64), keys)

    def gradient(self, weight: tf.Tensor, spec: tf.TensorSpec) -> tf.IndexedSlices:
        """The mean, given the micro-batches' total weight."""
        values, indices = self.values, self.indices
        if self.keys is not None:
            alone = -1 - tf.range(tf.size(self.keys, tf.int64))
            distinct, places = tf.unique(tf.where(self.keys < 0, alone, self.keys))
            values = tf.math.unsorted_segment_sum(values, places, tf.size(distinct))
            indices = tf.math.unsorted_segment_max(indices, places, tf.size(distinct))
        values = tf.math.divide_no_nan(values, tf.cast(weight, values.dtype))
        values = tf.ensure_shape(tf.cast(values, spec.dtype), [None, *spec.shape[1:]])
        return tf.IndexedSlices(values, indices, tf.constant(spec.shape.as_list(), tf.int64))
