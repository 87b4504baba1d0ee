"""What the processes of a cluster with a paused worker run. `pauses.py` starts and watches them."""

import functools
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from tests import autotuning
from tests.distributed.jobs import coordinator_strategy
from tf_accum.overrides import override
from tf_accum.trainer import coordinator

STEPS = 2
BATCHES = 20_000
# TensorFlow's name for the first Python function that a process puts in a graph.
TOKEN = "pyfunc_0"


class Ledger(keras.layers.Layer):
    """A batch is its own number. Its gradient writes, at that index, the update that it is for.

    It works that out from the weights that it has read. So a gradient that is stale, partial or
    counted twice leaves a wrong number behind.
    """

    def __init__(self, trips):
        super().__init__()
        self.trips = trips
        self.pages = [self.add_weight([BATCHES], "zeros") for _ in range(2)]

    def call(self, number, training=False):
        if self.trips and training:
            number = after_tripping("computing", [], number)
        marks = tf.one_hot(number, BATCHES)
        entries = [page * (tf.stop_gradient(tf.reduce_max(page)) + 1) for page in self.pages]
        return tf.reduce_sum(marks * tf.add_n(entries), axis=1)

    def compute_output_shape(self, shape):
        return shape


def after_tripping(place, earlier, values):
    """Gives `values` once `earlier` is done and the process has had its chance to stop."""
    with tf.device(None):
        with tf.control_dependencies(earlier):
            (passed,) = tf.raw_ops.PyFunc(input=[tf.constant(place)], token=TOKEN, Tout=[tf.bool])
        with tf.control_dependencies([passed]):
            return tf.nest.map_structure(tf.identity, values)


def lay_tripwires(shards):
    """Has the two pushes go one after the other, with places to stop around them."""
    first, second = shards
    add_first, add_second, done = first.add, second.add, []

    def to_first(batch):
        done[:] = [add_first(batch._replace(grads=after_tripping("admitted", [], batch.grads)))]
        return done[0]

    def to_second(batch):
        grads = after_tripping("between servers", list(done[0]), batch.grads)
        added = add_second(batch._replace(grads=grads))
        return after_tripping("pushed", list(added), added)

    first.add, second.add = to_first, to_second


def trip(folder, place):
    """The first process to pass a place for which the test has left a file takes it, and stops."""
    try:
        Path(folder, place).rename(taken := Path(folder, f"taken-{os.getpid()}"))
    except FileNotFoundError:
        return True
    if failure := taken.read_text():
        taken.unlink()
        raise ValueError(failure)
    signal.raise_signal(signal.SIGSTOP)
    return True


@functools.cache
def tripping_graph(folder):
    """While this lasts, any graph that runs in this process can call `trip`."""
    graph = tf.Graph()
    with graph.as_default():
        passed = tf.numpy_function(lambda place: trip(folder, place.decode()), [""], tf.bool)
    assert passed.op.get_attr("token").decode() == TOKEN
    return graph


def worker(folder):
    tripping_graph(folder)
    tf_accum.serve()


def tell(**event):
    print(json.dumps(event), flush=True)


def chief(folder):
    """Makes a run for each set of options that the test leaves, until those are null."""
    strategy, orders = coordinator_strategy(), Path(folder, "options")
    warnings.filterwarnings("always", "No worker")
    warnings.showwarning = lambda message, *_: tell(warning=str(message))
    while True:
        while not orders.exists():
            time.sleep(0.05)
        if (options := json.loads(orders.read_text())) is None:
            return
        orders.unlink()
        try:
            run(strategy, folder, **options)
        except tf.errors.OpError as error:
            tell(error=error.message)


def run(strategy, folder, trips=False, calls_of=None, batches=BATCHES, **options):
    """Trains until the data or the test ends it, `calls_of` updates to a call of `train`."""
    coordinator._PATIENCE_SECONDS = options.pop("patience", 60)
    end, goes_on = Path(folder, "end"), options.pop("goes_on", False)
    data = tf.data.Dataset.range(batches).batch(1).map(lambda number: (number, tf.zeros([1])))
    with strategy.scope():
        ledger = Ledger(trips)
        model = keras.Sequential([keras.Input([], dtype="int64"), ledger])
        optimizer = keras.optimizers.SGD(float(STEPS))
    if "evaluate_every" in options:
        options["eval_dataset"] = data.take(STEPS)
    trainer = tf_accum.Trainer(
        model, optimizer, lambda _, y: -y, data, STEPS, progress=False, **options
    )
    runner, known = trainer._runner, np.zeros([2, BATCHES])
    shards = list(runner._servers.windows[0].window().shards.values())
    if trips:
        lay_tripwires(shards)

    def tell_of_update():
        pages = np.stack([page.numpy() for page in ledger.pages])
        changes = [{int(i): float(page[i]) for i in page.nonzero()[0]} for page in pages - known]
        known[:] = pages
        tell(
            update=trainer.updates,
            changes=changes,
            step=runner._step,
            oldest=min((job.step for job in runner._jobs.running), default=runner._step),
            stale=[int(shard.counters().dropped) for shard in shards],
            dropped=runner.dropped,
        )
        trip(folder, "updated")
        if end.exists():
            end.unlink()
            runner._feed.next = lambda: None

    def counting(next_batch):
        read.append((batch := next_batch()) is not None)
        return batch

    read = []
    override(runner._feed, "next", counting)
    if feed := trainer._eval_feed:
        override(feed, "next", lambda next_batch: trip(folder, "evaluating") and next_batch())
    trainer.optimizer.register_update_hook(tell_of_update)
    trip(folder, "made")
    while True:
        goal = calls_of and trainer.updates + calls_of
        try:
            tell(logs=trainer.train(goal))
        except tf.errors.OpError:
            if not goes_on:
                raise
            continue
        if goal is None or trainer.updates < goal:
            break
    tell(read=sum(read), dropped=runner.dropped)


if __name__ == "__main__":
    autotuning.switch_off()
    globals()[sys.argv[1]](*sys.argv[2:])
