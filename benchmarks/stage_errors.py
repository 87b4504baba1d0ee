"""How far one step in stages is from the whole batch's, for three of Keras's applications.

python -m benchmarks.stage_errors [--only MODEL] [--dtype DTYPE]

Rounding alone sets a floor, which is shown by plain Keras with its rows in another order.
"""

import argparse
import json
from typing import Any

import keras
import numpy as np

import tf_accum
from benchmarks import measure

MODELS = ("ResNet50", "MobileNetV3Large", "EfficientNetB0")
# Rows, and the images' side. TensorFlow's float64 convolutions are slow.
BATCHES = {"float32": (32, 224), "float64": (24, 64)}
MICRO_BATCH, CLASSES, TARGET = 8, 1000, 1e-3
Step = dict[str, np.ndarray]


class Outputs(keras.metrics.Metric):
    """Keeps those of a training step."""

    def __init__(self, rows: int) -> None:
        super().__init__(name="outputs")
        self.latest = self.add_variable([rows, CLASSES], "zeros")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self.latest.assign(y_pred)

    def result(self) -> Any:
        return keras.ops.mean(self.latest)


def flat(variables: Any) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in variables]).astype("float64")


def one_step(
    name: str, *, staged: bool = False, drops: bool = True, reordered: bool = False
) -> Step:
    rows, side = BATCHES[keras.config.floatx()]
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout) and not drops:
            layer.rate = 0.0
    outputs = Outputs(rows)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", metrics=[outputs])
    if staged:
        tf_accum.accumulate(model, micro_batch_size=MICRO_BATCH)
    random = np.random.default_rng(0)
    # Each image has its own contrast, so that no micro-batch has the batch's statistics.
    x = random.uniform(0, 255, [rows, side, side, 3]) * random.uniform(size=[rows, 1, 1, 3])
    y = random.integers(CLASSES, size=rows)
    order = random.permutation(rows) if reordered else np.arange(rows)
    averages = [each for each in model.non_trainable_weights if each.name.startswith("moving")]
    moved = {"gradients": model.trainable_weights, "moving averages": averages}
    before = {part: flat(variables) for part, variables in moved.items()}
    model.train_on_batch(x[order].astype(keras.config.floatx()), y[order])
    changes = {part: flat(variables) - before[part] for part, variables in moved.items()}
    return {"outputs": outputs.latest.numpy()[np.argsort(order)], **changes}


def errors(found: Step, right: Step) -> dict[str, float]:
    norm = np.linalg.norm
    return {part: float(norm(found[part] - right[part]) / norm(right[part])) for part in right}


def errors_of(name: str, dtype: str) -> dict[str, dict[str, float]]:
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    found = {"stages": errors(one_step(name, staged=True), one_step(name))}
    if max(found["stages"].values()) >= TARGET:
        # Another order would give each row other dropout masks.
        steps = (one_step(name, drops=False, reordered=each) for each in (True, False))
        found["plain, reordered"] = errors(*steps)
    return found


def show(name: str, dtype: str) -> None:
    found = measure.in_own_process("benchmarks.stage_errors", "--errors-of", name, dtype)
    print(f"\n{name} in {dtype}: relative errors (target: under {TARGET:g})")
    for contender, parts in found.items():
        print(
            f"  {contender:<18}" + ", ".join(f"{k} {x:.1e}" for k, x in parts.items()), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stage_errors")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--dtype", choices=list(BATCHES))
    parser.add_argument("--errors-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.errors_of:
        print(json.dumps(errors_of(*options.errors_of)))
    else:
        for model_name in [options.only] if options.only else MODELS:
            for dtype_name in [options.dtype] if options.dtype else BATCHES:
                show(model_name, dtype_name)
