"""Has the workers' callbacks stop together, and only the chief's write files."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import keras

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import workers


@contextlib.contextmanager
def for_cluster(own: list[Any], model: keras.Model, peers: Peers) -> Iterator[list[Any]]:
    """Gives the callbacks to pass to `fit` in place of its own."""
    with tempfile.TemporaryDirectory() as folder:
        if peers.index:
            own = [_seen_with(each, workers.writing_elsewhere(each, folder)) for each in own]
        yield [*own, _Agreement(model, peers)]


def _seen_with(callback: Any, attributes: dict[str, Any]) -> Any:
    """Shares the callback's state, such as its best score, but leaves its attributes alone."""
    if not attributes:
        return callback
    fixed = {name: property(lambda _, value=value: value) for name, value in attributes.items()}  # type: ignore[misc]
    view: Any = object.__new__(type(type(callback).__name__, (type(callback),), fixed))
    view.__dict__ = vars(callback)
    return view


class _Agreement(keras.callbacks.Callback):
    """It comes last, so no worker goes on until the chief has written its files."""

    def __init__(self, model: keras.Model, peers: Peers) -> None:
        super().__init__()
        self.set_model(model)
        self._peers = peers

    def on_train_begin(self, logs: Any = None) -> None:
        least, most = self._peers.meet("running callbacks", workers.restored_epoch(self.model))
        if least != most:
            raise ValueError(
                f"One worker has restored {int(most)} epochs, and another {int(least)}. Give all "
                "a BackupAndRestore with the same backup_dir, on a file system that they share."
            )

    def _stop_together(self, *_: Any, **__: Any) -> None:
        stops = self._peers.meet("running callbacks", bool(self.model.stop_training))[1]
        self.model.stop_training = bool(stops)

    on_train_batch_end = on_epoch_end = on_train_end = _stop_together
