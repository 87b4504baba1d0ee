"""Copies of all that a step may change. They wait in a file, to leave the memory to the step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks import models, optimizers
from tf_accum.frameworks.calls import attributes
from tf_accum.spool import Spool, Written
from tf_accum.training.sizing import eager


class Snapshot:
    """The values that a model's variables have now, its optimizers' and metrics' included.

    Attributes:
        variables: By their ids. Under a strategy, each has a copy on every replica.
    """

    def __init__(self, model: keras.Model) -> None:
        self._local, self._spool = model.distribute_strategy.experimental_local_results, Spool()
        self.variables: dict[int, Any] = {}
        self._values: dict[int, list[Written]] = {}
        for variable in eager.variables_around(model):
            self.add(variable)

    def add(self, variable: Any) -> None:
        own = optimizers.backend_variable(variable)
        is_number = own.dtype.is_numpy_compatible and own.dtype != tf.string
        if is_number and id(own) not in self.variables:
            self._values[id(own)] = [self._spool.write(_read(x)) for x in self._local(own)]
            self.variables[id(own)] = variable

    def value(self, key: int) -> np.ndarray:
        """Those of all replicas, stacked."""
        return np.stack(list(map(self._spool.read, self._values[key])))

    def restore(self, change: Callable[[Any, np.ndarray], np.ndarray] | None = None) -> None:
        for key, variable in self.variables.items():
            values = self.value(key)
            copies = self._local(optimizers.backend_variable(variable))
            for copy, value in zip(
                copies, change(variable, values) if change else values, strict=True
            ):
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.constant(value))


def _read(variable: tf.Variable) -> np.ndarray:
    return np.asarray(variable.numpy())


@contextlib.contextmanager
def python_state_kept(model: keras.Model) -> Iterator[None]:
    """Afterwards, the random generators and the layers' own attributes are as before."""
    left, generators = (
        attributes.Attributes(models.layers_of(model)),
        attributes.python_generators(),
    )
    try:
        yield
    finally:
        left.restore(None)
        attributes.set_python_generators(generators)


@contextlib.contextmanager
def noting_new_variables(*snapshots: Snapshot) -> Iterator[None]:
    """Those that an eager step makes, such as its own optimizers', start at their first values."""

    def create(make: Callable[..., Any], **options: Any) -> Any:
        variable = make(**options)
        for snapshot in snapshots if tf.executing_eagerly() else ():
            snapshot.add(variable)
        return variable

    with tf.variable_creator_scope(create):
        yield
