"""Runs a function on each micro-batch of a block in turn, and joins its results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum.blocks.layouts import Piece, Shared
from tf_accum.internals import graphs
from tf_accum.rows import least


class Cut(NamedTuple):
    """A block has `total` rows, and takes `size` at a time. Each is an int64 scalar."""

    total: Any
    size: Any

    @classmethod
    def of(cls, lengths: Sequence[Any], longest: Sequence[Any], batch: Any, size: Any) -> "Cut":
        """The finest cut that falls between the entries of all the block's tensors.

        Args:
            lengths: Those of its tensors with rows. One that is broadcast allows no cut at all.
            longest: Those of its roots. Each micro-batch gets `size` entries of the longest.
            batch: The rows of the call. A root with more, such as all tokens, is cut no finer.
        """
        if all(isinstance(each, int) for each in lengths):
            total = tf.constant(math.gcd(*lengths), tf.int64)
        else:
            stacked = tf.stack([tf.cast(each, tf.int64) for each in lengths])
            # XLA can work this out as it compiles, which it could not do for a loop.
            tried = tf.range(least(stacked) + 1)
            divides = tf.reduce_all(stacked[:, None] % tf.maximum(tried, 1) == 0, 0)
            total = tf.reduce_max(tried * tf.cast(divides, tf.int64))
        total = tf.maximum(total, 1)
        most = tf.minimum(tf.reduce_max([tf.cast(each, tf.int64) for each in longest]), batch)
        return cls(total, tf.minimum(tf.maximum(size * total // tf.maximum(most, 1), 1), total))


def gather(
    fn: Callable[[Piece], Sequence[tf.Tensor]],
    cut: Cut,
    outputs: Sequence[tf.Tensor],
    layouts: Sequence[Shared],
) -> tuple[list[Any], tf.Tensor]:
    """Returns the joined results, and a tensor that is ready once they all are.

    `outputs` show the shapes and dtypes of what `fn` returns. A micro-batch begins only when the
    last has ended, and so has freed its activations.
    """
    total, size = cut
    # Within XLA a loop has one shape, so the remainder comes apart, even if it is empty.
    is_fixed = graphs.under_xla()
    turns = total // size if is_fixed else (total + size - 1) // size
    rest: Sequence[Any] = [None] * len(outputs)

    def parts_of(piece: Piece) -> list[tf.Tensor]:
        return [own.weighed(x, piece) for own, x in zip(layouts, fn(piece), strict=True)]

    if is_fixed:
        rest = parts_of(Piece(turns * size, total % size, total))
    real, turns = Piece(0, total, turns * size), tf.cast(turns, tf.int32)
    shapes: list[tf.TensorShape] = []

    def body(turn: tf.Tensor, states: list[Any]) -> tuple[tf.Tensor, list[Any]]:
        start = tf.cast(turn, tf.int64) * size
        piece = Piece(start, size if is_fixed else tf.minimum(size, total - start), total, turn)
        parts = parts_of(piece)
        shapes[:] = [part.shape for part in parts]
        if not is_fixed:
            parts = [own.filled(x, piece, size) for own, x in zip(layouts, parts, strict=True)]
        each = zip(layouts, states, parts, strict=True)
        return turn + 1, [layout.add(state, turn, part) for layout, state, part in each]

    each = zip(layouts, outputs, rest, strict=True)
    states = [layout.begin(like, turns, example) for layout, like, example in each]
    done, states = tf.while_loop(
        lambda turn, _: turn < turns,
        body,
        (tf.constant(0), states),
        (tf.TensorShape([]), [tf.TensorShape(None)] * len(states)),
        parallel_iterations=1,
    )
    wholes = []
    for i, (layout, like) in enumerate(zip(layouts, outputs, strict=True)):
        whole = layout.end(states[i], like.dtype, rest[i])
        wholes.append(whole if is_fixed else layout.trimmed(whole, real))
        if tf.is_tensor(whole):
            # A part may show a size that the trace did not know, such as that of the whole batch.
            wholes[-1].set_shape(like.shape.merge_with(layout.shape_of_whole(shapes[i])))
    return wholes, done
