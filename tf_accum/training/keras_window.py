"""The window, and the state of components, in `.keras` and `.weights.h5` files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tf_accum.distribute.replica_windows import ReplicaWindows
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.registry.declared import DeclaredState
from tf_accum.windows import stored


class KerasWindow(optimizers.Saveable):
    """The window's fields.

    Attributes:
        before_next_load: Is told for how many variables the file's window is, or 0 if it is empty.
    """

    def __init__(self, windows: ReplicaWindows) -> None:
        self._windows = windows
        self.before_next_load: Callable[[int], None] | None = None

    def save_own_variables(self, store: Any) -> None:
        for name, value in self._windows.export().items():
            store[name] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        prepare, self.before_next_load = self.before_next_load, None
        # A file that plain Keras wrote has no window.
        fields = {name: np.asarray(store[name]) for name in list(store.keys())}
        holds = bool(fields) and bool(stored.check_fields(fields, stored.WITH_BATCHES)["count"])
        if prepare:
            prepare(len(fields["dtypes"]) if holds else 0)
        # An empty window fits any variables, as it must when layers have been frozen since.
        self._windows.load(fields if holds else stored.encode(stored.Contents([]), []))


class KerasComponentState(optimizers.Saveable):
    def __init__(self, declared: DeclaredState) -> None:
        self._declared = declared

    def save_own_variables(self, store: Any) -> None:
        for name, value in self._declared.export().items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        self._declared.load({name: np.asarray(store[name]) for name in list(store.keys())})
