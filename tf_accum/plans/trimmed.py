"""Cuts a batch into micro-batches of rows of like length, and leaves out their padding."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.padding import layout
from tf_accum.padding.layout import Layout
from tf_accum.plans.pieces import Pieces, Run

# Sorted rows in n micro-batches keep about one padded position for n tokens. But micro-batches of
# few tokens are slow.
_FEWEST_PIECES, _MOST_PIECES, _AMPLE_TOKENS = 4, 16, 1024
# The numbers of them that may be joined. Each is one more shape for XLA to compile.
_JOINS, _JOINS_UNDER_XLA = (2, 4, 8, 16), (4, 16)


class TrimmedPieces(Pieces):
    """The shortest rows come first. So no two micro-batches draw the same random numbers.

    Args:
        by_tokens: Whether `size` counts rows of full length, in whose place more short ones may go.
    """

    def __init__(
        self, data: Any, size: rows.Size, own: Layout, *, compiles: bool, by_tokens: bool
    ) -> None:
        super().__init__(data, size)
        self._layout, self._flat, self._by_tokens = own, tf.nest.flatten(self.data), by_tokens
        self._widths = {place: layout.width_of(self._flat[place]) for place in own.cut}
        levels = own.levels(self._flat)
        # Rows of one level keep their order, which an unstable sort would leave to the device.
        self._order = tf.argsort(levels * self.rows + tf.range(self.rows))
        grain = self._grain() if by_tokens else self.size
        starts = tf.range(0, tf.maximum(self.rows, 1), grain, tf.int64)
        stops = tf.minimum(starts + grain, self.rows)
        levels = tf.gather(tf.concat([[1], tf.gather(levels, self._order)], 0), stops)
        if by_tokens:
            firsts = self._firsts(levels, grain, _JOINS_UNDER_XLA if compiles else _JOINS)
            starts, levels = tf.gather(starts, firsts), tf.gather(levels, firsts)
        self._edges = tf.concat([starts, [self.rows]], 0)
        self._lengths = {
            place: layout.length_at(levels, width) for place, width in self._widths.items()
        }

    @property
    def tokens(self) -> tf.Tensor:
        """Those of all micro-batches, with the padding that they keep."""
        counts = self._edges[1:] - self._edges[:-1]
        return tf.reduce_sum(counts * self._lengths[self._layout.leader])

    def predict(self, step: Callable[[Any], Any], *, compiles: bool) -> Any:
        """Returns what `step` gives for each row, in the order of the batch."""
        joined = self.map(lambda piece, *_: tracing.call(step, piece, jit_compile=compiles))
        places = tf.math.invert_permutation(self._order)
        return tf.nest.map_structure(lambda each: tf.gather(each, places), joined)

    def stretches(self, piece: Any) -> dict[Any, tf.Tensor]:
        flat = tf.nest.flatten(piece)
        return {
            key: tf.maximum(self._widths[place], 1) / tf.maximum(layout.width_of(flat[place]), 1)
            for key, place in self._layout.stretched.items()
        }

    def _grain(self) -> tf.Tensor:
        """The rows of a micro-batch, before any are joined."""
        ample = _AMPLE_TOKENS // tf.maximum(self._widths[self._layout.leader], 1)
        least, most = -(-self.rows // _MOST_PIECES), self.rows // _FEWEST_PIECES
        return tf.clip_by_value(tf.maximum(tf.minimum(ample, most), least), 1, self.size)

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
        room = tf.cast(self.size, tf.float64) / tf.cast(grain, tf.float64)
        places, whole = tf.range(tf.size(levels, tf.int64)), self.rows // grain
        is_first = tf.ones_like(places, tf.bool)
        for count in joins:
            first = places // count * count
            last = tf.minimum(first + count - 1, places[-1])
            is_joined = (first + count <= whole) & (count * memory <= room)
            is_joined &= tf.gather(levels, first) == tf.gather(levels, last)
            is_first &= ~is_joined | (places == first)
        return tf.where(is_first)[:, 0]

    def _runs(self) -> list[Run]:
        return [Run(0, tf.size(self._edges) - 1, None)] if self._by_tokens else super()._runs()

    def _bounds(self, turn: Any) -> tuple[Any, Any]:
        return self._edges[turn], self._edges[turn + 1]

    def _cut(self, turn: Any, length: int | None) -> Any:
        chosen = self._order[slice(*self._bounds(turn))]

        def cut(place: int, part: Any) -> Any:
            if not rows.has_rows(part):
                return part
            piece = tf.gather(part, chosen)
            if place in self._lengths:
                piece = piece[:, : self._lengths[place][turn]]
            piece.set_shape(rows.spec_of(part, length, is_cut=place in self._lengths).shape)
            return piece

        return tf.nest.pack_sequence_as(self.data, [cut(*each) for each in enumerate(self._flat)])

    def _spec(self, length: int | None) -> Any:
        specs = [
            rows.spec_of(part, length, is_cut=place in self._lengths)
            if tf.is_tensor(part)
            else part
            for place, part in enumerate(self._flat)
        ]
        return tf.nest.pack_sequence_as(self.data, specs)
