"""Gives a tile its own part of the random numbers that the whole op would draw.

Philox makes its numbers in groups, one for each value of a counter, and fills a tensor in order. So
any run of neighbouring numbers can be had by moving the counter. A tile of rows is one run. A tile
of attention's queries is one for each head.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit.tiles import Tile
from tf_accum.compiler.graph import Node
from tf_accum.compiler.rules.movement import runs_before
from tf_accum.internals import graphs

# A truncated normal sets aside this many counters for each number, to have some to reject.
_COUNTERS_OF_A_TRUNCATED_NUMBER = 64
# More runs than this are drawn in a loop, which keeps the graph small.
_MOST_UNROLLED = 4


def of_tile(node: Node, inputs: Sequence[Any], axis: int, tile: Tile, rows: Tile | None) -> Any:
    """What a draw gives for a tile along that axis.

    Args:
        inputs: The draw's, with the tile's shape.
        rows: Within a nest, the tile of rows that `tile` is a part of.
    """
    shape, (value,), runs = inputs[0], node.outputs, runs_before(node, axis)
    group = 2 if value.dtype.size == 8 else 4
    is_aligned = math.prod(n for n in value.dims[axis + 1 :] if isinstance(n, int)) % group == 0
    with devices.on_host():
        sizes = tf.cast(shape, tf.int64)
        count, own = (sizes[:axis], sizes[axis:]) if runs != 1 else (sizes[:0], sizes)
        count = tf.reduce_prod(count)
        own *= tf.minimum(count, 1)  # A replica may have no rows.
        size = tf.reduce_prod(own)
        unit = size // tf.maximum(tf.cast(tile.count, tf.int64), 1)
        first, stride = (unit * tf.cast(each, tf.int64) for each in (tile.start, tile.total))
        if rows:
            start, at_once = (tf.cast(each, tf.int64) for each in (rows.start, rows.count))
            first += count * stride // tf.maximum(at_once, 1) * start

    def run(index: Any) -> tf.Tensor:
        with devices.on_host():
            begin = first + stride * tf.cast(index, tf.int64)
        return _from(node, [own, *inputs[1:]], begin, size, group, is_aligned)

    if runs == 1:
        return run(0)
    if isinstance(runs, int) and 0 < runs <= _MOST_UNROLLED:
        return tf.reshape(tf.stack(list(map(run, range(runs)))), shape)
    with devices.on_host():
        indices = tf.range(tf.maximum(tf.cast(count, tf.int32), 1))
    return tf.reshape(tf.map_fn(run, indices, fn_output_signature=value.dtype), shape)


def _from(
    node: Node, inputs: Sequence[Any], first: Any, size: Any, group: int, is_aligned: bool
) -> tf.Tensor:
    """The `size` numbers that have `first` others before them."""
    shape, key, counter, algorithm, *bounds = inputs
    # XLA rejects no numbers, and needs a size that does not depend on where the run is.
    rejects = node.kind == "StatelessTruncatedNormalV2" and not graphs.under_xla()
    with devices.on_host():
        skipped = first // group * (group * _COUNTERS_OF_A_TRUNCATED_NUMBER if rejects else 1)
        drawn = shape if is_aligned else tf.stack([size + group - 1])
    lowest = tf.one_hot(0, tf.size(counter), dtype=tf.int64)
    moved = tf.bitcast(counter, tf.int64) + lowest * skipped
    numbers = getattr(tf.raw_ops, node.kind)(
        shape=drawn,
        key=key,
        counter=tf.bitcast(moved, tf.uint64),
        alg=algorithm,
        **dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": node.outputs[0].dtype},
    )
    return numbers if is_aligned else tf.reshape(_part(numbers, first, group, size), shape)


def _part(numbers: tf.Tensor, first: tf.Tensor, group: int, size: tf.Tensor) -> tf.Tensor:
    """`numbers` begin with the whole group that `first` is in."""
    if graphs.under_xla():  # It would compile a slice anew for each start.
        return tf.gather(numbers, first % group + tf.range(size))
    with devices.on_host():
        bounds = tf.stack([first % group]), tf.stack([size])
    return tf.slice(numbers, *bounds)
