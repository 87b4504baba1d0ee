"""For the step functions that are this package's own, and not Keras's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.training import executions
from tf_accum.training.sizing.decisions import ByWay, Way
from tf_accum.training.step import TrainStep

Step = Callable[[Any], Any]


class StepGraphs:
    """They are traced for a dataset's spec, so that all workers trace at the same times.

    Attributes:
        sizer: That of the step for "train", "test" or "predict", unless a size was given.
    """

    def __init__(self, owner: TrainStep, kind: str, step: Step) -> None:
        self.sizer = owner.automatic.sizers[f"{kind}_step"] if owner.automatic else None
        if self.sizer:
            self.sizer.forget_graphs()
        self._owner, self._model, self._kind, self._step = owner, owner.model, kind, step
        self._graphs, self._relaxing, self._by_shapes = ByWay(), ByWay(), ByWay()
        self._spec: Any = None
        self._executions = executions.Executions(self.sizer, self.get) if self.sizer else None

    def takes_from(self, iterator: Any) -> bool:
        """Whether `run_many` and `run_one` can serve its batches."""
        is_graph = not (self._model.run_eagerly or tf.config.functions_run_eagerly())
        is_alone = graphs.is_default(self._model.distribute_strategy)
        return bool(self.sizer and is_graph and is_alone and executions.has_plain_batches(iterator))

    def run_many(self, iterator: Any, most: int) -> Any:
        """Returns the last logs. The step is traced for the iterator's spec."""
        assert self._executions is not None
        return self._executions.run(iterator, most)

    def run_one(self, iterator: Any) -> Any:
        """The step is traced for the batch's own shapes until they vary, as under Keras 3.

        Each shape's graph is remembered. A `tf.function` would take as long to find it again as a
        short step takes to be sized.
        """
        assert self.sizer is not None
        if not (optional := iterator.get_next_as_optional()).has_value():
            raise StopIteration
        parts = tf.nest.flatten(batch := optional.get_value())
        if iterator.element_spec is not self._spec:
            self._spec, self._by_shapes = iterator.element_spec, ByWay()

        def run(way: Way) -> Any:
            relaxing = self._relaxing.get(way, None, lambda: self._function(reduce_retracing=True))
            shapes = tuple(part.shape for part in parts)
            graph = self._by_shapes.get(way, shapes, lambda: relaxing.get_concrete_function(batch))
            return graphs.call_flat(graph, parts)

        return self.sizer.run([batch], run)

    def get(self, way: Way, spec: Any) -> Step:
        if self._model.run_eagerly:
            return self._step

        def trace() -> Step:
            graph = self._owner.latest_graphs[self._kind] = self._function().get_concrete_function(
                spec
            )
            return graph

        return self._graphs.get(
            way, (self.sizer and self.sizer.attempts.generation, repr(spec)), trace
        )

    def _function(self, **options: Any) -> Any:
        return tf.function(lambda batch: self._step(batch), autograph=False, **options)
