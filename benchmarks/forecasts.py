"""What predicting a size costs, and how near the prediction is, beside plain Keras.

python -m benchmarks.forecasts [--rounds N] [--only peaks|first|compilations|speed] [--xla]
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import measure, models
from benchmarks.sized_models import MODELS, compiled
from tf_accum import memory

MODULE = "benchmarks.forecasts"
PLAIN, FITS, SPLIT = "plain", "fits", "split"
# Less than each model's whole batch needs.
LIMIT = "200MiB"
SHORT_ROWS, SHORT_STEPS = 32, 1000


def prepared(name: str, way: str, xla: bool) -> tuple[keras.Model, Any]:
    model, batch = compiled(name, jit_compile=xla)
    if way != PLAIN:
        tf_accum.accumulate(model, memory_limit=LIMIT if way == SPLIT else None)
    return model, tuple(map(tf.constant, batch))


def one_process(name: str, way: str, xla: bool) -> dict[str, Any]:
    """The first step's seconds, and later steps' peak by the allocator's count."""
    model, batch = prepared(name, way, xla)
    start = time.perf_counter()
    model.train_on_batch(*batch)
    found = {"first": time.perf_counter() - start}
    peaks = []
    for _ in range(5 if os.environ.get("TF_CPU_ALLOCATOR_USE_BFC") == "true" else 0):
        tf.config.experimental.reset_memory_stats("CPU:0")
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        model.train_on_batch(*batch)
        peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before)
    return found | {"peak": statistics.median(peaks or [0]), "explained": tf_accum.explain(model)}


def in_process(name: str, way: str, xla: bool) -> dict[str, Any]:
    return measure.in_own_process(MODULE, "--model", name, "--way", way, *["--xla"] * xla)


def plan_in(explained: str) -> str:
    size = re.search(r"micro-batches of ([\d,]*\d)", explained)
    kind = "stages" if "Stages" in explained else "one pass" if size else "whole"
    return f"{kind} at {size[1]}" if size else kind


def peaks(xla: bool) -> None:
    print("\nPredicted over measured peak (target: 0.9 to 1.3)")
    with mock.patch.dict(os.environ, TF_CPU_ALLOCATOR_USE_BFC="true"):  # It counts every tensor.
        for name in MODELS:
            for way in (FITS, SPLIT):
                found = in_process(name, way, xla)
                amount = re.search(r"Peak: \D*(.*?B)", found["explained"])
                assert amount, found["explained"]
                predicted = memory.checked_limit(amount[1])
                print(
                    f"  {name:<12}{plan_in(found['explained']):<18}{predicted / found['peak']:.2f}"
                    f" of {found['peak'] / 2**20:.0f} MiB",
                    flush=True,
                )


def first_steps(rounds: int, xla: bool) -> None:
    print("\nFirst step, over plain Keras's (targets: whole 1.3, one pass 2.5, stages 3)")
    for name in MODELS:
        runs = [{x: in_process(name, x, xla) for x in (PLAIN, FITS, SPLIT)} for _ in range(rounds)]
        plain, fits, split = (statistics.median(x[way]["first"] for x in runs) for way in runs[0])
        print(
            f"  {name:<12}plain {plain:.2f} s; whole {fits / plain:.2f}x; "
            f"{plan_in(runs[0][SPLIT]['explained'])} {split / plain:.2f}x",
            flush=True,
        )


def compilations() -> None:
    print("\nXLA compilations (targets: whole 1, one pass at most 3)")
    for name in MODELS:
        for way in (FITS, SPLIT):
            with tempfile.TemporaryDirectory() as folder:
                with mock.patch.dict(os.environ, XLA_FLAGS=f"--xla_dump_to={folder}"):
                    explained = in_process(name, way, xla=True)["explained"]
                count = len(list(Path(folder).glob("*.before_optimizations.txt")))
            print(f"  {name:<12}{plan_in(explained):<18}{count}", flush=True)


def speed(rounds: int, xla: bool) -> None:
    print("\nA batch that fits, of plain Keras's speed (target: 0.95)")
    cases: dict[str, Any] = {name: (name, None, 3, 1) for name in MODELS}
    cases |= {f"short, {n} an execution": (None, SHORT_ROWS, SHORT_STEPS, n) for n in (1, 50)}
    for title, (name, rows, steps, per_execution) in cases.items():
        fits = {}
        for way in (PLAIN, FITS):
            options = {"jit_compile": xla, "steps_per_execution": per_execution}
            model, batch = compiled(name, rows, **options) if name else _small(rows, **options)
            model = model if way == PLAIN else tf_accum.accumulate(model)
            data = tf.data.Dataset.from_tensors(batch).repeat(steps)
            fits[way] = _fit(model, models.without_autotuning(data))
        seconds = measure.median_seconds(fits, rounds)
        print(
            f"  {title:<26}{1000 * seconds[PLAIN] / steps:7.2f} ms a step; "
            f"{seconds[PLAIN] / seconds[FITS]:.2f}x",
            flush=True,
        )


def _fit(model: keras.Model, data: tf.data.Dataset) -> Any:
    return lambda: model.fit(data, shuffle=False, verbose=0)


def _small(rows: int, **options: Any) -> tuple[keras.Model, Any]:
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input([16]), dense(32, "relu"), dense(10, "softmax")])
    model.compile("adamw", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model, (np.ones([rows, 16], "float32"), np.arange(rows) % 10)


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {MODULE}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["peaks", "first", "compilations", "speed"])
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        print(json.dumps(one_process(options.model, options.way, options.xla)))
        return
    sections = {
        "peaks": lambda: peaks(options.xla),
        "first": lambda: first_steps(options.rounds, options.xla),
        "compilations": compilations,
        "speed": lambda: speed(options.rounds, options.xla),
    }
    for name, run in sections.items():
        if options.only in (None, name):
            run()


if __name__ == "__main__":
    main()
