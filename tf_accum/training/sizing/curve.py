"""What a few sizes have cost, and so what others would."""

import numpy as np

from tf_accum.runtime.meters import Cost


class Curve:
    """The sizes are added in rising order.

    Args:
        base: The bytes that are known not to grow.

    Attributes:
        failed: The size that ran out of memory, if one has.
    """

    def __init__(self, base: float = 0) -> None:
        self._base = base
        self.sizes: list[int] = []
        self.failed: int | None = None
        self._peaks: dict[int, int] = {}
        self._seconds: dict[int, float] = {}

    @property
    def last(self) -> int:
        return self.sizes[-1]

    def add(self, size: int, cost: Cost) -> None:
        """A size that is measured again keeps its lowest figure, since noise only adds."""
        self._peaks[size] = min(cost.peak, self._peaks.get(size, cost.peak))
        self.sizes = list(self._peaks)
        self._seconds[size] = cost.seconds

    def seconds(self, size: int) -> float:
        return self._seconds[size]

    def pace(self, size: int) -> float:
        """The seconds for each row."""
        return self._seconds[size] / size

    def peak(self, size: int) -> float:
        """Past the last size it follows a parabola, since a loss may compare all pairs of rows."""
        rising = np.maximum.accumulate(list(self._peaks.values()))
        sizes, peaks = self.sizes[-3:], rising[-3:].tolist()
        if size <= self.last:
            return float(np.interp(size, self.sizes, rising))
        if self.failed is not None and 2 * size > self.failed:
            return float("inf")
        if len(sizes) == 1:
            return peaks[0] + max(peaks[0] - self._base, 0) * (size / sizes[0] - 1)
        slopes = np.diff(peaks) / np.diff(sizes)
        bend = max(slopes[-1] - slopes[0], 0) / (sizes[-1] - sizes[0])
        if len(sizes) == 2 and sizes[0] > 1:
            bend = slopes[0] / sum(sizes)  # As if all of the growth were of pairs.
        return float(peaks[-1] + (size - sizes[-1]) * (slopes[-1] + bend * (size - sizes[-2])))
