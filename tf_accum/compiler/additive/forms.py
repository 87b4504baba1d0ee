"""How a tensor depends on the batch.

A *total* is a number that adds up from batch to batch, such as the rows, or the tokens that a mask
lets through. A masked mean's gradient is a sum over rows, times one such total to the power of -1.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tf_accum.compiler.graph import Value
from tf_accum.compiler.rules.dims import Dim


class Kind(enum.IntEnum):
    """Where two meet in a sum, the result is of the later one."""

    CONSTANT = 0  # The same for any batch, as a weight is.
    SIZE = 1  # Integers that depend on the number of rows, such as a shape.
    ROWS = 2  # Each row's part depends on that row alone.
    SUM = 3  # A sum of such parts over the rows.


class Count(NamedTuple):
    """A number to evaluate for a batch: a size, or a tensor whose elements are added up.

    Attributes:
        place: That of the op which has first used it. The model's first loss has the lowest.
        is_safe: Whether a division by it gives 0 for 0.
    """

    source: Dim | Value
    power: int = 1
    place: int = 0
    is_safe: bool = True


@dataclasses.dataclass(frozen=True)
class Scale:
    """A product of totals.

    Attributes:
        powers: For each total, a key and its power. Totals that are proportional share a key.
        counts: The numbers themselves.
    """

    powers: frozenset[tuple[Any, int]] = frozenset()
    counts: tuple[Count, ...] = dataclasses.field(default=(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.powers)

    def __mul__(self, other: "Scale") -> "Scale":
        powers = collections.Counter(dict(self.powers))
        powers.update(dict(other.powers))
        left = frozenset(each for each in powers.items() if each[1])
        return Scale(left, self.counts + other.counts if left else ())

    def inverse(self, *, is_safe: bool) -> "Scale":
        counts = (x._replace(power=-x.power, is_safe=x.is_safe and is_safe) for x in self.counts)
        return Scale(frozenset((key, -power) for key, power in self.powers), tuple(counts))


def simplest(scales: Iterable[Scale]) -> Scale:
    """Of those that should have been equal, the best guess at the first loss's own."""

    def rank(scale: Scale) -> tuple[int, int]:
        first = min((each.place for each in scale.counts), default=0)
        return sum(abs(power) for _, power in scale.powers), first

    return min(scales, key=rank, default=Scale())


class Form(NamedTuple):
    """The tensor is one of that `kind`, times `scale`.

    Attributes:
        axis: That of the rows.
        has_constant: For a sum: whether a constant has been added to it, after the scale.
        is_zero: Whether it is known to hold only zeros, and so has any scale.
        masks: It holds only zeros whenever one of these lets nothing through.
    """

    kind: Kind = Kind.CONSTANT
    axis: int | None = None
    scale: Scale = Scale()
    has_constant: bool = False
    is_zero: bool = False
    masks: frozenset[Value] = frozenset()

    @property
    def is_plain(self) -> bool:
        """Whether any op may take it, and not only a linear one."""
        return self.kind != Kind.SUM and not self.scale


def sum_of(terms: Sequence[Form]) -> tuple[Form, bool]:
    """Also returns whether they have one scale, without which no one weight serves them all."""
    kind = max((each.kind for each in terms), default=Kind.CONSTANT)
    axis = next((each.axis for each in terms if each.axis is not None), None)
    if not (given := [each for each in terms if not each.is_zero]):
        return Form(kind, axis, is_zero=True), True
    varying = [x for x in given if kind != Kind.SUM or x.kind == Kind.SUM or x.scale]
    has_constant = len(varying) < len(given) or any(each.has_constant for each in given)
    masks = frozenset.intersection(*(x.masks for x in varying)) if varying else frozenset()
    scale = simplest(each.scale for each in varying)
    is_alike = all(x.scale == scale and (kind != Kind.SUM or x.kind == kind) for x in varying)
    # Zeros are a sum too, so the constant that they leave is none.
    return Form(
        kind if varying else Kind.CONSTANT, axis, scale, has_constant, masks=masks
    ), is_alike
