"""Warns when something befalls a model that its half-filled window does not suit."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import override
from tf_accum.training.exactness import InexactWarning
from tf_accum.training.losses.watcher import reduction_of
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of

_WATCHERS = "_tf_accum_pending"
_SETTERS = ("set_weights", "load_weights", "set_state_tree")
_REMEDY = "Call model.optimizer.flush() first to apply them, or discard() to drop them."


class Pending:
    """The batches that wait in a model's window between its calls."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._trainable: dict[int, bool] = {}
        # The number of loads that the window had had when a `fit` failed.
        self._failed_after: int | None = None
        self._is_setting = False

    def count(self) -> int:
        """Also while a step is traced."""
        optimizer = getattr(self._model, "optimizer", None)
        if not isinstance(optimizer, AccumulatingOptimizer):
            return 0
        with tf.init_scope():
            return int(optimizer.num_accumulated())

    def _loads(self) -> int | None:
        optimizer = getattr(self._model, "optimizer", None)
        if not isinstance(optimizer, AccumulatingOptimizer):
            return None
        return accumulation_of(optimizer).placement.stored.loads

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._failed_after = self._loads()
            raise

    def check_after_failure(self) -> None:
        """Before a step, and so after any callback has restored a window."""
        failed_after, self._failed_after = self._failed_after, None
        if failed_after is not None and failed_after == self._loads() and (count := self.count()):
            _warn(
                f"a fit that failed or was interrupted has left {_batches(count)} in the window, "
                "and the next update will include that. To start afresh, call "
                "model.optimizer.discard() first."
            )

    def check_trainable(self) -> None:
        """Whenever a step runs in Python, which is when Keras too takes note of `trainable`."""
        before, self._trainable = self._trainable, self._flags()
        changed = any(before.get(key, now) != now for key, now in self._trainable.items())
        if changed and (count := self.count()):
            _warn(
                f"weights were frozen or unfrozen with {_batches(count)} in the window, "
                f"which came for the model as it was. {_REMEDY}"
            )

    def _flags(self) -> dict[int, bool]:
        trained = set(map(id, self._model.trainable_weights))
        return {id(each): id(each) in trained for each in self._model.weights}

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        model, count = self._model, self.count()
        before = (model.optimizer, reduction_of(model)) if count else None
        yield
        if before is None:
            return
        if before[0] not in (model.optimizer, getattr(model.optimizer, "inner_optimizer", None)):
            _warn(f"compile has replaced an optimizer that held {_batches(count)}. {_REMEDY}")
        elif before[1] != reduction_of(model):
            _warn(
                f"compile has changed between summed and averaged losses, with {_batches(count)} "
                f"in the window. {_REMEDY}"
            )

    def watch_layers(self) -> None:
        """A layer may serve many models in turn, and must keep none of them alive."""
        self._trainable = self._flags() | self._trainable
        for layer in models.layers_of(self._model):
            if _WATCHERS not in vars(layer):
                vars(layer)[_WATCHERS] = watchers = weakref.WeakSet[Pending]()
                for name in _SETTERS:
                    if hasattr(layer, name):
                        override(layer, name, functools.partial(_set, layer, name, watchers))
            vars(layer)[_WATCHERS].add(self)

    @contextlib.contextmanager
    def setting(self, call: str) -> Iterator[None]:
        """A call that replaces the window together with the weights does no harm."""
        is_inner, self._is_setting, loads = self._is_setting, True, self._loads()
        try:
            yield
        finally:
            self._is_setting = is_inner
        if not is_inner and loads == self._loads() and (count := self.count()):
            _warn(
                f"{call} was called with {_batches(count)} in the window, which came for the "
                f"weights as they were. {_REMEDY}"
            )


def _set(layer: Any, name: str, watchers: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for pending in watchers if layer.weights else ():
            stack.enter_context(pending.setting(f"{name} of {layer.name!r}"))
        return original(*args, **kwargs)


def _batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count} batches"


def _warn(message: str) -> None:
    warnings.warn(f"Not exactly the large batch: {message}", InexactWarning, stacklevel=3)
