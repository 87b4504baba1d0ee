"""Drives the components behind an `AccumulatingOptimizer`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_accum import gradients
from tf_accum.accumulators import arguments
from tf_accum.components.builtin import Accumulate
from tf_accum.components.keras_update import is_overwritten
from tf_accum.components.lazy_window import LazyWindow
from tf_accum.components.replicated import sum_over_replicas
from tf_accum.components.step import Outcome, Result, Step, loss_scale
from tf_accum.components.window import Gradient, MicroBatch
from tf_accum.hooks.gradient_hooks import MICRO_BATCH, UPDATE, Hooks
from tf_accum.hooks.noise_scale import NoiseScale
from tf_accum.internals import graphs, optimizers
from tf_accum.registry import Component, ComponentSpec, Registry, VariableStore, Workspace
from tf_accum.training.replica_windows import ReplicaWindows
from tf_accum.training.window_size import WindowSize

# The weight of a micro-batch whose loss divided by zero. Its regularisers then still count if the
# whole window is like it, as they would for the large batch.
NEGLIGIBLE_WEIGHT = 1e-15


class Driver(Protocol):
    """What `accumulate` tells the optimizer of the model that it trains."""

    def weigh(self, weight: Any) -> tuple[Any, Any] | None:
        """The weight and scale of the micro-batch in training, or None outside `train_step`."""

    def variables(self) -> list[Any]: ...


@dataclasses.dataclass
class _Update:
    spec: ComponentSpec
    component: Component
    workspace: Workspace
    window_workspace: Workspace


class _Opaque:
    """Carries a replica's micro-batch through `merge_call` without being taken apart."""

    def __init__(self, batch: MicroBatch) -> None:
        self.batch = batch


class Engine:
    """Holds all that Keras and TensorFlow should not find when they search the optimizer.

    Attributes:
        driver: Set by `accumulate`.
        lacks: What a saved optimizer had that no file can hold: "driver", or a function for
            "steps".
        deliver: Where micro-batches go instead, when the windows are on parameter servers.
    """

    def __init__(
        self,
        name: str,
        optimizer: Any,
        size: WindowSize,
        reduction: str,
        component: str | None,
        registry: Registry,
    ) -> None:
        self.name, self.optimizer, self.size = name, optimizer, size
        self.reduction, self.component, self._registry = reduction, component, registry
        if component is not None:
            registry.create(component)
        strategy = optimizers.strategy_of(optimizer)
        self.strategy = None if optimizers.is_default(strategy) else strategy
        self.windows = ReplicaWindows(self.strategy)
        self.hooks = Hooks()
        self.noise: NoiseScale | None = None
        self.driver: Driver | None = None
        self.lacks: str | None = None
        self.deliver: Callable[[MicroBatch], None] | None = None
        self._variables: arguments.Variables | None = None
        self._overwritten: list[int] = []
        self._update: _Update | None = None

    @property
    def on_parameter_servers(self) -> bool:
        return isinstance(self.strategy, tf.distribute.ParameterServerStrategy)

    @property
    def variables(self) -> arguments.Variables:
        """Those that the Keras optimizer was built for, here or by itself."""
        if self._variables is None:
            if not self.optimizer.built:
                raise ValueError(
                    f"{self.name} does not know its variables yet. Train one step, pass them to "
                    "`apply`, or call `build(variables)`."
                )
            self._start(arguments.Variables(optimizers.built_variables(self.optimizer)))
        assert self._variables is not None
        return self._variables

    def build(self, variables: Sequence[Any]) -> arguments.Variables:
        if not self.optimizer.built:
            arguments.Variables(variables)  # Refuses them before the optimizer is bound to them.
            outside = not tf.distribute.has_strategy()
            scope = self.strategy.scope() if self.strategy and outside else contextlib.nullcontext()
            # Inside a graph, slots would not be put beside their variables.
            with tf.init_scope(), scope:
                self.optimizer.build(list(variables))
            self.optimizer.built = True
        return self.variables

    def reconfigure(self, reduction: str, component: str | None) -> None:
        """Moves the window's contents into components that suit the new settings."""
        if component is not None:
            self._registry.create(component)
        if (reduction, component) != (self.reduction, self.component):
            self.reduction, self.component = reduction, component
            if self._variables is not None:
                self._start(self._variables)
        self._update = None

    def _start(self, variables: arguments.Variables) -> None:
        if not self.on_parameter_servers:
            devices = (
                self.strategy.extended.worker_devices if self.strategy else [variables.device()]
            )
            specs = [self.window_spec(variables.specs, device) for device in devices]
            force = self.component if self._forces(specs[0]) else None
            self.windows.attach([LazyWindow(spec, self._registry, force) for spec in specs])
        self._overwritten = [i for i, v in enumerate(variables.all) if is_overwritten(v)]
        self._variables = variables

    def window_spec(self, tensors: Sequence[tf.TensorSpec], device: str) -> ComponentSpec:
        options = {"reduction": self.reduction}
        return ComponentSpec(
            f"{self.name}'s window",
            "Accumulate",
            tensors=tuple(tensors),
            device=device,
            options=options,
        )

    def _forces(self, window_spec: ComponentSpec) -> bool:
        """Whether `component=` names a holder of the window, and not an update."""
        if self.component is None:
            return False
        named = self._registry.create(self.component)
        return isinstance(named, Accumulate) or named.supports(window_spec, "Accumulate")

    def _choose_update(self, *, settle: bool) -> _Update:
        variables, window = self.variables, self.windows.all[0]
        workspace = window.workspace(settle=settle)
        known = (
            self._update if self._update and self._update.window_workspace is workspace else None
        )
        if known and tf.executing_eagerly():
            return known
        options = {
            "optimizer": self.optimizer,
            "variables": variables.all,
            "reduction": self.reduction,
            "strategy": self.strategy,
            "window_component": type(window.component).__name__,
        }
        spec = dataclasses.replace(
            window.spec,
            name=f"{self.name}'s update",
            builder="Update",
            xla=graphs.under_xla(),
            options=options,
        )
        name = self._registry.select(spec, force=self._forced_update())
        if not known or type(known.component).__name__ != name:
            known = _Update(spec, self._registry.create(name), workspace.branch(), workspace)
            store = VariableStore({f"variables/{i}": v for i, v in enumerate(variables.all)})
            with tf.init_scope():
                known.component.initialize(spec, store, known.workspace)
        self._update = known
        return known

    def _forced_update(self) -> str | None:
        return None if self._forces(self.windows.all[0].spec) else self.component

    def components(self) -> tuple[str, str]:
        if self.on_parameter_servers:
            return "NativeAccumulator", "GenericUpdate"
        update = self._choose_update(settle=False).component
        return type(self.windows.all[0].component).__name__, type(update).__name__

    def explain(self) -> str:
        if self.on_parameter_servers:
            return (
                "Parameter servers always hold native windows, and use the optimizer's own update."
            )
        spec = self._choose_update(settle=False).spec
        update = self._registry.explain(spec, force=self._forced_update())
        return f"{self.windows.all[0].explain()}\n{update}"

    def apply(
        self, grads: list[Gradient], weight: Any, scale: Any, trace: dict[str, Any] | None
    ) -> None:
        """`grads` has one entry for each of `variables`."""
        self._check_context()
        for i in self._overwritten:
            if grads[i] is not None:
                variable = self.variables.all[i]
                variable.assign(tf.where(gradients.all_finite([grads[i]]), grads[i], variable))
                grads[i] = None
        # Beside a sum, the scale only cancels the weight.
        own_scale = 1.0 if self.reduction == "SUM" else scale
        grads = self.hooks.transform(
            grads, self.variables.index, lambda: own_scale / loss_scale(self.optimizer)
        )
        batch = MicroBatch(grads, weight, scale, measure=self.noise is not None)
        if self.deliver:
            self.deliver(batch)
        elif self.strategy:

            def merged(strategy: tf.distribute.Strategy, boxes: Any) -> None:
                self._step([box.batch for box in strategy.experimental_local_results(boxes)], trace)

            tf.distribute.get_replica_context().merge_call(merged, args=(_Opaque(batch),))
        else:
            self._step([batch], trace)

    def _check_context(self) -> None:
        if self.on_parameter_servers and not self.deliver:
            raise RuntimeError(
                "Under ParameterServerStrategy, windows need a coordinator. Use tf_accum.Trainer."
            )
        current = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        if current is not self.strategy or tf.distribute.in_cross_replica_context():
            raise RuntimeError(
                "With a distribution strategy, make the Keras optimizer in `strategy.scope()` and "
                "call `apply` inside that strategy's `run`. Nothing was accumulated."
            )

    def flush(self) -> None:
        if not self.optimizer.built or self.on_parameter_servers:
            return
        if not self.strategy:
            self._step([], None)
        elif tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.distribute.get_replica_context().merge_call(lambda _: self._step([], None))
        else:
            with self.strategy.scope():
                self._step([], None)

    def _step(self, batches: list[MicroBatch], trace: dict[str, Any] | None) -> None:
        update = self._choose_update(settle=bool(batches))
        steps = self.size.count_at(self.optimizer.iterations) if batches else 1
        step = Step(self.windows.all, batches, steps, self.size.weight, self.noise is not None)
        scale = loss_scale(self.optimizer) if self.noise else 1.0
        result = update.component.evaluate(update.workspace, step, trace)
        if self.noise:
            pairs = zip(batches, result.squared_norms, strict=True)
            parts = [measurement(batch, norm, scale) for batch, norm in pairs]
            if len(parts) and self.strategy:
                parts = [sum_over_replicas(self.strategy, parts)]
            self.observe(len(parts), parts[0] if parts else tf.zeros([2], tf.float64), result)
        self.announce(UPDATE, result.outcome)
        if batches:
            self.announce(MICRO_BATCH, result.outcome)

    def announce(self, event: str, outcome: tf.Tensor) -> None:
        """Calls void hooks."""

        def after() -> list[tf.Tensor]:
            # A graph orders this read after all of the update, which the outcome alone is not.
            return [outcome, tf.convert_to_tensor(self.optimizer.iterations)]

        updated = (lambda: outcome == int(Outcome.UPDATED)) if event == UPDATE else None
        self.hooks.call(event, after, updated)

    def observe(self, micro_batches: int, measured: tf.Tensor, result: Result) -> None:
        """`measured` is the sum of the micro-batches' `measurement`s."""
        assert self.noise is not None
        self.noise.observe(
            tf.concat([tf.constant([micro_batches], tf.float64), measured], 0),
            result.count,
            result.outcome == int(Outcome.UPDATED),
            result.total_weight,
            result.window_squared_norm,
            summed=self.reduction == "SUM",
        )


def measurement(batch: MicroBatch, squared_norm: tf.Tensor, loss_scale: Any) -> tf.Tensor:
    """Whether a micro-batch is a sample of the noise, and its weight times its squared norm."""
    weight = tf.convert_to_tensor(batch.weight, tf.float64)
    square = weight * squared_norm * (batch.scale / loss_scale) ** 2
    return tf.where(weight > NEGLIGIBLE_WEIGHT, tf.stack([tf.ones_like(square), square]), 0)
