"""Makes a whole tensor from what each tile gives, turn by turn."""

from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.compiler.emit.ops import shape_of
from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules.factor import Combine, Layout
from tf_accum.internals import graphs

_COMBINING = {
    Combine.MAX: tf.maximum,
    Combine.MIN: tf.minimum,
    Combine.ALL: tf.logical_and,
    Combine.ANY: tf.logical_or,
}
REDUCING = {
    Combine.SUM: tf.reduce_sum,
    Combine.MAX: tf.reduce_max,
    Combine.MIN: tf.reduce_min,
    Combine.ALL: tf.reduce_all,
    Combine.ANY: tf.reduce_any,
    Combine.SAME: lambda stacked, _: stacked[0],
}


def result_for(value: Value, layout: Layout) -> "Combiner":
    if isinstance(layout, int):
        return Joined(value, layout)
    if graphs.under_xla():
        return Stacked(value, layout)
    return {Combine.SUM: Summed, Combine.SAME: Combiner}.get(layout, Extreme)(value, layout)


class Combiner:
    """This class keeps the last tile's value. A loop carries `state` from turn to turn."""

    def __init__(self, value: Value, layout: Any) -> None:
        self._value, self._layout = value, layout

    def begin(self, turns: Any) -> Any:
        return tf.zeros([], self._value.dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return part

    def end(self, state: Any) -> tf.Tensor:
        return state


class Summed(Combiner):
    """16-bit terms are added in float32."""

    def begin(self, turns: Any) -> Any:
        dtype = self._value.dtype
        return tf.zeros([], gradients.sum_dtype(dtype) if dtype.is_floating else dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state + tf.cast(part, state.dtype)

    def end(self, state: Any) -> tf.Tensor:
        return tf.cast(state, self._value.dtype)


class Extreme(Combiner):
    def begin(self, turns: Any) -> Any:
        dtype = self._value.dtype
        if dtype == tf.bool:
            return tf.constant(self._layout == Combine.ALL)
        least, most = (-float("inf"), float("inf")) if dtype.is_floating else (dtype.min, dtype.max)
        return tf.constant(least if self._layout == Combine.MAX else most, dtype)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return _COMBINING[self._layout](state, part)


class Stacked(Combiner):
    """A loop within XLA cannot change a shape, so this starts from the right one or from a list."""

    def begin(self, turns: Any) -> Any:
        shape = shape_of(self._value, None, None)
        self._adds = self._layout == Combine.SUM and shape.is_fully_defined()
        if self._adds:
            return tf.zeros(shape, Summed(self._value, self._layout).begin(turns).dtype)
        return tf.TensorArray(self._value.dtype, turns, element_shape=shape)

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state + tf.cast(part, state.dtype) if self._adds else state.write(turn, part)

    def end(self, state: Any) -> tf.Tensor:
        if self._adds:
            return tf.cast(state, self._value.dtype)
        return REDUCING[self._layout](state.stack(), 0)


class Joined(Combiner):
    def begin(self, turns: Any) -> Any:
        shape = shape_of(self._value, None, None).as_list()
        del shape[self._layout]
        return tf.TensorArray(
            self._value.dtype, turns, element_shape=[None, *shape], infer_shape=False
        )

    def add(self, state: Any, turn: tf.Tensor, part: tf.Tensor) -> Any:
        return state.write(turn, self._moved(part, self._layout, 0))

    def end(self, state: Any) -> tf.Tensor:
        return self._moved(state.concat(), 0, self._layout)

    def _moved(self, tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
        order = [axis for axis in range(len(self._value.dims)) if axis != source]
        order.insert(target, source)
        return tensor if source == target else tf.transpose(tensor, order)
