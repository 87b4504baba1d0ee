"""The part of a dataset's state that its iterator may not hold.

A `shuffle` counts the iterators that are made of it, and that count picks each epoch's order. An
iterator stores the count only while it still reads from the shuffle, which after an epoch's last,
short batch it does not. So each such step gets an idle iterator of its own, whose state has it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.internals import datasets

State = list[bytes]
# What TensorFlow raises for an iterator whose state is partly in Python, variables or kernels.
CANNOT_BE_SAVED = tf.errors.UnimplementedError, tf.errors.FailedPreconditionError


class Shuffles:
    """For a dataset whose iterators can be saved.

    Attributes:
        start: The state of the run's first iterator, before it read anything.
    """

    def __init__(self, given: tf.data.Dataset, start: State) -> None:
        self.start = start
        self._steps = list(filter(datasets.is_random, datasets.steps_of(given)))
        self._idle = [iter(step) for step in self._steps]

    @classmethod
    def of_new_run(cls, given: tf.data.Dataset, iterated: Any, iterator: Any) -> "Shuffles | None":
        """None if it cannot be saved. `iterator` is a new one of `iterated`, made from `given`."""
        try:
            shuffles = cls(given, datasets.export_state(iterator))
        except CANNOT_BE_SAVED:
            return None
        if shuffles._steps:
            shuffles.rewound(iterated)  # The idle iterators must not count.
        return shuffles

    def rewound(self, iterated: tf.data.Dataset) -> Any:
        """An iterator like the run's first. It sets the counts back too."""
        return datasets.iterator_from(iterated, self.start)

    def export(self) -> dict[str, Any]:
        return {"start": self.start, "counts": list(map(datasets.export_state, self._idle))}

    def beside(self, write: Callable[[dict[str, Any]], None]) -> None:
        """Has `write` store `export()` with an iterator, which may be reading ahead meanwhile."""
        before, now = None, self.export()
        while now != before:
            write(now)
            before, now = now, self.export()

    def load(self, stored: dict[str, Any]) -> None:
        """After the iterator has been restored, because that counts as making one."""
        for step, state in zip(self._steps, stored["counts"], strict=False):
            datasets.iterator_from(step, state)
