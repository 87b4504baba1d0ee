"""The sizes that have been chosen, and the batches for which each holds."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tf_accum.training.sizing.shapes import Shape

# Of a limit. The rest is for the allocator's gaps, and for errors of the prediction.
USABLE = 0.75
# A size serves rows that are up to this many times smaller. Still smaller ones get their own.
_NEAR = 1.25
# Each room takes a graph of its own, and so serves rows from the first to the second of these times
# its own. Its margin covers the longer ones.
_LEAST_IN_A_ROOM, _MOST_IN_A_ROOM = 0.5, 1.125
# What is free varies by this much from run to run, which the margin can take.
_SAME_MACHINE = 0.85
# The graphs for so many sizes of a tiled image stay. That of the size used longest ago goes first.
_MOST_SIZES_KEPT = 4
# Of a batch's largest part. A smaller one is no image, or no more than a sweep can take whole.
_LEAST_IMAGE = 1 / 256


class Room(NamedTuple):
    """What the compiler needs to cut the work on one row further.

    Attributes:
        bytes: Those that the step's tensors may take.
        shapes, rows, longest_row: Of the batch that it is planned for, as `Extents` takes them.
        update_bytes: What the update takes beside the gradients.
        images: If its plan has sweeps: for each part, whether that holds only for rows of just
            that shape. A list of boxes beside an image may still vary.
    """

    bytes: int
    shapes: tuple[tuple[int, ...], ...]
    rows: int
    longest_row: int = 0
    update_bytes: int = 0
    images: tuple[bool, ...] = ()

    @property
    def is_for_one_size(self) -> bool:
        return any(self.images)

    def with_images(self, *, are_fixed: bool = True) -> "Room":
        sizes = [math.prod(shape[1:]) for shape in self.shapes]
        least = max(sizes, default=0) * _LEAST_IMAGE
        return self._replace(images=tuple(are_fixed and size >= least for size in sizes))


class Way(NamedTuple):
    """How a batch runs.

    Attributes:
        size: The most rows of a micro-batch; None for the whole batch at once.
        shelf: The most bytes that stages keep on the device; None if all stay there.
        room: None unless micro-batches alone cannot meet the limit.
    """

    size: int | None = None
    shelf: int | None = None
    room: Room | None = None

    @property
    def is_for_one_size(self) -> bool:
        return bool(self.room and self.room.is_for_one_size)

    @property
    def variant(self) -> tuple[Any, ...]:
        """Ways that agree in this share a graph."""
        return self.size is not None, self.shelf is not None, self.room


class ByWay:
    """Keeps what has been traced for each way, but for only a few sizes of a tiled image."""

    def __init__(self) -> None:
        self._kept: dict[Any, dict[Any, Any]] = {}

    def get(self, way: Way, key: Any, make: Callable[[], Any]) -> Any:
        """Calls `make` once for each key, among the ways that share a graph."""
        if key not in (own := self.of(way)):
            own[key] = make()
        return own[key]

    def values(self) -> list[dict[Any, Any]]:
        return list(self._kept.values())

    def of(self, way: Way) -> dict[Any, Any]:
        if way.is_for_one_size:
            self._kept[way.variant] = self._kept.pop(way.variant, {})
            sizes = [each for each in self._kept if each[-1] and each[-1].is_for_one_size]
            for variant in sizes[:-_MOST_SIZES_KEPT]:
                del self._kept[variant]
        return self._kept.setdefault(way.variant, {})


@dataclasses.dataclass(frozen=True)
class Decision:
    """The way for one shape.

    Attributes:
        reason: Why, as the end of a sentence.
        limit: The bytes that a step had.
        need: Those that it is expected to take.
        is_growing: Whether no prediction bounds the size, which then grows with each real step.
    """

    shape: Shape
    way: Way
    reason: str
    limit: int = 0
    need: int = 0
    is_growing: bool = False

    @property
    def rows_at_once(self) -> int:
        return min(self.way.size or self.shape.rows, self.shape.rows)

    def covers(self, shape: Shape) -> bool:
        growth, least, most = shape.growth(self.shape), 1 / _NEAR if self.way.size else 0, 1.0
        if self.way.room:
            has_margin = self.need * _MOST_IN_A_ROOM**2 <= self.limit
            least, most = _LEAST_IN_A_ROOM, _MOST_IN_A_ROOM if has_margin else 1
        return shape.rows <= self.shape.rows and least <= growth <= most


class Decisions:
    """Those of one of a model's steps. The same entries always give the same answers.

    Attributes:
        scale: How many times its prediction a real step has taken, if that passed the limit.
        version: Grows with every change.
    """

    def __init__(self) -> None:
        self.scale, self.version = 1.0, 0
        self.chosen: list[Decision] = []
        self._failed: list[tuple[Shape, int]] = []

    @property
    def summary(self) -> Any:
        """Changes with each new size, but not with each new shape that gets a known one."""
        return (
            {(each.way.size, each.way.room) for each in self.chosen},
            len(self._failed),
            self.scale,
        )

    def find(self, shape: Shape) -> Decision | None:
        found = [each for each in self.chosen if each.covers(shape)]
        swept = [each for each in self.chosen if each.way.is_for_one_size]
        if len(swept) == 1 and swept[0].shape.extents != shape.extents:
            # Sizes turn out to vary, so it is worth a look for one graph that serves many.
            found = [each for each in found if each is not swept[0]]
        best = max(found, key=_merit, default=None)
        return best and self._below_failures(best, shape)

    def add(self, decision: Decision) -> Decision:
        self.chosen = [each for each in self.chosen if each.shape != decision.shape] + [decision]
        self.version += 1
        return self._below_failures(decision, decision.shape)

    def drop_all_for(self, shape: Shape) -> None:
        self.chosen = [each for each in self.chosen if not each.covers(shape)]

    def rescale(self, scale: float) -> None:
        """All sizes are then chosen anew."""
        self.scale, self.chosen, self.version = scale, [], self.version + 1

    def fail(self, decision: Decision, shape: Shape, size: int) -> Decision:
        """Notes that `size` rows ran out of memory, and returns the next to try."""
        self._failed.append((shape, size))
        self.version += 1
        return self._below_failures(decision, shape)

    def _below_failures(self, decision: Decision, shape: Shape) -> Decision:
        sizes = [size for each, size in self._failed if each.growth(shape) <= _NEAR]
        if not sizes or min(decision.rows_at_once, shape.rows) <= (half := min(sizes) // 2):
            return decision
        reason, way = f"{min(sizes):,} rows ran out of memory", decision.way._replace(size=half)
        return dataclasses.replace(decision, way=way, reason=reason, is_growing=False)

    def export(self) -> dict[str, Any]:
        """As JSON can hold it."""
        chosen = list(map(vars, self.chosen))
        return {"chosen": chosen, "failed": list(self._failed), "scale": self.scale}

    def load(self, stored: dict[str, Any], limit: int, most: int | None = None) -> None:
        """Takes over another run's sizes, within the bytes and the `most` rows that hold now."""

        def shape_of(pair: Any) -> Shape:
            return Shape(pair[0], tuple(pair[1]))

        def fits(own: Decision) -> bool:
            is_as_before = limit >= max(_SAME_MACHINE * own.limit, own.need)
            is_allowed = most is None or own.rows_at_once <= most
            return is_allowed and (is_as_before or own.need <= USABLE * limit)

        chosen = (
            Decision(**each | {"shape": shape_of(each["shape"]), "way": _way_of(*each["way"])})
            for each in stored["chosen"]
        )
        self.chosen, self.scale = list(filter(fits, chosen)), stored["scale"]
        self._failed = [(shape_of(shape), size) for shape, size in stored["failed"]]
        self.version += 1


def _merit(decision: Decision) -> tuple[float, ...]:
    size, _, room = decision.way
    return size or math.inf, room is None, -sum(decision.shape.extents) if room else 0


def _way_of(size: int | None, shelf: int | None, room: Any = None) -> Way:
    """From JSON's lists."""

    def frozen(own: Any) -> Any:
        return tuple(map(frozen, own)) if isinstance(own, list | tuple) else own

    return Way(size, shelf, room and Room(*frozen(room)))


def from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """That format has the window's bytes apart, as "fixed"."""
    names = "shape", "way", "reason", "limit"
    chosen = [
        {name: each[name] for name in names} | {"need": each["fixed"] + each["need"]}
        for each in stored["measured"]
    ]
    return {"chosen": chosen, "failed": stored["failed"], "scale": 1.0}
