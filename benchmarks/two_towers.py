"""A contrastive model in two passes, beside the whole batch at once.

python -m benchmarks.two_towers [--rounds N] [--only ROWS] [--no-memory]
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import fit, measure, models

layers = keras.layers
MICRO_BATCH, WIDTH = 64, 64
TIME_TARGET, MEMORY_TARGET = 1.5, 0.15
WHOLE, OURS = "the whole batch", "two passes"
# The larger batch's activations would take over 12 GiB.
CONTENDERS = {"4096": (WHOLE, OURS), "16384": (OURS,)}


def image_tower(images: Any) -> Any:
    x = images
    for _ in range(4):
        x = layers.Conv2D(32, 3, padding="same", activation="relu")(x)
    return layers.Dense(WIDTH)(layers.GlobalAveragePooling2D()(x))


def text_tower(tokens: Any) -> Any:
    x = layers.Embedding(2000, WIDTH)(tokens)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(normed, normed)
        wide = layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(WIDTH)(wide)
    return layers.Dense(WIDTH)(layers.GlobalAveragePooling1D()(x))


def info_nce(_: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
    images, texts = tf.unstack(tf.math.l2_normalize(pairs, -1), axis=1)
    logits = tf.matmul(10 * images, texts, transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(logits)[0]), logits)


def model_and_batch(rows: int) -> tuple[keras.Model, Any]:
    keras.utils.set_random_seed(0)
    inputs = keras.Input([32, 32, 3]), keras.Input([32], dtype="int32")
    model = keras.Model(inputs, keras.ops.stack([image_tower(inputs[0]), text_tower(inputs[1])], 1))
    model.compile("adamw", info_nce)
    x = tf.random.normal([rows, 32, 32, 3]), tf.random.uniform([rows, 32], 0, 2000, tf.int32)
    return model, (x, np.zeros(rows, "float32"))


def contender(rows: int, name: str) -> Callable[[], Any]:
    """Returns a function that fits one batch."""
    model, batch = model_and_batch(rows)
    if name == OURS:
        tf_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    data = models.without_autotuning(tf.data.Dataset.from_tensors(batch))
    return lambda: model.fit(data, shuffle=False, verbose=0)


def compare(workload: str, rounds: int) -> tuple[str, ...]:
    names = CONTENDERS[workload]
    seconds = measure.median_seconds({n: contender(int(workload), n) for n in names}, rounds)
    measure.show_times(f"A batch of {workload}, in micro-batches of {MICRO_BATCH}", seconds)
    if WHOLE in names:
        print(f"  {seconds[OURS] / seconds[WHOLE]:.2f}x the time (target: at most {TIME_TARGET}x)")
        print(f"  target: a peak of at most {MEMORY_TARGET} of the whole batch's")
    return names


def peak_mib(workload: str, name: str) -> float:
    return fit.peak_mib_of(lambda: contender(int(workload), name))


if __name__ == "__main__":
    measure.time_and_memory("benchmarks.two_towers", CONTENDERS, 3, compare, peak_mib)
