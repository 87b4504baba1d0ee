"""The state in Python that decides what a generator or a PyDataset gives next."""

import json
import random
from typing import Any

import numpy as np

# By name: a generator's state as JSON, or a number.
States = dict[str, Any]
_GLOBALS = {"module random": random, "module numpy.random": np.random}
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator


def capture(py_dataset: Any = None) -> States:
    """The global generators of Python and NumPy; and those and the counters in the attributes."""
    own = vars(py_dataset) if py_dataset is not None else {}
    generators = _GLOBALS | {name: x for name, x in own.items() if isinstance(x, _GENERATORS)}
    states: States = {name: x for name, x in own.items() if type(x) is int}
    for name, generator in generators.items():
        if generator is not random and isinstance(generator, random.SystemRandom):
            continue  # It has no state.
        states[name] = json.dumps(_state_of(generator), default=np.ndarray.tolist)
    return states


def changed(before: States, py_dataset: Any = None) -> States:
    """Those of `before` that are no longer so."""
    now = capture(py_dataset) if before else {}
    return {name: state for name, state in before.items() if now.get(name) != state}


def restore(states: States, py_dataset: Any = None) -> None:
    for name, state in states.items():
        if isinstance(state, int):
            setattr(py_dataset, name, state)
        elif generator := _GLOBALS.get(name) or getattr(py_dataset, name, None):
            _set_state(generator, json.loads(state))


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
