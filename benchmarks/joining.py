"""Windows of gradients and of kept batches, and `global_batch=True`, each beside its peer.

python -m benchmarks.joining [--rounds N] [--only NAME]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import measure, models, two_towers

layers = keras.layers
STEPS, KEPT_TARGET, GLOBAL_TARGET = 8, 1.1, 1.15
Run = Callable[[], Any]


def perceptron(rate: float) -> tuple[keras.Model, Any, int]:
    """Each of these returns a model, its inputs for a few updates, and the rows of a batch."""
    hidden = [x for _ in range(3) for x in (layers.Dense(512, "relu"), layers.Dropout(rate))]
    model = keras.Sequential([keras.Input([256]), *hidden, layers.Dense(10)])
    return model, tf.random.normal([16 * STEPS * 64, 256]), 64


def normed_cnn() -> tuple[keras.Model, Any, int]:
    blocks = [(layers.Conv2D(32, 3), layers.BatchNormalization(), layers.ReLU()) for _ in range(3)]
    head = layers.GlobalAveragePooling2D(), layers.Dense(10)
    model = keras.Sequential([keras.Input([32, 32, 3]), *sum(blocks, ()), *head])
    return model, tf.random.normal([2 * STEPS * 32, 32, 32, 3]), 32


def fitting(make: Callable[[], Any], way: str) -> Run:
    keras.utils.set_random_seed(0)
    model, x, rows = make()
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    if way == "split mode":
        tf_accum.accumulate(model, micro_batch_size=rows)
        rows *= STEPS
    elif way != "plain Keras, an update each":
        tf_accum.accumulate(model, STEPS)
    data = tf.data.Dataset.from_tensor_slices((x, np.arange(len(x)) % 10)).batch(rows).cache()
    data = models.without_autotuning(data)
    return lambda: model.fit(data, shuffle=False, verbose=0)


def on_replicas(rows: int, size: Any, way: str) -> Run:
    with _strategy().scope():
        model, batch = two_towers.model_and_batch(rows)
    tf_accum.accumulate(model, micro_batch_size=size, global_batch=way == "global_batch=True")
    data = models.without_autotuning(tf.data.Dataset.from_tensors(batch).repeat())
    model.fit(data.take(1), shuffle=False, verbose=0)
    # Each `fit` would make a distributed iterator, and now and then take half a second to free it.
    batches = iter(_strategy().experimental_distribute_dataset(data))
    return lambda: float(model.train_function(batches)["loss"])


@functools.cache
def _strategy() -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


_STREAMED, _KEPT = ("plain Keras, an update each", "steps="), ("split mode", "steps=")
_REPLICAS = "the default", "global_batch=True"
_partial = functools.partial
# For each: what makes a contender, the peer and ours, and the target.
WORKLOADS: dict[str, tuple[Callable[[str], Run], tuple[str, str], float | None]] = {
    "streaming": (_partial(fitting, lambda: perceptron(0)), _STREAMED, None),
    "kept, dropout": (_partial(fitting, lambda: perceptron(0.1)), _KEPT, KEPT_TARGET),
    "kept, norms": (_partial(fitting, normed_cnn), _KEPT, KEPT_TARGET),
    "two towers, whole": (_partial(on_replicas, 512, "auto"), _REPLICAS, GLOBAL_TARGET),
    "two towers, split": (_partial(on_replicas, 1024, 64), _REPLICAS, GLOBAL_TARGET),
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=list(WORKLOADS))
    given = parser.parse_args()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    for name in [given.only] if given.only else WORKLOADS:
        make, (peer, ours), target = WORKLOADS[name]
        seconds = measure.median_seconds({way: make(way) for way in (peer, ours)}, given.rounds)
        measure.show_times(name, seconds)
        aim = f" (target: at most {target}x)" if target else ""
        print(f"  {seconds[ours] / seconds[peer]:.2f}x the time{aim}")


if __name__ == "__main__":
    main()
