"""The bytes that a step may add to the model and the optimizer."""

from tf_accum.memory import in_words
from tf_accum.sizing.meters import Meter
from tf_accum.sizing.peers import Peers

# Of what is free. The rest is for the input pipeline, and for whatever else runs.
_SHARE = 0.9
# The real step has an update too, and Keras traces it again for a last, smaller batch.
_GRAPHS_TO_COME = 2


class Limit:
    """The `memory_limit` that was given, or what is free if that is less."""

    def __init__(self, given: int | None, meter: Meter, peers: Peers) -> None:
        self._given, self._meter, self._peers = given, meter, peers
        self.bytes, self._whose = given or 0, "the device"

    def read(self, graph: int = 0) -> None:
        """`graph` is what a trace of the step has just taken."""
        free, self._whose = self._meter.free()
        own = max(_SHARE * (free - _GRAPHS_TO_COME * max(graph, 0)), 0)
        self.bytes = -int(self._peers.most(-min(own, self._given or own))[0])

    @property
    def is_given(self) -> bool:
        return self.bytes == self._given

    def __str__(self) -> str:
        amount = in_words(self.bytes)
        return (
            f"memory_limit is {amount}" if self.is_given else f"{self._whose} has {amount} to spare"
        )
