"""What traced code leaves on its layer, loss or metric, such as `add_loss` terms or a count."""

import contextlib
import numbers
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.frameworks import kinds, models, stock

_TENSORS = tf.Tensor, tf.RaggedTensor, tf.SparseTensor
_SCALARS = numbers.Number, np.generic, str, bytes, tf.DType, type(None)
_DATA = *_TENSORS, *_SCALARS, np.ndarray, tf.TensorShape
_OVERRIDDEN = "call", "update_state", stock.METRIC_FUNCTION
# One entry for each `sharing_generators` that is open. The generators are the whole process's.
_sharers: list[None] = []
_VARIABLES = keras.Variable, tf.Variable, keras.random.SeedGenerator


class Attributes:
    """Those of some owners, as they were before their code ran."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self._owners: dict[int, Any] = {}
        self._before: dict[tuple[int, str], tuple[Any, Any]] = {}
        # The keys of the lists that `add_loss` appends to.
        self._losses: set[tuple[int, str]] = set()
        for layer in layers:
            self.note(layer)

    def note(self, owner: Any) -> None:
        """Call it before the owner's code runs. What a layer's `build` sets is no change."""
        is_layer = kinds.is_a(owner, kinds.LAYER)
        if id(owner) in self._owners or (is_layer and not owner.built):
            return
        holder = owner
        if is_layer:
            holder, name = models.holder_of_added_losses(owner)
            self._losses.add((id(holder), name))
        for each in (owner, holder):
            self._owners[id(each)] = each
            for name, value in self._entries(each):
                self._before[id(each), name] = value, _contents(value)

    def tensors(self, graph: tf.Graph) -> list[tf.Tensor]:
        return [tensor for *_, value in self._changes() for tensor in _tensors(value, graph)]

    def values(self) -> list[Any]:
        """The new ones."""
        return [value for *_, value in self._changes()]

    def replace(self, graph: tf.Graph, replacement: Callable[[tf.Tensor], Any]) -> None:
        for owner, name, value in self._changes():
            vars(owner)[name] = substituted(value, graph, replacement)

    def restore(self, graph: tf.Graph | None) -> None:
        """Undoes a trace that will not run, or an eager run. What it has built stays."""
        built = {key for key, owner in self._owners.items() if self._has_built(owner)}
        for owner, name, value in self._changes():
            if id(owner) in built and not _tensors(value, graph):
                continue
            if (id(owner), name) in self._before:
                vars(owner)[name] = _refilled(*self._before[id(owner), name])
            else:
                del vars(owner)[name]

    def _changes(self) -> list[tuple[Any, str, Any]]:
        return [(x, *change) for x in self._owners.values() for change in self._changes_of(x)]

    def _changes_of(self, owner: Any) -> Iterator[tuple[str, Any]]:
        for name, value in self._entries(owner):
            before = self._before.get((id(owner), name))
            if before is None or not _is_same(value, *before):
                yield name, value

    def _entries(self, owner: Any) -> list[tuple[str, Any]]:
        def is_users(name: str) -> bool:
            is_kept = kinds.is_stock(owner) or models.is_bookkeeping(owner, name)
            return not (is_kept or name in _OVERRIDDEN)

        entries = vars(owner).items()
        return [x for x in entries if (id(owner), x[0]) in self._losses or is_users(x[0])]

    def _has_built(self, owner: Any) -> bool:
        """Whether it has made variables on its first call, as some metrics do."""
        found = (leaf for _, value in self._changes_of(owner) for leaf in leaves(value))
        return any(map(_holds_variables, found))


def foreign_type(value: Any) -> type | None:
    """That of any part of a nest which may hold tensors that `substituted` cannot reach."""
    unknown = (x for x in leaves(value) if not (isinstance(x, _DATA) or _holds_variables(x)))
    return next(map(type, unknown), None)


def _holds_variables(leaf: Any) -> bool:
    return isinstance(leaf, _VARIABLES) or kinds.is_a(leaf, kinds.LAYER, kinds.METRIC)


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
    """A copy of a list or dict, and of those in it; or None."""
    if isinstance(value, dict):
        return {key: (each, _contents(each)) for key, each in value.items()}
    return [(each, _contents(each)) for each in value] if isinstance(value, list) else None


def _refilled(value: Any, contents: Any) -> Any:
    if isinstance(contents, list):
        value[:] = [_refilled(*each) for each in contents]
    elif contents is not None:
        value.clear()
        value.update({key: _refilled(*each) for key, each in contents.items()})
    return value


def _is_same(value: Any, before: Any, contents: Any) -> bool:
    if contents is None:
        is_scalar = isinstance(value, _SCALARS) and type(value) is type(before)
        return value is before or (is_scalar and value == before)
    if value is not before or len(value) != len(contents):
        return False
    keys = contents if isinstance(contents, dict) else range(len(contents))
    is_complete = isinstance(contents, list) or all(key in value for key in keys)
    return is_complete and all(_is_same(value[key], *contents[key]) for key in keys)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def _tensors(value: Any, graph: tf.Graph | None) -> list[tf.Tensor]:
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, _TENSORS)]
    return [x for x in tf.nest.flatten(tensors, expand_composites=True) if _is_of(x, graph)]


def _is_of(leaf: Any, graph: tf.Graph | None) -> bool:
    return tf.is_symbolic_tensor(leaf) and leaf.graph is graph


def python_generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's, from which traced code may draw seeds."""
    return random.getstate(), np.random.get_state()


def set_python_generators(states: tuple[Any, Any]) -> None:
    if not _sharers:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def sharing_generators() -> Iterator[None]:
    """Meanwhile they are not set back, since another thread would then draw its numbers twice."""
    _sharers.append(None)
    try:
        yield
    finally:
        _sharers.pop()
