"""Copies of all that a step may change. They wait in a file, to leave the memory to the step."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks import models, optimizers
from tf_accum.frameworks.calls import attributes
from tf_accum.spool import Spool, Written
from tf_accum.training.sizing import eager

# The elements that are worked on at once, so that a large table needs no wide copies.
PIECE = 1 << 18


class Stored:
    """One variable's values, those of all replicas after one another."""

    def __init__(self, spool: Spool, values: np.ndarray) -> None:
        self._spool, self._written = spool, spool.write(values)

    def whole(self) -> np.ndarray:
        return self._spool.read(self._written)

    def pieces(self) -> Iterator[np.ndarray]:
        offset, shape, dtype = self._written
        for start in range(0, count := math.prod(shape), PIECE):
            size = min(PIECE, count - start)
            yield self._spool.read(Written(offset + start * dtype.itemsize, (size,), dtype))

    def holds(self, values: np.ndarray) -> bool:
        """Bit for bit."""
        flat = values.reshape(-1)
        return values.shape == self._written.shape and all(
            piece.tobytes() == flat[i * PIECE : (i + 1) * PIECE].tobytes()
            for i, piece in enumerate(self.pieces())
        )


class Snapshot:
    """The values that a model's variables have now, its optimizers' and metrics' included.

    Args:
        earlier: Shares the values that are the same in it, such as those of frozen layers.

    Attributes:
        variables, values: By the ids of the `tf.Variable`s.
    """

    def __init__(self, model: keras.Model, earlier: "Snapshot | None" = None) -> None:
        self._local, self._spool = model.distribute_strategy.experimental_local_results, Spool()
        self.variables: dict[int, Any] = {}
        self.values: dict[int, Stored] = {}
        for variable in eager.variables_around(model):
            self.add(variable, earlier.values if earlier else {})

    def add(self, variable: Any, known: Mapping[int, Stored]) -> None:
        own = optimizers.backend_variable(variable)
        is_number = own.dtype.is_numpy_compatible and own.dtype != tf.string
        if is_number and (key := id(own)) not in self.variables:
            values = np.stack([each.numpy() for each in self._local(own)])
            is_known = key in known and known[key].holds(values)
            self.values[key] = known[key] if is_known else Stored(self._spool, values)
            self.variables[key] = variable

    def restore(self, change: Callable[[int, np.ndarray], None] = lambda *_: None) -> None:
        """`change` may alter each variable's values in place first."""
        for key, variable in self.variables.items():
            change(key, values := self.values[key].whole())
            copies = self._local(optimizers.backend_variable(variable))
            for copy, value in zip(copies, values, strict=True):
                with tf.device(copy.device):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.constant(value))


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
            snapshot.add(variable, {})
        return variable

    with tf.variable_creator_scope(create):
        yield
