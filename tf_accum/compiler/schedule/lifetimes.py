"""How long the tensors between loops are kept, and which of them wait for the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Life(NamedTuple):
    """A kept tensor.

    Attributes:
        first: The loop that makes it.
        last: The last to fetch it.
        size: In bytes.
    """

    tensor: Any
    first: int
    last: int
    size: float


def held_for_later(lives: Sequence[Life], count: int) -> list[Life]:
    """Those to hold for the backward pass of `count` forward loops, so that its peak is the least.

    The loops fall into spans. What crosses from one span to the next is held, and gives the rest
    of a span again in one sweep, since the sums are known by then. The last span is held whole.
    """
    born: list[list[Life]] = [[] for _ in range(count)]
    for life in lives:
        born[life.first].append(life)
    # From each loop on, if a span begins there: the least peak, and what is held.
    best: dict[int, tuple[float, list[Life]]] = {count: (0, [])}
    for start in reversed(range(count)):
        everything = [life for each in born[start:] for life in each]
        best[start] = sum(life.size for life in everything), everything
        span, crossing = 0.0, list[Life]()
        for stop in range(start + 1, count):
            span += sum(life.size for life in born[stop - 1])
            if span >= best[start][0]:
                break
            crossing = [life for life in [*crossing, *born[stop - 1]] if life.last >= stop]
            peak = max(span, sum(life.size for life in crossing) + best[stop][0])
            if peak < best[start][0]:
                best[start] = peak, [*crossing, *best[stop][1]]
    return best[0][1]


def sizes_alive(lives: Sequence[Life], count: int) -> list[float]:
    """The bytes that are kept during each of `count` loops."""
    return [sum(x.size for x in lives if x.first <= i <= x.last) for i in range(count)]
