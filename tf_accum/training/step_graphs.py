"""For the step functions that are this package's own, and not Keras's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.training import executions
from tf_accum.training.sizing.decisions import Way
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
        self._model, self._step = owner.model, step
        self._graphs: dict[Any, Step] = {}
        self._executions = executions.Executions(self.sizer, self.get) if self.sizer else None

    def can_loop(self, iterator: Any, most: int) -> bool:
        """Whether `run_many` can take `most` batches from it."""
        is_graph = most > 1 and not self._model.run_eagerly
        is_alone = graphs.is_default(self._model.distribute_strategy)
        return bool(self.sizer and is_graph and is_alone and executions.has_plain_batches(iterator))

    def run_many(self, iterator: Any, most: int) -> Any:
        """Returns the last logs."""
        assert self._executions is not None
        return self._executions.run(iterator, most)

    def get(self, way: Way, spec: Any) -> Step:
        if self._model.run_eagerly:
            return self._step
        key = way.variant, self.sizer and self.sizer.attempts.generation, repr(spec)
        if key not in self._graphs:
            function = tf.function(lambda batch: self._step(batch), autograph=False)
            self._graphs[key] = function.get_concrete_function(spec)
        return self._graphs[key]
