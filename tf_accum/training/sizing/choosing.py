"""Chooses a size from a forecast. The same forecast and limit always give the same one."""

import bisect
import dataclasses
import math
from collections.abc import Sequence

from tf_accum.memory import in_words
from tf_accum.training.sizing.decisions import USABLE, Decision, Way
from tf_accum.training.sizing.forecast import Forecast
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.shapes import Shape

# A CPU is fastest when an op's tensors are about this large: its overhead is then small, and they
# still fit in the caches. But each micro-batch also reads the weights and adds to their gradients,
# so all its tensors together should be this many times as large as those.
_AMPLE_BYTES, _AMPLE_OVER_GRADIENTS = 6 << 20, 4
# The shelf is slow, but not as slow as micro-batches that are this many times smaller.
_WORTH_SHELVING = 16
# Of the room that is left. Tiles that stay among others that go leave gaps in the heap.
_KEPT_ON_A_CPU = 0.6
# Of the room, beside a given size.
_KEPT_WITHOUT_A_FORECAST = 0.5
GIVEN = "it is the micro_batch_size that was given"


class DoesNotFit(Exception):
    """Nothing does. `way` is the one that comes nearest."""

    def __init__(self, way: Way) -> None:
        super().__init__()
        self.way = way


@dataclasses.dataclass
class Chooser:
    """For one batch.

    Attributes:
        is_for_cpu: A GPU is fastest with the largest size that fits, and a CPU is not.
        must_split: Whether the batch has to be in two micro-batches at least.
        scale: What to multiply the forecast by.
        given: The `micro_batch_size`, if that is a number. No size is larger.
        may_shelve: Whether the step could use the shelf, should it have no forecast.
    """

    shape: Shape
    limit: Limit
    is_for_cpu: bool = False
    must_split: bool = False
    scale: float = 1.0
    given: int | None = None
    may_shelve: bool = False

    @property
    def _room(self) -> float:
        return USABLE * self.limit.bytes

    @property
    def _most(self) -> int:
        if self.given:
            return min(self.given, self.shape.rows)
        return max(self.shape.rows // 2, 1) if self.must_split else self.shape.rows

    def choose(self, forecast: Forecast) -> Decision:
        """Raises `DoesNotFit`."""
        self._forecast = forecast
        may_be_whole = self._most == self.shape.rows
        if (need := forecast.need_with_shared_pairs()) and self.scale * need <= self._room:
            shared = self._in_a_room(self._nested(self.scale * need), Way(1), self.scale * need)
            return dataclasses.replace(shared, reason="no replica is to hold all of a loss's pairs")
        if may_be_whole and self._need(Way()) <= self._room:
            return self._decision(Way())
        if forecast.trace.gradient_bytes > self.limit.utmost:
            raise DoesNotFit(Way())
        if not forecast.can_cut:
            # Each call's result is then held for the whole batch, which this cannot see.
            return self.growing(int(self.shape.rows * self._room / self._need(Way()) / 4))
        if self.given and not may_be_whole and self._need(Way(self.given)) <= self._room:
            return self._decision(Way(self.given), GIVEN)
        ways = [Way()] * may_be_whole + [Way(1)] + [Way(1, 0)] * forecast.can_shelve
        least = min(ways[:1] if self.shape.rows == 1 else ways, key=self._need)
        if self._need(least) > self._room and (decision := self._beyond_rows(least)):
            return decision
        if least.size is None:
            return self._decision(least)
        # A batch that would otherwise be refused may have a part of the margin.
        floor = self._need(least)
        room = max(self._room, floor + max(self.limit.utmost - floor, 0) / 4 * (floor > self._room))
        size = self._largest(None, room)
        if forecast.can_shelve:
            shelved = self._largest(0, (floor + room) / 2)
            if min(shelved, self._ample()) >= _WORTH_SHELVING * size:
                return self._split(max(shelved, 1), int(room))
        return self._split(max(size, 1), None)

    def _beyond_rows(self, by_rows: Way) -> Decision | None:
        """None if nothing fits the room, but `by_rows` can do with a part of the margin."""
        forecast, nearest = self._forecast, self._nested(self._room)
        if (floor := self._need(nearest)) <= self._room:
            return self._in_a_room(nearest, by_rows, self._room)
        if forecast.is_guessed:
            if floor > self._need(by_rows) / 2:
                return self.growing(1, shelf=by_rows.shelf)
            need = floor / USABLE
        elif forecast.need(by_rows) <= self.limit.utmost:
            return None
        elif forecast.need(nearest) <= self.limit.utmost:
            need = max((floor + self.limit.utmost) / 2, floor)
        else:
            raise DoesNotFit(min(by_rows, nearest, key=self._need))
        # The nearest way may be far slower than one that needs a little more.
        way = self._nested(need)
        return self._in_a_room(way if self._need(way) <= need else nearest, by_rows, need)

    def _nested(self, need: float) -> Way:
        """The way that cuts a row further. If none needs so little, the one that comes nearest."""
        forecast, room = self._forecast, self._forecast.room(need / self.scale)
        best = Way(1, None, room)
        shelved, may_shelve = Way(1, 0, room), forecast.trace.can_shelve
        if may_shelve and self._need(best) > need:
            best = min(best, shelved, key=self._need)
        elif may_shelve and forecast.is_quicker_with_sweeps(best) and self._need(shelved) <= need:
            best = shelved
        return best._replace(room=room.with_images()) if forecast.nested(best).has_sweeps else best

    def _in_a_room(self, way: Way, by_rows: Way, need: float) -> Decision:
        """If only the work between the loops is cut further, those may take more rows."""
        if not self._forecast.nested(way).schedule.nests:
            sizes = range(1, min(self._ample(), self._most) + 1)
            most = bisect.bisect_right(sizes, need, key=lambda x: self._need(way._replace(size=x)))
            way = way._replace(size=even_size(self.shape.rows, most))
        return self._decision(self._with_shelf(way, need), f"one row {self._would_need(by_rows)}")

    def _with_shelf(self, way: Way, room: float) -> Way:
        """If it has a shelf, what is kept stays on the device as far as there is room."""
        left = max(room - self._need(way), 0) * (_KEPT_ON_A_CPU if self.is_for_cpu else 1)
        return way if way.shelf is None else way._replace(shelf=int(left))

    def _need(self, way: Way) -> float:
        return self.scale * self._forecast.need(way)

    def _largest(self, shelf: int | None, room: float) -> int:
        """0 if no size fits."""
        sizes = range(1, self._most + 1)
        return bisect.bisect_right(sizes, room, key=lambda size: self._need(Way(size, shelf)))

    def _ample(self) -> int:
        """The largest size that brings speed."""
        if self.given or not self.is_for_cpu:
            return self._most
        forecast, shelf = self._forecast, 0 if self._forecast.can_shelve else None
        least = forecast.peak(Way(1, shelf))
        for_gradients = self.scale * (least.total + _AMPLE_OVER_GRADIENTS * least.sums)
        for_ops = int(_AMPLE_BYTES / max(forecast.typical_row, 1))
        return min(max(self._largest(shelf, for_gradients), for_ops, 1), self._most)

    def _split(self, fitting: int, room_with_shelf: int | None) -> Decision:
        ample = self._ample()
        size = min(fitting, ample)
        size = size if size == self.given else even_size(self.shape.rows, size)
        way = Way(size, None if room_with_shelf is None else 0)
        if size == self.given:
            reason = GIVEN
        elif size == self._most < self.shape.rows:
            reason = "the noise scale needs two micro-batches"
        elif ample < fitting:
            reason = f"larger ones are no faster on a CPU. All rows {self._would_need(Way())}"
        else:
            larger = Way() if 2 * size > self.shape.rows else way._replace(size=2 * size)
            reason = f"{larger.size or self.shape.rows:,} {self._would_need(larger)}"
        return self._decision(self._with_shelf(way, room_with_shelf or 0), reason)

    def _would_need(self, way: Way) -> str:
        return f"would need {self._with_margin(way)}, and {self.limit}"

    def _with_margin(self, way: Way) -> str:
        """So that it compares with the limit."""
        return in_words(int(self._need(way) / USABLE))

    def _decision(self, way: Way, reason: str = "") -> Decision:
        reason = reason or f"it needs {self._with_margin(way)}, and {self.limit}"
        if self.scale > 1:
            reason += f". Real steps took {self.scale:.1f} times the prediction"
        need = self._need(way._replace(shelf=way.shelf and 0)) + (way.shelf or 0)
        return Decision(self.shape, way, reason, self.limit.bytes, int(need))

    def growing(self, size: int, need: int = 0, shelf: int | None = None) -> Decision:
        """For a step with no forecast to go by. It begins small, and real steps show what fits."""
        if shelf is None and self.given and self.may_shelve:
            shelf = int(self._room * _KEPT_WITHOUT_A_FORECAST)
        is_whole = size >= self.shape.rows == self._most and shelf is None
        size = min(size, self._most)
        even = size if size == self.given else even_size(self.shape.rows, size)
        way = Way(None if is_whole else even, shelf)
        reason = f"no graph tells its memory, so the size follows real steps, and {self.limit}"
        return Decision(self.shape, way, reason, self.limit.bytes, need, size < self._most)

    def like(self, earlier: Sequence[Decision]) -> Decision:
        """Such a step's first size for a shape. Memory grows at most with the square of a row."""
        growths = ((each, max(self.shape.growth(each.shape), 1)) for each in earlier)
        sizes = (each.rows_at_once / growth**2 for each, growth in growths)
        return self.growing(int(max(sizes, default=1)))

    def grown(self, decision: Decision, peak: int) -> Decision:
        """After a real step has taken `peak` bytes. Memory grows at most with the size."""
        times = min(int(self._room / max(peak, 1)), 4)
        if times * decision.rows_at_once >= self.shape.rows:
            times = min(int(self._room / max(2 * peak, 1)), 4)  # Whole steps hold more.
        times = max(times, 1)
        return self.growing(times * decision.rows_at_once, times * peak, decision.way.shelf)


def even_size(rows: int, most: int) -> int:
    """One that divides the batch, if more than half of `most` does. XLA compiles for each size."""
    most = max(most, 1)
    dividing = (size for size in range(most, most // 2, -1) if rows % size == 0)
    return next(dividing, math.ceil(rows / math.ceil(rows / most)))
