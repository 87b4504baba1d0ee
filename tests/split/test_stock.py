"""Every loss, metric and optimizer that the installed Keras has, against plain Keras."""

import inspect

import keras
import numpy as np
import pytest

from tests.split.comparing import Diary, assert_same_logs, gauged, most_rows, pair
from tests.support import assert_same_weights, fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tf_accum.InexactWarning")]
ROWS, CLASSES = 12, 4

LABELS = np.random.default_rng(0).integers(CLASSES, size=ROWS)
# For the arguments that have no default.
ARGUMENTS = {
    **dict.fromkeys(["recall", "precision", "specificity", "sensitivity"], lambda: 0.5),
    "num_classes": lambda: CLASSES,
    "target_class_ids": lambda: [0, 1],
    "fn": lambda: keras.losses.huber,
    "inner_optimizer": keras.optimizers.Adam,
    "optimizer_map": lambda: keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(), {".*bias": keras.optimizers.Adagrad()}
    ),
}


def each_class(module, base, *left_out):
    found = [each for each in vars(module).values() if isinstance(each, type)]
    found = [each for each in found if issubclass(each, base) and each not in (base, *left_out)]
    return pytest.mark.parametrize("kind", found, ids=lambda kind: kind.__name__)


def make(kind):
    parameters = inspect.signature(kind).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    return kind(name="stock", **{name: ARGUMENTS[name]() for name in needed})


def data_for(name):
    if name == "CTC":
        labels = np.random.default_rng(0).integers(1, CLASSES, [ROWS, 2])
        return np.random.default_rng(0).normal(size=[ROWS, 6, 3]).astype("float32"), labels
    x = np.random.default_rng(0).normal(size=[ROWS, 3]).astype("float32")
    takes_labels = name.startswith(("Sparse", "Circle", "CategoricalGeneralized"))
    return x, LABELS if takes_labels else np.eye(CLASSES, dtype="float32")[LABELS]


def assert_alike(name, **options):
    data, dense = data_for(name), keras.layers.Dense
    shape = data[0].shape[1:]
    twins = pair(
        lambda: gauged(dense(5, "tanh"), dense(CLASSES, "softmax"), shape=shape), **options
    )
    # Built within a graph, ScheduleFreeAdamW loses its copy of the weights under plain Keras.
    twins[1].optimizer.build(twins[1].trainable_weights)
    diaries = Diary(), Diary()
    for model, diary in zip(twins, diaries, strict=True):
        fit(model, data, ROWS, epochs=2, callbacks=[diary])
    assert most_rows(twins[0]) == 4
    assert_same_weights(*twins, 1e-4)
    assert_same_logs(diaries[0].entries, diaries[1].entries, 1e-4)


@each_class(keras.losses, keras.losses.Loss)
def test_a_loss(kind):
    # A percentage of a target of 0 is huge.
    rate = 1e-9 if "Percentage" in kind.__name__ else 0.01
    assert_alike(kind.__name__, loss=make(kind), optimizer=lambda: keras.optimizers.SGD(rate))


# Those two take one tensor, so `compile` cannot be given them.
@each_class(keras.metrics, keras.metrics.Metric, keras.metrics.Mean, keras.metrics.Sum)
def test_a_metric(kind):
    loss = "sparse_" * kind.__name__.startswith("Sparse") + "categorical_crossentropy"
    assert_alike(kind.__name__, loss=loss, compiling=lambda: {"metrics": [make(kind)]})


@each_class(keras.optimizers, keras.optimizers.Optimizer)
def test_an_optimizer(kind):
    assert_alike(kind.__name__, optimizer=lambda: make(kind))
