"""`accumulate(model)` under a real memory cap, beside plain Keras and a sweep of sizes.

python -m benchmarks.auto [--rounds N] [--only NAME]
"""

import argparse
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from benchmarks import capped, measure, split, two_towers

layers = keras.layers
CAP, TARGET, COPIES_TARGET = 2 << 30, 0.85, 4.4
PLAIN, AUTO, COPIES = "plain", "auto", "copies"


def cnn() -> tuple[keras.Model, list[Any]]:
    model = split.activations(np.random.default_rng(0)).model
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


class Workload(NamedTuple):
    make: Callable[[], tuple[keras.Model, list[Any]]]
    sweep: tuple[int, ...]


WORKLOADS = {
    "CNN": Workload(cnn, (4, 8, 16, 32, 64, 128, 256)),
    "transformer": Workload(transformer, (2, 4, 8, 16, 32, 64)),
    "towers": Workload(towers, (16, 32, 64, 128, 256, 512, 1024)),
}


def _contender(workload: str, name: str) -> tuple[keras.Model, Callable[[], None]]:
    model, batches = WORKLOADS[workload].make()
    if name != PLAIN:
        tf_accum.accumulate(model, **({} if name == AUTO else {"micro_batch_size": int(name)}))

    def epoch() -> None:
        for batch in batches:
            model.train_on_batch(*batch)

    return model, epoch


def alone(workload: str, name: str) -> dict[str, Any]:
    """Two epochs, in a process of its own."""
    model, epoch = _contender(workload, name)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        epoch()
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds, "explained": tf_accum.explain(model)}


def in_turns(workload: str, names: list[str], rounds: int) -> dict[str, Any]:
    """The automatic size is chosen first, and then all take turns, so that noise falls on all."""
    made = {name: _contender(workload, name) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds + 1):
        for name, (_, epoch) in made.items():
            start = time.perf_counter()
            epoch()
            samples[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each[1:]) for name, each in samples.items()}
    return {"seconds": seconds, "explained": tf_accum.explain(made[AUTO][0])}


def compare(workload: str, rounds: int) -> None:
    def child(cap: int, *arguments: str) -> Any:
        return capped.run(cap, "benchmarks.auto", "--only", workload, *arguments)

    print(f"\n{workload}, under a cap of {CAP >> 20} MiB")
    survivors = []
    for name in (PLAIN, AUTO, *map(str, WORKLOADS[workload].sweep)):
        found = child(CAP, "--alone", name)
        if found is None:
            print(f"  {name:<6} killed", flush=True)
            continue
        first, later = found["seconds"]
        print(f"  {name:<6} {first:6.1f} s, then {later:5.1f} s; peak {found['peak']:.0f} MiB")
        if name == AUTO:
            print(re.sub("(?m)^", " " * 9, found["explained"]), flush=True)
        elif name != PLAIN:
            survivors.append((later, name))
    names = [AUTO, *(name for _, name in sorted(survivors)[:3])]
    found = child(CAP, "--in-turns", *names, "--rounds", str(rounds))
    if found is None:
        raise SystemExit("The contenders do not fit under the cap together.")
    seconds = found["seconds"]
    measure.show_times(f"An epoch of {workload}, in turns", seconds)
    print(found["explained"])
    best = min(seconds[name] for name in names[1:])
    print(f"  of the best size's throughput: {measure.verdict(best / seconds[AUTO], TARGET)}")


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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*WORKLOADS, COPIES])
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    parser.add_argument("--in-turns", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        is_copies = options.only == COPIES
        print(
            json.dumps(copies(options.alone) if is_copies else alone(options.only, options.alone))
        )
    elif options.in_turns:
        print(json.dumps(in_turns(options.only, options.in_turns, options.rounds)))
    else:
        for workload in WORKLOADS:
            if options.only in (None, workload):
                compare(workload, options.rounds)
        if options.only in (None, COPIES):
            os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The plain one does not count.
            print(f"\nCopies of the parameters at the peak (target: at most {COPIES_TARGET})")
            for name in (PLAIN, AUTO, "4"):
                found = measure.in_own_process("benchmarks.auto", "--only", COPIES, "--alone", name)
                print(f"  {name:<6} {found:.2f}", flush=True)


if __name__ == "__main__":
    main()
