"""Split mode's `fit`, beside the whole batch at once and Keras's gradient_accumulation_steps.

python -m benchmarks.split [--rounds N] [--only NAME] [--no-memory] [--plot FILE]
"""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

import tf_accum
from benchmarks import fit, measure, models

PIECES = 16
MEMORY_TARGET = 0.15
WHOLE, KERAS, OURS = SIDES = "the whole batch", "Keras's built-in", "tf_accum"
XLA = " under XLA"


class Case(NamedTuple):
    """Each side runs in a graph and under XLA, and its faster way counts.

    Attributes:
        targets: Ratios over the peers.
        options: For `accumulate`.
        needs_xla: Whether only XLA counts for tf_accum.
    """

    make: Callable[[np.random.Generator], models.Workload]
    targets: Mapping[str, float]
    options: Mapping[str, Any] | None = None
    needs_xla: bool = False


CASES = {
    "convolutions": Case(models.activations, {}),
    "transformer": Case(functools.partial(models.text, is_padded=False), {KERAS: 1.1, WHOLE: 0.85}),
    "LoRA": Case(models.transformer, {KERAS: 1.1, WHOLE: 0.85}),
    "padded transformer": Case(
        functools.partial(models.text, is_padded=True), {KERAS: 2.5}, {"trim_padding": True}
    ),
    "MLP": Case(models.mlp, {KERAS: 3}),
    "recommender, SGD": Case(
        functools.partial(models.one_table, optimizer=keras.optimizers.SGD),
        {KERAS: 6},
        needs_xla=True,
    ),
    "recommender, Adagrad": Case(
        functools.partial(models.one_table, optimizer=keras.optimizers.Adagrad),
        {KERAS: 10},
        {"merge_rows": True},
    ),
}
_RATIOS: dict[str, dict[str, float]] = {}


def contender(case: str, name: str) -> tuple[Callable[[], Any], np.ndarray]:
    """Returns a function that fits one epoch, and its inputs."""
    random, side = np.random.default_rng(0), name.removesuffix(XLA)
    model, make, inputs, micro_batch = CASES[case].make(random)
    built_in = {"gradient_accumulation_steps": PIECES} if side == KERAS else {}
    model.compile(make(**built_in), "sparse_categorical_crossentropy", jit_compile=name != side)
    if side == OURS:
        tf_accum.accumulate(model, micro_batch_size=micro_batch, **CASES[case].options or {})
    data = models.dataset(inputs, random, micro_batch * (1 if side == KERAS else PIECES))
    return lambda: model.fit(data, shuffle=False, verbose=0), inputs


def compare(case: str, rounds: int) -> list[str]:
    made = {side + way: contender(case, side + way) for side in SIDES for way in ("", XLA)}
    seconds = measure.median_seconds({name: run for name, (run, _) in made.items()}, rounds)
    inputs = made[OURS][1]
    tokens = f", {np.count_nonzero(inputs) / inputs.size:.0%} tokens" * case.startswith("padded")
    print(f"\n{case}, {PIECES} micro-batches{tokens}")
    for name, value in seconds.items():
        print(f"  {name:<28}{len(inputs) / value:9.0f} examples/s")
    best = {side: min(seconds[side], seconds[side + XLA]) for side in SIDES}
    ours = seconds[OURS + XLA] if CASES[case].needs_xla else best[OURS]
    _RATIOS[case] = {peer: best[peer] / ours for peer in (KERAS, WHOLE)}
    for peer, ratio in _RATIOS[case].items():
        target = CASES[case].targets.get(peer)
        print(f"  over {peer}: {measure.verdict(ratio, target) if target else f'{ratio:.2f}x'}")
    sys.stdout.flush()
    if case != "convolutions":
        return []
    print(f"  target: a peak of at most {MEMORY_TARGET} of the whole batch's")
    return [WHOLE, OURS]


def peak_mib(case: str, name: str) -> float:
    return fit.peak_mib_of(lambda: contender(case, name)[0])


def plot(ratios: Mapping[str, Mapping[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(ratios))
    for shift, peer in ((-0.2, KERAS), (0.2, WHOLE)):
        values = np.array([each[peer] for each in ratios.values()])
        bars = axes.barh(places + shift, values - 1, 0.38, left=1, label=f"over {peer}")
        axes.bar_label(bars, [f"{value:.2g}\N{MULTIPLICATION SIGN}" for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(places, list(ratios))
    axes.set(xlabel="The speed of fit with tf_accum, in times the peer's")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--plot", help="where to save a picture of the ratios")
    measure.time_and_memory("benchmarks.split", CASES, 3, compare, peak_mib, [parser])
    if path := parser.parse_known_args()[0].plot:
        plot(_RATIOS, path)
