"""The ops through which a step keeps its tensors within a `Shelf`'s limit."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import devices, replicas
from tf_accum.internals import copies, graphs, tapes
from tf_accum.runtime.kept import Listed
from tf_accum.runtime.shelf import Shelf


def step(shelf: Shelf | None) -> contextlib.AbstractContextManager[Any]:
    """Around a replica's part of a step. One call of a graph may run several steps."""
    if shelf is None or not _can_call():
        return contextlib.nullcontext()
    return tf.control_dependencies([_call(functools.partial(shelf.begin, replicas.local_index()))])


def remember(shelf: Shelf, handles: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns what the ops that move these variables must wait for."""
    handles = [x for x in handles if copies.variable_dtype(x) and not tf.is_symbolic_tensor(x)]
    if not (handles and _can_call()):
        return []
    noting = functools.partial(shelf.remember, replicas.local_index(), handles)
    with tapes.stop_recording():
        return [_call(noting, *map(copies.read, handles))]


def place(shelf: Shelf | None) -> Listed:
    """For one tensor's micro-batches."""
    return Shelved(shelf) if shelf and _can_call() else Listed()


class Shelved(Listed):
    """An empty item in the list stands for one that the shelf has."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def begin(self, like: tf.TensorSpec, turns: Any) -> tf.Tensor:
        self._number = _open(self._shelf)
        return super().begin(like, turns)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        def moved() -> tf.Tensor:
            with tf.control_dependencies([_call(self._shelf.put, self._number, turn, part)]):
                return tf.identity(tf.zeros([0], part.dtype))

        size = tf.size(part, tf.int64) * part.dtype.size
        stays = _call(self._shelf.stays, self._number, size, dtype=tf.bool) & (size > 0)
        return super().add(state, turn, tf.cond(stays, lambda: part, moved))

    def item(self, items: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
        item = super().item(items, turn)
        get = functools.partial(_call, self._shelf.get, self._number, turn, dtype=item.dtype)
        return tf.cond(tf.size(item, tf.int64) > 0, lambda: item, get)

    def release(self, items: tf.Tensor, after: Sequence[tf.Tensor]) -> None:
        with tf.control_dependencies(after):
            _call(self._shelf.close, self._number)

    def _element_shape(self) -> tf.Tensor:
        return tf.constant(-1)


class InPieces:
    """For the tensors that sweeps write and read box by box. Each goes by its receipt."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def open(self) -> tf.Tensor:
        return _open(self._shelf)

    def write(self, receipt: tf.Tensor, start: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        """Returns the receipt, once that is done."""
        written = _call(self._shelf.put_box, receipt, start, part)
        with tf.control_dependencies([written]), devices.on_host():
            return tf.identity(receipt)

    def read(self, receipt: tf.Tensor, start: Any, size: Any, dtype: tf.DType) -> tf.Tensor:
        get = functools.partial(self._shelf.get_box, dtype.as_numpy_dtype)
        return _call(get, receipt, start, size, dtype=dtype)

    def release(self, receipts: tf.Tensor, after: Sequence[Any]) -> None:
        with tf.control_dependencies(after):
            _call(self._shelf.close, receipts)


class Receipts(Listed):
    """Keeps each row's receipt between loops, where its tensor is in pieces."""

    def __init__(self, pieces: InPieces) -> None:
        self._pieces = pieces

    def begin(self, like: tf.TensorSpec, turns: Any) -> tf.Tensor:
        return super().begin(tf.TensorSpec([], tf.int64), turns)

    def release(self, items: tf.Tensor, after: Sequence[tf.Tensor]) -> None:
        receipts = tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=self._element_shape(), element_dtype=tf.int64
        )
        self._pieces.release(receipts, after)


def _open(shelf: Shelf) -> tf.Tensor:
    opening = functools.partial(shelf.open, replicas.local_index(), is_on_host())
    return _call(opening, dtype=tf.int64)


def is_on_host() -> bool:
    """Whether an op made now runs on a CPU, where the host is no further place to go."""
    kind = tf.DeviceSpec.from_string(tf.zeros([]).device).device_type
    return kind == "CPU" if kind else not tf.config.list_logical_devices("GPU")


def _can_call() -> bool:
    """XLA cannot call out to Python, and a Jacobian would do so for each of its rows."""
    return not (graphs.under_xla() or graphs.is_being_vectorized())


def _call(method: Callable[..., Any], *inputs: tf.Tensor, dtype: tf.DType = tf.bool) -> tf.Tensor:
    """Only inputs and control dependencies put these in order, once a graph has inner ones."""

    def call(*values: np.ndarray) -> np.ndarray:
        result = method(*values)
        return np.asarray(True if result is None else result, dtype.as_numpy_dtype)

    with tf.device("/device:CPU:0"):
        return tf.numpy_function(call, inputs, dtype)
