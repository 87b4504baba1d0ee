"""How a tensor of the whole batch is cut into those of its micro-batches, and made from them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum import gradients
from tf_accum.rowwise.analysis import Analysis
from tf_accum.rowwise.marks import Count


class Piece(NamedTuple):
    """`count` of a block's `total` rows, from `start`. Each is an int64 scalar.

    Attributes:
        turn: Its place in a loop, if it is in one.
    """

    start: Any
    count: Any
    total: Any
    turn: Any = None


class Shared:
    """All micro-batches get the whole of it, and their gradients for it add up."""

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        return whole

    def weighed(self, part: tf.Tensor, piece: Piece) -> tf.Tensor:
        """What a micro-batch's value counts for."""
        return part

    def filled(self, part: tf.Tensor, piece: Piece, size: tf.Tensor) -> tf.Tensor:
        """As if the micro-batch had `size` rows. `tape.jacobian` needs a loop of one shape."""
        return part

    def trimmed(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        """Without what `filled` has added, which lies past `piece`."""
        return whole

    def shape_of_whole(self, part: tf.TensorShape) -> tf.TensorShape:
        return part

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        """What a loop starts with. `example` is another micro-batch's, if shapes must be fixed."""
        dtype = gradients.sum_dtype(like.dtype) if like.dtype.is_floating else like.dtype
        if example is not None:
            return tf.zeros(tf.shape(example), dtype)
        return tf.zeros(like.shape if like.shape.is_fully_defined() else [], dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state + tf.cast(part, state.dtype)

    def end(self, state: Any, dtype: tf.DType, rest: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(state if rest is None else self.add(state, 0, rest), dtype)


class Averaged(Shared):
    """A mean over rows, or its gradient. A micro-batch counts for its share of them."""

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        return tf.cast(self.weighed(whole, piece), whole.dtype)

    def weighed(self, part: tf.Tensor, piece: Piece) -> tf.Tensor:
        # The mean of no rows is NaN.
        return tf.math.multiply_no_nan(tf.cast(part, tf.float64), piece.count / piece.total)

    def begin(self, like: tf.Tensor, turns: tf.Tensor, example: tf.Tensor | None) -> Any:
        return tf.cast(super().begin(like, turns, example), tf.float64)


class Same(Shared):
    """It is the same in every micro-batch."""

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return tf.cast(part, state.dtype)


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
    """Each micro-batch has its share of one axis.

    Attributes:
        is_even: Whether each row is known to have as many entries.
    """

    axis: int
    is_even: bool = True

    def cut(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        shape = tf.shape(whole, tf.int64)
        each, here = shape[self.axis] // piece.total, tf.range(tf.size(shape)) == self.axis
        begin = tf.cast(here, tf.int64) * (each * piece.start)
        part = tf.slice(whole, begin, tf.where(here, each * piece.count, shape))
        part.set_shape(self.shape_of_whole(whole.shape))
        return part

    def filled(self, part: tf.Tensor, piece: Piece, size: tf.Tensor) -> tf.Tensor:
        if not self.is_even:
            return part
        shape = tf.shape(part, tf.int64)
        lacking = shape[self.axis] // piece.count * (size - piece.count)
        ends = tf.one_hot(self.axis, tf.size(shape), dtype=tf.int64)[:, None] * [0, 1]
        padded = tf.pad(part, ends * lacking)
        padded.set_shape(self.shape_of_whole(part.shape))
        return padded

    def trimmed(self, whole: tf.Tensor, piece: Piece) -> tf.Tensor:
        return self.cut(whole, piece) if self.is_even else whole

    def shape_of_whole(self, part: tf.TensorShape) -> tf.TensorShape:
        return tf.TensorShape(
            [*part[: self.axis], None, *part[self.axis + 1 :]] if part.rank else None
        )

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


def layout_of(analysis: Analysis, tensor: tf.Tensor) -> Shared:
    if rows := analysis.rows.get(tensor.name):
        return Along(rows.axis)
    if not analysis.counts_of([tensor]):
        return Same()
    sizes = analysis.sizes[tensor.name]
    return Sizes(np.reshape([isinstance(each, Count) for each in sizes.flat], sizes.shape))


def _moved(tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
    if source == target:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    return tf.transpose(tensor, [*order[:target], source, *order[target:]])
