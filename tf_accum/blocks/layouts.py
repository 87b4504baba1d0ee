"""How a tensor of the whole batch is cut into those of its micro-batches, and made from them."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import gradients


class Piece(NamedTuple):
    """`count` of a block's `total` rows, from `start`. Each is an int64 scalar."""

    start: Any
    count: Any
    total: Any


class Shared:
    """All micro-batches get the whole of it, and their gradients for it add up."""

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        return whole

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        """What a loop starts with. `example` is another micro-batch's, if shapes must be fixed."""
        dtype = gradients.sum_dtype(like.dtype) if like.dtype.is_floating else like.dtype
        return tf.zeros([] if example is None else tf.shape(example), dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state + tf.cast(part, state.dtype)

    def end(self, state: Any, dtype: tf.DType, rest: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(state if rest is None else self.add(state, 0, rest), dtype)


@dataclasses.dataclass
class Sizes(Shared):
    """A shape or a size. Its `counted` entries grow with the rows, and the others are the same."""

    counted: Any

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        total, count = (tf.cast(each, whole.dtype) for each in (piece.total, piece.count))
        return tf.where(self.counted, whole // total * count, whole)

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        return tf.zeros(like.shape, like.dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return tf.where(self.counted, state + part, part)


@dataclasses.dataclass
class Along(Shared):
    """Each micro-batch has its share of one axis."""

    axis: int

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        shape = tf.shape(whole, tf.int64)
        each, here = shape[self.axis] // piece.total, tf.range(tf.size(shape)) == self.axis
        begin = tf.cast(here, tf.int64) * (each * piece.start)
        return tf.slice(whole, begin, tf.where(here, each * piece.count, shape))

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        shape = like.shape
        if shape.rank is not None:
            shape = [None, *shape[: self.axis], *shape[self.axis + 1 :]]
        return tf.TensorArray(like.dtype, turns, element_shape=shape, infer_shape=False)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state.write(turn, _moved(part, self.axis, 0))

    def end(self, state: Any, dtype: tf.DType, rest: tf.Tensor | None) -> tf.Tensor:
        whole = _moved(state.concat(), 0, self.axis)
        return whole if rest is None else tf.concat([whole, rest], self.axis)


def _moved(tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
    if source == target:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    return tf.transpose(tensor, [*order[:target], source, *order[target:]])
