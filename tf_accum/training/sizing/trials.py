"""One run of a model's step in a given way, real or rehearsed, that can be undone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks import models
from tf_accum.frameworks.keras3.models import STEP_FUNCTIONS
from tf_accum.internals import graphs
from tf_accum.memory import Amount
from tf_accum.overrides import overriding
from tf_accum.runtime.journal import Journal
from tf_accum.runtime.meters import Cost, meter_for
from tf_accum.training.sizing import eager, shapes
from tf_accum.training.sizing.fits import Way
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.refusals import resident_bytes
from tf_accum.training.sizing.rehearsal import Rehearsals

# The most of a step's memory that may go to being able to undo it.
_JOURNAL_SHARE = 0.25
# A run of less than this many seconds is measured again, since machines are noisy.
_WORTH_REPEATING = 1.0


class Owner(Protocol):
    """What sizing needs of the model's `TrainStep`. `name` is that of one of the model's steps."""

    model: keras.Model

    def window_bytes(self, name: str, way: Way) -> int: ...

    def can_shelve(self, name: str) -> bool: ...

    def must_split(self, name: str) -> bool: ...

    def guarding(self, way: Way) -> contextlib.AbstractContextManager[None]: ...

    def announce(self, name: str, *, is_change: bool) -> None: ...


class CannotSample(Exception):
    """The step fails on a part of the batch, for another reason than memory."""


class CannotUndo(Exception):
    """The message says why."""


class Refused(ValueError):
    """The step cannot run at automatic sizes."""


class Trials:
    """For one of a model's steps. All processes of a cluster get the same results.

    Attributes:
        way: That of the run in progress, which the step follows as it is traced. Else None.
        rehearses: Whether that run is only to measure.
        generation: Grows whenever the step's graphs must be traced anew.
    """

    def __init__(self, owner: Owner, name: str, memory_limit: Amount | None) -> None:
        self._owner, self._model, self._name = owner, owner.model, name
        strategy = self._model.distribute_strategy
        # Each worker predicts by itself.
        self.peers = Peers(None if name == "predict_step" else strategy)
        self._meter = meter_for(strategy)
        self.limit, self.journal = Limit(memory_limit, self._meter, self.peers), Journal()
        self.way: Way | None = None
        self.rehearses, self.generation = False, 0
        self.forget_graphs()
        with tf.init_scope(), tf.device("/device:CPU:0"):
            self._size, self._assigned = graphs.local_variable(1, tf.int64), 1

    def read_size(self) -> tf.Tensor:
        return self._size.read_value()

    def forget_graphs(self) -> None:
        self._rehearsals, self._warm = Rehearsals(self._model, self._name), set[Any]()
        self._inlined = _inlined_functions(self._model)

    def attempt(self, way: Way, limit: int, step: Callable[[Way], Any]) -> Any:
        """Returns `step(way)`. If that runs out of memory, it is undone."""
        with self._running(way, limit, rehearses=False):
            try:
                return self._together(lambda: step(way))
            except tf.errors.ResourceExhaustedError as error:
                why = self.journal.why_not_undone()
                if self.peers.most(why is not None)[0]:
                    raise CannotUndo(why or "another worker cannot undo it") from error
                self.journal.undo()
                raise

    def cost(self, batches: Sequence[Any], way: Way, rows: int | None, timed: bool) -> Cost | None:
        """Of so many rows, or of the batches as they are. None says that it ran out of memory."""
        if rows is not None and self.peers.most(not all(map(shapes.can_sample, batches)))[0]:
            raise CannotSample
        try:
            return self._rehearse(batches, way, rows, timed)
        except tf.errors.ResourceExhaustedError:
            return None
        except (CannotUndo, Refused, Warning, OSError):
            raise
        except Exception as error:
            if rows is None:
                raise
            raise CannotSample from error

    def _rehearse(self, batches: Sequence[Any], way: Way, rows: int | None, timed: bool) -> Cost:
        rehearsals, any_rows = self._rehearsals, rows is not None
        before, self._inlined = self._overhead(), _inlined_functions(self._model)
        with self._running(way, self.limit.bytes, rehearses=True):
            step = self._together(lambda: rehearsals.prepare(way, batches, any_rows=any_rows))
        if self.journal.obstacle:
            raise CannotUndo(self.journal.obstacle)
        is_new = step not in self._warm
        self._warm.add(step)
        given = batches if rows is None else [shapes.sample(each, rows) for each in batches]

        def once(measure: Callable[[Callable[[], Any]], Any]) -> list[float]:
            with self._running(way, self.limit.bytes, rehearses=True):
                try:
                    found = self._together(lambda: measure(lambda: step(given)))
                finally:
                    self.journal.undo()
            return self.peers.most(*tf.nest.flatten(found))

        if is_new or timed:
            once(self._meter.seconds)  # It compiles for this shape, and first touches the memory.
        self.limit.read(graph=self._overhead() - before if is_new else 0)
        peak, *times = once(self._meter.cost)
        if times[0] < _WORTH_REPEATING:
            again, seconds = once(self._meter.cost)
            peak, times = min(peak, again), [*times, seconds]
            times += once(self._meter.seconds) if timed else []
        return Cost(int(peak), min(times))

    def _overhead(self) -> int:
        return self._meter.overhead(sum(resident_bytes(self._model)))

    def _together(self, run: Callable[[], Any]) -> Any:
        def own() -> Any:
            try:
                return run()
            except MemoryError as error:  # NumPy's, in an eager step.
                raise tf.errors.ResourceExhaustedError(None, None, str(error)) from error

        try:
            return self.peers.together(own)
        except Exception:
            if self.peers.count > 1:
                # An exchange that was cut short may have left a message under its key.
                self.generation += 1
                self.forget_graphs()
            raise

    @contextlib.contextmanager
    def _running(self, way: Way, limit: int, *, rehearses: bool) -> Iterator[None]:
        if way.size is not None and way.size != self._assigned:
            self._size.assign(way.size)
            self._assigned = way.size
        self.way, self.rehearses = way, rehearses
        try:
            keeping = self.journal.keeping(_JOURNAL_SHARE * limit, rehearses=rehearses)
            with keeping, self._owner.guarding(way), contextlib.ExitStack() as stack:
                for layer, functions in self._inlined:
                    stack.enter_context(overriding(layer, **functions))
                if self._model.run_eagerly:
                    stack.enter_context(
                        eager.undoing(self._model, self.journal, rehearses=rehearses)
                    )
                yield
        finally:
            self.way, self.rehearses = None, False


def _inlined_functions(model: keras.Model) -> list[tuple[keras.Layer, dict[str, Any]]]:
    """The layers' `tf.function`s, which would keep a trace from one way for another."""
    found = []
    for layer in models.layers_of(model):
        functions = {
            name: graphs.inlined(function)
            for name, function in graphs.functions_of(layer).items()
            if not (graphs.asks_for_xla(function) or name in STEP_FUNCTIONS)
        }
        found += [(layer, functions)] * bool(functions)
    return found
