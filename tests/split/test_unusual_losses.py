"""Losses that hold functions of TensorFlow 1's kind, or that return no tensor."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import MODES, assert_fits_alike, gauged, mlp, pair, slow
from tests.support import assert_same_weights, fit, regression

layers = keras.layers
FRAMES = np.random.default_rng(0).normal(size=[12, 6, 3]).astype("float32")
LETTERS = np.random.default_rng(0).integers(1, 4, [12, 2]).astype("int32")


def speller():
    return gauged(layers.Dense(5, "tanh"), layers.Dense(4), shape=[6, 3])


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "graph"),
        slow({"steps": 3}, "graph"),
        slow({"micro_batch_size": 4}, "eager"),
        slow({"micro_batch_size": 4}, "xla"),
        slow({"micro_batch_size": 4, "component": "TwoPasses"}, "graph"),
    ],
    ids=str,
)
def test_ctc_in_every_plan(options, mode):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(speller())
        models[-1].compile("sgd", keras.losses.CTC(), **MODES[mode])
    fit(tf_accum.accumulate(models[0], **options), (FRAMES, LETTERS), 12 // options.get("steps", 1))
    fit(models[1], (FRAMES, LETTERS), 12)
    assert_same_weights(*models)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_ctc_within_a_layer(mode):
    class Spelling(layers.Layer):
        def call(self, logits):
            self.add_loss(tf.reduce_mean(keras.losses.ctc(tf.ones_like(logits[:, :2, 0]), logits)))
            return logits

    twins = pair(lambda: keras.Sequential([speller(), Spelling()]), loss=None, mode=mode)
    assert_fits_alike(twins, FRAMES, batch_size=12)


@pytest.mark.parametrize(
    ("value", "mode"),
    [(2, "eager"), slow(2, "graph"), slow(0.5, "xla"), slow(np.float32(3), "graph")],
)
def test_a_loss_and_a_metric_that_return_a_number(value, mode):
    def make():
        x = keras.Input([3])
        return keras.Model(x, [layers.Identity(name="a")(mlp()(x)), layers.Identity(name="b")(x)])

    def constant(y_true, y_pred):
        return value

    x, y = regression(12)
    options = {"compiling": lambda: {"metrics": [[constant], []]}, "mode": mode}
    assert_fits_alike(pair(make, loss=["mse", constant], **options), x, [y, x], batch_size=12)


@pytest.mark.filterwarnings("ignore:The model does not have any", "ignore:Not exactly")
@pytest.mark.parametrize("options", [{}, {"steps": 2}], ids=str)
def test_a_number_from_the_only_loss(options):
    model = keras.Sequential([layers.Identity()])
    model.compile("adam", lambda y_true, y_pred: 2)
    assert fit(tf_accum.accumulate(model, **options), regression(8), 4).history["loss"] == [2]


def test_the_gradient_of_a_maximum_over_rows_finds_that_maximum_again():
    """TensorFlow moves a `tanh` behind the maximum in one loop, and fuses it in the others."""

    class Penalised(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_max(x))
            return x

    def make():
        return gauged(
            keras.layers.Dense(4, "tanh"),
            keras.layers.Dense(4, "tanh"),
            Penalised(),
            keras.layers.Dense(2),
        )

    assert_fits_alike(pair(make), *regression(48), batch_size=12)
