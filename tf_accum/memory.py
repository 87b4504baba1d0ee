"""Reads and writes amounts of memory, such as "6GiB", and gives back what is not in use."""

import contextlib
import ctypes
import dataclasses
import math
import numbers
from typing import Any

import bitmath

_PREFIXES = "KMGT"
# A smaller number with no unit was meant as gigabytes, or as TensorFlow's megabytes.
_LEAST_WITHOUT_UNIT = 1 << 20


@dataclasses.dataclass(frozen=True)
class Percent:
    """A limit that is a share of what is free."""

    value: float


Amount = int | Percent


def checked_limit(limit: Any) -> Amount | None:
    """Reads a `memory_limit` as the user gave it."""
    if limit is None:
        return None
    problem = f'memory_limit must be bytes, or text such as "6GiB" or "80%", but is {limit!r}.'
    if isinstance(limit, bool) or not isinstance(limit, str | numbers.Real):
        raise TypeError(problem)
    text, amount = str(limit).strip(), math.nan
    with contextlib.suppress(ValueError):
        amount = _number_in(text) if isinstance(limit, str) else float(limit)
    if text.endswith("%") and 0 < amount <= 100:
        return Percent(amount)
    if text.endswith("%") or not 1 <= amount < math.inf:
        raise ValueError(problem)
    if amount < _LEAST_WITHOUT_UNIT and not text[-1].isalpha():
        raise ValueError(f'memory_limit={limit!r} means {text} bytes. Give its unit, as in "6GiB".')
    return round(amount)


def _number_in(text: str) -> float:
    if text.endswith("%"):
        return float(text[:-1])
    return bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes


def in_bytes(amount: Amount, free: int) -> int:
    return max(int(free * amount.value / 100), 1) if isinstance(amount, Percent) else amount


def give_back() -> None:
    """The C library holds on to what is freed, such as the copies made in optimizing a graph."""
    ctypes.CDLL(None).malloc_trim(0)


def in_words(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{count} B"
