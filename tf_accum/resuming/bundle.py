"""Reads what one `Checkpoint.write` has stored, without restoring any of it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.internals import checkpoints
from tf_accum.resuming import notes

_VALUES_AT_ONCE = 2**26
# Any other error, such as a refused permission or a server that is down, says nothing of the files.
_SIGNS_OF_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
)


class Damaged(Exception):
    """Its text says how."""


class Bundle:
    """An index and its data files. Any method may raise `Damaged`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        except (tf.errors.OpError, IndexError, MemoryError) as error:
            raise Damaged(f"its index cannot be read: {error}") from error
        self._dtypes = reader.get_variable_to_dtype_map()
        self._shapes = reader.get_variable_to_shape_map()
        (graph,) = self._read([checkpoints.OBJECT_GRAPH_KEY])
        self._nodes = checkpoints.ObjectGraph.FromString(graph.numpy()).nodes
        self._names = {a.checkpoint_key: a.full_name for n in self._nodes for a in n.attributes}
        # The reader passes over a damaged block of the index in silence.
        for key in self._names.keys() - self._dtypes.keys():
            if not any(each.startswith(key) for each in self._dtypes):
                raise Damaged(f"its index lacks {key}")

    def value(self, name: str) -> Any:
        """That of the variable in `Checkpoint(name=variable)`, or None."""
        return self._value_at(f"{name}/.ATTRIBUTES/VARIABLE_VALUE")

    def notes(self) -> dict[str, Any]:
        """The values in `Checkpoint(notes=Notes(values))`, if it has any."""
        return notes.decode(lambda name: self._value_at(f"notes/.ATTRIBUTES/{name}"))

    def _value_at(self, key: str) -> Any:
        return self._read([key])[0].numpy() if key in self._dtypes else None

    def iterator_state(self) -> tf.Tensor:
        """That of the iterator in `Checkpoint(iterator=iterator)`."""
        return self._read(["iterator/.ATTRIBUTES/ITERATOR_STATE"])[0]

    def variable_names(self, under: str) -> list[str]:
        """What the variables in that part were called, the outermost first."""
        return [name for key, name in self._names.items() if name and key.startswith(f"{under}/")]

    def verify(self) -> list[str]:
        """Has TensorFlow check each tensor's checksum. Returns the keys of those with a NaN."""
        return [
            key
            for keys in self._groups()
            for key, value in zip(keys, self._read(keys), strict=True)
            if value.dtype.is_floating and np.isnan(value.numpy()).any()
        ]

    def misfits(self, checkpoint: tf.train.Checkpoint) -> Iterator[str]:
        """Describes the variables of `checkpoint` that cannot take their stored values."""
        for node, found in tf.train.CheckpointView(self._prefix).match(checkpoint).items():
            if not isinstance(found, tf.Variable | keras.Variable):
                continue
            shape, dtype = tf.TensorShape(found.shape), tf.as_dtype(found.dtype)
            for key in {a.checkpoint_key for a in self._nodes[node].attributes} & set(self._dtypes):
                if self._dtypes[key] != dtype or not shape.is_compatible_with(self._shapes[key]):
                    yield (
                        f"{key.partition('/.ATTRIBUTES')[0]} as {self._dtypes[key].name} "
                        f"{self._shapes[key]}, but it is now {dtype.name} {list(shape)}"
                    )

    def _groups(self) -> Iterator[list[str]]:
        """Each read opens the files anew, and holds all that it reads."""
        keys, size = list[str](), 0
        for key in sorted(self._dtypes):
            if keys and size + math.prod(self._shapes[key]) > _VALUES_AT_ONCE:
                yield keys
                keys, size = [], 0
            keys.append(key)
            size += math.prod(self._shapes[key])
        yield keys

    def _read(self, keys: Sequence[str]) -> list[tf.Tensor]:
        try:
            with tf.device("/device:CPU:0"):
                return tf.raw_ops.RestoreV2(
                    prefix=self._prefix,
                    tensor_names=keys,
                    shape_and_slices=[""] * len(keys),
                    dtypes=[self._dtypes.get(key, tf.string) for key in keys],
                )
        except _SIGNS_OF_DAMAGE as error:
            raise Damaged(f"its data cannot be read: {error.message}") from error
