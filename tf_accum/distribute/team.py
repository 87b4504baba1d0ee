"""The exchanges between replicas that compute one step together."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.distribute.peers import meeting_on_host
from tf_accum.internals import variables

_EXCHANGED = tf.float32, tf.float64, tf.int32, tf.int64


class Team:
    """Make it in a replica. All replicas must then make the same calls, in the same order.

    Attributes:
        index: This replica's place among all `count` of them.
        is_first_here: Whether it is the first of its process.
    """

    def __init__(self) -> None:
        self._strategy = tf.distribute.get_strategy()
        self._has_peers = replicas.spans_processes(self._strategy)
        self.index, self.count = replicas.index(), replicas.count()
        self.is_first_here = replicas.local_index() == 0

    def own_copy(self, captured: tf.Tensor) -> tf.Tensor:
        """Given the handle of a variable's first copy, this replica's. Other tensors stay."""
        if (variable := variables.holder_of(captured)) is None:
            return captured
        copies = self._strategy.experimental_local_results(variable)
        if captured is not copies[0].handle:
            raise ValueError(
                f"global_batch=True cannot follow a step that writes to each copy of "
                f"{variable.name!r} by itself. If an optimizer does that, make it an attribute of "
                "the model."
            )
        return copies[replicas.local_index()].handle

    @staticmethod
    def is_copied(handle: tf.Tensor) -> bool:
        """Whether each replica has a copy of the resource, and all are to hold the same."""
        return variables.holder_of(handle) is not None and not Team.is_summed(handle)

    @staticmethod
    def is_summed(handle: tf.Tensor) -> bool:
        """Whether its copies are added up when it is read, as a metric's are."""
        variable = variables.holder_of(handle)
        on_read = variable is not None and variable.synchronization.name == "ON_READ"
        return on_read and variable.aggregation == tf.VariableAggregation.SUM

    def add_up(self, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """For tensors of one dtype, which is float32 or float64."""
        with self._in_step(terms):
            return list(tf.distribute.get_replica_context().all_reduce("SUM", list(terms)))

    def join(self, part: tf.Tensor, axis: int) -> tf.Tensor:
        if not self._has_peers:
            return tf.concat(replicas.local_values(part), axis)
        if part.dtype == tf.string:
            lengths = self.join(tf.strings.length(part), axis)
            width = tf.maximum(tf.reduce_max(lengths), 1)
            codes = self.join(tf.io.decode_raw(part, tf.uint8, fixed_length=width), axis)
            letters = tf.gather([bytes([code]) for code in range(256)], tf.cast(codes, tf.int32))
            return tf.strings.substr(tf.strings.reduce_join(letters, -1), 0 * lengths, lengths)
        if part.dtype.is_complex:
            return tf.bitcast(self.join(tf.bitcast(part, part.dtype.real_dtype), axis), part.dtype)
        if part.dtype not in _EXCHANGED:
            wide = tf.float32 if part.dtype.is_floating else tf.int64
            return tf.cast(self.join(tf.cast(part, wide), axis), part.dtype)
        with self._in_step([part]):
            return tf.distribute.get_replica_context().all_gather(tf.identity(part), axis)

    def from_first(self, own: Any, spec: tf.TensorSpec) -> tf.Tensor:
        """The first replica's tensor. The others may pass None."""
        if not self._has_peers:
            return replicas.local_values(own)[0]
        if not spec.dtype.is_numpy_compatible:
            raise ValueError(
                "On several workers, global_batch=True cannot share a loop or a branch that calls "
                "Python or TensorFlow's stateful generator. Draw from keras.random instead."
            )
        if self.index:
            own = tf.zeros([0], spec.dtype)
        shape = spec.shape
        if not shape.is_fully_defined():
            # A scalar's shape is empty, and no exchange may be.
            sizes = tf.zeros([0], tf.int32) if self.index else tf.pad(tf.shape(own), [[1, 0]])
            shape = self.join(sizes, 0)[1:]
        return tf.reshape(self.join(tf.reshape(own, [-1]), 0), shape)

    def _in_step(self, values: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[Any]:
        return tf.control_dependencies([meeting_on_host(values)] if self._has_peers else [])
