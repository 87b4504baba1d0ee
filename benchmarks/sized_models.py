"""The models on which automatic sizes are measured, each with one batch."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

layers = keras.layers
Made = tuple[keras.Model, np.ndarray]


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def mlp(rows: int) -> Made:
    stack = [layers.Dense(512, "relu") for _ in range(6)]
    return keras.Sequential([keras.Input([64]), *stack, layers.Dense(10)]), _floats(rows, 64)


def cnn_with_norms(rows: int) -> Made:
    stack: list[Any] = [keras.Input([32, 32, 3])]
    for filters, stride in ((32, 1), (32, 1), (64, 2), (64, 1)):
        stack += [layers.Conv2D(filters, 3, stride, "same", use_bias=False)]
        stack += [layers.BatchNormalization(), layers.ReLU()]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential(stack), _floats(rows, 32, 32, 3)


def lstm(rows: int) -> Made:
    stack = layers.LSTM(128, return_sequences=True), layers.LSTM(128), layers.Dense(10)
    return keras.Sequential([keras.Input([64, 32]), *stack]), _floats(rows, 64, 32)


def transformer(rows: int) -> Made:
    """Four blocks of width 128 with dropout, on 128 tokens."""
    ids = keras.Input([128], dtype="int32")
    x = layers.Embedding(2000, 128)(ids)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = x + layers.Dropout(0.1)(layers.MultiHeadAttention(4, 32)(normed, normed))
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    return model, np.random.default_rng(0).integers(0, 2000, [rows, 128], "int32")


# With the rows of a batch whose whole step takes some hundreds of MiB.
MODELS: dict[str, tuple[Callable[[int], Made], int]] = {
    "MLP": (mlp, 16384),
    "CNN": (cnn_with_norms, 256),
    "LSTM": (lstm, 512),
    "transformer": (transformer, 32),
}


def compiled(name: str, rows: int | None = None, **options: Any) -> tuple[keras.Model, Any]:
    """The model and its batch. `options` go to `compile`."""
    make, usual = MODELS[name]
    keras.utils.set_random_seed(0)
    model, x = make(rows or usual)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adamw", loss, metrics=["accuracy"], **{"jit_compile": False} | options)
    return model, (x, np.arange(len(x), dtype="int32") % 10)
