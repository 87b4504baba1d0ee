"""A tensor that never exists whole: it is written in boxes, and read in other boxes."""

import math

import numpy as np

from tf_accum.spool import Spool, Written


class Pieces:
    """Its boxes do not overlap. Each is an array, or lies in a spool that it shares with others."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._pieces: list[np.ndarray | Written] = []
        self._starts: list[np.ndarray] = []
        self._edges: tuple[np.ndarray, np.ndarray] | None = None

    def write(self, start: np.ndarray, values: np.ndarray, *, in_memory: bool) -> None:
        self._pieces.append(values if in_memory else self._spool.write(values))
        self._starts.append(np.array(start))
        self._edges = None

    def read(self, start: np.ndarray, size: np.ndarray, dtype: np.dtype) -> np.ndarray:
        found = np.empty(size, dtype)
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
        """Of a piece on disk, it reads only the slab that has the target."""
        if isinstance(piece, Written):
            axis = next((i for i, size in enumerate(piece.shape) if size > 1), 0)
            rest = piece.shape[axis + 1 :]
            offset = piece.offset + int(start[axis]) * math.prod(rest) * piece.dtype.itemsize
            slab = Written(offset, (*target.shape[: axis + 1], *rest), piece.dtype)
            if slab.shape == target.shape and target.flags.c_contiguous:
                self._spool.read(slab, into=target)
                return
            piece, start[axis] = self._spool.read(slab), 0
        target[...] = piece[tuple(map(slice, start, start + target.shape))]

    def close(self) -> None:
        for piece in self._pieces:
            if isinstance(piece, Written):
                self._spool.free(piece)
