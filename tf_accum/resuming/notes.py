"""Python values in a checkpoint: JSON, with each array stored beside it as a tensor."""

import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.devices import HOST
from tf_accum.internals import checkpoints

_TEXT = "json"
_REFERENCE = "tf_accum_tensor"


class Notes(checkpoints.Trackable):
    """It is only written. `Bundle.notes` reads it, and runs none of the file's code to do so."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._tensors: dict[str, tf.Tensor] = {}
        with tf.device(HOST):
            self._tensors[_TEXT] = tf.constant(json.dumps(values, default=self._reference))

    def _reference(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic | bytes | tf.Tensor | keras.Variable):
            return str(value)  # A callback may put anything in the logs.
        name = f"tensor-{len(self._tensors)}"
        self._tensors[name] = tf.convert_to_tensor(value)
        return {_REFERENCE: name}

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self._tensors


def decode(read: Callable[[str], Any]) -> dict[str, Any]:
    """`read` gives each stored tensor's value by its name, or None. Tuples come back as lists."""

    def resolve(entries: dict[str, Any]) -> Any:
        return read(entries[_REFERENCE]) if entries.keys() == {_REFERENCE} else entries

    return json.loads(read(_TEXT) or "{}", object_hook=resolve)
