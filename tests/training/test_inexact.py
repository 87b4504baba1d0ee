"""Each limit is named once."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.support import assert_same_weights, fit, mirrored, mlp, regression, sentences
from tests.training.test_accumulate import activity_reduction, two_heads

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
            ["'bn'", "in stages", "micro_batch_size"],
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
    ],
)
def test_a_limit_is_named_once(make, loss, parts):
    (message,) = told(make(), loss)
    assert all(part in message for part in parts), message


def test_an_activity_regulariser_is_named_only_beside_a_loss_of_the_other_reduction():
    same = activity_reduction()
    other = {"mean": "sum", "sum": "mean"}[same]
    assert not told(mlp(activity_regularizer="l2"), losses.Huber(reduction=same))
    (message,) = told(mlp(activity_regularizer="l2"), losses.Huber(reduction=other))
    summed, averaged = message.split(" is a sum and ")
    assert "activity" in (summed if same == "sum" else averaged)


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


@pytest.mark.parametrize("loss", coupled.LOSSES)
def test_a_loss_that_mixes_rows_points_to_split_mode(loss):
    (message,) = told(mlp(), loss)
    assert f"the loss '{loss.__name__}'" in message and "micro_batch_size" in message


@pytest.mark.parametrize(
    "layer",
    [lambda name: layers.Lambda(coupled.standardised, name=name), coupled.Router],
    ids=["deviation", "router"],
)
def test_a_layer_that_mixes_rows_points_to_split_mode(layer):
    messages = told(keras.Sequential([mlp(), layer(name="own")]))
    assert messages
    assert all("'own'" in each and "micro_batch_size" in each for each in messages)


def test_a_masked_output_beside_an_unmasked_one_points_to_split_mode():
    tokens, tags = sentences()
    ids = keras.Input([8], dtype="int32")
    x = layers.Embedding(20, 4, mask_zero=True)(ids)
    model = keras.Model(ids, [layers.Dense(4, "softmax")(x), layers.GlobalAveragePooling1D()(x)])
    loss = ["sparse_categorical_crossentropy", "mse"]
    (message,) = told(model, loss, (tokens, [tags, tags[:, :4]]))
    assert "not proportional" in message and "micro_batch_size" in message


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: tf.reduce_sum(tf.math.softplus(y - p) * (1 - tf.nn.softmax(p)), -1),
        lambda y, p: tf.reduce_mean((y - p) ** 2),
    ],
)
def test_a_users_row_wise_loss_is_silent_and_exact(loss):
    model, plain = mlp(), mlp()
    assert told(model, loss) == []
    plain.compile(keras.optimizers.SGD(0.1), loss)
    fit(plain, (X, Y), 16, epochs=2)
    assert_same_weights(model, plain)


def windowed_gan(**options):
    parts = (keras.Sequential([keras.Input([3]), layers.Dense(width)]) for width in (3, 1))
    gan = coupled.Gan(*parts, wrap=lambda own: tf_accum.AccumulatingOptimizer(own, 4), **options)
    gan.options = lambda rows: {"weight": rows}
    gan.compile()
    return gan


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_gan_whose_optimizers_have_windows_points_to_split_mode(replicas):
    with (mirrored() if replicas > 1 else tf.distribute.get_strategy()).scope():
        gan = windowed_gan()
    with pytest.warns(tf_accum.InexactWarning, match="after another optimizer.*micro_batch_size"):
        fit(gan, (X, Y), 4)


@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_optimizers_whose_gradients_come_before_any_update_are_silent():
    gan = windowed_gan(shares_tape=True)
    fit(gan, (X[:8], Y[:8]), 1, epochs=2)
    twice = tf.function(lambda data: [gan.train_step(data) for _ in range(2)])
    twice((X, Y))
    assert [each.iterations.numpy() for each in gan.optimizers] == [4, 4]
