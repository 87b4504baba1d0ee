"""Finds NaN and infinity that training has put into a model or its optimizer."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.resuming.run_folder import RunFolder
from tf_accum.training.optimizer import accumulation_of

_FINITE, _INFINITE, _NAN = range(3)
_FLOATS = "float16", "bfloat16", "float32", "float64"


class Divergence:
    """What a variable holds before training is meant, as in a mask or a running minimum."""

    def __init__(self, model: keras.Model, folder: RunFolder | None) -> None:
        self._has_reported = False
        self._model, self._folder = model, folder
        self._meant: dict[int, int] = {}
        self._is_trusted = True

    def before_training(self) -> None:
        """Takes the present values as meant, unless training may have spoiled them."""
        self._has_reported = False
        if not self._is_trusted:
            return
        shapes = []
        for variable in self._model.weights:
            level = min(self._level_of(variable), _INFINITE if variable.trainable else _NAN)
            self._meant[id(variable)] = max(level, self._meant.get(id(variable), _FINITE))
            shapes += [variable.shape] if level and variable.trainable else []
        # A moving average takes on its weight's infinities.
        slots = [each for each in self._model.optimizer.variables if each.shape in shapes]
        self._meant |= dict.fromkeys(map(id, slots), _INFINITE)

    def note_step(self) -> None:
        self._is_trusted = False

    def allows_saving(self) -> bool:
        """Warns if it does not. All processes must call this at the same point."""
        found = self._find()
        if not Peers(self._model.distribute_strategy).most(found is not None)[0]:
            return True
        self._report(found or "another worker holds NaN or infinity")
        return False

    def warn_if_found(self) -> None:
        """It reads only this process's copies, so one process may call it alone."""
        if not self._has_reported and (found := self._find()):
            self._report(found)

    def _report(self, found: str) -> None:
        if self._has_reported:
            return
        self._has_reported, updates = True, int(self._model.optimizer.iterations.numpy())
        message = f"Training is no longer finite: after update {updates}, {found}."
        if self._folder:
            message += " No checkpoint is saved while that lasts"
            message += f", and {self._folder.latest} stays." if self._folder.latest else "."
        warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _find(self) -> str | None:
        """Says what is not finite, as in "dense/kernel holds NaN"."""
        found = self._in_variables() or self._in_window()
        self._is_trusted = found is None
        return found

    def _in_variables(self) -> str | None:
        for variable in (*self._model.weights, *self._model.optimizer.variables):
            if (level := self._level_of(variable)) > self._meant.get(id(variable), _FINITE):
                return _describe(optimizers.name_of(variable), level)
        return None

    def _in_window(self) -> str | None:
        accumulation = accumulation_of(self._model.optimizer)
        if optimizers.loss_scaler(accumulation.optimizer):
            return None  # It overflows as a matter of course, and that update is skipped.
        for window in accumulation.placement.stored.all:
            if int(window.counters().count):
                fields = window.export()
                if level := max(_level(fields["sums32"]), _level(fields["sums64"])):
                    return _describe("the sum of the pending gradients", level)
        return None

    def _level_of(self, variable: Any) -> int:
        if variable.dtype not in _FLOATS:
            return _FINITE
        strategy = self._model.distribute_strategy
        copies = strategy.experimental_local_results(optimizers.backend_variable(variable))
        return max(map(_level, copies))


def _level(values: Any) -> int:
    with tf.device(getattr(values, "device", "")):
        if tf.reduce_all(tf.math.is_finite(values)):
            return _FINITE
        return _NAN if tf.reduce_any(tf.math.is_nan(values)) else _INFINITE


def _describe(name: str, level: int) -> str:
    return f"{name} holds {'NaN' if level == _NAN else 'infinity'}"
