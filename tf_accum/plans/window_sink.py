"""Has a loop's gradients gather in the batch's window, and not in tensors that the loop carries."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients
from tf_accum.compiler.effects import UNKEPT
from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule.costs import size_of
from tf_accum.compiler.schedule.schedule import Loop, Schedule
from tf_accum.plans import buckets
from tf_accum.windows.window import Gradient, MicroBatch, kinds_of


class WindowSink:
    """The window has a place for each variable, and any sum of that shape can gather there.

    Attributes:
        values: Those that it takes over: a sum for each dense place, two for each sparse one.
    """

    def __init__(self, windows: Any, loop: Loop, places: dict[int, Sequence[Value]]) -> None:
        self.loop, self.values = loop, [value for own in places.values() for value in own]
        self._windows, self._places = windows, places
        self._window = windows.batch_window()
        self._kinds: list[int] = []

    @classmethod
    def of(cls, windows: Any, schedule: Schedule, slices: dict[int, list[Value]]) -> Any:
        """For the loop that has the most to gather, if any has.

        Args:
            slices: By a variable's place, the values and ids of a gradient that may be merged.
        """
        specs = windows.variables.specs
        options = {loop: _places_for(loop, schedule, specs, slices) for loop in schedule.loops}
        sizes = {x: sum(size_of(own[0]) for own in found.values()) for x, found in options.items()}
        loop = max(sizes, key=sizes.__getitem__, default=None)
        return cls(windows, loop, options[loop]) if loop and options[loop] else None

    def begin(self) -> None:
        """A batch that failed has left some of its tiles there."""
        with tf.name_scope(UNKEPT):
            self._window.reset()

    def add(self, parts: Sequence[tf.Tensor], turns: Any) -> None:
        specs, remaining = self._window.spec.tensors, iter(parts)
        grads: list[Gradient] = [None] * len(specs)
        for i, own in self._places.items():
            grads[i] = tf.cast(next(remaining), specs[i].dtype)
            if len(own) > 1:
                shape = tf.constant(specs[i].shape.as_list(), tf.int64)
                grads[i] = tf.IndexedSlices(grads[i], next(remaining), shape)
        grads = self._windows.without_strays(grads)
        self._kinds = kinds_of(grads)
        # The window takes a mean.
        scale = float(turns) if isinstance(turns, int) else tf.cast(turns, tf.float64)
        with tf.name_scope(UNKEPT):
            buckets.add(self._window, MicroBatch(grads, 1.0, scale), grads)

    def end(self) -> list[tf.Tensor]:
        with tf.name_scope(UNKEPT):
            grads = self._window.take(self._kinds, None, 0.0).grads
        results = []
        for i, own in self._places.items():
            results.append(tf.cast(gradients.values_of(grads[i]), own[0].dtype))
            results += [tf.cast(grads[i].indices, ids.dtype) for ids in own[1:]]
        return results


def _places_for(
    loop: Loop, schedule: Schedule, specs: Sequence[tf.TensorSpec], slices: dict[int, list[Value]]
) -> dict[int, Sequence[Value]]:
    if loop.is_small:
        return {}
    layout_of, exits = schedule.tiling.layout_of, set(loop.exits)
    places: dict[int, Sequence[Value]] = {
        i: own
        for i, own in slices.items()
        if all(x in exits and layout_of(x) == 0 and len(x.users) == 1 for x in own)
    }
    free: dict[tuple[Any, ...], list[int]] = {}
    for i, spec in reversed(list(enumerate(specs))):
        if i not in places and spec.dtype == gradients.sum_dtype(spec.dtype):
            free.setdefault((spec.dtype, *spec.shape), []).append(i)
    for value in loop.exits:
        if layout_of(value) == Combine.SUM and value.dtype.is_floating and value.dims:
            if alike := free.get((gradients.sum_dtype(value.dtype), *value.dims)):
                places[alike.pop()] = [value]
    return places
