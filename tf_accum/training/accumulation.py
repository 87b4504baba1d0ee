"""An optimizer's windows, the rule for when they are full, and the update that follows."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients, replicas
from tf_accum.accumulators import arguments
from tf_accum.distribute.parameter_servers import ParameterServers
from tf_accum.distribute.placement import Contribution, Placement, Replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.hooks.gradient_hooks import MICRO_BATCH, UPDATE, Hooks
from tf_accum.hooks.noise_scale import NoiseScale, measurement
from tf_accum.internals import graphs
from tf_accum.registry import ComponentSpec, Registry
from tf_accum.registry.declared import DeclaredState
from tf_accum.sources.source import Receiver
from tf_accum.training.stage import Stage, forced_stage
from tf_accum.training.window_size import WindowSize
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import Gradient, MicroBatch


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `AccumulatingOptimizer` or `accumulate` was given."""

    size: WindowSize
    reduction: str
    component: str | None
    registry: Registry
    noise_scale: bool

    def __post_init__(self) -> None:
        if self.component is not None:
            self.registry.create(self.component)

    def forced(self, spec: ComponentSpec) -> str | None:
        """`component`, if it is for the stage of `spec`."""
        if self.component is None:
            return None
        stage = forced_stage(self.registry.create(self.component), spec)
        return self.component if stage == spec.normalized_builder_name else None


class Accumulation:
    """Only its own methods change it. Keras and TensorFlow do not find it in the optimizer.

    Attributes:
        optimizer: The Keras optimizer.
        declared: The state that its components have declared.
    """

    def __init__(self, name: str, optimizer: Any, settings: Settings) -> None:
        self.name, self.optimizer, self.settings = name, optimizer, settings
        self.placement = _placement_for(optimizers.strategy_of(optimizer))
        self.hooks = Hooks()
        self.declared = DeclaredState()
        self.noise = NoiseScale() if settings.noise_scale else None
        self._update = Stage(self.declared)
        self._variables: arguments.Variables | None = None
        self._receivers: dict[int, Receiver] = {}

    def configure(self, **changes: Any) -> None:
        """Changes `Settings`, and moves the window's contents into components that suit them."""
        old, new = self.settings, dataclasses.replace(self.settings, **changes)
        self.settings = new
        self.noise = (self.noise or NoiseScale()) if new.noise_scale else None
        self._update = Stage(self.declared)
        same = ("reduction", "component", "registry")
        if self._variables and any(getattr(old, name) != getattr(new, name) for name in same):
            self._start(self._variables)

    def scale_losses_as(self, scaler: Any) -> None:
        """Puts a LossScaleOptimizer like `scaler` around the Keras optimizer, unless it has one."""
        if optimizers.loss_scaler(self.optimizer) is None:
            self.flush()  # What is in the window is not scaled.
            inside = optimizers.scaled_as(scaler, self.optimizer)
            if self.optimizer.built:
                inside.build(self.variables.all)
            self.optimizer = inside
            self._update = Stage(self.declared)

    @property
    def summing(self) -> bool:
        return self.settings.reduction == "SUM"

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
            strategy = None if tf.distribute.has_strategy() else self.placement.strategy
            # Inside a graph, slots would not be put beside their variables.
            with tf.init_scope(), strategy.scope() if strategy else contextlib.nullcontext():
                self.optimizer.build(list(variables))
            self.optimizer.built = True
        return self.variables

    def _start(self, variables: arguments.Variables) -> None:
        settings = self.settings

        def make(device: str, replica: int) -> LazyWindow:
            spec = ComponentSpec(
                f"{self.name}'s window",
                "Accumulate",
                tensors=variables.specs,
                device=device,
                options={"reduction": settings.reduction},
            )
            return LazyWindow(
                spec, settings.registry, settings.forced(spec), self.declared, replica
            )

        self.placement.start(variables, make)
        self._overwritten = [i for i, v in enumerate(variables.all) if optimizers.is_overwritten(v)]
        self._variables = variables

    @contextlib.contextmanager
    def diverting(self, receiver: Receiver) -> Iterator[None]:
        """Has what this replica gives the optimizer go to `receiver`, and not to the window."""
        replica = replicas.local_index()
        self._receivers[replica] = receiver
        try:
            yield
        finally:
            self._receivers.pop(replica, None)

    @property
    def receiver(self) -> Receiver | None:
        return self._receivers.get(replicas.local_index()) if self._receivers else None

    def regulariser_share(self) -> tf.Tensor:
        return self.placement.regulariser_share()

    # The way of a gradient: `hooked`, then `add`, which leads to `update` and `report`.

    def hooked(self, grads: Sequence[Gradient], scale: Any) -> list[Gradient]:
        """Runs the tensor hooks, which see `scale` times each gradient, less any loss scale."""
        self.placement.check_context()
        grads, variables = list(grads), self.variables
        for i in self._overwritten:
            if grads[i] is not None:
                variable = variables.all[i]
                variable.assign(tf.where(gradients.all_finite([grads[i]]), grads[i], variable))
                grads[i] = None
        return self.hooks.transform(
            grads, variables.index, lambda: scale / optimizers.loss_scale(self.optimizer)
        )

    def add_micro_batch(self, batch: MicroBatch, trace: dict[str, Any] | None = None) -> None:
        # Beside a sum, the scale only cancels the weight.
        grads = self.hooked(batch.grads, 1.0 if self.summing else batch.scale)
        self.add(Contribution(batch._replace(grads=grads, measure=self.noise is not None), trace))

    def add(self, own: Contribution) -> None:
        """Adds to this replica's window, and updates if the windows are then full."""
        self.placement.submit(own, self._step)

    def flush(self) -> None:
        if self.optimizer.built:
            self.placement.flush(lambda: self._step([]))

    def _step(self, given: list[Contribution]) -> None:
        scale = optimizers.loss_scale(self.optimizer) if self.noise else 1.0
        result = self.update(given)
        measured = None
        if self.noise and given:
            pairs = zip(given, result.squared_norms, strict=True)
            measured = self.placement.total([measurement(g.batch, n, scale) for g, n in pairs])
        self.report(result, min(len(given), 1), measured)
        if given:
            self.announce(MICRO_BATCH, result.outcome)

    def update(self, given: list[Contribution]) -> Result:
        """Adds one contribution to each window, and updates if they are full; given none, now."""
        self._choose_update(settle=bool(given))
        size = self.settings.size
        steps = size.count_at(self.optimizer.iterations) if given else 1
        batches = [each.batch for each in given]
        step = Step(self.placement.windows, batches, steps, size.weight, self.noise is not None)
        return self._update.evaluate(step, given[0].trace if given else None)

    def report(self, result: Result, added: int, measured: tf.Tensor | None) -> None:
        """Tells the noise scale and the update hooks. `measured` sums the `added` contributions."""
        if self.noise:
            measured = tf.zeros([2], tf.float64) if measured is None else measured
            self.noise.observe(
                tf.concat([tf.constant([added], tf.float64), measured], 0),
                result.count,
                result.outcome == int(Outcome.UPDATED),
                result.total_weight,
                result.window_squared_norm,
                summed=self.summing,
            )
        self.announce(UPDATE, result.outcome)

    def announce(self, event: str, outcome: tf.Tensor) -> None:
        """Calls void hooks."""

        def after() -> list[tf.Tensor]:
            # A graph orders this read after all of the update, which the outcome alone is not.
            return [outcome, tf.convert_to_tensor(self.optimizer.iterations)]

        updated = (lambda: outcome == int(Outcome.UPDATED)) if event == UPDATE else None
        self.hooks.call(event, after, updated)

    def _choose_update(self, *, settle: bool) -> None:
        variables, window = self.variables, self.placement.windows[0]
        workspace = window.workspace(settle=settle)
        if self._update.follows(workspace) and tf.executing_eagerly():
            return
        options = {
            "optimizer": self.optimizer,
            "variables": variables.all,
            "reduction": self.settings.reduction,
            "window_component": type(window.component).__name__,
            **self.placement.update_options(),
        }
        spec = dataclasses.replace(
            window.spec,
            name=f"{self.name}'s update",
            builder="Update",
            xla=graphs.under_xla(),
            options=options,
        )
        named = {f"variables/{i}": variable for i, variable in enumerate(variables.all)}
        force = None if self.settings.forced(window.spec) else self.settings.forced(spec)
        self._update.choose(self.settings.registry, spec, force, workspace, named)

    def components(self) -> tuple[str, str]:
        self._choose_update(settle=False)
        if isinstance(self.placement, ParameterServers):
            return "NativeAccumulator", self._update.name
        return type(self.placement.windows[0].component).__name__, self._update.name

    def explain(self) -> str:
        self._choose_update(settle=False)
        return f"{self.placement.windows[0].explain()}\n{self._update.explain()}"


def _placement_for(strategy: tf.distribute.Strategy) -> Placement:
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return ParameterServers(strategy)
    return Placement() if graphs.is_default(strategy) else Replicas(strategy)
