"""Reads and writes the boxes of a tensor that a sweep's tiles have, by a table of their places."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit.tiles import Sizes
from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules.window import shape_in_numbers

# TensorFlow slices no tensor with more axes.
_MOST_AXES = 7


class Box(NamedTuple):
    """Each array has a row for each tile, and a column for each axis of a tensor."""

    start: np.ndarray
    size: np.ndarray

    def within(self, other: "Box") -> "Box":
        return Box(self.start - other.start, self.size)

    def is_same(self, other: "Box") -> bool:
        return all(map(np.array_equal, self, other))

    @property
    def shape(self) -> list[int | None]:
        """What holds for all tiles."""
        return [int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in self.size.T]


class Table:
    """Gives one turn's row of arrays that have a row for each turn."""

    def __init__(self, turn: tf.Tensor) -> None:
        self._turn, self._rows = turn, dict[Any, tf.Tensor]()

    def __getitem__(self, array: np.ndarray) -> tf.Tensor:
        array = array if array.dtype.kind == "f" else array.astype(np.int32)
        if (key := (array.shape, array.dtype, array.tobytes())) not in self._rows:
            with devices.on_host():
                is_same = (array == array[0]).all()
                self._rows[key] = tf.constant(array[0]) if is_same else tf.gather(array, self._turn)
        return self._rows[key]


def cut(tensor: tf.Tensor, there: Box, box: Box, table: Table) -> tf.Tensor:
    """A `box` of the whole, from a tensor that is its box `there`."""
    if box.is_same(there):
        return tensor
    start, size = box.within(there)
    firsts = np.flatnonzero((size != there.size).any(0)).tolist()
    # A slice along the first axis alone can share the tensor's memory, so axes of size 1 go.
    is_view = len(firsts) == 1 and (size[:, : firsts[0]] == 1).all()
    if size.shape[1] <= _MOST_AXES and not is_view:
        return shaped(tf.slice(tensor, table[start], table[size]), box)
    # The axes that are not cut merge with the one before them.
    firsts = firsts if is_view else sorted({0, *firsts})
    given, wanted = (np.multiply.reduceat(each, firsts, 1) for each in (there.size, size))
    start = start[:, firsts] * (wanted // size[:, firsts])
    part = tf.slice(tf.reshape(tensor, table[given]), table[start], table[wanted])
    return shaped(tf.reshape(part, table[size]), box)


def padded(tensor: tf.Tensor, there: Box, box: Box, table: Table) -> tf.Tensor:
    """With zeros around it, so that it fills that larger box."""
    if box.is_same(there):
        return tensor
    before = there.start - box.start
    return shaped(
        tf.pad(tensor, table[np.stack([before, box.size - there.size - before], -1)]), box
    )


def shaped(tensor: tf.Tensor, box: Box) -> tf.Tensor:
    tensor.set_shape(box.shape)
    return tensor


class Filled:
    """A whole tensor that is written in place, box by box, and so takes its memory only once.

    TensorFlow can do that only to the rows of a matrix. So here a row is a run of elements that lie
    side by side, and that no box begins or ends within.
    """

    def __init__(self, value: Value, box: Box, sizes: Sizes) -> None:
        self._value, self._box, self._sizes = value, box, sizes
        self._shape = shape_in_numbers(value)
        self._last = max(np.flatnonzero((box.size != self._shape).any(0)), default=0)
        edges: Any = [self._shape[self._last], *np.concatenate(box)[:, self._last]]
        self._step = int(np.gcd.reduce(edges))
        self._run = self._step * math.prod(self._shape[self._last + 1 :])

    def begin(self, turns: Any) -> tf.Tensor:
        rows = math.prod(self._shape) // self._run * tf.minimum(turns, 1)
        # A GPU has no kernel that makes empty booleans.
        dtype = tf.uint8 if self._value.dtype == tf.bool else self._value.dtype
        empty = tf.raw_ops.Empty(shape=tf.stack([rows, self._run]), dtype=dtype)
        return tf.cast(empty, self._value.dtype)

    def add(self, state: tf.Tensor, turn: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        table, ids = Table(turn), tf.constant(0)
        for axis in range(self._last + 1):
            step = self._step if axis == self._last else 1
            start, size = (table[each[:, axis] // step] for each in self._box)
            ids = ids[..., None] * (self._shape[axis] // step) + tf.range(start, start + size)
        rows = tf.reshape(part, [-1, self._run])
        return tf.raw_ops.InplaceUpdate(x=state, i=tf.reshape(ids, [-1]), v=rows)

    def end(self, state: tf.Tensor) -> tf.Tensor:
        return tf.reshape(state, shape_now(self._value.dims, self._sizes))


def shape_now(shape: Sequence[Any], sizes: Sizes) -> tf.Tensor:
    return sizes.tensor(np.array(list(shape), object), tf.int32)
