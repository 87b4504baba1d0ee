"""The checkpoints of one Trainer. docs/checkpoints.md describes the files."""

import contextlib
import json
import os
import reprlib
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_accum.checkpoint import Checkpoint
from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import checkpoints, graphs
from tf_accum.trainer import choice, fused_batches
from tf_accum.trainer.bundle import Bundle, Damaged
from tf_accum.trainer.feed import Feed
from tf_accum.trainer.files import Files
from tf_accum.trainer.lock import locked
from tf_accum.trainer.optimizer_kind import guess_kind, kind_of
from tf_accum.training.automatic import Automatic
from tf_accum.training.optimizer import accumulation_of

T = TypeVar("T")
_READINGS = 10
_NEW_DATA = (
    "To go on with other data, make a Trainer with the old dataset, and give its model and "
    "optimizer to another, with a new checkpoint_dir."
)


class RunFolder:
    """Each pipeline's place is written first, then the rest, and only then is anything deleted.

    So a kill at any moment leaves a whole checkpoint. The chief makes each decision for all
    processes, which must therefore make the same calls.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: keras.Model,
        feed: Feed,
        extra: Mapping[str, Any],
        keep: int,
        automatic: Automatic | None,
    ) -> None:
        self._files = Files(path)
        self._path = self._files.path
        _check_trackable(extra)
        self._resumed = False
        self._model, self._feed, self._keep = model, feed, keep
        self._peers = Peers(model.distribute_strategy)
        # The checkpoint that this run has last written or read; and the stamps of all that it
        # has seen, which only the chief knows.
        self._number = 0
        self._stamps: dict[int, int | None] = {}
        shapes = [(tuple(v.shape), v.dtype) for v in (*model.variables, *model.optimizer.variables)]
        self._layout = [choice.FORMAT_VERSION, zlib.crc32(repr(shapes).encode()), feed.pipelines]
        self._progress = graphs.local_variable([0, 0], tf.int64)
        self._automatic = automatic
        with tf.device("/device:CPU:0"):
            self._sizes = graphs.local_variable("", tf.string)
            self._about = graphs.local_variable("", tf.string)
        self._hidden = _hidden_state(model.optimizer)
        self._checkpoint = Checkpoint(
            model=model,
            optimizer=model.optimizer,
            # Keras hides random states, and the layers in lists, from TensorFlow's search.
            variables=list(model.variables),
            layout=graphs.local_variable(self._layout, tf.int64),
            progress=self._progress,
            about=self._about,
            extra=dict(extra),
            **self._hidden,
            **({"sizes": self._sizes} if automatic else {}),
        )
        self._generators = {
            "tensorflow_random": tf.random.get_global_generator(),
            "keras_random": models.global_seed_generator().state,
        }

    @property
    def latest(self) -> str | None:
        return self._files.prefix(self._number) if self._number else None

    def restore(self) -> tuple[int, int] | None:
        """Returns the micro-batches used and dropped so far, or None if there is no checkpoint."""
        # Reading takes no lock, so a run that is training may delete what is being read.
        for _ in range(_READINGS):
            self._stamps = self._read_stamps()
            try:
                return self._restore()
            except (ValueError, Damaged, tf.errors.OpError):
                if self._peers.count > 1 or self._read_stamps() == self._stamps:
                    raise
        raise RuntimeError(
            f"{self._path} is in use: another run replaces its checkpoints faster than they can "
            "be read. Give that run a larger keep or checkpoint_every."
        )

    def _read_stamps(self) -> dict[int, int | None]:
        numbers = [] if self._peers.index else self._files.numbers()
        return {number: self._files.stamp(number) for number in numbers}

    def _restore(self) -> tuple[int, int] | None:
        stored, warning = self._on_chief(lambda: choice.choose(self._files, self._feed.pipelines))
        if stored is None:
            return None
        name, source = self._files.prefix(stored.number), self._files.readable(stored.number)
        # All that may be refused comes before the first change to the user's objects.
        self._check_fit(name, source, stored)
        if warning:
            warnings.warn(warning, stacklevel=4)
        if self._hidden and not stored.about:
            warnings.warn(
                f"{name} is of a release that did not store the state of the optimizers within "
                "another. All else is restored, but theirs starts again.",
                stacklevel=4,
            )
        if stored.pipelines == self._feed.pipelines:
            suffix = f".input-{self._feed.pipeline}"
            self._read_place(name + suffix, source + suffix)
            self._read(tf.train.Checkpoint(**self._generators), source + suffix)
        else:
            warnings.warn(
                f"{name} holds the places of {stored.pipelines} input pipelines, and there are now "
                f"{self._feed.pipelines}. All else is restored, but the data starts again. Pass a "
                "Dataset, and not a function, to keep the place on any number of workers.",
                stacklevel=4,
            )
        self._read(self._checkpoint, source)
        self._checkpoint.layout.assign(self._layout)
        if self._automatic and (sizes := self._sizes.numpy()):
            self._automatic.load(sizes.decode())
        self._number = stored.number
        used, dropped = self._progress.numpy().tolist()
        return used, dropped

    def _check_fit(self, name: str, source: str, stored: choice.Stored) -> None:
        optimizer = accumulation_of(self._model.optimizer).optimizer
        kind = stored.about.get("optimizer") or guess_kind(stored.optimizer_variables, optimizer)
        if kind != kind_of(optimizer):
            fault = f"is of another optimizer, {kind}, and this Trainer has {kind_of(optimizer)}"
        elif stored.shapes != self._layout[1]:
            fault = "is of a model or optimizer with other shapes or dtypes"
        else:
            extra = tf.train.Checkpoint(extra=self._checkpoint.extra)
            if not (misfit := next(Bundle(source).misfits(extra), None)):
                return
            fault = f"holds {misfit}"
        raise ValueError(f"{name} {fault}. Use another checkpoint_dir. Nothing was restored.")

    def _read(self, checkpoint: tf.train.Checkpoint, source: str) -> None:
        # A link to the folder is on this machine alone, and not on the parameter servers.
        device = self._about.device if self._files.is_pattern else None
        options = tf.train.CheckpointOptions(experimental_io_device=device)
        checkpoint.read(source, options).expect_partial()

    def _read_place(self, name: str, source: str) -> None:
        failure = self._try_reading(source)
        if failure is not None and (misfit := fused_batches.misfit(source, self._feed.dataset)):
            self._feed.restart(unfused=True)
            raise ValueError(
                f"The dataset's place cannot be restored from {name}: {misfit}, which a run that "
                f"the first release began must keep. Nothing was restored. {_NEW_DATA}"
            )
        if failure is not None:
            self._feed.restart(unfused=False)
            failure = self._try_reading(source)
        if failure is not None:
            self._feed.restart(unfused=True)
            raise ValueError(
                f"The dataset's place cannot be restored from {name}: the dataset is built "
                f"differently now. {_NEW_DATA} TensorFlow says: {failure}"
            )
        self._resumed = True

    def _try_reading(self, source: str) -> str | None:
        """Returns why it failed."""
        try:
            self._read(tf.train.Checkpoint(iterator=self._feed.iterator), source)
        except tf.errors.OpError as error:
            return error.message
        return None

    def warn_of_no_data(self) -> None:
        warnings.warn(
            f"The run in {self._path} had already come to its data's end, and stays there even if "
            f"the dataset is now longer. {_NEW_DATA}",
            stacklevel=3,
        )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.FailedPreconditionError as error:
            if not (self._resumed and "was expected to contain" in error.message):
                raise
            raise ValueError(
                f"The run in {self._path} began on a dataset of another length. {_NEW_DATA} "
                f"TensorFlow says: {error.message}"
            ) from error

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around the saves: keeps other runs out, and puts right what a dead one has left."""
        with contextlib.ExitStack() as stack:
            self._on_chief(lambda: self._take_over(stack.enter_context(locked(self._path))))
            yield

    def _take_over(self, is_locked: bool) -> None:
        self._check_not_advanced()
        files, pointer = self._files, self._files.pointer()
        for number in files.numbers():
            if number <= self._number:
                break
            if not files.is_cut_short(number, pointer):
                files.set_aside(number)
            elif is_locked:
                files.delete(number)
        if is_locked:
            files.clear_unfinished()
        files.point_at(self._number)

    def _check_not_advanced(self) -> None:
        for number in self._files.numbers():
            stamp = self._files.stamp(number)
            if stamp is not None and stamp == self._stamps.get(number):
                return
            with contextlib.suppress(Damaged):
                choice.examine(self._files, number, self._feed.pipelines)
                raise RuntimeError(
                    f"Another run has written {self._files.prefix(number)} since this Trainer read "
                    "the folder. Make a new Trainer to go on from there, or use another "
                    "checkpoint_dir. Nothing was overwritten."
                )

    def save(self, used: int, dropped: int) -> None:
        # Where there are no locks, this is all that stands between two runs.
        self._on_chief(self._check_not_advanced)
        self._progress.assign([used, dropped])
        if self._automatic:
            self._sizes.assign(self._automatic.export())
        accumulation = accumulation_of(self._model.optimizer)
        if self._model.distribute_strategy.num_replicas_in_sync > 1:
            # A restore puts all sums on one replica. Doing so now has both runs round alike.
            windows = accumulation.placement.stored
            windows.load(windows.export())
        number, process = self._number + 1, self._peers.index
        prefix = self._files.prefix(number)
        self._checkpoint.save_counter.assign(number)
        if process == self._feed.pipeline:
            self._write_input(f"{prefix}.input-{process}")
        self._peers.most(0)  # All places are written.
        if process == 0:
            inputs = self._files.input_checksums(number)
            about = {"optimizer": kind_of(accumulation.optimizer), "inputs": inputs}
            self._about.assign(json.dumps(about, sort_keys=True))
            try:
                self._checkpoint.write(prefix)
            finally:
                self._stamps[number] = self._files.stamp(number)
        else:
            # The others take part in the save's collectives, but their files are of no use.
            with tempfile.TemporaryDirectory() as folder:
                self._checkpoint.write(os.path.join(folder, "ckpt"))
        self._number = number
        self._on_chief(lambda: self._files.point_at(number, self._keep))

    def _write_input(self, prefix: str) -> None:
        try:
            tf.train.Checkpoint(iterator=self._feed.iterator, **self._generators).write(prefix)
        except (tf.errors.UnimplementedError, tf.errors.FailedPreconditionError) as error:
            if self._path in error.message:
                raise
            raise ValueError(
                "The dataset's place cannot be saved, as happens with from_generator and stateful "
                "random ops. Use stateless ops, as with Parser.next_seed. TensorFlow says: "
                f"{error.message}"
            ) from error

    def _on_chief(self, work: Callable[[], T]) -> T:
        """Every process returns what `work` returns on the chief, or raises what it raises."""
        if self._peers.count == 1:
            return work()
        result = failure = None
        if self._peers.index == 0:
            try:
                result = work()
            except Exception as error:
                failure = error
        result, echo = self._peers.from_chief((result, failure))
        if echo is not None:
            raise failure or echo
        return result


def _hidden_state(optimizer: Any) -> dict[str, Any]:
    """Keras hides the optimizers within a MultiOptimizer from TensorFlow's search."""
    found = set(map(id, tf.train.TrackableView(optimizer).descendants()))
    is_whole = found.issuperset(map(id, optimizer.variables))
    return {} if is_whole else {"optimizer_variables": list(optimizer.variables)}


def _check_trackable(extra: Mapping[str, Any]) -> None:
    """A checkpoint would pass over anything else in silence."""
    for name, value in extra.items():
        for part in tf.nest.flatten(value):
            if not isinstance(part, checkpoints.Trackable):
                raise TypeError(
                    f"extra_state[{name!r}] holds {reprlib.repr(part)}, which no checkpoint can "
                    "store. Put it in a tf.Variable."
                )
