"""The longest row that trains under one real memory cap, for plain Keras and for tf_accum.

python -m benchmarks.longest_row [--cap GIB] [--most TOKENS] [--plot FILE]

Each length runs in a process of its own, which the kernel kills past the cap. `benchmarks.capped`
makes its cgroup. tf_accum runs once by what the cap leaves, and once with a `memory_limit` that
grows in step with the length.
"""

import argparse
import json
import os
import sys
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from matplotlib.figure import Figure

import tf_accum
from benchmarks import capped
from benchmarks.long_rows import MIB, WORDS, for_classes, ids, step_of

layers = keras.layers
PLAIN, OURS, LINEAR = "plain Keras", "tf_accum", "tf_accum, 16 KiB a token"
COLOURS = {PLAIN: "tab:gray", OURS: "tab:blue", LINEAR: "tab:green"}
TARGET = 8


def decoder() -> keras.Model:
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(WORDS, 128)(tokens)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normed, normed, use_causal_mask=True)
        wide = layers.Dense(512, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(128)(wide))
    return for_classes(keras.Model(tokens, layers.Dense(WORDS)(x)))


def serve(name: str, length: int) -> None:
    """Trains two steps. The answer has the second's figures, or None if they were refused."""
    sys.stdin.readline()
    model, batch = decoder(), (ids(WORDS, 1, length), ids(WORDS, 1, length))
    if name != PLAIN:
        limit = 16 * MIB + (16 << 10) * length if name == LINEAR else None
        tf_accum.accumulate(model, memory_limit=limit)
    try:
        model.train_on_batch(*batch)
        seconds, step = step_of(model, batch)
    except tf.errors.ResourceExhaustedError:
        seconds = step = None
    print(json.dumps({"seconds": seconds, "step": step}), flush=True)


def curve(name: str, cap: int, most: int) -> dict[int, Any]:
    """The lengths double until one fails. Plain Keras's steps are short, so it tries more."""
    found, between = {}, (2, 3) if name == PLAIN else (2,)
    for length in (n << power for power in range(9, 30) for n in between if n << power <= most):
        with capped.child(cap, "benchmarks.longest_row", "--as", name, str(length)) as ask:
            figures = ask()
        if not (figures and figures["seconds"]):
            print(
                f"{name:<26}{length:>8,} tokens: {'refused' if figures else 'killed'}", flush=True
            )
            break
        found[length] = figures
        print(
            f"{name:<26}{length:>8,} tokens: {figures['seconds']:6.1f} s, the step "
            f"{figures['step'] / MIB:5.0f} MiB, the process {figures['peak']:5,} MiB",
            flush=True,
        )
    return found


def plot(curves: dict[str, dict[int, Any]], cap: int, path: str) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"One row of a small decoder, under a cap of {cap >> 30} GiB")
    left, right = figure.subplots(1, 2, sharex=True)
    for name, points in curves.items():
        style = {"color": COLOURS[name], "marker": "o"}
        left.plot(list(points), [x["step"] / MIB for x in points.values()], label=name, **style)
        right.plot(list(points), [x["peak"] for x in points.values()], **style)
    right.axhline(cap / MIB, color="tab:red", linestyle="--")
    left.set(xlabel="tokens", ylabel="the step's peak, MiB", ylim=0)
    right.set(xlabel="tokens", ylabel="the process's peak, MiB", ylim=0)
    left.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.longest_row")
    parser.add_argument("--cap", type=int, default=2)
    parser.add_argument("--most", type=int, default=32768)
    parser.add_argument("--plot", default="long-rows.png")
    parser.add_argument("--as", dest="child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        serve(options.child[0], int(options.child[1]))
        return
    with mock.patch.dict(os.environ, TF_CPU_ALLOCATOR_USE_BFC="true"):
        curves = {name: curve(name, options.cap << 30, options.most) for name in COLOURS}
    times = max(curves[OURS], default=0) / max(curves[PLAIN])
    print(f"{times:.0f} times as long (target {TARGET}: {'met' if times >= TARGET else 'MISSED'})")
    plot(curves, options.cap << 30, options.plot)


if __name__ == "__main__":
    main()
