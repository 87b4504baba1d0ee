"""TensorFlow Recommenders, whose models have their own steps and never call themselves."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras

import tf_accum
from tests.ecosystem.keras2 import Gauge, assert_fits_alike, layers, most_rows, normal

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
ITEMS = [f"item {i}" for i in range(12)]
SIZES = pytest.mark.parametrize("size", [4, {}], ids=["fixed", "auto"])


def clicks():
    random = np.random.default_rng(0)
    columns = {
        "user": random.integers(0, 9, 26),
        "item": random.choice(ITEMS, 26),
        "rating": random.random(26, "float32"),
    }
    return tf.data.Dataset.from_tensor_slices(columns).batch(10)


def tower(*first):
    return tf_keras.Sequential([*first, layers.Embedding(13, 6), Gauge(), layers.Dense(4, "tanh")])


class Retrieval(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = tower(), tower(layers.StringLookup(vocabulary=ITEMS))
        # An item among the candidates would tie with itself, and rounding would decide the rank.
        candidates = tf.data.Dataset.from_tensor_slices(normal(12, 4) / 20).batch(3)
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates, [1, 3]))

    def compute_loss(self, features, training=False):
        return self.task(self.users(features["user"]), self.items(features["item"]))


class Ranking(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = tower(), tower(layers.StringLookup(vocabulary=ITEMS))
        self.cross, self.score = tfrs.layers.dcn.Cross(kernel_regularizer="l2"), layers.Dense(1)
        self.task = tfrs.tasks.Ranking(
            tf_keras.losses.MeanSquaredError(), [tf_keras.metrics.RootMeanSquaredError()]
        )

    def call(self, features):
        both = tf.concat([self.users(features["user"]), self.items(features["item"])], 1)
        return self.score(self.cross(both))

    def compute_loss(self, features, training=False):
        return self.task(features["rating"], self(features))


@SIZES
@pytest.mark.parametrize("make", [Retrieval, Ranking])
def test_a_recommender_fits_as_it_does_unsplit(make, size):
    def options():
        return {"optimizer": tf_keras.optimizers.Adagrad(0.1)}

    fit = {"batch_size": None, "validation_data": clicks()}
    model = assert_fits_alike(make, options, clicks(), size=size, **fit)
    if size == 4:
        plan = "TwoPasses" if make is Retrieval else "OnePass"
        assert most_rows(model) == 4 and plan in tf_accum.explain(model)
