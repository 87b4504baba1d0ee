"""KerasHub's tasks. They are known by their methods, so that the package need not be there."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks import models


def is_task(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples")


def preprocessing(model: keras.Model, spec: Any) -> Callable[[Any], Any] | None:
    """What a task's `fit` does to each batch of that spec before the step, if anything."""
    # A task that has its own `preprocess_samples` need not have the attribute.
    preprocessor = getattr(model, "preprocessor", model)
    if not is_task(model) or preprocessor is None:
        return None
    has_text = any(getattr(part, "dtype", None) == tf.string for part in tf.nest.flatten(spec))
    if getattr(preprocessor, "tokenizer", None) is not None and not has_text:
        return None  # The batches have been through it.
    return lambda batch: model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))


def tokens_in(model: keras.Model, data: Any) -> tf.Tensor | None:
    """Their number, if a task's batch marks its padding with sample weights that the loss ignores.

    A preprocessor gives the mask as the weights, and the default loss divides by the padded size.
    """
    if not is_task(model) or not isinstance(data, tuple | list) or len(data) != 3:
        return None
    reductions = [getattr(loss, "reduction", None) for loss in keras.tree.flatten(model.loss)]
    weights = tf.nest.flatten(data[2])[0]
    if "mean_with_sample_weight" in reductions or len(getattr(weights, "shape", ())) < 2:
        return None
    return tf.math.count_nonzero(weights)


def is_loaded_without_optimizer(model: keras.Model) -> bool:
    """Keras does not call a subclass's own `compile` on loading, and every task has one."""
    return models.has_own(model, "compile") and not models.has_own(model, "compile_from_config")


def has_adapters(model: keras.Model) -> bool:
    """Keras's files hold the sum of a kernel and its LoRA factors, and not the factors."""
    return any(getattr(layer, "lora_enabled", False) for layer in models.layers_of(model))
