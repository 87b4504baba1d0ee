"""Whether ten times the tensors, rows or window length costs ten times as much, and no more.

Each case is a whole window on the raw ops, take included, timed inside one `tf.while_loop`. The
sizes of a case take turns, and each time is a median. The last case is the reverse: the table
grows while the rows given do not, and that should cost nothing.

A sparse window costs somewhat more a row each time that it outgrows a cache.

    python -m benchmarks.scaling [--rounds N]
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from tf_accum.native import raw_ops

DENSE, SPARSE = 1, 2
WIDTH = 16
# Small cases repeat their window for about this long, so that the call itself does not count.
SECONDS_PER_SAMPLE = 0.05

Windows = Callable[[tf.Tensor], None]


def windows(
    shapes: list[list[int]],
    values: list[tf.Tensor],
    indices_at: Callable[[tf.Tensor], list[tf.Tensor]] | None,
    length: int,
) -> Windows:
    """Returns a function that runs a given number of windows of `length` micro-batches."""
    dtypes = [tf.float32] * len(shapes)
    kinds = [SPARSE if indices_at else DENSE] * len(shapes)
    handle = raw_ops.ConditionalAccumulator(dtypes=dtypes, shapes=shapes)

    def repeat(body: Callable[[tf.Tensor], None], count: tf.Tensor | int) -> None:
        tf.while_loop(lambda i: i < count, lambda i: [body(i) or i + 1], [0], parallel_iterations=1)

    def micro_batch(i: tf.Tensor) -> None:
        raw_ops.AccumulatorApply(
            handle=handle,
            local_step=tf.int64.max,
            weight=1.0,
            scale=1.0,
            values=values,
            indices=indices_at(i) if indices_at else [],
            dense_shapes=[],
            kinds=kinds,
        )

    def window(_: tf.Tensor) -> None:
        repeat(micro_batch, length)
        raw_ops.AccumulatorTake(
            handle=handle, num_required=length, timeout=0.0, dtypes=dtypes, kinds=kinds
        )

    function = tf.function(lambda count: repeat(window, count), autograph=False)
    return function.get_concrete_function(tf.TensorSpec([], tf.int32))


def dense(tensors: int = 10, length: int = 8) -> Windows:
    """One gradient serves all tensors; otherwise the loop's passing of them is what is timed."""
    return windows([[256]] * tensors, [tf.ones([256])] * tensors, None, length)


def sparse(rows: int = 1000, length: int = 8, table: int = 10**9) -> Windows:
    """Nearly every row is new to the window, which is the costly case."""
    indices = tf.constant(np.random.default_rng(0).integers(0, table, [length, rows]))
    return windows([[table, WIDTH]], [tf.ones([rows, WIDTH])], lambda i: [indices[i]], length)


CASES: dict[str, tuple[Callable[[int], Windows], list[int]]] = {
    "tensors of 256": (dense, [40, 400, 4000]),
    "window length, dense": (partial(dense, 10), [8, 80, 800]),
    "rows a micro-batch": (sparse, [100, 1000, 10_000, 100_000]),
    "window length, sparse": (partial(sparse, 1000), [8, 80, 800]),
    "rows in the table": (partial(sparse, 1000, 8), [10**6, 10**7, 10**12]),
}


def seconds_per_window(run: Windows, count: int) -> float:
    argument = tf.constant(count)
    start = time.perf_counter()
    run(argument)
    return (time.perf_counter() - start) / count


def measure(runs: list[Windows], rounds: int) -> list[float]:
    for run in runs:
        seconds_per_window(run, 1)
    counts = [math.ceil(SECONDS_PER_SAMPLE / seconds_per_window(run, 3)) for run in runs]
    samples = [list(map(seconds_per_window, runs, counts)) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tf.device("CPU:0"):
        print("| What grows | Size | ms a window | Against the size before |\n|---|--:|--:|--:|")
        for name, (make, sizes) in CASES.items():
            times = measure([make(size) for size in sizes], rounds)
            for i, size in enumerate(sizes):
                ratio = f"{times[i] / times[i - 1]:.1f}x" if i else ""
                print(f"| {name} | {size:,} | {1000 * times[i]:.3f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
