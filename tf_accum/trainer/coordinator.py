"""Synchronous training on parameter servers, with backup workers."""

import contextlib
import functools
import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum import rows
from tf_accum.distribute.parameter_servers import ADMITTED, LATE, ParameterServers, Ticket
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.hooks.gradient_hooks import MICRO_BATCH
from tf_accum.internals.clusters import Workers
from tf_accum.overrides import overriding
from tf_accum.runtime.exhaustion import is_out_of_memory
from tf_accum.trainer.feed import Feed
from tf_accum.trainer.jobs import Job, Jobs
from tf_accum.trainer.runner import Runner
from tf_accum.training.automatic import TRAIN
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.sizing.shapes import size_of
from tf_accum.training.step import TrainStep
from tf_accum.updates.step import Outcome, Result

_PATIENCE_SECONDS = 60.0


def check_options(
    weight_per_update: Any,
    component: Any,
    jit_compile: Any,
    global_batch: bool,
) -> None:
    """Refuses the Trainer's options that parameter servers cannot honour."""
    if global_batch:
        raise ValueError(
            "global_batch=True needs replicas that exchange tensors within a step, and the workers "
            "of ParameterServerStrategy each run a step by themselves. Use "
            "MultiWorkerMirroredStrategy."
        )
    if weight_per_update is not None:
        raise ValueError("Under ParameterServerStrategy, size the window by steps, not weight.")
    for name, given in (
        ("component", component not in (None, "NativeAccumulator", "GenericUpdate")),
        ("jit_compile", jit_compile not in (False, "auto")),
    ):
        if given:
            raise ValueError(
                "Parameter servers always hold native windows, outside XLA, and use the "
                f"optimizer's own update. Leave out {name}."
            )


class ParameterServerRunner(Runner):
    """The coordinator. It reads the data, hands out micro-batches and makes the updates."""

    def __init__(self, owner: TrainStep, feed: Feed, backup_workers: int) -> None:
        super().__init__(owner, feed)
        assert isinstance(self._accumulation.placement, ParameterServers)
        self._servers = self._accumulation.placement
        self._backups = backup_workers
        self._workers = Workers(self._strategy)
        self._jobs = Jobs(self._workers)
        with self.explaining_errors():
            self._servers.gate.set_global_step(0)
        self._update = tf.function(self._trace_update, autograph=False)
        self._step, self._has_failed = 0, False

    def step(self) -> int:
        """Makes one whole update."""
        if self._has_failed:  # Its gradients are on the servers, and fill places at the gate.
            self._servers.discard()
            self._advance()
            self._has_failed = False
        wanted = self._accumulation.settings.size.count_at(self._model.optimizer.iterations)
        kept = self._servers.stored.batches  # From a checkpoint of another strategy.
        self._servers.stored.drop_batches()
        carried = self._servers.adopt_restored()
        new = self._read(wanted - carried - kept.count)
        batches = [*(piece for batch in kept for piece in batch if rows.most_in(piece)), *new]
        if not batches and not carried:
            return 0
        fill, measured = functools.partial(self._fill, batches, carried), []
        if batches:
            largest = (
                max(batches, key=lambda each: size_of([each])) if self._automatic else batches[0]
            )
            measured = self._sized(TRAIN, [largest], fill, self._feed)
        result = self._update()
        self._advance()
        self._accumulation.report(result, len(measured), sum(measured, tf.zeros([2], tf.float64)))
        self.stop_agreed = self.stopping
        return max(len(new), 1)

    def recover(self, error: BaseException) -> int:
        """The window's batches are lost. The servers may be too, so they are not asked yet."""
        self._has_failed = True
        self._jobs.forget()
        return 0

    def _fill(self, batches: list[Any], carried: int, way: Way) -> list[tf.Tensor]:
        """Fills the window, and returns the measurements. Out of memory, it leaves none behind."""
        while True:
            try:
                delivered, measured = self._collect(batches, way)
            except tf.errors.OpError as error:
                if is_out_of_memory(error):
                    self._servers.discard()
                    self._advance()
                raise
            if self._servers.all_hold(carried + len(delivered)):
                return measured
            # A worker passed the gate, then died or paused. No shard may keep its gradient.
            self._servers.discard()
            self._advance()
            batches = delivered

    def settle(self) -> None:
        """Waits for late workers, but not for ever: one may be paused."""
        for _ in range(len(self._jobs.running)):
            self._receive(self._jobs.seconds_to_wait())

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """TensorFlow would trace a function for each save, and so wait for a paused worker."""
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)

    def expect_test(self, feed: Feed) -> None:
        """Tracing it later would wait for a paused worker. Automatic sizes need a batch first."""
        if not self._automatic:
            self._test_function(Way(), feed)

    def test(self, feed: Feed) -> None:
        """A worker that wakes meanwhile adds its batch to the metrics, so they are taken anew."""
        with self._workers.not_waited_for():
            while True:
                late = len(self._jobs.running)
                super().test(feed)
                if late:
                    self._receive(self._jobs.usual_seconds(0.0))
                if len(self._jobs.running) == late:
                    return
                self._model.reset_metrics()
                feed.restart()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            with self._workers.not_waited_for():
                yield
        except tf.errors.OpError as error:
            if "TfAccum>" in error.message and "registered in" in error.message:
                raise RuntimeError(
                    "A worker or parameter server has not loaded tf_accum's op library. Start "
                    f"each with tf_accum.serve(). TensorFlow says: {error.message}"
                ) from error
            if isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError):
                raise RuntimeError(
                    "A parameter server was lost, and its variables with it. Start it again, then "
                    "restart this program, which resumes from its last checkpoint. TensorFlow "
                    f"says: {error.message}"
                ) from error
            raise

    def _read(self, count: int) -> list[Any]:
        return [
            batches[0] for batches in itertools.islice(iter(self._feed.next, None), max(count, 0))
        ]

    def _advance(self) -> None:
        self._step += 1
        self._servers.gate.set_global_step(self._step)

    def _collect(self, batches: list[Any], way: Way) -> tuple[list[Any], list[tf.Tensor]]:
        """Has as many gradients delivered as there are batches, some perhaps from backups."""
        waiting, backups = list(batches), self._backups
        delivered: list[Any] = []
        measured: list[tf.Tensor] = []
        just_begun, last_news = True, time.monotonic()
        while len(delivered) < len(batches):
            while self._jobs.has_idle_worker:
                # A backup that starts late is as a rule wasted, and holds up the next window.
                if not waiting and backups and (just_begun or self._jobs.held_up(self._step)):
                    waiting = self._read(1)
                    backups = backups - 1 if waiting else 0
                if waiting:
                    self._launch(self._jobs.new(waiting.pop(0), self._step), len(batches), way)
                elif self._backups and (job := self._jobs.stand_in(self._step)):
                    # No new batch can take the place of one that has passed the gate, and the data
                    # may have ended. So the batch runs again, as if its worker had died.
                    self._launch(job, len(batches), way)
                else:
                    break
            just_begun = False
            may_launch = self._backups and self._jobs.has_idle_worker
            news = self._receive(
                self._jobs.usual_seconds(1.0) / 4 if may_launch else _PATIENCE_SECONDS
            )
            if news is not None:
                last_news = time.monotonic()
                job, (verdict, measurement, self.logs) = news
                if verdict != LATE:
                    delivered.append(job.batch)
                    measured += [tf.constant(measurement)] if verdict == ADMITTED else []
                    self._accumulation.announce(MICRO_BATCH, tf.constant(int(Outcome.ADDED)))
            elif time.monotonic() - last_news > _PATIENCE_SECONDS:
                last_news = time.monotonic()
                warnings.warn("No worker has delivered for a minute. Still waiting.", stacklevel=2)
        return delivered, measured

    def _launch(self, job: Job, capacity: int, way: Way) -> None:
        ticket = tf.constant([job.step, job.identity, capacity, way.size or 0], tf.int64)
        function = self._train_function(way)
        if not job.identity:
            self._update.get_concrete_function()  # Later, that would wait for a paused worker.
        self._jobs.start(job, function, job.batch, ticket)

    def _receive(self, timeout: float) -> tuple[Job, Any] | None:
        try:
            news = self._jobs.receive(timeout)
        except tf.errors.OpError:
            self.settle()  # The other jobs write to variables that are about to be put back.
            raise
        if news is not None:
            self.dropped += int(news[1][0] == LATE)
        return news

    def _trace_update(self) -> Result:
        with self._strategy.scope():
            return self._accumulation.update([])

    def _trace_training(self) -> Any:
        def work(batch: Any, numbers: tf.Tensor) -> Any:
            step, identity, capacity, size = tf.unstack(numbers)
            ticket = Ticket(step, identity, capacity)
            scale = optimizers.loss_scale(self._accumulation.optimizer)
            # A worker cannot read the coordinator's variables.
            sizing = self._automatic and overriding(self._automatic, ticket=size)
            with self._servers.presenting(ticket), sizing or contextlib.nullcontext():
                logs = self._run("train_step", batch)
            if len(ticket.outcomes) != 1:
                raise ValueError(
                    "Under ParameterServerStrategy, train_step must apply exactly once."
                )
            ((verdict, own, norm),) = ticket.outcomes
            return verdict, own.measurement(norm, scale), logs

        traced = tf.function(work, autograph=False)
        with self._strategy.scope():
            return traced.get_concrete_function(self._feed.spec, tf.TensorSpec([4], tf.int64))
