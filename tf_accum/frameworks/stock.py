"""The functions within Keras's own layers, losses and metrics."""

from typing import Any

from tf_accum.frameworks import kinds

# The attribute in which a metric that wraps a function keeps that.
METRIC_FUNCTION = "_fn"


def function_of(thing: Any) -> Any:
    """The function that a `Lambda` layer, or a loss or metric made from one, wraps; or None."""
    if kinds.is_a(thing, "layers.Lambda"):
        return thing.function
    return getattr(thing, METRIC_FUNCTION if kinds.is_a(thing, kinds.METRIC) else "fn", None)
