"""Steps whose loss, or own code, works on wide outputs; and the start of a deep model in stages.

python -m benchmarks.whole_steps [--rounds N] [--only NAME] [--beside FOLDER]

`--beside` names a checkout of another release, which then takes its turns too. Memory is the peak
of TensorFlow's allocator in one step, which counts only with TF_CPU_ALLOCATOR_USE_BFC=true.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_accum

layers = keras.layers
ROWS, TOKENS, CLASSES, PIECES = 128, 32, 8000, 32
PEAK_TARGET, TIME_TARGET, START_TARGET = 0.15, 1.1, 3
PLAIN, OURS, OTHER = "plain Keras", "tf_accum", "the other release"
STOCK, NORMS = "Keras's own step", "100 norms"
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
_random = np.random.default_rng(0)


class OwnStep(keras.Sequential):
    def train_step(self, batch: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = self.loss_of(batch[1], self(batch[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def loss_of(self, y: Any, logits: Any) -> Any:
        return self.compute_loss(y=y, y_pred=logits)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):  # type: ignore[no-untyped-def]
        return ENTROPY(y, y_pred)


class Preferences(OwnStep):
    def loss_of(self, y: Any, logits: Any) -> Any:
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        better, worse = tf.split(tf.reduce_sum(surprise, 1), 2)
        return tf.reduce_mean(tf.nn.softplus(better - worse))


class Messages(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.widen = layers.Dense(32 * 32)

    def call(self, graph: Any) -> Any:
        nodes, edges, ends = graph
        matrices = tf.reshape(self.widen(edges), [-1, 32, 32])
        sent = tf.linalg.matvec(matrices, keras.ops.take(nodes, ends[:, 0], axis=0))
        return keras.ops.segment_sum(sent, ends[:, 1], num_segments=512)


def sure_share(_: Any, logits: Any) -> Any:
    return tf.reduce_sum(tf.nn.relu(logits)) / tf.reduce_sum(tf.abs(logits))


def floats(*shape: int) -> np.ndarray:
    return _random.normal(size=shape).astype("float32")


def head(kind: type = keras.Sequential, *middle: Any, **options: Any) -> tuple[Any, Any, int]:
    """Returns a compiled model, a batch, and its rows."""
    stack = layers.Dense(32, "gelu"), *middle, layers.Dense(CLASSES)
    model = kind([keras.Input([TOKENS, 16]), *stack])
    model.compile("sgd", ENTROPY, **options)
    labels = _random.integers(CLASSES, size=[ROWS, TOKENS], dtype="int32")
    return model, (floats(ROWS, TOKENS, 16), labels), ROWS


def graph_network(edges: int = 32768) -> tuple[Any, Any, int]:
    model, ends = Messages(), _random.integers(512, size=[edges, 2], dtype="int32")
    model.compile("sgd", "mse")
    return model, ((floats(512, 32), floats(edges, 4), ends), floats(512, 32)), edges


def norms() -> tuple[Any, Any, int]:
    kinds = lambda: layers.Dense(16), layers.BatchNormalization, layers.ReLU
    model = keras.Sequential([keras.Input([16]), *(make() for _ in range(100) for make in kinds)])
    model.compile("sgd", "mse")
    return model, (floats(ROWS, 16), floats(ROWS, 16)), ROWS


CASES: dict[str, Callable[[], tuple[Any, Any, int]]] = {
    STOCK: head,
    "own train_step": lambda: head(OwnStep),
    "own compute_loss": lambda: head(OwnLoss),
    "one norm": lambda: head(keras.Sequential, layers.BatchNormalization()),
    "a metric of sums": lambda: head(metrics=[sure_share]),
    "a graph network": graph_network,
    "a preference loss": lambda: head(Preferences),
    NORMS: norms,
}


class Watch(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        tf.config.experimental.reset_memory_stats("CPU:0")
        self._held = tf.config.experimental.get_memory_info("CPU:0")["current"]
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - self._held


def figures_of(case: str, is_split: bool) -> dict[str, Any]:
    model, batch, rows = CASES[case]()
    if is_split:
        tf_accum.accumulate(model, micro_batch_size=rows // PIECES)
    data, watch = tf.data.Dataset.from_tensors(batch).repeat(6), Watch()
    model.fit(data, shuffle=False, verbose=0, callbacks=[watch])
    first, *later = watch.seconds
    is_one_pass = "OnePass" in tf_accum.explain(model)
    return {
        "first": first,
        "step": statistics.median(later),
        "peak": watch.peak,
        "one": is_one_pass,
    }


def in_own_process(cases: list[str], side: str, other: str) -> dict[str, Any]:
    """By its path, so that the release is the one in PYTHONPATH."""
    folder = other if side == OTHER else os.getcwd()
    environment = os.environ | {"PYTHONPATH": folder, "TF_CPU_ALLOCATOR_USE_BFC": "true"}
    command = [sys.executable, __file__, "--figures-of", json.dumps([cases, side != PLAIN])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def at_most(ratio: float, target: float) -> str:
    return f"{ratio:.2f} (at most {target:g}: {'met' if ratio <= target else 'MISSED'})"


def compare(cases: list[str], rounds: int, other: str) -> None:
    runs: dict[str, list[Any]] = {side: [] for side in [PLAIN, OURS, *[OTHER] * bool(other)]}
    for side in list(runs) * rounds:
        runs[side].append(in_own_process(cases, side, other))

    def median(side: str, case: str, figure: str) -> float:
        return statistics.median(run[case][figure] for run in runs[side])

    for case in cases:
        print(f"\n{case}, in {PIECES} micro-batches")
        for side in runs:
            first, step, peak = (median(side, case, each) for each in ("first", "step", "peak"))
            plan = (
                "" if side == PLAIN else "one pass" if median(side, case, "one") else "two passes"
            )
            print(
                f"  {side:<19}first {first:5.1f} s, step {1000 * step:5.0f} ms, "
                f"{peak / 2**20:6.1f} MiB  {plan}"
            )
        figure, target = ("first", START_TARGET) if case == NORMS else ("peak", PEAK_TARGET)
        ratio = median(OURS, case, figure) / median(PLAIN, case, figure)
        print(f"  {figure}, of plain Keras's: {at_most(ratio, target)}")
        if case.startswith("own") and STOCK in cases:
            ratio = median(OURS, case, "step") / median(OURS, STOCK, "step")
            print(f"  time, of Keras's own step split alike: {at_most(ratio, TIME_TARGET)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.whole_steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(CASES))
    parser.add_argument("--beside", default="", help="a checkout of another release")
    parser.add_argument("--figures-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.figures_of:
        names, splits = json.loads(options.figures_of)
        print(json.dumps({name: figures_of(name, splits) for name in names}), flush=True)
        os._exit(0)  # Freeing tf.data's iterators can take a minute.
    compare([options.only] if options.only else list(CASES), options.rounds, options.beside)
