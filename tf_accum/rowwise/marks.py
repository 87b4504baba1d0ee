"""What is known of a tensor's rows, and why an op may need all of them."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Count:
    """A length that grows in step with the rows.

    Attributes:
        root: The name of the tensor whose first axis has those rows.
        factor: The entries for each row, but for `unknown` more factors that only a run can tell.
        is_exact: Whether `factor` is the whole of it, and no guess.
    """

    root: str
    factor: int = 1
    unknown: int = 0
    is_exact: bool = True

    def times(self, sizes: Sequence[int | None]) -> "Count":
        known = [size for size in sizes if size is not None]
        unknown = len(sizes) - len(known)
        factor, is_exact = self.factor * math.prod(known), self.is_exact and not unknown
        return Count(self.root, factor, self.unknown + unknown, is_exact)

    def over(self, sizes: Sequence[int | None]) -> "Count":
        """Unknown sizes are taken to cancel. If they do not, a micro-batch's reshape fails."""
        divisor = Count(self.root).times(sizes)
        if divisor.factor <= 0 or divisor.unknown > self.unknown:
            raise NotShown
        if self.factor % divisor.factor:
            raise NotShown if self.unknown else Mixes
        factor, unknown = self.factor // divisor.factor, self.unknown - divisor.unknown
        return Count(self.root, factor, unknown, self.is_exact)


class Rows(NamedTuple):
    """A tensor whose slices along `axis` each depend on one row, and lie in the rows' order.

    Within a layer that is trusted to be row-wise the axis may be None, for not known.
    """

    axis: Any
    length: Count


class NotShown(Exception):
    """No rule shows that the op keeps rows apart."""


class Mixes(NotShown):
    """A part of the op's result depends on several rows."""


class Pools(Mixes):
    """The op's result is a summary of all rows, and has none itself."""


class Pooling(enum.Enum):
    """How the results for micro-batches make that for the batch."""

    SUM = "They add up."
    MEAN = "They add up, each times its share of the rows."


class Sums(Pools):
    """The op's result is a summary that its results for micro-batches give."""

    def __init__(self, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
