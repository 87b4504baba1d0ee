"""ResNet-50 in stages, beside the whole batch at once.

python -m benchmarks.stages [--rounds N]
"""

import argparse
import json
import statistics
import time
from typing import Any

import keras
import tensorflow as tf

import tf_accum
from benchmarks import measure, models

BATCH, MICRO_BATCH, LIMIT = 64, 8, "768MiB"
WHOLE, STAGES, DISK = "the whole batch", "stages", f"stages, memory_limit={LIMIT}"
FIRST, STEP, PEAK = "first step, s", "later step, s", "peak, MiB"
# The most, as shares of the whole batch's.
TARGETS = {WHOLE: {}, STAGES: {FIRST: 3, STEP: 2, PEAK: 0.5}, DISK: {PEAK: 0.2}}


def figures_of(name: str) -> dict[str, float]:
    """The peak is that of both steps, above what the process holds with TensorFlow started."""
    tf.zeros([1]).numpy()
    before, figures = measure.resident_mib(), {}
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
    if name != WHOLE:
        limit = LIMIT if name == DISK else None
        tf_accum.accumulate(model, micro_batch_size=MICRO_BATCH, memory_limit=limit)
    batch = tf.random.normal([BATCH, 224, 224, 3]), tf.random.uniform([BATCH], 0, 1000, tf.int32)
    data = models.without_autotuning(tf.data.Dataset.from_tensors(batch))

    def two_steps() -> None:
        for step in (FIRST, STEP):
            start = time.perf_counter()
            model.fit(data, shuffle=False, verbose=0)
            figures[step] = time.perf_counter() - start

    figures[PEAK] = measure.peak_mib_during(two_steps) - before
    return figures


def compare(rounds: int) -> None:
    """A first step needs a fresh process. The contenders take turns."""
    runs: dict[str, list[Any]] = {name: [] for name in TARGETS}
    for name in list(TARGETS) * rounds:
        runs[name].append(measure.in_own_process("benchmarks.stages", "--figures-of", name))
    print(f"\nResNet-50, a batch of {BATCH} in micro-batches of {MICRO_BATCH}")
    for figure in (FIRST, STEP, PEAK):
        medians = {name: statistics.median(run[figure] for run in runs[name]) for name in runs}
        print(f"  {figure}")
        for name, value in medians.items():
            ratio, target = value / medians[WHOLE], TARGETS[name].get(figure)
            verdict = target and f" (at most {target}: {'met' if ratio <= target else 'MISSED'})"
            print(f"    {name:<30}{value:8.1f}  {ratio:.2f}x{verdict or ''}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stages")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--figures-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.figures_of:
        print(json.dumps(figures_of(options.figures_of)))
    else:
        compare(options.rounds)
