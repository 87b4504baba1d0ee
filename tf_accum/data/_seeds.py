"""Stateless seeds, derived from the user's seed and a position in the data."""

import contextlib
import contextvars
import enum
import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf


class Use(enum.IntEnum):
    """Keeps the random streams of one seed apart."""

    FILE_ORDER = 0
    RECORD_ORDER = 1
    EXAMPLE = 2


def key(seed: int, use: Use, pipeline: int = 0, draw: int = 0) -> int:
    """Hashes the arguments to the first half of a seed; a position is the second half."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(use), pipeline, draw))
    # Never zero, because tf.data takes the seed (0, 0) to mean "unseeded".
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1 | 1


_example_seeds: contextvars.ContextVar[Iterator[tf.Tensor] | None] = contextvars.ContextVar(
    "example_seeds", default=None
)


@contextlib.contextmanager
def example_scope(seed: int, pipeline: int, position: tf.Tensor) -> Iterator[None]:
    """Makes `next_seed` serve the example at `position` while a parser is traced."""
    token = _example_seeds.set(
        map(
            lambda draw: tf.stack(
                [tf.constant(key(seed, Use.EXAMPLE, pipeline, draw), tf.int64), position]
            ),
            itertools.count(),
        )
    )
    try:
        yield
    finally:
        _example_seeds.reset(token)


def next_seed() -> tf.Tensor:
    """Returns the current example's next seed, or a random one if there is no such example."""
    seeds = _example_seeds.get()
    if seeds is None:
        return tf.random.uniform([2], maxval=tf.int64.max, dtype=tf.int64)
    return next(seeds)


def shuffle(dataset: tf.data.Dataset, size: int, key: int, epoch: tf.Tensor) -> tf.data.Dataset:
    """Shuffles in an order that depends on `key` and `epoch` alone.

    `Dataset.shuffle` mixes in the global seed, and keeps its count of epochs in the dataset, where
    every iterator advances it, even the copy that an async save makes.
    """
    # Every `take` op lists the flat types and shapes of its elements, which a source op may not.
    flat = tf.data.experimental.to_variant(dataset.take(0)).op
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=size,
        seed=key,
        seed2=epoch,
        reshuffle_each_iteration=False,
        output_types=flat.get_attr("output_types"),
        output_shapes=flat.get_attr("output_shapes"),
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)
