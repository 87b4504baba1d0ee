"""Stores the state that components declare. docs/checkpoints.md describes the format."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_accum.formats import check_version
from tf_accum.internals import checkpoints
from tf_accum.registry.workspace import Workspace

FORMAT_VERSION = 1
NAME = "component_state"


class DeclaredState(checkpoints.Trackable):
    """A component starts at its first use, so what is restored before then waits for it."""

    def __init__(self) -> None:
        self._variables: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}

    def adopt(self, owner: str, workspace: Workspace) -> None:
        """Takes in what `owner` has declared. If it had started before, its values carry over."""
        for name, state in workspace.declared().items():
            for path, part in keras.tree.flatten_with_path(state):
                if isinstance(part, checkpoints.Trackable):
                    self._adopt("-".join(map(str, [owner, name, *path])).replace("/", "-"), part)

    def _adopt(self, key: str, part: Any) -> None:
        checkpoints.add_child(self, "format_version", _Version())
        for name, variable in _variables_in(key, part).items():
            value = self._waiting.pop(name, self._variables.get(name))
            if value is not None:
                _assign(name, variable, value)
            self._variables[name] = variable
        checkpoints.add_child(self, key, part)

    def export(self) -> dict[str, np.ndarray]:
        """The values of the variables, for Keras's files. It is empty if there are none."""
        values = {name: variable.numpy() for name, variable in self._variables.items()}
        values |= self._waiting
        return values | {"format_version": np.array(FORMAT_VERSION)} if values else {}

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        values = dict(values)
        _check(values.pop("format_version", FORMAT_VERSION))
        for name in values.keys() & self._variables.keys():
            _assign(name, self._variables[name], values.pop(name))
        self._waiting = values


class _Version(checkpoints.Trackable):
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"value": tf.constant(FORMAT_VERSION, tf.int64)}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> None:
        if tf.executing_eagerly():
            _check(restored_tensors["value"])

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map.setdefault(self, _Version())


def _variables_in(key: str, part: Any) -> dict[str, Any]:
    kinds = tf.Variable | keras.Variable
    if isinstance(part, kinds):
        return {key: part}
    found = [each for each in tf.train.TrackableView(part).descendants() if isinstance(each, kinds)]
    return {f"{key}-{i}": variable for i, variable in enumerate(found)}


def _assign(name: str, variable: Any, value: Any) -> None:
    if not tf.TensorShape(variable.shape).is_compatible_with(value.shape):
        raise ValueError(
            f"The state {name} was stored with shape {list(value.shape)}, but is declared with "
            f"{variable.shape}."
        )
    variable.assign(value)


def _check(version: Any) -> None:
    check_version("The components' state has", int(version), FORMAT_VERSION)
