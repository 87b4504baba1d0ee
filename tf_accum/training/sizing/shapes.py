"""How large a batch is, and which of its rows to measure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum import rows


class Shape(NamedTuple):
    """A batch's, on its fullest replica.

    Attributes:
        extents: For each part, the values in its largest row, or the bytes if it is text.
    """

    rows: int
    extents: tuple[int, ...]

    @classmethod
    def of(cls, batches: Sequence[Any]) -> "Shape":
        """`batches` has one for each replica of this process."""
        columns = list(zip(*map(_parts, batches), strict=True))
        most = max((part.shape[0] for column in columns for part in column), default=0)
        return cls(most, tuple(max(map(_extent, column)) for column in columns))

    def growth(self, known: "Shape") -> float:
        """How many times as large a row is as one of `known`, in the part that has grown most."""
        if len(self.extents) != len(known.extents):
            return float("inf")
        pairs = zip(self.extents, known.extents, strict=True)
        return max((max(a, 1) / max(b, 1) for a, b in pairs if a != b), default=1.0)


def size_of(batches: Sequence[Any]) -> tuple[Any, ...]:
    """Sorts batches that are to share a size, so that the one to measure comes last."""
    shape = Shape.of(rows.as_tensors(list(batches)))
    return sum(shape.extents), shape.rows


def can_sample(batch: Any) -> bool:
    return len({part.shape[0] for part in _parts(batch)}) == 1


def sample(batch: Any, count: int) -> Any:
    """At most `count` rows: the largest, where they differ."""
    parts = _parts(batch)
    if count >= max(part.shape[0] for part in parts):
        return batch
    uneven = [sizes for part in parts if (sizes := _row_sizes(part)) is not None]
    chosen = np.argsort(-sum(uneven, np.zeros(parts[0].shape[0])), kind="stable")[:count]

    def gather(part: Any) -> Any:
        if not rows.has_rows(part):
            return part
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.concat(0, [rows.between(part, i, i + 1) for i in chosen.tolist()])
        return tf.gather(part, chosen)

    return tf.nest.map_structure(gather, batch)


def _parts(batch: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(batch) if rows.has_rows(part)]


def _extent(part: Any) -> int:
    sizes = _row_sizes(part)
    return part.shape[1:].num_elements() if sizes is None else int(sizes.max(initial=0))


def _row_sizes(part: Any) -> np.ndarray | None:
    """None if they are all alike."""
    if isinstance(part, tf.SparseTensor):
        return np.bincount(part.indices[:, 0], minlength=part.shape[0])
    if part.dtype == tf.string:
        sizes = tf.strings.length(part)
    elif isinstance(part, tf.RaggedTensor):
        sizes = tf.ones_like(part, tf.int32)
    else:
        return None
    return tf.reduce_sum(sizes, list(range(1, part.shape.rank))).numpy()
