"""`verify` tells a right step from a wrong one, and leaves no trace."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.sizing.rigs import Trap, Trapped, assert_fit_alike, network, twins, wide
from tests.split import coupled
from tests.split.comparing import slow
from tests.split.test_inner_graphs import Own
from tests.support import assert_same_weights, mirrored, regression, sentences, tagger

X, Y = regression(48)
layers = keras.layers


@tf_accum.row_wise
class FalselyDeclared(layers.Layer):
    def __init__(self, strength=1.0):
        super().__init__()
        self.strength = strength

    def call(self, x):
        return x - self.strength * tf.reduce_mean(x, 0)


def compiled(model, optimizer="adam", loss="mse", **options):
    model.compile(optimizer, loss, **{"jit_compile": False} | options)
    return model


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("mode", ["graph", slow("eager"), slow("xla")])
def test_it_agrees_and_training_goes_on_as_if_it_had_not_run(mode):
    def make(_):
        return network(layers.BatchNormalization(), layers.Dropout(0.3), coupled.Annealing())

    pair, calls = twins(make, mode=mode), []
    pair[0].optimizer.register_update_hook(lambda: calls.append(None))
    for has_trained in (False, True):
        text, logs, generator = (
            tf_accum.explain(pair[0]),
            has_trained and pair[0].get_metrics_result(),
            random.getstate(),
        )
        report = tf_accum.verify(pair[0], X, Y)
        assert report and report.rows == 48 and report.error < 1e-2 and report.noise > 0
        assert "agrees with plain Keras's, on 48 rows in micro-batches of 16" in str(report)
        assert (tf_accum.explain(pair[0]), random.getstate()) == (text, generator)
        assert not logs or pair[0].get_metrics_result() == logs
        assert_fit_alike(pair, X, Y, batch_size=24, tolerance=1e-4)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("optimizer", "strength"), [("adam", 1.0), slow("sgd", 1.0), ("sgd", 0.02)]
)
def test_it_catches_a_false_row_wise(optimizer, strength):
    model = tf_accum.accumulate(compiled(network(FalselyDeclared(strength)), optimizer))
    report = tf_accum.verify(model, X, Y)
    assert not report and report.error > 10 * report.noise
    assert "differs from plain Keras's" in str(report) and "row_wise" in str(report)


@pytest.mark.parametrize(("seed", "size"), [(0, 3000), slow(1, 30), slow(2, 300)])
def test_the_tolerance_is_the_models_own_noise(seed, size):
    """Centring after a large offset loses most digits, in any order of adding."""
    keras.utils.set_random_seed(seed)
    offset = layers.Lambda(lambda x: x + size, lambda shape: shape)
    report = tf_accum.verify(compiled(network(offset, layers.BatchNormalization()), "sgd"), X, Y)
    assert report and report.error > 1e-4


@pytest.mark.slow
def test_a_weak_dependence_on_the_next_row_does_not_pass_for_noise():
    shifted = layers.Lambda(lambda x: x + 0.01 * tf.roll(x, 1, 0), lambda shape: shape)
    assert not tf_accum.verify(compiled(network(tf_accum.row_wise(shifted)), "sgd"), X, Y)


def test_a_rate_that_begins_at_zero_hides_nothing():
    rate = keras.optimizers.schedules.CosineDecay(0.0, 10, warmup_target=0.1, warmup_steps=2)
    model = compiled(network(FalselyDeclared()), keras.optimizers.SGD(rate))
    assert not tf_accum.verify(model, X, Y)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.slow
def test_what_cannot_be_compared_is_not_true():
    still = compiled(network(), keras.optimizers.SGD(0.0))
    assert "moved no weight" in str(report := tf_accum.verify(still, X, Y)) and not report
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), lambda shape: shape)
    report = tf_accum.verify(compiled(network(noise)), X, Y)
    assert "differs too much from itself" in str(report) and not report
    report = tf_accum.verify(compiled(network()), X * np.nan, Y)
    assert "NaN" in str(report) and not report


def test_it_takes_only_the_rows_that_plain_keras_has_room_for():
    model = tf_accum.accumulate(compiled(wide(Trapped(trap := Trap()))), memory_limit="12MiB")
    report = tf_accum.verify(model, X, Y)
    assert report and 6 <= report.rows == max(trap.seen) <= 9 and min(trap.seen) <= 3
    with pytest.raises(tf.errors.ResourceExhaustedError, match="on two rows"):
        tf_accum.verify(tf_accum.accumulate(model, memory_limit="1.5MiB"), X, Y)


def test_a_plain_model_stays_plain(tmp_path):
    model = compiled(network())
    optimizer, names = model.optimizer, set(vars(model))
    assert tf_accum.verify(model, tf.data.Dataset.from_tensor_slices((X, Y)).batch(9)).rows == 9
    assert model.optimizer is optimizer and set(vars(model)) == names
    assert "tf_accum" not in str(model.get_compile_config())
    assert "runs as under plain Keras" in tf_accum.explain(model)


@pytest.mark.slow
def test_a_window_of_batches_is_checked_as_one_and_keeps_what_it_holds():
    ours, plain = twins(lambda _: network(), steps=2)
    ours.train_on_batch(X[:24], Y[:24])
    assert "a window of 3 batches" in str(report := tf_accum.verify(ours, X, Y)) and report
    ours.train_on_batch(X[24:], Y[24:])
    plain.train_on_batch(X, Y)
    assert_same_weights(ours, plain)
    normed, _ = twins(lambda _: network(layers.BatchNormalization()), steps=2)
    assert tf_accum.verify(normed, X, Y)
    with pytest.warns(tf_accum.InexactWarning):
        assert not tf_accum.verify(tf_accum.accumulate(normed, 2, component="WholeBatch"), X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_gan_has_its_own_optimizers_put_back(mode):
    def make(_):
        return coupled.Gan(network(shape=[2]), network(layers.Dense(1), shape=[2]))

    pair = twins(make, mode=mode, compiling=lambda _: {})
    assert tf_accum.verify(pair[0], Y, Y)
    assert_fit_alike(pair, Y, Y, batch_size=24)


@pytest.mark.slow
def test_ids_masks_and_sample_weights():
    model = compiled(tagger(), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    assert tf_accum.verify(model, *sentences(), np.linspace(0, 2, 128).reshape(16, 8))


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy):
    def make(middle):
        model = network(
            layers.Dense(16, "tanh", dtype=policy), middle, layers.Dense(4, dtype=policy)
        )
        return compiled(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**20))

    assert tf_accum.verify(make(layers.Identity()), X, Y)
    assert not tf_accum.verify(make(FalselyDeclared()), np.sort(X, 0), np.sort(Y, 0))


@pytest.mark.slow
def test_replicas():
    model, _ = twins(lambda _: network(layers.BatchNormalization()), strategy=mirrored())
    before = model.get_weights()
    assert tf_accum.verify(model, X, Y)
    assert_same_weights(model, before, 0)


def test_an_error_leaves_the_model_as_it_was():
    trap = Trap()
    pair = twins(
        lambda ours: network(Trapped(trap if ours else None), kind=Own), compiling=lambda _: {}
    )
    trap.fail_after(2)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        tf_accum.verify(pair[0], X, Y)
    assert_fit_alike(pair, X, Y, batch_size=24)


@pytest.mark.parametrize("form", ["pair", slow("bare"), slow("dict")])
def test_a_step_gets_the_batch_as_fit_would_give_it(form):
    class Unpacking(Own):
        def train_step(self, data):
            x, y = {"pair": lambda: data, "bare": lambda: (data, data[:, :2])}.get(
                form, lambda: (data["x"], data["y"])
            )()
            return super().train_step((x, y))

    given = {
        "pair": (X, Y),
        "bare": (X,),
        "dict": (tf.data.Dataset.from_tensors({"x": X, "y": Y}),),
    }
    assert tf_accum.verify(compiled(network(kind=Unpacking)), *given[form])


def test_bad_arguments():
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        tf_accum.verify(compiled(network()), X, Y[:20])
    with pytest.raises(ValueError, match="must be compiled"):
        tf_accum.verify(network(), X, Y)
    with pytest.raises(ValueError, match="at least two rows"):
        tf_accum.verify(compiled(network()), X[:1], Y[:1])
    with pytest.raises(TypeError, match="must be a Keras model"):
        tf_accum.verify("model", X, Y)
