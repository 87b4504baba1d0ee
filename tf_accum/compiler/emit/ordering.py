"""Holds ops back, so that a graph frees and restores activations when it pays to.

Left alone, the runtime packs late, unpacks at once and puts off weight gradients, and each of
these keeps every activation alive together.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_accum.internals import graphs, tapes


def _fits_barrier(tensor: tf.Tensor) -> bool:
    # XLA needs shapes and axes as constants, which they cease to be behind a barrier.
    may_be_shape = tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank in (0, 1)
    return not may_be_shape and tensor.dtype not in (tf.resource, tf.variant, tf.string)


def wait(
    tensors: Sequence[tf.Tensor], others: Sequence[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Makes `tensors` available only once all of them and all `others` have been computed.

    Returns:
        What to use from now on in place of `tensors`, and in place of `others`.
    """
    if tf.executing_eagerly():
        return list(tensors), list(others)
    if graphs.under_xla():
        return _wait_in_xla(tensors, others)
    held = []
    with tf.control_dependencies([*tensors, *others]):
        for tensor in tensors:
            # On its own device, or a tensor in host memory would be fetched ahead of the wait.
            with tf.device(tensor.device):
                held.append(tf.identity(tensor))
    return held, list(others)


def _wait_in_xla(
    tensors: Sequence[tf.Tensor], others: Sequence[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    # XLA ignores control dependencies, and would cancel a cast against the cast back.
    values = [*tensors, *others]
    positions = [index for index, value in enumerate(values) if _fits_barrier(value)]
    if positions:
        held = tapes.optimization_barrier([values[index] for index in positions])
        tapes.set_graph_gradient(
            held[0].op,
            lambda _, *gradients: [
                gradient if index < len(tensors) else None
                for index, gradient in zip(positions, gradients, strict=True)
            ],
        )
        for index, value in zip(positions, held, strict=True):
            value.set_shape(values[index].shape)
            values[index] = value
    return values[: len(tensors)], values[len(tensors) :]
