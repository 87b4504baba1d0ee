"""One call of `fit` with a `BackupAndRestore`: when it saves, and how it goes on from there."""

import contextlib
import dataclasses
import functools
import signal
import sys
from typing import Any, NamedTuple

import keras

from tf_accum.backup import python_state
from tf_accum.backup.place import FitPlace
from tf_accum.distribute.peers import Peers
from tf_accum.formats import check_version
from tf_accum.frameworks.keras3 import epochs, models
from tf_accum.internals import graphs
from tf_accum.overrides import overriding
from tf_accum.resuming import randomness, replica_state, signals
from tf_accum.resuming.callback_state import CallbackState
from tf_accum.resuming.choice import FIT
from tf_accum.resuming.contents import Contents
from tf_accum.resuming.divergence import Divergence
from tf_accum.resuming.files import Files
from tf_accum.resuming.run_folder import RunFolder
from tf_accum.resuming.saved import Saved
from tf_accum.training.fit_callbacks import FitCall
from tf_accum.training.step import TrainStep
from tf_accum.training.workers.batches import spec_of

FORMAT_VERSION = 1


class Options(NamedTuple):
    save_freq: str | int
    keep: int
    deletes: bool


@dataclasses.dataclass
class Position:
    """Where `fit` is.

    Attributes:
        epoch: The running one, or else the next.
        batches: Those of all epochs so far.
        has_stopped: Whether a callback has ended the training.
        batch_logs, epoch_logs: The latest of each.
    """

    epoch: int = 0
    is_within_epoch: bool = False
    batches: int = 0
    has_stopped: bool = False
    batch_logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    epoch_logs: dict[str, Any] = dataclasses.field(default_factory=dict)


class BackedUpFit:
    """It has one callback before all others, and one after them, which restores and saves.

    The first checkpoint is that of the first batch, because only a step builds all that a model
    has. For the same reason a resumed run takes one step before it restores, which undoes that.
    """

    def __init__(self, step: TrainStep, files: Files, options: Options, backup: Any) -> None:
        self._step, self._model, self._files = step, step.model, files
        self._options, self._backup = options, backup
        self._peers = Peers(step.model.distribute_strategy)
        self._contents = Contents(step, FIT, {})
        self._stack = contextlib.ExitStack()
        self._position, self._before_fit = Position(), python_state.capture()
        self._place: FitPlace
        self._has_data = self._has_begun = self._is_evaluating = self._is_terminated = False
        # The checkpoint, until all has been restored from it.
        self._saved: Saved | None = None
        self._notes: dict[str, Any] = {}
        # Around an `on_epoch_begin` that the callbacks have had before.
        self._undoing = contextlib.ExitStack()
        self._saved_at: tuple[int, Any] | None = None

    def run(self, call: FitCall, callbacks: list[Any]) -> Any:
        model = self._model
        is_list = isinstance(call.given, keras.callbacks.CallbackList)
        if not (is_list or any(isinstance(x, keras.callbacks.History) for x in callbacks)):
            callbacks = [*callbacks, keras.callbacks.History()]  # Keras would put it after ours.
        self._callbacks = callbacks
        first = keras.callbacks.LambdaCallback(
            on_train_begin=self._before_training,
            on_train_batch_end=self._before_end_of_batch,
            on_train_end=self._before_end_of_training,
        )
        last = keras.callbacks.LambdaCallback(
            on_train_begin=self._after_begin_of_training,
            on_epoch_begin=self._after_begin_of_epoch,
            on_train_batch_end=self._after_batch,
            on_epoch_end=self._after_epoch,
            on_train_end=self._after_training,
        )
        build, last_logs = models.BUILD_METHOD, models.LAST_LOGS_METHOD
        own = {
            build: functools.partial(self._build, getattr(model, build)),
            last_logs: functools.partial(self._last_logs, getattr(model, last_logs)),
            "evaluate": functools.partial(self._evaluate, model.evaluate),
        }
        with self._stack, overriding(model, **own):
            return call.run([first, *callbacks, last])

    # In the place of the model's methods.

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, _is_evaluating=True):
            return original(*args, **kwargs)

    def _build(self, original: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """It is given the data of `fit`, and that of each evaluation."""
        is_training = iterator is not None and not (self._has_data or self._is_evaluating)
        # Keras has loaded two batches of a generator by now, and nothing has been built.
        drawn = set(python_state.changed(self._before_fit)) if is_training else set()
        is_ours = is_training or (iterator and epochs.is_validation(self._model, iterator))
        # Only with a strategy in one process does Keras take a batch to build the model with.
        peeks = self._peers.count == 1 and not graphs.is_default(self._model.distribute_strategy)
        if not (is_ours and peeks):
            original(iterator=iterator, data_batch=data_batch)
        if is_training:
            self._open(iterator, drawn)
        elif is_ours:
            validation = self._place.validation.reading_of(iterator)
            if peeks:
                validation.peek(reads=False)
        if is_training and peeks:
            original(data_batch=self._batch_to_build_with())

    def _batch_to_build_with(self) -> Any:
        place = self._place
        if not self._saved:
            # What is read ahead of a generator would be lost.
            place.training.peek(reads=not place.source.is_python)
        if place.latest is None:
            return spec_of(place.source.data)
        return models.local_batches(self._model, place.latest)[0]

    def _last_logs(self, original: Any, logs: Any) -> Any:
        """Keras has no logs if the run has resumed after an epoch's last batch."""
        if self._is_evaluating or not self._position.is_within_epoch:
            return original(logs)
        self._place.validation.note_end_of_epoch()
        return original(self._position.batch_logs if logs == {} else logs)

    # Starting.

    def _open(self, epoch: Any, drawn: set[str]) -> None:
        self._place, self._has_data = FitPlace(self._model, epoch, self._stack), True
        self._place.training.known_draws = drawn if self._place.source.is_python else set()
        self._folder = RunFolder(self._files, self._contents, self._place, self._options.keep)
        self._divergence = Divergence(self._model, self._folder)
        self._saved = self._folder.resume(self._read_notes)
        self._stack.enter_context(self._folder.writing())
        if self._saved:
            self._place.restore(self._saved)
        else:
            self._place.seeds.warn_if_missing()

    def _read_notes(self, saved: Saved) -> None:
        self._notes = saved.bundle().notes()
        check_version(f"{saved.name} has", self._notes["format_version"], FORMAT_VERSION)
        self._position = Position(**self._notes["position"])

    def _before_training(self, logs: Any) -> None:
        if self._has_begun or not self._has_data:
            raise RuntimeError(
                f"BackupAndRestore needs the fit of {self._model.name!r} to call Keras's once."
            )
        self._has_begun = True
        self._state = CallbackState(self._callbacks, self._folder, self._stack)

    def _restore(self, saved: Saved) -> None:
        position = self._position
        self._contents.check_kind(saved)
        self._contents.restore_sizes(saved)
        self._model.train_function(self._place.latest_again())
        self._after_first_step()
        self._contents.check_shapes(saved)
        self._contents.restore(saved, self._place.moves)
        self._divergence.before_training()
        self._place.rejoin(is_within_epoch=position.is_within_epoch)
        epoch = sys.maxsize if position.has_stopped else position.epoch
        self._stack.enter_context(epochs.starting_at(self._model, epoch))
        self._saved_at = position.batches, self._contents.chosen_sizes

    def _after_first_step(self) -> None:
        self._divergence.before_training()
        randomness.warn_of_unsaved_draws(
            [self._step.latest_graphs.get("train"), self._step.streaming.latest_graph]
        )

    def _after_begin_of_training(self, logs: Any) -> None:
        """The callbacks have seen the model as in a new run, and may have set up its step."""
        if self._saved:
            self._restore(self._saved)
        else:
            self._state.load({}, 0)
        if self._position.is_within_epoch:
            self._undoing.enter_context(
                replica_state.undoing_writes(self._model, self._place.moves)
            )
        else:
            self._finish_restoring()
        self._stack.enter_context(signals.handling(signal.SIGTERM, self._terminate))

    def _after_begin_of_epoch(self, epoch: int, logs: Any) -> None:
        self._finish_restoring()
        self._position.epoch, self._position.is_within_epoch = epoch, True

    def _finish_restoring(self) -> None:
        """The callbacks have begun as for a new run, or a new epoch. This takes them back."""
        if saved := self._saved:
            self._undoing.close()
            self._contents.restore_metrics(saved)
            self._state.load(self._notes, self._position.epoch)
            saved.restore({"callbacks": self._state.trackables()})
            self._place.restore_python_state(saved)
            self._saved, self._notes = None, {}

    # Saving.

    def _terminate(self, *_: Any) -> None:
        self._is_terminated = True

    def _before_end_of_batch(self, batch: int, logs: Any) -> None:
        self._position.batch_logs = dict(logs)

    def _after_batch(self, batch: int, logs: Any) -> None:
        position, every = self._position, self._options.save_freq
        if not position.batches:
            self._after_first_step()
        self._divergence.note_step()
        position.batches += self._model.steps_per_execution
        if self._model.stop_training:
            return  # The epoch ends now, and that is saved.
        is_due = self._saved_at is None or self._saved_at[1] != self._contents.chosen_sizes
        if self._saved_at and every and not isinstance(every, str):
            is_due |= position.batches // every > self._saved_at[0] // every
        self._save_if(is_due)

    def _after_epoch(self, epoch: int, logs: Any) -> None:
        position, options = self._position, self._options
        position.epoch, position.is_within_epoch = epoch + 1, False
        position.epoch_logs, position.has_stopped = dict(logs), bool(self._model.stop_training)
        # A CallbackList of the user's own may not say how many epochs there are.
        total = (self._backup.params or {}).get("epochs", 0)
        is_kept = not options.deletes and (position.has_stopped or position.epoch >= total)
        if position.batches:
            self._save_if(options.save_freq == "epoch" or is_kept)

    def _save_if(self, is_due: bool) -> None:
        is_terminated = self._peers.most(self._is_terminated)[0]
        if is_due or is_terminated:
            if self._divergence.allows_saving():
                notes = {"format_version": FORMAT_VERSION, "position": vars(self._position)}
                self._folder.save([self._position.batches, 0], self._state.export(notes))
            self._saved_at = self._position.batches, self._contents.chosen_sizes
        if is_terminated:
            raise signals.exit_for_sigterm()

    # Ending.

    def _before_end_of_training(self, logs: dict[str, Any]) -> None:
        """A resumed run may have had no epoch left. The other callbacks get these same `logs`."""
        self._finish_restoring()
        logs |= logs or self._position.epoch_logs
        self._model.stop_training |= self._position.has_stopped

    def _after_training(self, logs: Any) -> None:
        # A program that ends now has not yet stored its model anywhere else.
        if self._peers.most(self._is_terminated)[0]:
            raise signals.exit_for_sigterm()
        if self._options.deletes and self._divergence.allows_saving():
            self._folder.delete()
