"""Gives each replica of this process its micro-batches, from an iterator that can be saved."""

import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_accum.distribute.shares import any_rows, no_rows, share_of
from tf_accum.frameworks.keras3 import models, tasks
from tf_accum.replicas import process_of
from tf_accum.resuming import fingerprint
from tf_accum.resuming.shuffles import Shuffles

Source: TypeAlias = tf.data.Dataset | Callable[[tf.distribute.InputContext], tf.data.Dataset]


class Feed:
    """A dataset's batches are split among all replicas; a function's are each for one replica.

    Attributes:
        dataset: This process's.
        pipeline: Which of the `pipelines` different datasets this process reads.
        spec: That of one replica's micro-batch.
        preprocess: The graph of the model's preprocessor and the class weights, if there are any.
        shuffles: The dataset's, if the feed `is_saved`.
        first: The fingerprint of the first batch, once a feed that `is_saved` has read that.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        model: keras.Model,
        *,
        class_weight: Mapping[int, float] | None = None,
        is_saved: bool = False,
    ) -> None:
        strategy = model.distribute_strategy
        self._replicas = strategy.num_replicas_in_sync
        process, processes = process_of(strategy)
        self.local_replicas = self._replicas // processes
        self._first_replica = process * self.local_replicas
        self._splits = not callable(source)
        self.pipeline, self.pipelines = (0, 1) if self._splits else (process, processes)
        if callable(source):
            source = source(tf.distribute.InputContext(processes, process, self._replicas))
        if not isinstance(source, tf.data.Dataset):
            raise TypeError(
                f"{name} must be a tf.data.Dataset, or a function from an InputContext "
                f"to one, but gives a {type(source).__name__}."
            )
        self.dataset, self.spec = source, source.element_spec
        # It is no step of the dataset: a tokenizer's cache would keep the iterator from being
        # saved, and batches that are read ahead would move its seeds past the checkpoint's.
        self.preprocess: Any = None
        if preprocess := _chained(tasks.preprocessing(model, self.spec), _weighing(class_weight)):
            with tf.device("/device:CPU:0"):
                self.preprocess = tf.function(preprocess).get_concrete_function(self.spec)
            outputs = self.preprocess.structured_outputs
            self.spec = tf.nest.map_structure(tf.type_spec_from_value, outputs)
        if self._replicas > 1:
            self.spec = tf.nest.map_structure(any_rows, self.spec)
        self.first: list[int] | None = None if is_saved else []
        self.shuffles = Shuffles(source) if is_saved else None
        self._last: Any = None
        self.restart(unfused=is_saved)

    def restart(self, *, unfused: bool = False) -> None:
        """`unfused` keeps tf.data from making one step of a `map` and the `batch` after it.

        Restored with another batch size, that step crashes or gives rows of uninitialized memory.
        """
        dataset = self.dataset
        if unfused:
            options = tf.data.Options()
            options.experimental_optimization.map_and_batch_fusion = False
            dataset = dataset.with_options(options)
        self.iterator = iter(dataset)

    def length(self) -> int | None:
        """The number of times that `next` gives data, if that is known."""
        batches = int(self.dataset.cardinality())
        return None if batches < 0 else -(-batches // (1 if self._splits else self.local_replicas))

    def next(self) -> list[Any] | None:
        """One micro-batch for each replica, of which some may be empty; or None at the end."""
        if (batches := self.read()) is None or not self.is_whole:
            return batches and batches + self.nothing(self.local_replicas - len(batches))
        own = range(self._first_replica, self._first_replica + self.local_replicas)
        return [share_of(batches[0], replica, replica + 1, self._replicas) for replica in own]

    @property
    def is_whole(self) -> bool:
        """Whether each of its batches is for several replicas."""
        return self._splits and self._replicas > 1

    def read(self) -> list[Any] | None:
        """The next batch, or a function's for as many replicas as it has any."""
        wanted = 1 if self._splits else self.local_replicas
        batches = [batch for _, batch in zip(range(wanted), self.iterator, strict=False)]
        if not batches:
            return None
        if self.first is None:
            self.first = fingerprint.of_batch(batches[:1])
        if self.preprocess is not None:
            with tf.device("/device:CPU:0"):
                batches = list(map(self.preprocess, batches))
        self._last = batches[0]
        return batches

    def nothing(self, count: int) -> list[Any]:
        """Micro-batches of no rows, for replicas that must keep step with others."""
        if count and self._last is None:
            self._last = no_rows(self.spec)
        return [share_of(self._last, 0, 0, 1) for _ in range(count)]


def _weighing(class_weight: Any) -> Callable[[Any], Any] | None:
    if class_weight is None:
        return None
    is_valid = isinstance(class_weight, Mapping) and all(
        isinstance(label, numbers.Integral) and int(label) >= 0 and isinstance(weight, numbers.Real)
        for label, weight in class_weight.items()
    )
    if not is_valid:
        raise TypeError(
            "class_weight must be a dict from the classes' numbers to their weights, but is "
            f"{reprlib.repr(class_weight)}."
        )
    return models.weighing_classes(class_weight) if class_weight else None


def _chained(first: Any, second: Any) -> Any:
    """Either function may be None."""
    return (lambda batch: second(first(batch))) if first and second else first or second
