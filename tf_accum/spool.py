"""Keeps arrays in a temporary file that has no name, so not even a killed process leaves it."""

import bisect
import contextlib
import errno
import math
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil

from tf_accum import memory

_IN_MEMORY = "tmpfs", "ramfs", "devtmpfs"


def folder_on_disk() -> str:
    """The first usual place for temporary files where writing one frees memory."""
    usual = tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.curdir
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    for folder in usual:
        if os.access(folder, os.W_OK | os.X_OK):
            path = Path(folder).resolve()
            kind = next((mounts[each] for each in (path, *path.parents) if each in mounts), None)
            if kind not in _IN_MEMORY:
                return os.path.abspath(folder)
    raise OSError(errno.EROFS, f"Each of {', '.join(usual)} is in memory or cannot be written")


class Written(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """Any thread may use it. The file is made with the first array, and goes with this object.

    Attributes:
        folder: Where the file is. By default `folder_on_disk()`, once the file is made.
        count: The arrays that have been written.
    """

    def __init__(self, folder: str | None = None) -> None:
        self.folder, self.count = folder, 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        # Where each stretch that has been freed begins and ends, in order.
        self._gaps: list[tuple[int, int]] = []

    def write(self, values: np.ndarray) -> Written:
        with self._lock:
            if self._file is None:
                self.folder = self.folder or folder_on_disk()
                self._file = tempfile.TemporaryFile(prefix="tf_accum-", dir=self.folder)  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
            gap = self._take_gap(values.nbytes)
            offset = self._file.seek(0, os.SEEK_END) if gap is None else self._file.seek(gap)
            self._file.write(np.ravel(values).view(np.uint8).data)
            self._file.flush()
            self.count += 1
        return Written(offset, values.shape, values.dtype)

    def free(self, written: Written) -> None:
        """Later arrays may then take its place. That is quicker than to make the file grow."""
        start = written.offset
        stop, gaps = start + math.prod(written.shape) * written.dtype.itemsize, self._gaps
        with self._lock:
            place = bisect.bisect(gaps, (start, stop))
            if place < len(gaps) and gaps[place][0] == stop:
                stop = gaps.pop(place)[1]
            if place and gaps[place - 1][1] == start:
                start = gaps.pop(place := place - 1)[0]
            gaps.insert(place, (start, stop))

    def _take_gap(self, size: int) -> int | None:
        for place, (start, stop) in enumerate(self._gaps):
            if size <= stop - start:
                self._gaps[place : place + 1] = [(start + size, stop)] * (size < stop - start)
                return start
        return None

    def read(self, written: Written, into: np.ndarray | None = None) -> np.ndarray:
        """`into` must be contiguous."""
        file: Any = self._file
        values = np.empty(written.shape, written.dtype) if into is None else into
        with self._lock:
            file.seek(written.offset)
            if file.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:
                raise OSError("the file has been cut short")
        return values

    def view(self, written: Written) -> np.ndarray:
        """One array, of which the system reads in only what is used."""
        file: Any = self._file
        with self._lock:
            return np.memmap(file, written.dtype, "r", written.offset, written.shape)

    def mapped(self) -> np.ndarray:
        """All the bytes so far, in memory that the system reads in and drops as it needs to."""
        file: Any = self._file
        return np.memmap(file, np.uint8, "c")

    def close(self) -> None:
        if self._file:
            _close(self._file)
            memory.give_back()


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It tries again to write what did not fit.
        file.close()
