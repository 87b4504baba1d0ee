"""`accumulate(model)` under a real memory cap, beside plain Keras and a sweep of sizes.

python -m benchmarks.auto [--rounds N] [--only NAME]
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import capped, measure, models, sized_models, two_towers
from tf_accum import memory

layers = keras.layers
CAP, TARGET, COPIES_TARGET = 2 << 30, 0.9, 4.4
LIMIT = "256MiB"
PLAIN, AUTO, LIMITED, COPIES = "plain", "auto", "limited", "copies"


def cnn() -> tuple[keras.Model, list[Any]]:
    model = models.activations(np.random.default_rng(0)).model
    model.compile("adamw", "sparse_categorical_crossentropy")
    return model, [(tf.random.normal([512, 64, 64, 3]), tf.zeros([512]))]


def transformer() -> tuple[keras.Model, list[Any]]:
    """The first batch fits whole."""
    tokens = keras.Input([None], dtype="int32")
    model = keras.Model(tokens, two_towers.text_tower(tokens))
    model.compile("adamw", "mse")
    shapes = [[128, length] for length in (32, 64, 96, 128, 192, 256, 384)]
    return model, [(tf.random.uniform(s, 0, 2000, tf.int32), tf.zeros([128, 64])) for s in shapes]


def towers() -> tuple[keras.Model, list[Any]]:
    model, batch = two_towers.model_and_batch(2048)
    return model, [batch]


def one_batch(name: str, rows: int) -> tuple[keras.Model, list[Any]]:
    model, batch = sized_models.compiled(name, rows)
    return model, [batch]


class Workload(NamedTuple):
    make: Callable[[], tuple[keras.Model, list[Any]]]
    sweep: tuple[int, ...]


WORKLOADS = {
    "MLP": Workload(functools.partial(one_batch, "MLP", 131072), tuple(2**n for n in range(8, 16))),
    "norms": Workload(functools.partial(one_batch, "CNN", 1536), (8, 16, 32, 64, 128, 256)),
    "LSTM": Workload(functools.partial(one_batch, "LSTM", 4096), (32, 64, 128, 256, 512, 1024)),
    "CNN": Workload(cnn, (4, 8, 16, 32, 64, 128, 256)),
    "transformer": Workload(transformer, (2, 4, 8, 16, 32, 64)),
    "towers": Workload(towers, (16, 32, 64, 128, 256, 512, 1024)),
}


def serve(workload: str, name: str) -> None:
    """Runs an epoch for each line that it is sent."""
    model, batches = WORKLOADS[workload].make()
    options = {AUTO: {}, LIMITED: {"memory_limit": LIMIT}}.get(name)
    if name != PLAIN:
        tf_accum.accumulate(
            model, **({"micro_batch_size": int(name)} if options is None else options)
        )

    def epoch() -> None:
        for batch in batches:
            model.train_on_batch(*batch)

    for _ in sys.stdin:
        if name == LIMITED:
            memory.give_back()
        before, start = measure.resident_mib(), time.perf_counter()
        added = measure.peak_mib_during(epoch) - before
        seconds, explained = time.perf_counter() - start, tf_accum.explain(model)
        print(json.dumps({"seconds": seconds, "added": added, "explained": explained}), flush=True)


def _child(workload: str, name: str) -> Any:
    return capped.child(CAP, "benchmarks.auto", "--only", workload, "--as", name)


def compare(workload: str, rounds: int) -> None:
    """Each contender has a process and a cap of its own, and they take turns."""
    print(f"\n{workload}, under a cap of {CAP >> 20} MiB")
    with contextlib.ExitStack() as stack:
        names = PLAIN, AUTO, *map(str, WORKLOADS[workload].sweep)
        children, epochs = {}, {}
        for name in names:
            children[name] = stack.enter_context(_child(workload, name))
            epochs[name] = [children[name]()]
        for _ in range(rounds):
            for name, ask in children.items():
                epochs[name].append(epochs[name][-1] and ask())
    seconds = {}
    for name, (first, *later) in epochs.items():
        if not all(later):
            print(f"  {name:<6} killed")
            continue
        seconds[name] = statistics.median(each["seconds"] for each in later)
        times = f"first epoch {first['seconds']:5.1f} s, then {seconds[name]:5.2f} s"
        print(f"  {name:<6} {times}; peak {later[-1]['peak']} MiB")
    if AUTO in seconds:
        print(epochs[AUTO][-1]["explained"])
        best = min(value for name, value in seconds.items() if name != AUTO)
        print(f"Of the best size's throughput: {measure.verdict(best / seconds[AUTO], TARGET)}")


def limited(workload: str) -> None:
    """The resident size shows a step's memory only if the allocator gives memory back."""
    with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS="0"), _child(workload, LIMITED) as ask:
        found = ask() and ask()
    added = f"a later epoch adds {found['added']:.0f} MiB" if found else "killed"
    print(f"{workload}, with a memory_limit of {LIMIT}: {added}", flush=True)


def copies(name: str) -> float:
    """The allocator's peak with AdamW on 48 equal layers, in copies of the parameters."""
    stack = [layers.Dense(1024, "relu") for _ in range(48)]
    model, x = keras.Sequential([keras.Input([1024]), *stack]), np.ones([16, 1024], "float32")
    model.compile("adamw", "mse")
    if name != PLAIN:
        tf_accum.accumulate(model, **({} if name == AUTO else {"micro_batch_size": int(name)}))
    model.train_on_batch(x, x)
    tf.config.experimental.reset_memory_stats("CPU:0")
    for _ in range(5):
        model.train_on_batch(x, x)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] / (4 * model.count_params())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=[*WORKLOADS, LIMITED, COPIES])
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender and options.only == COPIES:
        print(copies(options.contender))
    elif options.contender:
        serve(options.only, options.contender)
    else:
        for workload in WORKLOADS:
            if options.only in (None, workload):
                compare(workload, options.rounds)
            if options.only in (None, LIMITED):
                limited(workload)
        if options.only in (None, COPIES):
            os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The plain one does not count.
            print(f"\nCopies of the parameters at the peak (target: at most {COPIES_TARGET})")
            for name in (PLAIN, AUTO, "4"):
                found = measure.in_own_process("benchmarks.auto", "--only", COPIES, "--as", name)
                print(f"  {name:<6} {found:.2f}", flush=True)


if __name__ == "__main__":
    main()
