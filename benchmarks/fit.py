"""Whole `fit` runs, beside Keras's gradient_accumulation_steps and one large batch.

python -m benchmarks.fit [--rounds N] [--only NAME] [--no-memory]
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import measure
from benchmarks.models import cnn, dataset, recommender, transformer

STEPS = 8
KERAS, KERAS_XLA, OURS, OURS_XLA = "Keras", "Keras under XLA", "tf_accum", "tf_accum under XLA"
LARGE = "one large batch"


WORKLOADS = {"CNN": (cnn, 1), "transformer": (transformer, 1), "recommender": (recommender, 3)}


def contender(workload_name: str, name: str) -> tuple[Callable[[], Any], int]:
    """Returns a function that fits one epoch, and the number of examples in it."""
    random = np.random.default_rng(0)
    model, make, inputs, micro_batch = WORKLOADS[workload_name][0](random)
    built_in = {"gradient_accumulation_steps": STEPS} if name in (KERAS, KERAS_XLA) else {}
    model.compile(
        make(**built_in), "sparse_categorical_crossentropy", jit_compile=name.endswith("XLA")
    )
    if name in (OURS, OURS_XLA):
        tf_accum.accumulate(model, STEPS)
    data = dataset(inputs, random, micro_batch * (STEPS if name == LARGE else 1))
    return lambda: model.fit(data, shuffle=False, verbose=0), len(inputs)


def compare(workload: str, rounds: int) -> list[str]:
    made = {name: contender(workload, name) for name in (KERAS, KERAS_XLA, OURS, OURS_XLA)}
    seconds = measure.median_seconds({name: run for name, (run, _) in made.items()}, rounds)
    print(f"\n{workload}, window of {STEPS}")
    for name, value in seconds.items():
        print(f"  {name:<34}{made[name][1] / value:9.0f} examples/s")
    fastest = min((KERAS, KERAS_XLA), key=seconds.__getitem__)
    ratio = seconds[fastest] / min(seconds[OURS], seconds[OURS_XLA])
    print(f"  the faster of each: {measure.verdict(ratio, WORKLOADS[workload][1])}", flush=True)
    return [LARGE, fastest, OURS]


def peak_mib(workload: str, name: str) -> float:
    return peak_mib_of(lambda: contender(workload, name)[0])


def peak_mib_of(make: Callable[[], Callable[[], Any]]) -> float:
    """Above what the process holds with TensorFlow started: model, data, graphs and training."""
    tf.zeros([1]).numpy()
    before = measure.resident_mib()
    run = make()
    run()
    return measure.peak_mib_during(run) - before


if __name__ == "__main__":
    measure.time_and_memory("benchmarks.fit", WORKLOADS, 5, compare, peak_mib)
