"""Runs one of a model's steps on a batch, at a size that fits, and again if it did not."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.memory import Amount
from tf_accum.runtime.meters import Cost
from tf_accum.training.sizing.fits import Fit, Fits, Way
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.refusals import Account
from tf_accum.training.sizing.search import DoesNotFit, Search
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.sizing.trials import CannotUndo, Owner, Trials


class Sizer:
    """For "train_step", "test_step" or "predict_step".

    Attributes:
        latest: The latest batch's shape, and how it ran. One that only has fewer rows than the one
            before, as at an epoch's end, does not count.
        version: Grows whenever `fits` changes.
    """

    def __init__(self, owner: Owner, name: str, memory_limit: Amount | None) -> None:
        self._owner, self._name = owner, name
        self.trials, self.fits, self.version = Trials(owner, name, memory_limit), Fits(), 0
        self.latest: tuple[Shape, Fit] | None = None
        self._lock = threading.RLock()

    def load(self, stored: dict[str, Any]) -> None:
        """Takes over another run's sizes, as far as they fit here."""
        self.trials.limit.read()
        self.fits.load(stored, self.trials.limit.bytes)

    def run(self, batches: Sequence[Any], step: Callable[[Way], Any]) -> Any:
        """Returns `step(way)`. `batches` has what it will give each replica of this process."""
        with self._lock:
            batches = rows.as_tensors(list(batches))
            own = Shape.of(batches)
            most, *extents = map(int, self.trials.peers.most(own.rows, *own.extents))
            shape = Shape(most, tuple(extents))
            first = fit = self.fits.find(shape) or self._measure(batches, shape)
            while True:
                try:
                    result = self.trials.attempt(fit.way, fit.limit, step)
                    break
                except CannotUndo as why:
                    raise self._account(fit.way).not_undone(str(why)) from why.__cause__
                except tf.errors.ResourceExhaustedError as error:
                    if (size := min(fit.way.size or most, most)) <= 1:
                        raise self._account(fit.way).too_large(None, None) from error
                    fit = self.fits.fail(fit, shape, size)
                    self.version += 1
            self._note(shape, fit)
            self._owner.announce(self._name, is_change=fit is not first)
            return result

    def _note(self, shape: Shape, fit: Fit) -> None:
        known, earlier = self.latest or (shape, None)
        if not (earlier and known.rows > shape.rows and earlier.way == fit.way):
            self.latest = shape, fit

    def _measure(self, batches: Sequence[Any], shape: Shape) -> Fit:
        if not shape.rows:
            return Fit(shape, Way(), "it has no rows")
        limit = self.trials.limit
        limit.read()
        probe = _Probe(self._owner, self._name, self.trials, batches, limit)
        try:
            fit = Search(probe, shape, must_split=self._owner.must_split(self._name)).run()
        except DoesNotFit as error:
            account = self._account(Way(1 if shape.rows > 1 else None))
            raise account.too_large(error.row, error.held) from None
        except CannotUndo as why:
            reason = f"the step cannot be measured, because {why}"
            warnings.warn(
                f"Batches run whole: {reason}. Give micro_batch_size a number.", stacklevel=2
            )
            fit = Fit(shape, Way(), reason, limit.bytes)
        self.version += 1
        return self.fits.add(fit)

    def _account(self, way: Way) -> Account:
        owner = self._owner
        return Account(owner.model, self.trials.limit, owner.window_bytes(self._name, way))


@dataclasses.dataclass
class _Probe:
    owner: Owner
    name: str
    trials: Trials
    batches: Sequence[Any]
    limit: Limit

    def __call__(self, way: Way, rows: int | None, *, timed: bool) -> Cost | None:
        return self.trials.cost(self.batches, way, rows, timed)

    def fixed(self, way: Way) -> int:
        return self.owner.window_bytes(self.name, way)

    def can_shelve(self) -> bool:
        return self.owner.can_shelve(self.name)
