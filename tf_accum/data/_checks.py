"""Argument checks that the reader and the parsers share."""

import numbers
from collections.abc import Mapping
from typing import Any


def integer(name: str, value: Any, *, minimum: int) -> int:
    """Returns `value` as an int, or raises an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")
    return int(value)


def feature(example: Any, key: str, argument: str) -> Any:
    """Returns `example[key]`, or raises an error that names the parser's `argument`."""
    if not isinstance(example, Mapping):
        raise TypeError(
            f"Expected a dict with the feature {key!r}, but got a {type(example).__name__}. "
            "Serialized records need a `decoder`; map other elements to dicts first."
        )
    if key not in example:
        raise ValueError(
            f"The example has no feature {key!r}, only {list(example)}. "
            f"Set `{argument}` to one of those."
        )
    return example[key]
