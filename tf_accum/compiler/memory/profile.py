"""The buffers of a step over time, and so its peak for any size of tile."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(eq=False)
class Buffer:
    """It is alive from the moment `first` to the moment `last`. Ops side by side share a moment.

    Attributes:
        owner: The code that made it, such as "layer 'dense'".
        bytes: Its size for the whole batch.
        share: The part of that which a tile of one row has. It is 1 if the buffer is not cut.
        times: How often a tile makes it: more than once within a loop, such as an RNN's.
        copies: How many of those are alive together.
        is_kept: Whether it waits between two loops, and so may go to the shelf.
        is_of_row: Whether it is within a nest on one row, and so has only that row's `bytes`.
        is_sum: Whether it adds up the tiles' terms, as for a weight's gradient.
    """

    owner: str
    bytes: float
    first: int
    last: int
    share: float = 1
    times: int = 1
    copies: int = 1
    is_kept: bool = False
    is_of_row: bool = False
    is_sum: bool = False


class Peak(NamedTuple):
    """In bytes, at the worst moment.

    Attributes:
        tiles: What shrinks with the size of a tile.
        sums: What adds up the tiles' terms.
        held: The other tensors, which are the same for any size.
    """

    tiles: int
    sums: int
    held: int

    @property
    def total(self) -> int:
        return sum(self)


@dataclasses.dataclass
class Profile:
    """In its methods, `size` is the rows of a tile. `shelves` leaves out what is kept.

    Attributes:
        spans: For each step of the schedule: the moments of its loop, or of its run of whole nodes.
    """

    buffers: list[Buffer]
    spans: dict[Any, range] = dataclasses.field(default_factory=dict)

    @property
    def kept(self) -> bool:
        """Whether anything could go to the shelf."""
        return any(each.is_kept for each in self.buffers)

    @property
    def typical_row(self) -> float:
        """The bytes of one row in an op's result, as a mean that weighs each by its bytes."""
        table = self._table
        sizes = table["bytes"] * table["share"] * table["is_cut"]
        return float((sizes**2 * table["times"]).sum() / max((sizes * table["times"]).sum(), 1))

    def peak(self, size: int = 1, *, shelves: bool = False) -> Peak:
        sizes = self._at_peak(size, shelves)
        tiles, sums = (int(sizes[self._table[x]].sum()) for x in ("is_cut", "is_sum"))
        return Peak(tiles, sums, int(sizes.sum()) - tiles - sums)

    def by_owner(self, size: int = 1, *, shelves: bool = False) -> dict[str, int]:
        """What each has alive at the peak, beside the sums."""
        found = collections.Counter[str]()
        for buffer, own in zip(self.buffers, self._at_peak(size, shelves).tolist(), strict=True):
            found[buffer.owner] += 0 if buffer.is_sum else int(own)
        return dict(found)

    def during(self, step: Any, *, shelves: bool = False) -> tuple[int, int]:
        """With tiles of one row: the peak in a step's span, and the bytes that last all of that."""
        span, table, sizes = self.spans[step], self._table, self._sizes(1, shelves)
        lasting = (table["first"] <= span.start) & (span.stop - 1 <= table["last"])
        peak = self._alive(sizes)[span.start : span.stop].max(initial=0)
        return int(peak), int(sizes[lasting & ~table["is_cut"]].sum())

    def _at_peak(self, size: int, shelves: bool) -> np.ndarray:
        """Each buffer's bytes at that moment."""
        table, sizes = self._table, self._sizes(size, shelves)
        worst = self._alive(sizes).argmax()
        return sizes * ((table["first"] <= worst) & (worst <= table["last"]))

    def _sizes(self, size: int, shelves: bool) -> np.ndarray:
        table = self._table
        sizes = table["bytes"] * table["copies"] * np.minimum(table["share"] * size, 1)
        return np.ceil(sizes) * ~(table["is_kept"] & shelves)

    def _alive(self, sizes: np.ndarray) -> np.ndarray:
        """The bytes at each moment."""
        table = self._table
        moments = table["last"].max(initial=0) + 2
        changes = np.bincount(table["first"], sizes, moments)
        return np.cumsum(changes - np.bincount(table["last"] + 1, sizes, moments))

    @functools.cached_property
    def _table(self) -> dict[str, np.ndarray]:
        kinds = {"bytes": float, "share": float, "first": int, "last": int}
        kinds |= {"times": int, "copies": int, "is_kept": bool, "is_of_row": bool, "is_sum": bool}
        table: dict[str, np.ndarray] = {
            name: np.array([getattr(each, name) for each in self.buffers], kind)
            for name, kind in kinds.items()
        }
        return table | {"is_cut": ((table["share"] < 1) | table["is_of_row"]) & ~table["is_sum"]}
