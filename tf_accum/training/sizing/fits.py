"""The sizes that have been chosen, and how they carry over to batches of other shapes."""

import dataclasses
from typing import Any, NamedTuple

from tf_accum.training.sizing.shapes import Shape

# Of a limit. The rest is for the allocator's gaps, and for errors of measurement.
USABLE = 0.75
# Rows that are this many times larger or smaller may be fastest at another size.
_ALIKE = 2.0
# Up to this growth a size is scaled down, which wastes less than measuring again.
_NEAR = 1.25
# What is free varies by this much from run to run, which the margin can take.
_SAME_MACHINE = 0.9
# A step of less than this has nothing to gain from splitting.
_SMALL = 32 << 20


class Way(NamedTuple):
    """How a batch runs.

    Attributes:
        size: The most rows of a micro-batch; None for the whole batch at once.
        shelf: The most bytes that stages keep on the device; None if all stay there.
    """

    size: int | None = None
    shelf: int | None = None

    @property
    def variant(self) -> tuple[bool, bool]:
        """Ways that agree in this share a graph."""
        return self.size is not None, self.shelf is not None


VARIANTS = Way().variant, Way(1).variant, Way(1, 0).variant


@dataclasses.dataclass(frozen=True)
class Fit:
    """The way for one shape.

    Attributes:
        reason: Why, as the end of a sentence.
        limit: The bytes that a step had.
        fixed: What it needs for the window.
        need: What it needs beside that.
        held: The part of `need` that is for the whole batch, and so does not shrink with the size.
    """

    shape: Shape
    way: Way
    reason: str
    limit: int = 0
    fixed: int = 0
    need: int = 0
    held: int = 0

    def carried_to(self, shape: Shape, limit: float) -> "Fit | None":
        """Memory grows at most with the square of a row's size, and of the number of rows."""
        growth, more = shape.growth(self.shape), shape.rows / self.shape.rows
        longer, size = max(growth, 1) ** 2, self.way.size
        room = USABLE * limit - self.fixed
        if limit >= _SAME_MACHINE * self.limit:
            room = max(USABLE * self.limit - self.fixed, self.need)
        held = self.held * longer * max(more, 1) ** 2
        need = (self.need - self.held) * longer + held
        if size is None:
            is_alike = growth * more <= _ALIKE or need <= _SMALL
            return self if need <= room and is_alike else None
        if not 1 / _ALIKE < growth <= _ALIKE or more > _ALIKE:
            return None
        if need <= room:
            return self
        share = (room - held) / max(need - held, 1)
        if growth > _NEAR or share < 1 / _NEAR**2 or size * share < 1:
            return None
        reason = f"it is scaled down from {size:,}, which was measured on less or with more room"
        smaller = self.way._replace(size=rounded(size * share))
        return dataclasses.replace(self, way=smaller, reason=reason)


class Fits:
    """Those of one of a model's steps. The same entries always give the same answers.

    Attributes:
        limit: The bytes that there are now, if the entries come from another run.
    """

    def __init__(self) -> None:
        self.limit = float("inf")
        self._measured: list[Fit] = []
        self._failed: list[tuple[Shape, int]] = []

    def find(self, shape: Shape) -> Fit | None:
        found = filter(None, (fit.carried_to(shape, self.limit) for fit in self._measured))
        best = max(found, key=lambda fit: fit.way.size or shape.rows, default=None)
        return best and self._below_failures(best, shape)

    def add(self, fit: Fit) -> Fit:
        self.limit = max(self.limit, fit.limit)
        self._measured = [each for each in self._measured if each.shape != fit.shape] + [fit]
        return self._below_failures(fit, fit.shape)

    def fail(self, fit: Fit, shape: Shape, size: int) -> Fit:
        """Notes that `size` rows ran out of memory, and returns the next to try."""
        self._failed.append((shape, size))
        return self._below_failures(fit, shape)

    def _below_failures(self, fit: Fit, shape: Shape) -> Fit:
        sizes = [size for each, size in self._failed if each.growth(shape) <= _NEAR]
        if not sizes or min(fit.way.size or shape.rows, shape.rows) <= (half := min(sizes) // 2):
            return fit
        reason = f"{min(sizes):,} rows ran out of memory"
        return dataclasses.replace(fit, way=fit.way._replace(size=half), reason=reason)

    def export(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return {"measured": list(map(vars, self._measured)), "failed": list(self._failed)}

    def load(self, stored: dict[str, Any], limit: int) -> None:
        def shape_of(pair: Any) -> Shape:
            return Shape(pair[0], tuple(pair[1]))

        self.limit = limit
        self._failed = [(shape_of(shape), size) for shape, size in stored["failed"]]
        self._measured = [
            Fit(**each | {"shape": shape_of(each["shape"]), "way": Way(*each["way"])})
            for each in stored["measured"]
        ]


def rounded(size: float) -> int:
    """Down to one of 1, 2, 3, 4, 6, 8, 12 and so on. XLA and oneDNN compile for each size."""
    spare = max(int(size).bit_length() - 2, 0)
    return max(int(size) >> spare << spare, 1)
