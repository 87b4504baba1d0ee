"""What goes into the Plan stage and comes out, and what its built-in components share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_accum.distribute.placement import Contribution
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.registry import ComponentSpec, VariableStore, Workspace
from tf_accum.registry.builtin import Builtin
from tf_accum.training.plans.compiled import CompiledStep
from tf_accum.training.source import GradientSource
from tf_accum.windows.lazy import LazyWindow
from tf_accum.windows.window import Gradient, MicroBatch


class Windows(Protocol):
    """What a plan needs of the optimizer's `Accumulation`."""

    optimizer: Any
    calls: Any

    @property
    def is_built(self) -> bool: ...

    @property
    def keeps_slices(self) -> bool: ...

    @property
    def spans_batches(self) -> bool: ...

    @property
    def measures(self) -> bool: ...

    @property
    def watches_micro_batches(self) -> bool: ...

    def build(self, variables: Sequence[Any]) -> Any: ...

    def regulariser_share(self) -> tf.Tensor: ...

    def batch_window(self) -> LazyWindow: ...

    def without_strays(self, grads: Sequence[Gradient]) -> Sequence[Gradient]: ...

    def hooked(self, grads: Sequence[Gradient], scale: Any) -> list[Gradient]: ...

    def contribution(self, batch: MicroBatch, trace: Any) -> Contribution: ...

    def add(self, own: Contribution) -> None: ...

    def announce_micro_batch(self, after: tf.Tensor, when: Any) -> None: ...


class Batch(NamedTuple):
    """What the Plan stage is given.

    Attributes:
        data: One replica's part of what the user passed.
        splitter: Runs the model's layers in micro-batches, if there is a `micro_batch_size`.
        source: Runs the model's step.
        windows: Where gradients go; None in evaluation.
        compiled: The step and its schedule, if the compiler has taken it.
        is_shared: Whether `data` is the whole batch, and each replica computes a share of it.
        survey: Gives what is known of the step, if the window spans batches.
    """

    data: Any
    splitter: Splitter | None
    source: GradientSource
    windows: Windows | None
    compiled: CompiledStep | None = None
    is_shared: bool = False
    survey: Callable[[], Any] | None = None


class Gathered(NamedTuple):
    """What the Plan stage returns.

    Attributes:
        contributions: The batch's gradient for the optimizer's window: one, as a rule.
        logs: What the step returns for the batch.
    """

    contributions: list[Contribution]
    logs: Any


class Plan(Builtin):
    stage = "Plan"

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        pass

    def evaluate(
        self, state: Workspace, inputs: Batch, trace: dict[str, Any] | None = None
    ) -> Gathered:
        return self.run(inputs)

    @abc.abstractmethod
    def run(self, batch: Batch) -> Gathered: ...
