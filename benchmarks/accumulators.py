"""A window and its take, beside variables and TensorFlow's own accumulators.

python -m benchmarks.accumulators [--rounds N] [--only NAME]
"""

import argparse
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tf_accum
from benchmarks import measure, workloads
from benchmarks.workloads import TABLE, WINDOW

OURS, BARE = "tf_accum", "bare add, same size"
NEVER_STALE = 2**62
DENSE_TARGETS = {workloads.LORA: 1.4, workloads.MOBILENET: 1.4, workloads.RESNET: 1.15}
SPARSE_TARGETS = {8: 3, 64: 8}


def with_variables(grads: list[tf.Tensor], xla: bool) -> Callable[[], Any]:
    sums = [tf.Variable(tf.zeros_like(grad)) for grad in grads]

    def add(_: tf.Tensor) -> None:
        for total, grad in zip(sums, grads, strict=True):
            total.assign_add(grad, read_value=False)

    def take() -> list[tf.Tensor]:
        means = [total / WINDOW for total in sums]
        for total in sums:
            total.assign(tf.zeros(total.shape), read_value=False)
        return means

    return measure.window(WINDOW, add, take, xla, state=sums)


def with_stock(grads: list[tf.Tensor]) -> Callable[[], Any]:
    ops = tf.raw_ops
    handles = [
        ops.ResourceConditionalAccumulator(
            dtype=g.dtype, shape=g.shape, shared_name=uuid.uuid4().hex
        )
        for g in grads
    ]

    def add(_: tf.Tensor) -> None:
        step = tf.constant(NEVER_STALE, tf.int64)
        for handle, grad in zip(handles, grads, strict=True):
            ops.ResourceAccumulatorApplyGradient(handle=handle, local_step=step, gradient=grad)

    def take() -> list[tf.Tensor]:
        options = {"num_required": tf.constant(WINDOW), "dtype": tf.float32}
        return [ops.ResourceAccumulatorTakeGradient(handle=h, **options) for h in handles]

    return measure.window(WINDOW, add, take)


def dense(name: str, rounds: int) -> None:
    shapes = workloads.shapes(name)
    grads = [tf.random.normal(shape) for shape in shapes]
    accumulator = tf_accum.GradientAccumulator([tf.TensorSpec(shape) for shape in shapes])
    peers = {
        "assign_add": with_variables(grads, xla=False),
        "assign_add under XLA": with_variables(grads, xla=True),
        "stock resource accumulator": with_stock(grads),
    }
    ours = measure.window(WINDOW, lambda _: accumulator.apply_grads(grads), accumulator.take_grads)
    for run in peers.values():
        tf.debugging.assert_near(run()[-1], ours()[-1], atol=1e-5)
    seconds = measure.median_seconds(
        {**peers, OURS: ours, BARE: workloads.bare_adds(shapes)}, rounds
    )
    measure.show_times(f"{name}: {len(shapes)} tensors, window of {WINDOW}", seconds)
    best = min(seconds[peer] for peer in peers)
    print(f"  over the fastest peer: {measure.verdict(best / seconds[OURS], DENSE_TARGETS[name])}")
    # Bytes an element: 8 for the first micro-batch, 12 for each other one, and 8 for the take.
    share = (12 * WINDOW + 4) / seconds[OURS] / (12 * WINDOW / seconds[BARE])
    target = f" (target 85%: {'met' if share >= 0.85 else 'MISSED'})" * (name == workloads.RESNET)
    print(f"  of the bare add's bandwidth: {share:.0%}{target}")


def stock_sparse(length: int, gradient: Callable[[Any], tf.IndexedSlices]) -> Callable[[], Any]:
    """It works only in a Session, and needs each micro-batch's rows sorted, which is not timed."""
    batches = [gradient(i) for i in range(length)]
    rows = tf.sort(tf.stack([batch.indices for batch in batches])).numpy()
    values = batches[0].values.numpy()
    with tf.Graph().as_default() as graph:
        stock = tf.compat.v1.SparseConditionalAccumulator(tf.float32, TABLE, reduction_type="SUM")
        all_rows, all_values = tf.constant(rows), tf.constant(values)
        done = tf.no_op()
        for i in range(length):
            with tf.control_dependencies([done]):
                done = stock.apply_grad(all_rows[i], all_values, TABLE, NEVER_STALE)
        with tf.control_dependencies([done]):
            taken = stock.take_grad(length).values.op
    return tf.compat.v1.Session(graph=graph).make_callable(taken)


def sparse(length: int, rounds: int) -> None:
    gradient = workloads.sparse_gradients(length)
    accumulator = tf_accum.GradientAccumulator([tf.TensorSpec(TABLE)])

    @tf.function
    def concatenated() -> tuple[tf.Tensor, tf.Tensor]:
        batches = [gradient(i) for i in range(length)]
        rows, places = tf.unique(tf.concat([batch.indices for batch in batches], 0))
        values = tf.concat([batch.values for batch in batches], 0)
        return rows, tf.math.unsorted_segment_sum(values, places, tf.size(rows)) / length

    ours = measure.window(
        length, lambda i: accumulator.apply_grads([gradient(i)]), accumulator.take_grads
    )
    contenders = {
        "stock sparse accumulator": stock_sparse(length, gradient),
        "concat + segment sum, unsorted": concatenated,
        OURS: ours,
    }
    seconds = measure.median_seconds(contenders, rounds)
    measure.show_times(f"{workloads.ROWS} rows of {TABLE}, window of {length}", seconds)
    ratio = seconds["stock sparse accumulator"] / seconds[OURS]
    print(f"  over the stock accumulator: {measure.verdict(ratio, SPARSE_TARGETS[length])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=[*DENSE_TARGETS, "sparse"])
    options = parser.parse_args()
    for name in DENSE_TARGETS:
        if options.only in (None, name):
            dense(name, options.rounds)
    if options.only in (None, "sparse"):
        for length in SPARSE_TARGETS:
            sparse(length, options.rounds)


if __name__ == "__main__":
    main()
