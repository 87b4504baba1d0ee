"""The batch that a user hands to `explain` or `verify`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import rows
from tf_accum.devices import HOST
from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.keras3 import tasks
from tf_accum.frameworks.keras3.models import build_symbolically
from tf_accum.internals import graphs


def as_batch(
    model: keras.Model, x: Any, y: Any, sample_weight: Any, *, only_shapes: bool = False
) -> Any:
    """As `fit` would hand it to a step. With `only_shapes`, arrays become specs."""
    if isinstance(x, tf.data.Dataset):
        if y is not None or sample_weight is not None:
            raise ValueError(
                "With a dataset, leave out y and sample_weight: it gives those itself."
            )
        if (batch := next(iter(x), None)) is None:
            raise ValueError("The dataset is empty, and so has no batch to look at.")
    else:
        batch = keras.utils.pack_x_y_sample_weight(_from_lists(x), _from_lists(y), sample_weight)
    given, batch = batch, tf.nest.map_structure(lambda part: _converted(part, only_shapes), batch)
    has_values = not any(isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(given))
    if has_values and (preprocess := tasks.preprocessing(model, batch)):
        with tf.device(HOST):
            batch = preprocess(tf.nest.map_structure(lambda part: _converted(part, False), given))
    counts = {
        len(part.shape) and part.shape[0] for part in tf.nest.flatten(batch) if part is not None
    }
    if not any(counts):
        raise ValueError("The batch has no rows.")
    return batch


def between(batch: Any, start: int, stop: int) -> Any:
    """Its rows from `start` to `stop`. Its parts may be specs."""

    if len({x.shape[0] for x in tf.nest.flatten(batch) if len(getattr(x, "shape", ()))}) > 1:
        raise ValueError("The parts of the batch must all have the same number of rows.")

    def cut(part: Any) -> Any:
        if isinstance(part, tf.TensorSpec) and part.shape.rank:
            return tf.TensorSpec([stop - start, *part.shape[1:]], part.dtype)
        return rows.between(part, start, stop) if rows.has_rows(part) else part

    return tf.nest.map_structure(cut, batch)


def build_for(model: keras.Model, batch: Any) -> None:
    """As `fit` does first under a strategy, where a step cannot make a metric's variables."""
    strategy = model.distribute_strategy
    if models.is_compiled(model) and not (graphs.is_default(strategy) or kinds.is_keras2(model)):
        with strategy.scope():
            build_symbolically(model, batch)


def _from_lists(given: Any) -> Any:
    """A list of numbers is one array, and a list of arrays is several inputs."""
    is_plain = isinstance(given, list) and all(map(np.isscalar, tf.nest.flatten(given)))
    return np.array(given) if is_plain else given


def _converted(part: Any, only_shapes: bool) -> Any:
    if isinstance(part, tf.TensorSpec) and only_shapes:
        if not part.shape.is_fully_defined():
            raise ValueError(f"Memory depends on every size, so give them all, not {part.shape}.")
        return part
    if part is None or tf.is_tensor(part) or isinstance(part, tf.experimental.ExtensionType):
        return part
    if not (hasattr(part, "__array__") or np.isscalar(part)):
        raise TypeError(
            f"Pass one batch, as arrays or tensors, or a tf.data.Dataset; not a "
            f"{type(part).__name__}."
        )
    array = np.asarray(part)
    if array.dtype.kind in "OSU":
        return tf.convert_to_tensor(array)
    dtype = keras.config.floatx() if array.dtype.kind == "f" else array.dtype
    return tf.TensorSpec(array.shape, dtype) if only_shapes else tf.constant(array, dtype)
