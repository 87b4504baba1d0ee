"""The bytes that a step may add to the model and the optimizer."""

from typing import NamedTuple

from tf_accum.memory import Amount, Percent, in_bytes, in_words
from tf_accum.runtime.meters import Meter

# Of what is free. The rest is for the input pipeline, and for whatever else runs.
_SHARE = 0.9
# The real step is traced, and again when shapes first vary or it is first split. That may never be,
# so room for those graphs takes at most this much of what is free.
_GRAPHS_TO_COME, _MOST_FOR_GRAPHS = 2, 2 / 3
# What is free differs a little from run to run. Only its leading bits count, so sizes do not.
_BITS = 4
# With a size's margin, that halves the need.
_AFTER_FAILURE = 2 / 3


class Limit(NamedTuple):
    """The `memory_limit` that was given, or what is free if that is less.

    Attributes:
        bytes: What to plan with.
        utmost: What may be used rather than give up.
        spare: What that would be if no limit were given.
        whose: The free memory's, such as "the container".
        has_failed: Whether it is less than either, because a step has run out of memory.
    """

    bytes: int
    utmost: int
    spare: int
    whose: str
    is_given: bool
    has_failed: bool = False

    @classmethod
    def read(cls, amount: Amount | None, meter: Meter, graph_bytes: int = 0) -> "Limit":
        """`graph_bytes` is what one of the step's graphs will take of the host's memory."""
        free, whose = meter.free()
        free, graph_bytes = max(free, 0), graph_bytes * meter.is_of_host
        kept = (min(n * graph_bytes, _MOST_FOR_GRAPHS * free) for n in (_GRAPHS_TO_COME, 1))
        planned, spare = (_rounded(_SHARE * (free - each)) for each in kept)
        given = in_bytes(amount, _rounded(free)) if isinstance(amount, Percent) else amount
        if given is None:
            return cls(planned, spare, spare, whose, False)
        return cls(min(planned, given), min(spare, given), spare, whose, given <= planned)

    def after_failure(self, need: int) -> "Limit":
        """For a step that has run out of memory, though it was predicted to `need` so much."""
        most = min(int(_AFTER_FAILURE * need), self.bytes)
        return self._replace(bytes=most, utmost=most, has_failed=True)

    def __str__(self) -> str:
        amount = in_words(self.bytes)
        if self.has_failed:
            return f"a step with more than {amount} ran out of memory"
        return (
            f"memory_limit is {amount}" if self.is_given else f"{self.whose} has {amount} to spare"
        )


def _rounded(count: float) -> int:
    dropped = max(int(count).bit_length() - _BITS, 0)
    return int(count) >> dropped << dropped
