"""A tensor that never exists whole: it is written in boxes, and read in other boxes."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_accum.spool import Spool, Written

# TensorFlow adopts an array that is aligned to the first, and copies one that begins at the second.
_ALIGNMENT, _MISALIGNMENT = 64, 16
# A larger array is a whole tensor, whose memory must not stay.
_MOST_STAGED_BYTES = 64 << 20


class Staging:
    """Lends out memory for the arrays that are read. New memory would cost a fault for each page.

    TensorFlow copies them into its own, where they are counted, and so gives them back at once.
    """

    def __init__(self) -> None:
        self._spare: list[np.ndarray] = []

    def array(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
        memory = self._spare.pop() if self._spare else np.empty(0, np.uint8)
        if len(memory) < size + _ALIGNMENT:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = (_MISALIGNMENT - memory.ctypes.data) % _ALIGNMENT
        # Every view of this array keeps it alive, and not only the memory behind it.
        lent = np.frombuffer(memory.data[start : start + size], np.uint8)
        if size <= _MOST_STAGED_BYTES:
            weakref.finalize(lent, self._spare.append, memory)
        return lent.view(dtype).reshape(shape)


@dataclasses.dataclass
class Backing:
    """What all tensors in pieces share."""

    spool: Spool = dataclasses.field(default_factory=Spool)
    staging: Staging = dataclasses.field(default_factory=Staging)


class Pieces:
    """Its boxes do not overlap. Each is an array, or lies in the backing file."""

    def __init__(self, backing: Backing) -> None:
        self._spool, self._staging = backing.spool, backing.staging
        self._pieces: list[np.ndarray | Written] = []
        self._starts: list[np.ndarray] = []
        self._edges: tuple[np.ndarray, np.ndarray] | None = None

    def write(self, start: np.ndarray, values: np.ndarray, *, in_memory: bool) -> None:
        self._pieces.append(values if in_memory else self._spool.write(values))
        self._starts.append(np.array(start))
        self._edges = None

    def read(self, start: np.ndarray, size: np.ndarray, dtype: np.dtype) -> np.ndarray:
        found = self._staging.array(size.tolist(), dtype)
        if not found.size:
            return found
        if self._edges is None:
            starts = np.array(self._starts)
            self._edges = starts, starts + [piece.shape for piece in self._pieces]
        firsts, lasts = np.maximum(self._edges[0], start), np.minimum(self._edges[1], start + size)
        for i in np.flatnonzero((firsts < lasts).all(1)):
            target = found[tuple(map(slice, firsts[i] - start, lasts[i] - start))]
            self._copy(self._pieces[i], firsts[i] - self._starts[i], target)
        return found

    def _copy(self, piece: np.ndarray | Written, start: np.ndarray, target: np.ndarray) -> None:
        """Unless the target is one stretch of the file, a map reads only the pages that it has."""
        if isinstance(piece, Written):
            axis = next((i for i, size in enumerate(piece.shape) if size > 1), 0)
            rest = piece.shape[axis + 1 :]
            offset = piece.offset + int(start[axis]) * math.prod(rest) * piece.dtype.itemsize
            slab = Written(offset, (*target.shape[: axis + 1], *rest), piece.dtype)
            if slab.shape == target.shape and target.flags.c_contiguous:
                self._spool.read(slab, into=target)
                return
            piece, start[axis] = self._spool.view(slab), 0
        target[...] = piece[tuple(map(slice, start, start + target.shape))]

    def close(self) -> None:
        for piece in self._pieces:
            if isinstance(piece, Written):
                self._spool.free(piece)
