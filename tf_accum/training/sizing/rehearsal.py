"""Measures a model's step on some of a batch's rows, with no update, and undoes it."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.frameworks import models
from tf_accum.training.sizing.fits import Way


class Rehearsals:
    """Their graphs are apart from the real step's, and so are the states of their random ops."""

    def __init__(self, model: keras.Model, name: str) -> None:
        self._model, self._name = model, name
        self._functions: dict[Any, Any] = {}
        self._specs: dict[Any, Any] = {}

    def prepare(self, way: Way, batches: Sequence[Any], *, any_rows: bool) -> Callable[[Any], Any]:
        """Returns the step for parts of `batches` or, without `any_rows`, for themselves."""
        model, key = self._model, (way.variant, any_rows)
        if model.run_eagerly:
            return self._run
        if key not in self._functions:
            if any_rows and not all(layer.built for layer in models.layers_of(model)):
                # A layer's `build` may use the number of rows, where plain Keras knows it.
                self._function().get_concrete_function(batches)
            self._functions[key] = self._function()
        # A size that has varied is left open, so that no later shape needs a trace.
        specs = rows.common_specs(rows.specs_of(batches, any_rows=any_rows), self._specs.get(key))
        self._specs[key] = specs
        return self._functions[key].get_concrete_function(specs)

    def _function(self) -> Any:
        return tf.function(lambda batches: self._run(batches), autograph=False)

    def _run(self, batches: Sequence[Any]) -> list[Any]:
        strategy = self._model.distribute_strategy
        batch = batches[0] if len(batches) == 1 else replicas.per_replica(strategy, batches)
        with tf.summary.record_if(False):
            result = strategy.run(getattr(self._model, self._name), args=(batch,))
        results = tf.nest.flatten(strategy.experimental_local_results(result))
        return [each for each in results if tf.is_tensor(each)]
