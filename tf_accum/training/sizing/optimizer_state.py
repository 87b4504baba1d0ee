"""Refuses an optimizer whose state cannot fit, before making it would get the process killed."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import optimizers
from tf_accum.memory import in_words
from tf_accum.runtime.meters import meter_for
from tf_accum.training.sizing.refusals import bytes_of, exhausted

# Of the weights. No stock optimizer has more, even with averaging and accumulation of its own.
_MOST_COPIES = 8
# A smaller state, such as a few counters, is not to blame. The step's forecast says what is.
_LEAST_COPIES = 1 / 2


def check_room_for_state(
    optimizer: Any, variables: Sequence[Any], strategy: tf.distribute.Strategy | None
) -> None:
    """For a Keras 3 optimizer that is about to be built for the variables."""
    with tf.init_scope():
        free, whose = meter_for(strategy or tf.distribute.get_strategy()).free()
        weights = bytes_of(variables)
        state = _state_bytes(optimizer, variables) if free < _MOST_COPIES * weights else 0
    if state > max(free, _LEAST_COPIES * weights):
        raise exhausted(
            "The model does not fit with any batch, because of the optimizer: its state alone "
            f"needs {in_words(state)}, for {in_words(weights)} of trainable weights, and {whose} "
            f"has {in_words(max(free, 0))} free. Use an optimizer with less state, freeze layers, "
            "or use LoRA. No weight has moved."
        )


def _state_bytes(optimizer: Any, variables: Sequence[Any]) -> int:
    """Builds a copy in a graph that never runs, which allocates nothing. 0 if it has no copy."""
    try:
        config = optimizer.get_config()
        with tf.Graph().as_default():
            copy = type(optimizer).from_config(config)
            copy.build([keras.Variable("zeros", x.shape, x.dtype) for x in variables])
            return bytes_of(optimizers.variables_of(copy))
    except Exception:  # An optimizer can train though it cannot be rebuilt from its config.
        return 0
