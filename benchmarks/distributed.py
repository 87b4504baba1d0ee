"""All-reduce traffic on two workers, and backup workers beside a slow one, on loopback.

python -m benchmarks.distributed [--only all-reduce|backup]
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_accum
from benchmarks import measure
from tf_accum.cli.local_cluster import LocalCluster

WINDOW = 8
STEP_SECONDS, SLOWDOWN = 0.4, 5


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def all_reduce_worker() -> None:
    """Both contenders make one Adam update a window, of 16 MiB of weights."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    grads = [tf.random.normal([512, 512]) for _ in range(16)]
    with strategy.scope():
        mine, theirs = ([keras.Variable(tf.zeros_like(g)) for g in grads] for _ in range(2))
        ours = tf_accum.AccumulatingOptimizer(keras.optimizers.Adam(), WINDOW)
        ours.build(mine)
        plain = keras.optimizers.Adam()
        plain.build(theirs)
    # The peer sums on its own device. Its update need not all-reduce again.
    sums = [tf.Variable(tf.zeros_like(grad)) for grad in grads]
    plain._all_reduce_sum_gradients = list

    def reduce_and_add() -> None:
        reduced = tf.distribute.get_replica_context().all_reduce("MEAN", grads)
        for total, grad in zip(sums, reduced, strict=True):
            total.assign_add(grad)

    def update() -> None:
        plain.apply([total / WINDOW for total in sums], theirs)
        for total in sums:
            total.assign(tf.zeros_like(total))

    ours_step, their_step, their_update = (
        tf.function(lambda step=step: strategy.run(step))
        for step in (lambda: ours.apply(grads, weight=1), reduce_and_add, update)
    )
    runs = {
        "every micro-batch": lambda: [*(their_step() for _ in range(WINDOW)), their_update()],
        "once a window": lambda: [ours_step() for _ in range(WINDOW)],
    }
    seconds, sent = measure.median_seconds(runs, 9), {}
    for name, run in runs.items():
        before = loopback_bytes()
        for _ in range(4):
            run()
        sent[name] = (loopback_bytes() - before) / 4 / 2**20
    if strategy.cluster_resolver.task_id == 0:
        measure.show_times(f"Two workers, window of {WINDOW}: reducing", seconds)
        print("  MiB on the wire a window: " + ", ".join(f"{v:.0f} {k}" for k, v in sent.items()))


class Delay(keras.layers.Layer):
    """Stands for the time of a real step, of which four would not fit on a small machine."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # Each worker has written its own delay to a variable of this name on its own device.
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="delay")
        microseconds = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        one = tf.data.Dataset.range(1)
        slept = tf.raw_ops.SleepDataset(
            input_dataset=tf.data.experimental.to_variant(one),
            sleep_microseconds=microseconds // 2,  # It sleeps for the element, and for the end.
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        zero = tf.data.experimental.from_variant(slept, one.element_spec).get_single_element()
        return x + tf.cast(zero, x.dtype)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def backup_coordinator() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    for worker in range(4):
        with tf.device(f"/job:worker/task:{worker}/device:CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="delay")
            delay = int(1e6 * STEP_SECONDS * (SLOWDOWN if worker == 0 else 1))
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(delay, tf.int64))
    data = tf.data.Dataset.from_tensors((tf.ones([8, 16]), tf.ones([8, 1]))).repeat()
    gaps: dict[int, list[float]] = {0: [], 1: []}
    trainers = {}
    for backups in gaps:
        with strategy.scope():
            model = keras.Sequential([keras.Input([16]), Delay(), keras.layers.Dense(1)])
        options = {"backup_workers": backups, "progress": False, "log_every": 10**6}
        trainers[backups] = tf_accum.Trainer(model, "sgd", "mse", data, 4 - backups, **options)
    stamps: list[float] = []
    for trainer in trainers.values():
        trainer.optimizer.register_update_hook(lambda: stamps.append(time.perf_counter()))
    for _ in range(5):
        for backups, trainer in trainers.items():
            stamps.clear()
            trainer.train(trainer.updates + (21 if backups else 6))
            gaps[backups].append((stamps[-1] - stamps[0]) / (len(stamps) - 1))
    print(json.dumps({backups: 1 / statistics.median(gap) for backups, gap in gaps.items()}))


def backup() -> None:
    with LocalCluster(chief=1, worker=4, ps=1) as cluster:
        for role, index in [("ps", 0), *(("worker", i) for i in range(4))]:
            cluster.start(role, index)
        chief = cluster.start(
            "chief", 0, "benchmarks.distributed", "--role", "coordinator", stdout=-1
        )
        assert chief.stdout is not None
        rates = json.loads(chief.stdout.read().splitlines()[-1])
    print(f"\nFour workers; a step takes {STEP_SECONDS} s, and {SLOWDOWN} times as long on one")
    print(f"  updates a second: {rates['0']:.2f} with no backup, {rates['1']:.2f} with one")
    print(f"  gain: {measure.verdict(rates['1'] / rates['0'], 3)}")


def main() -> None:
    roles = {"worker": all_reduce_worker, "coordinator": backup_coordinator}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["all-reduce", "backup"])
    parser.add_argument("--role", choices=list(roles), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        roles[options.role]()
        return
    if options.only != "backup":
        with LocalCluster(worker=2) as cluster:
            workers = cluster.start_all("benchmarks.distributed", "--role", "worker")
            if workers[0].wait():
                raise SystemExit("The all-reduce benchmark failed.")
    if options.only != "all-reduce":
        backup()


if __name__ == "__main__":
    main()
