"""Tells whether a resumed run has the data of the one that was saved, in the same order."""

import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum.internals import datasets

_NO_SEED = [0, 0]
SEEDING = (
    "Give each shuffle and random op a seed, as keras.utils.set_random_seed does at the "
    "program's start"
)


def of_batch(shares: Sequence[Any]) -> list[int]:
    """Its rows and a checksum. Both are the same however it is shared out among replicas."""
    rows, checksum = 0, 0
    for parts in zip(*map(tf.nest.flatten, shares), strict=True):
        if not isinstance(parts[0], tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
            continue
        rows = max(rows, sum(part.shape[0] or 0 for part in parts if part.shape.rank))
        for part in parts:
            checksum = zlib.crc32(_bytes_of(part), checksum)
    return [rows, checksum]


def _bytes_of(part: Any) -> bytes:
    values = tf.reshape(getattr(part, "flat_values", getattr(part, "values", part)), [-1]).numpy()
    return b"".join(values) if values.dtype == object else values.tobytes()


class Seeds:
    """Those of a dataset's shuffles and random ops, which decide the epochs that are yet to come.

    An iterator's state has only those of the present epoch.

    Attributes:
        stored: As a checkpoint holds them.
    """

    def __init__(self, dataset: tf.data.Dataset | None) -> None:
        found = [] if dataset is None else list(datasets.seeds(dataset))
        self._unseeded = " and ".join(sorted({name for name, pair in found if pair == _NO_SEED}))
        self.stored = sorted({repr(pair) for _, pair in found})

    def warn_if_missing(self) -> None:
        if self._unseeded:
            warnings.warn(
                f"The dataset's {self._unseeded} has no seed, so its order does not repeat, and "
                f"this run cannot be resumed. {SEEDING}.",
                stacklevel=4,
            )

    def misfit(self, stored: list[str]) -> str | None:
        if self._unseeded:
            return f"the dataset's {self._unseeded} has no seed"
        if repr(_NO_SEED) in stored:
            return "the dataset had a shuffle or a random op with no seed"
        if stored != self.stored:
            return "the dataset's shuffles or random ops have other seeds now"
        return None
