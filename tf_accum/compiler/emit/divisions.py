"""Divides each axis of a schedule into tiles, as its graph runs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum import devices
from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.emit.sharing import SharedDivision
from tf_accum.compiler.emit.tiles import Division, NestedSizes, Sizes, Tile, shape_now
from tf_accum.compiler.emit.trimming import Bands, SortedDivision
from tf_accum.compiler.rules.dims import Dim
from tf_accum.compiler.schedule.schedule import Loop, Nest, Schedule
from tf_accum.compiler.schedule.tiling import Axis
from tf_accum.distribute.team import Team

_UNEVEN_PARTS = "The batch's parts differ in their numbers of rows, so no one row can be tiled."


class Divisions:
    """`scope` has the whole tensors. The other arguments are as in `EmitOptions`."""

    def __init__(
        self,
        schedule: Schedule,
        scope: Scope,
        size: Any,
        rows: Any,
        bands: Callable[[], Bands] | None,
        team: Team | None,
    ) -> None:
        self._team = team
        self._schedule, self._scope, self._rows, self._bands = schedule, scope, rows, bands
        self._size = 1 if schedule.nests else size
        self._made: dict[Axis, Division] = {}

    def _length_of(self, axis: Axis) -> Any:
        if axis.source is None:
            return self._scope.sizes.of(axis.length)
        return shape_now(self._scope.whole(axis.source), axis.source)[0]

    def _of_rows(self, axis: Axis) -> Division:
        """If a guard fails, the whole axis is one unit."""
        scope, size, rows = self._scope, self._size, self._rows
        total = self._length_of(axis)
        guards = [scope.sizes.of(each) for each in self._schedule.tiling.guards_of(axis)]
        if all(isinstance(each, int) for each in (total, size, rows)) and not guards:
            return Division(total, min(size * max(total // max(rows, 1), 1), total), scope.sizes)
        with devices.on_host():
            holds = [tf.equal(each, total) for each in guards] + [tf.greater(total, 0)]
            total = tf.where(tf.reduce_all(holds), total, 1)
            stretch = tf.maximum(total // tf.maximum(tf.cast(rows, tf.int32), 1), 1)
            size = tf.minimum(tf.cast(size, tf.int32), total // stretch)
        return Division(total, size * stretch, scope.sizes)

    def _within_a_row(self, axis: Axis) -> Division:
        scope = self._scope

        def size_now(size: Dim) -> Any:
            if size not in axis.homes:
                return scope.sizes.of(size)
            value, place = axis.homes[size]
            return shape_now(scope.whole(value), value)[place]

        total, others = size_now(axis.length), list(map(size_now, axis.multiples))
        if all(isinstance(each, int) for each in (total, *others)):
            return Division(total, min(axis.size, total), scope.sizes)
        with devices.on_host():
            pairs = zip(others, axis.multiples.values(), strict=True)
            holds = [tf.equal(each, total * times) for each, times in pairs]
            total = tf.where(tf.reduce_all([*holds, tf.greater(total, 0)]), total, 1)
            return Division(total, tf.minimum(axis.size, total), scope.sizes)

    def of(self, loop: Loop) -> Division:
        if loop.axis not in self._made:
            divide = self._within_a_row if loop.axis.size else self._of_rows
            whole = divide(loop.axis)
            self._made[loop.axis] = SharedDivision(whole, self._team) if self._team else whole
        plain, bands = self._made[loop.axis], self._bands
        if loop.is_trimmed and bands:
            own = bands().row_by_row() if loop in self._schedule.nests else bands()
            return SortedDivision(plain, loop, self._schedule.graph.inputs, own)
        return plain

    def sizes_within(self, nest: Nest, axis: Axis, tile: Tile) -> Sizes:
        """For a nest on that tile. Its shapes hold only if the axis's guards do."""
        if nest.rows is None:
            return tile.sizes
        length = self._length_of(axis)
        holds = [tf.equal(tile.sizes.of(x), length) for x in self._schedule.tiling.guards_of(axis)]
        with devices.on_host():
            checks = [tf.Assert(tf.reduce_all(holds), [_UNEVEN_PARTS])] if holds else []
        with tf.control_dependencies(checks):
            count = tf.identity(length // tile.total * tile.count)
        return NestedSizes(tile.sizes, nest.rows, count)
