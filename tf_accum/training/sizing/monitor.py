"""Measures a few real steps, to catch memory that a forecast cannot see, as in a custom op."""

import collections
from collections.abc import Callable
from typing import Any

from tf_accum.distribute.peers import Peers
from tf_accum.runtime.meters import Meter
from tf_accum.training.sizing.decisions import Decision
from tf_accum.training.sizing.shapes import Shape

# Other threads allocate too, so a step is taken to need only the least of this many measurements.
LOOKS = 2
# If no shape has come twice in this many batches, a decision stands unmeasured.
_PATIENCE = 16


class Monitor:
    """For one of a model's steps. All processes of a cluster get the same figures.

    A shape's first run is not measured. Tracing, compiling and autotuning then take memory that no
    later step needs.
    """

    def __init__(self, meter: Meter, peers: Peers, *, is_on: bool) -> None:
        self._meter, self._peers, self._is_on = meter, peers, is_on
        self.reopen()

    def is_watching(self, decision: Decision) -> bool:
        return self._is_on and decision not in self._closed

    def run(
        self, decision: Decision, shape: Shape, step: Callable[[], Any]
    ) -> tuple[Any, list[int]]:
        """Returns `step()`. If that was measured, also the decision's peaks so far."""
        shapes, results = self._shapes[decision], []
        # A last batch with fewer rows would make a growing size look cheaper than it is.
        is_due = shape.rows == decision.shape.rows and (decision.is_growing or shape in shapes)
        shapes.append(shape)
        if not is_due:
            if len(shapes) >= _PATIENCE:
                self.close(decision)
            return step(), []
        peak = self._meter.peak(lambda: results.append(step()))
        self._peaks[decision].append(int(self._peers.most(peak)[0]))
        return results[0], self._peaks[decision]

    def reopen(self) -> None:
        """For new graphs."""
        self._shapes: dict[Decision, list[Shape]] = collections.defaultdict(list)
        self._peaks: dict[Decision, list[int]] = collections.defaultdict(list)
        self._closed: set[Decision] = set()

    def close(self, decision: Decision) -> None:
        self._closed.add(decision)
        self._shapes.pop(decision, None)
