"""Checks arguments that are true or false, where text such as "no" would pass for true."""

import numbers
from typing import Any

import numpy as np


def check(**flags: Any) -> None:
    """0, 1 and None mean what they do in an `if`."""
    for name, value in flags.items():
        is_plain = isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)
        if not (is_plain or value is None):
            raise TypeError(f"{name} must be True or False, but is {value!r}.")
