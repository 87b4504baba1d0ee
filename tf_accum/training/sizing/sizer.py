"""Runs one of a model's steps on a batch, at a size that fits, and again if it did not."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks import models
from tf_accum.memory import Amount
from tf_accum.runtime.meters import meter_for
from tf_accum.runtime.shelf import Shelf
from tf_accum.training.sizing.attempts import Attempts, CannotUndo
from tf_accum.training.sizing.choosing import Chooser, DoesNotFit
from tf_accum.training.sizing.decisions import Decision, Decisions, Room, Way
from tf_accum.training.sizing.forecast import Forecast, Forecaster, part_shapes
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.monitor import LOOKS, Monitor
from tf_accum.training.sizing.refusals import Account, exhausted
from tf_accum.training.sizing.shapes import Shape, is_uneven, size_of

# A correction has helped if the step then takes less than this much of what it took.
_CLEARLY_LESS = 0.9
_MOST_REMEMBERED = 4096


class Owner(Protocol):
    """What a sizer needs of the model's steps. `name` is that of one of them."""

    model: keras.Model
    memory_limit: Amount | None
    given_size: int | None

    def sharers(self, name: str) -> int: ...

    def must_split(self, name: str) -> bool: ...

    def announce(self, name: str, *, is_change: bool) -> None: ...


class Outlook(NamedTuple):
    """What has been predicted for a batch.

    Attributes:
        decision: If there is a `refusal`, the one that comes nearest.
        forecast: None if the step has no one graph.
    """

    decision: Decision
    forecast: Forecast | None
    limit: Limit
    refusal: str | None = None


class Sizer:
    """For "train_step", "test_step" or "predict_step".

    Attributes:
        latest: The latest batch's shape, and how it ran. One that only has fewer rows than the one
            before, as at an epoch's end, does not count.
        outlook: The latest prediction for a real batch.
        shelf: Each step has its own, since a hook or another thread may predict while one trains.
    """

    def __init__(self, owner: Owner, name: str, forecaster: Forecaster) -> None:
        self._owner, self._name, self._forecaster = owner, name, forecaster
        strategy = owner.model.distribute_strategy
        # Each worker predicts by itself.
        self._peers = Peers(None if name == "predict_step" else strategy)
        self._meter = meter_for(strategy)
        self._runs_here = not isinstance(strategy, tf.distribute.ParameterServerStrategy)
        self._monitor = Monitor(self._meter, self._peers, is_on=self._runs_here)
        self.shelf, self.decisions = Shelf(), Decisions()
        self.attempts = Attempts(owner.model, self._peers, self.shelf)
        self.latest: tuple[Shape, Decision] | None = None
        self.outlook: Outlook | None = None
        self._trained: set[int] | None = None
        self._lock, self._has_changed = threading.RLock(), False
        # The decisions for dense batches by their parts' shapes, as of one version of them.
        self._remembered: tuple[int, dict[Any, tuple[Shape, Decision]]] = -1, {}
        # What a step took before the latest correction, and the scale until then.
        self._corrected: tuple[float, float] | None = math.inf, 1.0

    def forget_graphs(self) -> None:
        """For when the step is to be traced anew. Sizes stand unless other weights are trained."""
        self._forecaster.forget()
        self._monitor.reopen()
        self.attempts.find_functions()
        if self._trained is not None and self._trained != self._trained_now():
            self.decisions.rescale(self.decisions.scale)

    def _trained_now(self) -> set[int]:
        return set(map(id, models.weights_of(self._owner.model, trainable=True)))

    def load(self, stored: dict[str, Any]) -> None:
        """Takes over another run's sizes, as far as they fit here."""
        limit = -int(self._peers.most(-self._limit().utmost)[0])
        self.decisions.load(stored, limit, self._owner.given_size)
        self._monitor.reopen()

    def run(self, batches: Sequence[Any], step: Callable[[Way], Any], specs: Any = None) -> Any:
        """Returns `step(way)`.

        Args:
            batches: What it will give each replica of this process.
            specs: Those for which a replica's step is traced, if not for each batch's own.
        """
        with self._lock:
            if self.outlook and self.outlook.refusal:
                self.outlook = None
            shape, decision = self._decision_for(batches, specs)
            attempt = functools.partial(self._until_it_fits, shape, decision, step, batches, specs)
            if not self._monitor.is_watching(decision):
                return attempt()
            result, peaks = self._monitor.run(decision, shape, attempt)
            if peaks and self.decisions.find(shape) == decision:
                self._learn(decision, peaks)
            return result

    @property
    def settled(self) -> Decision | None:
        """The latest batch's decision, if more batches may follow it with no look between them."""
        decision = self.latest and self.decisions.find(self.latest[0])
        return None if not decision or self._monitor.is_watching(decision) else decision

    def after_failure(
        self, shape: Shape, decision: Decision, error: Exception, batches: Any, specs: Any
    ) -> Decision:
        """Given what `Attempts.run` has raised: returns the next to try, or gives up."""
        if isinstance(error, CannotUndo):
            raise self._account().not_undone(str(error)) from error.__cause__
        self._has_changed = True
        if (size := min(decision.rows_at_once, shape.rows)) > 1:
            return self.decisions.fail(decision, shape, size)
        # Only with a room can one row take less.
        outlook = self.predict(_fullest(batches), shape, specs, failed=decision)
        if self._peers.most(outlook.refusal is not None or not outlook.decision.way.room)[0]:
            raise self._account().ran_out() from error
        self.outlook = outlook
        self.decisions.drop_all_for(shape)
        return self.decisions.add(self._agreed(outlook))

    def predict(
        self, batch: Any, shape: Shape | None = None, specs: Any = None, failed: Any = None
    ) -> Outlook:
        """For one replica's batch. It runs nothing, changes nothing, and asks no other worker.

        Args:
            failed: A decision for one row at a time that has run out of memory.
        """
        shape = shape or self.shape_of([batch])
        forecast = self._forecaster.forecast(batch, specs) if shape.rows else None
        limit = self._limit(forecast)
        if failed and forecast:
            way = failed.way if failed.way.room else failed.way._replace(size=1)
            limit = limit.after_failure(forecast.need(way))
        chooser = self._chooser(shape, limit)
        if not shape.rows:
            return Outlook(Decision(shape, Way(), "it has no rows"), None, chooser.limit)
        if forecast is None:
            return Outlook(chooser.like(self.decisions.chosen), None, chooser.limit)
        try:
            return Outlook(chooser.choose(forecast), forecast, chooser.limit)
        except DoesNotFit as error:
            findings = forecast.trace.findings if error.way.size else None
            held_where = str(findings.held[0]) if findings and findings.held else None
            account = Account(self._owner.model, chooser.limit)
            refusal = account.too_many_gradients(
                forecast.trace.gradient_bytes
            ) or account.too_large(forecast.peak(error.way), shape.rows, held_where)
            nearest = Decision(shape, error.way, "nothing fits", chooser.limit.bytes)
            return Outlook(nearest, forecast, chooser.limit, refusal)

    def shape_of(self, batches: Sequence[Any]) -> Shape:
        """With the rows that one replica computes."""
        shape = Shape.of(batches)
        return shape._replace(rows=-(-shape.rows // self._owner.sharers(self._name)))

    def _decision_for(self, batches: Sequence[Any], specs: Any) -> tuple[Shape, Decision]:
        if self._remembered[0] != self.decisions.version:
            self._remembered = self.decisions.version, {}
        key = _shapes_if_dense(batches) if self._peers.count == 1 else None
        if found := self._remembered[1].get(key):
            return found
        own = self.shape_of(batches)
        most, *extents = map(int, self._peers.most(own.rows, *own.extents))
        shape = Shape(most, tuple(extents))
        decision = self.decisions.find(shape) or self._decide(batches, shape, specs)
        found = shape, self._for_own_size(decision, batches)
        if key and len(self._remembered[1]) < _MOST_REMEMBERED:
            self._remembered[1][key] = found
        return found

    def _for_own_size(self, decision: Decision, batches: Sequence[Any]) -> Decision:
        """Images of about one size share a decision. But each size has its own graph."""
        if not ((room := decision.way.room) and room.is_for_one_size):
            return decision
        parts = zip(room.images, room.shapes, part_shapes(_fullest(batches)), strict=False)
        own = ((*old[:1], *new[1:]) if is_image else old for is_image, old, new in parts)
        room = room._replace(shapes=tuple(own))
        room = self._for_all(room) if self._peers.count > 1 else room
        return dataclasses.replace(decision, way=decision.way._replace(room=room))

    def _decide(self, batches: Sequence[Any], shape: Shape, specs: Any) -> Decision:
        self.outlook = outlook = self.predict(_fullest(batches), shape, specs)
        self.attempts.find_functions()
        self._trained = self._trained_now()
        if self._peers.most(outlook.refusal is not None)[0]:
            why = outlook.refusal or "The batch does not fit on another worker, whose log says why."
            raise exhausted(f"{why} No weight has moved.")
        return self.decisions.add(self._agreed(outlook))

    def _agreed(self, outlook: Outlook) -> Decision:
        """The most careful of all processes' decisions."""
        own, (size, shelf, room) = outlook.decision, outlook.decision.way
        amounts = size, shelf, room and room.bytes, own.limit
        *least, is_growing = self._peers.most(
            *(-(math.inf if x is None else x) for x in amounts), own.is_growing
        )
        agreed = size, shelf, count, limit = [None if math.isinf(x) else int(-x) for x in least]
        if count is not None and self._peers.count > 1:
            assert outlook.forecast is not None
            room = outlook.forecast.room(0)._replace(bytes=count)
            room = self._for_all(room.with_images(are_fixed=own.way.is_for_one_size))
        is_own = agreed[:-1] == list(amounts[:-1])
        reason = own.reason if is_own else "another worker has no room for more"
        return Decision(
            own.shape, Way(size, shelf, room), reason, limit or 0, own.need, bool(is_growing)
        )

    def _for_all(self, room: Room) -> Room:
        """One for the largest of all processes' batches. They then trace at the same times."""
        sizes = map(int, self._peers.most(*tf.nest.flatten(room)))
        return tf.nest.pack_sequence_as(room, list(sizes))

    def _until_it_fits(
        self, shape: Shape, decision: Decision, step: Callable[[Way], Any], *given: Any
    ) -> Any:
        while True:
            try:
                result = self.attempts.run(decision, step)
                break
            except (tf.errors.ResourceExhaustedError, CannotUndo) as error:
                decision = self.after_failure(shape, decision, error, *given)
        known, earlier = self.latest or (shape, None)
        if not (earlier and known.rows > shape.rows and earlier.way == decision.way):
            self.latest = shape, decision
        self._owner.announce(self._name, is_change=self._has_changed)
        self._has_changed = False
        return result

    def _learn(self, decision: Decision, peaks: list[int]) -> None:
        """From what real steps have taken."""
        if decision.is_growing:
            limit = self._limit()._replace(bytes=decision.limit)
            grown = self._chooser(decision.shape, limit).grown(decision, peaks[-1])
            if grown.way != decision.way:
                self.decisions.add(grown)
            if grown.way != decision.way or len(peaks) > LOOKS:
                self._monitor.close(decision)
            return
        forecast = self.outlook and self.outlook.forecast
        excused = forecast.excused_bytes(self._meter) if forecast else 0
        taken = min(peaks) - self._peers.most(excused)[0]
        if taken <= decision.limit or len(peaks) >= LOOKS:
            self._monitor.close(decision)
        if taken > decision.limit and len(peaks) >= LOOKS:
            self._correct(decision, taken)

    def _correct(self, decision: Decision, taken: float) -> None:
        if self._corrected is None:
            return
        (before, scale), self._has_changed = self._corrected, True
        if taken < _CLEARLY_LESS * before:
            self._corrected = taken, self.decisions.scale
            need = -self._peers.most(-decision.need)[0]
            self.decisions.rescale(self.decisions.scale * taken / max(need, 1))
        else:  # A smaller size has saved nothing, so the memory is something else's.
            self._corrected = None
            self.decisions.rescale(scale)

    def _chooser(self, shape: Shape, limit: Limit) -> Chooser:
        return Chooser(
            shape,
            limit,
            self._meter.is_of_host,
            self._owner.must_split(self._name),
            self.decisions.scale,
            self._owner.given_size,
            may_shelve=self._runs_here and self._name == "train_step",
        )

    def _limit(self, forecast: Forecast | None = None) -> Limit:
        graph_bytes = forecast.graph_bytes if forecast else 0
        return Limit.read(self._owner.memory_limit, self._meter, graph_bytes)

    def _account(self) -> Account:
        return Account(self._owner.model, self.outlook.limit if self.outlook else self._limit())


def _fullest(batches: Sequence[Any]) -> Any:
    return max(batches, key=lambda each: size_of([each])[::-1])


def _shapes_if_dense(batches: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a decision depends on, unless rows may differ in size."""
    parts = [part for part in tf.nest.flatten(batches) if part is not None]
    if any(map(is_uneven, parts)):
        return None
    return tuple(tuple(getattr(part, "shape", ())) for part in parts)
