"""What a call returns before any batch has been trained on."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import rows
from tf_accum.training.automatic import TRAIN
from tf_accum.training.given_batch import between
from tf_accum.training.step import TrainStep


def of_batch(step: TrainStep, batch: Any) -> Any:
    """The step's logs for that batch by itself, from its forward pass. It changes nothing.

    A batch may be too small to have a finite loss, or to be run at all. Then the loss is 0.
    """
    model, logs = step.model, None
    # A `build` may assign to variables, which in a trace would never happen.
    if model.built or not model.run_eagerly:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            part = _within_memory(step, batch)
            logs = None if part is None else step.streaming.survey_of(part).logs(part)
    return tf.nest.map_structure(_finite, {"loss": tf.zeros([])} if logs is None else logs)


def _within_memory(step: TrainStep, batch: Any) -> Any:
    """Its first micro-batch, or None if even one row has to be cut."""
    size = step.settings.micro_batch_size
    if step.automatic:
        way = step.automatic.sizers[TRAIN].predict(batch).decision.way
        if way.room:
            return None
        size = way.size
    counts = set(rows.known_counts(batch).values())
    is_cut = isinstance(size, int) and len(counts) == 1 and size < min(counts)
    return between(batch, 0, size) if is_cut else batch  # type: ignore[arg-type]


def _finite(value: Any) -> Any:
    is_float = isinstance(value, tf.Tensor) and value.dtype.is_floating
    return tf.zeros_like(value) if is_float and not np.isfinite(value).all() else value
