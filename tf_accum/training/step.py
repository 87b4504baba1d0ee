"""The owner of a model's steps, in `fit` and in a Trainer alike."""

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import replicas, rows, tracing
from tf_accum.compiler.causes import Cause
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.frameworks.keras3 import tasks
from tf_accum.frameworks.keras3.models import divides_by_weights, store_optimizer
from tf_accum.frameworks.keras3.optimizers import loss_scaler
from tf_accum.internals import graphs
from tf_accum.overrides import override
from tf_accum.registry import ComponentSpec, default_registry
from tf_accum.registry.declared import DeclaredState
from tf_accum.training import gates, tracing_aside
from tf_accum.training.accumulation import Accumulation, Settings
from tf_accum.training.automatic import PREDICT, STEPS, TEST, TRAIN, Automatic
from tf_accum.training.balance import Balance
from tf_accum.training.compiling import Compilation, Compiled
from tf_accum.training.exactness import Exactness
from tf_accum.training.explanation import Choice
from tf_accum.training.losses.watcher import LossWatcher, reduction_of
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of, caller_of
from tf_accum.training.padding.steps import Padding
from tf_accum.training.pending import Pending
from tf_accum.training.plans.deferring import run_deferring
from tf_accum.training.plans.plan import Batch, Gathered, Plan
from tf_accum.training.plans.split import OnePass
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.sizing.forecast import Forecaster
from tf_accum.training.source import GradientSource
from tf_accum.training.stage import Stage
from tf_accum.training.streaming import Streaming
from tf_accum.training.survey import specs_of

Method = Callable[[Any], Any]


class TrainStep:
    """Takes the place of `train_step`, `test_step` and `predict_step` on one model instance.

    Attributes:
        choices: How the first two have last run, by their names.
        automatic: Chooses the sizes, unless one was given with no `memory_limit`.
        forecasters: Predict each step's memory, by its name.
        padding: Trims the batches, if that is wanted.
        latest_graphs: What `StepGraphs.get` has last traced, by "train", "test" and "predict".
        pending: Watches over the batches that wait in the window.
        streaming: Says whether a window may add up the gradients of its batches.
        stand_in: While the window's batches run as one: the step in split mode that runs them.
        latest_specs: Those of the latest batch that it has been traced for training on.
        has_runner: Whether a `BatchRunner` has given the step its batch.
        joiner: Takes the batches that have to be joined. A model of Keras 2 has none.
    """

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.exactness = Exactness()
        self.choices: dict[str, Choice] = {}
        self.automatic: Automatic | None = None
        self.forecasters = {name: Forecaster(model, name) for name in STEPS}
        self.padding = Padding(model, settings)
        self.latest_graphs: dict[str, Any] = {}
        self.pending = Pending(model)
        self._losses = LossWatcher(model)
        self._plan = Stage(DeclaredState())
        self.streaming = Streaming(self)
        self.stand_in: TrainStep | None = None
        self.has_runner = False
        self.latest_specs: Any = None
        self.joiner: Any = None
        self._latest_splitter: Splitter | None = None
        self._told: set[str] = set()
        override(model, "train_step", self._train)
        override(model, "test_step", self._test)
        override(model, "predict_step", self._predict)

    def _train(self, train_step: Method, data: Any) -> Any:
        if self.stand_in:
            return self.stand_in._train(train_step, data)
        accumulation = self.accumulation
        if self.streaming.surveys_instead(train_step):
            return {}
        if self._traces_aside(TRAIN, train_step, data):
            return {}
        if accumulation is None and not self.splits:
            return train_step(data)
        if (
            accumulation
            and not self.has_runner
            and self.streaming.must_keep_within(train_step, data)
        ):
            data = rows.as_tensors(data)
            return self.joiner.add_from_step(data, lambda: self.streaming.within(train_step, data))
        if self.spans_calls:
            self.pending.check_trainable()
        with self._journaling(TRAIN), self._counting_tokens(data):
            windows = accumulation and self._windows(accumulation)
            # Split and gradient: the plan cuts the batch, has the source find each micro-batch's
            # gradient, and gathers those into the batch's.
            gathered = self._run(TRAIN, train_step, data, windows)
            # Window and update: the weights move if that fills the window.
            for contribution in gathered.contributions:
                assert windows is not None
                windows.add(contribution)
            if isinstance(windows, gates.Waiting):
                windows.wait_for_the_rest()
        if self.spans_calls:
            self.pending.watch_layers()  # The step may have built some.
        return gathered.logs

    def _test(self, test_step: Method, data: Any) -> Any:
        if self.stand_in:
            return self.stand_in._test(test_step, data)
        if self._traces_aside(TEST, test_step, data):
            return {}
        if not self.splits:
            return test_step(data)
        with self._journaling(TEST):
            return self._run(TEST, test_step, data, None).logs

    def _predict(self, predict_step: Method, data: Any) -> Any:
        if self._traces_aside(PREDICT, predict_step, data):
            return {}
        if (way := self._way(PREDICT)) is None:
            return predict_step(data)
        step, splitter = graphs.inlined(predict_step), self._splitter(PREDICT, predict_step, way)
        with self._journaling(PREDICT):
            if way.size is not None or self.settings.trim_padding:
                data = rows.as_tensors(data)
                compiled = self._compile(PREDICT, lambda _, own: step(own), data, splitter)
                if compiled and compiled.step:
                    return compiled.step.emit()
            if way.size is None:
                compiles = splitter.tiles.compiles and not tf.executing_eagerly()
                return tracing.call(step, data, jit_compile=compiles)
            with splitter.splitting():
                return step(data)

    def _traces_aside(self, name: str, step: Method, data: Any) -> bool:
        """If a forecast wants a trace of the step, makes one. The current graph gains no op."""
        if (wanted := self.forecasters[name].wanted) is None:
            return False
        to = self.accumulation if name == TRAIN else None
        with self._sharing(name):
            wanted.append(tracing_aside.trace(self.source(name, step, to), to, data))
        return True

    def _run(self, name: str, step: Method, data: Any, to: Accumulation | None) -> Gathered:
        way = self._way(name)
        splitter = None if way is None else self._splitter(name, step, way)
        if self.is_global and not self.has_runner:
            raise ValueError(
                f"With global_batch=True, {name} needs the whole batch, which only Keras's own "
                "functions and a Trainer give it."
            )
        with self._sharing(name), splitter.splittable() if splitter else contextlib.nullcontext():
            gathered = self._run_plan(name, step, data, to, splitter)
        if self.automatic and way is not None:
            self.automatic.choices.of(way)[name] = self.choices[name]
        return gathered

    def _run_plan(
        self, name: str, step: Method, data: Any, to: Accumulation | None, splitter: Splitter | None
    ) -> Gathered:
        data = rows.as_tensors(data)
        if to is not None:
            to.strays.is_compiled, self.latest_specs = self._compiles(step), specs_of(data)
        most = rows.most_known(data) if splitter else None
        weighs = (
            functools.partial(self.streaming.for_weights, step, data)
            if to and to.spans_batches
            else None
        )
        batch = Batch(data, splitter, self.source(name, step, to), to, None, self.is_global, weighs)
        run = functools.partial(run_deferring, batch)
        compiled = self._compile(name, run, data, splitter, to) if splitter else None
        causes = compiled.causes if compiled else []
        batch = batch._replace(compiled=compiled.step if compiled else None)
        plan, is_forced = self._choose(compiled)
        gathered = self._plan.evaluate(batch)
        self.choices[name] = Choice.of(plan, is_forced, most, causes, batch)
        if name == TRAIN and splitter and not (self.settings.trim_padding or causes):
            self.padding.watch(data, splitter.tiles)
        return gathered

    def source(self, name: str, step: Method, to: Accumulation | None) -> GradientSource:
        diverted = (to.summing, to.diverting) if to else ()
        return GradientSource(self.model, name, step, self._losses, *diverted)

    def _sharing(self, name: str) -> contextlib.AbstractContextManager[None]:
        is_shared = self.is_global and name != PREDICT
        return replicas.acting_as_one() if is_shared else contextlib.nullcontext()

    def _compile(
        self, name: str, run: Any, data: Any, splitter: Splitter, to: Accumulation | None = None
    ) -> Compiled | None:
        """None if the batch runs whole."""
        compilation = Compilation(self.model, name, run, data, splitter, self._told)
        if self.settings.trim_padding:
            obstacle = None if name == PREDICT else self._obstacle_to_trimming(to)
            if trimmed := compilation.trimmed(self.padding, obstacle):
                return trimmed
        if not _is_cut(data, splitter):
            return None
        return compilation.with_padding(forces_one_pass=name != PREDICT and self.forces(OnePass))

    def forces(self, *kinds: type) -> bool:
        name = self.settings.component
        return name is not None and isinstance(self.settings.registry.create(name), kinds)

    def _obstacle_to_trimming(self, to: Accumulation | None) -> Cause | None:
        if self.is_global:
            return Cause("global_batch", "shares out the rows in their order")
        if to is not None and to.measures:
            return Cause("noise_scale", "needs micro-batches that are not sorted")
        if self.forces(Plan) and not self.forces(OnePass):
            return Cause("component=", f"asks for {self.settings.component}")
        return None

    def _way(self, name: str) -> Way | None:
        """None if batches are not split."""
        if self.automatic:
            return self.automatic.way_of(name)
        return Way(size) if isinstance(size := self.settings.micro_batch_size, int) else None

    def _size(self, name: str, way: Way) -> Any:
        return self.automatic.size_of(name, way) if self.automatic else way.size

    def _splitter(self, name: str, step: Method, way: Way) -> Splitter:
        # Replicas take turns in one step, and share its layers.
        if not (self._latest_splitter and self._latest_splitter.is_in_use):
            automatic = self.automatic if way.shelf is not None else None
            shelf = automatic.sizers[name].shelf if automatic else None
            if shelf and way.shelf is not None:
                shelf.limit = way.shelf
            size, compiles = self._size(name, way), self._compiles(step)
            self._latest_splitter = Splitter(self.model, Tiles(size, compiles, shelf, way.room))
        return self._latest_splitter

    def _compiles(self, step: Method) -> bool:
        wants_xla = bool(self.model.jit_compile) or graphs.asks_for_xla(step)
        return wants_xla and not graphs.under_xla()

    def _windows(self, accumulation: Accumulation) -> Any:
        return self.automatic.windows(accumulation) if self.automatic else accumulation

    def _journaling(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.automatic.journaling(name) if self.automatic else contextlib.nullcontext()

    def _counting_tokens(self, data: Any) -> contextlib.AbstractContextManager[None]:
        if self.accumulation is None or self.settings.size.weight == math.inf:
            return contextlib.nullcontext()
        return self.accumulation.tokens.arriving(tasks.tokens_in(self.model, data))

    def start_over(self) -> None:
        """Forgets how batches have run."""
        self.choices, self.automatic = {}, None
        self.padding = Padding(self.model, self.settings)
        for forecaster in self.forecasters.values():
            forecaster.forget()
        if self.settings.predicts_memory:
            self.automatic = Automatic(
                self.model,
                self.settings,
                lambda: self.accumulation,
                self.padding.trims,
                self.forecasters,
            )

    def _choose(self, compiled: Compiled | None) -> tuple[str, bool]:
        """Returns the plan's name, and whether it was forced."""
        settings, registry = self.settings, self.settings.registry
        if not any(isinstance(registry.create(name), Plan) for name in registry.names()):
            registry = default_registry
        cause = next(iter(compiled.causes), None) if compiled else None
        options = {
            "model": self.model,
            "micro_batch_size": settings.micro_batch_size,
            "cut": compiled is not None,
            "coupling": None if cause is None or (compiled and compiled.is_forced) else str(cause),
        }
        spec = ComponentSpec(f"{self.model.name}'s plan", "Plan", options=options)
        forced = settings.forced(spec)
        if compiled and compiled.is_forced:
            self.exactness.warn(
                f"{cause}, but {forced} was asked for. Its result is exact only if rows do not "
                "interact; if they do not, you may filter this warning."
            )
        elif cause and self.forces(OnePass):
            if forced not in self._told:
                self._told.add(str(forced))
                warnings.warn(
                    f"{forced} cannot be forced: {cause}. The result is exact.", stacklevel=2
                )
            forced = None
        self._plan.choose(registry, spec, forced)
        return self._plan.name, forced is not None

    @property
    def splits(self) -> bool:
        return self.settings.micro_batch_size is not None

    @property
    def spans_calls(self) -> bool:
        """Whether an update may take the data of several calls."""
        return self.settings.size.steps != 1

    @property
    def has_one_batch(self) -> bool:
        """Whether it is in split mode, with no window beside."""
        return self.splits and not self.spans_calls

    @property
    def is_global(self) -> bool:
        """Whether several replicas are to give what one device gives."""
        has_replicas = self.model.distribute_strategy.num_replicas_in_sync > 1
        return self.settings.global_batch and has_replicas

    @property
    def keeps_batches(self) -> bool:
        """Whether its window keeps batches like the latest, and not their gradients."""
        return self.streaming.may_keep and bool(self.is_global or self.streaming.causes)

    def for_one_batch(self) -> "TrainStep":
        """A twin in split mode, which can be the `stand_in`."""
        twin = copy.copy(self)
        twin.settings = self.settings.for_one_batch
        twin.forecasters = {name: Forecaster(self.model, name) for name in STEPS}
        twin.streaming = Streaming(twin)
        twin.start_over()
        return twin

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

    def adopt_optimizer(self) -> None:
        """After a `compile`. One that was wrapped by hand keeps its choice of components."""
        optimizer = getattr(self.model, "optimizer", None)
        if self.accumulation is None and isinstance(optimizer, AccumulatingOptimizer):
            own = accumulation_of(optimizer).settings
            if own.component or own.registry is not default_registry:
                self.settings = dataclasses.replace(
                    self.settings, component=own.component, registry=own.registry
                )
        self.attach()

    def attach(self) -> None:
        """Makes the compiled optimizer, if there is one, accumulate as `settings` say."""
        model = self.model
        self.streaming.forget()
        if getattr(model, "optimizer", None) is None:
            return
        optimizer = accumulating(model.optimizer)
        accumulation = accumulation_of(optimizer)
        reduction = reduction_of(model)
        if reduction == "SUM" and caller_of(optimizer).lost == "driver":
            accumulation.must_sum = False  # Its file had that from the losses.
        reduction = "SUM" if accumulation.must_sum else reduction
        accumulation.configure(dataclasses.replace(self.settings, reduction=reduction))
        caller_of(optimizer).serve(model)
        if divides_by_weights(model) and accumulation.balance is None:
            accumulation.balance = Balance(accumulation.placement, accumulation.declared)
        accumulation.warns_of_slices = False  # Its survey does.
        # With nothing pending, a file needs nothing of ours.
        saved = optimizer if accumulation.spans_batches else accumulation.optimizer
        store_optimizer(model, optimizer, saved)
        self._plan = Stage(accumulation.declared)
        self.joiner.serve(accumulation)
        if self.spans_calls:
            self.pending.watch_layers()

    def settle(self) -> None:
        """If nothing may be pending, applies what other settings or a file have left."""
        accumulation = self.accumulation
        if accumulation and not accumulation.spans_batches:
            accumulation.flush_leftovers(lambda: self.model.trainable_weights)

    def check(self) -> None:
        """Reports what a graph could only record."""
        # Reading the count raises what XLA could not.
        if self.accumulation:
            self.pending.count()
            self.accumulation.strays.warn()


def _is_cut(data: Any, splitter: Splitter) -> bool:
    """Replicas must all take one plan, whatever their own rows."""
    if (size := splitter.tiles.size) == rows.ALL:
        return replicas.count() > 1
    most = rows.most_known(data)
    if callable(size) or splitter.tiles.room or replicas.count() > 1:
        return True
    return most is None or most > size


def accumulating(optimizer: Any) -> AccumulatingOptimizer:
    """The compiled optimizer, wrapped if it is not."""
    if isinstance(optimizer, AccumulatingOptimizer):
        return optimizer
    scaler = loss_scaler(optimizer)
    if scaler is None or not isinstance(scaler.inner_optimizer, AccumulatingOptimizer):
        return AccumulatingOptimizer(optimizer, 1, name=getattr(optimizer, "name", "optimizer"))
    # Under mixed_float16, `compile` has put the scaler outside, where it sees single micro-batches.
    accumulation_of(scaler.inner_optimizer).scale_losses_as(scaler)
    return scaler.inner_optimizer
