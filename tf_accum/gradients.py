"""Arithmetic that treats dense and sparse gradients alike."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs


def sum_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float64 if dtype == tf.float64 else tf.float32


def is_differentiable(tensor: tf.Tensor) -> bool:
    """A variable's handle has a gradient too, and so has the list in which a loop keeps tensors."""
    dtype = tensor.dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def values_of(grad: Any) -> tf.Tensor:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def dense_bytes(grads: Sequence[Any]) -> int:
    """Those of the gradients that are dense, and of a known shape."""
    dense = [grad for grad in grads if isinstance(grad, tf.Tensor)]
    return sum((grad.shape.num_elements() or 0) * grad.dtype.size for grad in dense)


def map_values(fn: Callable[[tf.Tensor], tf.Tensor], grad: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(fn(grad.values), grad.indices, grad.dense_shape)
    return fn(grad)


def cast(grad: Any, dtype: tf.DType) -> Any:
    return map_values(lambda values: tf.cast(values, dtype), grad)


def scaled(grad: Any, factor: Any, dtype: tf.DType | None = None) -> Any:
    """Multiplies in at least float32, and returns `dtype` or the gradient's own."""
    wide = sum_dtype(grad.dtype)
    factor = tf.cast(tf.convert_to_tensor(factor, dtype_hint=wide), wide)
    return map_values(lambda v: tf.cast(tf.cast(v, wide) * factor, dtype or grad.dtype), grad)


def times(grad: Any, factor: tf.Tensor) -> Any:
    """As `scaled`, but a factor of 0 gives zeros whatever the gradient holds."""
    wide = sum_dtype(grad.dtype)
    factor = tf.cast(factor, wide)
    return map_values(
        lambda v: tf.cast(tf.math.multiply_no_nan(tf.cast(v, wide), factor), grad.dtype), grad
    )


def each_times(grads: Sequence[Any], factor: Any) -> list[Any]:
    """As `times`, and a missing gradient stays missing."""
    return [None if grad is None else times(grad, factor) for grad in grads]


def distinct_rows(grad: Any) -> Any:
    """Adds up the rows that a sparse gradient repeats. XLA, which fixes shapes, gets it dense."""
    if not isinstance(grad, tf.IndexedSlices):
        return grad
    if graphs.under_xla() and grad.dense_shape is not None:
        return tf.math.unsorted_segment_sum(grad.values, grad.indices, grad.dense_shape[0])
    rows, places = tf.unique(grad.indices)
    values = tf.math.unsorted_segment_sum(grad.values, places, tf.size(rows))
    return tf.IndexedSlices(values, rows, grad.dense_shape)


def squared_norm(grads: Sequence[Any]) -> tf.Tensor:
    """The sum of squares as a float64. Sparse gradients must have distinct rows."""
    total = tf.constant(0, tf.float64)
    for grad in grads:
        if grad is not None:
            wide = tf.cast(values_of(grad), sum_dtype(grad.dtype))
            total += 2 * tf.cast(tf.nn.l2_loss(wide), tf.float64)
    return total


def all_finite(grads: Sequence[Any]) -> tf.Tensor:
    checks = [tf.reduce_all(tf.math.is_finite(values_of(g))) for g in grads if g is not None]
    return tf.reduce_all([True, *checks])
