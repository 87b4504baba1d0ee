"""Split mode in Keras 2's `fit`, `evaluate` and `predict`."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_accum.frameworks import models
from tf_accum.frameworks.keras2 import models as keras2
from tf_accum.frameworks.keras2.optimizers import is_optimizer
from tf_accum.frameworks.keras3.models import batches_from
from tf_accum.internals import graphs
from tf_accum.overrides import override
from tf_accum.training import python_data
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.handover import Handover
from tf_accum.training.losses.watcher import reduction_of
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.step import TrainStep
from tf_accum.training.step_graphs import StepGraphs

_KINDS = "train", "test", "predict"


def check(model: Any, settings: Settings) -> None:
    """Refuses what needs an `AccumulatingOptimizer`, or Keras 3's stateless calls."""
    component = settings.component and settings.registry.create(settings.component)
    given = {
        "weight_per_update": settings.size.weight != float("inf"),
        "steps": settings.size.steps != 1 or settings.micro_batch_size is None,
        "trim_padding": settings.trim_padding,
        "global_batch": settings.global_batch,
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
        python_data.watch(model)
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
        traced = StepGraphs(self.step, kind, functools.partial(keras2.run_on_replicas, model, kind))
        setattr(model, f"{kind}_function", functools.partial(self._on_iterator, kind, traced))
        return getattr(model, f"{kind}_function")

    def _on_iterator(self, kind: str, traced: StepGraphs, iterator: Any) -> Any:
        """Takes the batches itself, so that a sizer can stand before each step."""
        model, spec = self._model, iterator.element_spec
        most = keras2.steps_per_execution(model)

        def run(batch: Any) -> Any:
            if traced.sizer:
                local = model.distribute_strategy.experimental_local_results(batch)
                return traced.sizer.run(
                    local, lambda way: traced.get(way, spec)(batch), graphs.replica_spec(spec)
                )
            return traced.get(Way(), spec)(batch)

        if kind != "predict" and most > 1 and traced.takes_from(iterator):
            results = [traced.run_many(iterator, most)]
        else:
            results = list(map(run, batches_from(iterator, most)))
        if not results:
            raise StopIteration
        if kind == "train" and self.step.accumulation:
            self.step.accumulation.strays.warn()
        return keras2.joined_predictions(results) if kind == "predict" else results[-1]
