"""Named tensors for a component to start from."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class VariableStore:
    """Serves named tensors from memory or, with `from_checkpoint`, from a checkpoint.

    Example:
        >>> VariableStore({"bias": tf.zeros([3])}).lookup("bias")
    """

    def __init__(self, tensors: Mapping[str, Any] | None = None) -> None:
        self._names = list(tensors or {})
        self._read: Callable[[str], Any] = dict(tensors or {}).__getitem__

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "VariableStore":
        """Reads tensors on demand. That of `Checkpoint(bias=...)` is named "bias"."""
        reader = tf.train.load_checkpoint(os.fspath(path))
        keys = {
            key.removesuffix(_VALUE_SUFFIX).replace("/.ATTRIBUTES/", "/"): key
            for key in sorted(reader.get_variable_to_dtype_map())
            if key != "_CHECKPOINTABLE_OBJECT_GRAPH"
        }
        store = cls(keys)
        store._read = lambda name: tf.constant(reader.get_tensor(keys[name]))
        return store

    def names(self) -> list[str]:
        return list(self._names)

    def lookup(self, name: str) -> Any:
        """Returns the tensor or variable, or raises `tf.errors.NotFoundError`."""
        try:
            return self._read(name)
        except KeyError:
            message = f"The variable store has no {name!r}. It has {self._names}."
            raise tf.errors.NotFoundError(None, None, message) from None
