"""Tells whether a checkpoint is of another kind of optimizer, whose slots may well fit."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tf_accum.frameworks.keras3.optimizers import parts_of


def kind_of(optimizer: Any) -> str:
    """Such as "Adam", or "LossScaleOptimizer(Adam)"."""
    inner = ", ".join(map(kind_of, _inner(optimizer)))
    return type(optimizer).__name__ + (f"({inner})" if inner else "")


def guess_kind(variable_names: Sequence[str], optimizer: Any) -> str:
    """For the first release, which stored no kind. It is `optimizer`'s unless the names deny it.

    An optimizer's variables carry its name, which is that of its class unless the user gave one.
    """
    names = [name.split("/")[-2] for name in variable_names if name.endswith("/iteration")]
    stock = {_stem(name): name for name in dir(keras.optimizers) if name[0].isupper()}
    kinds = [stock.get(_stem(name)) for name in names]
    agree = [
        _stem(name) in (_stem(own.name), _stem(type(own).__name__))
        for name, own in zip(names, _outermost_first(optimizer), strict=False)
    ]
    if all(agree):
        return kind_of(optimizer)
    own_slots = _slots(variable.name for variable in optimizer.variables)
    is_denied = any(kind and not same for kind, same in zip(kinds, agree, strict=False))
    if not is_denied and _slots(variable_names) == own_slots:
        return kind_of(optimizer)
    outer, *inner = (kind or f"one named {name!r}" for kind, name in zip(kinds, names, strict=True))
    return outer + (f"({', '.join(inner)})" if inner else "")


def _inner(optimizer: Any) -> list[Any]:
    parts = keras.tree.flatten(list(parts_of(optimizer).values()))
    return list({id(p): p for p in parts if isinstance(p, keras.optimizers.Optimizer)}.values())


def _outermost_first(optimizer: Any) -> list[Any]:
    found = [optimizer]
    for each in found:
        found += _inner(each)
    return found


def _stem(name: str) -> str:
    """Keras has called an AdamW "adamw", "adam_w" and "adam_w_1"."""
    return re.sub(r"_\d+$|_", "", name).lower()


def _slots(names: Iterable[str]) -> set[str]:
    return {re.split("[/_]", name)[-1] for name in names}
