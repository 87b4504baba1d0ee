"""The random generators that belong to no model, and the draws that no checkpoint can repeat."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_accum.frameworks.keras3 import models

# Ops that keep their random state in the kernel, where no checkpoint reaches it.
_UNSAVED_OPS = {
    "Multinomial",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "TruncatedNormal",
}
KERAS = "keras_random"


def global_generators(*, makes_keras: bool) -> dict[str, Any]:
    """TensorFlow's and Keras's, for a checkpoint. Making the latter draws from Python's."""
    found = {}
    # With op determinism on, there is none until the user sets one.
    with contextlib.suppress(RuntimeError):
        found["tensorflow_random"] = tf.random.get_global_generator()
    if shared := models.global_seed_generator() if makes_keras else models.seed_generator_so_far():
        found[KERAS] = shared.state
    return found


def warn_of_unsaved_draws(functions: Iterable[Any]) -> None:
    """`functions` are concrete ones, their graphs, or None."""
    used = {op for each in filter(None, functions) for op in _ops_in(each)}
    if ops := sorted(used & _UNSAVED_OPS):
        warnings.warn(
            f"The model uses {', '.join(ops)}, whose state no checkpoint holds, so a resumed run "
            "will differ. Draw from a keras.random.SeedGenerator instead.",
            stacklevel=4,
        )


def _ops_in(function: Any) -> set[str]:
    graph = getattr(function, "graph", function).as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return {node.op for node in nodes}
