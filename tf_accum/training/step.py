"""The owner of a model's steps, in `fit` and in a Trainer alike."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from tf_accum import replicas
from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.keras3.optimizers import loss_scaler
from tf_accum.overrides import override
from tf_accum.plans import prediction
from tf_accum.plans.pieces import Pieces
from tf_accum.plans.plan import Batch, Plan
from tf_accum.registry import ComponentSpec, default_registry
from tf_accum.registry.declared import DeclaredState
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.losses import LossWatcher, reduction_of
from tf_accum.sources.source import GradientSource
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, caller_of
from tf_accum.training.stage import Stage

Method = Callable[[Any], Any]


class TrainStep:
    """Takes the place of `train_step`, `test_step` and `predict_step` on one model instance."""

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.exactness = Exactness(model)
        self._losses = LossWatcher(model)
        self._plan = Stage(DeclaredState())
        override(model, "train_step", self._train)
        override(model, "test_step", self._test)
        override(model, "predict_step", self._predict)

    def _train(self, train_step: Method, data: Any) -> Any:
        accumulation = self.accumulation
        if accumulation is None:
            return train_step(data)
        # Split: the plan cuts the batch.
        pieces = self._pieces(data)
        plan = self._plan_for(pieces)
        # Gradient: the source gives each micro-batch's, and the plan gathers them into the batch's.
        source = self._source("train_step", train_step, pieces, accumulation)
        gathered = plan.evaluate(
            Batch(pieces.data if pieces else data, pieces, source, accumulation)
        )
        # Window and update: the weights move if that fills the window.
        for contribution in gathered.contributions:
            accumulation.add(contribution)
        return gathered.logs

    def _test(self, test_step: Method, data: Any) -> Any:
        pieces = self._pieces(data)
        if pieces is None:
            return test_step(data)
        source = self._source("test_step", test_step, pieces)
        return self._plan_for(pieces).evaluate(Batch(pieces.data, pieces, source, None)).logs

    def _predict(self, predict_step: Method, data: Any) -> Any:
        if not self.splits:
            return predict_step(data)
        # Keras drops any targets, which need not have the inputs' rows.
        is_own = models.has_own(self.model, "predict_step")
        pieces = self._pieces(data if is_own else keras.utils.unpack_x_y_sample_weight(data)[:1])
        assert pieces is not None
        return prediction.predict(self._source("predict_step", predict_step, pieces), pieces)

    def _pieces(self, data: Any) -> Pieces | None:
        size = self.settings.micro_batch_size
        return None if size is None else Pieces(data, size)

    def _plan_for(self, pieces: Pieces | None) -> Stage:
        settings, registry = self.settings, self.settings.registry
        if not any(isinstance(registry.create(name), Plan) for name in registry.names()):
            registry = default_registry
        options = {
            "model": self.model,
            "micro_batch_size": settings.micro_batch_size,
            "cut": _is_cut(pieces),
        }
        spec = ComponentSpec(f"{self.model.name}'s plan", "Plan", options=options)
        self._plan.choose(registry, spec, settings.forced(spec))
        return self._plan

    def _source(
        self, name: str, step: Method, pieces: Pieces | None, to: Accumulation | None = None
    ) -> GradientSource:
        is_whole = not _is_cut(pieces) and (to is None or not self._splits_calls)
        exactness = Exactness(self.model, splits=False) if is_whole else self.exactness
        make = functools.partial(GradientSource, self.model, name, step, self._losses, exactness)
        if to is None:
            return make(reduction_of(self.model) == "SUM")
        return make(to.summing, to.diverting, to.keeps_slices)

    @property
    def splits(self) -> bool:
        return self.settings.micro_batch_size is not None

    @property
    def spans_calls(self) -> bool:
        """Whether an update may take the data of several calls."""
        return self.settings.size.steps != 1

    @property
    def _splits_calls(self) -> bool:
        return self.spans_calls or self.model.distribute_strategy.num_replicas_in_sync > 1

    @property
    def accumulation(self) -> Accumulation | None:
        """None while the model has an optimizer that has not been attached, or none at all."""
        optimizer = getattr(self.model, "optimizer", None)
        if (
            isinstance(optimizer, AccumulatingOptimizer)
            and caller_of(optimizer).model is self.model
        ):
            return accumulation_of(optimizer)
        return None

    def attach(self) -> None:
        """Makes the compiled optimizer, if there is one, accumulate as `settings` say."""
        model = self.model
        if getattr(model, "optimizer", None) is None:
            return
        optimizer = accumulating(model.optimizer)
        accumulation = accumulation_of(optimizer)
        accumulation.configure(dataclasses.replace(self.settings, reduction=reduction_of(model)))
        caller_of(optimizer).serve(model)
        # With nothing pending, a file needs nothing of ours.
        saved = optimizer if accumulation.spans_batches else accumulation.optimizer
        models.store_optimizer(model, optimizer, saved)
        self._plan = Stage(accumulation.declared)
        if self._splits_calls:
            self.exactness.check_layers()

    def settle(self) -> None:
        """If nothing may be pending, applies what other settings or a file have left."""
        accumulation = self.accumulation
        if accumulation and not accumulation.spans_batches:
            accumulation.flush_leftovers(lambda: self.model.trainable_weights)

    def check(self) -> None:
        """Reports what a graph could only record."""
        # Reading the count raises what XLA could not.
        held = int(self.model.optimizer.num_accumulated()) if self.accumulation else 0
        self.exactness.check_proportions(window_is_empty=held == 0)


def _is_cut(pieces: Pieces | None) -> bool:
    """Replicas must all take one plan, whatever their own rows."""
    return pieces is not None and (not pieces.fits or replicas.count() > 1)


def accumulating(optimizer: Any) -> AccumulatingOptimizer:
    """The compiled optimizer, wrapped if it is not."""
    if isinstance(optimizer, AccumulatingOptimizer):
        return optimizer
    scaler = loss_scaler(optimizer)
    if scaler is None or not isinstance(scaler.inner_optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, 1)
    # Under mixed_float16, `compile` has put the scaler outside, where it sees single micro-batches.
    accumulation_of(scaler.inner_optimizer).scale_losses_as(scaler)
    return scaler.inner_optimizer
