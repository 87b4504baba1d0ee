"""What happens between the steps of Keras's `fit` and `train_on_batch`."""

import contextlib
import functools
import math
from typing import Any

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.models import has_own
from tf_accum.overrides import override, overriding
from tf_accum.training import keras_functions, python_data, swapping, workers
from tf_accum.training.accumulation import Settings
from tf_accum.training.fit_callbacks import FitCall, FitWrapper
from tf_accum.training.joining import functions
from tf_accum.training.joining.joiner import Joiner
from tf_accum.training.repeatable import Batches, RepeatableSteps
from tf_accum.training.step import TrainStep

_STATISTICS = ("gradient_norm", "noise_scale", "suggested_steps")


class KerasLoop:
    """Overrides the helpers of `fit` on one model instance.

    It adds callbacks only beside the user's, because a subclass's own `fit` may not pass any on.
    """

    def __init__(self, step: TrainStep) -> None:
        self.step = step
        self._model = model = step.model
        self._flushes = True
        # The innermost of "fit", "evaluate" and "train_on_batch" that is running, if any.
        self._running: str | None = None
        self._latest_logs: Any = None
        for name, method in (
            ("compile", self._compile),
            ("fit", self._fit),
            ("evaluate", self._evaluate),
            ("make_test_function", functools.partial(self._make_function, "test")),
            ("make_predict_function", functools.partial(self._make_function, "predict")),
            ("train_on_batch", self._train_on_batch),
            ("make_train_function", self._make_train_function),
            (models.LAST_LOGS_METHOD, self._last_logs),
            (models.BUILD_METHOD, functools.partial(models.build_from_first_replica, model)),
        ):
            override(model, name, method)
        python_data.watch(model)
        self._workers = workers.serve(step)

    def restart(self, settings: Settings, *, flushes: bool) -> None:
        """`flushes` says whether an epoch's end applies what is left in the window."""
        model, step = self._model, self.step
        did_own = step.splits or step.is_global
        step.settings, self._flushes = settings, flushes
        self._start_over()
        step.attach()
        models.retrace(model)
        if did_own or step.splits or step.is_global:
            for kind in ("test", "predict"):
                if getattr(model, f"{kind}_function") is not None:
                    getattr(model, f"make_{kind}_function")(force=True)

    def _start_over(self) -> None:
        self.step.start_over()
        self.step.joiner = Joiner(self.step)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.step.pending.compiling():
            result = original(*args, **kwargs)
        self._start_over()
        self.step.adopt_optimizer()
        return result

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = FitCall(original, args, kwargs)
        at_risk = self.step.accumulation and self.step.spans_calls
        if at_risk and any(map(_backs_up_within_epochs, call.callbacks)):
            self.step.exactness.warn(
                "Keras's BackupAndRestore begins an interrupted epoch again, so a window saved "
                "within it has micro-batches twice. Use tf_accum.BackupAndRestore."
            )
        carries = at_risk and not self._flushes
        own = swapping.around(call.callbacks, self._model) if carries else None
        wrapper = next((each for each in call.callbacks if isinstance(each, FitWrapper)), None)
        with overriding(self, _running="fit"), self.step.pending.fitting():
            if wrapper:
                return wrapper.run_fit(self.step, call, own or call.callbacks)
            return call.run(own)

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, _running="evaluate"):
            logs = original(*args, **kwargs)
        if self.step.splits and not self.step.spans_calls:
            self.step.check()
        return logs

    def _train_on_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, _running="train_on_batch"):
            logs = original(*args, **kwargs)
        self.step.check()
        return logs

    def _make_train_function(self, original: Any, force: bool = False) -> Any:
        model, step = self._model, self.step
        if step.accumulation is None:
            step.adopt_optimizer()  # The optimizer was set in some other way than by `compile`.
        accumulation = step.accumulation
        if accumulation is None:
            return self._make_function("train", original, force)
        if model.train_function is not None and not force:
            return original(force)
        # The model may have been compiled again, with this optimizer and another loss.
        step.attach()
        self._make_function("train", original, force=True)
        traced, hooks = model.train_function, accumulation.hooks
        version = hooks.version
        # The workers' function has one graph for all batches anyway.
        repeatable = traced if self._workers else RepeatableSteps(step)

        # A function of the model's own may want more from the data than batches.
        is_own = has_own(model, "make_train_function")

        def stream(iterator: Any) -> Any:
            return (repeatable if isinstance(iterator, Batches) else traced)(iterator)

        def train_function(iterator: Any) -> Any:
            if hooks.version != version:
                return model.make_train_function(force=True)(iterator)
            step.pending.check_after_failure()
            step.settle()
            with hooks.retraceable():
                logs = stream(iterator) if is_own else functions.train(step, iterator, stream)
            statistics = self._statistics()
            self._latest_logs = {**logs, **statistics} if statistics else logs
            return self._latest_logs

        model.train_function = train_function
        return train_function

    def _make_function(self, kind: str, original: Any, force: bool = False) -> Any:
        model, step = self._model, self.step
        is_owned = step.splits or (kind == "train" and step.accumulation)
        with models.outside_xla(model) if is_owned else contextlib.nullcontext():
            is_due = force or getattr(model, f"{kind}_function") is None
            if (
                step.is_global
                and kind == "test"
                and is_due
                and not has_own(model, "make_test_function")
            ):
                model.test_function = functools.partial(functions.test, step)
                return model.test_function
            if self._workers and is_due:
                return self._workers.make(kind)
            # A function of the model's own may want more from the data than batches.
            if not (step.automatic and is_due) or has_own(model, f"make_{kind}_function"):
                return original(force)
            return keras_functions.make(step, kind, lambda: original(force=True))

    def _last_logs(self, original: Any, logs: Any) -> Any:
        """Validation and all callbacks come after this, and so see the epoch's last update."""
        # A `fit` that began before `accumulate` is known by the logs that it passes.
        if self._running != "fit" and (logs is None or logs is not self._latest_logs):
            return original(logs)
        if self._flushes and (accumulation := self.step.accumulation):
            before = self.step.joiner.logs
            accumulation.flush()
            logs = logs if self.step.joiner.logs is before else self.step.joiner.logs
        self.step.check()
        statistics = self._statistics()
        if self.step.joiner.is_waiting and models.has_empty_metrics(self._model):
            original = models.as_python  # No window has run in this epoch.
            if self.step.joiner.has_no_loss:  # A callback must not take it for the best.
                logs = {**logs, "loss": math.inf}
        if not statistics:
            return original(logs)
        own = {name: value for name, value in logs.items() if name not in _STATISTICS}
        return {**original(own), **statistics}

    def _statistics(self) -> dict[str, float]:
        accumulation = self.step.accumulation
        if accumulation and accumulation.noise and self._running != "train_on_batch":
            return accumulation.noise.report()
        return {}


def _backs_up_within_epochs(callback: Any) -> bool:
    is_backup = isinstance(callback, keras.callbacks.BackupAndRestore)
    return is_backup and callback.save_freq not in ("epoch", False)
