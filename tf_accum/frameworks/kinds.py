"""Tells the objects of Keras 3 from those of Keras 2, which is never imported for the purpose."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras

from tf_accum.internals import tapes

F = TypeVar("F", bound=Callable[..., Any])
LAYER, LOSS, METRIC, MODEL = "layers.Layer", "losses.Loss", "metrics.Metric", "Model"


def is_a(thing: Any, *names: str) -> bool:
    """Whether it is of a class that has one of these names, such as `LAYER`, in either Keras."""
    packages = filter(None, [keras, sys.modules.get("tf_keras")])
    return any(isinstance(thing, operator.attrgetter(*names)(each)) for each in packages)


def is_keras2(thing: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(thing).__mro__)


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own."""
    return getattr(thing, "__module__", "").split(".")[0] in ("keras", "tf_keras")


def for_either(function: F) -> F:
    """Given one of the Keras 3 adapter's functions, has its namesake serve Keras 2's objects."""
    module = function.__module__.replace(".keras3.", ".keras2.")

    @tapes.hide_from_autograph
    @functools.wraps(function)
    def dispatch(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_keras2(owner):
            return function(owner, *args, **kwargs)
        return getattr(importlib.import_module(module), function.__name__)(owner, *args, **kwargs)

    return cast(F, dispatch)
