"""Under contention every gradient is in exactly one take, counted as dropped, or refused.

Gradient number n adds 1 to row n of one tensor, and n to another, so a take says who is in it.
"""

import random
import threading
import time
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.harness import DENSE, NEVER_STALE, SPARSE, Accumulator, Rows, in_thread

APPLIERS, TAKERS = 10, 3


def new_accumulator():
    return Accumulator([[None], []], tf.float64, reduction="SUM")


@tf.function(autograph=False)
def cancelled_take(handle, empty):
    """The second take times out, and that cancels the first."""
    template = new_accumulator()
    return template.take(2**62, handle=handle), template.take(handle=empty, timeout=1e-3)


class Round:
    """Sixteen threads on one accumulator, which is closed when nine tenths have been offered."""

    def __init__(self, applies, seed):
        self.accumulator = new_accumulator()
        self.applies, self.seed = applies, seed
        self.accepted, self.dropped, self.refused, self.taken = [], [], [], []
        self.events = []
        self.closed = threading.Event()
        # Closing would serve the take that is about to be cancelled, and its step would then
        # throw the result away.
        self.cancelling = threading.Lock()

    def run(self):
        jobs = [(self.apply, i) for i in range(APPLIERS)] + [(self.take, i) for i in range(TAKERS)]
        jobs += [(self.cancel,), (self.change_steps,), (self.snapshot,)]
        for future in [in_thread(self.on_cpu, *job) for job in jobs]:
            future.result()

    def on_cpu(self, job, *arguments):
        with tf.device("CPU:0"):
            job(*arguments)

    def apply(self, index):
        source = random.Random(f"{self.seed} apply {index}")
        one, step = tf.ones([1], tf.float64), NEVER_STALE
        for n in range(index, self.applies, APPLIERS):
            if n == self.applies * 9 // 10:
                with self.cancelling:
                    self.accumulator.call("Close")
                    self.closed.set()
            if source.random() < 0.05:
                step = source.choice([NEVER_STALE, self.accumulator.counters()["global_step"]])
            total = np.float64([n] if source.random() < 0.02 else n)
            try:
                result = self.accumulator.apply([Rows(one, [n]), total], local_step=step)
            except (tf.errors.CancelledError, tf.errors.InvalidArgumentError):
                self.refused.append(n)
            else:
                (self.accepted if result.accepted else self.dropped).append(n)

    def take(self, index):
        source = random.Random(f"{self.seed} take {index}")
        while True:
            required, timeout = source.randint(1, 40), source.choice([0, 1e-4, 2e-3, np.inf])
            try:
                taken = self.accumulator.take(required, timeout=timeout, kinds=[SPARSE, DENSE])
            except tf.errors.DeadlineExceededError:
                self.events.append("timeout")
                continue
            except tf.errors.OutOfRangeError:
                return
            rows = taken.rows.numpy()
            assert taken.count.numpy() == taken.total_weight.numpy() == len(rows)
            assert len(rows) >= required or self.closed.wait(60)
            assert (taken.values[0].numpy() == 1).all() and taken.values[1].numpy() == rows.sum()
            self.taken.extend(rows.tolist())
            self.events.append("take")

    def cancel(self):
        empty = new_accumulator()
        while not self.closed.wait(0.005):
            with self.cancelling:
                if not self.closed.is_set():
                    with pytest.raises(tf.errors.DeadlineExceededError):
                        cancelled_take(self.accumulator.handle, empty.handle)
                    self.events.append("cancellation")

    def change_steps(self):
        source = random.Random(f"{self.seed} steps")
        while not self.closed.is_set():
            step = self.accumulator.counters()["global_step"] + source.randint(-2, 2)
            self.accumulator.call("SetGlobalStep", new_global_step=step)
            self.events.append("step change")
            time.sleep(0.005)

    def snapshot(self):
        copy = new_accumulator()
        while not self.closed.wait(0.005):
            stored = self.accumulator.export()
            rows = stored["rows"]
            assert stored["count"] == stored["total_weight"] == len(rows)
            assert stored["sums64"].tolist() == (
                [1] * len(rows) + [rows.sum()] if rows.size else []
            )
            copy.call("Import", **stored)
            self.events.append("snapshot")


@pytest.mark.parametrize(
    "rounds, applies",
    [(2, 3000), pytest.param(40, 28_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)
def test_every_gradient_is_accounted_for(rounds, applies):
    totals = Counter()
    cancelled_take.get_concrete_function(new_accumulator().handle, new_accumulator().handle)
    for seed in range(rounds):
        r = Round(applies, seed)
        r.run()
        assert sorted(r.taken) == sorted(r.accepted)
        assert sorted(r.taken + r.dropped + r.refused) == list(range(applies))
        counters = r.accumulator.counters()
        assert (counters["dropped"], counters["count"]) == (len(r.dropped), 0)
        totals.update(r.events, taken=len(r.taken), dropped=len(r.dropped), refused=len(r.refused))
    print(dict(totals))
    assert len(+totals) == 8, "Something never happened."
