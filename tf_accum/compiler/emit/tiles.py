"""The arithmetic of one tile: its share of each size, and its part of each tensor."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.graph import Node, Value
from tf_accum.compiler.rules import dims
from tf_accum.compiler.rules.dims import Dim
from tf_accum.compiler.rules.factor import Layout
from tf_accum.internals import graphs


def _once_in_each_graph(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def cached(self: Any, *arguments: Any) -> Any:
        key = method.__name__, graphs.current_graph(), *arguments
        if key not in self.cache:
            self.cache[key] = method(self, *arguments)
        return self.cache[key]

    return cached


class Sizes:
    """Computes dims as int32 scalars, which stay on the host even beside a GPU."""

    def __init__(self, whole: Callable[[Value], tf.Tensor]) -> None:
        """`whole` gives the emitted tensor for a value of the outermost graph."""
        self.cache: dict[Any, Any] = {}
        self._whole, self._graph = whole, graphs.current_graph()

    @_once_in_each_graph
    def of(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        if (symbol := dims.symbol_of(dim)) is None:
            factors = [self.of(each.dim) for each, power in dim.powers for _ in range(power)]
            return functools.reduce(tf.multiply, factors) * int(dim.coefficient)
        if symbol.is_maximum:
            return tf.maximum(*map(self.of, symbol.parts))
        if symbol.is_broadcast:
            parts = list(map(self.of, symbol.parts))
            with devices.on_host():
                return functools.reduce(lambda a, b: tf.where(tf.equal(a, 1), b, a), parts)
        if graphs.current_graph() is self._graph:
            return shape_now(self._whole(symbol.value), symbol.value)[symbol.axis]
        with self._graph.as_default():  # type: ignore[union-attr]
            return self.of(dim)

    def tensor(self, contents: np.ndarray, dtype: tf.DType) -> tf.Tensor:
        return self._tensor(tuple(contents.flat), contents.shape, dtype)

    @_once_in_each_graph
    def _tensor(
        self, entries: tuple[Dim, ...], shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Tensor:
        return packed(list(map(self.of, entries)), shape, dtype)


class NestedSizes(Sizes):
    """Within a nest, where the symbol `rows` stands for `count`."""

    def __init__(self, outer: Sizes, rows: dims.Symbol, count: Any) -> None:
        self.cache, self._outer, self._rows, self._count = {}, outer, rows, count

    def of(self, dim: Dim) -> Any:
        if self._rows not in dims.symbols_in(dim):
            return self._outer.of(dim)
        return self._count if dim == self._rows.dim else super().of(dim)


def where_it_is(value: Value, whole: tf.Tensor, fn: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """`fn(whole)`. An input of the graph may be on the host, and too large for the device."""
    return fn(whole) if value.node else devices.beside(whole, fn)


def shape_now(whole: tf.Tensor, value: Value) -> tf.Tensor:
    return tf.shape(whole) if value.node else devices.shape_of(whole)


def packed(entries: Sequence[Any], shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    with contextlib.nullcontext() if dtype == tf.int32 else devices.on_host():
        if all(isinstance(each, int) for each in entries):
            return tf.constant(np.reshape(np.array(entries, dtype.as_numpy_dtype), shape), dtype)
        joined = tf.stack(entries) if shape else entries[0]
        return tf.cast(tf.reshape(joined, shape) if len(shape) > 1 else joined, dtype)


class Tile:
    """`count` of an axis's `total` units, from `start`. Each is an int or an int32 scalar."""

    def __init__(self, start: Any, count: Any, total: Any, sizes: Sizes) -> None:
        self.start, self.count, self.total = start, count, total
        self.cache: dict[Any, Any] = {}
        self.sizes = sizes

    def known_share(self, dim: Dim) -> int | None:
        is_known = all(isinstance(each, int) for each in (dim, self.count, self.total))
        return dim // self.total * self.count if is_known else None

    @_once_in_each_graph
    def share(self, dim: Dim) -> Any:
        """Of a size that follows from the inputs' shapes."""
        return _times(self._per_unit(dim), self.count)

    @_once_in_each_graph
    def _per_unit(self, dim: Dim) -> Any:
        size = self.sizes.of(dim)
        return 1 if size is self.total else size // self.total

    @_once_in_each_graph
    def fraction(self, dtype: tf.DType) -> tf.Tensor:
        """Its part of the whole."""
        if isinstance(self.count, int) and isinstance(self.total, int):
            return tf.constant(self.count / self.total, dtype)
        wide = dtype if dtype.size > 2 else tf.float32
        with devices.on_host():
            return tf.cast(tf.cast(self.count, wide) / tf.cast(self.total, wide), dtype)

    def shrunk(self, shape: Value, whole: Callable[[], tf.Tensor], entry: int) -> tf.Tensor:
        """A shape, with the tile's share of one entry. A -1 stays."""
        entries = None if shape.contents is None else tuple(shape.contents.flat)
        if entries and all(map(dims.follows_from_inputs, entries)):
            return self._shrunk(entries, shape.contents.shape, shape.dtype, entry)
        return self._rescaled(whole(), entry, self.total, self.count)

    @_once_in_each_graph
    def _shrunk(self, entries: Any, shape: tuple[int, ...], dtype: tf.DType, entry: int) -> Any:
        own = [
            self.share(size) if i == entry and size != -1 else self.sizes.of(size)
            for i, size in enumerate(entries)
        ]
        return packed(own, shape, dtype)

    def grown(self, shape: tf.Tensor, entry: int) -> tf.Tensor:
        """The whole tensor's shape, given the tile's."""
        return self._rescaled(shape, entry, self.count, self.total)

    def _rescaled(self, shape: tf.Tensor, entry: int, old: Any, new: Any) -> tf.Tensor:
        with devices.on_host():
            if shape.shape.is_fully_defined():
                places = np.arange(shape.shape.num_elements()).reshape(shape.shape)
            else:
                places = tf.reshape(tf.range(tf.size(shape)), tf.shape(shape))
            scaled = shape // tf.cast(old, shape.dtype) * tf.cast(new, shape.dtype)
            return tf.where(tf.equal(places, entry) & (shape > 0), scaled, shape)

    def cut(self, whole: tf.Tensor, value: Value, axis: int) -> tf.Tensor:
        size = value.dims[axis]
        if dims.follows_from_inputs(size):
            bounds = self._bounds_of(size, axis)
        else:
            bounds = self._bounds(shape_now(whole, value)[axis] // self.total, axis)
        if graphs.under_xla():  # It would compile a slice anew for each start.
            start, count = bounds
            return tf.gather(whole, start + tf.range(count), axis=axis)
        steps, rest = [1] * (axis + 1), (1 << axis) - 1
        return where_it_is(value, whole, lambda x: tf.strided_slice(x, *bounds, steps, rest, rest))

    def truncated(self, whole: tf.Tensor, value: Value) -> tf.Tensor:
        """What it takes of a tensor that is not cut. This and the next two are for `trimming`."""
        return whole

    def padded(self, part: tf.Tensor, value: Value, layout: Layout | None) -> tf.Tensor:
        """What it gives out."""
        return part

    def padded_mean(self, mean: tf.Tensor, node: Node) -> tf.Tensor:
        return mean

    @_once_in_each_graph
    def _bounds_of(self, size: Dim, axis: int) -> tuple[Any, Any]:
        return self._bounds(self._per_unit(size), axis)

    def _bounds(self, per_unit: Any, axis: int) -> tuple[Any, Any]:
        start, count = _times(per_unit, self.start), _times(per_unit, self.count)
        if graphs.under_xla():
            return start, count
        return tf.stack([start] * (axis + 1)), tf.stack([start + count] * (axis + 1))


class Division:
    """Tiles of `size` of an axis's `total` units, in order. The last may have fewer."""

    def __init__(self, total: Any, size: Any, sizes: Sizes) -> None:
        self.total, self.sizes = total, sizes
        self.size = _dividing(total, size) if graphs.under_xla() else size
        is_known = isinstance(size, int) and isinstance(total, int)
        self._is_even = graphs.under_xla() or (is_known and total % size == 0)
        self.turns = (total - 1) // self.size + 1

    def tile(self, turn: tf.Tensor) -> Tile:
        start = turn * self.size
        count = self.size if self._is_even else tf.minimum(self.size, self.total - start)
        return Tile(start, count, self.total, self.sizes)

    def combined(self, parts: Sequence[Any], layouts: Sequence[Layout]) -> list[tf.Tensor]:
        """Given what its own tiles have made together: what those of all replicas have."""
        return list(parts)

    def in_order(self, joined: tf.Tensor, axis: int) -> tf.Tensor:
        """The whole tensor, given its tiles side by side."""
        return joined


def _dividing(total: Any, size: Any) -> Any:
    """A loop within XLA has one shape, so its tiles take the largest size that leaves no rest."""
    if isinstance(size, int):
        return max(each for each in range(1, size + 1) if total % each == 0)
    sizes = tf.range(1, size + 1)
    return tf.reduce_max(sizes * tf.cast(total % sizes == 0, sizes.dtype))


def _times(factor: Any, size: Any) -> Any:
    return size if isinstance(factor, int) and factor == 1 else factor * size
