"""Puts a window into checkpoints and SavedModels."""

from typing import Any, Protocol

import tensorflow as tf

from tf_accum.internals import checkpoints
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.native import NativeWindow
from tf_accum.windows.window import Stored


class Storable(Protocol):
    def export(self) -> Stored: ...

    def load(self, fields: Stored) -> tf.Operation | None: ...


class WindowSaver(checkpoints.Trackable):
    """The checkpoint's "window": the fields of the stored format, taken in one snapshot."""

    def __init__(self, window: Storable) -> None:
        self._window = window

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return dict(self._window.export())

    def _restore_from_tensors(self, restored_tensors: Stored) -> tf.Operation | None:
        return self._window.load(restored_tensors)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        snapshot = object_map.setdefault(self, WindowSaver(_Snapshot()))._window
        # This is traced once for all async saves, while the window may yet move or be built.
        tf.py_function(lambda: snapshot.load(self._window.export()), [], [])


class _Snapshot:
    """What an async save writes, while the live window moves on."""

    def __init__(self) -> None:
        self._fields: Stored = {}

    def export(self) -> Stored:
        return self._fields

    def load(self, fields: Stored) -> None:
        self._fields = fields


def saved_model_children(window: LazyWindow) -> dict[str, Any]:
    """What a SavedModel needs in order to run functions that use `window`."""
    held = window.window()
    # Only the native resource stores itself in the format that "window" has in a checkpoint.
    return {"window" if isinstance(held, NativeWindow) else "window_variables": held.resource}
