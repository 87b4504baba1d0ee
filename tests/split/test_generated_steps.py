"""Steps with wide outputs, code of their own, state and draws: exact, and in less memory."""

import random
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split.comparing import assert_same_logs, slow
from tests.support import mirrored

layers = keras.layers
ROWS, TOKENS, CLASSES, SIZE = 48, 16, 1500, 3
_data = np.random.default_rng(0)
X = _data.normal(size=[ROWS, TOKENS, 4]).astype("float32")
Y = _data.integers(CLASSES, size=[ROWS, TOKENS], dtype="int32")
DTYPES = [
    "int32",
    "float16",
    "bool",
    "float32",
    "int64",
    "uint8",
    "float64",
    "bfloat16",
    "int8",
    "complex64",
    "int16",
]


class Remembering(layers.Layer):
    """Reads its state, and then writes to it what the whole batch has chosen."""

    def __init__(self, dtype):
        super().__init__(autocast=False)
        self.uses = tf.Variable(tf.zeros([8], dtype), trainable=False)

    def call(self, h):
        codes = tf.argmax(h, -1, "int32")
        seen = tf.cast(tf.gather(tf.identity(self.uses), codes), h.dtype)
        counts = tf.math.bincount(codes, minlength=8, maxlength=8)
        self.uses.assign(tf.cast(counts % 3, self.uses.dtype))
        return h / (1 + seen[..., None])


class Own(layers.Layer):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.seeds = fn, keras.random.SeedGenerator(1)
        self.table, self.calls = (
            self.add_weight([5, 8]),
            self.add_weight((), "zeros", trainable=False),
        )

    def call(self, h):
        return self.fn(self, h)


def drawn_timesteps(s, h):
    steps = keras.random.randint(tf.shape(h)[:1], 0, 5, seed=s.seeds)
    return h + tf.gather(s.table.value, steps)[:, None]


def dropout_in_a_function(s, h):
    return tf.function(lambda x: keras.random.dropout(x, 0.3, seed=s.seeds))(h)


def stateful_noise(s, h):
    return h + 0.1 * tf.random.normal(tf.shape(h), seed=3)


def counter_in_a_branch(s, h):
    h = tf.cond(s.calls < 9, lambda: tf.tanh(h * (s.calls + 1)), lambda: h)
    s.calls.assign_add(1)
    return h


def penalty_in_the_gradient(s, h):
    return tf.custom_gradient(lambda x: (x * 1, lambda grad: grad + 1e-4 * x))(h)


def by_the_static_rows(s, h):
    flat = tf.reshape(h, [ROWS * TOKENS, 8])
    return tf.reshape(
        flat - tf.reduce_mean(flat, 0) if h.shape[0] == ROWS else 0 * flat, tf.shape(h)
    )


def recomputed(s, h):
    return tf.recompute_grad(tf.tanh)(h)


OWN = [
    drawn_timesteps,
    dropout_in_a_function,
    stateful_noise,
    counter_in_a_branch,
    penalty_in_the_gradient,
    by_the_static_rows,
    recomputed,
]
STOCK = [layers.BatchNormalization, lambda: layers.GaussianNoise(0.1), lambda: layers.Dropout(0.2)]


def per_token(y, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(y, tf.int32), logits)


def preference(y, logits):
    better, worse = tf.split(tf.reduce_mean(per_token(y, logits), 1), 2)
    return tf.reduce_mean(tf.nn.softplus(better - worse))


def of_totals(y, logits):
    return tf.math.log(tf.reduce_sum(per_token(y, logits))) + tf.reduce_max(logits) / 10


def sure_share(y, logits):
    return tf.reduce_sum(tf.nn.relu(logits)) / tf.reduce_sum(tf.abs(logits))


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.loss(batch[1], self(batch[0], training=True)))
        grads, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.1)
        self.optimizer.apply(grads, self.trainable_weights)
        return {"loss": loss, "norm": norm, "after": tf.norm(self.trainable_weights[0])}


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return tf.reduce_mean(self.loss(y, y_pred)) + tf.reduce_mean(y_pred) ** 2


def make_model(seed):
    """Any eleven seeds in a row have each dtype, layer, loss and kind of model."""
    keras.utils.set_random_seed(seed)
    choose = random.Random(seed)
    middle = [Remembering(DTYPES[seed % len(DTYPES)]), Own(OWN[seed % len(OWN)])]
    middle += [make() for make in choose.sample(STOCK, choose.randint(0, 2))]
    choose.shuffle(middle)
    kind = [OwnStep, OwnLoss, keras.Sequential][seed % 3]
    model = kind(
        [keras.Input([TOKENS, 4]), layers.Dense(8, "tanh"), *middle, layers.Dense(CLASSES)]
    )
    optimizer = choose.choice(
        [keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.01, epsilon=1e-2)]
    )
    model.compile(
        optimizer, [per_token, preference, of_totals][seed // 3 % 3], metrics=[sure_share]
    )
    return model


def trained(seed, parts=1, strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        model = make_model(seed)
    model = tf_accum.accumulate(model, **options) if options else model
    keras.utils.set_random_seed(0)
    batches = list(zip(np.array_split(X, parts), np.array_split(Y, parts), strict=True))
    logs = [[model.train_on_batch(*x, return_dict=True) for x in batches][-1] for _ in range(3)]
    own = [layer.uses for layer in model.layers if isinstance(layer, Remembering)]
    return model, logs, [each.numpy().astype(complex) for each in [*model.variables, *own]]


def assert_same_training(found, expected):
    assert_same_logs(found[1], expected[1], 1e-4)
    for ours, plain in zip(found[2], expected[2], strict=True):
        np.testing.assert_allclose(ours, plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 11))])
def test_a_generated_step(seed, request):
    found, expected = trained(seed, micro_batch_size=SIZE), trained(seed)
    assert_same_training(found, expected)
    assert_same_training(trained(seed, 5, steps=5), expected)
    size = [SIZE, "auto"][seed % 2]
    assert_same_training(
        trained(seed, strategy=mirrored(), micro_batch_size=size, global_batch=True), expected
    )
    if request.node.get_closest_marker("slow"):
        peaks = [peak_bytes(each.train_on_batch, X, Y) for each, *_ in (found, expected)]
        assert peaks[0] < 0.3 * peaks[1]


def through_python(y, logits):
    own = tf.py_function(lambda each: tf.reduce_logsumexp(each, -1), [logits], logits.dtype)
    return tf.reshape(own, tf.shape(y))


def sorted_over_rows(y, logits):
    return per_token(y, tf.math.cumsum(logits, 0) / ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "op"), [(through_python, "EagerPyFunc"), (sorted_over_rows, "Cumsum")]
)
def test_a_step_that_cannot_be_cut_says_so_once_and_takes_no_more_memory(loss, op):
    twins = [keras.Sequential([keras.Input([TOKENS, 4]), layers.Dense(CLASSES)]) for _ in "ab"]
    for model in twins:
        model.compile("sgd", loss)
    tf_accum.accumulate(twins[0], micro_batch_size=SIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (ROWS, ROWS - 6):
            twins[0].train_on_batch(X[:rows], Y[:rows])
    (message,) = [str(each.message) for each in caught if "saves little" in str(each.message)]
    assert f"the loss '{loss.__name__}'" in message and op in message
    # Now and then a thread is late to let go of a tensor, which makes three in the place of two.
    ours, plain = (min(peak_bytes(x.train_on_batch, X, Y) for _ in range(5)) for x in twins)
    assert ours <= 1.02 * plain
