"""Says where an op runs, in a program whose other ops run on a device such as a GPU.

TensorFlow puts every op that has a GPU kernel on the GPU, and copies its inputs there. So slicing
a batch would send all of it, and a slice's bounds would be computed there only to be fetched back,
after all the work that is queued. With only the host, or under XLA, nothing here has any effect.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum import replicas
from tf_accum.internals import graphs

HOST = "/device:CPU:0"


def is_apart() -> bool:
    """Whether ops run on another device than the host by default, and may be put elsewhere."""
    chosen = graphs.eager_device()
    if chosen.device_type is None:
        is_other = bool(tf.config.list_logical_devices("GPU"))
    else:
        is_other = chosen.device_type != "CPU" or bool(chosen.device_index)
    return is_other and not graphs.under_xla()


def may_have_batch_on_host() -> bool:
    """Replicas that have shares of their own get them on their devices."""
    return is_apart() and (replicas.act_as_one() or not tf.distribute.has_strategy())


def on_host() -> contextlib.AbstractContextManager[Any]:
    """For numbers that an op reads in host memory, such as a shape or a micro-batch's weight.

    Sums, products and comparisons of int32 stay there by themselves. Casts and `tf.where` do not.
    """
    return tf.device(HOST) if is_apart() else contextlib.nullcontext()


def beside(tensor: tf.Tensor, fn: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Returns `fn(tensor)`, computed where `tensor` is, so that only the result is copied.

    A trace cannot tell where that will be. So each op of `fn` must have a GPU kernel, and none may
    name a device.
    """
    if not may_have_batch_on_host() or tensor.dtype in (tf.string, tf.variant):
        return fn(tensor)
    if tf.executing_eagerly():
        with tf.device(tensor.device):
            return fn(tensor)

    # Colocation goes by an op's name. A loop renames what it captures, but this argument keeps
    # its name, and TensorFlow ties it to the caller's tensor when it inlines the call.
    def colocated(whole: tf.Tensor) -> tf.Tensor:
        with whole.graph.colocate_with(whole):
            return fn(whole)

    function = tf.function(colocated, autograph=False)
    with tf.device(None):
        return function.get_concrete_function(tf.TensorSpec(tensor.shape, tensor.dtype))(tensor)


def shape_of(tensor: Any, dtype: tf.DType = tf.int32) -> tf.Tensor:
    """`tf.shape`, which in a nested function would copy the tensor to the device."""
    if not isinstance(tensor, tf.Tensor):
        return tf.shape(tensor, dtype)
    if tensor.shape.is_fully_defined():
        return tf.constant(tensor.shape.as_list(), dtype)
    return beside(tensor, lambda whole: tf.shape(whole, dtype))
