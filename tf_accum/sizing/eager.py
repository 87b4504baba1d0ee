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

_HOLDERS = (
    keras.Layer,
    keras.Loss,
    keras.Metric,
    keras.Optimizer,
    keras.random.SeedGenerator,
    tf.Module,
    tf.random.Generator,
)


def variables_around(model: keras.Model) -> list[Any]:
    """Those that it holds, also through optimizers, losses and metrics that are not built yet."""
    found = {id(each): each for each in (*model.variables, models.global_seed_generator().state)}
    waiting, seen = [model], {id(model)}
    while waiting:
        for each in leaves(vars(waiting.pop())):
            if isinstance(each, tf.Variable | keras.Variable):
                found[id(each)] = each
            elif isinstance(each, _HOLDERS) and id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
    return list(found.values())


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
