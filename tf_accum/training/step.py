"""The owner of a model's training step, in `fit` and in a Trainer alike."""

from collections.abc import Callable
from typing import Any

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.keras3.optimizers import loss_scaler
from tf_accum.overrides import override
from tf_accum.plans.plan import Batch, Plan
from tf_accum.registry import ComponentSpec, default_registry
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.losses import LossWatcher, reduction_of
from tf_accum.sources.source import GradientSource
from tf_accum.training.accumulation import Accumulation
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, caller_of
from tf_accum.training.stage import Stage


class TrainStep:
    """Takes the place of `train_step` on one model instance."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.exactness = Exactness(model)
        self._losses = LossWatcher(model)
        override(model, "train_step", self._train)

    def _train(self, train_step: Callable[[Any], Any], data: Any) -> Any:
        accumulation = self.accumulation
        if accumulation is None:
            return train_step(data)
        source = GradientSource(
            self.model,
            train_step,
            self._losses,
            self.exactness,
            accumulation.diverting,
            accumulation.summing,
        )
        return self._plan_for(accumulation).evaluate(Batch(data, source, accumulation))

    def _plan_for(self, accumulation: Accumulation) -> Stage:
        settings = accumulation.settings
        registry = settings.registry
        if not any(isinstance(registry.create(name), Plan) for name in registry.names()):
            registry = default_registry
        spec = ComponentSpec(f"{self.model.name}'s plan", "Plan", options={"model": self.model})
        self._plan.choose(registry, spec, settings.forced(spec))
        return self._plan

    @property
    def accumulation(self) -> Accumulation | None:
        """None once the model has been compiled with an optimizer that this was not given."""
        optimizer = self.model.optimizer
        if (
            isinstance(optimizer, AccumulatingOptimizer)
            and caller_of(optimizer).model is self.model
        ):
            return accumulation_of(optimizer)
        return None

    def attach(self, **settings: Any) -> None:
        """Makes the compiled optimizer accumulate, with these changes to its `Settings`."""
        model = self.model
        optimizer = _accumulating(model.optimizer)
        accumulation = accumulation_of(optimizer)
        accumulation.configure(reduction=reduction_of(model), **settings)
        caller_of(optimizer).serve(model)
        models.store_optimizer(model, optimizer)
        self._plan = Stage(accumulation.declared)
        steps = accumulation.settings.size.steps
        self.exactness.splits = steps != 1 or model.distribute_strategy.num_replicas_in_sync > 1
        self.exactness.check_layers()

    def check(self) -> None:
        """Reports what a graph could only record."""
        if self.accumulation:
            held = self.model.optimizer.num_accumulated()  # It raises what XLA could not.
            self.exactness.check_proportions(window_is_empty=int(held) == 0)


def _accumulating(optimizer: Any) -> AccumulatingOptimizer:
    if isinstance(optimizer, AccumulatingOptimizer):
        return optimizer
    scaler = loss_scaler(optimizer)
    if scaler is None or not isinstance(scaler.inner_optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, 1)
    # Under mixed_float16, `compile` has put the scaler outside, where it sees single micro-batches.
    accumulation_of(scaler.inner_optimizer).scale_losses_as(scaler)
    return scaler.inner_optimizer
