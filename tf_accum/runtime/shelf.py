"""Counts the bytes that a training step keeps between stages, and stores those past its limit."""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import host, memory
from tf_accum.internals import copies
from tf_accum.runtime.pieces import Backing, Pieces
from tf_accum.spool import Spool, Written

_HOST = -1


@dataclasses.dataclass
class _Series:
    """The micro-batches of one tensor, or its pieces.

    Attributes:
        counted: Its bytes in memory: by the replica on whose device they are, or `_HOST`.
        moved: By their turns, those that have left the device.
        pieces: If it has those, its `spool` is shared with the other such series.
    """

    replica: int
    is_on_host: bool
    counted: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    moved: dict[int, np.ndarray | Written] = dataclasses.field(default_factory=dict)
    spool: Spool = dataclasses.field(default_factory=Spool)
    pieces: Pieces | None = None


class Shelf:
    """A running step calls its methods from any thread, through the ops of `shelved`.

    It serves one step at a time. A series goes by a number, which is never used twice.

    Attributes:
        limit: The most bytes to keep on one replica's device.
    """

    def __init__(self) -> None:
        self.limit = 0
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._series: dict[int, _Series] = {}
        self._counted = collections.Counter[int]()
        self._host_room = 0
        self._before: dict[Any, tuple[int, np.ndarray]] = {}
        self._failure: OSError | None = None
        self._backing = Backing()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Around a step. If the disk fails it, this puts back the state that it has moved."""
        try:
            yield
        except Exception:
            if (failure := self._failure) is None:
                raise
            for handle, (_, value) in self._before.items():
                with tf.device(handle.deref().device):
                    copies.assign(handle.deref(), tf.constant(value))
            fate = "The model's optimizer has made no update for it, and its layers are as before."
            raise OSError(failure.errno, f"{failure.strerror} {fate}") from None
        finally:
            self._clear()

    def _clear(self) -> None:
        with self._lock:
            self.close(list(self._series))
            self._before, self._failure, self._host_room = {}, None, 0
            self._backing.spool.close()
            self._backing = Backing()

    def begin(self, replica: int) -> None:
        """Drops what is left of a replica's last step. The others may have begun theirs."""
        with self._lock:
            self.close([k for k, series in self._series.items() if series.replica == replica])
            self._before = {k: each for k, each in self._before.items() if each[0] != replica}

    def remember(self, replica: int, handles: Sequence[tf.Tensor], *values: np.ndarray) -> None:
        """Notes what variables hold, unless the step has already moved them."""
        with self._lock:
            for handle, value in zip(handles, values, strict=True):
                self._before.setdefault(handle.ref(), (replica, np.array(value)))

    def open(self, replica: int, is_on_host: bool) -> int:
        with self._lock:
            if not (is_on_host or self._host_room):
                self._host_room = host.free()[0] // 2
            self._series[number := next(self._numbers)] = _Series(replica, is_on_host)
            return number

    def stays(self, number: int, size: int) -> bool:
        """Whether so many more bytes may stay on the device. If so, they are counted."""
        with self._lock:
            series = self._series[int(number)]
            return self._takes(series, series.replica, int(size), self.limit)

    def put(self, number: int, turn: int, values: np.ndarray) -> None:
        with self._lock, self._explaining(series := self._series[int(number)]):
            room = 0 if series.is_on_host else self._host_room
            is_held = self._takes(series, _HOST, values.nbytes, room)
            series.moved[int(turn)] = values if is_held else series.spool.write(np.asarray(values))

    def get(self, number: int, turn: int) -> np.ndarray:
        with self._lock, self._explaining(series := self._series[int(number)]):
            moved = series.moved[int(turn)]
            # TensorFlow may adopt the array that it is given, and compute in place.
            return series.spool.read(moved) if isinstance(moved, Written) else moved.copy()

    def put_box(self, number: int, start: np.ndarray, values: np.ndarray) -> None:
        """Adds a piece, which has that place in the whole. None stays on the device."""
        with self._lock, self._explaining(series := self._series[int(number)]):
            if series.pieces is None:
                series.spool, series.pieces = self._backing.spool, Pieces(self._backing)
            room = 0 if series.is_on_host else self._host_room
            is_held = self._takes(series, _HOST, values.nbytes, room)
            series.pieces.write(start, values, in_memory=is_held)

    def get_box(self, dtype: Any, number: int, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        with self._lock, self._explaining(series := self._series[int(number)]):
            return (series.pieces or Pieces(self._backing)).read(start, size, dtype)

    def close(self, numbers: Any) -> None:
        """Takes one or several."""
        with self._lock:
            for series in map(self._series.pop, np.ravel(numbers).tolist()):
                self._counted -= series.counted
                (series.pieces or series.spool).close()

    def _takes(self, series: _Series, place: int, size: int, room: int) -> bool:
        if fits := self._counted[place] + size <= room:
            self._counted[place] += size
            series.counted[place] += size
        return fits

    @contextlib.contextmanager
    def _explaining(self, series: _Series) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = OSError(
                error.errno,
                f"A step's tensors past the {memory.in_words(self.limit)} that memory_limit leaves "
                f"could not be kept in {series.spool.folder or 'a file'}: "
                f"{error.strerror or error}. Free some space, set TMPDIR to a larger disk, or "
                "raise the limit.",
            )
            raise self._failure from error
