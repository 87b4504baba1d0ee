"""Whole `fit` runs, beside Keras's gradient_accumulation_steps and one large batch.

python -m benchmarks.fit [--rounds N] [--only NAME] [--no-memory]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import measure

layers = keras.layers
STEPS = 8
KERAS, KERAS_XLA, OURS, OURS_XLA = "Keras", "Keras under XLA", "tf_accum", "tf_accum under XLA"
LARGE = "one large batch"


class Workload(NamedTuple):
    model: keras.Model
    optimizer: type[keras.optimizers.Optimizer]
    inputs: np.ndarray
    micro_batch: int


def cnn(random: np.random.Generator) -> Workload:
    stack = [keras.Input([32, 32, 3])]
    for filters in (32, 64, 128):
        stack += [layers.Conv2D(filters, 3, padding="same", activation="relu"), layers.MaxPool2D()]
    stack += [layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(10, "softmax")]
    images = random.normal(size=[512, 32, 32, 3]).astype("float32")
    return Workload(keras.Sequential(stack), keras.optimizers.AdamW, images, 32)


def transformer(random: np.random.Generator) -> Workload:
    """Four frozen blocks of width 128, with rank-8 adapters on every projection."""
    tokens = keras.Input([32], dtype="int32")
    x = layers.Embedding(2000, 128, trainable=False)(tokens)
    adapted = []
    for _ in range(4):
        attention, wide, narrow = (
            layers.MultiHeadAttention(4, 32),
            layers.Dense(512, "relu"),
            layers.Dense(128),
        )
        normed = layers.LayerNormalization(trainable=False)(x)
        x = x + attention(normed, normed)
        x = x + narrow(wide(layers.LayerNormalization(trainable=False)(x)))
        adapted += [
            attention.query_dense,
            attention.key_dense,
            attention.value_dense,
            attention.output_dense,
            wide,
            narrow,
        ]
    for layer in adapted:
        layer.enable_lora(8)
    model = keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    return Workload(model, keras.optimizers.AdamW, random.integers(0, 2000, [256, 32], "int32"), 8)


def recommender(random: np.random.Generator) -> Workload:
    """A million users and a million items, with 32 numbers each."""
    pair = keras.Input([2], dtype="int32")
    x = layers.Concatenate()([layers.Embedding(1_000_000, 32)(pair[:, i]) for i in range(2)])
    model = keras.Model(pair, layers.Dense(10, "softmax")(layers.Dense(128, "relu")(x)))
    pairs = random.integers(0, 1_000_000, [16384, 2], "int32")
    return Workload(model, keras.optimizers.SGD, pairs, 1024)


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


def dataset(inputs: np.ndarray, random: np.random.Generator, rows: int) -> tf.data.Dataset:
    data = tf.data.Dataset.from_tensor_slices((inputs, random.integers(0, 10, len(inputs))))
    return without_autotuning(data.batch(rows, drop_remainder=True).cache())


def without_autotuning(data: tf.data.Dataset) -> tf.data.Dataset:
    """An epoch's end waits for the autotuner to wake, and so takes 1.3 s, 2.6 s..."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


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
