"""An optimizer's values from a Keras file, which wait for it to be built."""

from typing import Any

import numpy as np
import tensorflow as tf


class Unloaded:
    def __init__(self, optimizer: Any, values: dict[str, Any]) -> None:
        self._optimizer, self._values = optimizer, values
        self._before = [(variable, variable.numpy()) for variable in optimizer.variables]

    def save_own_variables(self, store: Any) -> None:
        for key, value in self._values.items():
            store[key] = value

    def load(self) -> None:
        """What was set since the file was read, such as a learning rate, stays as it is."""
        with tf.init_scope():
            newer = [(v, v.numpy()) for v, old in self._before if np.any(v.numpy() != old)]
            self._optimizer.load_own_variables(self._values)
            for variable, value in newer:
                variable.assign(value)
