"""Stores and restores the place of a `fit` in its data."""

import contextlib
import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_accum.backup import python_state
from tf_accum.backup.reading import Reading
from tf_accum.backup.source import Source
from tf_accum.backup.validation import ValidationPlace
from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import epochs, models
from tf_accum.internals import datasets
from tf_accum.resuming import fingerprint, randomness
from tf_accum.resuming.notes import Notes
from tf_accum.resuming.saved import Saved
from tf_accum.resuming.shuffles import CANNOT_BE_SAVED, Counts, Shuffles
from tf_accum.training.repeatable import Batches, TracedShapes
from tf_accum.training.sizing import eager

_REPEATING = (
    f"{fingerprint.SEEDING}, and make a generator or a PyDataset anew for each fit. One whose "
    "workers draw random numbers must seed each batch by its index."
)


class FitPlace:
    """It restores an iterator where that could be saved, and otherwise reads what was used again.

    Attributes:
        training: The log of the training data.
        latest: The latest batch that was read of it.
    """

    def __init__(self, model: keras.Model, epoch: Any, stack: contextlib.ExitStack) -> None:
        self._model = model
        # It is in a cycle, and so would keep the data and its threads until Python next collects.
        stack.callback(vars(self).clear)
        self._peers = Peers(model.distribute_strategy)
        self.source = source = Source(epoch, model, stack, is_validation=False)
        own = self._peers.index, self._peers.count
        self.pipeline, self.pipelines = own if source.is_shared_out else (0, 1)
        self.training = Reading(source, Shuffles(source.given), self._make_pass, stack)
        self.latest: Any = None
        self._shapes = TracedShapes({})
        # Keras's own shuffling of arrays need not repeat: its iterator holds the epoch's order.
        is_of_arrays = epochs.is_of_arrays(epoch)
        self.seeds = fingerprint.Seeds(None if is_of_arrays else source.given)
        self._first: list[int] | None = None
        if is_of_arrays:
            self._first = fingerprint.of_batch([epochs.first_rows_of_arrays(epoch)])
        self._lengths = {
            "number of batches": epoch.data_adapter.num_batches,
            "batch_size": epoch.data_adapter.batch_size if is_of_arrays else None,
            "steps_per_epoch": epoch.steps_per_epoch,
            "steps_per_execution": epoch.steps_per_execution,
        }
        self.validation = ValidationPlace(model, self.training, stack)
        # On resuming: this process's part of the checkpoint, its notes, the names of the
        # generators that the open pass draws from, and the counts that the shuffles are to have.
        self._part = f".input-{self.pipeline}"
        self._notes: dict[str, Any] = {}
        self._drawing = set[str]()
        self._counts: Counts = []
        self._written = datasets.written_handles(source.given)

    def _make_pass(self, iterator: Any) -> Batches:
        source = self.source
        watched = map(self._watch, source.batches_of(iterator))
        return Batches(watched, source.data.element_spec, source.is_shared_out, self._shapes)

    def _watch(self, batch: Any) -> Any:
        self.latest = batch
        self._first = self._first or self._fingerprint_of(batch)
        return batch

    def _fingerprint_of(self, batch: Any) -> list[int]:
        return fingerprint.of_batch(models.local_batches(self._model, batch))

    def latest_again(self) -> Batches:
        return dataclasses.replace(self.training.current, source=iter([self.latest]))

    # Saving.

    def write(self, prefix: str) -> None:
        def write(counts: Counts, *, with_iterator: bool = True) -> None:
            objects = randomness.global_generators(makes_keras=False)
            objects |= {"iterator": self.training.iterator} if with_iterator else {}
            notes = Notes(self._export() | {"counts": counts, "has_iterator": with_iterator})
            tf.train.Checkpoint(notes=notes, **objects).write(prefix)

        if self.training.can_be_saved:
            with contextlib.suppress(*CANNOT_BE_SAVED):
                return self.training.shuffles.beside(write)
        write(self.training.shuffles.counts(), with_iterator=False)

    def _export(self) -> dict[str, Any]:
        return {
            "lengths": self._lengths,
            "seeds": self.seeds.stored,
            "first": self._first,
            "latest": self._fingerprint_of(self.latest),
            "shares": self.source.shares,
            "events": self.training.export(),
            "steps": self.training.steps,
            "counters": epochs.counters_of(self.source.epoch),
            "shapes": self._shapes.stored,
            "generators": python_state.capture(),
            "numbers": self.training.changed_numbers(),
            "validation": self.validation.export(),
        }

    # Resuming.

    def restore(self, saved: Saved) -> None:
        """Goes to the stored place, or refuses. Keras's loop joins it with `rejoin`."""
        misfit: str | None = (
            f"each worker reads its own data, and there were {saved.stored.pipelines} of them"
        )
        if saved.stored.pipelines == self.pipelines:
            self._notes = saved.bundle(self._part).notes()
            misfit = self._compare_lengths() or self._compare_seeds()
        self._refuse_if_any(saved, misfit)
        self._refuse_if_any(saved, self._go_to_place(saved))
        self.training.mute()
        self.validation.stored = self._notes["validation"]
        # A pass that is being read again may be behind the saved one, in what it has read ahead.
        is_behind = not self._notes["has_iterator"] and self.training.is_within_pass
        self._counts = self.training.shuffles.counts() if is_behind else self._notes["counts"]

    def _refuse_if_any(self, saved: Saved, misfit: str | None) -> None:
        if self._peers.most(misfit is not None)[0]:
            raise ValueError(
                f"The run cannot be resumed from {saved.name}: "
                f"{misfit or 'the data of another worker differs, and its log says how.'} Nothing "
                "was restored or overwritten. To keep the training so far, restore "
                "tf.train.Checkpoint(model=model) from that path, and use another backup_dir."
            )

    def _compare_lengths(self) -> str | None:
        for name, stored in self._notes["lengths"].items():
            if stored != self._lengths[name]:
                return f"its {name} was {stored}, and is now {self._lengths[name]}."
        return None

    def _compare_seeds(self) -> str | None:
        return _other_order(self.seeds.misfit(self._notes["seeds"]))

    def _go_to_place(self, saved: Saved) -> str | None:
        notes, training, source = self._notes, self.training, self.source
        has_same_shares = notes["shares"] == source.shares
        self._shapes.stored |= notes["shapes"] if has_same_shares else {}
        # Workers that read their own data ask each other after each batch, so all go one way.
        reads = bool(self._peers.most(not (notes["has_iterator"] and has_same_shares))[0])
        self._drawing = training.replay(notes["events"], reads=reads)
        if reads:
            if self.latest is None or self._fingerprint_of(self.latest) != notes["latest"]:
                return _other_order("the last batch that was used has other rows now")
            if source.py_dataset is not None:
                self._first = notes["first"]  # Its first pass may not have been read.
        else:
            try:
                self._restore_iterator(saved)
            except tf.errors.OpError as error:
                return f"the dataset is built differently now. TensorFlow says: {error.message}."
        return _other_order(None if self._first == notes["first"] else "it begins with other rows")

    def _restore_iterator(self, saved: Saved) -> None:
        self.training.read_first_batch_again()
        # With another batch size, restoring some steps would crash the process.
        if self._first == self._notes["first"]:
            saved.restore({"iterator": self.training.iterator}, self._part)

    def rejoin(self, *, is_within_epoch: bool) -> None:
        self.training.rejoin(self._notes["counters"], self._notes["steps"] * is_within_epoch)

    def moves(self, variable: Any) -> bool:
        """Whether it is a seed that the dataset draws from, as an augmentation layer's is.

        Reading again has made it right. Its stored value is ahead by what had been read ahead.
        """
        handles = eager.handles_of(self._model, [variable]) if self._written else []
        is_written = not self._written.isdisjoint(map(id, handles))
        return is_written and tf.as_dtype(variable.dtype).is_integer

    def restore_python_state(self, saved: Saved) -> None:
        """Once the callbacks have begun. What an open pass changes is right, and in use."""
        has_keras = saved.bundle(self._part).value(randomness.KERAS) is not None
        generators = randomness.global_generators(makes_keras=has_keras)
        if randomness.KERAS in generators and self.moves(generators[randomness.KERAS]):
            del generators[randomness.KERAS]
        saved.restore(generators, self._part)
        self.training.shuffles.set_counts(self._counts)
        if not (self.training.is_within_pass and self.source.reads_ahead):
            python_state.restore(self._notes["numbers"], self.source.py_dataset)
        stored = self._notes["generators"]
        python_state.restore({name: stored[name] for name in stored.keys() - self._drawing})


def _other_order(sign: str | None) -> str | None:
    return sign and f"the data differs, or its order does not repeat: {sign}. {_REPEATING}"
