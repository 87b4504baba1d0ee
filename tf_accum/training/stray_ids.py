"""Ids that are outside their embedding table, which plain Keras tolerates under XLA and on a GPU.

There the lookup gives the nearest row or zeros, and the update passes over that slice of the
gradient. A window would refuse it. On a CPU without XLA the lookup itself fails, as under Keras.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import devices, gradients, replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.internals import graphs
from tf_accum.windows.window import Gradient


class StrayIds:
    """Takes them out of one optimizer's gradients, and warns once for each table.

    Attributes:
        is_compiled: Whether XLA compiles the step that gives the gradients.
    """

    def __init__(self) -> None:
        self.is_compiled = False
        # How many have been seen: by the replica, and the table's name and rows.
        self._counts: dict[tuple[int, str, int], tf.Variable] = {}
        self._told: set[str] = set()

    def removed(self, grads: Sequence[Gradient], variables: Sequence[Any]) -> list[Gradient]:
        """A stray slice becomes zeros for a row that is in use anyway, so no shape changes."""
        grads = list(grads)
        for i, is_stray in self._find(grads, variables).items():
            with devices.on_host():
                count = tf.math.count_nonzero(is_stray)
                has_any = count > 0
            grads[i] = _zeroed(grads[i], is_stray, has_any, len(variables[i].shape))
            self._count(variables[i]).assign_add(count, read_value=False)
        if tf.executing_eagerly():
            self.warn()
        return grads

    def clipped(
        self, grads: Sequence[Gradient], variables: Sequence[Any], limit: Any, *, together: bool
    ) -> list[Gradient]:
        """Clips by a norm that counts stray slices, if there are any, before they are removed.

        The optimizer's own clipping then has nothing left to do.

        Args:
            limit: The largest norm, in the gradients' units.
            together: Whether it is for all gradients, and not for each.
        """
        grads, strays = list(grads), self._find(grads, variables)
        groups = [range(len(grads))] if together and strays else [[i] for i in strays]
        for group in groups:
            norm = tf.sqrt(gradients.squared_norm([grads[i] for i in group]))
            has_strays = tf.reduce_any([tf.reduce_any(strays[i]) for i in group if i in strays])
            factor = tf.where(has_strays & (norm > limit), limit / norm, 1)
            for i in group:
                grads[i] = None if grads[i] is None else gradients.scaled(grads[i], factor)
        return grads

    def warn(self) -> None:
        """Eagerly: reports what graphs have counted."""
        for (_, name, rows), count in self._counts.items():
            if name not in self._told and count.numpy():
                self._told.add(name)
                warnings.warn(
                    f"The table {name!r} has {rows:,} rows, and was given an id outside them. As "
                    "under plain Keras, that lookup gave another row or zeros, and trained "
                    "nothing. Make the table larger, or correct the ids.",
                    stacklevel=3,
                )

    def _find(self, grads: Sequence[Gradient], variables: Sequence[Any]) -> dict[int, tf.Tensor]:
        """For each sparse gradient that may have stray slices, which those are."""
        ids = {
            i: grad.indices
            for i, grad in enumerate(grads)
            if isinstance(grad, tf.IndexedSlices)
            and (self.is_compiled or graphs.under_xla() or _is_on_gpu(variables[i]))
        }
        with devices.on_host():  # The window needs the ids there anyway.
            return {
                i: (own < 0) | (tf.cast(own, tf.int64) >= variables[i].shape[0])
                for i, own in ids.items()
            }

    def _count(self, variable: Any) -> tf.Variable:
        key = replicas.local_index(), optimizers.name_of(variable), variable.shape[0]
        if key not in self._counts:
            with tf.init_scope():
                self._counts[key] = graphs.local_variable(0, tf.int64)
        return self._counts[key]


def _zeroed(grad: Any, is_stray: tf.Tensor, has_any: tf.Tensor, rank: int) -> tf.IndexedSlices:
    def zeroed() -> tf.Tensor:
        spread = tf.reshape(is_stray, [-1] + [1] * (rank - 1))
        return tf.where(spread, tf.zeros([], grad.dtype), grad.values)

    # As a rule there are none, and the slices need not be copied.
    values = tf.cond(has_any, zeroed, lambda: grad.values)
    with devices.on_host():
        in_use = tf.reduce_max(tf.where(is_stray, tf.zeros_like(grad.indices), grad.indices))
        ids = tf.where(is_stray, in_use, grad.indices)
    return tf.IndexedSlices(values, ids, grad.dense_shape)


def _is_on_gpu(variable: Any) -> bool:
    device = optimizers.backend_variable(variable).device
    return tf.DeviceSpec.from_string(device).device_type == "GPU"
