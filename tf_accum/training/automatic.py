"""`micro_batch_size="auto"`: joins a model's three steps to their sizers."""

import contextlib
import functools
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.frameworks import models, optimizers
from tf_accum.internals import graphs
from tf_accum.memory import Amount
from tf_accum.runtime.shelf import Shelf
from tf_accum.training import explanation, gates
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.explanation import Choice
from tf_accum.training.sizing import eager
from tf_accum.training.sizing.fits import Way
from tf_accum.training.sizing.sizer import Sizer
from tf_accum.training.sizing.trials import Refused

STEPS = TRAIN, TEST, PREDICT = "train_step", "test_step", "predict_step"
_FORMAT_VERSION = 1
_LOG = logging.getLogger("tf_accum")


class Automatic:
    """Lasts until the model is compiled or given to `accumulate` again.

    Attributes:
        sizers: By the names of the steps.
        choices: By a step's name, and the variant of its way.
        ticket: On parameter servers, the size in the graph that is being traced for the workers.
    """

    def __init__(
        self,
        model: keras.Model,
        memory_limit: Amount | None,
        accumulation: Callable[[], Accumulation | None],
        shelf: Shelf,
        trims: Callable[[str], bool],
    ) -> None:
        self.model, self._accumulation, self._shelf = model, accumulation, shelf
        self._trims = trims
        self.sizers = {name: Sizer(self, name, memory_limit) for name in STEPS}
        self.choices: dict[tuple[str, Any], Choice] = {}
        self.ticket: tf.Tensor | None = None
        self._rehearsed: Choice | None = None
        self._closed: gates.Closed | None = None
        self._waiting: gates.Waiting | None = None
        self._announced: set[str] = set()

    # For the step, as it runs or is traced.

    def way_of(self, name: str) -> Way:
        sizer = self.sizers[name]
        if sizer.trials.way is None and sizer.latest is None:
            warnings.warn(
                f"{name} was called by something other than Keras's own functions or a Trainer, so "
                "no size has been measured, and batches run whole. Give micro_batch_size a number.",
                stacklevel=2,
            )
        return sizer.trials.way or (sizer.latest[1].way if sizer.latest else Way())

    def size_of(self, name: str, way: Way) -> rows.Size:
        trials = self.sizers[name].trials
        if way.size is None:
            return rows.ALL
        if tf.executing_eagerly() or trials.way is None:
            return way.size
        return trials.read_size if self.ticket is None else lambda: self.ticket

    def windows(self, accumulation: Accumulation) -> Any:
        trials = self.sizers[TRAIN].trials
        if trials.way is None:
            return accumulation
        # All replicas share them.
        if self._closed is None or self._closed.accumulation is not accumulation:
            self._closed = gates.Closed(accumulation)
            self._waiting = gates.Waiting(accumulation, trials.journal)
        self._closed.graph = graphs.current_graph()
        return self._closed if trials.rehearses else self._waiting

    def note(self, name: str, way: Way, choice: Choice) -> None:
        if not self.sizers[name].trials.rehearses:
            self.choices[name, way.variant] = choice
        elif name == TRAIN:
            self._rehearsed = choice

    @contextlib.contextmanager
    def journaling(self, name: str) -> Iterator[None]:
        """Around the step: tells the journal what it writes."""
        trials, accumulation = self.sizers[name].trials, self._accumulation()
        if trials.way is None:
            yield
            return
        handles = functools.partial(eager.handles_of, self.model)
        # A window that lasts is no variable, and so an update that has reached one stands.
        may_undo_update = accumulation and not (accumulation.spans_batches or accumulation.measures)
        if not tf.executing_eagerly():
            yield
            if self._closed and self._closed.is_bypassed:
                raise Refused(gates.BYPASSED)
            trials.journal.note_graph(
                handles(models.weights_of(self.model) if may_undo_update else [])
            )
            return

        updated = optimizers.variables_of(accumulation.optimizer) if accumulation else []
        if not models.has_own(self.model, name):
            updated += models.weights_of(self.model, trainable=True)
        late = set(map(id, updated))
        early = [each for each in eager.variables_around(self.model) if id(each) not in late]
        is_kept = may_undo_update and name == TRAIN
        trials.journal.note(handles(early), handles(updated if is_kept else []))
        yield

    # For the sizers.

    def window_bytes(self, name: str, way: Way) -> int:
        accumulation = self._accumulation()
        if name != TRAIN or not (accumulation and self._closed and self._rehearsed):
            return 0
        # Other sums are carried through a loop, where a measurement sees them.
        copies = int(way.size is None or self._rehearsed.has_window)
        copies += accumulation.spans_batches and accumulation.placement.runs_here
        # An all-reduce makes a weighted copy and a summed one.
        copies += 2 * (self.model.distribute_strategy.num_replicas_in_sync > 1)
        return copies * self._closed.dense_bytes

    def can_shelve(self, name: str) -> bool:
        accumulation, choice = self._accumulation(), self._rehearsed
        is_staged = bool(name == TRAIN and choice and choice.is_staged)
        return is_staged and (accumulation is None or accumulation.placement.runs_here)

    def must_split(self, name: str) -> bool:
        """The noise scale compares the gradients of a window's micro-batches."""
        accumulation = self._accumulation() if name == TRAIN else None
        return bool(accumulation and accumulation.measures and not accumulation.spans_batches)

    def guarding(self, way: Way) -> contextlib.AbstractContextManager[None]:
        if way.shelf is None:
            return contextlib.nullcontext()
        self._shelf.limit = way.shelf
        return self._shelf.guarding()

    def announce(self, name: str, *, is_change: bool) -> None:
        """Once, and for training also if another step has spoken first."""
        if is_change or not self._announced or (name == TRAIN and name not in self._announced):
            self._announced.add(name)
            latest = self.sizers[name].latest
            assert latest is not None
            _LOG.warning("tf_accum: %s", explanation.in_one_line(name, *latest, self._trims(name)))

    def describe(self, settings: Settings) -> str:
        latest = {name: sizer.latest for name, sizer in self.sizers.items()}
        return explanation.describe_automatic(settings, latest, self.choices, self._trims)

    # For a Trainer.

    def export(self) -> str:
        fits = {name: sizer.fits.export() for name, sizer in self.sizers.items()}
        return json.dumps({"format_version": _FORMAT_VERSION, **fits})

    def load(self, text: str) -> None:
        """Sizes in a later format are measured anew."""
        stored = json.loads(text)
        if stored["format_version"] <= _FORMAT_VERSION:
            for name, sizer in self.sizers.items():
                sizer.load(stored[name])
