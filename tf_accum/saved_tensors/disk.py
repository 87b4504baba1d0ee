"""Ready hooks that keep activations in files."""

import itertools
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_accum.saved_tensors.hooks import SavedTensorsHooks
from tf_accum.saved_tensors.pairs import refuse_xla

_ALIGNMENT = 64


def _aligned_ticket(number: int) -> np.ndarray:
    # TensorFlow adopts an aligned array rather than copy it, and so keeps it alive exactly as long
    # as the tensor. That is the only sign a graph gives that it has finished with a value.
    room = np.empty(_ALIGNMENT // 8 + 1, np.int64)
    ticket = room[-room.ctypes.data % _ALIGNMENT // 8 :][:1]
    ticket[0] = number
    return ticket


def _remove_folder(path: Path, owner: int) -> None:
    # A forked child runs its parent's finalizers too.
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class _Folder:
    """A temporary folder with one file an activation. A file lasts as long as its ticket.

    So a persistent tape can read a file twice, and a step that fails or takes no gradient leaves
    nothing behind.
    """

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        if parent is not None:
            os.makedirs(parent, exist_ok=True)
        self._path = Path(tempfile.mkdtemp(prefix="tf_accum-saved-", dir=parent)).absolute()
        self._owner = os.getpid()
        self._numbers = itertools.count()
        weakref.finalize(self, _remove_folder, self._path, self._owner)

    def pack(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.DType]:
        refuse_xla("save_on_disk")
        shape = tf.shape(x, out_type=tf.int64)
        with tf.device("/device:CPU:0"):
            if tf.executing_eagerly():
                number = self._write(x.numpy())
                ticket = tf.constant([number], tf.int64)
                weakref.finalize(ticket, self._remove, number)
            else:
                ticket = tf.numpy_function(self._write_for_graph, [x], tf.int64)
        return ticket, shape, x.dtype

    def unpack(self, kept: tuple[tf.Tensor, tf.Tensor, tf.DType]) -> tf.Tensor:
        ticket, shape, dtype = kept

        def read(ticket: np.ndarray, shape: np.ndarray) -> np.ndarray:
            path = self._path / str(ticket[0])
            values = np.fromfile(path, np.uint8)
            expected = int(np.prod(shape)) * dtype.size
            if values.size != expected:
                raise OSError(f"The activation in {path} has {values.size} of {expected} bytes.")
            return values.view(dtype.as_numpy_dtype).reshape(shape)

        with tf.device("/device:CPU:0"):
            return tf.numpy_function(read, [ticket, shape], dtype)

    def _write(self, values: np.ndarray) -> int:
        number = next(self._numbers)
        path = self._path / str(number)
        try:
            path.write_bytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        except OSError as error:
            self._remove(number)
            raise OSError(f"Could not save an activation in {path}: {error}") from error
        return number

    def _write_for_graph(self, values: np.ndarray) -> np.ndarray:
        number = self._write(values)
        ticket = _aligned_ticket(number)
        weakref.finalize(ticket, self._remove, number)
        return ticket

    def _remove(self, number: int) -> None:
        if os.getpid() == self._owner:
            (self._path / str(number)).unlink(missing_ok=True)


def save_on_disk(directory: str | os.PathLike[str] | None = None) -> SavedTensorsHooks:
    """Returns hooks that keep activations in files, without loss.

    A file is deleted once no gradient can need it. The folder is deleted when nothing holds the
    hooks any more, and at the latest when Python exits. These hooks cannot run under XLA.

    Args:
        directory: Where to make the folder; created if missing. By default the system's place for
            temporary files, which saves nothing where that is itself in memory.

    Example:
        >>> block = save_on_disk()(keras.layers.Dense(8, "relu"))
    """
    folder = _Folder(directory)
    return SavedTensorsHooks(folder.pack, folder.unpack)
