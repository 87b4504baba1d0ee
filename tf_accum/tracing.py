"""Traces a function whose result mixes tensors with Python objects."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum.compiler.trace.markers import tensors_in, with_tensors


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


def call_eagerly(fn: Callable[[Any], Any], data: Any, template: Any, handles: Sequence[Any]) -> Any:
    """In a graph: runs `fn(data)` as Python. Its result has the form of `template`.

    If it has another, that stands for zeros. `handles` are those of the variables that it may use,
    which the graph then reads and writes in the right order.
    """
    parts, like = tensors_in(data), tensors_in(template)

    def flat(*given: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(given)
        found = tensors_in(fn(with_tensors(data, lambda _: next(remaining))))
        return found if len(found) == len(like) else [tf.zeros([], each.dtype) for each in like]

    given = tf.py_function(flat, [*parts, *handles], [each.dtype for each in like])
    results = iter(given if like else ())
    return with_tensors(template, lambda own: tf.ensure_shape(next(results), own.shape))


def on_one_replica(
    strategy: tf.distribute.Strategy, fn: Callable[[Any], Any], specs: Any
) -> Exception | None:
    """Traces `fn` for one replica's batch, and runs nothing. Returns what it has raised."""
    errors: list[Exception | None] = []

    @tf.autograph.experimental.do_not_convert
    def in_replica(batch: Any) -> None:
        if not errors:  # Replicas are alike, and so is a second trace for new variables.
            errors.append(None)
            try:
                fn(batch)
            except Exception as error:
                # The outer trace must end well, to initialize what has been built.
                errors[0] = error

    def run(batch: Any) -> None:
        strategy.run(in_replica, (batch,))

    tf.function(run, autograph=False).get_concrete_function(specs)
    if isinstance(errors[0], tf.errors.ResourceExhaustedError):
        raise errors[0]  # Nothing has run, so it is about variables, and no size would help.
    return errors[0]


def stand_ins(specs: Any) -> Any:
    """Tensors that have these shapes and dtypes, and no values."""
    return Traced(lambda given: given, specs).template
