"""Peak memory and step time of saved-tensor hooks, beside plain and `tf.recompute_grad`.

The model is 32 dense ReLU layers whose activations take 8 MiB each. Memory is the peak that
TensorFlow's allocator reports during a step, less what it held before the step. It leaves out
what the disk hooks use outside TensorFlow: a NumPy buffer, and the system's file cache.

    python -m benchmarks.saved_tensors [--mode graph|eager|xla] [--rounds N]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_accum.saved_tensors import save_as_bfloat16, save_as_int8, save_on_disk, save_on_host

LAYERS, ROWS, WIDTH = 32, 8192, 256
MIB = 2**20
TARGETS = {"bfloat16": 0.70, "int8": 0.50, "disk": 0.35}


def make_step(wrap: Callable[..., Any], depth: int, weights: list[tf.Variable], mode: str) -> Any:
    """Returns a function from a batch to the gradients, which wraps `depth` layers at a time."""

    def make_block(own: list[tf.Variable]) -> Any:
        def block(x: tf.Tensor) -> tf.Tensor:
            for w in own:
                x = tf.nn.relu(tf.matmul(x, w))
            return x

        return wrap(block)

    blocks = [make_block(weights[i : i + depth]) for i in range(0, LAYERS, depth)]

    def step(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            for block in blocks:
                x = block(x)
            loss = tf.reduce_mean(tf.square(x))
        return tape.gradient(loss, weights)

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


def measure(step: Any, x: tf.Tensor, device: str) -> tuple[float, float]:
    """Returns the peak bytes and the seconds of one step."""
    before = tf.config.experimental.get_memory_info(device)["current"]
    tf.config.experimental.reset_memory_stats(device)
    start = time.perf_counter()
    step(x)[0].numpy()
    seconds = time.perf_counter() - start
    return tf.config.experimental.get_memory_info(device)["peak"] - before, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["graph", "eager", "xla"], default="graph")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # The default CPU allocator keeps no statistics. This is read when the first tensor is made.
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    tf.get_logger().setLevel("ERROR")
    device = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:0"

    wraps = {
        "plain": (lambda block: block, 1),
        "tf.recompute_grad, each layer": (tf.recompute_grad, 1),
        # It keeps each block's input, so it needs deeper blocks to save anything.
        "tf.recompute_grad, 4 layers a block": (tf.recompute_grad, 4),
        "bfloat16": (save_as_bfloat16(), 1),
        "int8": (save_as_int8(), 1),
    }
    if options.mode != "xla":
        wraps |= {"host": (save_on_host(), 1), "disk": (save_on_disk(), 1)}
    tf.random.set_seed(0)
    x = tf.random.normal([ROWS, WIDTH])
    scale = (2 / WIDTH) ** 0.5
    weights = [tf.Variable(tf.random.normal([WIDTH, WIDTH], stddev=scale)) for _ in range(LAYERS)]
    steps = {name: make_step(*wrap, weights, options.mode) for name, wrap in wraps.items()}

    gradients = {name: tf.stack(step(x)) for name, step in steps.items()}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _ in range(options.rounds):
        for name, step in steps.items():
            samples[name].append(measure(step, x, device))
    peaks = {name: max(peak for peak, _ in values) for name, values in samples.items()}

    print(f"{LAYERS} layers of {ROWS * WIDTH * 4 // MIB} MiB, {options.mode}, {device}")
    print("| Method | Peak MiB | Of plain | Target | Step ms | Gradient error |")
    print("|---|---|---|---|---|---|")
    for name, values in samples.items():
        ratio = peaks[name] / peaks["plain"]
        target = ""
        if name in TARGETS:
            target = f"{TARGETS[name]:.2f} {'met' if ratio <= TARGETS[name] else 'MISSED'}"
        milliseconds = 1000 * statistics.median(seconds for _, seconds in values)
        error = tf.norm(gradients[name] - gradients["plain"]) / tf.norm(gradients["plain"])
        print(
            f"| {name} | {peaks[name] / MIB:.0f} | {ratio:.2f} | {target} "
            f"| {milliseconds:.0f} | {float(error):.1e} |"
        )


if __name__ == "__main__":
    main()
