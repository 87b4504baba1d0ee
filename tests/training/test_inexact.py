"""Each limit is named once."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mlp, regression, sentences
from tests.training.test_accumulate import two_heads
from tf_accum.frameworks.keras3.models import activity_is_averaged

layers, losses = keras.layers, keras.losses
X, Y = regression(13)


def told(model, loss="mse", data=(X, Y), **options):
    model.compile(keras.optimizers.SGD(0.1), loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(tf_accum.accumulate(model, 4), data, 4, epochs=2, **options)
    return [str(w.message) for w in caught if w.category is tf_accum.InexactWarning]


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_max(x))
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) + tf.reduce_sum(y_pred)


class HiddenWeight(keras.Sequential):
    tells = False

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        options = {"weight": tf.shape(data[0])[0]} if self.tells else {}
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights, **options)
        return {"loss": loss}


class OtherOptimizer(keras.Sequential):
    def train_step(self, data):
        return {"loss": tf.reduce_mean(self(data[0]))}


@pytest.mark.parametrize(
    ("make", "loss", "parts"),
    [
        (
            lambda: keras.Sequential([mlp(), layers.BatchNormalization(name="bn")]),
            "mse",
            ["'bn'", "GroupNormalization"],
        ),
        (
            lambda: keras.Sequential([layers.SpectralNormalization(layers.Dense(2), name="sn")]),
            "mse",
            ["'sn'"],
        ),
        (lambda: keras.Sequential([mlp(), Penalised(name="p")]), "mse", ["add_loss in 'p'"]),
        (lambda: OwnLoss([mlp()]), "mse", ["compute_loss has terms"]),
        (lambda: HiddenWeight([mlp()]), "mse", ["train_step", "weight="]),
        (lambda: OtherOptimizer([mlp()]), "mse", ["model.optimizer 0 times"]),
        (mlp, losses.Dice(), ["'dice'", "sums over rows", "micro_batch_size"]),
        (
            lambda: mlp(activity_regularizer="l2"),
            losses.Huber(reduction="sum" if activity_is_averaged() else "mean"),
            ["is a sum and", "activity"],
        ),
    ],
)
def test_a_limit_is_named_once(make, loss, parts):
    (message,) = told(make(), loss)
    assert all(part in message for part in parts), message


def test_outputs_whose_divisors_are_not_proportional():
    loss = {key: losses.MeanSquaredError("mean_with_sample_weight") for key in "ab"}
    weights = {"a": np.ones(13, "float32"), "b": np.arange(13, dtype="float32")}
    (message,) = told(two_heads(), loss, (X, {"a": Y, "b": Y[:, :1]}), sample_weight=weights)
    assert "not proportional" in message
    assert "'a" in message and "'b" in message


@pytest.mark.parametrize(
    ("reduction", "mask_zero", "exact"),
    [("mean", False, False), ("mean", True, True), ("mean_with_sample_weight", False, True)],
)
def test_micro_batches_that_are_padded_to_different_lengths(reduction, mask_zero, exact):
    tokens = tf.RaggedTensor.from_tensor(sentences()[0], padding=0)
    examples = tf.data.Dataset.from_tensor_slices({"tokens": tokens})

    def trained(batch_size, steps):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Embedding(20, 4, mask_zero=mask_zero), layers.Dense(20)])
        model.compile("sgd", losses.SparseCategoricalCrossentropy(True, reduction=reduction))
        parser = tf_accum.TokenSequenceParser()
        data = tf_accum.read_dataset(
            examples, batch_size=batch_size, is_training=False, parser=parser, pad=True
        )
        tf_accum.accumulate(model, steps).fit(data, shuffle=False, verbose=0)
        return model

    if exact:
        with warnings.catch_warnings():
            warnings.simplefilter("error", tf_accum.InexactWarning)
            assert_same_weights(trained(8, 2), trained(16, 1), tolerance=1e-7)
    else:
        with pytest.warns(tf_accum.InexactWarning, match="divides by the padded length"):
            trained(8, 2)


@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_the_padded_length_may_change_between_fits():
    model = keras.Sequential([keras.Input([None, 1]), layers.Dense(1)])
    model.compile("sgd", "mse")
    tf_accum.accumulate(model, 2)
    for length in (3, 5):
        x = np.ones([6, length, 1])
        fit(model, (x, x), 2, sample_weight=x[..., 0])
    assert int(model.optimizer.iterations.numpy()) == 4


def test_the_ways_out_are_silent_and_exact():
    def frozen(kind):
        return kind([mlp(), layers.BatchNormalization(trainable=False)])

    reference, model = frozen(keras.Sequential), HiddenWeight([mlp()])
    assert told(reference) == []
    model.tells = True
    assert told(model) == []
    plain = mlp()
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    fit(plain, (X, Y), 16, epochs=2)
    assert_same_weights(model, plain)


def test_backups_within_an_epoch(tmp_path):
    backup = keras.callbacks.BackupAndRestore
    assert told(mlp(), callbacks=[backup(str(tmp_path))]) == []
    (message,) = told(mlp(), callbacks=[backup(str(tmp_path), save_freq=3)])
    assert "BackupAndRestore" in message
