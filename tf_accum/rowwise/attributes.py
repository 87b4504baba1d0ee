"""What a layer's `call` leaves on the layer, such as `add_loss` terms, while it is traced."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import models


class Attributes:
    """Those of some layers, as they were when this was made."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self._layers = list(layers)
        self._built = {id(layer) for layer in self._layers if layer.built}
        self._before = {
            (id(layer), name): (value, _contents(value)) for layer, name, value in self._entries()
        }

    def tensors(self, graph: tf.Graph) -> list[tf.Tensor]:
        return [tensor for *_, value in self._entries() for tensor in _tensors(value, graph)]

    def replace(self, graph: tf.Graph, replacement: Callable[[tf.Tensor], Any]) -> None:
        for layer, name, value in self._entries():
            if _tensors(value, graph):
                vars(layer)[name] = substituted(value, graph, replacement)

    def with_new_numbers(self) -> list[keras.Layer]:
        """The layers that have changed a Python number of theirs."""
        return [layer for layer, name, value in self._entries() if self._moved(layer, name, value)]

    def restore(self, graph: tf.Graph) -> None:
        """Undoes a trace that will not run. What it has built stays."""
        for layer, name, value in self._entries():
            if not (_tensors(value, graph) or self._moved(layer, name, value)):
                continue
            if (id(layer), name) not in self._before:
                del vars(layer)[name]
                continue
            vars(layer)[name], contents = self._before[id(layer), name]
            if isinstance(contents, list):
                vars(layer)[name][:] = contents
            elif contents is not None:
                vars(layer)[name].clear()
                vars(layer)[name].update(contents)

    def _moved(self, layer: keras.Layer, name: str, value: Any) -> bool:
        if id(layer) not in self._built or type(value) not in (int, float):
            return False
        before = self._before.get((id(layer), name), [value])[0]
        return before is not value and type(before) in (int, float) and before != value

    def _entries(self) -> Iterator[tuple[keras.Layer, str, Any]]:
        for layer in self._layers:
            own, losses = not models.is_stock(layer), models.added_losses(layer)
            for name, value in list(vars(layer).items()):
                if own or value is losses:
                    yield layer, name, value


def substituted(value: Any, graph: tf.Graph, replacement: Callable[[tf.Tensor], Any]) -> Any:
    """Replaces the graph's tensors in a nest. Its lists and dicts are changed in place."""
    if not _tensors(value, graph):
        return value
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if _tensors(value[key], graph):
                value[key] = substituted(value[key], graph, replacement)
        return value
    return tf.nest.map_structure(
        lambda leaf: replacement(leaf) if _is_of(leaf, graph) else leaf,
        value,
        expand_composites=True,
    )


def _contents(value: Any) -> Any:
    if isinstance(value, list):
        return list(value)
    return dict(value) if isinstance(value, dict) else None


def _tensors(value: Any, graph: tf.Graph) -> list[tf.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part, graph)]
    if isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return [x for x in tf.nest.flatten(value, expand_composites=True) if _is_of(x, graph)]
    return []


def _is_of(leaf: Any, graph: tf.Graph) -> bool:
    return tf.is_symbolic_tensor(leaf) and leaf.graph is graph
