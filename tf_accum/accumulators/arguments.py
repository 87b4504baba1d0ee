"""Turns what users pass into what windows take."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum.frameworks.keras3 import optimizers
from tf_accum.internals import graphs
from tf_accum.windows.stored import DTYPES
from tf_accum.windows.window import NEVER_STALE, Gradient, label

_READY = (tf.Tensor, tf.IndexedSlices, type(None))


def real(name: str, value: Any) -> Any:
    """A Python float, or a float64 tensor."""
    if type(value) is float:
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    tensor = _tensor(name, value, "a number")
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    return tf.cast(tensor, tf.float64)


def integer(name: str, value: Any) -> Any:
    """A Python int, or an int64 tensor."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if not tf.int64.min <= int(value) <= tf.int64.max:
            raise ValueError(f"{name} must fit in 64 bits, but is {value}.")
        return int(value)
    tensor = _tensor(name, value, "an integer")
    if not tensor.dtype.is_integer and tensor.shape.num_elements() != 0:
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    return tf.cast(tensor, tf.int64)


def local_step(value: Any) -> Any:
    return NEVER_STALE if value is None else integer("local_step", value)


def timeout(value: Any) -> Any:
    return math.inf if value is None else real("timeout", value)


def reduction(value: Any) -> str:
    if not isinstance(value, str) or value.upper() not in ("MEAN", "SUM"):
        raise ValueError(f'reduction must be "mean" or "sum", but is {value!r}.')
    return value.upper()


def component_name(component: Any) -> str | None:
    if component is None or isinstance(component, str):
        return component
    if isinstance(component, type):
        return component.__name__
    raise TypeError(f"component must be a component's name or class, but got {component!r}.")


def listed(name: str, values: Any) -> list[Any]:
    if (
        hasattr(values, "shape")
        or isinstance(values, str | Mapping)
        or not isinstance(values, Iterable)
    ):
        raise TypeError(f"{name} must be a list, but is a {type(values).__name__}.")
    return list(values)


def _one_each(grads: Any, variables: list[Any]) -> list[Any]:
    grads = listed("grads", grads)
    if len(grads) != len(variables):
        raise ValueError(
            f"Got {len(grads)} gradients for {len(variables)} variables. Nothing was accumulated."
        )
    return grads


def _tensor(name: str, value: Any, expected: str) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be {expected}, but got {value!r}.") from error


class Variables:
    """The variables whose gradients a window holds, in order."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self.all = listed("variables", variables)
        if not self.all:
            raise ValueError("variables is empty. Build the model before you pass its variables.")
        self.specs = tuple(_spec(i, variable) for i, variable in enumerate(self.all))
        # A Keras variable and the one inside it are the same variable.
        self._indices = {id(optimizers.backend_variable(v)): i for i, v in enumerate(self.all)}
        for i, variable in enumerate(self.all):
            if (last := self.index(variable)) != i and not isinstance(variable, tf.TensorSpec):
                raise ValueError(
                    f"Variable {self.specs[i].name} is listed twice, at {i} and at {last}. List "
                    "tied weights once: their gradient already covers every use."
                )

    def index(self, variable: Any) -> int:
        try:
            return self._indices[id(optimizers.backend_variable(variable))]
        except KeyError:
            name = optimizers.name_of(variable) if hasattr(variable, "name") else repr(variable)
            raise ValueError(
                f"Unknown variable {name}: it is not one of the {len(self.all)} that this was "
                "built for."
            ) from None

    def device(self) -> str:
        """Where most of the elements are."""
        sizes: dict[str, int] = {}
        for variable, spec in zip(self.all, self.specs, strict=True):
            device = getattr(optimizers.backend_variable(variable), "device", "")
            sizes[device] = sizes.get(device, 0) + (spec.shape.num_elements() or 0)
        return max(sizes, key=sizes.__getitem__) or current_device()

    def gradients(self, grads: Iterable[Any]) -> list[Gradient]:
        grads = _one_each(grads, self.all)
        # Checking each type once is much faster than checking each gradient.
        if all(issubclass(kind, _READY) for kind in set(map(type, grads))):
            return grads
        return [self._gradient(i, grad) for i, grad in enumerate(grads)]

    def arrange(self, grads: Iterable[Any], variables: list[Any]) -> list[Gradient]:
        """Puts the gradients of some of the variables in order, with None for the rest."""
        if len(variables) == len(self.all) and all(map(operator.is_, variables, self.all)):
            return self.gradients(grads)
        indices = list(map(self.index, variables))
        given = dict(zip(indices, _one_each(grads, variables), strict=True))
        if len(given) < len(indices):
            name = self.specs[next(i for i in indices if indices.count(i) > 1)].name
            raise ValueError(f"Variable {name} is given twice. Nothing was accumulated.")
        return self.gradients(map(given.get, range(len(self.all))))

    def _gradient(self, i: int, grad: Any) -> Gradient:
        if isinstance(grad, _READY):
            return grad
        spec = self.specs[i]
        try:
            if isinstance(grad, np.ndarray | np.generic | Sequence | numbers.Real):
                return tf.convert_to_tensor(grad, spec.dtype)
            return tf.convert_to_tensor(grad)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"Gradient {label(i, spec)} must be a {spec.dtype.name} tensor, IndexedSlices or "
                f"None, but is a {type(grad).__name__}. Nothing was accumulated."
            ) from error


def current_device() -> str:
    with tf.init_scope():
        return tf.identity(0.0).device


def _spec(index: int, variable: Any) -> tf.TensorSpec:
    if not (hasattr(variable, "shape") and hasattr(variable, "dtype")):
        raise TypeError(f"variables[{index}] must be a variable, but is {variable!r}.")
    name = optimizers.name_of(variable)
    if isinstance(optimizers.backend_variable(variable), graphs.ShardedVariable):
        raise TypeError(
            f"Variable {index} ({name}) is partitioned, which tf_accum does not support. Make the "
            "strategy without a variable_partitioner."
        )
    dtype = tf.as_dtype(variable.dtype).base_dtype
    if dtype not in DTYPES:
        raise TypeError(
            f"Variable {index} ({name}) is {dtype.name}, but only float16, bfloat16, float32 and "
            "float64 can be accumulated."
        )
    return tf.TensorSpec(variable.shape, dtype, name=name)
