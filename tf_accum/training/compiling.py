"""Chooses the steps that the compiler takes, and traces them as plain Keras would."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum import replicas
from tf_accum.blocks.splitter import Splitter
from tf_accum.frameworks import models
from tf_accum.internals import graphs, tapes
from tf_accum.plans.compiled import CompiledStep, Deferred, TracedStep
from tf_accum.saved_tensors.layers import has_hooks


def can_compile(model: keras.Model) -> bool:
    """The emitted ops are for a `tf.function`, and no tape or observer of ops would see them."""
    is_seen = tapes.any_tape_active() or tapes.op_observers() or has_hooks(model)
    is_traced = not tf.executing_eagerly() and tf.inside_function()
    return is_traced and not (is_seen or graphs.under_xla())


def compile_step(
    model: keras.Model,
    step: Callable[[Deferred, Any], Any],
    data: Any,
    splitter: Splitter,
    *,
    for_xla: bool,
) -> CompiledStep | None:
    """Returns None for a step whose layers are better split call by call."""
    generators = _python_generators()
    try:
        with splitter.splittable():
            compiled = CompiledStep(TracedStep(model, step, data, for_xla=for_xla), splitter)
    except Exception:
        if replicas.count() == 1:
            raise
        compiled = None  # It may have used the result of a `merge_call`.
    if compiled is None or compiled.leaves_layers_whole:
        _set_python_generators(generators)
        return None
    return compiled


def warn_if_futile(compiled: CompiledStep, told: set[str]) -> None:
    if compiled.findings.is_futile and (cause := str(compiled.findings.held[0])) not in told:
        told.add(cause)
        warnings.warn(
            f"Splitting saves little memory, because {cause}, and so that op gets the whole batch. "
            "The result is exact. If the code does work row by row, declare it with "
            "tf_accum.row_wise.",
            stacklevel=2,
        )


@contextlib.contextmanager
def rehearsing(model: keras.Model) -> Iterator[None]:
    """Around a trace that plain Keras would not make. One that builds layers has drawn their seeds."""
    generators = _python_generators()
    is_built = all(layer.built for layer in models.layers_of(model))
    yield
    if is_built:
        _set_python_generators(generators)


def _python_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_python_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
