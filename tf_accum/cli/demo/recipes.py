"""The demo's two ways to train: its batches, epochs and optimizer for each."""

import math
from typing import Any

import keras

from tf_accum.cli.demo.task import Task


class Split:
    """For `fit`: large batches, which tf_accum splits.

    Attributes:
        images, labels: One epoch. A small set is repeated, with shifts, and a large one is cut.
    """

    batch, memory_limit = 4096, "16MiB"

    def __init__(self, task: Task, epochs: int | None) -> None:
        copies = math.ceil(3 * self.batch / task.examples)
        count = min(task.examples * copies, 32 * self.batch)
        data = task.training_data(count, copies, max_shift=int(copies > 1))
        self.images, self.labels = next(data.as_numpy_iterator())
        self._batches = math.ceil(len(self.images) / self.batch)
        self.epochs = epochs or math.ceil(80 / self._batches)

    def __str__(self) -> str:
        return (
            f"{self.epochs} epochs, in batches of {self.batch:,} that are split to fit in "
            f"{self.memory_limit}"
        )

    def optimizer(self, **options: Any) -> keras.optimizers.Optimizer:
        return _adamw(self.epochs * self._batches, rate=0.02, warmup=8, beta_2=0.9, **options)


class Windows:
    """For a Trainer. Runs that users have stored resume with these numbers, so they must stay."""

    micro_batch, steps = 16, 4

    def __init__(self, task: Task, epochs: int | None) -> None:
        self.epochs = epochs or max(3, round(30_000 / task.examples))
        self.data = task.training_data(self.micro_batch, self.epochs)
        self._updates = math.ceil(task.examples * self.epochs / (self.micro_batch * self.steps))

    def __str__(self) -> str:
        return f"{self.epochs} epochs, {self.steps} micro-batches of {self.micro_batch} an update"

    def optimizer(self) -> keras.optimizers.Optimizer:
        return _adamw(self._updates, rate=0.006, warmup=30)


def _adamw(updates: int, rate: float, warmup: int, **options: Any) -> keras.optimizers.Optimizer:
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, updates, warmup_target=rate, warmup_steps=warmup
    )
    return keras.optimizers.AdamW(schedule, epsilon=1e-5, **options)
