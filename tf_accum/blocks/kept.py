"""Keeps a tensor's micro-batches apart between stages, so that its whole is never made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.blocks.layouts import Piece, Shared


class Listed(Shared):
    """Puts them in a list, on their own device. An instance serves one tensor."""

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        self._dtype, self._shape = like.dtype, like.shape
        return tf.raw_ops.TensorListReserve(
            element_shape=self._element_shape(), num_elements=turns, element_dtype=like.dtype
        )

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return tf.raw_ops.TensorListSetItem(input_handle=state, index=turn, item=part)

    def end(self, state: Any, dtype: tf.DType, rest: tf.Tensor | None) -> Any:
        return Kept(self, state, rest)

    def item(self, items: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListGetItem(
            input_handle=items,
            index=turn,
            element_shape=self._element_shape(),
            element_dtype=self._dtype,
        )

    def release(self, after: Sequence[tf.Tensor]) -> None:
        """A list is freed with the last op that reads it."""

    def _element_shape(self) -> tf.Tensor:
        sizes = -1 if self._shape.rank is None else [-1 if n is None else n for n in self._shape]
        return tf.constant(sizes, tf.int32)


class Kept(NamedTuple):
    """`rest` is the micro-batch that a loop under XLA leaves over."""

    place: Listed
    items: tf.Tensor
    rest: tf.Tensor | None

    def part(self, piece: Piece) -> tf.Tensor:
        return self.rest if piece.turn is None else self.place.item(self.items, piece.turn)
