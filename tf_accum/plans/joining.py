"""Joins the results of micro-batches along their first axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf


def joined(results: Sequence[Any]) -> Any:
    """Joins nests leaf by leaf. A key of a dict may be missing from some."""
    last = results[-1]
    if len(results) == 1:
        return last
    if isinstance(last, Mapping):
        keys = dict.fromkeys(key for result in results for key in result)
        return {key: joined([each[key] for each in results if key in each]) for key in keys}
    if isinstance(last, list | tuple):
        parts = list(map(joined, zip(*results, strict=True)))
        return type(last)(*parts) if hasattr(last, "_fields") else type(last)(parts)
    if isinstance(last, tf.SparseTensor):
        return tf.sparse.concat(0, list(results), expand_nonconcat_dims=True)
    return tf.concat(list(results), 0) if tf.is_tensor(last) else last


class Form:
    """How a loop gathers tensors like `example`: as dense parts, which it can concatenate."""

    def __init__(self, example: Any) -> None:
        self._example = example

    def parts(self, tensor: Any) -> list[tf.Tensor]:
        if isinstance(tensor, tf.RaggedTensor):
            return [tensor.flat_values, *tensor.nested_row_lengths()]
        if isinstance(tensor, tf.SparseTensor):
            size = tf.shape(tensor.values, tf.int64)
            return [tensor.values, tensor.indices, tensor.dense_shape[None], size]
        return [tensor]

    def arrays(self, count: tf.Tensor) -> list[tf.TensorArray]:
        """One for each part."""
        example = self._example
        values = getattr(example, "flat_values", getattr(example, "values", example))
        specs = [(values.dtype, [None, *values.shape[1:]] if values.shape.rank else None)]
        if isinstance(example, tf.RaggedTensor):
            specs += [(example.row_splits.dtype, [None])] * example.ragged_rank
        elif isinstance(example, tf.SparseTensor):
            specs += [(tf.int64, [None, example.shape.rank])] * 2 + [(tf.int64, [None])]
        return [
            tf.TensorArray(dtype, count, element_shape=shape, infer_shape=False)
            for dtype, shape in specs
        ]

    def whole(self, arrays: Sequence[tf.TensorArray]) -> Any:
        values, *rest = (array.concat() for array in arrays)
        if isinstance(self._example, tf.RaggedTensor):
            return tf.RaggedTensor.from_nested_row_lengths(values, rest, validate=False)
        if not isinstance(self._example, tf.SparseTensor):
            return values
        indices, shapes, sizes = rest
        corner = tf.one_hot(0, self._example.shape.rank, dtype=tf.int64)
        offsets = tf.repeat(tf.cumsum(shapes[:, 0], exclusive=True), sizes)
        shape = tf.where(corner > 0, tf.reduce_sum(shapes, 0), tf.reduce_max(shapes, 0))
        return tf.SparseTensor(indices + offsets[:, None] * corner, values, shape)
