"""One run of a model's step in a given way, which is undone if it runs out of memory."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum.devices import HOST
from tf_accum.distribute.peers import Peers
from tf_accum.frameworks import models, optimizers
from tf_accum.frameworks.keras3.models import STEP_FUNCTIONS
from tf_accum.internals import graphs
from tf_accum.overrides import overriding
from tf_accum.runtime.exhaustion import is_out_of_memory
from tf_accum.runtime.journal import Journal
from tf_accum.runtime.shelf import Shelf
from tf_accum.training.sizing import eager
from tf_accum.training.sizing.decisions import Decision, Way

# The most of a step's memory that may go to being able to undo it.
_JOURNAL_SHARE = 0.25


class CannotUndo(Exception):
    """The message says why."""


class Attempts:
    """For one of a model's steps. All processes of a cluster get the same results.

    Attributes:
        way: That of the run in progress, which the step follows as it is traced. Else None.
        generation: Grows whenever the step's graphs must be traced anew.
    """

    def __init__(self, model: keras.Model, peers: Peers, shelf: Shelf) -> None:
        self._model, self._peers, self._shelf = model, peers, shelf
        self._device = _device_of(model)
        self.journal = Journal(self._device)
        self.way: Way | None = None
        self.generation, self._size = 0, 1
        self._sizes: dict[str, tf.Variable] = {}
        self.find_functions()

    def read_size(self) -> tf.Tensor:
        """Loops want it on the host. But XLA can read only the variables of its own device."""
        device = self._device if graphs.under_xla() else HOST
        if device not in self._sizes:
            with tf.init_scope(), tf.device(device):
                self._sizes[device] = graphs.local_variable(self._size, tf.int64)
        return self._sizes[device].read_value()

    def find_functions(self) -> None:
        """For when the model may have gained layers."""
        self._inlined = _inlined_functions(self._model)

    def run(self, decision: Decision, step: Callable[[Way], Any]) -> Any:
        """Returns `step(way)`. If that runs out of memory, it is undone."""
        way, journal = decision.way, self.journal
        if way.size is not None and way.size != self._size:
            self._size = way.size
            for variable in self._sizes.values():
                variable.assign(way.size)
        room = min(_JOURNAL_SHARE * decision.limit, decision.limit - decision.need)
        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(self, way=way))
            stack.enter_context(journal.keeping(max(room, _JOURNAL_SHARE * decision.limit / 16)))
            if way.shelf is not None:
                self._shelf.limit = way.shelf
                stack.enter_context(self._shelf.guarding())
            for layer, functions in self._inlined:
                stack.enter_context(overriding(layer, **functions))
            if self._model.run_eagerly:
                stack.enter_context(eager.undoing(self._model, journal))
            try:
                return self._together(step, way)
            except tf.errors.ResourceExhaustedError as error:
                why = journal.why_not_undone()
                if self._peers.most(why is not None)[0]:
                    raise CannotUndo(why or "another worker cannot undo it") from error
                journal.undo()
                raise

    def _together(self, step: Callable[[Way], Any], way: Way) -> Any:
        def own() -> Any:
            try:
                return step(way)
            except Exception as error:
                if isinstance(error, tf.errors.ResourceExhaustedError) or not is_out_of_memory(
                    error
                ):
                    raise
                raise tf.errors.ResourceExhaustedError(None, None, str(error)) from error

        try:
            return self._peers.together(own)
        except Exception:
            # An exchange that was cut short may have left a message under its key.
            self.generation += self._peers.count > 1
            raise


def _device_of(model: keras.Model) -> str:
    """Under a strategy that is the host, since XLA compiles nothing that spans replicas."""
    if not graphs.is_default(model.distribute_strategy):
        return HOST
    weights = map(optimizers.backend_variable, models.weights_of(model))
    return next((each.device for each in weights), "")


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
