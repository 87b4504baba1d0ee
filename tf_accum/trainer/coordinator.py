"""Synchronous training on parameter servers, with backup workers."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import queue
import statistics
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.distribute.parameter_servers import ADMITTED, LATE, ParameterServers, Ticket
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.hooks.gradient_hooks import MICRO_BATCH
from tf_accum.internals import graphs
from tf_accum.overrides import overriding
from tf_accum.sizing.fits import Way
from tf_accum.sizing.shapes import size_of
from tf_accum.trainer.feed import Feed
from tf_accum.trainer.runner import Runner
from tf_accum.training.automatic import TRAIN
from tf_accum.training.step import TrainStep
from tf_accum.updates.step import Outcome, Result

# A step is held up once it has taken this many times as long as most do.
_STRAGGLING = 1.5
_PATIENCE_SECONDS = 60.0


def check_options(
    weight_per_update: Any,
    component: Any,
    jit_compile: Any,
    memory_limit: Any,
    is_automatic: bool = False,
) -> None:
    """Refuses the Trainer's options that parameter servers cannot honour."""
    if weight_per_update is not None:
        raise ValueError("Under ParameterServerStrategy, size the window by steps, not weight.")
    if memory_limit is not None and not is_automatic:
        raise ValueError(
            "The workers of ParameterServerStrategy run no Python, and so cannot move tensors to "
            'a disk. Leave out memory_limit, or have micro_batch_size be "auto".'
        )
    for name, given in (
        ("component", component not in (None, "NativeAccumulator", "GenericUpdate")),
        ("jit_compile", jit_compile not in (False, "auto")),
    ):
        if given:
            raise ValueError(
                "Parameter servers always hold native windows, outside XLA, and use the "
                f"optimizer's own update. Leave out {name}."
            )


@dataclasses.dataclass(eq=False)
class _Job:
    batch: Any
    step: int
    started: float


class ParameterServerRunner(Runner):
    """The coordinator. It reads the data, hands out micro-batches and makes the updates."""

    def __init__(self, owner: TrainStep, feed: Feed, backup_workers: int) -> None:
        super().__init__(owner, feed)
        assert isinstance(self._accumulation.placement, ParameterServers)
        self._servers = self._accumulation.placement
        self._backups = backup_workers
        devices = [tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices()]
        self._workers = len({device.task for device in devices if device.job == "worker"})
        self._coordinator = graphs.coordinator_of(self._strategy)
        with self.explaining_errors():
            self._servers.gate.set_global_step(0)
        self._update = tf.function(self._trace_update, autograph=False)
        self._step = 0
        self._ids = itertools.count()
        self._running: set[_Job] = set()
        self._finished: queue.SimpleQueue[tuple[_Job, Any]] = queue.SimpleQueue()
        self._seconds: collections.deque[float] = collections.deque(maxlen=32)

    def step(self) -> int:
        """Makes one whole update."""
        wanted = self._accumulation.settings.size.count_at(self._model.optimizer.iterations)
        carried = self._servers.adopt_restored()
        batches = self._read(wanted - carried)
        if not batches and not carried:
            return 0
        fill, measured = functools.partial(self._fill, batches, carried), []
        if batches:
            largest = (
                max(batches, key=lambda each: size_of([each])) if self._automatic else batches[0]
            )
            measured = self._sized(TRAIN, [largest], fill)
        result = self._update()
        self._advance()
        self._accumulation.report(result, len(measured), sum(measured, tf.zeros([2], tf.float64)))
        self.stop_agreed = self.stopping
        return max(len(batches), 1)

    def _fill(self, batches: list[Any], carried: int, way: Way) -> list[tf.Tensor]:
        """Fills the window, and returns the measurements. Out of memory, it leaves none behind."""
        while True:
            try:
                delivered, measured = self._collect(batches, way)
            except tf.errors.ResourceExhaustedError:
                # The coordinator has waited for the steps that had begun, and cancelled the rest.
                self._running.clear()
                self._servers.discard()
                self._advance()
                raise
            if self._servers.all_hold(carried + len(delivered)):
                return measured
            # A worker died between one server and the next. No shard may keep its gradient.
            self._servers.discard()
            self._advance()
            batches = delivered

    def settle(self) -> None:
        """Waits for late workers, but not for ever: one may have hung."""
        deadline = time.monotonic() + 5 + 10 * self._usual_seconds(0.0)
        while self._running and (left := deadline - time.monotonic()) > 0:
            self._receive(left)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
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
            while len(self._running) < self._workers:
                # A backup that starts late is as a rule wasted, and holds up the next window.
                if not waiting and backups and (just_begun or self._is_held_up()):
                    waiting = self._read(1)
                    backups = backups - 1 if waiting else 0
                if not waiting:
                    break
                self._launch(waiting.pop(0), len(batches), way)
            just_begun = False
            news = self._receive(self._usual_seconds(1.0) / 4 if backups else _PATIENCE_SECONDS)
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

    def _usual_seconds(self, default: float) -> float:
        return statistics.median(self._seconds) if self._seconds else default

    def _is_held_up(self) -> bool:
        limit = time.monotonic() - _STRAGGLING * self._usual_seconds(math.inf)
        return any(job.step == self._step and job.started < limit for job in self._running)

    def _launch(self, batch: Any, capacity: int, way: Way) -> None:
        ticket = tf.constant([self._step, next(self._ids), capacity, way.size or 0], tf.int64)
        remote = self._coordinator.schedule(self._train_function(way), args=(batch, ticket))
        job = _Job(batch, self._step, time.monotonic())
        self._running.add(job)

        def wait() -> None:
            try:
                self._finished.put((job, remote.fetch()))
            except Exception as error:
                self._finished.put((job, error))

        threading.Thread(target=wait, daemon=True).start()

    def _receive(self, timeout: float) -> tuple[_Job, Any] | None:
        try:
            job, outcome = self._finished.get(timeout=timeout)
        except queue.Empty:
            return None
        if job not in self._running:
            return None
        self._running.remove(job)
        if isinstance(outcome, Exception):
            self._coordinator.join()  # It raises the first failure, of which this may be an echo.
            raise outcome
        self._seconds.append(time.monotonic() - job.started)
        self.dropped += int(outcome[0] == LATE)
        return job, outcome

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
