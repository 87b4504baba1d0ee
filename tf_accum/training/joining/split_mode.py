"""Split mode, beside the settings of a model whose window spans batches."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tf_accum.overrides import overriding
from tf_accum.training.accumulation import Accumulation
from tf_accum.training.automatic import TRAIN
from tf_accum.training.optimizer import accumulating_through
from tf_accum.training.step import TrainStep


class SplitMode:
    """It has its own sizes and graphs, so the model can also run as its settings say.

    Attributes:
        step: The one that runs whole batches. It is the model's own, if that is in split mode.
    """

    def __init__(self, owner: TrainStep) -> None:
        self._owner = owner
        self._accumulation: Accumulation | None = None
        self.step = owner if owner.has_one_batch else owner.for_one_batch()

    def forget_optimizer(self) -> None:
        """For when the model may have another."""
        self._accumulation = None

    @contextlib.contextmanager
    def active(self) -> Iterator[TrainStep]:
        owner, own = self._owner, self._owner.accumulation
        with contextlib.ExitStack() as stack:
            if self.step is not owner:
                stack.enter_context(overriding(owner, stand_in=self.step))
            if self.step is not owner and own is not None:
                twin = self._accumulation = self._accumulation or own.for_one_batch()
                twin.unloaded = own.unloaded
                stack.callback(lambda: setattr(own, "unloaded", twin.unloaded))
                stack.enter_context(accumulating_through(owner.model.optimizer, twin))
            yield self.step

    def follow(self, rows: int, *, may_shrink: bool) -> None:
        """Unless the user has given a size, the micro-batches are as large as the batches were.

        A new size takes a new forecast, so one that is less than twice too large stays.
        """
        automatic = self.step.automatic
        if self._owner.splits or automatic is None:
            return
        size = automatic.given_size or 0
        if rows > size or (may_shrink and 0 < 2 * rows <= size):
            automatic.given_size, decisions = rows, automatic.sizers[TRAIN].decisions
            decisions.rescale(decisions.scale)

    def export(self) -> dict[str, Any]:
        """As JSON can hold it."""
        if self.step is self._owner or not (automatic := self.step.automatic):
            return {}
        return {"given_size": automatic.given_size, "sizes": automatic.export()}

    def load(self, stored: dict[str, Any]) -> None:
        if stored and self.step is not self._owner and (automatic := self.step.automatic):
            if not self._owner.splits:
                automatic.given_size = stored["given_size"]
            automatic.load(stored["sizes"])
