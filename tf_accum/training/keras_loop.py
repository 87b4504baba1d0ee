"""What happens between the steps of Keras's `fit` and `train_on_batch`."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import override, overriding
from tf_accum.training.step import TrainStep

_COMPILED_AGAIN = (
    "the model has been compiled with another optimizer, and now updates after every micro-batch. "
    "Call tf_accum.accumulate again, with steps=1 if that is what you want."
)


class _TrainingLogs(dict[str, Any]):
    """Tells an epoch's end in `fit` from the end of `evaluate`, which calls the same method.

    Attributes:
        own: The logs without our statistics.
    """

    def __init__(self, own: Any, statistics: dict[str, float]) -> None:
        super().__init__(own, **statistics)
        self.own = own


class KerasLoop:
    """Overrides the helpers of `fit` on one model instance.

    It adds no callback, because a subclass's own `fit` may not pass one on.
    """

    def __init__(self, step: TrainStep) -> None:
        self.step = step
        self._model = model = step.model
        self._flushes = True
        self._logs_statistics = True
        for name, method in (
            ("fit", self._fit),
            ("train_on_batch", self._train_on_batch),
            ("make_train_function", self._make_train_function),
            (models.LAST_LOGS_METHOD, self._last_logs),
            (models.BUILD_METHOD, functools.partial(models.build_from_first_replica, model)),
        ):
            override(model, name, method)

    def restart(self, *, flushes: bool) -> None:
        """`flushes` says whether an epoch's end applies what is left in the window."""
        self._flushes = flushes
        self.step.exactness.forget(_COMPILED_AGAIN)

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.step.accumulation and any(map(_backs_up_within_epochs, [*args, *kwargs.values()])):
            self.step.exactness.warn(
                "BackupAndRestore begins an interrupted epoch again, so a window saved within "
                'it has micro-batches twice. Use save_freq="epoch", or tf_accum.Trainer.'
            )
        return original(*args, **kwargs)

    def _train_on_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, _logs_statistics=False):
            logs = original(*args, **kwargs)
        self.step.check()
        return logs

    def _make_train_function(self, original: Any, force: bool = False) -> Any:
        model, accumulation = self._model, self.step.accumulation
        if accumulation is None:
            self.step.exactness.warn(_COMPILED_AGAIN)
            return original(force)
        if model.train_function is not None and not force:
            return original(force)
        # The model may have been compiled again, with this optimizer and another loss.
        self.step.attach()
        original(force=True)
        traced, hooks = model.train_function, accumulation.hooks
        version = hooks.version

        def train_function(iterator: Any) -> Any:
            if hooks.version != version:
                return model.make_train_function(force=True)(iterator)
            with hooks.retraceable():
                logs = traced(iterator)
            return _TrainingLogs(logs, self._statistics()) if isinstance(logs, Mapping) else logs

        model.train_function = train_function
        return train_function

    def _last_logs(self, original: Any, logs: Any) -> Any:
        """Validation and all callbacks come after this, and so see the epoch's last update."""
        if not isinstance(logs, _TrainingLogs):
            return original(logs)
        if self._flushes and (accumulation := self.step.accumulation):
            accumulation.flush()
        self.step.check()
        return {**original(logs.own), **self._statistics()}

    def _statistics(self) -> dict[str, float]:
        accumulation = self.step.accumulation
        if accumulation and accumulation.noise and self._logs_statistics:
            return accumulation.noise.report()
        return {}


def _backs_up_within_epochs(argument: Any) -> bool:
    if isinstance(argument, keras.callbacks.CallbackList):
        argument = argument.callbacks
    return any(
        isinstance(each, keras.callbacks.BackupAndRestore)
        and each.save_freq not in ("epoch", False)
        for each in (argument if isinstance(argument, list | tuple) else [argument])
    )
