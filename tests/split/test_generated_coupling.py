"""Models in which rows interact, drawn from a seed: plain Keras's weights, in less memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split import coupled
from tests.split.comparing import Gauge, assert_fits_alike, plan_of
from tests.split.test_generated import EXTRAS, OPTIMIZERS, Drawn
from tests.support import mirrored

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers = keras.layers
TOKENS, NARROW, WIDE = 16, 4, 256


class Gated(layers.Layer):
    """It mixes no rows until its gate has opened, and that takes an update."""

    def build(self, shape):
        self.gate = self.add_weight([], "zeros")

    def call(self, x):
        return x + self.gate * tf.reduce_max(x, 0)


def capped(x):
    return x / tf.maximum(1.0, tf.reduce_max(tf.abs(x)) / 2)


def centred_on_a_spike(x):
    return tf.cond(tf.reduce_any(tf.abs(x) > 2), lambda: x - tf.reduce_mean(x, 0), lambda: x)


def by_repeats(y, predicted):
    repeats = tf.reduce_sum(tf.cast(y[:, None, 0] == y[None, :, 0], y.dtype), 1)
    return tf.reduce_mean((y - predicted) ** 2, -1) / repeats


def by_outliers(y, predicted):
    return (y - predicted) ** 2 / (1 + tf.reduce_sum(tf.cast(y > 5, y.dtype)))


def wrapped(fn):
    return lambda: layers.Lambda(fn, lambda shape: shape)


# Those of the second row of each give a row-wise result on the first batch.
LAYERS = [
    *(wrapped(coupled.standardised), coupled.Router, coupled.Running, layers.BatchNormalization),
    *(Gated, wrapped(capped), wrapped(centred_on_a_spike)),
]
LOSSES = [
    *coupled.LOSSES,
    *(by_repeats, by_outliers),
]
# Each stands alone once, since any other cause would hide a miss.
ALONE = [(layer, "mse") for layer in LAYERS] + [(layers.Identity, loss) for loss in LOSSES]


class Case(Drawn):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.size = int(self.random.integers(3, 9))
        self.batch = 24 * self.size + 2 * int(self.random.integers(self.size))
        together = self.pick(*LAYERS), self.pick(*LOSSES)
        self.layer, self.loss = ALONE[seed] if seed < len(ALONE) else together
        self.depth, self.is_shared = self.pick(2, 3), self.pick(True, False)
        self.place = self.pick(*range(self.depth))
        self.rate, self.activation = self.pick(0, 0.2), self.pick("tanh", "silu", "gelu")
        self.optimizer, self.extra = self.pick(*OPTIMIZERS), self.pick(*EXTRAS)

    def block(self):
        wide = layers.Dense(WIDE, self.activation), Gauge(), layers.Dropout(self.rate)
        return keras.Sequential([*wide, layers.Dense(NARROW)])

    def model(self):
        x = inputs = keras.Input([TOKENS, NARROW])
        for place in range(self.depth):
            if not (place and self.is_shared):
                block = self.block()
            x = x + block(x)
            x = self.layer()(x) if place == self.place else x
        return keras.Model(inputs, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))

    def data(self):
        """A calm batch, and then one with spikes, outliers and repeated labels."""
        x = self.random.uniform(-0.5, 0.5, [2 * self.batch, TOKENS, NARROW]).astype("float32")
        y = self.random.uniform(-1, 1, [len(x), 2]).astype("float32")
        x[-3, 0], y[-3:] = 4, 6
        return x, y


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_generated_case(seed):
    case = Case(seed)
    mode, strategy = ["eager", "graph", "xla", "graph"][seed % 4], None
    if seed % 4 == 3:
        strategy = mirrored()
    x, y = case.data()
    twins = case.twins(mode, strategy, shares_strategy=True)
    # XLA draws other numbers.
    twins[1].jit_compile = mode == "xla"
    assert_fits_alike(twins, x, y, size=case.size, batch_size=case.batch, epochs=1)
    case.assert_other_ways_agree(twins[1], (x, y, None), mode, strategy, epochs=1)
    if case.layer is not layers.Identity:
        assert plan_of(twins[0]) == "TwoPasses"
    elif case.loss in (coupled.by_positives, by_repeats, by_outliers):  # They compare only targets.
        assert plan_of(twins[0]) == "OnePass"
    else:
        assert f"the loss '{case.loss.__name__}'" in tf_accum.explain(twins[0])
    ours, plain = (
        peak_bytes(lambda model=model: model.fit(x, y, case.batch, verbose=0)) for model in twins
    )
    assert ours < 0.2 * plain
