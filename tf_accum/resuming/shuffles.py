"""The part of a dataset's state that its iterator may not hold.

A `shuffle` counts the seeds that it has given out, and that count picks each epoch's order. An
iterator stores the count only while it reads from the shuffle, which after an epoch's last, short
batch it does not. So each such step gets an idle iterator, through which its count is read and set.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_accum.internals import datasets

# One for each step. It is None if TensorFlow does not tell it.
Counts = list[int | None]
# What TensorFlow raises for an iterator whose state is partly in Python, variables or kernels.
CANNOT_BE_SAVED = tf.errors.UnimplementedError, tf.errors.FailedPreconditionError
_SEEDS_PER_ITERATOR = 2


class Shuffles:
    """Make it before any iterator of the dataset. Steps that `other` has are left to that.

    Attributes:
        first_counts: What they were then.
    """

    def __init__(self, dataset: tf.data.Dataset, other: "Shuffles | None" = None) -> None:
        steps = filter(datasets.is_random, datasets.steps_of(dataset))
        taken = other._idle if other else {}
        self._idle: dict[int, tf.data.Iterator] = {
            id(x): iter(x) for x in steps if id(x) not in taken
        }
        self.first_counts = [x and max(x - _SEEDS_PER_ITERATOR, 0) for x in self.counts()]
        self.set_counts(self.first_counts)  # The idle iterators must not count.

    def counts(self) -> Counts:
        return list(map(_count_of, self._idle.values()))

    def set_counts(self, counts: Counts) -> None:
        """Making or restoring an iterator moves them on."""
        for idle, count in zip(self._idle.values(), counts, strict=False):
            if count is not None:
                datasets.set_seed_count(idle, count)

    def beside(self, write: Callable[[Counts], None]) -> None:
        """Has `write` store the counts with an iterator, which may be reading ahead meanwhile."""
        before, now = None, self.counts()
        while now != before:
            write(now)
            before, now = now, self.counts()


def _count_of(idle: tf.data.Iterator) -> int | None:
    try:
        return datasets.seed_count(idle)
    except CANNOT_BE_SAVED:
        return None
