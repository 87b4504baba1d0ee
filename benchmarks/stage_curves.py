"""Trains a small ResNet on Fashion-MNIST in three ways, and plots the curves.

python -m benchmarks.stage_curves [--idx-folder FOLDER] [--epochs N] [--plot FILE]
"""

import argparse
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

import tf_accum
from tf_accum.data.builders import _idx

layers = keras.layers
BATCH, MICRO_BATCH, UPDATES_A_POINT, MOMENTUM = 256, 2, 26, 0.9
WHOLE, OURS, BUILT_IN = "the whole batch", "tf_accum", "Keras's built-in accumulation"
STYLES: dict[str, dict[str, Any]] = {
    WHOLE: {"color": "0.75", "linewidth": 5},
    OURS: {"color": "tab:blue"},
    BUILT_IN: {"color": "tab:red", "linestyle": "--"},
}


def small_resnet(momentum: float) -> keras.Model:
    def normed(x: Any, filters: int, size: int, stride: int) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=momentum)(x)

    images = keras.Input([28, 28, 1])
    x = layers.ReLU()(normed(layers.Rescaling(1 / 255)(images), 16, 3, 1))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        branch = normed(layers.ReLU()(normed(x, filters, 3, stride)), filters, 3, 1)
        x = layers.ReLU()(branch + (x if stride == 1 else normed(x, filters, 1, stride)))
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def curve(name: str, data: Any, epochs: int) -> list[tuple[int, float, float]]:
    """The updates so far, the training loss since the last point, and the test accuracy."""
    steps = BATCH // MICRO_BATCH if name == BUILT_IN else 1
    keras.utils.set_random_seed(0)
    # The built-in moves averages and schedules for each micro-batch, so both are stretched for it.
    model = small_resnet(MOMENTUM ** (1 / steps))
    (x, y), random = data["train"], np.random.default_rng(0)
    order = np.concatenate([random.permutation(len(x)) for _ in range(epochs)])
    rows = BATCH * UPDATES_A_POINT
    rate = keras.optimizers.schedules.CosineDecay(3e-3, len(order) // BATCH * steps)
    optimizer = keras.optimizers.Adam(
        rate, gradient_accumulation_steps=steps if steps > 1 else None
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    if name == OURS:
        tf_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    points = []
    for point in range(len(order) // rows):
        taken = order[point * rows :][:rows]
        logs = model.fit(x[taken], y[taken], BATCH // steps, shuffle=False, verbose=0).history
        _, accuracy = model.evaluate(*data["test"], BATCH, verbose=0)
        points.append(((point + 1) * UPDATES_A_POINT, logs["loss"][0], accuracy))
    return points


def plot(curves: dict[str, Any], path: str) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"Fashion-MNIST: batches of {BATCH}, in micro-batches of {MICRO_BATCH}")
    left, right = figure.subplots(1, 2)
    for name, points in curves.items():
        updates, losses, accuracies = np.transpose(points)
        left.plot(updates, losses, label=name, **STYLES[name])
        right.plot(updates, 100 * accuracies, **STYLES[name])
    left.set(xlabel="update", ylabel="training loss")
    right.set(xlabel="update", ylabel="test accuracy, %")
    left.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stage_curves")
    parser.add_argument("--idx-folder", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--plot", default="stages.png")
    options = parser.parse_args()
    splits, found = _idx.load_folder(options.idx_folder), {}
    for contender in STYLES:
        start = time.perf_counter()
        found[contender] = curve(contender, splits, options.epochs)
        (_, loss, share), seconds = found[contender][-1], time.perf_counter() - start
        print(f"{contender:<32}loss {loss:.3f}, accuracy {share:.1%}, {seconds:.0f} s", flush=True)
    plot(found, options.plot)
