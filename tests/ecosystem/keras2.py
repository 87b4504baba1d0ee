"""Runs the same call with plain Keras 2 and in split mode."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_accum
from tests.support import assert_same_weights, weights_of
from tf_accum.internals.graphs import local_variable

layers = tf_keras.layers
MODES = {"eager": {"run_eagerly": True}, "graph": {}, "xla": {"jit_compile": True}}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@tf_accum.row_wise
class Gauge(layers.Layer):
    """Records, when it runs, the most rows that it is given."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        with tf.init_scope():
            vars(self)["seen"] = (local_variable([0], tf.int64),)

    def call(self, x):
        self.seen[0].scatter_max(tf.IndexedSlices(tf.shape(x, tf.int64)[:1], tf.constant([0])))
        return x


def most_rows(model):
    gauges = [layer for layer in model._flatten_layers() if isinstance(layer, Gauge)]
    return max(int(gauge.seen[0][0]) for gauge in gauges)


def stack(*inner, shape=(3,), kind=tf_keras.Sequential, **input_options):
    return kind([tf_keras.Input(shape, **input_options), *inner[:1], Gauge(), *inner[1:]])


def mlp(kind=tf_keras.Sequential, **options):
    return stack(layers.Dense(5, "tanh", **options), layers.Dense(2, **options), kind=kind)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def made(make, options, strategy=None):
    """`options` gives those of `compile`."""
    with strategy.scope() if strategy else contextlib.nullcontext():
        tf_keras.utils.set_random_seed(0)
        model = make()
        model.compile(**{"optimizer": "adam", **options()})
    return model


def assert_fits_alike(
    make, options, *data, size=4, plan=None, tolerance=2e-5, strategies=(None, None), **fit
):
    """Returns the model that was split. By default, a batch has 10 rows."""
    plain, split = (made(make, options, strategy) for strategy in strategies)
    tf_accum.accumulate(split, **(size if isinstance(size, dict) else {"micro_batch_size": size}))
    fit = {"epochs": 2, "shuffle": False, "verbose": 0, "batch_size": 10, **fit}
    histories = []
    for model in (plain, split):
        tf_keras.utils.set_random_seed(1)  # Some models are built only now.
        histories.append(model.fit(*data, **fit).history)
    assert_same_weights(weights_of(split), weights_of(plain), tolerance)
    assert list(histories[1]) == list(histories[0])
    for name, values in histories[0].items():
        np.testing.assert_allclose(
            histories[1][name], values, 10 * tolerance, tolerance, True, name
        )
    if plan:
        assert f"({plan})" in tf_accum.explain(split).splitlines()[0], tf_accum.explain(split)
    return split
