"""What a call returns before any batch has been trained on."""

import contextlib
from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.training.automatic import TRAIN
from tf_accum.training.given_batch import between
from tf_accum.training.step import TrainStep


def of_batch(step: TrainStep, batch: Any) -> tuple[Any, bool]:
    """The step's logs for that batch by itself, from its forward pass. It changes nothing.

    A batch may be too small to have a finite loss, or to be run at all. Then they are zeros.

    Returns:
        The logs, and whether they are real.
    """
    part, logs = _within_memory(step, batch), None
    survey = step.streaming.survey_of(batch if part is None else part)
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        logs = None if part is None else survey.logs(part)
    if logs is not None and all(map(_is_finite, tf.nest.flatten(logs))):
        return logs, True
    return survey.zero_logs() if survey.recording else {"loss": tf.zeros([])}, False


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


def _is_finite(value: Any) -> bool:
    is_float = isinstance(value, tf.Tensor) and value.dtype.is_floating
    return not is_float or bool(tf.reduce_all(tf.math.is_finite(value)))
