"""What happens between the steps of Keras's `fit` and `train_on_batch`."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.overrides import override, overriding
from tf_accum.training.accumulation import Settings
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
            ("compile", self._compile),
            ("fit", self._fit),
            ("make_test_function", self._make_other_function),
            ("make_predict_function", self._make_other_function),
            ("train_on_batch", self._train_on_batch),
            ("make_train_function", self._make_train_function),
            (models.LAST_LOGS_METHOD, self._last_logs),
            (models.BUILD_METHOD, functools.partial(models.build_from_first_replica, model)),
        ):
            override(model, name, method)

    def restart(self, settings: Settings, *, flushes: bool) -> None:
        """`flushes` says whether an epoch's end applies what is left in the window."""
        model, step = self._model, self.step
        did_split, step.settings, self._flushes = step.splits, settings, flushes
        step.attach()
        step.exactness.forget(_COMPILED_AGAIN)
        models.retrace(model)
        if did_split or step.splits:
            for kind in ("test", "predict"):
                if getattr(model, f"{kind}_function") is not None:
                    getattr(model, f"make_{kind}_function")(force=True)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self.step.splits:
            self.step.attach()
        return result

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        at_risk = self.step.accumulation and self.step.spans_calls
        if at_risk and any(map(_backs_up_within_epochs, [*args, *kwargs.values()])):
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
        model, step = self._model, self.step
        if step.splits and step.accumulation is None:
            step.attach()  # The optimizer was set in some other way than by `compile`.
        accumulation = step.accumulation
        if accumulation is None:
            if step.spans_calls:
                step.exactness.warn(_COMPILED_AGAIN)
            return original(force)
        if model.train_function is not None and not force:
            return original(force)
        # The model may have been compiled again, with this optimizer and another loss.
        step.attach()
        with models.outside_xla(model):
            original(force=True)
        traced, hooks = model.train_function, accumulation.hooks
        version = hooks.version

        def train_function(iterator: Any) -> Any:
            if hooks.version != version:
                return model.make_train_function(force=True)(iterator)
            step.settle()
            with hooks.retraceable():
                logs = traced(iterator)
            return _TrainingLogs(logs, self._statistics()) if isinstance(logs, Mapping) else logs

        model.train_function = train_function
        return train_function

    def _make_other_function(self, original: Any, force: bool = False) -> Any:
        with models.outside_xla(self._model) if self.step.splits else contextlib.nullcontext():
            return original(force)

    def _last_logs(self, original: Any, logs: Any) -> Any:
        """Validation and all callbacks come after this, and so see the epoch's last update."""
        if not isinstance(logs, _TrainingLogs):
            if self.step.splits and not self.step.spans_calls:
                self.step.check()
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
