"""Chooses the steps that are compiled as a whole."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.trace.owners import STEP
from tf_accum.frameworks import models
from tf_accum.frameworks.calls import attributes
from tf_accum.internals import tapes
from tf_accum.plans.compiled import CompiledStep
from tf_accum.saved_tensors.layers import has_hooks
from tf_accum.sources import survey


def obstacle_to(model: keras.Model, name: str) -> Cause | None:
    """What is known to speak against it before a trace."""
    if tf.executing_eagerly() and (method := survey.own_method(model, name)):
        return Cause(f"the model's own {method}", "runs eagerly")
    if not (tf.executing_eagerly() or tf.inside_function()):
        return Cause(STEP, "is in a graph of TensorFlow 1")
    if tapes.any_tape_active() or tapes.op_observers():
        return Cause(STEP, "runs under a tape")
    return Cause("the model", "has saved-tensor hooks") if has_hooks(model) else None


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
    generators = attributes.python_generators()
    is_built = all(layer.built for layer in models.layers_of(model))
    yield
    if is_built:
        attributes.set_python_generators(generators)
