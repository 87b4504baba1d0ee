"""Keeps the processes of a cluster in agreement, and frees those that wait for one that failed."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs
from tf_accum.replicas import spans_processes

# Far above the keys that tf.distribute counts up from 1.
_KEY = 0x7ACC0000
_POLLING_SECONDS = 0.2


class Peers:
    """All of them must make the same calls in the same order. Alone, a process just goes on."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.count = 1
        if spans_processes(strategy):
            self.count = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)

    def most(self, *values: float) -> list[float]:
        """The largest of each, over all processes."""
        if self.count == 1:
            return list(values)
        # A group of its own, on the host, can meet while the step's own exchanges are stuck.
        with tf.device("/device:CPU:0"):
            return (
                tf.raw_ops.CollectiveReduceV2(
                    input=tf.constant(list(map(float, values)), tf.float64),
                    group_size=self.count,
                    group_key=_KEY,
                    instance_key=_KEY + len(values),
                    ordering_token=[],
                    merge_op="Max",
                    final_op="Id",
                    communication_hint="ring",
                )
                .numpy()
                .tolist()
            )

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
        cause = next(iter(own), None)
        if exhausted:
            raise tf.errors.ResourceExhaustedError(None, None, "A worker ran out.") from cause
        if cause and not manager.is_cancelled:
            raise cause
        if failed:
            raise RuntimeError("Another worker's step has failed. Its log says why.") from cause
        return result
