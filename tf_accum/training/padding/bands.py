"""Sorts a batch's rows by length, and groups them into micro-batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.compiler.emit.trimming import Bands
from tf_accum.training.padding import layout
from tf_accum.training.padding.layout import Layout

# Sorted rows in n micro-batches keep about one padded position for n tokens. But micro-batches of
# few tokens are slow.
_FEWEST_PIECES, _MOST_PIECES, _AMPLE_TOKENS = 4, 16, 1024
# The numbers of them that may be joined. Each is one more shape for XLA to compile.
_JOINS, _JOINS_UNDER_XLA = (2, 4, 8, 16), (4, 16)


class Sorted:
    """One batch. `flat` has its parts.

    Args:
        by_tokens: Whether `size` counts rows of full length, in whose place more short ones may go.
    """

    def __init__(
        self, flat: Sequence[Any], size: Any, own: Layout, *, compiles: bool, by_tokens: bool
    ) -> None:
        self._layout, self._flat = own, flat
        self._rows, self._size = rows.count(flat[own.leader]), tf.cast(size, tf.int64)
        self._widths = {place: layout.width_of(flat[place]) for place in own.cut}
        levels = own.levels(flat)
        # Rows of one level keep their order, which an unstable sort would leave to the device.
        self._order = tf.argsort(levels * self._rows + tf.range(self._rows))
        grain = self._grain() if by_tokens else self._size
        starts = tf.range(0, tf.maximum(self._rows, 1), grain, tf.int64)
        stops = tf.minimum(starts + grain, self._rows)
        levels = tf.gather(tf.concat([[1], tf.gather(levels, self._order)], 0), stops)
        if by_tokens:
            firsts = self._firsts(levels, grain, _JOINS_UNDER_XLA if compiles else _JOINS)
            starts, levels = tf.gather(starts, firsts), tf.gather(levels, firsts)
        self._edges = tf.concat([starts, [self._rows]], 0)
        self._lengths = {
            place: layout.length_at(levels, width) for place, width in self._widths.items()
        }

    @property
    def tokens(self) -> tf.Tensor:
        """Those of all micro-batches, with the padding that they keep."""
        counts = self._edges[1:] - self._edges[:-1]
        return tf.reduce_sum(counts * self._lengths[self._layout.leader])

    @property
    def bands(self) -> Bands:
        lengths = {place: tf.cast(each, tf.int32) for place, each in self._lengths.items()}
        return Bands(self._order, tf.cast(self._edges, tf.int32), by_input(self._flat, lengths))

    def _grain(self) -> tf.Tensor:
        """The rows of a micro-batch, before any are joined."""
        ample = _AMPLE_TOKENS // tf.maximum(self._widths[self._layout.leader], 1)
        least, most = -(-self._rows // _MOST_PIECES), self._rows // _FEWEST_PIECES
        return tf.clip_by_value(tf.maximum(tf.minimum(ample, most), least), 1, self._size)

    def _firsts(self, levels: tf.Tensor, grain: tf.Tensor, joins: Sequence[int]) -> tf.Tensor:
        """Joins neighbours of one level, while they need no more memory than `size` full rows."""
        kept = tf.reduce_max(
            [
                layout.length_at(levels, width) / tf.maximum(width, 1)
                for width in self._widths.values()
            ],
            0,
        )
        memory = self._layout.fixed + (1 - self._layout.fixed) * kept
        room = tf.cast(self._size, tf.float64) / tf.cast(grain, tf.float64)
        places, whole = tf.range(tf.size(levels, tf.int64)), self._rows // grain
        is_first = tf.ones_like(places, tf.bool)
        for count in joins:
            first = places // count * count
            last = tf.minimum(first + count - 1, places[-1])
            is_joined = (first + count <= whole) & (count * memory <= room)
            is_joined &= tf.gather(levels, first) == tf.gather(levels, last)
            is_first &= ~is_joined | (places == first)
        return tf.where(is_first)[:, 0]


def by_input(flat: Sequence[Any], by_place: Mapping[int, Any]) -> dict[int, Any]:
    """A graph counts only the parts that are tensors."""
    return {sum(map(tf.is_tensor, flat[:place])): each for place, each in by_place.items()}
