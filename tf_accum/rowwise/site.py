"""One op, as a rule sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.rowwise import sizes
from tf_accum.rowwise.marks import NotShown, Rows


class Site:
    """A rule must ask about each input that depends on the rows, or it has shown nothing.

    Attributes:
        count: The number of inputs.
    """

    def __init__(self, op: tf.Operation, rows: Sequence[Rows | None], values: Sequence[Any]):
        self.op, self.count = op, len(rows)
        self._rows, self._values = rows, values
        self._unasked = {i for i in range(self.count) if rows[i] or sizes.counts_in(values[i])}
        if any(each and each.axis is None for each in rows):
            raise NotShown

    def check_all_asked(self) -> None:
        if self._unasked:
            raise NotShown

    def rows(self, place: int) -> Rows | None:
        if self._rows[place]:
            self._unasked.discard(place % self.count)
        return self._rows[place]

    def own_rows(self, place: int = 0) -> Rows:
        if (rows := self.rows(place)) is None:
            raise NotShown
        return rows

    def sizes(self, place: int) -> Any:
        """As nested lists."""
        values = self._values[place]
        if values is None:
            raise NotShown
        self._unasked.discard(place % self.count)
        if not sizes.is_static(values) and not sizes.counts_in(values):
            found = graphs.constant_value(self.op.inputs[place])
            values = values if found is None else np.asarray(found)
        return values.tolist()

    def axes(self, place: int, rank: int) -> list[int]:
        """The value of an input that lists axes."""
        found = np.ravel(np.array(self.sizes(place), object))
        if not sizes.is_static(found):
            raise NotShown
        return [axis % rank for axis in found]

    def shape(self, place: int = 0) -> list[Any]:
        return _listed(self.op.inputs[place].shape)

    def rank(self, place: int = 0) -> int:
        return len(self.shape(place))

    def output_rank(self) -> int:
        return len(_listed(self.op.outputs[0].shape))

    def attr(self, name: str) -> Any:
        return self.op.get_attr(name)


def _listed(shape: tf.TensorShape) -> list[Any]:
    if shape.rank is None:
        raise NotShown
    return shape.as_list()
