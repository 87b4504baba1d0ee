"""Finds a size that fits and is fast, without ever trying one that may not fit.

A CPU has no second try: the process is killed. So each size is measured only once the smaller ones
say that it fits. First whole steps of a few rows give a micro-batch's memory and pace. Then split
steps of more and more rows give what is held for the whole batch.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Protocol

from tf_accum.memory import in_words
from tf_accum.runtime.meters import NOISE, Cost
from tf_accum.training.sizing.curve import Curve
from tf_accum.training.sizing.fits import USABLE, Fit, Way, rounded
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.sizing.trials import CannotSample

_STRIDE = 4
# Before a batch is taken not to fit.
_MORE_LOOKS = 4
# A step that needs more rows than this is measured on the whole batch.
_MOST_NEEDED = 64
# Differences in time mean something only above this many seconds, and this ratio.
_TELLING_SECONDS, _TELLING_RATIO = 0.05, 1.1
# A micro-batch that takes this long, and is hardly faster than a quarter of it, is large enough.
_AMPLE_SECONDS, _HARDLY = 0.25, 0.95


class DoesNotFit(Exception):
    """Not even one row at a time does.

    Attributes:
        row: The bytes of one row's activations, or None if the device had no room for them.
        held: Those that are held for the whole batch; None likewise.
    """

    def __init__(self, row: float | None, held: float | None = 0) -> None:
        super().__init__()
        self.row, self.held = row, held


class Probe(Protocol):
    """Measures a step. All processes of a cluster get the same answers.

    Attributes:
        limit: It may fall as graphs are made.
    """

    limit: Limit

    def __call__(self, way: Way, rows: int | None, *, timed: bool) -> Cost | None:
        """On so many rows, or on the batch as it is. Returns None if it ran out of memory."""

    def fixed(self, way: Way) -> int:
        """The bytes of the window, which a measurement does not see."""

    def can_shelve(self) -> bool:
        """Whether the latest step had stages whose tensors may leave the device."""


class Search:
    """For one batch.

    Args:
        must_split: Whether the batch has to be in two micro-batches at least.
    """

    def __init__(self, probe: Probe, shape: Shape, *, must_split: bool = False) -> None:
        self._probe, self._shape, self._rows = probe, shape, shape.rows
        self._most = max(shape.rows // 2, 1) if must_split else shape.rows

    def run(self) -> Fit:
        first = 1
        while first <= min(self._rows, _MOST_NEEDED):
            with contextlib.suppress(CannotSample):
                return self._by_samples(first)
            first *= _STRIDE
        return self._by_whole_batches()

    def _room(self, way: Way) -> float:
        return USABLE * self._probe.limit.bytes - self._probe.fixed(way)

    def _utmost(self, way: Way) -> float:
        """The room without a margin, for a batch that would otherwise be refused."""
        return self._probe.limit.utmost - self._probe.fixed(way)

    def _by_samples(self, first: int) -> Fit:
        rows = self._rows
        measure, room = functools.partial(self._probe, Way(), timed=True), lambda: self._room(Way())
        whole = self._climb(Curve(), measure, first, room, self._has_seen_enough)
        if not whole.sizes:
            raise DoesNotFit(None)
        if whole.peak(1) > self._utmost(Way()):
            raise DoesNotFit(whole.peak(1))
        fastest, need = min(map(whole.pace, whole.sizes)), whole.peak(rows)
        # A tie goes to the larger, since splitting has a cost for each micro-batch.
        best = max(size for size in whole.sizes if _HARDLY * whole.pace(size) <= fastest)
        fits = rows == self._most and rows <= _STRIDE * whole.last and need <= self._room(Way())
        if rows == 1 or (fits and not _is_slower(whole, fastest)):
            return self._whole(need)
        is_rising = whole.seconds(whole.last) < _TELLING_SECONDS or (
            best == whole.last and _is_rising(whole)
        )
        wanted = min(_STRIDE * whole.last if is_rising else best, self._most)
        # Even if nothing could be split, twice these rows would fit.
        way = Way(max(min(best, whole.last // _STRIDE), 1))
        cut = self._split(whole, way, wanted, timed=fits)
        if fits and not (cut.sizes and _is_slower(whole, cut.pace(cut.last))):
            return self._whole(need)
        cramped = self._need(whole, cut, way, way.size) > self._room(way)
        if cramped and self._probe.can_shelve():
            way = way._replace(shelf=0)
            cut = self._split(whole, way, wanted, timed=False)
        return self._largest(whole, cut, way, wanted)

    def _has_seen_enough(self, whole: Curve) -> bool:
        """Of whole steps."""
        last, room = whole.last, self._room(Way())
        if last < _STRIDE and last < self._rows:
            return False
        if whole.peak(self._rows) <= room:
            return self._rows <= last * _stride(whole, room)
        is_ample = len(whole.sizes) > 2 and whole.seconds(last) >= _AMPLE_SECONDS
        return is_ample and not _is_rising(whole)

    def _split(self, whole: Curve, way: Way, wanted: int, *, timed: bool) -> Curve:
        """Split steps of more and more rows."""
        assert way.size is not None

        def is_enough(cut: Curve) -> bool:
            room = self._room(way)
            is_near = self._rows <= cut.last * _STRIDE and len(cut.sizes) > 2
            size = next((n for n in _sizes_from(wanted) if whole.peak(n) <= room), 1)
            return is_near and self._need(whole, cut, way, size) <= room

        first = min(max(2 * way.size, whole.sizes[0]), self._rows)
        measure = functools.partial(self._probe, way, timed=timed)
        curve = Curve(base=whole.peak(way.size))
        return self._climb(
            curve, measure, first, lambda: self._utmost(way), is_enough, insists=True
        )

    def _need(self, whole: Curve, cut: Curve, way: Way, size: int | None) -> float:
        """Of the batch, in micro-batches of `size`. `cut` was measured at that of `way`."""
        assert size is not None and way.size is not None
        if not cut.sizes:
            return math.inf
        return max(cut.peak(self._rows) - whole.peak(way.size), 0) + whole.peak(size)

    def _largest(self, whole: Curve, cut: Curve, way: Way, wanted: int) -> Fit:
        room, limit = self._room(way), self._probe.limit
        needs = {size: self._need(whole, cut, way, size) for size in _sizes_from(wanted)}
        if needs[1] > room:
            room = needs[1] + (self._utmost(way) - needs[1]) / _STRIDE
        size = next((size for size, need in needs.items() if need <= room), 1)
        need, larger = needs[size], min((n for n in needs if n > size), default=None)
        if math.isinf(need):
            # Only a device that can refuse has said so, and it can say so again.
            size, need = max(min(way.size or 1, wanted) // 2, 1), whole.peak(1)
            reason = "larger ones ran out of memory"
        elif larger is None and wanted == self._most < self._rows:
            reason = "the noise scale needs two micro-batches"
        elif larger is None:
            reason = f"larger ones were no faster. It needs {self._amount(need, way)}, and {limit}"
        elif math.isinf(needs[larger]):
            reason = f"{whole.failed:,} rows ran out of memory"
        else:
            reason = f"{larger:,} would need {self._amount(needs[larger], way)}, and {limit}"
        held = max(need - whole.peak(size), 0)
        shelf = None if way.shelf is None else max(int(self._room(way) - need), 0)
        fit = self._fit(Way(size, shelf), reason, need + (shelf or 0), held + (shelf or 0))
        return self._if_allowed(fit, whole.peak(1), held)

    def _by_whole_batches(self) -> Fit:
        """For a step that takes only all of its rows: the size grows, and the batch stays."""
        rows, way = self._rows, Way(1)

        def measure(size: int) -> Cost | None:
            cost = self._probe(Way(size), None, timed=False)
            # As the time of one micro-batch.
            return cost and cost._replace(seconds=cost.seconds * size / rows)

        curve = self._climb(Curve(), measure, 1, lambda: self._room(way), lambda _: False)
        if not curve.sizes:
            raise DoesNotFit(None, None)
        size = min(curve.last, self._most)
        need, limit = curve.peak(size), self._probe.limit
        reason = f"it needs {self._amount(need, way)}, and {limit}"
        # Stages hold less than a whole step does, even at the full size.
        if size == rows and _STRIDE * need <= self._room(Way()):
            return self._whole(need)
        return self._if_allowed(self._fit(Way(size), reason, need, need), 0, need)

    def _climb(
        self,
        curve: Curve,
        measure: Callable[[int], Cost | None],
        size: int,
        room: Callable[[], float],
        is_enough: Callable[[Curve], bool],
        *,
        insists: bool = False,
    ) -> Curve:
        """One noisy figure bends a curve. A short step, or another look, straightens it again."""
        looks = _MORE_LOOKS * insists
        while (cost := measure(size)) is not None:
            curve.add(size, cost)
            if size >= self._rows or is_enough(curve):
                return curve
            strides = (_stride(curve, room()), 2, 1.25 if insists else 2)
            further = [min(math.ceil(size * stride), self._rows) for stride in strides]
            if fitting := [n for n in further if curve.peak(n) <= room()]:
                size = fitting[0]
            elif (looks := looks - 1) < 0:
                return curve
        curve.failed = size
        return curve

    def _whole(self, need: float) -> Fit:
        is_lost_in_noise = need + self._probe.fixed(Way()) < NOISE
        amount = "very little" if is_lost_in_noise else self._amount(need, Way())
        reason = f"it needs {amount}, and {self._probe.limit}"
        return self._fit(Way(), reason, need, need)

    def _fit(self, way: Way, reason: str, need: float, held: float) -> Fit:
        probe = self._probe
        return Fit(
            self._shape, way, reason, probe.limit.bytes, probe.fixed(way), int(need), int(held)
        )

    def _if_allowed(self, fit: Fit, row: float, held: float) -> Fit:
        if fit.need > self._utmost(fit.way):
            raise DoesNotFit(row, held)
        return fit

    def _amount(self, need: float, way: Way) -> str:
        """With the margin, so that it compares with the limit."""
        return in_words(int((need + self._probe.fixed(way)) / USABLE))


def _stride(curve: Curve, room: float) -> int:
    """A fixed cost may hide how fast memory grows, so near the limit the steps are shorter."""
    is_blind = len(curve.sizes) == 1 and curve.last > 1
    return 2 if is_blind or _STRIDE * curve.peak(curve.last) > room else _STRIDE


def _is_rising(whole: Curve) -> bool:
    """Whether the last step up has brought speed."""
    return len(whole.sizes) < 2 or whole.pace(whole.last) < _HARDLY * whole.pace(whole.sizes[-2])


def _is_slower(whole: Curve, pace: float) -> bool:
    """Whether the largest whole step is clearly so."""
    last = whole.last
    return whole.seconds(last) >= _TELLING_SECONDS and whole.pace(last) > _TELLING_RATIO * pace


def _sizes_from(most: int) -> list[int]:
    sizes = [rounded(most)]
    while sizes[-1] > 1:
        sizes.append(rounded(sizes[-1] - 1))
    return sizes
