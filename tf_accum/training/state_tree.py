"""A half-filled window in `get_state_tree`, among the optimizer's variables.

Keras passes over entries there that it does not know, so a plain model takes the same tree.
"""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import replicas
from tf_accum.overrides import override
from tf_accum.registry import declared
from tf_accum.training.exactness import InexactWarning
from tf_accum.training.step import TrainStep
from tf_accum.windows import stored

_OPTIMIZER = "optimizer_variables"
_WINDOW = "tf_accum_window"


def serve(step: TrainStep) -> None:
    model = step.model

    def get_state_tree(original: Any, value_format: str = "backend_tensor") -> Any:
        tree = original(value_format)
        if not (step.accumulation and step.pending.count()):
            return tree
        if replicas.spans_processes(model.distribute_strategy):
            warnings.warn(
                "The state tree lacks the half-filled window, which is spread over the workers. "
                "Have them all call model.optimizer.flush() first, or save_weights.",
                InexactWarning,
                stacklevel=3,
            )
            return tree
        fields: dict[str, Any] = {}
        state: dict[str, Any] = {}
        model.optimizer.window.save_own_variables(fields)
        model.optimizer.component_state.save_own_variables(state)
        convert = np.asarray if value_format == "numpy_array" else tf.convert_to_tensor
        # Some libraries that store trees refuse an empty array.
        own = {name: value for name, value in fields.items() if value.size}
        own |= {declared.NAME: state} if state else {}
        tree[_OPTIMIZER][_WINDOW] = tf.nest.map_structure(convert, own)
        return tree

    def set_state_tree(original: Any, state_tree: Any) -> None:
        if not (step.accumulation and _OPTIMIZER in state_tree):
            return original(state_tree)
        fields = dict(state_tree[_OPTIMIZER].get(_WINDOW, {}))
        state = fields.pop(declared.NAME, {})
        if fields:
            empty = {name: np.zeros(0, d.as_numpy_dtype) for name, d in stored.FIELDS.items()}
            fields = empty | fields
        if len(fields.get("dtypes", ())) == len(model.trainable_weights):
            # As when a file is loaded, the run is to be resumed, and so needs its slots.
            model.optimizer.build(model.trainable_weights)
        model.optimizer.window.load_own_variables(fields)
        model.optimizer.component_state.load_own_variables(state)
        return original(state_tree)

    override(model, "get_state_tree", get_state_tree)
    override(model, "set_state_tree", set_state_tree)
