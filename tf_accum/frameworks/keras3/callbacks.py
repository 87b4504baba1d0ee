"""The state of Keras's own callbacks."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.callbacks.monitor_callback import MonitorCallback

from tf_accum.overrides import overriding

# TensorBoard's folders, and its names for their writers.
EVENT_FOLDERS = {"train": "train", "validation": "val"}
_HAS_DIRECTION = "has_direction"
STATE = {
    MonitorCallback: "best",
    keras.callbacks.EarlyStopping: "wait stopped_epoch best_epoch best_weights",
    keras.callbacks.ReduceLROnPlateau: "wait cooldown_counter",
    keras.callbacks.ModelCheckpoint: "_batches_seen_since_last_saving _last_batch_seen",
    keras.callbacks.SwapEMAWeights: "_ema_weights_in_model",
    keras.callbacks.TensorBoard: "_global_train_batch _global_test_batch",
    keras.callbacks.History: "history epoch",
}


def state_of(callback: Any) -> dict[str, Any]:
    """What it has from those of Keras's classes that it derives from."""
    state = {name: getattr(callback, name) for name in _names(callback) if hasattr(callback, name)}
    if isinstance(callback, MonitorCallback):
        state[_HAS_DIRECTION] = callback.monitor_op is not None
    return state


def set_state(callback: Any, state: dict[str, Any]) -> None:
    for name in filter(state.__contains__, _names(callback)):
        setattr(callback, name, state[name])
    # Keras finds out whether more is better only as an epoch ends.
    if state.get(_HAS_DIRECTION) and callback.monitor_op is None:
        callback._set_monitor_op()


def _names(callback: Any) -> list[str]:
    kinds = [kind for kind in STATE if isinstance(callback, kind)]
    return [name for kind in kinds for name in STATE[kind].split()]


def untrack_model(callback: Any) -> None:
    """So that restoring a trackable callback does not restore its model again."""
    if "_model" in vars(callback):
        model = callback._model
        del callback._model
        vars(callback)["_model"] = model


class _Writers(dict[str, Any]):
    """TensorBoard makes a writer only if its name is not in here. So these make their own."""

    def __init__(self, log_dir: str, suffix: str) -> None:
        self._folders = {name: os.path.join(log_dir, each) for each, name in EVENT_FOLDERS.items()}
        self._suffix = suffix

    def __contains__(self, name: object) -> bool:
        return name in self._folders or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        self[name] = tf.summary.create_file_writer(
            self._folders[name], filename_suffix=self._suffix
        )
        return self[name]


@contextlib.contextmanager
def naming_event_files(board: keras.callbacks.TensorBoard, suffix: str) -> Iterator[None]:
    board._close_writers()
    with overriding(board, _writers=_Writers(board.log_dir, suffix)):
        try:
            yield
        finally:
            # A `fit` that has failed leaves its writer as the default of `tf.summary`.
            while board._prev_summary_state:
                board._pop_writer()
            board._close_writers()


def flush_events(board: keras.callbacks.TensorBoard) -> None:
    for writer in board._writers.values():
        writer.flush()
