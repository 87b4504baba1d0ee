"""The window in `.keras` and `.weights.h5` files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tf_accum.components import stored
from tf_accum.internals import optimizers
from tf_accum.training.replica_windows import ReplicaWindows


class KerasWindow(optimizers.KerasSaveable):
    """Keras finds it among the optimizer's attributes, and stores it after the optimizer's own.

    Attributes:
        before_next_load: Is told whether the file's window holds anything.
    """

    def __init__(self, windows: ReplicaWindows) -> None:
        self._windows = windows
        self.before_next_load: Callable[[bool], None] | None = None

    def _obj_type(self) -> str:
        return "Operation"

    def save_own_variables(self, store: Any) -> None:
        for name, value in self._windows.export().items():
            store[name] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        prepare, self.before_next_load = self.before_next_load, None
        # A file that plain Keras wrote has no window.
        fields = {name: np.asarray(store[name]) for name in list(store.keys())}
        holds = bool(fields) and bool(stored.check_fields(fields)["count"])
        if prepare:
            prepare(holds)
        # An empty window fits any variables, as it must when layers have been frozen since.
        self._windows.load(fields if holds else stored.encode(stored.Contents([]), []))
