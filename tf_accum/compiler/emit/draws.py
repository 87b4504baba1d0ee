"""Gives a tile its own part of the random numbers that the whole op would draw.

Philox makes its numbers in groups, one for each value of a counter, and fills a tensor in order. So
the numbers of any rows can be had by moving the counter.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices
from tf_accum.internals import graphs

# A truncated normal sets aside this many counters for each number, to have some to reject.
_COUNTERS_OF_A_TRUNCATED_NUMBER = 64


def of_rows(op: str, inputs: Sequence[Any], like: Any, start: Any, count: Any) -> tf.Tensor:
    """What a draw gives for `count` rows, that have `start` others before them.

    Args:
        op: Its type.
        inputs: Its inputs, with the shape of those rows alone.
        like: Has the dtype, and the shape of the whole draw as far as that is known.
    """
    shape, key, counter, algorithm, *bounds = inputs
    group = 2 if like.dtype.size == 8 else 4
    # XLA rejects no numbers, and needs a size that does not depend on where the rows are.
    rejects = op == "StatelessTruncatedNormalV2" and not graphs.under_xla()
    _, *of_a_row = [n for n in like.shape or () if n != 1] or [1]
    is_aligned = math.prod(filter(None, of_a_row)) % group == 0
    with devices.on_host():
        size = tf.reduce_prod(tf.cast(shape, tf.int64))
        first = size // tf.maximum(tf.cast(count, tf.int64), 1) * tf.cast(start, tf.int64)
        skipped = first // group * (group * _COUNTERS_OF_A_TRUNCATED_NUMBER if rejects else 1)
        drawn = shape if is_aligned else tf.stack([size + group - 1])
    lowest = tf.one_hot(0, tf.size(counter), dtype=tf.int64)
    moved = tf.bitcast(counter, tf.int64) + lowest * skipped
    numbers = getattr(tf.raw_ops, op)(
        shape=drawn,
        key=key,
        counter=tf.bitcast(moved, tf.uint64),
        alg=algorithm,
        **dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": like.dtype},
    )
    if not is_aligned:
        numbers = tf.reshape(_part(numbers, first, group, size), shape)
    return numbers


def _part(numbers: tf.Tensor, first: tf.Tensor, group: int, size: tf.Tensor) -> tf.Tensor:
    """`numbers` begin with the whole group that `first` is in."""
    if graphs.under_xla():  # It would compile a slice anew for each start.
        return tf.gather(numbers, first % group + tf.range(size))
    with devices.on_host():
        bounds = tf.stack([first % group]), tf.stack([size])
    return tf.slice(numbers, *bounds)
