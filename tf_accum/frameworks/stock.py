"""What is known of Keras's own layers, losses, metrics and regularisers."""

from typing import Any

import keras

from tf_accum.frameworks import kinds

# The attribute in which a metric that wraps a function keeps that.
METRIC_FUNCTION = "_fn"


def function_of(thing: Any) -> Any:
    """The function that a `Lambda` layer, or a loss or metric made from one, wraps; or None."""
    if kinds.is_a(thing, "layers.Lambda"):
        return thing.function
    return getattr(thing, METRIC_FUNCTION if kinds.is_a(thing, kinds.METRIC) else "fn", None)


def is_sum_over_rows(regulariser: Any) -> bool:
    own = keras.regularizers
    return type(regulariser) in (own.L1, own.L2, own.L1L2)
