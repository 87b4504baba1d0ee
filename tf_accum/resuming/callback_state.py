"""Saves callbacks, so that they go on as if the run had never stopped."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.checkpoint import SaveableHook
from tf_accum.frameworks.keras3 import callbacks as stock
from tf_accum.internals import checkpoints
from tf_accum.resuming.log_files import CsvFile, EventFiles
from tf_accum.resuming.run_folder import LoopState, RunFolder

_SAVED_ATTRIBUTES = SaveableHook, tf.Variable, keras.Variable, tf.train.experimental.PythonState


class CallbackState:
    """A callback is known by its class and its place among those of that class.

    So one that is added or left out on resuming does not disturb the others. Make this once the
    callbacks have their model, and before their `on_train_begin`. `stack` ends when training does.
    """

    def __init__(
        self, callbacks: Sequence[Any], folder: RunFolder | None, stack: contextlib.ExitStack
    ) -> None:
        counts = collections.Counter[str]()
        self._callbacks: dict[str, Any] = {}
        self._files: dict[str, CsvFile | EventFiles] = {}
        for callback in callbacks:
            counts[kind := type(callback).__name__] += 1
            self._callbacks[name := f"{kind}-{counts[kind]}"] = callback
            if isinstance(callback, keras.callbacks.CSVLogger):
                self._files[name] = CsvFile(callback, stack)
            elif isinstance(callback, keras.callbacks.TensorBoard) and folder:
                self._files[name] = EventFiles(callback, folder.run_id(), stack)

    def export(self, notes: dict[str, Any]) -> LoopState:
        """`notes` are the loop's own."""
        own = {
            "attributes": {name: stock.state_of(each) for name, each in self._callbacks.items()},
            "files": {name: each.export() for name, each in self._files.items()},
        }
        return LoopState(notes | own, self.trackables())

    def trackables(self) -> dict[str, Any]:
        found = {name: _trackable_part(each) for name, each in self._callbacks.items()}
        return {name: part for name, part in found.items() if part != {}}

    def load(self, notes: dict[str, Any], epoch: int) -> None:
        """After `on_train_begin`, which starts them afresh. A new run passes no notes."""
        for name, each in self._files.items():
            each.load(notes.get("files", {}).get(name), epoch)
        for name, callback in self._callbacks.items():
            stock.set_state(callback, notes.get("attributes", {}).get(name, {}))


def _trackable_part(callback: Any) -> Any:
    if isinstance(callback, checkpoints.Trackable):
        stock.untrack_model(callback)
        return callback
    return dict(_saved_among(vars(callback).items(), depth=2))


def _saved_among(items: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Those of the attributes, and of the lists and dicts among them."""
    for key, value in items:
        if isinstance(value, _SAVED_ATTRIBUTES):
            yield str(key), value
        elif depth and isinstance(value, dict | list | tuple):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{key}-{name}", each) for name, each in _saved_among(inner, depth - 1))
