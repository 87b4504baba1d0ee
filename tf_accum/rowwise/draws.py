"""Gives a micro-batch its own part of the random numbers that the whole batch would draw.

Philox makes its numbers in groups, one for each value of a counter, and fills a tensor in order. So
the numbers of any rows can be had by moving the counter.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs, tapes

_TRUNCATED = "StatelessTruncatedNormalV2"
OPS = frozenset(
    {
        "StatelessRandomNormalV2",
        "StatelessRandomUniformFullIntV2",
        "StatelessRandomUniformIntV2",
        "StatelessRandomUniformV2",
        _TRUNCATED,
    }
)
# A truncated normal sets aside this many counters for each number, to have some to reject.
_COUNTERS_OF_A_TRUNCATED_NUMBER = 64


def of_rows(op: str, inputs: Sequence[Any], like: tf.Tensor, start: Any, count: Any) -> tf.Tensor:
    """What one of `OPS` gives for `count` rows, that have `start` others before them."""
    shape, key, counter, algorithm, *bounds = inputs
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    first = size // tf.maximum(tf.cast(count, tf.int64), 1) * tf.cast(start, tf.int64)

    group = 2 if like.dtype.size == 8 else 4
    # XLA rejects no numbers, and needs a size that does not depend on where the rows are.
    rejects = op == _TRUNCATED and not graphs.under_xla()
    skipped = first // group * (group * _COUNTERS_OF_A_TRUNCATED_NUMBER if rejects else 1)
    lowest = tf.one_hot(0, tf.size(counter), dtype=tf.int64)
    moved = tf.bitcast(counter, tf.int64) + lowest * skipped
    _, *of_a_row = [n for n in like.shape or () if n != 1] or [1]
    is_aligned = math.prod(filter(None, of_a_row)) % group == 0
    numbers = getattr(tf.raw_ops, op)(
        shape=shape if is_aligned else [size + group - 1],
        key=key,
        counter=tf.bitcast(moved, tf.uint64),
        alg=algorithm,
        **dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": like.dtype},
    )
    if not is_aligned:
        numbers = tf.reshape(_part(numbers, first % group, size), shape)
    numbers.set_shape(like.shape)
    return numbers


def _part(numbers: tf.Tensor, start: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    if graphs.under_xla():  # It would compile a slice anew for each start.
        return tf.gather(numbers, start + tf.range(size))
    return tf.slice(numbers, [start], [size])


@contextlib.contextmanager
def replacing(by_row: Sequence[bool], start: Any, count: Any) -> Iterator[None]:
    """Has the code that runs meanwhile draw as `of_rows` does.

    Args:
        by_row: For each of its draws in turn, whether that has numbers for each row.
        start: The rows of the batch that come before this micro-batch.
        count: Those of the micro-batch.
    """
    graph, remaining, is_busy = graphs.current_graph(), iter(by_row), False

    def observe(op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        nonlocal is_busy
        op = tf.compat.as_str(op)
        if op not in OPS or is_busy or graphs.current_graph() is not graph:
            return outputs
        if not next(remaining, False):
            return outputs
        is_busy = True
        try:
            own = of_rows(op, inputs, outputs[0], start, count)
        finally:
            is_busy = False
        if graph is not None:
            return [own]
        # Eagerly, an observer cannot replace a result. But nothing has read this one yet.
        tf.raw_ops.InplaceUpdate(x=outputs[0], i=tf.range(own.shape[0]), v=own)
        return outputs

    with tapes.observe_ops(observe) if any(by_row) else contextlib.nullcontext():
        yield
