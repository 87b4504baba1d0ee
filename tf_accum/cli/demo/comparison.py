"""Follows the first updates of the large batch, of tf_accum, and of Keras's own accumulation."""

import dataclasses
from typing import Any

import keras
import numpy as np

import tf_accum
from tf_accum.cli.demo.recipes import Split
from tf_accum.cli.demo.task import LOSS, Task

LARGE, OURS, BUILT_IN = "one large batch", "tf_accum", "Keras's gradient_accumulation_steps"
_UPDATES = 10
_PIECES = 128


@dataclasses.dataclass
class Run:
    """The test loss and the weights after each update."""

    losses: list[float] = dataclasses.field(default_factory=list)
    weights: list[np.ndarray] = dataclasses.field(default_factory=list)

    def distance(self, other: "Run") -> float:
        return float(np.abs(np.array(self.weights) - np.array(other.weights)).max())


def compare(task: Task, recipe: Split) -> dict[str, Run]:
    images, labels, batch = recipe.images, recipe.labels, recipe.batch
    probe = next(iter(task.test_data()))
    runs = {name: Run() for name in (LARGE, OURS, BUILT_IN)}
    for name, run in runs.items():
        model = task.model()
        built_in = {"gradient_accumulation_steps": _PIECES} if name == BUILT_IN else {}
        model.compile(recipe.optimizer(**built_in), LOSS)
        if name == OURS:
            tf_accum.accumulate(model, memory_limit=recipe.memory_limit)
        for update in range(_UPDATES):
            rows = np.arange(update * batch, (update + 1) * batch) % len(images)
            for part in np.split(rows, _PIECES if name == BUILT_IN else 1):
                model.train_on_batch(images[part], labels[part])
            run.losses.append(float(model.test_on_batch(*probe)))
            run.weights.append(flat_weights(model))
    return runs


def flat_weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


def plot(runs: dict[str, Run], logs: list[dict[str, float]], batch: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    styles: dict[str, dict[str, Any]] = {
        LARGE: {"color": "0.75", "linewidth": 5},
        OURS: {"color": "tab:blue"},
        BUILT_IN: {"color": "tab:red", "linestyle": "--"},
    }
    for name, run in runs.items():
        left.plot(range(1, len(run.losses) + 1), run.losses, label=name, **styles[name])
    left.set(
        title="The same warm-up, which Keras's runs too fast", xlabel="update", ylabel="test loss"
    )
    left.legend(loc="lower left", fontsize="small")
    known = [entry for entry in logs if "noise_scale" in entry]
    right.plot([entry["update"] for entry in known], [entry["noise_scale"] for entry in known])
    right.axhline(batch, color="0.5", linestyle=":", label="the batch in use")
    right.set(title="Gradient noise scale", xlabel="update", ylabel="images")
    right.legend()
    figure.savefig(path, dpi=110)
