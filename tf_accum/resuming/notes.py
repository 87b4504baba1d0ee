"""Python values in a checkpoint: JSON, with each array stored beside it as a tensor."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.devices import HOST
from tf_accum.internals import checkpoints

_TEXT = "json"
# The keys of the one-entry dicts that stand for what JSON has not.
_TENSOR, _ITEMS, _TUPLE = "tf_accum_tensor", "tf_accum_items", "tf_accum_tuple"


class Notes(checkpoints.Trackable):
    """It is only written. `Bundle.notes` reads it, and runs none of the file's code to do so."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._tensors: dict[str, tf.Tensor] = {}
        with tf.device(HOST):
            self._tensors[_TEXT] = tf.constant(json.dumps(self._encoded(values)))

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OUMm":
            value = value.tolist()  # No tensor holds these.
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value):
                return {key: self._encoded(each) for key, each in value.items()}
            return {_ITEMS: self._encoded(list(map(list, value.items())))}
        if isinstance(value, list | tuple):
            items = list(map(self._encoded, value))
            return items if isinstance(value, list) else {_TUPLE: items}
        if not isinstance(value, np.ndarray | np.generic | bytes | tf.Tensor | keras.Variable):
            return str(value)  # A callback may put anything in the logs.
        name = f"tensor-{len(self._tensors)}"
        self._tensors[name] = tf.convert_to_tensor(value)
        return {_TENSOR: name}

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self._tensors


def decode(read: Callable[[str], Any]) -> dict[str, Any]:
    """`read` gives each stored tensor's value by its name, or None."""
    decoders: dict[str, Any] = {_TENSOR: read, _ITEMS: dict, _TUPLE: tuple}

    def decoded(entries: dict[str, Any]) -> Any:
        tag = next(iter(entries), None)
        return decoders[tag](entries[tag]) if tag in decoders else entries

    return json.loads(read(_TEXT) or "{}", object_hook=decoded)
