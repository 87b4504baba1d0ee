"""Joins a model's three steps to their sizers, for `micro_batch_size="auto"` or a limit."""

import contextlib
import functools
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows
from tf_accum.frameworks import models, optimizers
from tf_accum.internals import graphs
from tf_accum.training import explanation, gates
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.sizing import eager
from tf_accum.training.sizing.choosing import GIVEN
from tf_accum.training.sizing.decisions import ByWay, Way, from_version_1
from tf_accum.training.sizing.forecast import Forecaster
from tf_accum.training.sizing.sizer import Sizer

STEPS = TRAIN, TEST, PREDICT = "train_step", "test_step", "predict_step"
_FORMAT_VERSION = 2
_LOG = logging.getLogger("tf_accum")


class Automatic:
    """Lasts until the model is compiled or given to `accumulate` again.

    Attributes:
        given_size: The `micro_batch_size`, if that is a number.
        sizers: By the names of the steps.
        choices: For each way, the `Choice`s by the names of the steps.
        ticket: On parameter servers, the size in the graph that is being traced for the workers.
    """

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        accumulation: Callable[[], Accumulation | None],
        trims: Callable[[str], bool],
        forecasters: Mapping[str, Forecaster],
    ) -> None:
        self.model, self.memory_limit = model, settings.memory_limit
        size = settings.micro_batch_size
        self.given_size = size if isinstance(size, int) else None
        self._accumulation, self._trims = accumulation, trims
        self._is_global = settings.global_batch
        self.sizers = {name: Sizer(self, name, forecasters[name]) for name in STEPS}
        self.choices = ByWay()
        self.ticket: tf.Tensor | None = None
        self._waiting: gates.Waiting | None = None
        self._announced: set[str] = set()

    # For the step, as it runs or is traced.

    def way_of(self, name: str) -> Way:
        sizer = self.sizers[name]
        if sizer.attempts.way is None and sizer.latest is None and not self.given_size:
            warnings.warn(
                f"{name} was called by something other than Keras's own functions or a Trainer, so "
                "no size has been chosen, and batches run whole. Give micro_batch_size a number.",
                stacklevel=2,
            )
        return sizer.attempts.way or (sizer.latest[1].way if sizer.latest else Way(self.given_size))

    def size_of(self, name: str, way: Way) -> rows.Size:
        attempts = self.sizers[name].attempts
        if way.size is None:
            return rows.ALL
        if tf.executing_eagerly() or attempts.way is None:
            return way.size
        if self.ticket is not None:
            return lambda: self.ticket
        step = tf.compat.v1.get_default_graph()

        def read() -> tf.Tensor:
            """In the step's own graph, since the gradient of a branch cannot capture a variable."""
            is_within = step in graphs.enclosing_graphs() and not graphs.under_xla()
            is_inner = is_within and step is not graphs.current_graph()
            with step.as_default() if is_inner else contextlib.nullcontext():
                return attempts.read_size()

        return read

    def windows(self, accumulation: Accumulation) -> Any:
        attempts = self.sizers[TRAIN].attempts
        if attempts.way is None:
            return accumulation
        # All replicas share them.
        if self._waiting is None or self._waiting.accumulation is not accumulation:
            self._waiting = gates.Waiting(accumulation, attempts.journal)
        return self._waiting

    @contextlib.contextmanager
    def journaling(self, name: str) -> Iterator[None]:
        """Around the step: tells the journal what it writes."""
        attempts, accumulation = self.sizers[name].attempts, self._accumulation()
        if attempts.way is None:
            yield
            return
        handles = functools.partial(eager.handles_of, self.model)
        # A window that lasts is no variable, and so an update that has reached one stands.
        may_undo_update = accumulation and not (accumulation.spans_batches or accumulation.measures)
        if not tf.executing_eagerly():
            yield
            attempts.journal.note_graph(
                handles(models.weights_of(self.model) if may_undo_update else [])
            )
            return

        updated = optimizers.variables_of(accumulation.optimizer) if accumulation else []
        if not models.has_own(self.model, name):
            updated += models.weights_of(self.model, trainable=True)
        late = set(map(id, updated))
        early = [each for each in eager.variables_around(self.model) if id(each) not in late]
        is_kept = may_undo_update and name == TRAIN
        attempts.journal.note(handles(early), handles(updated if is_kept else []))
        yield

    # For the sizers.

    def sharers(self, name: str) -> int:
        """The replicas that are given the same batch, and each compute a share of its rows."""
        is_shared = self._is_global and name != PREDICT
        return self.model.distribute_strategy.num_replicas_in_sync if is_shared else 1

    def must_split(self, name: str) -> bool:
        """The noise scale compares the gradients of a window's micro-batches."""
        accumulation = self._accumulation() if name == TRAIN else None
        return bool(accumulation and accumulation.measures and not accumulation.spans_batches)

    def announce(self, name: str, *, is_change: bool) -> None:
        """Once, and for training also if another step has spoken first. A given size is no news."""
        latest = self.sizers[name].latest
        assert latest is not None
        if self.given_size and (latest[1].reason == GIVEN or latest[1].way == Way()):
            return
        if is_change or not self._announced or (name == TRAIN and name not in self._announced):
            self._announced.add(name)
            line = explanation.in_one_line(self.model, name, *latest, self._trims(name))
            _LOG.warning("tf_accum: %s", line)

    def describe(self) -> str:
        return explanation.describe_automatic(self.model, self.sizers, self.choices, self._trims)

    # For a Trainer.

    def export(self) -> str:
        own = {name: sizer.decisions.export() for name, sizer in self.sizers.items()}
        return json.dumps({"format_version": _FORMAT_VERSION, **own})

    def load(self, text: str) -> None:
        """Sizes in a later format are chosen anew."""
        stored = json.loads(text)
        if (version := stored["format_version"]) <= _FORMAT_VERSION:
            for name, sizer in self.sizers.items():
                sizer.load(from_version_1(stored[name]) if version == 1 else stored[name])
