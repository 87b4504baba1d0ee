"""A micro-batch draws its own part of the whole batch's random numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.compiler.compiling import Split, specs_of
from tests.split.comparing import assert_fits_alike, gauged, pair, plan_of, slow
from tests.support import mirrored, regression, sentences

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers = keras.layers
X, Y = regression(22)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int32", "int64"])
def test_any_rows_of_a_draw_have_the_whole_draws_bits(dtype):
    kinds = ["randint"] if "int" in dtype else ["uniform", "normal", "truncated_normal"]
    bounds = (0, 99) * ("int" in dtype)

    def draw(x):
        found = [
            getattr(keras.random, kind)(x.shape, *bounds, dtype=dtype, seed=1) for kind in kinds
        ]
        return [x + each for each in found]

    zeros = tf.zeros([11, 3], dtype)
    for size in (1, 2, 5):
        split = Split(draw, specs_of([zeros]), size)
        np.testing.assert_array_equal(split(zeros), draw(zeros))
        assert sum("Stateless" in x.kind for x in split.schedule.tiling.cuts) == len(kinds)


class Attending(layers.Layer):
    def __init__(self):
        super().__init__()
        self.heads = layers.MultiHeadAttention(1, 3, dropout=0.3)
        self.plain = layers.Attention(dropout=0.3)

    def call(self, x):
        return self.heads(x, x) + self.plain([x, x])


class DroppedPath(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, x):
        kept = keras.random.uniform([tf.shape(x)[0], 1, 1], seed=self.seeds) > 0.3
        return x * tf.cast(kept, x.dtype) + keras.random.normal([], seed=self.seeds)


def shared_dropout():
    dropout = layers.Dropout(0.2)
    return layers.Pipeline([dropout, layers.Dense(3), dropout])


def image_layers():
    stack = layers.RandomFlip(), layers.RandomRotation(0.2), layers.RandomContrast(0.3)
    return keras.Sequential([layers.Reshape([3, 3, 1]), *stack])


KINDS = {
    "dropout": lambda: layers.Dropout(0.4),
    "attention": Attending,
    "twice": shared_dropout,
    "one mask": lambda: layers.Dropout(0.4, noise_shape=(1, 3, 3)),
    "spatial": lambda: layers.SpatialDropout1D(0.4),
    "others": lambda: keras.Sequential(
        [layers.GaussianNoise(0.3), layers.GaussianDropout(0.3), layers.AlphaDropout(0.3)]
    ),
    "recurrent": lambda: layers.LSTM(2, dropout=0.3, recurrent_dropout=0.3),
    "own": DroppedPath,
    "images": image_layers,
}


def with_layer(make):
    def model():
        stack = layers.Dense(9), layers.Reshape([3, 3]), make(), layers.Flatten()
        return gauged(*stack, layers.Dense(2))

    return model


@pytest.mark.parametrize("plan", ["OnePass", "TwoPasses"])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("dropout", "graph"),
        ("dropout", "eager"),
        slow("attention", "eager"),
        slow("attention", "xla"),
        *(slow(kind, "graph") for kind in list(KINDS)[1:]),
    ],
)
def test_a_seeded_run_equals_plain_keras(kind, mode, plan):
    forced = {"component": plan} if plan == "TwoPasses" else {}
    twins = pair(with_layer(KINDS[kind]), size=3, mode=mode, **forced)
    twins[1].jit_compile = mode == "xla"
    model = assert_fits_alike(twins, X, Y, batch_size=11, size=3)
    assert plan_of(model) == plan
    for ours, theirs in zip(model.variables, twins[1].variables, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_replicas_draw_as_they_do_under_plain_keras():
    twins = pair(with_layer(KINDS["dropout"]), size=3, strategy=mirrored(), shares_strategy=True)
    assert plan_of(assert_fits_alike(twins, X[:16], Y[:16], batch_size=16, size=3)) == "OnePass"


@pytest.mark.slow
def test_the_pass_that_counts_divisors_draws_nothing_more():
    def make():
        stack = layers.Embedding(20, 6, mask_zero=True), layers.Dropout(0.3)
        head = layers.Dense(4, "softmax", activity_regularizer="l2")
        return gauged(*stack, head, shape=[8], dtype="int32")

    twins = pair(make, loss="sparse_categorical_crossentropy")
    assert plan_of(assert_fits_alike(twins, *sentences(22), batch_size=11)) == "OnePass"


@pytest.mark.slow
def test_under_xla_normal_draws_are_alike_in_both_passes_and_differ_between_micro_batches():
    layer = keras.Sequential([layers.GaussianDropout(0.3), layers.Rescaling(2.0)])
    tf_accum.micro_batched(layer, 4)

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, x)

    y, grad = step(tf.ones([14, 8]))
    np.testing.assert_allclose(y, grad, atol=1e-6)
    assert len(np.unique(y)) == 14 * 8
