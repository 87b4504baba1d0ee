"""Split mode's `fit`, beside the whole batch at once and Keras's gradient_accumulation_steps.

python -m benchmarks.split [--rounds N] [--only NAME] [--no-memory]
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tf_accum
from benchmarks import fit, measure

layers = keras.layers
PIECES = 16
MEMORY_TARGET = 0.15
WHOLE, KERAS, OURS, OURS_XLA = "the whole batch", "Keras's built-in", "split", "split under XLA"


def activations(random: np.random.Generator) -> fit.Workload:
    """Eight convolutions that keep the image's size: 0.3 MiB of weights, and 4 MiB for each row."""
    stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(8)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input([64, 64, 3]), *stack, *head])
    images = random.normal(size=[256, 64, 64, 3]).astype("float32")
    return fit.Workload(model, keras.optimizers.AdamW, images, 16)


def mlp(random: np.random.Generator) -> fit.Workload:
    stack = [layers.Dense(128, "relu") for _ in range(5)]
    model = keras.Sequential([keras.Input([64]), *stack, layers.Dense(10, "softmax")])
    rows = random.normal(size=[8192, 64]).astype("float32")
    return fit.Workload(model, keras.optimizers.AdamW, rows, 32)


WORKLOADS = {
    "activations": activations,
    "MLP": mlp,
    "transformer": fit.transformer,
    "recommender": fit.recommender,
}


def contender(workload: str, name: str) -> tuple[Callable[[], Any], int]:
    """Returns a function that fits one epoch, and the number of examples in it."""
    random = np.random.default_rng(0)
    model, make, inputs, micro_batch = WORKLOADS[workload](random)
    built_in = {"gradient_accumulation_steps": PIECES} if name == KERAS else {}
    model.compile(make(**built_in), "sparse_categorical_crossentropy", jit_compile=name == OURS_XLA)
    if name in (OURS, OURS_XLA):
        tf_accum.accumulate(model, micro_batch_size=micro_batch)
    data = fit.dataset(inputs, random, micro_batch * (1 if name == KERAS else PIECES))
    return lambda: model.fit(data, shuffle=False, verbose=0), len(inputs)


def compare(workload: str, rounds: int) -> list[str]:
    made = {name: contender(workload, name) for name in (WHOLE, KERAS, OURS, OURS_XLA)}
    seconds = measure.median_seconds({name: run for name, (run, _) in made.items()}, rounds)
    print(f"\n{workload}, {PIECES} micro-batches")
    for name, value in seconds.items():
        ratios = ", ".join(f"{seconds[peer] / value:.2f}x {peer}" for peer in (WHOLE, KERAS))
        print(f"  {name:<20}{made[name][1] / value:9.0f} examples/s: {ratios}", flush=True)
    if workload == "activations":
        print(f"  target: a peak of at most {MEMORY_TARGET} of the whole batch's")
    return [WHOLE, OURS] if workload == "activations" else []


def peak_mib(workload: str, name: str) -> float:
    """Above what the process holds with TensorFlow started: model, data, graphs and training."""
    return fit.peak_mib_of(lambda: contender(workload, name)[0])


if __name__ == "__main__":
    measure.time_and_memory("benchmarks.split", WORKLOADS, 5, compare, peak_mib)
