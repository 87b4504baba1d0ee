"""What an eager step may change, which no graph shows."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.rowwise.attributes import Attributes, leaves


def variables_around(model: keras.Model) -> list[Any]:
    """The model's, and those of whatever its layers hold."""
    found = [*model.variables, *model.metrics_variables, models.global_seed_generator().state]
    for each in leaves([vars(layer) for layer in models.layers_of(model)]):
        if isinstance(each, keras.optimizers.Optimizer):
            found += each.variables
        elif isinstance(each, tf.random.Generator):
            found.append(each.state)
        elif isinstance(each, tf.Variable | keras.Variable):
            found.append(each)
    return found


@contextlib.contextmanager
def python_undone(model: keras.Model, *, always: bool) -> Iterator[None]:
    """Around an eager step: puts back what it keeps in Python, at least if it fails."""
    attributes = Attributes(models.layers_of(model))
    own, of_numpy = random.getstate(), np.random.get_state()
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        if always or has_failed:
            attributes.restore(None)
            random.setstate(own)
            np.random.set_state(of_numpy)
