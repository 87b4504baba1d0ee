"""The state in Python that decides what a generator or a PyDataset gives next."""

import json
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# By name: a generator's state as JSON, or a number.
States = dict[str, Any]
_GLOBALS = {"module random": random, "module numpy.random": np.random}
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
# How far to look for those, as in `self.augment.steps[2].rng`. A longer list is taken for data.
_DEPTH, _LONGEST_LIST = 3, 32


def capture(py_dataset: Any = None) -> States:
    """The global generators of Python and NumPy, and those that the PyDataset holds."""
    return {
        name: json.dumps(_state_of(generator), default=np.ndarray.tolist)
        for name, generator in _generators(py_dataset).items()
    }


def numbers(py_dataset: Any) -> States:
    """Its attributes that are numbers, such as a count of epochs."""
    return {name: x for name, x in _attributes(py_dataset).items() if type(x) in (int, float, bool)}


def changed(before: States, py_dataset: Any = None) -> States:
    """Those of `before` that are no longer so."""
    now = capture(py_dataset) if before else {}
    return {name: state for name, state in before.items() if now.get(name) != state}


def restore(states: States, py_dataset: Any = None) -> None:
    generators = _generators(py_dataset) if states else {}
    for name, state in states.items():
        if not isinstance(state, str):
            setattr(py_dataset, name, state)
        elif name in generators:
            _set_state(generators[name], json.loads(state))


def _generators(py_dataset: Any) -> dict[str, Any]:
    return _GLOBALS | dict(_generators_in(_attributes(py_dataset), _DEPTH))


def _generators_in(attributes: dict[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            yield name, value
        elif depth and not isinstance(value, type | types.ModuleType):
            is_short = isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST
            inner = dict(enumerate(value)) if is_short else _attributes(value)
            yield from _generators_in({f"{name}.{k}": v for k, v in inner.items()}, depth - 1)


def _attributes(owner: Any) -> dict[Any, Any]:
    return dict(getattr(owner, "__dict__", {}))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)
