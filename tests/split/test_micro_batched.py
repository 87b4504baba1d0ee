"""`micro_batched`, against the same layer without it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split.comparing import Gauge, assert_fits_alike, mlp, most_rows, pair, slow
from tests.support import regression

layers, ops = keras.layers, keras.ops
X, Y = map(tf.constant, regression(11))


def twins(make, size=4):
    made = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        made.append(make())
    assert tf_accum.micro_batched(made[0], size) is made[0]
    return made


def results(layer, x, forward=None):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = forward(x) if forward else layer(x, training=True)
        loss = tf.reduce_sum(tf.sin(y + tf.reduce_mean(y, 0)))
    return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            scale = 1 + np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * scale)


ANY_ROWS = [tf.TensorSpec([None, 3])]
WAYS = {
    "eager": lambda layer: lambda x: results(layer, x),
    "graph": lambda layer: tf.function(lambda x: results(layer, x), input_signature=ANY_ROWS),
    "function under a tape": lambda layer: lambda x: results(layer, x, tf.function(layer)),
    "xla": lambda layer: tf.function(
        lambda x: results(layer, x), input_signature=ANY_ROWS, jit_compile=True
    ),
}


@pytest.mark.parametrize("way", ["eager", "graph", slow("function under a tape"), slow("xla")])
def test_under_any_tape(way):
    ours, plain = twins(lambda: keras.Sequential([mlp(), layers.Activation("silu")]))
    steps = WAYS[way](ours), WAYS[way](plain)
    for rows in (11, 8, 1, 0):
        assert_alike(*(step(X[:rows]) for step in steps))
    assert most_rows(ours) == 4


def test_second_derivatives_and_forward_mode():
    def curvature(layer):
        with tf.GradientTape() as outer:
            loss = sum(tf.reduce_sum(grad**2) for grad in results(layer, X)[1:])
        return outer.gradient(loss, layer.trainable_weights)

    def tangent(layer):
        with tf.autodiff.ForwardAccumulator(X, tf.ones_like(X)) as accumulator:
            return [accumulator.jvp(layer(X))]

    ours, plain = twins(mlp)
    assert_alike(curvature(ours), curvature(plain))
    assert most_rows(ours) == 4
    assert_alike(tangent(ours), tangent(plain))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "graph"])
def test_it_holds_one_micro_batchs_activations(way):
    def make():
        wide = [layers.Dense(1024), *(layers.Activation("tanh") for _ in range(3))]
        return keras.Sequential([keras.Input([3]), *wide, layers.Dense(2)])

    x = tf.constant(regression(512)[0])
    ours, plain = (peak_bytes(WAYS[way](layer), x) for layer in twins(make, 32))
    assert ours < 0.15 * plain


def test_a_layer_within_a_model_builds_saves_and_can_be_undone(tmp_path):
    def make():
        inner = keras.Sequential([layers.Dense(5, "tanh"), Gauge(), layers.Dense(2)])
        return keras.Sequential([keras.Input([3]), tf_accum.micro_batched(inner, 4)])

    model = make()
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0)
    assert most_rows(model) == 4
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Gauge": Gauge})
    assert_alike([loaded(X)], [model(X)])
    assert (most_rows(loaded), most_rows(model)) == (11, 4)
    tf_accum.micro_batched(model.layers[0], None)(X)
    assert most_rows(model) == 11


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["OnePass", "TwoPasses"])
def test_within_split_mode_the_models_size_counts(plan):
    def make():
        return keras.Sequential([keras.Input([3]), mlp(), layers.Dropout(0.3)])

    model, plain = pair(make, component=plan)
    tf_accum.micro_batched(model, 2)
    assert_fits_alike([model, plain], X, Y, batch_size=11)


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be a Keras layer"):
        tf_accum.micro_batched(tf.tanh, 4)
    layer = layers.Dense(2)
    with pytest.raises(ValueError, match="micro_batch_size must be"):
        tf_accum.micro_batched(layer, 0)
    assert "call" not in vars(layer)
    with pytest.raises(ValueError, match="incompatible with the layer"):
        tf_accum.micro_batched(keras.Sequential([mlp()]), 4)(Y)


class Twice(layers.Layer):
    def __init__(self, layer, as_list=False):
        super().__init__()
        self.layer, self.as_list = layer, as_list

    def call(self, x):
        return self.layer([x, tf.sin(x)]) if self.as_list else self.layer(x, tf.sin(x))


class OwnCell(layers.GRUCell):
    pass


SEQUENCE_LAYERS = [
    lambda: layers.Bidirectional(layers.GRU(3, return_sequences=True)),
    lambda: layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)]),
    lambda: layers.TimeDistributed(layers.Dense(2, "gelu")),
    lambda: layers.Conv1D(2, 2, padding="causal", dilation_rate=2),
    lambda: layers.Conv1DTranspose(2, 3, 2),
    lambda: layers.EinsumDense("abc,cd->abd", (None, 2)),
    lambda: keras.Sequential([layers.Masking(), layers.GlobalAveragePooling1D()]),
    lambda: Twice(layers.GroupQueryAttention(2, 4, 2)),
    lambda: Twice(layers.AdditiveAttention(), True),
    lambda: Twice(layers.Dot(2, normalize=True), True),
    lambda: Twice(layers.Concatenate(), True),
    lambda: layers.Permute((2, 1)),
    lambda: layers.Lambda(lambda x: ops.take_along_axis(x, ops.argsort(x), -1)),
    lambda: layers.Lambda(lambda x: ops.repeat(ops.tril(x), 2, 1)),
    lambda: layers.Lambda(lambda x: tf.tensordot(ops.roll(x, 1, 1), tf.ones([4, 2]), 1)),
    lambda: layers.Lambda(lambda x: ops.logsumexp(x * ops.one_hot(ops.argmax(x, 2), 4), 1)),
    layers.LayerNormalization,
    layers.UnitNormalization,
    layers.UpSampling1D,
    layers.PReLU,
]
IMAGE_LAYERS = [
    lambda: layers.Conv2D(2, 3, activation="silu"),
    lambda: layers.Conv2DTranspose(2, 3, 2, "same"),
    lambda: layers.DepthwiseConv2D(3, dilation_rate=2),
    lambda: layers.ConvLSTM1D(2, 3),
    lambda: layers.GroupNormalization(3),
    lambda: layers.BatchNormalization(trainable=False),
    lambda: layers.UpSampling2D(interpolation="bilinear"),
    lambda: layers.Cropping2D(1),
    lambda: layers.Resizing(4, 4),
    lambda: layers.RandomCrop(4, 4),
    lambda: layers.RandomZoom(0.2),
    layers.MaxPool2D,
    layers.UpSampling2D,
    layers.ZeroPadding2D,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "is_row_wise"),
    [
        *((make, [6, 4], True) for make in SEQUENCE_LAYERS),
        *((make, [8, 8, 3], True) for make in IMAGE_LAYERS),
        (lambda: layers.RNN(OwnCell(3, activation="silu")), [6, 4], True),
        (layers.MixUp, [8, 8, 3], False),
    ],
)
def test_kerass_own_layers(make, shape, is_row_wise):
    def model():
        return keras.Sequential([keras.Input(shape), layers.Dense(shape[-1], "tanh"), make()])

    def step(layer):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, layer.trainable_weights)]

    x = tf.constant(np.random.default_rng(0).normal(size=[11, *shape]), tf.float32)
    ours, plain = twins(model, 3)
    expected = step(plain)
    assert_alike(step(ours), expected)
    plain.compile("sgd", "mse", run_eagerly=True)
    tf_accum.accumulate(plain, micro_batch_size=8).train_on_batch(x, expected[0])
    assert ("OnePass" in tf_accum.explain(plain)) == is_row_wise
