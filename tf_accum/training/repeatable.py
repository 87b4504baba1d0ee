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
from tf_accum.training.sizing.decisions import ByWay, Way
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

    def specs_for(self, purpose: str, shares: list[Any], element_spec: Any) -> list[Any]:
        parts = tf.nest.flatten(shares)
        shapes = [part.shape for part in parts if isinstance(part, tf.Tensor)]
        loose = iter(self._covering(self.stored.setdefault(purpose, []), shapes))
        given = tf.nest.flatten(graphs.replica_spec(element_spec)) * len(shares)

        def spec_of(part: Any, spec: Any) -> Any:
            if isinstance(part, tf.Tensor):
                return tf.TensorSpec(next(loose), part.dtype)
            return None if part is None else any_rows(spec) if shares[1:] else spec

        return tf.nest.pack_sequence_as(shares, list(map(spec_of, parts, given)))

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
    """A `train_function` for `Batches`, in one process.

    It remembers what it has found for each shape, since that takes as long as a short step.
    """

    def __init__(self, owner: TrainStep) -> None:
        self._model = owner.model
        self._step = functools.partial(models.train_on_replicas, owner.model)
        self._graphs = StepGraphs(owner, "train", self._step)
        self._shapes: TracedShapes | None = None
        self._specs: dict[Any, Any] = {}
        self._found = ByWay()

    def __call__(self, batches: Batches) -> Any:
        if batches.shapes is not self._shapes or len(self._specs) > _MOST_REMEMBERED:
            self._shapes, self._specs, self._found = batches.shapes, {}, ByWay()
        taken = itertools.islice(batches, self._model.steps_per_execution)
        if not (logs := [self._run(batch, batches) for batch in taken]):
            raise StopIteration
        return logs[-1]

    def _run(self, batch: Any, batches: Batches) -> Any:
        shares, sizer = models.local_batches(self._model, batch), self._graphs.sizer
        parts = tf.nest.flatten(shares)
        dense = [part for part in parts if isinstance(part, tf.Tensor)]
        shapes = tuple(part.shape for part in dense)

        def specs_for(purpose: str) -> list[Any]:
            return batches.shapes.specs_for(purpose, shares, batches.element_spec)

        def run(way: Way) -> Any:
            if self._model.run_eagerly or tf.config.functions_run_eagerly():
                return self._step(shares)
            key = shapes, sizer and sizer.attempts.generation
            graph = self._found.get(
                way, key, lambda: self._graphs.get(way, specs_for(repr(way.variant)))
            )
            return graphs.call_flat(graph, dense) if len(dense) == len(parts) else graph(shares)

        if not sizer:
            return run(Way())
        if shapes not in self._specs:
            self._specs[shapes] = specs_for("forecast")[0]
        return sizer.run(shares, run, self._specs[shapes])
