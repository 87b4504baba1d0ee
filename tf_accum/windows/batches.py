"""A window that keeps its batches, and not their gradients. docs/checkpoints.md has its format."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import host, rows
from tf_accum.devices import HOST
from tf_accum.internals import structures
from tf_accum.spool import Spool, Written
from tf_accum.windows import stored
from tf_accum.windows.window import Stored

# Of the host's free memory. Joining the batches copies them, and the step needs the rest.
_HOST_SHARE = 0.25
# For less, it is not worth the time to ask what is free.
_ALWAYS_ON_HOST = 64 << 20


class KeptBatches:
    """A batch is a list of *pieces*: itself, or each replica's share of it.

    They wait on the host, and past a share of its memory in a temporary file.

    Attributes:
        most_rows: Those of the largest batch.
        is_in_use: Whether a model may give it batches, so that a graph must ask what it holds.
    """

    def __init__(self) -> None:
        self.most_rows, self.is_in_use = 0, False
        self._batches: list[list[Any] | Written] = []
        self._weights: list[float] = []
        self._bytes, self._room, self._spool = 0, math.inf, Spool()

    @property
    def count(self) -> int:
        return len(self._batches)

    @property
    def total_weight(self) -> float:
        return math.fsum(self._weights)

    @property
    def is_on_disk(self) -> bool:
        return self._spool.count > 0

    def add(self, pieces: list[Any], weight: float) -> None:
        """It takes a copy, since a caller may fill the same array again."""
        parts = tf.nest.flatten(pieces, expand_composites=True)
        size = sum(x.shape.num_elements() * x.dtype.size for x in parts if tf.is_tensor(x))
        if self._bytes + size > _ALWAYS_ON_HOST and self._room == math.inf:
            self._room = _HOST_SHARE * host.free()[0]
        with tf.device(HOST):
            if self._bytes + size > self._room:
                self._batches.append(self._shelved(structures.to_bytes(pieces)))
            else:
                parts = [tf.raw_ops.DeepCopy(x=x) if tf.is_tensor(x) else x for x in parts]
                self._batches.append(tf.nest.pack_sequence_as(pieces, parts, True))
                self._bytes += size
        self._weights.append(weight)
        self.most_rows = max(self.most_rows, sum(map(rows.most_in, pieces)))

    def _shelved(self, data: bytes) -> Written:
        try:
            return self._spool.write(np.frombuffer(data, np.uint8))
        except OSError as error:
            raise OSError(
                error.errno,
                f"The window's batches do not fit in memory, and could not be kept in "
                f"{self._spool.folder or 'a file'}: {error.strerror or error}. Free some space, or "
                "set TMPDIR to a larger disk. This batch was not added.",
            ) from error

    def successor(self) -> "KeptBatches":
        """An empty one, for the next window."""
        empty = KeptBatches()
        empty.is_in_use = self.is_in_use
        return empty

    def drop_last(self) -> None:
        del self._batches[-1], self._weights[-1]

    def __iter__(self) -> Iterator[list[Any]]:
        for each in self._batches:
            if isinstance(each, Written):
                with tf.device(HOST):
                    each = structures.from_bytes(self._spool.read(each).tobytes())
            yield each

    def counters(self) -> dict[str, tf.Tensor]:
        numbers = {"count": self.count, "total_weight": self.total_weight}
        numbers |= {"dropped": 0, "global_step": 0}
        return {name: tf.constant(value, stored.FIELDS[name]) for name, value in numbers.items()}

    def export(self) -> Stored:
        """The fields in which it differs from an empty window of gradients."""
        texts = list(map(structures.to_bytes, self))
        data = b"".join(texts)
        words = np.frombuffer(data.ljust(-(-len(data) // 8) * 8, b"\0"), "<i8")
        head = np.array([zlib.crc32(data), *map(len, texts)], np.int64)
        return self.counters() | {
            "format_version": tf.constant(stored.WITH_BATCHES, tf.int64),
            "rows": tf.constant(np.concatenate([head, words])),
            "row_weights": tf.constant(self._weights, tf.float64),
        }

    @classmethod
    def taken_from(cls, fields: Stored) -> tuple["KeptBatches", dict[str, np.ndarray]]:
        """Returns the batches of a stored window, and the window of gradients that is left."""
        kept, arrays = cls(), stored.check_fields(fields, stored.WITH_BATCHES)
        if arrays["format_version"] != stored.WITH_BATCHES:
            return kept, arrays
        words, weights = arrays["rows"], arrays["row_weights"]
        if arrays["kinds"].any() or arrays["row_counts"].any():
            raise stored.damaged("it has both batches and gradients")
        if not 0 < len(weights) == arrays["count"] < len(words):
            raise stored.damaged(f"it has count {arrays['count']} and {len(weights)} batches")
        sizes, data = words[1 : len(weights) + 1], words[len(weights) + 1 :].astype("<i8").tobytes()
        if sizes.min() < 0 or zlib.crc32(data[: sizes.sum()]) != words[0]:
            raise stored.damaged("its batches do not have their checksum")
        for end, size, weight in zip(sizes.cumsum(), sizes, weights.tolist(), strict=True):
            with tf.device(HOST):
                kept.add(structures.from_bytes(data[end - size : end]), weight)
        empty = stored.check_fields(stored.encode(stored.Contents([]), []))
        return kept, empty
