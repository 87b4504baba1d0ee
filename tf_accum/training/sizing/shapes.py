"""How large a batch is."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Shape(NamedTuple):
    """A batch's, on its fullest replica.

    Attributes:
        extents: For each part, the values in its largest row, or the bytes if it is text. After
            those, the values of all rows together, for each part that is ragged or sparse.
    """

    rows: int
    extents: tuple[int, ...]

    @classmethod
    def of(cls, batches: Sequence[Any]) -> "Shape":
        """`batches` has one for each replica of this process."""
        columns = list(zip(*map(_parts, batches), strict=True))
        most = max((part.shape[0] for column in columns for part in column), default=0)
        extents = [max(map(_extent, column)) for column in columns]
        extents += [max(map(_stored, column)) for column in columns if _is_composite(column[0])]
        return cls(most, tuple(extents))

    def growth(self, known: "Shape") -> float:
        """How many times as large a row is as one of `known`, in the part that has grown most."""
        if len(self.extents) != len(known.extents):
            return math.inf
        pairs = zip(self.extents, known.extents, strict=True)
        return max((max(a, 1) / max(b, 1) for a, b in pairs if a != b), default=1.0)


def size_of(batches: Sequence[Any]) -> tuple[Any, ...]:
    """Sorts batches that are to share a size, so that the one to plan for comes last."""
    shape = Shape.of(batches)
    return sum(shape.extents), shape.rows


def longest_row(batch: Any) -> int:
    """Among the ragged, sparse and text parts. It is 0 if there are none."""
    return max(map(_extent, filter(is_uneven, _parts(batch))), default=0)


def _parts(batch: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(batch) if _has_rows(part)]


def _has_rows(part: Any) -> bool:
    is_array = hasattr(part, "__array__") or isinstance(part, tf.TensorSpec) or _is_composite(part)
    return is_array and len(part.shape) > 0


def _is_composite(part: Any) -> bool:
    return isinstance(part, tf.SparseTensor | tf.RaggedTensor)


def is_uneven(part: Any) -> bool:
    """Whether its rows may differ in size."""
    dtype = getattr(part, "dtype", None)
    is_text = dtype.kind in "OSU" if isinstance(dtype, np.dtype) else dtype is tf.string
    return _is_composite(part) or (is_text and not isinstance(part, tf.TensorSpec))


def _stored(part: Any) -> int:
    return (part.flat_values if isinstance(part, tf.RaggedTensor) else part.values).shape[0]


def _extent(part: Any) -> int:
    if not is_uneven(part):
        return math.prod(tuple(part.shape)[1:])
    if isinstance(part, tf.SparseTensor):
        return int(np.bincount(part.indices[:, 0]).max(initial=0))
    part = part if _is_composite(part) else tf.convert_to_tensor(part)
    sizes = tf.strings.length(part) if part.dtype == tf.string else tf.ones_like(part, tf.int32)
    return int(tf.reduce_sum(sizes, list(range(1, part.shape.rank))).numpy().max(initial=0))
