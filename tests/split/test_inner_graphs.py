"""Steps and layers that use `tf.function` and `tf.cond` themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import Gauge, assert_fits_alike, assert_same_logs, mlp, most_rows, pair
from tests.support import assert_same_weights, fit, mirrored, regression

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tf_accum.InexactWarning")]
X, Y = regression(24)
SUMMED = keras.losses.MeanSquaredError("sum")


class Own(keras.Sequential):
    def gradients(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data[:2], self(data[0]))
        return loss, tape.gradient(loss, self.trainable_weights)

    def update(self, loss, grads):
        self.optimizer.apply(grads, self.trainable_weights)

    def train_step(self, data):
        loss, grads = self.gradients(data)
        self.update(loss, grads)
        return {"loss": loss}


class Decorated(Own):
    @tf.function
    def train_step(self, data):
        return Own.train_step(self, data)


class BothDecorated(Decorated):
    @tf.function
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.Sequential.compute_loss(self, x, y, y_pred, sample_weight)


class Guarded(Own):
    def update(self, loss, grads):
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_weights)
        tf.cond(loss < 50, lambda: Own.update(self, loss, grads), lambda: None)


class WithHelper(Own):
    @tf.function
    def gradients(self, data):
        return Own.gradients(self, data)


class AllInHelper(Own):
    def train_step(self, data):
        return self.helper(data)

    @tf.function(reduce_retracing=True)
    def helper(self, data):
        return Own.train_step(self, data)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_decorated_step_is_split(mode):
    assert_fits_alike(pair(lambda: mlp(BothDecorated), mode=mode), X, Y, batch_size=12)


@pytest.mark.parametrize(
    ("kind", "replicas"), [(Guarded, 1), (WithHelper, 1), (AllInHelper, 1), (WithHelper, 2)]
)
def test_a_step_with_inner_graphs_is_split(kind, replicas):
    y = np.where(np.arange(24)[:, None] == 13, np.float32(100 if kind is Guarded else 1), Y)
    model, plain = pair(lambda: mlp(kind), strategy=mirrored() if replicas > 1 else None)
    fit(model, (X, y), 10)
    fit(plain, (X, y), 10)
    assert_same_weights(model, plain)
    assert most_rows(model) == 4


def test_one_pass_can_be_forced_on_them():
    twins = pair(lambda: mlp(WithHelper), component="OnePass")
    assert_fits_alike(twins, X, Y, batch_size=len(X))


@pytest.mark.parametrize("kind", [Decorated, Guarded, AllInHelper])
def test_such_steps_keep_their_meaning_in_a_window_under_xla(kind):
    def make():
        return mlp(kind, kernel_regularizer="l2")

    # The last batch is a spike, whose whole window the guard leaves out.
    y = np.where(np.arange(24)[:, None] >= 20, np.float32(100 if kind is Guarded else 1), Y / 4)
    model, plain = pair(make, lambda: keras.optimizers.SGD(0.01), SUMMED, mode="xla")
    fit(tf_accum.accumulate(model, 2), (X, y), 4)
    fit(plain, (X, y), 8)
    assert_same_weights(model, plain)


def test_counting_divisors_leaves_no_trace_in_a_decorated_layer():
    class Noisy(keras.layers.Dropout):
        @tf.function
        def call(self, x, training=False):
            return super().call(x, training=True)

    def make():
        return keras.Sequential([keras.Input([3]), Gauge(), Noisy(1e-9), keras.layers.Dense(2)])

    twins = pair(make, loss=keras.losses.MeanSquaredError("mean_with_sample_weight"))
    weights, seeds = np.arange(24, dtype="float32"), []
    for _ in range(2):
        assert_same_logs(*(model.train_on_batch(X, Y, weights) for model in twins))
        seeds.append(twins[0].layers[1].seed_generator.state.numpy().tolist())
    assert seeds[0] != seeds[1]
