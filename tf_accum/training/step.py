"""The owner of a model's steps, in `fit` and in a Trainer alike."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras

from tf_accum import replicas
from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.keras3.optimizers import loss_scaler
from tf_accum.overrides import override
from tf_accum.plans import prediction
from tf_accum.plans.pieces import Pieces
from tf_accum.plans.plan import Batch, Gathered, Plan
from tf_accum.registry import ComponentSpec, default_registry
from tf_accum.registry.declared import DeclaredState
from tf_accum.sources.exactness import Exactness
from tf_accum.sources.losses import LossWatcher, reduction_of
from tf_accum.sources.scope import CannotSplit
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
        self._kept_whole: set[str] = set()
        override(model, "train_step", self._train)
        override(model, "test_step", self._test)
        override(model, "predict_step", self._predict)

    def _train(self, train_step: Method, data: Any) -> Any:
        accumulation = self.accumulation
        if accumulation is None:
            return train_step(data)
        # Split and gradient: the plan cuts the batch, has the source find each micro-batch's
        # gradient, and gathers those into the batch's.
        gathered = self._run("train_step", train_step, data, accumulation, self._through_plan)
        # Window and update: the weights move if that fills the window.
        for contribution in gathered.contributions:
            accumulation.add(contribution)
        return gathered.logs

    def _test(self, test_step: Method, data: Any) -> Any:
        if not self.splits:
            return test_step(data)
        return self._run("test_step", test_step, data, None, self._through_plan).logs

    def _predict(self, predict_step: Method, data: Any) -> Any:
        if not self.splits:
            return predict_step(data)
        if not models.has_own(self.model, "predict_step"):
            # Keras drops any targets, which need not have the inputs' rows.
            data = keras.utils.unpack_x_y_sample_weight(data)[:1]
        return self._run("predict_step", predict_step, data, None, _predicted)

    def _run(
        self,
        name: str,
        step: Method,
        data: Any,
        to: Accumulation | None,
        run: Callable[[Batch, bool], Any],
    ) -> Any:
        """Returns `run(batch, cut)`. A step that cannot be cut costs memory, and stays exact."""
        size = self.settings.micro_batch_size
        pieces = None if size is None else Pieces(data, size)
        data = data if pieces is None else pieces.data
        # Replicas must all take one plan, whatever their own rows.
        is_large = pieces is not None and (not pieces.fits or replicas.count() > 1)
        if is_large and name not in self._kept_whole:
            try:
                return run(
                    Batch(data, pieces, self._source(name, step, to, self.exactness), to), True
                )
            except CannotSplit as error:
                self._kept_whole.add(name)
                warnings.warn(
                    f"{name} gets each batch whole, because {error}. The result is exact, but "
                    "needs the whole batch's memory.",
                    stacklevel=2,
                )
        is_split = to is not None and self._splits_calls
        exactness = self.exactness if is_split else Exactness(self.model, splits=False)
        return run(Batch(data, pieces, self._source(name, step, to, exactness), to), False)

    def _source(
        self, name: str, step: Method, to: Accumulation | None, exactness: Exactness
    ) -> GradientSource:
        make = functools.partial(GradientSource, self.model, name, step, self._losses, exactness)
        if to is None:
            return make(reduction_of(self.model) == "SUM")
        return make(to.summing, to.diverting, to.keeps_slices)

    def _through_plan(self, batch: Batch, cut: bool) -> Gathered:
        settings, registry = self.settings, self.settings.registry
        if not any(isinstance(registry.create(name), Plan) for name in registry.names()):
            registry = default_registry
        options = {"model": self.model, "micro_batch_size": settings.micro_batch_size, "cut": cut}
        spec = ComponentSpec(f"{self.model.name}'s plan", "Plan", options=options)
        self._plan.choose(registry, spec, settings.forced(spec))
        return self._plan.evaluate(batch)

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


def _predicted(batch: Batch, cut: bool) -> Any:
    if batch.pieces is None or not cut:
        return batch.source.run_plainly(batch.data)
    return prediction.predict(batch.source, batch.pieces)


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
