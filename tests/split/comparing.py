"""Runs the same call with plain Keras and in split mode."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights
from tf_accum.internals.graphs import local_variable

MODES = {"eager": {"run_eagerly": True}, "graph": {}, "xla": {"jit_compile": True}}


def slow(*values):
    """A case for `make split`. Tracing and compiling take most of the time."""
    return pytest.param(*values, marks=pytest.mark.slow)


@tf_accum.row_wise
class Gauge(keras.layers.Layer):
    """Records, when it runs, the most rows that it is given. That is not one of the weights."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        with tf.init_scope():
            vars(self)["most"] = local_variable([0], tf.int64)

    def call(self, x):
        self.most.scatter_max(tf.IndexedSlices(tf.shape(x, tf.int64)[:1], tf.constant([0])))
        return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


def most_rows(model):
    """Since the last call."""
    gauges = [layer for layer in model._flatten_layers() if isinstance(layer, Gauge)]
    most = max(int(gauge.most[0]) for gauge in gauges)
    for gauge in gauges:
        gauge.most.assign([0])
    return most


def gauged(*stack, shape=(3,), kind=keras.Sequential, **input_options):
    return kind([keras.Input(shape, **input_options), *stack[:1], Gauge(), *stack[1:]])


def mlp(kind=keras.Sequential, **options):
    dense = keras.layers.Dense
    return gauged(dense(5, "tanh", **options), dense(2, **options), kind=kind)


def tagger():
    stack = keras.layers.Embedding(20, 6, mask_zero=True), keras.layers.Dense(4, "softmax")
    return gauged(*stack, shape=[8], dtype="int32")


class Diary(keras.callbacks.Callback):
    """All that a callback is told."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def on_train_batch_end(self, batch, logs=None):
        updates = self.model.optimizer.iterations.numpy() if self.model.optimizer else 0
        self.entries.append({"batch": batch, "updates": updates, **logs})

    def on_test_batch_end(self, batch, logs=None):
        self.entries.append({"test_batch": batch, **logs})

    def on_epoch_end(self, epoch, logs=None):
        self.entries.append({"epoch": epoch, **logs})


def assert_same_logs(found, expected, tolerance=1e-5):
    keras.tree.assert_same_paths(found, expected)
    for (path, ours), theirs in zip(
        keras.tree.flatten_with_path(found), keras.tree.flatten(expected), strict=True
    ):
        assert np.asarray(ours) == pytest.approx(np.asarray(theirs), tolerance, tolerance), path


def plan_of(model):
    return re.search(r"\((\w+)\)", tf_accum.explain(model))[1]


def pair(
    make,
    optimizer=None,
    loss="mse",
    size=4,
    mode="graph",
    strategy=None,
    compiling=dict,
    shares_strategy=False,
    **options,
):
    """A model in split mode and its plain twin. `compiling()` gives more arguments."""
    twins = []
    for is_ours in (True, False):
        has_strategy = strategy and (is_ours or shares_strategy)
        with (strategy if has_strategy else tf.distribute.get_strategy()).scope():
            keras.utils.set_random_seed(0)
            twins.append(make())
            own = optimizer() if optimizer else keras.optimizers.SGD(0.1)
            twins[-1].compile(own, loss, **(MODES[mode] if is_ours else {}), **compiling())
    assert tf_accum.accumulate(twins[0], micro_batch_size=size, **options) is twins[0]
    return twins


def in_parts(data, batch_size, parts=3):
    """The batches that `fit` would make of some arrays, each cut into uneven parts.

    A last batch of few rows has fewer parts, and is applied as a leftover.
    """
    rows = len(tf.nest.flatten(data)[0])
    starts = np.arange(0, rows, batch_size)
    sizes = np.minimum(batch_size, rows - starts)
    edges = np.unique([starts + -(-sizes * i // parts) for i in range(parts + 1)])
    data = tf.nest.map_structure(
        lambda x: x.astype("float32") if x.dtype == "float64" else x,
        keras.utils.pack_x_y_sample_weight(*data),
    )
    spans = tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:]))
    return spans.map(lambda a, b: tf.nest.map_structure(lambda x: tf.constant(x)[a:b], data))


def assert_fits_like(plain, model, *data, **options):
    """`plain` has been fitted already. Returns the other's history."""
    keras.utils.set_random_seed(0)
    history = model.fit(*data, **{"epochs": 2, "shuffle": False, "verbose": 0} | options).history
    assert_same_weights(model, plain)
    assert model.optimizer.iterations.numpy() == plain.optimizer.iterations.numpy()
    return history


def assert_fits_alike(twins, *data, size=4, logs=True, updates=True, tolerance=1e-5, **options):
    """`data` may be a function that makes it. Returns the model in split mode."""
    diaries = Diary(), Diary()
    for model, diary in zip(twins, diaries, strict=True):
        keras.utils.set_random_seed(0)
        given = data[0]() if callable(data[0]) else data
        settings = {"epochs": 2, "shuffle": False, "verbose": 0} | options
        model.fit(*given, callbacks=[diary], **settings)
    assert_same_weights(*twins, tolerance)
    if updates:
        assert twins[0].optimizer.iterations.numpy() == twins[1].optimizer.iterations.numpy() > 0
    if logs:
        assert_same_logs(diaries[0].entries, diaries[1].entries, tolerance)
        assert_same_logs(twins[0].history.history, twins[1].history.history, tolerance)
    assert most_rows(twins[0]) == size < most_rows(twins[1])
    return twins[0]
