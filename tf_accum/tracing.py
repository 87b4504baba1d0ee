"""Traces a function whose result mixes tensors with Python objects."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Traced:
    """A graph of `fn`, for use within the graph that is being traced.

    Attributes:
        template: What `fn` returned. Its tensors give only shapes and dtypes.
    """

    def __init__(self, fn: Callable[..., Any], *args: Any, jit_compile: bool = False) -> None:
        """`args` are nests of tensors or specs."""
        self._jit_compile = jit_compile

        def flat(*inner: Any) -> list[tf.Tensor]:
            self.template = fn(*inner)
            leaves = tf.nest.flatten(self.template, expand_composites=True)
            return [leaf for leaf in leaves if self._is_output(leaf)]

        traced = tf.function(flat, autograph=False, jit_compile=jit_compile)
        self._graph = traced.get_concrete_function(*args)

    def _is_output(self, leaf: Any) -> bool:
        if not tf.is_tensor(leaf):
            return False
        # XLA cannot return text, but constant text need not pass through it.
        is_text = self._jit_compile and leaf.dtype == tf.string
        return not is_text or tf.get_static_value(leaf) is None

    def __call__(self, *args: Any) -> Any:
        outputs = iter(self._graph(*args))

        def filled(leaf: Any) -> Any:
            if self._is_output(leaf):
                return next(outputs)
            return tf.constant(tf.get_static_value(leaf)) if tf.is_tensor(leaf) else leaf

        return tf.nest.map_structure(filled, self.template, expand_composites=True)


def call(fn: Callable[[Any], Any], data: Any, *, jit_compile: bool) -> Any:
    return Traced(fn, data, jit_compile=True)(data) if jit_compile else fn(data)


def stand_ins(specs: Any) -> Any:
    """Tensors that have these shapes and dtypes, and no values."""
    return Traced(lambda given: given, specs).template
