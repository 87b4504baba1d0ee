"""Counts and cuts the rows of dense, ragged and sparse tensors."""

from typing import Any

import tensorflow as tf


def count(part: Any) -> tf.Tensor:
    """As an int64 scalar."""
    if isinstance(part, tf.RaggedTensor):
        return part.nrows(tf.int64)
    return tf.shape(part, tf.int64)[0]


def between(part: Any, start: Any, stop: Any) -> Any:
    if not isinstance(part, tf.SparseTensor):
        return part[start:stop]
    corner = tf.one_hot(0, part.shape.rank, dtype=tf.int64)
    size = tf.where(corner > 0, tf.cast(stop - start, tf.int64), part.dense_shape)
    rows = tf.sparse.slice(part, corner * start, size)
    rows.set_shape([None, *part.shape[1:]])
    return rows
