"""Joins pieces into a whole batch, and runs it: in split mode, or else piece by piece."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.distribute.shares import share_of
from tf_accum.overrides import overriding
from tf_accum.training.automatic import TRAIN
from tf_accum.training.joining import join as joining
from tf_accum.training.joining.join import CannotJoin
from tf_accum.training.joining.runner import BatchRunner
from tf_accum.training.joining.split_mode import SplitMode
from tf_accum.training.repeatable import TracedShapes
from tf_accum.training.step import TrainStep
from tf_accum.training.window_size import WindowSize

Pieces = list[Any]


class WholeBatches:
    """It has the graphs for one model, and the shapes and sizes that they are for."""

    def __init__(self, owner: TrainStep) -> None:
        self._owner, self._model = owner, owner.model
        self._shapes = TracedShapes({})
        self._runners: dict[str, BatchRunner] = {}
        self._hooks_version: Any = None
        self._split: SplitMode | None = None

    def forget_graphs(self) -> None:
        self._runners = {}
        if self._split:
            self._split.forget_optimizer()

    @property
    def split(self) -> SplitMode:
        self._split = self._split or SplitMode(self._owner)
        return self._split

    def join(self, pieces: Callable[[], Iterable[Any]], *, is_on_disk: bool = False) -> Any:
        def fillers() -> dict[int, Any]:
            each = (self._owner.streaming.survey_of(x) for x in pieces() if rows.most_in(x))
            return functools.reduce(lambda found, own: found | own.fillers, each, {})

        batch = joining.join(pieces, fillers, is_on_disk=is_on_disk)
        # The edges of a graph name its nodes by their rows, which joining would move.
        counts = {part.shape[0] for part in tf.nest.flatten(batch) if rows.has_rows(part)}
        has_kinds = len(counts) > 1 and len(list(islice(pieces(), 2))) > 1
        if has_kinds and self._owner.streaming.survey_of(batch).proof.pairs_rows:
            raise CannotJoin("their parts have rows of different kinds, which the model pairs")
        return batch

    def join_shares(self, pieces: Pieces) -> Any:
        try:
            return pieces[0] if len(pieces) == 1 else self.join(lambda: pieces)
        except CannotJoin as error:
            raise ValueError(
                f"global_batch=True needs the replicas' shares as one batch, but {error}."
            ) from None

    def run(self, kind: str, batch: Any, piece: Any = None) -> Any:
        """If the model takes the `piece` but not the batch, it raises `CannotJoin`."""
        with self.split.active() as step, self._tracing():
            runner = self._runner(step, kind, kind)
            shares = runner.shares_of(batch)
            if piece is None or not (error := runner.error_in_tracing(shares)):
                return runner.run(shares)
        if self._owner.streaming.survey_of(piece).recording:
            raise CannotJoin(f"the model fails on that ({type(error).__name__})")
        return self.run(kind, batch)

    def stream(self, batches: Iterable[Pieces], purpose: str, size: WindowSize) -> Any:
        """Adds each one's gradient to the window."""
        owner, accumulation, logs = self._owner, self._owner.accumulation, None
        assert accumulation is not None
        count = self._model.distribute_strategy.num_replicas_in_sync
        with (
            overriding(
                accumulation, settings=dataclasses.replace(accumulation.settings, size=size)
            ),
            overriding(owner, settings=dataclasses.replace(owner.settings, global_batch=False)),
            self._tracing(),
        ):
            runner = self._runner(owner, "train", purpose)
            for pieces in batches:
                shares = runner.shares_of(pieces[0]) if len(pieces) == 1 else pieces
                shares = [*shares, *[share_of(shares[0], 0, 0, 1)] * (-len(shares) % count)]
                for start in range(0, len(shares), count):
                    logs = runner.run(shares[start : start + count])
        return logs

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        accumulation = self._owner.accumulation
        if accumulation and accumulation.hooks.version != self._hooks_version:
            self._runners, self._hooks_version = {}, accumulation.hooks.version
        with accumulation.hooks.retraceable() if accumulation else contextlib.nullcontext():
            yield

    def _runner(self, step: TrainStep, kind: str, purpose: str) -> BatchRunner:
        if purpose not in self._runners:
            self._runners[purpose] = BatchRunner(step, kind, self._shapes, purpose)
        return self._runners[purpose]

    @property
    def chosen_sizes(self) -> Any:
        """Changes when a size is chosen that a resumed run might not choose again."""
        automatic = self._split and self._split.step.automatic
        if not automatic or automatic is self._owner.automatic:
            return None
        decisions = automatic.sizers[TRAIN].decisions
        is_given = automatic.given_size and all(
            each.rows_at_once == min(automatic.given_size, each.shape.rows) and not each.way.room
            for each in decisions.chosen
        )
        return None if is_given or not decisions.chosen else decisions.summary

    def export(self) -> dict[str, Any]:
        """As JSON can hold it. It is empty until a batch has run."""
        if not self._shapes.stored:
            return {}
        return {"shapes": self._shapes.stored, "split": self.split.export()}

    def load(self, stored: dict[str, Any]) -> None:
        self._shapes.stored, self._runners = stored.get("shapes", {}), {}
        if "split" in stored:
            self.split.load(stored["split"])
