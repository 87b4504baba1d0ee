"""The models and data of the benchmarks that time a whole `fit`."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers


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


def activations(random: np.random.Generator) -> Workload:
    """Eight convolutions that keep the image's size: 0.3 MiB of weights, and 4 MiB for each row."""
    stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(8)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input([64, 64, 3]), *stack, *head])
    images = random.normal(size=[256, 64, 64, 3]).astype("float32")
    return Workload(model, keras.optimizers.AdamW, images, 16)


def mlp(random: np.random.Generator) -> Workload:
    stack = [layers.Dense(128, "relu") for _ in range(5)]
    model = keras.Sequential([keras.Input([64]), *stack, layers.Dense(10, "softmax")])
    rows = random.normal(size=[8192, 64]).astype("float32")
    return Workload(model, keras.optimizers.AdamW, rows, 32)


def text(random: np.random.Generator, *, is_padded: bool) -> Workload:
    """Four trained blocks of width 128, on 128 positions.

    If padded, the lengths are log-normal, as sentences' are, and a third of that on average.
    """
    ids = keras.Input([None], dtype="int32")
    x = _Positions()(layers.Embedding(2000, 128, mask_zero=True)(ids))
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(4, 32)(normed, normed)])
        wide = layers.Dense(512, "relu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(128)(wide)])
    model = keras.Model(ids, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    tokens = random.integers(1, 2000, [128, 128], "int32")
    if is_padded:
        tokens *= np.arange(128) < random.lognormal(np.log(38), 0.5, [len(tokens), 1])
    return Workload(model, keras.optimizers.AdamW, tokens, 8)


class _Positions(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.supports_masking, self.table = True, self.add_weight([128, 128], "uniform")

    def call(self, x: Any) -> Any:
        return x + self.table[: keras.ops.shape(x)[1]]


def one_table(random: np.random.Generator, optimizer: type[keras.optimizers.Optimizer]) -> Workload:
    """500,000 items of 64 numbers, and four of them in a row."""
    stack = layers.Embedding(500_000, 64), layers.Flatten(), layers.Dense(128, "relu")
    model = keras.Sequential([keras.Input([4], dtype="int32"), *stack, layers.Dense(10, "softmax")])
    return Workload(model, optimizer, random.integers(0, 500_000, [65536, 4], "int32"), 256)


def dataset(inputs: np.ndarray, random: np.random.Generator, rows: int) -> tf.data.Dataset:
    data = tf.data.Dataset.from_tensor_slices((inputs, random.integers(0, 10, len(inputs))))
    return without_autotuning(data.batch(rows, drop_remainder=True).cache())


def without_autotuning(data: tf.data.Dataset) -> tf.data.Dataset:
    """An epoch's end waits for the autotuner to wake, and so takes 1.3 s, 2.6 s..."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)
