"""Calls Keras callbacks from a Trainer's loop."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import workers
from tf_accum.resuming import replica_state
from tf_accum.resuming.callback_state import CallbackState
from tf_accum.resuming.run_folder import LoopState, RunFolder
from tf_accum.resuming.saved import Saved
from tf_accum.training.fit_callbacks import FitWrapper, listed
from tf_accum.training.workers.callbacks import for_cluster


@dataclasses.dataclass
class Position:
    """Where the callbacks are in the run.

    Attributes:
        batches: Those of the epoch so far.
        has_begun: Whether the epoch has.
        logs: The epoch's latest entry.
        is_unlogged: Whether the metrics hold batches that are in no entry yet.
        has_stopped: Whether a callback has ended the run.
    """

    epoch: int = 0
    batches: int = 0
    has_begun: bool = False
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_unlogged: bool = False
    has_stopped: bool = False


class Callbacks:
    """Each `train` is a `fit` to them, but they keep their state from one to the next.

    Without any, and outside `training`, its methods only keep the position.
    """

    def __init__(self, given: Any, model: keras.Model) -> None:
        self._given, self._model = _checked(given), model
        self.position = Position()
        self._list = self._nobody = keras.callbacks.CallbackList()
        workers.call_in_this_thread(self._nobody)
        self._state: CallbackState | None = None
        self._notes: dict[str, Any] = {}
        self._saved: Saved | None = None

    def __bool__(self) -> bool:
        return bool(self._given)

    def resume_from(self, saved: Saved) -> bool:
        """Returns whether it holds callbacks, and so the running metrics. They are read later."""
        if self._given and (notes := saved.bundle().notes()):
            self.position, self._notes, self._saved = Position(**notes["position"]), notes, saved
        return self._saved is not None

    @contextlib.contextmanager
    def training(self, folder: RunFolder | None, epochs: int) -> Iterator[None]:
        if not self._given:
            yield
            return
        with contextlib.ExitStack() as stack:
            own, peers = self._given, Peers(self._model.distribute_strategy)
            if peers.count > 1:
                own = stack.enter_context(for_cluster(own, self._model, peers))
            self._list = keras.callbacks.CallbackList(
                own, model=self._model, epochs=epochs, steps=None, verbose=0
            )
            workers.call_in_this_thread(self._list)
            self._state = CallbackState(own, folder, stack)
            stack.callback(self._leave)
            self._begin(self._state)
            try:
                yield
            finally:
                self._notes = self._state.export({}).notes
            self._list.on_train_end(self.position.logs)

    def _leave(self) -> None:
        self._list, self._state = self._nobody, None

    def _begin(self, state: CallbackState) -> None:
        """What these two calls do to the model was done when the run and the epoch first began."""
        position, self._model.stop_training = self.position, False
        goes_on = position.epoch or position.has_begun
        with replica_state.undoing_writes(self._model) if goes_on else contextlib.nullcontext():
            self._list.on_train_begin()
            if position.has_begun:
                self._list.on_epoch_begin(position.epoch)
        state.load(self._notes, position.epoch)
        if self._saved:
            self._saved.restore({"callbacks": state.trackables()})
        self._saved = None
        if position.has_stopped:
            warnings.warn(
                "A callback has ended this run, so nothing is trained. To go on, make a Trainer "
                "without callbacks.",
                stacklevel=5,
            )

    def begin_batch(self) -> None:
        if not self.position.has_begun:
            self._list.on_epoch_begin(self.position.epoch)
            self.position.has_begun = True
        if self._given:
            self._list.on_train_batch_begin(self.position.batches)

    def end_batch(self, logs: Callable[[], dict[str, Any]]) -> None:
        if not self.position.batches:
            self.position.logs = {}  # Until now they were kept for `on_train_end`.
        self.position.batches += 1
        self.position.is_unlogged = True
        if self._given:
            self._list.on_train_batch_end(self.position.batches - 1, logs())
            self.position.has_stopped = bool(self._model.stop_training)

    def evaluating(self, evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        self._list.on_test_begin()
        self._list.on_test_end(logs := evaluate())
        return logs

    def note_entry(self, entry: dict[str, Any]) -> None:
        """An entry of the Trainer's logs, for which it has read and reset the metrics."""
        self.position.logs |= {name: value for name, value in entry.items() if name != "update"}
        self.position.is_unlogged = False

    def end_epoch(self) -> bool:
        """Returns whether any callback was called, which takes an epoch that has had a batch."""
        if not (self._given and (ended := self.position).batches):
            return False
        self._list.on_epoch_end(ended.epoch, ended.logs)
        has_stopped = ended.has_stopped or bool(self._model.stop_training)
        self.position = Position(ended.epoch + 1, logs=ended.logs, has_stopped=has_stopped)
        return True

    def export(self) -> LoopState | None:
        return self._state.export({"position": vars(self.position)}) if self._state else None


def _checked(given: Any) -> list[Any]:
    callbacks = listed(given)
    for each in callbacks:
        if not isinstance(each, keras.callbacks.Callback):
            raise TypeError(f"callbacks must hold Keras callbacks, but holds {each!r}.")
        if isinstance(each, FitWrapper | keras.callbacks.BackupAndRestore):
            raise ValueError(
                "BackupAndRestore is for fit. Give a Trainer a checkpoint_dir instead."
            )
    return callbacks
