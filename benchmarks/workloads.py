"""The gradients that the accumulator and optimizer benchmarks use."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from benchmarks import measure

LORA, MOBILENET, RESNET = "LoRA", "MobileNetV3-Small", "ResNet-50"
TABLE, ROWS = (1_000_000, 64), 4096
WINDOW = 8


@functools.cache
def shapes(name: str) -> list[tuple[int, ...]]:
    if name == LORA:
        return [(768, 8), (8, 768)] * 200
    make = keras.applications.ResNet50 if name == RESNET else keras.applications.MobileNetV3Small
    return [tuple(variable.shape) for variable in make(weights=None).trainable_variables]


def sparse_gradients(length: int) -> Callable[[tf.Tensor], tf.IndexedSlices]:
    """Each micro-batch has its own uniformly random rows."""
    rows = tf.random.stateless_uniform([length, ROWS], [0, 0], 0, TABLE[0], tf.int64)
    values = tf.random.normal([ROWS, TABLE[1]])
    return lambda i: tf.IndexedSlices(values, tf.gather(rows, i), tf.constant(TABLE, tf.int64))


def bare_adds(all_shapes: list[tuple[int, ...]]) -> Callable[[], Any]:
    """A window of threaded adds over one flat tensor of the same size: 12 bytes an element each."""
    size = sum(map(math.prod, all_shapes))
    total, grad = tf.Variable(tf.zeros([size])), tf.random.normal([size])
    return measure.window(WINDOW, lambda _: total.assign_add(grad, read_value=False), state=total)
