"""The tiles of a trimmed loop: rows of like length, without their padding.

`schedule.trimming` has checked that each tensor which enters or leaves it can be handled here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit.tiles import Division, Sizes, Tile, where_it_is
from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim, Symbol
from tf_accum.compiler.rules.factor import Layout, axes_in
from tf_accum.compiler.schedule.schedule import Loop
from tf_accum.compiler.schedule.trimming import tokens_within

# A loop has int32 in host memory anyway, and a GPU has no kernel to gather the others.
_GATHERED_ON_HOST = tf.int32, tf.int8, tf.uint8, tf.int16, tf.uint16, tf.uint32, tf.uint64


class Bands(NamedTuple):
    """Which rows go together, as int32 vectors.

    Attributes:
        order: The rows, shortest first. So no two tiles draw the same random numbers.
        edges: Where in that order each tile begins, and where the last ends.
        widths: Each tile's, by the places of the graph's inputs.
    """

    order: tf.Tensor
    edges: tf.Tensor
    widths: Mapping[int, tf.Tensor]

    def row_by_row(self) -> "Bands":
        """Each row keeps the width of its band."""
        edges = tf.range(tf.maximum(tf.size(self.order, tf.int32), 1) + 1)
        bands = tf.searchsorted(self.edges[1:-1], edges[:-1], side="right")
        widths = {place: tf.gather(own, bands) for place, own in self.widths.items()}
        return Bands(self.order, edges, widths)


class SortedDivision(Division):
    """If the loop has one unit in place of the rows, as for an empty batch, nothing is trimmed."""

    def __init__(self, plain: Division, loop: Loop, inputs: Sequence[Value], bands: Bands) -> None:
        self.total, self.sizes, self.loop = plain.total, plain.sizes, loop
        is_cut = tf.equal(self.total, tf.size(bands.order))

        def either(trimmed: tf.Tensor, whole: list[Any]) -> tf.Tensor:
            both, count = tf.concat([trimmed, whole], 0), tf.size(trimmed)
            return both[tf.where(is_cut, 0, count) : tf.where(is_cut, count, tf.size(both))]

        self.order, self._edges = either(bands.order, [0]), either(bands.edges, [0, 1])
        self._widths = {
            symbol: either(own, [self.sizes.of(symbol.dim)])
            for place, own in bands.widths.items()
            if (symbol := dims.width_of(inputs[place].dims[1]))
        }
        self.turns = tf.size(self._edges) - 1

    def tile(self, turn: tf.Tensor) -> Tile:
        start, stop = self._edges[turn], self._edges[turn + 1]
        widths = {symbol: own[turn] for symbol, own in self._widths.items()}
        return _TrimmedTile(start, stop - start, self, _TrimmedSizes(self.sizes, widths))

    def in_order(self, joined: tf.Tensor, axis: int) -> tf.Tensor:
        places = tf.math.invert_permutation(self.order)
        return _flattened(tf.gather(_apart(joined, axis, self.total, 1), places, axis=axis), axis)


class _TrimmedSizes(Sizes):
    def __init__(self, whole: Sizes, widths: Mapping[Symbol, tf.Tensor]) -> None:
        self.cache, self._outer, self._widths = {}, whole, widths

    def of(self, dim: Dim) -> Any:
        if not dims.has_width(dim):
            return self._outer.of(dim)
        return self._widths[width] if (width := dims.width_of(dim)) else super().of(dim)


class _TrimmedTile(Tile):
    def __init__(self, start: Any, count: Any, division: SortedDivision, sizes: Sizes) -> None:
        super().__init__(start, count, division.total, sizes)
        self._rows, self._whole = division.order[start : start + count], division.sizes
        self._length, self._nodes = division.loop.axis.length, set(division.loop.nodes)

    def cut(self, whole: tf.Tensor, value: Value, axis: int) -> tf.Tensor:
        width = tokens_within(value.dims[axis], self._length)
        tokens = self._whole.of(width.dim) if width else 1
        kept, own = {axis + 2: self.sizes.of(width.dim)} if width else {}, self._widths_of(value)

        def cut(tensor: tf.Tensor) -> tf.Tensor:
            rows = tf.gather(_apart(tensor, axis, self.total, tokens), self._rows, axis=axis)
            return _head(_flattened(_head(rows, kept), axis), own)

        if whole.dtype in _GATHERED_ON_HOST:
            with devices.on_host():
                return cut(whole)
        return where_it_is(value, whole, cut)

    def truncated(self, whole: tf.Tensor, value: Value) -> tf.Tensor:
        return _head(whole, self._widths_of(value))

    def _widths_of(self, value: Value) -> dict[int, Any]:
        """The tile's own, by their axes."""
        return {axis: self.sizes.of(x) for axis, x in _widths_of(value).items()}

    def padded(self, part: tf.Tensor, value: Value, layout: Layout | None) -> tf.Tensor:
        if isinstance(layout, int) and (width := tokens_within(value.dims[layout], self._length)):
            part = _apart(part, layout, self.count, self.sizes.of(width.dim))
            part = _flattened(_padded(part, {layout + 2: self._whole.of(width.dim)}), layout)
        return _padded(part, {axis: self._whole.of(x) for axis, x in _widths_of(value).items()})

    def padded_mean(self, mean: tf.Tensor, node: Node) -> tf.Tensor:
        """Its gradient divides by a scalar of the whole batch, except in a body of its own."""
        shape = node.inputs[0].dims
        size = dims.times(*(shape[axis] for axis in axes_in(node.inputs[1], len(shape))))
        if not (node in self._nodes and dims.has_width(size) and dims.follows_from_inputs(size)):
            return mean
        own, whole = (tf.cast(each.of(size), tf.float32) for each in (self.sizes, self._whole))
        return mean * tf.cast(own / whole, mean.dtype)


def _widths_of(value: Value) -> dict[int, Dim]:
    shape = () if value.dtype == tf.variant else value.dims or ()
    return {axis: size for axis, size in enumerate(shape) if dims.width_of(size)}


def _head(tensor: tf.Tensor, sizes: Mapping[int, Any]) -> tf.Tensor:
    index = tuple(slice(sizes.get(axis)) for axis in range(max(sizes, default=-1) + 1))
    return tensor[index] if index else tensor


def _padded(tensor: tf.Tensor, sizes: Mapping[int, Any]) -> tf.Tensor:
    if not sizes:
        return tensor
    shape = enumerate(tf.unstack(tf.shape(tensor)))
    return tf.pad(tensor, [[0, sizes[axis] - n if axis in sizes else 0] for axis, n in shape])


def _apart(tensor: tf.Tensor, axis: int, units: Any, width: Any) -> tf.Tensor:
    """Makes three axes of one: the units, the rows of each, and their tokens."""
    shape = tf.unstack(tf.shape(tensor))
    shape[axis : axis + 1] = units, shape[axis] // tf.maximum(units * width, 1), width
    return tf.reshape(tensor, shape)


def _flattened(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    shape = tf.unstack(tf.shape(tensor))
    shape[axis : axis + 3] = [shape[axis] * shape[axis + 1] * shape[axis + 2]]
    return tf.reshape(tensor, shape)
