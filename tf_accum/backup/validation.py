"""Stores and restores the place of a `fit` in its validation data."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum.backup import python_state
from tf_accum.backup.reading import Reading
from tf_accum.backup.source import Source
from tf_accum.frameworks.keras3 import epochs
from tf_accum.resuming.shuffles import Shuffles


class ValidationPlace:
    """Keras prepares that data only for the first validation, so it is restored only then.

    Each validation opens a pass of its own, and so there is no iterator to store.

    Attributes:
        stored: What `export` gave in the run that this one resumes.
    """

    def __init__(self, model: keras.Model, training: Reading, stack: contextlib.ExitStack) -> None:
        self.stored: dict[str, Any] | None = None
        self._model, self._training, self._stack = model, training, stack
        self._reading: Reading | None = None
        self._generators: python_state.States = {}

    def export(self) -> dict[str, Any] | None:
        if (reading := self._reading) is None:
            return self.stored
        return {
            "events": reading.export(),
            "counters": epochs.counters_of(reading.source.epoch),
            "counts": reading.shuffles.counts(),
            "can_be_saved": reading.can_be_saved,
        }

    def note_end_of_epoch(self) -> None:
        """Preparing the data may draw from the global generators, as it has done once already."""
        if self.stored and not self._reading:
            self._generators = python_state.capture()

    def reading_of(self, epoch: Any) -> Reading:
        if self._reading is None:
            source = Source(epoch, self._model, self._stack, is_validation=True)
            # A distributed iterator always reads ahead.
            is_own = source.is_shared_out and not source.reads_ahead
            make_pass = functools.partial(_pass_for_keras, source) if is_own else None
            shuffles = Shuffles(source.given, self._training.shuffles)
            self._reading = Reading(source, shuffles, make_pass, self._stack)
            if self.stored:
                self._catch_up(self._reading, self.stored)
        return self._reading

    def _catch_up(self, reading: Reading, stored: dict[str, Any]) -> None:
        busy, drawn = self._training.generators_in_use(), set[str]()
        for event in stored["events"]:
            event["drawn"] = {k: v for k, v in event["drawn"].items() if k not in busy}
            drawn.update(event["drawn"])
            event["numbers"] = {}  # A callback may have set newer ones since the run resumed.
        reads = not stored["can_be_saved"]
        # Reading moves on any shuffles that the training data shares.
        counts = self._training.shuffles.counts() if reads else []
        reading.replay(stored["events"], reads=reads)
        self._training.shuffles.set_counts(counts)
        reading.shuffles.set_counts(stored["counts"])
        python_state.restore({k: v for k, v in self._generators.items() if k in drawn})
        epochs.set_counters(reading.source.epoch, stored["counters"], iter(()), 0)


def _pass_for_keras(source: Source, iterator: Any) -> Iterator[Any]:
    yield from source.batches_of(iterator)
    # Keras's own function does not expect a Python iterator to end.
    raise tf.errors.OutOfRangeError(None, None, "The validation data has ended.")
