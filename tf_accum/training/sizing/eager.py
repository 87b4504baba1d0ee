"""What an eager step may change, which no graph shows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks import kinds, models, optimizers
from tf_accum.frameworks.calls.attributes import (
    Attributes,
    leaves,
    python_generators,
    set_python_generators,
)
from tf_accum.overrides import overriding
from tf_accum.runtime.journal import Journal

_CODE = kinds.LAYER, kinds.LOSS, kinds.METRIC
_HOLDERS = keras.random.SeedGenerator, tf.Module, tf.random.Generator


def variables_around(model: keras.Model) -> list[Any]:
    """Those that it holds, also through optimizers, and metrics that are not built yet."""
    held = [x for x in held_by(model) if isinstance(x, tf.Variable | keras.Variable)]
    return models.state_of(model) + held


def handles_of(model: keras.Model, variables: Sequence[Any]) -> list[tf.Tensor]:
    """On each replica of this process."""
    local = model.distribute_strategy.experimental_local_results
    with tf.init_scope():
        own = map(optimizers.backend_variable, variables)
        return [each.handle for variable in own for each in local(variable)]


@contextlib.contextmanager
def undoing(model: keras.Model, journal: Journal) -> Iterator[None]:
    """Puts back what a step that fails keeps in Python. What it builds stays."""
    attributes = Attributes([model, *(x for x in held_by(model) if kinds.is_a(x, *_CODE))])
    generators = [python_generators()]
    unbuilt = {id(layer): layer for layer in models.layers_of(model) if not layer.built}

    def create(make: Callable[..., Any], **options: Any) -> Any:
        variable = make(**options)
        journal.note_new(handles_of(model, [variable]))
        return variable

    def noting(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call, updated=())
        def noted(*args: Any, **kwargs: Any) -> Any:
            if not models.in_shape_inference() and unbuilt.pop(id(layer), None) is not None:
                attributes.note(layer)
                journal.note_new(handles_of(model, layer.variables))
                if layer is model:
                    generators[0] = python_generators()
            return call(*args, **kwargs)

        return noted

    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(tf.variable_creator_scope(create))
            for layer in unbuilt.values():
                stack.enter_context(overriding(layer, call=noting(layer, layer.call)))
            yield
    except BaseException:
        attributes.restore(None)
        set_python_generators(generators[0])
        raise


def held_by(model: keras.Model) -> list[Any]:
    """The values of its attributes, and of those of its layers, optimizers and the like."""
    found: dict[int, Any] = {}
    waiting = [model]
    while waiting:
        for each in leaves(vars(waiting.pop())):
            if id(each) not in found:
                found[id(each)] = each
                waiting += [each] * _is_holder(each)
    return list(found.values())


def _is_holder(thing: Any) -> bool:
    # Keras 2's optimizers have no one class.
    is_optimizer = callable(getattr(type(thing), "apply_gradients", None))
    return is_optimizer or isinstance(thing, _HOLDERS) or kinds.is_a(thing, *_CODE)
