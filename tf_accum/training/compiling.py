"""Decides whether a step is compiled as a whole, and whether without its padding."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_accum import replicas, rows
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.trace.owners import STEP
from tf_accum.frameworks import models
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.internals import tapes
from tf_accum.training.padding.steps import Padding
from tf_accum.training.plans.compiled import CompiledStep, Deferred


class Compiled(NamedTuple):
    """What became of a step that is to be cut.

    Attributes:
        step: None if its layers' calls have to be split one by one.
        causes: What speaks against one pass.
        is_forced: Whether it has one all the same.
    """

    step: CompiledStep | None
    causes: list[Cause]
    is_forced: bool = False


@dataclasses.dataclass
class Compilation:
    """For one batch.

    Attributes:
        name: That of the model's step.
        run: Runs it in a trace.
        told: The causes of the model's warnings so far.
    """

    model: keras.Model
    name: str
    run: Callable[[Deferred, Any], Any]
    data: Any
    splitter: Splitter
    told: set[str]

    def trimmed(self, padding: Padding, obstacle: Cause | None = None) -> Compiled | None:
        """Returns None, and warns, if the batch has to keep its padding."""
        if (room := self.splitter.tiles.room) and room.is_for_one_size:
            obstacle = obstacle or Cause(
                STEP, "has convolutions that are cut into tiles of one size"
            )
        obstacle = obstacle or self._obstacle()
        if not (trimmed := padding.trimmed(self.name, self.data, self.splitter.tiles, obstacle)):
            return None
        step = self._compile(trimmed=trimmed)
        if step.obstacle:
            padding.refuse(self.name, step.obstacle)
            return None
        return self._accepted(step)

    def with_padding(self, *, forces_one_pass: bool = False) -> Compiled:
        if obstacle := self._obstacle() or (step := self._compile()).obstacle:
            if replicas.act_as_one():
                raise ValueError(
                    f"global_batch=True needs the step as one graph, but {obstacle}. Compile "
                    "without run_eagerly, and call it under no tape. No weight has moved."
                )
            return Compiled(None, [obstacle])
        if not (forces_one_pass and (causes := _causes_of(step))):
            return self._accepted(step)
        step.undo()
        step = self._compile(trusted={each.culprit for each in [*causes, *step.findings.held]})
        if step.obstacle is None and not _causes_of(step):
            return Compiled(step, causes, is_forced=True)
        step.undo()
        return self.with_padding()

    @functools.cached_property
    def _compile(self) -> Callable[..., CompiledStep]:
        return functools.partial(CompiledStep, self.model, self.run, self.data, self.splitter)

    def _obstacle(self) -> Cause | None:
        """What is known before a trace."""
        if tf.executing_eagerly() and (method := models.own_method(self.model, self.name)):
            return Cause(f"the model's own {method}", "runs eagerly")
        if not (tf.executing_eagerly() or tf.inside_function()):
            return Cause(STEP, "is in a graph of TensorFlow 1")
        is_watched = tapes.any_tape_active() or tapes.op_observers()
        return Cause(STEP, "runs under a tape") if is_watched else None

    def _accepted(self, step: CompiledStep) -> Compiled:
        findings = step.findings
        tiles = self.splitter.tiles
        is_whole = tiles.size == rows.ALL and not replicas.act_as_one()
        is_futile = findings.is_futile and not (tiles.room or is_whole)
        if is_futile and (cause := str(findings.held[0])) not in self.told:
            self.told.add(cause)
            warnings.warn(
                f"Splitting saves little memory, because {cause}, and so that op gets the whole "
                "batch. The result is exact. If the code does work row by row, declare it with "
                "tf_accum.row_wise.",
                stacklevel=2,
            )
        return Compiled(step, _causes_of(step))


def _causes_of(step: CompiledStep) -> list[Cause]:
    """A replica with few rows has no loops, and so finds none itself."""
    return max(replicas.local_values(step.findings.causes), key=len)
