"""Keras finds a tensor's mask and logits through the tensor. So a trace must carry them along."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks import models


def is_composite(part: Any) -> bool:
    return isinstance(part, tf.RaggedTensor | tf.SparseTensor)


def tensors_in(result: Any, graph: tf.Graph) -> list[tf.Tensor]:
    """The graph's tensors in a nest, with their masks and logits."""
    leaves = [x for x in tf.nest.flatten(result) if isinstance(x, tf.Tensor) or is_composite(x)]
    leaves += [note for leaf in leaves for note in models.notes_of(leaf) if note is not None]
    flat = tf.nest.flatten(leaves, expand_composites=True)
    return list({x.name: x for x in flat if tf.is_symbolic_tensor(x) and x.graph is graph}.values())


class Arguments:
    """Those of one call.

    Attributes:
        parts: The tensors among them that may have rows, with their masks and logits.
    """

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._given = args, kwargs
        leaves = tf.nest.flatten([args, kwargs])
        tensors = [each for each in leaves if isinstance(each, tf.Tensor) or is_composite(each)]
        tensors += [note for each in tensors for note in models.notes_of(each) if note is not None]
        self.parts = list({id(each): each for each in tensors if each.shape.rank}.values())

    def call(self, fn: Callable[..., Any], stand_ins: Sequence[Any]) -> Any:
        """With a stand-in for each part."""
        own = dict(zip(map(id, self.parts), stand_ins, strict=True))
        for part in self.parts:
            models.set_notes(own[id(part)], *(own.get(id(x), x) for x in models.notes_of(part)))
        args, kwargs = keras.tree.map_structure(lambda each: own.get(id(each), each), self._given)
        return fn(*args, **kwargs)
