"""What is known of Keras's own layers, losses and metrics."""

from typing import Any

import keras

from tf_accum.frameworks import kinds, models

# Row-wise, but through loops, ragged tensors or ops that move the rows about.
_OPAQUE = frozenset(
    [
        "CTC",
        "CategoryEncoding",
        "Conv1D",
        "Conv2D",
        "Conv3D",
        "ConvLSTM1D",
        "ConvLSTM2D",
        "ConvLSTM3D",
        "DepthwiseConv1D",
        "DepthwiseConv2D",
        "Discretization",
        "GRU",
        "HashedCrossing",
        "Hashing",
        "IntegerLookup",
        "LSTM",
        "RNN",
        "SeparableConv1D",
        "SeparableConv2D",
        "SimpleRNN",
        "StringLookup",
    ]
)
# The attribute in which a metric that wraps a function keeps that.
METRIC_FUNCTION = "_fn"
_ACTIVATIONS = ("activation", "recurrent_activation")


def function_of(thing: Any) -> Any:
    """The function that a `Lambda` layer, or a loss or metric made from one, wraps; or None."""
    if kinds.is_a(thing, "layers.Lambda"):
        return thing.function
    return getattr(thing, METRIC_FUNCTION if kinds.is_a(thing, kinds.METRIC) else "fn", None)


def is_opaque_row_wise(thing: Any) -> bool:
    """Whether it is one of Keras's that keeps rows apart, though its ops may not show it."""
    if not kinds.is_stock(type(thing)) or getattr(thing, "stateful", False):
        return False
    if kinds.is_a(thing, "layers.TextVectorization"):
        config = thing.get_config()
        has_width = config["output_mode"] != "int" or config["output_sequence_length"]
        return bool(has_width) and not any(callable(config[k]) for k in ("split", "standardize"))
    parts = models.layers_of(thing) if kinds.is_a(thing, kinds.LAYER) else []
    functions = [getattr(part, key, None) for part in parts for key in _ACTIVATIONS]
    if not all(kinds.is_stock(each) for each in [*parts, *functions] if each is not None):
        return False
    return type(thing).__name__ in _OPAQUE


def adds_up(metric: Any, predicted: Any) -> bool:
    """Whether it is one of Keras's whose state is a sum over the rows. `top_k` may rank them."""
    ranks_rows = getattr(metric, "top_k", None) and len(predicted.shape) < 2
    return kinds.is_stock(metric) and not ranks_rows


def is_sum_over_rows(regulariser: Any) -> bool:
    own = keras.regularizers
    return type(regulariser) in (own.L1, own.L2, own.L1L2)
