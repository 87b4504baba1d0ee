"""Tells tapes and graphs how to differentiate results that neither saw being made."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.gradients import is_differentiable
from tf_accum.internals import tapes

# Is given a gradient or None for each output, and whether each input wants one.
Backward = Callable[[list[Any], Sequence[bool]], list[Any]]


def tied(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Backward
) -> list[tf.Tensor]:
    """Returns copies of `outputs` whose gradient `backward` gives.

    `tf.custom_gradient` would pass zeros for an output that the loss ignores, and weight decay
    would then move what Keras leaves alone. So each output hangs on one knot by itself.
    """
    watched = [tapes.is_watched(each) for each in inputs]
    if not inputs or (tf.executing_eagerly() and not any(watched)):
        return list(outputs)
    arrived: dict[int, Any] = {}

    def from_knot(_: Any, wanted: Sequence[bool]) -> list[Any]:
        grads = [arrived.pop(i, None) for i in range(len(outputs))]
        return backward(grads, wanted)

    def from_output(place: int) -> Callable[[Any, Any], list[Any]]:
        def note(grad: Any, _: Any) -> list[Any]:
            arrived[place] = grad
            return [tf.zeros([])]

        return note

    knot = _tie(tf.zeros([]), inputs, from_knot, watched)
    return [
        _tie(output, [knot], from_output(i), [True]) if is_differentiable(output) else output
        for i, output in enumerate(outputs)
    ]


def _tie(
    value: tf.Tensor, inputs: Sequence[tf.Tensor], backward: Any, watched: Sequence[bool]
) -> tf.Tensor:
    with tapes.stop_recording():
        if tf.executing_eagerly():
            tie = tf.identity(value)
        else:
            # A vectorized copy, as for a Jacobian, loses this gradient, and takes `value`'s own.
            tie = tf.identity_n([value, *inputs])[0]
            every = [True] * len(inputs)
            tapes.set_graph_gradient(tie.op, lambda _, grad, *__: [None, *backward(grad, every)])
    tapes.record_on_tapes("MicroBatched", [tie], list(inputs), lambda g: backward(g, watched))
    return tie
