"""Runs each batch of a resumed `fit` in the graph that an unbroken one would have used.

Keras traces its step for the first batch's own shapes, and then for looser ones as others come.
Those graphs round differently, and a resumed run begins with another batch. So here the shapes
that have been traced are plain data, which a checkpoint holds.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.distribute.shares import any_rows
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import graphs
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.step import TrainStep
from tf_accum.training.step_graphs import StepGraphs

_MOST_REMEMBERED = 4096


class TracedShapes:
    """Those of a batch's dense parts. Any other part has its dataset's spec.

    Attributes:
        stored: For each purpose, the shapes of one graph after another, each looser than the last.
    """

    def __init__(self, stored: dict[str, list[Any]]) -> None:
        self.stored = stored
        self._remembered: dict[Any, Any] = {}

    def specs_for(self, purpose: str, shares: list[Any], element_spec: Any) -> list[Any]:
        parts = tf.nest.flatten(shares)
        shapes = [part.shape for part in parts if isinstance(part, tf.Tensor)]
        if (key := (purpose, *map(tuple, shapes))) in self._remembered:
            return self._remembered[key]
        loose = iter(self._covering(self.stored.setdefault(purpose, []), shapes))
        given = tf.nest.flatten(graphs.replica_spec(element_spec)) * len(shares)

        def spec_of(part: Any, spec: Any) -> Any:
            if isinstance(part, tf.Tensor):
                return tf.TensorSpec(next(loose), part.dtype)
            return None if part is None else any_rows(spec) if shares[1:] else spec

        specs = tf.nest.pack_sequence_as(shares, list(map(spec_of, parts, given)))
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[key] = specs
        return specs

    @staticmethod
    def _covering(known: list[Any], shapes: list[tf.TensorShape]) -> list[Any]:
        for each in known:
            if all(x.is_subtype_of(tf.TensorShape(y)) for x, y in zip(shapes, each, strict=True)):
                return each
        if known:
            shapes = list(map(tf.TensorShape.most_specific_compatible_shape, shapes, known[-1]))
        known.append([None if each.rank is None else each.as_list() for each in shapes])
        return known[-1]


@dataclasses.dataclass
class Batches:
    """What a model's `train_function` gets in place of tf.data's iterator.

    Attributes:
        is_shared_out: Whether each batch is a distributed value already.
    """

    source: Iterator[Any]
    element_spec: Any
    is_shared_out: bool
    shapes: TracedShapes

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        return next(self.source)


class RepeatableSteps:
    """A `train_function` for `Batches`, in one process."""

    def __init__(self, owner: TrainStep) -> None:
        self._model = owner.model
        self._step = functools.partial(models.train_on_replicas, owner.model)
        self._graphs = StepGraphs(owner, "train", self._step)

    def __call__(self, batches: Batches) -> Any:
        taken = itertools.islice(batches, self._model.steps_per_execution)
        if not (logs := [self._run(batch, batches) for batch in taken]):
            raise StopIteration
        return logs[-1]

    def _run(self, batch: Any, batches: Batches) -> Any:
        shares = models.local_batches(self._model, batch)

        def specs_for(purpose: str) -> list[Any]:
            return batches.shapes.specs_for(purpose, shares, batches.element_spec)

        def run(way: Way) -> Any:
            if tf.config.functions_run_eagerly():
                return self._step(shares)
            return self._graphs.get(way, specs_for(repr(way.variant)))(shares)

        sizer = self._graphs.sizer
        return sizer.run(shares, run, specs_for("forecast")[0]) if sizer else run(Way())
