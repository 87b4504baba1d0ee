"""Runs a model's steps on one device, or on replicas in sync."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_accum.distribute.peers import Peers
from tf_accum.frameworks.keras3.optimizers import calls_so_far, unwrapped
from tf_accum.frameworks.models import has_own
from tf_accum.replicas import batch_of, spans_processes, sum_over_replicas
from tf_accum.trainer.feed import Feed
from tf_accum.training.automatic import TEST, TRAIN, Automatic
from tf_accum.training.optimizer import accumulation_of
from tf_accum.training.sizing.decisions import ByWay, Way
from tf_accum.training.step import TrainStep
from tf_accum.training.survey import specs_of
from tf_accum.training.workers.batches import of_all_workers


class Runner:
    """Traces a model's steps, and keeps the processes that run them in step.

    Attributes:
        stopping: Set it to ask for a stop. `step` tells the other processes.
        stop_agreed: Whether any process had asked, as of the last step.
        dropped: The number of gradients that came too late.
        again: A batch whose step failed before it counted, which the next step takes.
        logs: What a model's own `train_step` or `test_step` last returned, on the first replica.
    """

    def __init__(self, owner: TrainStep, feed: Feed) -> None:
        model = owner.model
        self.stopping = False
        self.stop_agreed = False
        self.dropped = 0
        self.again: list[Any] | None = None
        self.logs: dict[str, Any] = {}
        # The batch whose step is running, and the `_position` before it.
        self._begun: tuple[list[Any], Any] | None = None
        self._model, self._feed = model, feed
        self._strategy = model.distribute_strategy
        self._accumulation = accumulation_of(model.optimizer)
        self._owner = owner
        self._latest: list[Any] = []
        # For each step and variant of its way: what it was traced for, and the graph.
        self._traced = ByWay()
        # It is never called. But whatever makes a trace of `train_step` stale makes it anew.
        model.make_train_function()
        self._count_votes = tf.function(self._sum_votes, autograph=False)

    def step(self) -> int:
        """Trains on the next micro-batch. Returns the number used, which is 0 at the data's end."""
        position = self._position()
        joins = self._joins
        batches = self.again or (self._next_whole if joins else self._next)(self._feed)
        if batches is None:
            return 0
        self._begun = batches, position
        if joins:
            self._owner.joiner.add(batches)
            self._latest, self.logs = batches, self._own(TRAIN, self._owner.joiner.logs)
        else:
            self.logs = self._sized(
                TRAIN, batches, lambda way: self._train_function(way)(batches), self._feed
            )
        self.again = self._begun = None
        return 1

    @property
    def _joins(self) -> bool:
        joiner = self._owner.joiner
        return joiner.may_take and joiner.takes(self._feed.spec)

    def logs_of_kept(self) -> dict[str, Any]:
        """After a step that has only kept its batch: what `fit` would give the callbacks."""
        return _numbers(self._owner.joiner.logs_for(self._latest))

    def finalize(self) -> None:
        """Applies what is left in the window, and any moving average."""
        joiner = self._owner.joiner
        was_waiting = joiner.is_waiting
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        if was_waiting:
            self.logs = self._own(TRAIN, joiner.logs)

    def recover(self, error: BaseException) -> int:
        """After `step` has raised `error`: returns the number of batches that had counted.

        One that had not is tried again, but only once, so that a bad batch cannot end the run.
        """
        if self._begun is None:
            return 0
        (batches, position), self._begun = self._begun, None
        counted = any(map(tf.not_equal, position, self._position()))
        is_bad = batches is self.again and isinstance(error, Exception)
        self.again = None if counted or is_bad else batches
        return int(counted)

    def _position(self) -> list[Any]:
        """Changes whenever a batch counts."""
        optimizer = self._model.optimizer
        held = [optimizer.num_accumulated()] if self._accumulation.spans_batches else []
        return [calls_so_far(unwrapped(self._accumulation.optimizer)).numpy(), *held]

    @property
    def must_stop(self) -> bool:
        """Whether all processes know that one has been asked to."""
        return self.stop_agreed or (self.stopping and not spans_processes(self._strategy))

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to write a checkpoint."""
        return contextlib.nullcontext()

    def settle(self) -> None:
        """Waits for work that is still running elsewhere."""

    def explaining_errors(self) -> contextlib.AbstractContextManager[None]:
        return Peers(self._strategy).explaining_errors()

    def expect_test(self, feed: Feed) -> None:
        """Is told, before training begins, what will be evaluated."""

    def test(self, feed: Feed) -> None:
        def run(batches: list[Any], way: Way) -> Any:
            return self._test_function(way, feed)(batches)

        if self._owner.is_global:
            while (pieces := self._next_whole(feed)) is not None:
                self.logs = self._own(TEST, self._owner.joiner.test(pieces))
            return
        while (batches := self._next(feed)) is not None:
            self.logs = self._sized(TEST, batches, functools.partial(run, batches), feed)

    def training_graphs(self) -> list[Any]:
        """The preprocessor's or None, and the step's. Automatic sizes trace it only for a batch."""
        if self._joins:
            recording = self._owner.streaming.survey_for(specs_of(self._feed.spec)).recording
            return [self._feed.preprocess, recording and recording.traced]
        if not self._automatic:
            self._train_function(Way())
        traced = [own[TRAIN][1] for own in self._traced.values() if TRAIN in own]
        return [self._feed.preprocess, *traced[:1]]

    def any_process(self, *votes: bool) -> list[bool]:
        """Whether each is true in some process. All must call this at the same point."""
        if not spans_processes(self._strategy):
            return list(votes)
        return (self._count_votes(tf.constant(votes, tf.float32)).numpy() > 0).tolist()

    def _sum_votes(self, votes: tf.Tensor) -> tf.Tensor:
        return sum_over_replicas(self._strategy, [votes] * self._feed.local_replicas)

    def _next(self, feed: Feed) -> list[Any] | None:
        batches = feed.next()
        has_data, self.stop_agreed = self.any_process(batches is not None, self.stopping)
        return batches or (feed.nothing(feed.local_replicas) if has_data else None)

    def _next_whole(self, feed: Feed) -> list[Any] | None:
        """The next batch, or all workers' shares of it."""
        own = feed.read()
        has_data, self.stop_agreed = self.any_process(own is not None, self.stopping)
        if not has_data or feed.is_whole:
            return own
        return of_all_workers(own or [], Peers(self._strategy))

    @property
    def _automatic(self) -> Automatic | None:
        return self._owner.automatic

    def _sized(self, step: str, batches: list[Any], run: Callable[[Way], Any], feed: Feed) -> Any:
        if not self._automatic:
            return run(Way())
        return self._automatic.sizers[step].run(batches, run, feed.spec)

    def _train_function(self, way: Way) -> Any:
        hooks = self._accumulation.hooks

        def trace() -> Any:
            with hooks.retraceable():
                return self._trace_training()

        return self._function(TRAIN, way, (hooks.version, self._model.train_function), trace)

    def _test_function(self, way: Way, feed: Feed) -> Any:
        return self._function(TEST, way, feed, lambda: self._trace(TEST, feed))

    def _function(self, step: str, way: Way, version: Any, trace: Callable[[], Any]) -> Any:
        if self._automatic:
            version = version, self._automatic, self._automatic.sizers[step].attempts.generation
        if step not in (traced := self._traced.of(way)) or traced[step][0] != version:
            traced[step] = version, trace()
        return traced[step][1]

    def _trace_training(self) -> Any:
        return self._trace("train_step", self._feed)

    def _trace(self, step: str, feed: Feed) -> Any:
        """One graph serves every batch, so a resumed run rounds as the first one did."""
        strategy = self._strategy

        def run(batches: list[Any]) -> Any:
            return self._run(step, batch_of(strategy, batches))

        # Where tf_accum owns the step, that compiles what it should.
        is_owned = step == "train_step" or self._accumulation.settings.micro_batch_size is not None
        jit_compile = self._model.jit_compile and not is_owned
        traced = tf.function(run, autograph=False, jit_compile=jit_compile)
        return traced.get_concrete_function([feed.spec] * feed.local_replicas)

    def _run(self, step: str, batch: Any) -> Any:
        """Runs the model's method of that name. Keras's own gives only what the metrics hold."""
        logs = self._strategy.run(getattr(self._model, step), args=(batch,))
        return self._own(step, self._strategy.experimental_local_results(logs)[0])

    def _own(self, step: str, logs: Any) -> dict[str, Any]:
        return _numbers(logs) if has_own(self._model, step) else {}


def _numbers(logs: Any) -> dict[str, Any]:
    """Flattens nested dicts, as `fit` does, and leaves out text, which XLA cannot return."""
    numbers: dict[str, Any] = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            numbers |= _numbers(value)
        elif not isinstance(value, str | bytes) and getattr(value, "dtype", None) is not tf.string:
            numbers[name] = value
    return numbers
