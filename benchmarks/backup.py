"""What `BackupAndRestore` costs on the demo's model, and how long resuming takes.

python -m benchmarks.backup [--rounds N]
"""

import argparse
import contextlib
import functools
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from tf_accum.cli.demo.recipes import Split
from tf_accum.cli.demo.task import LOSS, Task

EVERY, MOST_COST = 100, 1.05
# For resuming: an epoch of this many small batches, and how far into it the run is killed.
BATCHES, ROWS, PLACES = 20_000, 8, (10, 10_000, 19_990)


class Stop(Exception):
    pass


def stopping_at(batch: int) -> keras.callbacks.Callback:
    def stop(number: int, logs: Any) -> None:
        if number >= batch:
            raise Stop

    return keras.callbacks.LambdaCallback(on_train_batch_begin=stop)


def compiled(task: Task, recipe: Split) -> keras.Model:
    model = task.model()
    model.compile(recipe.optimizer(), LOSS, metrics=["accuracy"])
    return tf_accum.accumulate(model, memory_limit=recipe.memory_limit)


def saving(task: Task, recipe: Split, folder: Path, batch: int, steps: int, rounds: int) -> None:
    """From the call of `fit` to its epoch's end, and so with the first batch's save too.

    After that, both wait for tf.data's autotuning thread, which may take as long again.
    """
    rows = np.arange(batch * steps) % len(recipe.images)
    x, y = recipe.images[rows], recipe.labels[rows]
    backup = tf_accum.BackupAndRestore(folder / "saving", EVERY)

    def fit(model: keras.Model, *callbacks: Any) -> float:
        times = [time.perf_counter()]
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: times.append(time.perf_counter())
        )
        model.fit(x, y, batch_size=batch, callbacks=[*callbacks, clock], verbose=0)
        return times[1] - times[0]

    plain, backed_up = compiled(task, recipe), compiled(task, recipe)
    samples = [[fit(plain), fit(backed_up, backup)] for _ in range(1 + rounds)]
    without, with_backup = np.median(samples[1:], axis=0)  # The first round traces.
    ratio, step = with_backup / without, without / steps
    print(
        f"  batches of {batch:>5,}, {1000 * step:6.1f} ms each: {ratio:.3f} of the time without "
        f"it ({'met' if ratio <= MOST_COST else 'missed'}: at most {MOST_COST})",
        flush=True,
    )


def resuming(task: Task, recipe: Split, folder: Path, name: str, rounds: int) -> None:
    """From the call of `fit` until its first new batch begins."""
    rows = np.arange(BATCHES * ROWS) % len(recipe.images)
    x, y = recipe.images[rows], recipe.labels[rows]

    def fit(backup_dir: Path, until: int, save_freq: int) -> float:
        data: dict[str, Any] = dict(x=x, y=y, batch_size=ROWS)
        if name == "read_dataset":
            examples = tf.data.Dataset.from_tensor_slices((x, y))
            batches = tf_accum.read_dataset(examples, batch_size=ROWS, is_training=True)
            data = dict(x=batches, shuffle=False)
        callbacks = [tf_accum.BackupAndRestore(backup_dir, save_freq), stopping_at(until)]
        model, start = compiled(task, recipe), time.perf_counter()
        with contextlib.suppress(Stop):
            model.fit(**data, callbacks=callbacks, verbose=0)
        return time.perf_counter() - start

    contenders: dict[int, Callable[[], float]] = {}
    for place in PLACES:
        fit(folder / name, place, 10)
        own = shutil.copytree(folder / name, folder / f"{name}-{place}")
        contenders[place] = functools.partial(fit, own, 0, 10)
    samples = [[run() for run in contenders.values()] for _ in range(rounds)]
    seconds = np.median(samples, axis=0)
    times = ", ".join(f"{s:.2f} s after {p:,}" for p, s in zip(PLACES, seconds, strict=True))
    print(
        f"  {name}: {times}; the last takes {seconds[-1] / seconds[0]:.2f} of the first", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        task = Task(argparse.Namespace(idx_folder=None, dataset="uci_digits", data_dir=folder))
        recipe = Split(task, None)
        print(f"Saving every {EVERY} steps")
        for batch, steps in (recipe.batch, 200), (256, 1000), (32, 2000):
            saving(task, recipe, Path(folder), batch, steps, rounds)
        print(f"Resuming within an epoch of {BATCHES:,} batches")
        for name in "arrays", "read_dataset":
            resuming(task, recipe, Path(folder), name, rounds)


if __name__ == "__main__":
    main()
