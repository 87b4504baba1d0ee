"""Reads and writes amounts of memory, such as "6GiB", and gives back what is not in use."""

import ctypes
import math
import numbers
import re
from fractions import Fraction
from typing import Any

_PREFIXES = "KMGT"
_AMOUNT = re.compile(rf"\s*([0-9]{{1,20}}(?:\.[0-9]{{1,20}})?)\s*(?:([{_PREFIXES}])(I)?)?B\s*")


def checked_limit(limit: Any) -> int | None:
    """In bytes."""
    if limit is None:
        return None
    problem = f'memory_limit must be bytes, or text such as "6GiB" or "500 MB", but is {limit!r}.'
    if isinstance(limit, bool) or not isinstance(limit, str | numbers.Real):
        raise TypeError(problem)
    amount: Any = _parsed(limit) if isinstance(limit, str) else limit
    if amount is None or not 1 <= amount < math.inf:
        raise ValueError(problem)
    return int(amount)


def _parsed(text: str) -> Any:
    if not (match := _AMOUNT.fullmatch(text.upper())):
        return None
    number, prefix, is_binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return Fraction(number) * (1024 if is_binary else 1000) ** power


def give_back() -> None:
    """The C library holds on to what is freed, such as the copies made in optimizing a graph."""
    ctypes.CDLL(None).malloc_trim(0)


def in_words(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{count} B"
