"""Keeps the processes of a cluster in agreement, and frees those that wait for one that failed."""

import contextlib
import functools
import pickle
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_accum.devices import HOST
from tf_accum.internals import copies, graphs
from tf_accum.replicas import process_of

T = TypeVar("T")
# Far above the keys that tf.distribute counts up from 1. Each shape needs a key of its own.
_KEY = 0x7ACC0000
_MOST_WORDS = 2**20
_FIRST_GATE_KEY = _KEY + 2**16
_POLLING_SECONDS = 0.2
_LOST = (
    "Another worker has ended or cannot be reached, so this one cannot go on. Start all workers "
    "again."
)
_ACTIVITIES = (
    "starting to fit",
    "starting on some data",
    "training",
    "evaluating",
    "at the end of its data",
    "running callbacks",
    "saving a window that is not empty",
)


class Peers:
    """All of them must make the same calls in the same order. Alone, a process just goes on.

    Attributes:
        index: This process's place among them. The chief's is 0.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None) -> None:
        self.index, self.count = process_of(strategy) if strategy else (0, 1)

    def most(self, *values: float) -> list[float]:
        """The largest of each, over all processes."""
        if self.count == 1:
            return list(values)
        own = np.array(values, np.float64)
        return self._reduce(own, "Max", _KEY + len(values)).numpy().tolist()

    def meet(self, activity: str, value: float = 0) -> tuple[float, float]:
        """Returns the least and the largest `value`. Fails if some process is at other work."""
        own = _ACTIVITIES.index(activity)
        last, first, most, least = self.most(own, -own, value, -value)
        if last != -first:
            other = _ACTIVITIES[int(-first if last == own else last)]
            raise RuntimeError(
                f"The workers are out of step: this one is {activity}, and another is {other}. "
                "All must make the same calls, on data with the same number of batches."
            )
        return -least, most

    def from_chief(self, value: Any) -> Any:
        """The chief's `value`, which must be picklable."""
        return self._from(0, value)

    def from_each(self, value: Any) -> list[Any]:
        """Likewise, every process's."""
        return [self._from(i, value) for i in range(self.count)] if self.count > 1 else [value]

    def _from(self, sender: int, value: Any) -> Any:
        data = pickle.dumps(value) if self.index == sender else b""
        words = int(self.most(len(data))[0]) // 8 + 1
        step = min(_MOST_WORDS, 1 << words.bit_length())
        chunks = np.frombuffer(data.ljust(8 * step * -(-words // step), b"\0"), np.int64)
        sums = [self._reduce(each, "Add", _KEY - step) for each in chunks.reshape(-1, step)]
        return pickle.loads(np.concatenate(sums).tobytes())

    def on_chief(self, work: Callable[[], T]) -> T:
        """Every process returns what `work` returns on the chief, or raises what it raises."""
        if self.count == 1:
            return work()
        result = failure = None
        if self.index == 0:
            try:
                result = work()
            except Exception as error:
                failure = error
        result, echo = self.from_chief((result, failure))
        if echo is not None:
            raise failure or echo
        return result

    def gate(self, after: Sequence[Any]) -> tf.Tensor:
        """In a step, across replicas: is ready once `after` has run in every process.

        A step may be cancelled while it waits here, and then run again. If it were waiting in the
        strategy's own exchange, the cancelling would destroy NCCL's communicator.
        """
        with tf.device(HOST), tf.control_dependencies(after):
            return tf.identity(self._reduce(0.0, "Add", _gate_key().read_value()))

    def _reduce(self, values: Any, how: str, key: Any) -> tf.Tensor:
        # A group of its own, on the host, can meet while the step's own exchanges are stuck.
        with tf.device(HOST):
            return tf.raw_ops.CollectiveReduceV2(
                input=tf.constant(values),
                group_size=self.count,
                group_key=_KEY,
                instance_key=key,
                ordering_token=[],
                merge_op=how,
                final_op="Id",
                communication_hint="ring",
            )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """TensorFlow ends all exchanges once it misses a process. This says what that means."""
        try:
            yield
        except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
            is_of_peer = self.count > 1 and re.search("Collective|/job:", error.message)
            if not is_of_peer or error.message.startswith(_LOST):
                raise
            raise type(error)(None, None, f"{_LOST} TensorFlow says: {error.message}") from error

    def together(self, run: Callable[[], Any]) -> Any:
        """Returns `run()`. If that fails in any process, it is cancelled and fails in all."""
        if self.count == 1:
            return run()
        manager, ended, own = graphs.CancellationManager(), threading.Event(), list[BaseException]()

        def watch() -> tuple[bool, bool]:
            try:
                while True:
                    is_running = not ended.wait(_POLLING_SECONDS)
                    kinds = [isinstance(each, tf.errors.ResourceExhaustedError) for each in own]
                    running, exhausted, failed = self.most(is_running, any(kinds), bool(kinds))
                    if failed or not running:
                        return bool(exhausted), bool(failed)
            finally:
                if not ended.is_set():
                    manager.start_cancel()

        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(watch)
            try:
                with graphs.cancellable_by(manager):
                    result = run()
            except BaseException as error:
                own.append(error)
            ended.set()
            exhausted, failed = watching.result()
        if failed:
            _gate_key().assign_add(1)
        cause = next(iter(own), None)
        if exhausted:
            raise tf.errors.ResourceExhaustedError(None, None, "A worker ran out.") from cause
        if cause and not manager.is_cancelled:
            raise cause
        if failed:
            raise RuntimeError("Another worker's step has failed. Its log says why.") from cause
        return result


def meeting_on_host(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """In a replica: a `Peers.gate` for `values` and all effects so far, before an exchange."""

    def gate(strategy: tf.distribute.Strategy, given: Any) -> tf.Tensor:
        own = tf.nest.flatten(strategy.experimental_local_results(given))
        return Peers(strategy).gate([*own, *copies.effects_so_far()])

    return tf.distribute.get_replica_context().merge_call(gate, (list(values),))


@functools.cache
def _gate_key() -> tf.Variable:
    """A cancelled gate leaves its request with the peer, so a key ends with a step that fails."""
    with tf.init_scope(), tf.device(HOST):
        return graphs.local_variable(_FIRST_GATE_KEY, tf.int32)
