"""Keeps arrays in a temporary file."""

import contextlib
import tempfile
from typing import IO, Any, NamedTuple

import numpy as np

from tf_accum import memory


class Written(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """The file is made with the first array."""

    file: IO[bytes] | None = None

    def write(self, values: np.ndarray) -> Written:
        # The file has no name, so not even a killed process leaves it behind.
        self.file = self.file or tempfile.TemporaryFile(prefix="tf_accum-")  # noqa: SIM115
        offset = self.file.seek(0, 2)
        self.file.write(np.ravel(values).view(np.uint8).data)
        self.file.flush()
        return Written(offset, values.shape, values.dtype)

    def read(self, written: Written) -> np.ndarray:
        file: Any = self.file
        values = np.empty(written.shape, written.dtype)
        file.seek(written.offset)
        if file.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:
            raise OSError("the file has been cut short")
        return values

    def close(self) -> None:
        if self.file:
            with contextlib.suppress(OSError):  # It tries again to write what did not fit.
                self.file.close()
            memory.give_back()
