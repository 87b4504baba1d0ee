"""The bytes that a step may add to the model and the optimizer."""

from tf_accum.distribute.peers import Peers
from tf_accum.memory import Amount, Percent, in_bytes, in_words
from tf_accum.runtime.meters import Meter

# Of what is free. The rest is for the input pipeline, and for whatever else runs.
_SHARE = 0.9
# The real step is traced whole and split, and each again when shapes first vary. They may never be,
# so room for them takes at most this much of what is free.
_GRAPHS_TO_COME, _MOST_FOR_GRAPHS = 4, 2 / 3


class Limit:
    """The `memory_limit` that was given, or what is free if that is less.

    Attributes:
        bytes: What to plan with.
        utmost: What may be used rather than give up, with room for only one more graph.
    """

    def __init__(self, given: Amount | None, meter: Meter, peers: Peers) -> None:
        self._amount, self._meter, self._peers = given, meter, peers
        self._given = None if isinstance(given, Percent) else given
        self.bytes, self._whose = self._given or 0, "the device"
        self.utmost, self._graph = self.bytes, 0

    def read(self, graph: int = 0) -> None:
        """`graph` is what a trace of the step has just taken."""
        free, self._whose = self._meter.free()
        self._graph, free = max(self._graph, graph), max(free, 0)
        self._given = None if self._amount is None else in_bytes(self._amount, free)
        kept = (min(n * self._graph, _MOST_FOR_GRAPHS * free) for n in (_GRAPHS_TO_COME, 1))
        own = [min(_SHARE * (free - each), self._given or free) for each in kept]
        self.bytes, self.utmost = (-int(each) for each in self._peers.most(-own[0], -own[1]))

    @property
    def is_given(self) -> bool:
        return self.bytes == self._given

    def __str__(self) -> str:
        amount = in_words(self.bytes)
        return (
            f"memory_limit is {amount}" if self.is_given else f"{self._whose} has {amount} to spare"
        )
