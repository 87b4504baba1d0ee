"""Split mode in Keras 2's `fit`, `evaluate` and `predict`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.frameworks import models
from tf_accum.frameworks.keras2 import models as keras2
from tf_accum.frameworks.keras2.optimizers import is_optimizer
from tf_accum.frameworks.keras3.models import batches_from
from tf_accum.internals import graphs
from tf_accum.overrides import override
from tf_accum.sizing.fits import Way
from tf_accum.sources.losses import reduction_of
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.handover import Handover
from tf_accum.training.step import TrainStep

_KINDS = "train", "test", "predict"


def check(model: Any, settings: Settings) -> None:
    """Refuses what needs an `AccumulatingOptimizer`, or Keras 3's stateless calls."""
    component = settings.component and settings.registry.create(settings.component)
    given = {
        "weight_per_update": settings.size.weight != float("inf"),
        "steps": settings.size.steps != 1 or settings.micro_batch_size is None,
        "trim_padding": settings.trim_padding,
        "noise_scale": settings.noise_scale,
        f"component={settings.component!r}": getattr(component, "stage", None) == "Update",
        "ParameterServerStrategy": isinstance(
            model.distribute_strategy, tf.distribute.ParameterServerStrategy
        ),
    }
    if refused := next((name for name, is_given in given.items() if is_given), None):
        raise ValueError(
            f"{refused} needs a Keras 3 model, and {model.name!r} is one of tf_keras. Leave it "
            "out, and pass the whole batch, which is then split."
        )


class _Step(TrainStep):
    _handover: Handover | None = None

    @property
    def accumulation(self) -> Accumulation | None:
        return self._handover

    def attach(self) -> None:
        model, self._handover = self.model, None
        if is_optimizer(model.optimizer) and model.compiled_loss is not None:
            settings = dataclasses.replace(self.settings, reduction=reduction_of(model))
            self._handover = Handover(model, settings)


class Keras2Loop:
    """Overrides the makers of the step functions on one model instance."""

    def __init__(self, model: Any, settings: Settings) -> None:
        for name in (f"{kind}_step" for kind in _KINDS):
            if name not in graphs.functions_of(model):
                override(model, name, functools.partial(keras2.run_step, model))
        self._model, self.step = model, _Step(model, settings)
        override(model, "compile", self._compile)
        for kind in _KINDS:
            override(model, f"make_{kind}_function", functools.partial(self._make_function, kind))

    def restart(self, settings: Settings) -> None:
        self.step.settings = settings
        self.step.start_over()
        self.step.attach()
        for kind in _KINDS:
            if getattr(self._model, f"{kind}_function") is not None:
                getattr(self._model, f"make_{kind}_function")(force=True)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.restart(self.step.settings)
        return result

    def _make_function(self, kind: str, original: Any, force: bool = False) -> Any:
        model = self._model
        if getattr(model, f"{kind}_function") is not None and not force:
            return original(force)
        if kind == "train":
            self.step.attach()  # The optimizer may have been set in some other way.
        # A function of the model's own may want more from the data than batches.
        if models.has_own(model, f"make_{kind}_function"):
            return original(force)
        setattr(model, f"{kind}_function", _StepFunction(self.step, kind).run)
        return getattr(model, f"{kind}_function")


class _StepFunction:
    """Takes batches from the iterator in Python, so that a sizer can stand before each step."""

    def __init__(self, owner: TrainStep, kind: str) -> None:
        self._owner, self._model, self._kind = owner, owner.model, kind
        self._sizer = owner.automatic.sizers[f"{kind}_step"] if owner.automatic else None
        if self._sizer:
            self._sizer.trials.forget_graphs()
        self._functions: dict[Any, Any] = {}

    def run(self, iterator: Any) -> Any:
        batches = batches_from(iterator, keras2.steps_per_execution(self._model))
        if not (results := [self._on_batch(each, iterator.element_spec) for each in batches]):
            raise StopIteration
        return keras2.joined_predictions(results) if self._kind == "predict" else results[-1]

    def _on_batch(self, batch: Any, spec: Any) -> Any:
        if self._sizer:
            local = self._model.distribute_strategy.experimental_local_results(batch)
            return self._sizer.run(local, lambda way: self._function(way, spec)(batch))
        with self._owner.guarding():
            return self._function(Way(), spec)(batch)

    def _function(self, way: Way, spec: Any) -> Callable[[Any], Any]:
        """It is traced for the dataset's spec, so that all workers trace at the same times."""
        step = functools.partial(keras2.run_on_replicas, self._model, self._kind)
        if self._model.run_eagerly:
            return step
        key = way.variant, self._sizer and self._sizer.trials.generation, repr(spec)
        if key not in self._functions:
            self._functions[key] = tf.function(step, autograph=False).get_concrete_function(spec)
        return self._functions[key]
