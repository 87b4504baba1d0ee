"""Guesses which parts of a batch mark its padding, and with what. A trial then checks the guess."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.internals import graphs

_PASSING = frozenset({"Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice"})
# A mask asks which tokens are not padding. A test for equality is as often after some other token.
_COMPARISONS = "NotEqual", "Greater", "Equal"


def is_sequence(part: Any) -> bool:
    """Whether it could have tokens."""
    is_plain = isinstance(part, tf.Tensor) and part.dtype != tf.string
    return is_plain and (part.shape.rank or 0) > 1 and part.shape[1] not in (0, 1)


def masks_in(model: keras.Model, data: Any) -> list[int]:
    """The places of the inputs that have a name such as "padding_mask"."""
    x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
    parts = tf.nest.flatten(x)
    # Keras and TensorFlow order the entries of some mappings differently.
    keys = {id(part): str(path[-1]) for path, part in keras.tree.flatten_with_path(x) if path}
    names = [keys.get(id(part), "") for part in parts]
    if isinstance(model, keras.Function) and not isinstance(x, Mapping):
        names = [each.name for each in model.inputs]
    pairs = enumerate(zip(names, parts, strict=False))
    return [i for i, (name, part) in pairs if re.search(r"(^|_)mask$", name) and is_sequence(part)]


def may_be_padded(model: keras.Model, data: Any) -> bool:
    """Whether the model shows as much without a trace."""
    has_masks = any(
        isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in models.layers_of(model)
    )
    return has_masks or bool(masks_in(model, data))


def find(
    data: Any,
    masks: Sequence[int],
    traced: dict[int, tf.Tensor],
    only: Container[Any] | None = None,
) -> dict[int, Any]:
    """For each part that may mark padding, its value there.

    Those are the masks, the weights of tokens, and whatever the step compares with a constant, as
    `mask_zero`, `Masking` and `ignore_class` do. `traced` has the parts in a graph of the step.

    Where no trial will check the guess, `only` has the ops to go by. They must then look like a
    mask's, and not like a test for some special token, or a threshold.
    """
    flat, found = tf.nest.flatten(data), {}
    weights = keras.utils.unpack_x_y_sample_weight(data)[2]
    first_weight = len(flat) - (0 if weights is None else len(tf.nest.flatten(weights)))
    for place, part in enumerate(flat):
        if is_sequence(part):
            is_mask = place in masks or place >= first_weight
            if (filler := 0 if is_mask else _compared_with(traced[place], only)) is not None:
                found[place] = np.asarray(filler).astype(part.dtype.as_numpy_dtype)
    return found


def _compared_with(tensor: tf.Tensor, only: Container[Any] | None) -> Any:
    uses = [use for use in _uses(tensor) if only is None or use[0] in only]
    for kind in _COMPARISONS:
        for op, others in uses:
            values = [graphs.constant_value(each) for each in others if op.type == kind]
            if values and values[0] is not None and np.size(values[0]) == 1:
                value = np.ravel(values[0])[0]
                if only is None or kind == "NotEqual" or (tensor.dtype.is_integer and value == 0):
                    return value
    is_truth = any(op.type == "Cast" and op.outputs[0].dtype == tf.bool for op, _ in uses)
    return 0 if is_truth or tensor.dtype == tf.bool else None


def _uses(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, Sequence[tf.Tensor]]]:
    """The ops that get its values, each with its other inputs."""
    for op in tensor.consumers():
        yield op, [each for each in op.inputs if each is not tensor]
        if op.type in _PASSING and op.inputs[0] is tensor:
            yield from _uses(op.outputs[0])
