"""Rows that do not fit even one at a time, beside plain Keras's step in the same process.

python -m benchmarks.long_rows [--rounds N] [--only NAME] [--explain]

The language models need KerasHub, and distilgpt2 is downloaded from Hugging Face. That one's target
is its `memory_limit`. The others get a limit a little above theirs. Memory is the
peak of TensorFlow's allocator in one step, above what it held before.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import keras
import numpy as np
import psutil
import tensorflow as tf

import tf_accum
from benchmarks import two_towers
from benchmarks.whole_steps import at_most

layers = keras.layers
TOKENS, WORDS, MIB = 4096, 8000, 1 << 20
# A plan fills three quarters of its limit, so a limit of just the target would ask for less.
SLACK = 1.2
TOWERS = "two towers"
_random = np.random.default_rng(0)


class Workload(NamedTuple):
    """`make` returns a compiled model and a batch. `peak` is a part of plain Keras's, or bytes."""

    make: Callable[[], tuple[Any, tuple[Any, ...]]]
    peak: float
    time: float


def ids(below: int, rows: int = 1, length: int = TOKENS) -> np.ndarray:
    return _random.integers(1, below, [rows, length], "int32")


def for_classes(model: keras.Model, **options: Any) -> keras.Model:
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def head() -> tuple[Any, tuple[Any, ...]]:
    model = keras.Sequential([keras.Input([TOKENS, 128]), layers.Dense(32000)])
    x = _random.normal(size=[1, TOKENS, 128]).astype("float32")
    return for_classes(model, metrics=["accuracy"]), (x, ids(32000))


def residual_blocks() -> tuple[Any, tuple[Any, ...]]:
    """Convolutions, because dense blocks would be tiled along their tokens and not recomputed."""
    x = images = keras.Input([128, 128, 64])
    for _ in range(32):
        inner = layers.Dropout(0.1)(layers.Conv2D(64, 3, padding="same", activation="relu")(x))
        x = x + 0.1 * layers.Conv2D(64, 3, padding="same")(inner)
    model = keras.Model(images, x)
    model.compile("adamw", "mse")
    return model, tuple(_random.normal(size=[2, 1, 128, 128, 64]).astype("float32"))


def language_model(family: str, **sizes: Any) -> Callable[[], tuple[Any, tuple[Any, ...]]]:
    def make() -> tuple[Any, tuple[Any, ...]]:
        from keras_hub import models

        shared = {"num_layers": 4, "hidden_dim": 128, "intermediate_dim": 512}
        backbone = getattr(models, f"{family}Backbone")(WORDS, **shared, **sizes)
        model = getattr(models, f"{family}CausalLM")(backbone, None)
        x = {"token_ids": ids(WORDS), "padding_mask": np.ones([1, TOKENS], "int32")}
        return for_classes(model, weighted_metrics=["accuracy"]), (x, ids(WORDS))

    return make


def distilgpt2() -> tuple[Any, tuple[Any, ...]]:
    """On the language reference that comes with Python."""
    from keras_hub import models

    model = models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    batch = model.preprocessor([topics["execmodel"], topics["types"]], sequence_length=1024)
    model.preprocessor = None
    model.backbone.enable_lora(rank=4)
    return for_classes(model, weighted_metrics=["accuracy"]), batch


_HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
WORKLOADS = {
    "head": Workload(head, 0.04, 1.2),
    "residual blocks": Workload(residual_blocks, 0.2, 1.35),
    "GPT-2": Workload(language_model("GPT2", num_heads=4, max_sequence_length=TOKENS), 0.08, 1.5),
    "Llama": Workload(language_model("Llama", **_HEADS), 0.08, 1.5),
    "Gemma": Workload(language_model("Gemma", **_HEADS, head_dim=32), 0.08, 1.5),
    "distilgpt2": Workload(distilgpt2, 384 * MIB, 1.5),
}


def step_of(model: keras.Model, batch: tuple[Any, ...]) -> tuple[float, int]:
    """Its seconds and its peak."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    held, start = tf.config.experimental.get_memory_info("CPU:0")["current"], time.perf_counter()
    model.train_on_batch(*batch)
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - held
    return time.perf_counter() - start, peak


def compare(name: str, workload: Workload, rounds: int, explains: bool) -> None:
    (plain, batch), (ours, _) = workload.make(), workload.make()
    firsts = [step_of(plain, batch)[0]]
    target = workload.peak if workload.peak > 1 else workload.peak * step_of(plain, batch)[1]
    limit = target if workload.peak > 1 else target * SLACK
    tf_accum.accumulate(ours, memory_limit=int(limit))
    firsts.append(step_of(ours, batch)[0])
    for _ in range(2):  # The sizer measures these itself, which resets the allocator's peak.
        step_of(ours, batch)
    before = psutil.Process().io_counters().write_chars
    runs = [[step_of(model, batch) for model in (plain, ours)] for _ in range(rounds)]
    shelved = (psutil.Process().io_counters().write_chars - before) / rounds
    seconds, peaks = (
        [statistics.median(x[side][i] for x in runs) for side in (0, 1)] for i in (0, 1)
    )
    print(f"\n{name}, with a memory_limit of {limit / MIB:.0f} MiB")
    for side, title in enumerate(["plain Keras", "tf_accum"]):
        figures = f"step {seconds[side]:6.2f} s, {peaks[side] / MIB:6.0f} MiB"
        print(f"  {title:<13}first {firsts[side]:5.1f} s, {figures}")
    print(
        f"  peak, of plain Keras's: {peaks[1] / peaks[0]:.3f}; "
        f"of the target: {at_most(peaks[1] / target, 1)}"
    )
    print(f"  time, of plain Keras's: {at_most(seconds[1] / seconds[0], workload.time)}")
    print(f"  written to the shelf in a step: {shelved / MIB:.0f} MiB")
    print(tf_accum.explain(ours) if explains else "", flush=True)


def towers(rounds: int) -> None:
    """Plain Keras would take over 12 GiB, so it has no peer."""

    def both_ways(_: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
        images, texts = tf.unstack(tf.math.l2_normalize(pairs, -1), axis=1)
        logits, labels = (
            tf.matmul(10 * images, texts, transpose_b=True),
            tf.range(tf.shape(pairs)[0]),
        )
        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        return entropy(labels, logits) + entropy(labels, tf.transpose(logits))

    print(f"\n{TOWERS}, on a batch of 16,384 in micro-batches of {two_towers.MICRO_BATCH}")
    for loss, limit in (two_towers.info_nce, None), (both_ways, "384MiB"):
        model, batch = two_towers.model_and_batch(16384)
        model.compile("adamw", loss)
        tf_accum.accumulate(model, micro_batch_size=two_towers.MICRO_BATCH, memory_limit=limit)
        runs = [step_of(model, batch) for _ in range(rounds + 1)][1:]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        figures = f"step {seconds:.1f} s, {at_most(peak / MIB, 300)} MiB"
        print(f"  {loss.__name__:<10} with a memory_limit of {limit}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.long_rows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*WORKLOADS, TOWERS])
    parser.add_argument("--explain", action="store_true")
    options = parser.parse_args()
    if options.only and os.environ.get("TF_CPU_ALLOCATOR_USE_BFC"):
        if options.only == TOWERS:
            towers(options.rounds)
        else:
            compare(options.only, WORKLOADS[options.only], options.rounds, options.explain)
        os._exit(0)  # Freeing the graphs can take a minute.
    for each in [options.only] if options.only else [*WORKLOADS, TOWERS]:
        command = [sys.executable, "-m", "benchmarks.long_rows", *sys.argv[1:], "--only", each]
        subprocess.run(command, env=os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}, check=True)
