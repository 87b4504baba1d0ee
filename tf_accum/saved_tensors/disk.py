"""Ready hooks that keep activations in files."""

import itertools
import os
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_accum import spool
from tf_accum.saved_tensors.hooks import SavedTensorsHooks
from tf_accum.saved_tensors.pairs import refuse_xla
from tf_accum.spool import Spool, Written

_ALIGNMENT = 64
# A file with no name must stay open, and a process may open only so many.
_ACTIVATIONS_IN_A_FILE = 16


def _aligned_ticket(number: int) -> np.ndarray:
    # TensorFlow adopts an aligned array rather than copy it, and so keeps it alive exactly as long
    # as the tensor. That is the only sign a graph gives that it has finished with a value.
    room = np.empty(_ALIGNMENT // 8 + 1, np.int64)
    ticket = room[-room.ctypes.data % _ALIGNMENT // 8 :][:1]
    ticket[0] = number
    return ticket


class _Files:
    """An activation lasts as long as its ticket, and a file as long as any activation in it.

    So a persistent tape can read one twice, and a step that fails or takes no gradient leaves
    nothing behind.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._places: dict[int, tuple[Spool, Written]] = {}
        self._latest: Callable[[], Spool | None] = lambda: None

    def pack(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        refuse_xla("save_on_disk")
        with tf.device("/device:CPU:0"):
            if tf.executing_eagerly():
                number = self._write(x.numpy())
                ticket = tf.constant([number], tf.int64)
                weakref.finalize(ticket, self._places.pop, number)
            else:
                ticket = tf.numpy_function(self._write_for_graph, [x], tf.int64)
        return ticket, x.dtype

    def unpack(self, kept: tuple[tf.Tensor, tf.DType]) -> tf.Tensor:
        ticket, dtype = kept
        with tf.device("/device:CPU:0"):
            return tf.numpy_function(self._read, [ticket], dtype)

    def _write(self, values: np.ndarray) -> int:
        file = self._latest()
        if file is None or file.count >= _ACTIVATIONS_IN_A_FILE:
            self._latest = weakref.ref(file := Spool(self._folder))
        try:
            self._places[number := next(self._numbers)] = file, file.write(np.asarray(values))
        except OSError as error:
            self._latest = lambda: None
            raise OSError(f"Could not save an activation in {self._folder}: {error}") from error
        return number

    def _write_for_graph(self, values: np.ndarray) -> np.ndarray:
        number = self._write(values)
        ticket = _aligned_ticket(number)
        weakref.finalize(ticket, self._places.pop, number)
        return ticket

    def _read(self, ticket: np.ndarray) -> np.ndarray:
        file, written = self._places[int(ticket[0])]
        return file.read(written)


def save_on_disk(directory: str | os.PathLike[str] | None = None) -> SavedTensorsHooks:
    """Returns hooks that keep activations in files, without loss.

    The files have no names. Each goes once no gradient can need it, or with the process, even one
    that is killed. These hooks cannot run under XLA.

    Args:
        directory: Where to make the files; created if missing. By default the first usual place
            for temporary files that is not itself in memory.

    Example:
        >>> block = save_on_disk()(keras.layers.Dense(8, "relu"))
    """
    folder = spool.folder_on_disk() if directory is None else os.path.abspath(directory)
    os.makedirs(folder, exist_ok=True)
    files = _Files(folder)
    return SavedTensorsHooks(files.pack, files.unpack)
