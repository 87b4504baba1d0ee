"""Keeps a tensor's tiles apart between loops, so that its whole is never made."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class Listed:
    """Puts them in a list, on their own device. An instance serves one tensor."""

    def begin(self, like: tf.TensorSpec, turns: Any) -> tf.Tensor:
        self._dtype, self._shape = like.dtype, like.shape
        return tf.raw_ops.TensorListReserve(
            element_shape=self._element_shape(), num_elements=turns, element_dtype=like.dtype
        )

    def add(self, items: tf.Tensor, turn: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListSetItem(input_handle=items, index=turn, item=part)

    def item(self, items: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListGetItem(
            input_handle=items,
            index=turn,
            element_shape=self._element_shape(),
            element_dtype=self._dtype,
        )

    def release(self, items: tf.Tensor, after: Sequence[tf.Tensor]) -> None:
        """A list is freed with the last op that reads it."""

    def _element_shape(self) -> tf.Tensor:
        sizes = -1 if self._shape.rank is None else [-1 if n is None else n for n in self._shape]
        return tf.constant(sizes, tf.int32)
