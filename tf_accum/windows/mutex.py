"""A lock that graphs take, as well as eager code."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs


class Mutex(tf.saved_model.experimental.TrackableResource):
    """Unlike `tf.CriticalSection`, it goes into a SavedModel, and no interrupt leaves it held."""

    def __init__(self, device: str) -> None:
        super().__init__(device=device)
        self._name = f"tf_accum_{uuid.uuid4().hex}"
        self.resource_handle  # noqa: B018 (made now, so that no graph owns it)

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.MutexV2(shared_name=self._name)

    def guard(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `fn`, to be run under the lock. XLA has no lock, so there it runs as it is."""
        trace = functools.partial(tf.function, autograph=False, reduce_retracing=True)
        body = trace(lambda *args: (fn(*args), tf.constant(0)))

        @trace
        def locked(*args: Any) -> Any:
            # Waiting for an input while holding the lock could deadlock.
            inputs = tf.nest.flatten(args, expand_composites=True)
            with tf.control_dependencies([x for x in inputs if tf.is_symbolic_tensor(x)]):
                lock = tf.raw_ops.MutexLock(mutex=self.resource_handle)
            with tf.control_dependencies([lock]):
                result, done = body(*args)
            with tf.control_dependencies([done]):
                tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            return result

        return lambda *args: (fn if graphs.under_xla() else locked)(*args)
