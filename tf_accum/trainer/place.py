"""Stores and restores a Trainer's place in its dataset."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.resuming import fingerprint, randomness
from tf_accum.resuming.notes import Notes
from tf_accum.resuming.saved import Saved
from tf_accum.resuming.shuffles import CANNOT_BE_SAVED, Counts
from tf_accum.trainer import fused_batches
from tf_accum.trainer.feed import Feed

_NEW_DATA = (
    "To go on with other data, make a Trainer with the old dataset, and give its model and "
    "optimizer to another, with a new checkpoint_dir."
)


class FeedPlace:
    """The iterator, the global random generators, and the data's fingerprint.

    Attributes:
        misfit: Why the restored run cannot go on with this data, if it cannot.
    """

    def __init__(self, feed: Feed, path: str) -> None:
        self.pipeline, self.pipelines = feed.pipeline, feed.pipelines
        self.misfit: str | None = None
        self._feed, self._path = feed, path
        self._seeds = fingerprint.Seeds(feed.dataset)
        assert feed.shuffles is not None
        self._shuffles = feed.shuffles
        self._generators = randomness.global_generators(makes_keras=True)
        self._is_resumed = False

    def warn_if_unseeded(self) -> None:
        self._seeds.warn_if_missing()

    def refusal(self) -> ValueError:
        return ValueError(
            f"The run in {self._path} cannot go on as it was, because the data's order does not "
            f"repeat: {self.misfit or 'that of another worker differs'}. {fingerprint.SEEDING}. To "
            "keep the training so far, give this Trainer's model and optimizer to another, with a "
            "new checkpoint_dir. Nothing was trained or written."
        )

    def write(self, prefix: str) -> None:
        def write(counts: Counts) -> None:
            notes = {"seeds": self._seeds.stored, "first": self._feed.first, "counts": counts}
            notes["first_counts"] = self._shuffles.first_counts
            objects = {"iterator": self._feed.iterator, "notes": Notes(notes), **self._generators}
            tf.train.Checkpoint(**objects).write(prefix)

        try:
            self._shuffles.beside(write)
        except CANNOT_BE_SAVED as error:
            if self._path in error.message:
                raise
            raise ValueError(
                "The dataset's place cannot be saved, as happens with from_generator and stateful "
                "random ops. Use stateless ops, as with Parser.next_seed, or fit with "
                f"tf_accum.BackupAndRestore. TensorFlow says: {error.message}"
            ) from error

    def restore(self, saved: Saved) -> None:
        if saved.stored.pipelines != self.pipelines:
            warnings.warn(
                f"{saved.name} holds the places of {saved.stored.pipelines} input pipelines, and "
                f"there are now {self.pipelines}. All else is restored, but the data starts again. "
                "Pass a Dataset, and not a function, to keep the place on any number of workers.",
                stacklevel=6,
            )
            return
        part = f".input-{self.pipeline}"
        notes = saved.bundle(part).notes()  # Earlier releases stored none.
        self._feed.first = notes.get("first", [])
        self._shuffles.first_counts = notes.get("first_counts", [])
        self.misfit = self._compare(notes) if notes else None
        self._restore_iterator(saved, part)
        self._shuffles.set_counts(notes.get("counts", []))
        saved.restore(self._generators, part)
        self._is_resumed = True

    def _compare(self, notes: dict[str, Any]) -> str | None:
        if misfit := self._seeds.misfit(notes["seeds"]):
            return misfit
        if not notes["first"]:
            return None
        self._shuffles.set_counts(notes["first_counts"])
        # A cache whose files are half written cannot be read from its start.
        with contextlib.suppress(tf.errors.OpError, StopIteration):
            rows, checksum = fingerprint.of_batch([next(iter(self._feed.dataset))])
            if rows == notes["first"][0] and checksum != notes["first"][1]:
                misfit = "its first batch has other rows now"
        return misfit

    def _restore_iterator(self, saved: Saved, part: str) -> None:
        name, failure = saved.name + part, self._try_reading(saved, part)
        if failure and (misfit := fused_batches.misfit(saved.source + part, self._feed.dataset)):
            self._feed.restart(unfused=True)
            raise ValueError(
                f"The dataset's place cannot be restored from {name}: {misfit}, which a run that "
                f"the first release began must keep. Nothing was restored. {_NEW_DATA}"
            )
        if failure:
            self._feed.restart(unfused=False)
            failure = self._try_reading(saved, part)
        if failure:
            self._feed.restart(unfused=True)
            raise ValueError(
                f"The dataset's place cannot be restored from {name}: the dataset is built "
                f"differently now. {_NEW_DATA} TensorFlow says: {failure.message}"
            )

    def _try_reading(self, saved: Saved, part: str) -> tf.errors.OpError | None:
        try:
            saved.restore({"iterator": self._feed.iterator}, part)
        except tf.errors.OpError as error:
            return error
        return None

    def warn_of_no_data(self) -> None:
        warnings.warn(
            f"The run in {self._path} had already come to its data's end, and stays there even if "
            f"the dataset is now longer. {_NEW_DATA}",
            stacklevel=4,
        )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.FailedPreconditionError as error:
            if not (self._is_resumed and "was expected to contain" in error.message):
                raise
            raise ValueError(
                f"The run in {self._path} began on a dataset of another length. {_NEW_DATA} "
                f"TensorFlow says: {error.message}"
            ) from error
