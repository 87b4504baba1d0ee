"""What goes into the Plan stage, and what its built-in components share."""

import abc
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_accum.registry import ComponentSpec, VariableStore, Workspace
from tf_accum.registry.builtin import Builtin
from tf_accum.sources.source import GradientSource
from tf_accum.windows.window import MicroBatch


class Windows(Protocol):
    """What a plan needs of the optimizer's `Accumulation`."""

    optimizer: Any

    def regulariser_share(self) -> tf.Tensor: ...

    def add_micro_batch(self, batch: MicroBatch, trace: dict[str, Any] | None = None) -> None: ...


class Batch(NamedTuple):
    """One replica's part of what the user passed, and where its gradient comes from and goes."""

    data: Any
    source: GradientSource
    windows: Windows


class Plan(Builtin):
    """Its `evaluate` trains on a `Batch`, and returns the logs."""

    stage = "Plan"

    def initialize(
        self, spec: ComponentSpec, variables: VariableStore, workspace: Workspace
    ) -> None:
        pass

    def evaluate(self, state: Workspace, inputs: Batch, trace: dict[str, Any] | None = None) -> Any:
        return self.run(inputs)

    @abc.abstractmethod
    def run(self, batch: Batch) -> Any: ...


def regulariser_share(batch: Batch) -> tf.Tensor | None:
    """The part of the weight regularisers that a batch carries, or None for all."""
    if not batch.source.summing:
        return None
    if not (tf.executing_eagerly() or batch.windows.optimizer.built):
        # A graph can read the window only once it exists, and a trace builds it.
        tf.function(
            lambda: batch.source.run(batch.data) and None, autograph=False
        ).get_concrete_function()
    return batch.windows.regulariser_share()
