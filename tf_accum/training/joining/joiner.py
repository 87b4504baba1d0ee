"""Takes a model's batches in Python, keeps them until the window is full, and runs them as one."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_accum import replicas, rows, tracing
from tf_accum.frameworks.keras3 import models, optimizers, tasks
from tf_accum.internals import graphs
from tf_accum.training.accumulation import Accumulation
from tf_accum.training.joining import first_logs
from tf_accum.training.joining.join import CannotJoin
from tf_accum.training.joining.whole import Pieces, WholeBatches
from tf_accum.training.sizing import eager
from tf_accum.training.step import TrainStep
from tf_accum.training.survey import Survey
from tf_accum.training.window_size import WindowSize
from tf_accum.windows.batches import KeptBatches

_FORMAT_VERSION = 1


class Joiner:
    """Lasts until the model is compiled or given to `accumulate` again.

    A batch comes as its pieces: itself, or the shares of all the cluster's replicas. Every process
    gives the same ones.

    Attributes:
        logs: Those of the latest update, which stand for the batches that are kept after it.
        whole: Runs the batches.
    """

    def __init__(self, owner: TrainStep) -> None:
        self._owner, self._model = owner, owner.model
        self.logs: Any = None
        self._zeros: Any = None
        self.whole = WholeBatches(owner)
        self._told: set[str] = set()
        # The window whose run has failed, and the number of loads when none had gradients.
        self._failed: KeptBatches | None = None
        self._without_sums: int | None = None

    def serve(self, accumulation: Accumulation) -> None:
        """For whenever the step is to be traced anew."""
        self._without_sums, accumulation.joiner = None, self
        accumulation.placement.stored.batches.is_in_use = self._owner.streaming.may_keep
        self.whole.forget_graphs()

    @property
    def _accumulation(self) -> Accumulation:
        assert self._owner.accumulation is not None
        return self._owner.accumulation

    @property
    def _kept(self) -> KeptBatches:
        return self._accumulation.placement.stored.batches

    @property
    def is_waiting(self) -> bool:
        """Whether the window keeps any batches."""
        return self._owner.accumulation is not None and self._kept.count > 0

    @property
    def may_take(self) -> bool:
        return self._owner.is_global or self._owner.streaming.may_keep or self.is_waiting

    def takes(self, example: Any, *, may_vary: bool = False) -> bool:
        """Whether `add` must be given the next batch. `example` is that, or its dataset's spec."""
        owner, streaming = self._owner, self._owner.streaming
        if streaming.is_eager:
            owner.pending.check_trainable()
            if not owner.pending.count():
                streaming.forget()  # Its Python may do something else by now.
        if owner.is_global or self._kept.count:
            return True
        if not (keeps := streaming.may_keep and streaming.must_keep(example, may_vary=may_vary)):
            self._without_sums = None
        return keeps

    def add(self, pieces: Pieces) -> None:
        """Trains on a batch, or on all that are kept if it fills the window. See `logs_for`."""
        if self._owner.has_one_batch:
            self.logs = self.whole.run("train", self.whole.join_shares(pieces))
            return
        if self._has_sums():
            self.logs = self.whole.stream([pieces], "streamed", self._owner.settings.size)
            return
        kept, size = self._kept, self._owner.settings.size
        kept.add(pieces, 0 if size.weight == math.inf else self._weight_of(pieces))
        steps = size.count_at(self._accumulation.optimizer.iterations)
        if kept.count >= steps or kept.total_weight >= size.weight:
            self.logs = self._run_kept(has_new=True)

    def logs_for(self, pieces: Pieces) -> Any:
        """What the call that has added those is to return."""
        if self.logs is None:
            self.logs, is_real = first_logs.of_batch(self._owner, pieces[0])
            self._zeros = None if is_real else self.logs
        return self.logs

    @property
    def has_no_loss(self) -> bool:
        """Whether `logs` are only zeros, for want of any."""
        return self.logs is self._zeros

    def serves(self, accumulation: Accumulation) -> bool:
        return self._owner.accumulation is accumulation and self._owner.joiner is self

    def handles(self) -> list[tf.Tensor]:
        """Those of the variables that training may use."""
        variables = [*eager.variables_around(self._model), *self._model.optimizer.variables]
        return eager.handles_of(self._model, variables)

    def flush(self) -> None:
        self.logs = self._run_kept(has_new=False)

    def test(self, pieces: Pieces) -> Any:
        """With `global_batch=True`: returns the logs."""
        return self.whole.run("test", self.whole.join_shares(pieces))

    def add_from_step(self, batch: Any, found: Callable[[], Survey]) -> Any:
        """For a `train_step` that the user's own code has called."""
        if replicas.count() > 1 or graphs.under_xla():
            raise ValueError(
                "This window has to keep its batches, which train_step cannot do on several "
                "replicas or under XLA. Use fit, train_on_batch or a Trainer; or pass component="
                '"WholeBatch", for the gradient of each batch by itself.'
            )

        def run(own: Any) -> Any:
            self.add([own])
            return self.logs_for([own])

        if tf.executing_eagerly():
            return run(batch)
        recording = found().recording
        template = {"loss": tf.zeros([])} if recording is None else recording.result
        return tracing.call_eagerly(run, batch, template, self.handles())

    # The window.

    def _has_sums(self) -> bool:
        """A window of gradients, as from a file, is filled as it was begun."""
        stored = self._accumulation.placement.stored
        if self._without_sums != stored.loads:
            has_sums = not self._kept.count and int(stored.counters().count) > 0
            self._without_sums = None if has_sums else stored.loads
        return self._without_sums is None

    def _weight_of(self, pieces: Pieces) -> float:
        def weight(piece: Any) -> float:
            if (found := tasks.tokens_in(self._model, piece)) is None:
                found = self._owner.streaming.survey_of(piece).divisor(piece)
            return float(rows.most_in(piece)) if found is None else float(found)

        return abs(sum(weight(piece) for piece in pieces if rows.most_in(piece)))

    def _run_kept(self, *, has_new: bool) -> Any:
        """If that fails, the window is as it was before the call. A second failure empties it."""
        accumulation, kept = self._accumulation, self._kept
        stored, optimizer = accumulation.placement.stored, accumulation.optimizer
        calls = optimizers.calls_so_far(optimizers.unwrapped(optimizer))
        before, stored.batches = int(calls), kept.successor()
        try:
            return self._train_on(kept)
        except BaseException as error:
            if int(calls) == before:
                stored.drop_sums()  # Some batches may have run by themselves.
                self._after_failure(kept, error, has_new)
            raise

    def _after_failure(self, kept: KeptBatches, error: BaseException, has_new: bool) -> None:
        if has_new:
            kept.drop_last()
        if self._failed is kept and isinstance(error, Exception):
            warnings.warn(
                f"A window has failed twice, so its {kept.count} earlier batches are dropped: one "
                "of them may be the cause.",
                stacklevel=2,
            )
            return
        if isinstance(error, Exception):
            warnings.warn(
                "The error is from all the window's batches, which run together. If the model "
                'cannot take them as one batch, pass component="WholeBatch".',
                stacklevel=2,
            )
        self._accumulation.placement.stored.batches = kept
        self._failed = kept if isinstance(error, Exception) else self._failed

    def _train_on(self, kept: KeptBatches) -> Any:
        def pieces() -> Iterator[Any]:
            return (piece for batch in kept for piece in batch)

        try:
            batch = self.whole.join(pieces, is_on_disk=kept.is_on_disk)
            count = self._model.distribute_strategy.num_replicas_in_sync
            self.whole.split.follow(-(-kept.most_rows // count), may_shrink=kept.count > 1)
            return self.whole.run("train", batch, next(pieces()) if kept.count > 1 else None)
        except CannotJoin as error:
            self._tell_apart(str(error), next(pieces()))
        logs = self.whole.stream(kept, "apart", WindowSize(tf.int64.max, None))
        self._accumulation.flush()
        self._without_sums = None
        return logs

    def _tell_apart(self, why: str, piece: Any) -> None:
        causes = (each for each in self._owner.streaming.survey_of(piece).causes if each.is_certain)
        if (cause := next(causes, None)) and why not in self._told:
            self._told.add(why)
            warnings.warn(
                f"The window's batches make no one large batch, because {why}. So the model gets "
                f"each by itself, and their gradients are averaged. That matters since {cause}.",
                stacklevel=2,
            )

    # For a run's checkpoints.

    def export(self) -> str | None:
        own = self.whole.export()
        if self.logs and not self.has_no_loss:
            with contextlib.suppress(TypeError):  # An eager step may return anything.
                own["logs"] = models.as_python(self.logs)
        return (
            json.dumps({"format_version": _FORMAT_VERSION, **own}, default=_as_list)
            if own
            else None
        )

    def load(self, text: bytes | None) -> None:
        """What is in a later format is chosen anew."""
        stored = json.loads(text or "{}")
        stored = stored if stored.get("format_version") == _FORMAT_VERSION else {}
        self.logs = stored.get("logs")
        self.whole.load(stored)


def _as_list(value: Any) -> Any:
    array = np.asarray(value)
    return array.tolist() if array.dtype.kind in "biuf" else None
