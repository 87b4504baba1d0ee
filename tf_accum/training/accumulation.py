"""An optimizer's windows, the rule for when they are full, and the update that follows."""

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients, memory, replicas, rows, tracing
from tf_accum.accumulators import arguments
from tf_accum.distribute.parameter_servers import ParameterServers
from tf_accum.distribute.placement import Contribution, Placement, Replicas
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.optimizers import norm_of_slices
from tf_accum.hooks.gradient_hooks import MICRO_BATCH, UPDATE, Hooks
from tf_accum.hooks.noise_scale import NoiseScale
from tf_accum.internals import graphs
from tf_accum.registry import ComponentSpec, Registry
from tf_accum.registry.declared import DeclaredState
from tf_accum.training.balance import Balance
from tf_accum.training.exactness import InexactWarning
from tf_accum.training.optimizer_call import OptimizerCalls
from tf_accum.training.sizing.optimizer_state import check_room_for_state
from tf_accum.training.source import Receiver
from tf_accum.training.stage import Stage, forced_stage
from tf_accum.training.stray_ids import StrayIds
from tf_accum.training.tokens import Tokens
from tf_accum.training.unloaded import Unloaded
from tf_accum.training.window_size import WindowSize
from tf_accum.updates.fused import Fused
from tf_accum.updates.rules import LazyAdam
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.accumulate import builtin_registry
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
    micro_batch_size: int | str | None = None
    merge_rows: bool = False
    memory_limit: memory.Amount | None = None
    trim_padding: bool = False
    global_batch: bool = False

    def __post_init__(self) -> None:
        if self.component is not None:
            self.registry.create(self.component)

    @property
    def predicts_memory(self) -> bool:
        is_asked = self.micro_batch_size == rows.AUTO or self.memory_limit is not None
        return is_asked or (self.global_batch and self.micro_batch_size is not None)

    @property
    def for_one_batch(self) -> "Settings":
        """Those of split mode, for the batch that a window's batches are joined into."""
        size = self.micro_batch_size or rows.AUTO
        component = None if self.component == "WholeBatch" else self.component
        changes = {"size": WindowSize(1, None), "micro_batch_size": size, "component": component}
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def of_windows(self) -> tuple[Any, ...]:
        """Those on which the choice of windows depends."""
        return self.reduction, self.component, self.registry, self.micro_batch_size is None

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
        calls: How the user has called it.
        declared: The state that its components have declared.
        tokens: Those in the window, if they fill it in place of its weight.
        must_sum: Whether the user asked for a sum, whatever a model's losses are.
        balance: For a model whose losses divide by sample weights.
        unloaded: What a file holds for the Keras optimizer, until that is built.
        warns_of_slices: Whether it has yet to say that it adds up repeated ids, should it.
        joiner: That of the model which it serves, which trains on the batches that it keeps.
    """

    def __init__(
        self, name: str, optimizer: Any, settings: Settings, strategy: tf.distribute.Strategy
    ) -> None:
        self.name, self.optimizer, self.settings = name, optimizer, settings
        self.placement = _placement_for(strategy)
        self.hooks, self.calls, self.strays = Hooks(), OptimizerCalls(), StrayIds()
        self.declared = DeclaredState()
        self.tokens = Tokens(self.placement, self.declared)
        self.must_sum = settings.reduction == "SUM"
        self.balance: Balance | None = None
        self.unloaded: Unloaded | None = None
        self.joiner: Any = None
        self.noise = NoiseScale() if settings.noise_scale else None
        self._update = Stage(self.declared)
        self._variables: arguments.Variables | None = None
        self._unmerged, self.warns_of_slices = False, True
        # The number of loads after which the window was last found empty.
        self._flushed_after: int | None = None
        self._receivers: dict[int, Receiver | None] = {}

    def configure(self, new: Settings) -> None:
        """Moves the window's contents into components that suit the new settings."""
        old, self.settings, self._flushed_after = self.settings, new, None
        self.noise = (self.noise or NoiseScale()) if new.noise_scale else None
        self._unmerged, self._update = False, Stage(self.declared)
        if self._variables and old.of_windows != new.of_windows:
            self._start(self._variables)

    def for_one_batch(self) -> "Accumulation":
        """A twin in split mode, with windows of its own. They share the optimizer and the hooks."""
        twin = copy.copy(self)
        twin._start_apart()
        return twin

    def _start_apart(self) -> None:
        self.placement = type(self.placement)(self.placement.strategy)
        self.tokens, self._variables = Tokens(self.placement, self.declared), None
        self.configure(self.settings.for_one_batch)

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
    def is_built(self) -> bool:
        return self.optimizer.built

    @property
    def summing(self) -> bool:
        return self.settings.reduction == "SUM"

    @property
    def measures(self) -> bool:
        return self.noise is not None

    @property
    def spans_batches(self) -> bool:
        """Whether the window is needed between calls. If not, nothing is ever pending."""
        settings = self.settings
        has_own_window = settings.micro_batch_size is not None and self.placement.runs_here
        return settings.size.steps != 1 or not has_own_window

    @property
    def _is_reduced(self) -> bool:
        """Whether each replica is given the gradient of them all."""
        return self.settings.global_batch and not self.spans_batches

    @property
    def gathers_any_sum(self) -> bool:
        """Whether only built-in components could be given a batch's micro-batches."""
        registry = self.settings.registry
        return all(
            type(registry.create(x)).__module__.startswith("tf_accum.") for x in registry.names()
        )

    @property
    def watches_micro_batches(self) -> bool:
        """Whether anything is to be given the gradient of each micro-batch's own loss."""
        return self.measures or self.hooks.watch_micro_batches or not self.gathers_any_sum

    @property
    def keeps_slices(self) -> bool:
        """Whether the optimizer gets a sparse gradient's slices apart, as under plain Keras."""
        return not self.spans_batches and self._needs_slices

    @property
    def _needs_slices(self) -> bool:
        return not (self.settings.merge_rows or optimizers.is_linear(self.optimizer))

    @property
    def merges_slices(self) -> bool:
        """Whether adding up a sparse gradient's repeated ids would give another update."""
        return self._needs_slices and self.settings.component != LazyAdam.__name__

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
            if self.settings.predicts_memory and self.placement.runs_here:
                check_room_for_state(self.optimizer, variables, self.placement.strategy)
            strategy = None if tf.distribute.has_strategy() else self.placement.strategy
            # Inside a graph, slots would not be put beside their variables.
            with tf.init_scope(), strategy.scope() if strategy else contextlib.nullcontext():
                self.optimizer.build(list(variables))
            self.optimizer.built = True
        return self.variables

    def _start(self, variables: arguments.Variables) -> None:
        self.placement.start(variables, functools.partial(self._window, variables, False))
        self._overwritten = [
            i
            for i, variable in enumerate(variables.all)
            if optimizers.is_overwritten_at_once(self.optimizer, variable)
        ]
        self._variables = variables
        if self.unloaded:
            self.unloaded.load()
            self.unloaded = None

    def batch_window(self) -> LazyWindow:
        """This replica's window for the micro-batches of one batch."""
        return self.placement.batch_window(functools.partial(self._window, self.variables, True))

    def _window(
        self, variables: arguments.Variables, of_batch: bool, device: str, replica: int
    ) -> LazyWindow:
        settings = self.settings
        spec = ComponentSpec(
            f"{self.name}'s window",
            "Accumulate",
            tensors=variables.specs,
            device=device,
            options={"reduction": "MEAN" if of_batch else settings.reduction},
        )
        registry, force = settings.registry, settings.forced(spec)
        if settings.micro_batch_size is not None and not of_batch:
            registry = builtin_registry()
            force = force if force in registry.names() else None
        return LazyWindow(spec, registry, force, self.declared, replica)

    @contextlib.contextmanager
    def diverting(self, receiver: Receiver) -> Iterator[None]:
        """Has what this replica gives the optimizer go to `receiver`, and not to the window."""
        replica = replicas.local_index()
        before, self._receivers[replica] = self._receivers.get(replica), receiver
        try:
            yield
        finally:
            self._receivers[replica] = before

    @property
    def receiver(self) -> Receiver | None:
        return self._receivers.get(replicas.local_index()) if self._receivers else None

    def regulariser_share(self) -> tf.Tensor:
        return self.placement.regulariser_share()

    def without_strays(self, grads: Sequence[Gradient]) -> Sequence[Gradient]:
        """For a micro-batch. If clipping counts stray ids, they stay until `add`."""
        return grads if self._clipping_of_strays else self.strays.removed(grads, self.owners)

    @property
    def owners(self) -> Sequence[Any]:
        """The variables whose gradients this is given."""
        return self.variables.all

    @property
    def _clipping_of_strays(self) -> tuple[Any, bool] | None:
        """The limit of a norm that counts stray ids, and whether it is of all gradients."""
        return norm_of_slices(self.optimizer) if self.keeps_slices else None

    def _without_last_strays(self, own: Contribution, loss_scale: Callable[[], Any]) -> None:
        if (clipping := self._clipping_of_strays) is None:
            return
        batch, (limit, together) = own.batch, clipping
        grads = batch.grads
        if replicas.apart() == 1:
            unit = batch.scale * (batch.weight if self.summing else 1)
            limit = limit * loss_scale() / tf.abs(tf.convert_to_tensor(unit, tf.float64))
            grads = self.strays.clipped(grads, self.owners, limit, together=together)
        own.batch = batch._replace(grads=self.strays.removed(grads, self.owners))

    def hooked(self, grads: Sequence[Gradient], scale: Any) -> list[Gradient]:
        """Runs the tensor hooks, which see `scale` times each gradient, less any loss scale."""
        self.placement.check_context()
        grads, variables = list(grads), self.variables
        for i in self._overwritten:
            if grads[i] is not None:
                variable = variables.all[i]
                variable.assign(tf.where(gradients.all_finite([grads[i]]), grads[i], variable))
                grads[i] = None
        grads = self.hooks.transform(
            grads, variables.index, lambda: scale / optimizers.loss_scale(self.optimizer)
        )
        if self.spans_batches and self.warns_of_slices:
            self._check_slices(grads)
        return grads

    def _check_slices(self, grads: Sequence[Gradient]) -> None:
        sparse = [i for i, grad in enumerate(grads) if isinstance(grad, tf.IndexedSlices)]
        if sparse and self.merges_slices:
            self.warns_of_slices = False
            warnings.warn(
                "Not exactly the large batch: a window of several batches, or on parameter "
                f"servers, adds up the repeated ids of {self.variables.specs[sparse[0]].name!r} "
                "first, where Keras's optimizer would square or clip each by itself. Pass "
                "merge_rows=True to accept that (in a loop of your own, filter this warning), or "
                "one large batch on one machine.",
                InexactWarning,
                stacklevel=2,
            )

    def contribution(self, batch: MicroBatch, trace: Any) -> Contribution:
        """That of a micro-batch which the user has cut."""
        # Beside a sum, the scale only cancels the weight.
        grads = self.hooked(self.without_strays(batch.grads), 1.0 if self.summing else batch.scale)
        return Contribution(batch._replace(grads=grads, measure=self.measures), trace)

    def add(self, own: Contribution, gate: Callable[[Any], Any] = contextlib.nullcontext) -> None:
        """Adds to this replica's window, and updates if the windows are then full.

        Both happen within `gate(given)`, which is given what each replica adds.
        """

        def step(given: list[Contribution]) -> None:
            with gate(given):
                self._step(given)

        self._without_last_strays(own, lambda: optimizers.loss_scale(self.optimizer))
        self.placement.submit(own, step)

    def flush(self) -> None:
        self._with_kept(self._flush_kept)
        if self.optimizer.built:
            self.placement.flush(lambda: self._step([]))
        if tf.executing_eagerly():
            self.strays.warn()

    def _flush_kept(self) -> None:
        if not self.placement.stored.batches.count:
            return
        if self.joiner is None or not self.joiner.serves(self):
            raise RuntimeError(
                "The window keeps batches, which only their model can train on. Compile it with "
                "this optimizer and give it to tf_accum.accumulate, or call discard(). The window "
                "is unchanged."
            )
        self.joiner.flush()

    def discard(self) -> None:
        self._with_kept(self.placement.stored.drop_batches)
        self.placement.stored.clear()

    def count(self) -> tf.Tensor:
        """The batches in the window."""
        stored = self.placement.stored
        if tf.executing_eagerly():
            return stored.counters().count
        kept = self._with_kept(lambda: tf.constant(stored.batches.count, tf.int64), is_count=True)
        return stored.counters().count + kept

    def _with_kept(self, fn: Callable[[], Any], *, is_count: bool = False) -> Any:
        """Only Python knows of kept batches, so a graph has to call it as it runs."""
        if tf.executing_eagerly():
            return fn()
        if (
            not self.placement.stored.batches.is_in_use
            or self.placement.strategy
            or graphs.under_xla()
        ):
            return 0
        template = tf.zeros([], tf.int64) if is_count else []
        return tracing.call_eagerly(lambda _: fn(), [], template, self.joiner.handles())

    def flush_leftovers(self, variables: Callable[[], Sequence[Any]]) -> None:
        """Eagerly: as `flush`, but also for a window that was restored before the first build."""
        stored = self.placement.stored
        if self._flushed_after != stored.loads and int(stored.counters().count):
            if not stored.batches.count:
                self.build(variables())
            self.flush()
        self._flushed_after = stored.loads

    def _step(self, given: list[Contribution]) -> None:
        scale = optimizers.loss_scale(self.optimizer) if self.noise else 1.0
        with contextlib.ExitStack() as stack:
            if any(each.is_clipped for each in given):
                stack.enter_context(optimizers.without_clipping(self.optimizer))
            result = self.update(given)
        measured = None
        if self.noise and given:
            pairs = zip(given, result.squared_norms, strict=True)
            own = [each.measurement(norm, scale) for each, norm in pairs]
            measured = own[0] if self._is_reduced else self.placement.total(own)
        self.report(result, min(len(given), 1), measured)
        if given:
            self.announce(MICRO_BATCH, result.outcome)

    def update(self, given: list[Contribution]) -> Result:
        """Adds one contribution to each window, and updates if they are full; given none, now."""
        grads = (grad for each in given for grad in each.batch.grads)
        if (
            not self._unmerged
            and self.keeps_slices
            and any(isinstance(g, tf.IndexedSlices) for g in grads)
        ):
            self._unmerged, self._update = True, Stage(self.declared)
        self._choose_update(settle=bool(given))
        size = self.settings.size
        steps = size.count_at(self.optimizer.iterations) if given else 1
        batches, weight = [each.batch for each in given], size.weight
        if given and (tokens := self.tokens.add()) is not None:
            one = tf.constant(1, tf.int64)
            steps = tf.where(tokens >= math.ceil(weight), one, steps * one)
            weight = math.inf
        step = Step(self.placement.windows, batches, steps, weight, self.noise is not None)
        trace = given[0].trace if given else None
        if self.balance and self.spans_batches and self.placement.runs_here and not self.summing:
            return self.balance.update(self._update, step, given, trace)
        return self._update.evaluate(step, trace)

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

        def is_updated() -> tf.Tensor:
            return (outcome == int(Outcome.UPDATED)) & optimizers.has_just_stepped(self.optimizer)

        self.hooks.call(event, after, is_updated if event == UPDATE else None)

    def announce_micro_batch(self, after: tf.Tensor, when: Any) -> None:
        """In a replica: calls the void hooks of a micro-batch that was cut from a batch."""
        if self.placement.runs_here and replicas.local_index() == 0:
            self.hooks.call(MICRO_BATCH, lambda: [after], lambda: when)

    def _choose_update(self, *, settle: bool) -> None:
        variables, window = self.variables, self.placement.windows[0]
        workspace = window.workspace(settle=settle)
        if self._update.follows(workspace) and tf.executing_eagerly():
            return
        options = {
            "optimizer": self.optimizer,
            "call": functools.partial(self.calls.repeat, self.optimizer),
            "variables": variables.all,
            "reduction": self.settings.reduction,
            "single_batch": not self.spans_batches,
            "unmerged": self._unmerged,
            "reduced": self._is_reduced,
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
        spec = dataclasses.replace(spec, options={**options, "forced": force})
        self._update.choose(self.settings.registry, spec, force, workspace, named)

    def fuses_update(self) -> bool:
        """Whether one op would make the update, with no temporary tensors."""
        self._choose_update(settle=False)
        return isinstance(self._update.component, Fused)

    def components(self) -> tuple[str, str]:
        self._choose_update(settle=False)
        return type(self._first_window().component).__name__, self._update.name

    def explain(self) -> str:
        self._choose_update(settle=False)
        return f"{self._first_window().explain()}\n{self._update.explain()}"

    def _first_window(self) -> LazyWindow:
        """The one that micro-batches go to, or on parameter servers one like its parts."""
        if not self.placement.runs_here:
            return LazyWindow(
                self._window(self.variables, False, "", 0).spec, builtin_registry(), None
            )
        return self.batch_window() if self.settings.micro_batch_size else self.placement.windows[0]


def _placement_for(strategy: tf.distribute.Strategy) -> Placement:
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return ParameterServers(strategy)
    return Placement() if graphs.is_default(strategy) else Replicas(strategy)
