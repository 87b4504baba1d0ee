"""How long the tensors between stages are kept, and which of them wait for the backward pass."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_accum.blocks.stages import Stage, row_bytes
from tf_accum.rowwise.analysis import Analysis


class Life(NamedTuple):
    """A kept tensor.

    Attributes:
        first: The stage that makes it; 0 if an earlier run has.
        last: The last to fetch it.
        size: Its bytes for each row.
    """

    tensor: tf.Tensor
    first: int
    last: int
    size: int


def lives_in(analysis: Analysis, stages: Sequence[Stage]) -> dict[str, Life]:
    firsts = {each.name: i for i, stage in enumerate(stages) for each in stage.kept}
    return {
        each.name: Life(each, firsts.get(each.name, 0), i, row_bytes(analysis, each))
        for i, stage in enumerate(stages)
        for each in stage.fetched
    }


def retained(lives: Mapping[str, Life], count: int) -> set[str]:
    """Those to hold for the backward pass of `count` stages, so that its peak is the least.

    The stages fall into spans. What crosses from one span to the next is held, and gives the rest
    of a span again in one sweep, since the sums are known by then. The last span is held whole.
    """
    born: list[list[Life]] = [[] for _ in range(count)]
    for life in lives.values():
        born[life.first].append(life)
    # From each stage on, if a span begins there: the least peak, and what is held.
    best: dict[int, tuple[float, list[Life]]] = {count: (0, [])}
    for start in reversed(range(count)):
        everything = [life for each in born[start:] for life in each]
        best[start] = sum(life.size for life in everything), everything
        span, crossing = 0, list[Life]()
        for stop in range(start + 1, count):
            span += sum(life.size for life in born[stop - 1])
            if span >= best[start][0]:
                break
            crossing = [life for life in [*crossing, *born[stop - 1]] if life.last >= stop]
            peak = max(span, sum(life.size for life in crossing) + best[stop][0])
            if peak < best[start][0]:
                best[start] = peak, [*crossing, *best[stop][1]]
    return {life.tensor.name for life in best[0][1]}


def peak(lives: Mapping[str, Life], count: int, held: Collection[str] = ()) -> int:
    """The most bytes for each row that are kept at once, if those in `held` stay to the end."""
    ends = {name: math.inf if name in held else life.last for name, life in lives.items()}
    return max(
        (
            sum(life.size for name, life in lives.items() if life.first <= i <= ends[name])
            for i in range(count)
        ),
        default=0,
    )
