"""What is known of the padding in one of a model's steps."""

import contextlib
import functools
import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_accum import rows, tracing
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.trace.recording import Recording
from tf_accum.frameworks.calls.naming import record_aside
from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.models import is_all_built, own_method
from tf_accum.internals import graphs
from tf_accum.training.padding import fillers, layout
from tf_accum.training.padding.layout import Layout
from tf_accum.training.padding.probe import FOR_EACH_TOKEN, Fails
from tf_accum.training.padding.stand_ins import degenerate_weights
from tf_accum.training.padding.trial import Trial
from tf_accum.training.sizing.decisions import Room

# The share of tokens up to which trimming is suggested.
_WORTH_TRIMMING = 0.75


class Trimming:
    """For "train_step", "test_step" or "predict_step".

    Attributes:
        verdict: For batches like the latest, if there has been a trial.
    """

    def __init__(self, model: keras.Model, name: str, told: set[Cause]) -> None:
        """`told` has the causes of the model's warnings so far."""
        self._model, self._name, self._told = model, name, told
        self.verdict: Layout | Cause | None = None
        self._spec: Any = None
        self._room: Room | None = None
        self._guess: Layout | None = None
        self._counts: tf.Variable | None = None

    def layout_for(self, data: Any, obstacle: Cause | None, room: Room | None) -> Layout | None:
        """Returns None, and warns, if batches like `data` cannot be trimmed.

        `room` is the step's. A trial runs one whole row, and so keeps to it too.
        """
        self._room = room
        if obstacle := self._obstacle(data) or obstacle:
            self.verdict, self._spec = obstacle, None
        elif self._is_new(data):
            self._build(data)
            self.verdict = self._judge()
        if isinstance(self.verdict, Cause):
            self.refuse(self.verdict)
        return self.verdict if isinstance(self.verdict, Layout) else None

    def refuse(self, cause: Cause) -> None:
        """For batches like the latest."""
        self.verdict = cause
        if cause not in (*self._told, FOR_EACH_TOKEN):
            self._told.add(cause)
            warnings.warn(f"Padding is not trimmed, because {cause}.", stacklevel=2)

    def _obstacle(self, data: Any) -> Cause | None:
        if graphs.under_xla():
            return Cause("the step", "is called from a function that XLA compiles")
        if method := own_method(self._model, self._name):
            return Cause(f"the model's own {method}", "is beyond the trial")
        if len(set(rows.known_counts(data).values())) > 1:
            return Cause("the batch", "has parts with different numbers of rows")
        return None

    def watch(self, data: Any, room: Room | None) -> None:
        """Counts the tokens of a batch that is not to be trimmed, for `would_help`."""
        self._room = room
        if self._obstacle(data) or not fillers.may_be_padded(self._model, data):
            return
        if self._is_new(data):
            self._guess = self.verdict = None
            with contextlib.suppress(Fails), tf.init_scope():
                self._guess = next(self._trial(None).guesses(), None)
        if self._guess:
            self.count(self._guess, tf.nest.flatten(data), 0)

    def would_help(self) -> bool:
        """Whether the batches that were watched have much padding, and pass the trial."""
        if (shares := self.shares()) is None or shares[0] > _WORTH_TRIMMING:
            return False
        if self.verdict is None:
            self.verdict = self._judge()
        return isinstance(self.verdict, Layout)

    def count(self, own: Layout, flat: list[Any], run: Any) -> None:
        """Notes a batch, of which `run` tokens were computed."""
        if self._counts is None:
            self._counts = models.new_tally(self._model, [0, 0, 0])
        tokens, part = tf.reduce_sum(own.lengths(flat, own.leader)), flat[own.leader]
        counts = [tokens, tf.cast(run, tf.int64), rows.count(part) * layout.width_of(part)]
        self._counts.assign_add(tf.cast(tf.stack(counts), tf.float64), read_value=False)

    def shares(self) -> tuple[float, float] | None:
        """Of all positions so far: those that held tokens, and those that were computed."""
        tokens, run, positions = (0, 0, 0) if self._counts is None else self._counts.numpy()
        return (tokens / positions, run / positions) if positions else None

    def _is_new(self, data: Any) -> bool:
        """Whether the batch is unlike those so far. Eagerly, a width is open once it has varied."""
        before, self._spec = self._spec, rows.specs_of(data, any_rows=True)
        if tf.executing_eagerly():
            self._spec = rows.common_specs(self._spec, before)
        return repr(self._spec) != repr(before)

    def _build(self, data: Any) -> None:
        """With the batch's own shapes, since a trial needs the weights."""
        model, (x, _, _) = self._model, keras.utils.unpack_x_y_sample_weight(data)
        if not is_all_built(model):
            call = functools.partial(models.forward, model, training=self._name == "train_step")
            record_aside(model, Recording(), call, x)

    def _judge(self) -> Layout | Cause:
        try:
            with tf.init_scope():
                return self._trial(degenerate_weights(self._model)).run()
        except Fails as failure:
            return failure.cause

    def _trial(self, shaken: list[Any] | None) -> Trial:
        return Trial(self._model, self._name, tracing.stand_ins(self._spec), shaken, self._room)
