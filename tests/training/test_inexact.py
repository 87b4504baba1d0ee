"""Only what the user has forced is inexact, and each such thing is named once."""

import warnings

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.support import assert_same_weights, fit, mirrored, mlp, regression

layers, losses = keras.layers, keras.losses
X, Y = regression(13)


def told(model, loss="mse", component=None, **options):
    model.compile(keras.optimizers.SGD(0.1), loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(tf_accum.accumulate(model, 4, component=component), (X, Y), 4, epochs=2, **options)
    return [str(w.message) for w in caught if w.category is tf_accum.InexactWarning]


def normed():
    return keras.Sequential([mlp(), layers.BatchNormalization(name="bn")])


@pytest.mark.parametrize(
    ("make", "loss", "culprit"),
    [(normed, "mse", "layer 'bn'"), (mlp, losses.Dice(), "the loss 'dice' sums over rows")],
)
def test_whole_batch_names_what_sees_each_batch_by_itself(make, loss, culprit):
    (message,) = told(make(), loss, "WholeBatch")
    assert culprit in message and 'component="WholeBatch"' in message


def test_whole_batch_gives_each_batch_its_own_statistics():
    told(model := normed(), component="WholeBatch")
    reference, optimizer = normed(), keras.optimizers.SGD(0.1)
    for _ in range(2):
        with tf.GradientTape() as tape:
            own = [reference(X[i : i + 4], training=True) for i in range(0, len(X), 4)]
            loss = tf.reduce_mean((tf.concat(own, 0) - Y) ** 2)
        weights = reference.trainable_weights
        optimizer.apply(tape.gradient(loss, weights), weights)
    assert_same_weights(model, reference)


def test_whole_batch_is_silent_where_only_the_random_numbers_differ():
    assert not told(keras.Sequential([mlp(), layers.Dropout(0.5)]), component="WholeBatch")


def test_backups_within_an_epoch(tmp_path):
    backup = keras.callbacks.BackupAndRestore
    assert told(mlp(), callbacks=[backup(str(tmp_path))]) == []
    (message,) = told(mlp(), callbacks=[backup(str(tmp_path), save_freq=3)])
    assert "BackupAndRestore" in message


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
