"""Where rows interact, split mode names the cause; where they do not, it is silent and exact."""

import warnings

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import (
    Gauge,
    assert_fits_alike,
    assert_same_logs,
    gauged,
    mlp,
    most_rows,
    pair,
    slow,
)
from tests.support import assert_same_weights, mirrored, regression, sentences

layers, ops = keras.layers, keras.ops
X, Y = regression(12)
both = pytest.mark.parametrize("mode", ["eager", slow("graph")])


def told(make, loss="mse", mode="eager", data=(X, Y), method="train_on_batch", **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = pair(make, loss=loss, mode=mode, **options)
        getattr(model, method)(*data)
    return [str(w.message) for w in caught if w.category is tf_accum.InexactWarning]


def around(fn):
    return lambda: gauged(layers.Dense(4), layers.Lambda(fn, (4,), name="own"), layers.Dense(2))


@both
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / ops.std(x, axis=0),
        lambda x: x - tf.reduce_max(x),
        lambda x: tf.nn.softmax(x, axis=0),
        lambda x: tf.cumsum(x),
        lambda x: 0.7 * x + 0.3 * tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0]))),
        lambda x: tf.einsum("bd,cd,ce->be", x, x, x),
        lambda x: x @ (tf.transpose(x) @ x),
        lambda x: x + tf.reduce_mean(tf.abs(x[:, None] - x[None]), 1),
        lambda x: x + tf.reverse(x, [0]),
        lambda x: x + x[::-1],
        lambda x: x - x[0],
        lambda x: x - x[:1],
        lambda x: tf.concat([x[1:], x[:1]], 0),
        lambda x: x + keras.random.shuffle(x, seed=1),
    ],
)
def test_a_layer_that_mixes_rows(fn, mode):
    (message,) = told(around(fn), mode=mode)
    assert "layer 'own' mixes the rows" in message


@both
@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_work_within_rows_is_silent_though_sizes_coincide(mode):
    def fn(x):
        x = (x - ops.mean(x, -1, keepdims=True)) / ops.std(x, 1)[:, None]
        grid = tf.nn.softmax(x[:, :, None] @ x[:, None, :])
        x += tf.einsum("bij,bj->bi", grid, x) + tf.cumsum(x, axis=1) + x[:, ::-1]
        x += tf.reduce_mean(tf.stack([x, x, x, x]), 0) + tf.reduce_sum(x[None], 0)
        x += tf.reduce_sum(tf.transpose(grid, [1, 0, 2]), 0) + tf.transpose(grid, [1, 0, 2])[0]
        x += tf.reshape(tf.nn.softmax(tf.reshape(grid, [-1, 4])), [-1, 4, 4])[:, 0]
        x += tf.gather(x, tf.argsort(x), batch_dims=1) + tf.concat(tf.split(x, 2, 1)[::-1], 1)
        tf.debugging.assert_less(x, 1e9)
        x += tf.concat([x, 2 * x], 0)[: tf.shape(x)[0]]
        return tf.tanh(0.05 * x)

    assert_fits_alike(pair(around(fn), mode=mode), X, Y, batch_size=12)


def dice_and_cross_entropy(y, logits):
    y, p = tf.cast(y > 0, tf.float32), tf.sigmoid(logits)
    dice = 1 - 2 * tf.reduce_sum(y * p) / tf.reduce_sum(y + p)
    return keras.losses.binary_crossentropy(y, p) + dice


def cox(y, risk):
    at_risk = tf.cast(y[None, :, 0] >= y[:, None, 0], tf.float32)
    return tf.math.log(tf.reduce_sum(at_risk * tf.exp(risk[:, 0]), 1)) - risk[:, 0]


def info_nce(y, embedded):
    logits = tf.matmul(embedded, y, transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(y)[0]), logits)


def by_positives(y, predicted):
    return (y - predicted) ** 2 / (1 + tf.reduce_sum(tf.cast(y > 0, tf.float32)))


@both
@pytest.mark.parametrize("loss", [dice_and_cross_entropy, cox, info_nce, by_positives])
def test_a_loss_that_mixes_rows(loss, mode):
    (message,) = told(mlp, loss, mode)
    assert f"the loss '{loss.__name__}' mixes the rows" in message


def stepping(
    change_gradient=lambda grad: grad,
    afterwards=lambda model: None,
    change_loss=lambda loss, _: loss,
    log=lambda loss: loss,
):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                predicted = self(data[0])
                loss = change_loss(self.compute_loss(*data[:2], predicted), predicted)
            grads = map(change_gradient, tape.gradient(loss, self.weights))
            self.optimizer.apply(list(grads), self.weights)
            afterwards(self)
            return {"loss": log(loss)}

    return lambda: mlp(Own)


class Running(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight([], "zeros", trainable=False)

    def call(self, x):
        self.seen.assign(0.9 * self.seen + tf.reduce_mean(x))
        return x


class Annealing(Running):
    def call(self, x):
        self.seen.assign_add(1.0)
        return x


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_mean(x, 0) ** 2))
        return x


@both
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gauged(layers.Dense(2), layers.BatchNormalization(name="bn")), "layer 'bn'"),
        (lambda: gauged(layers.Dense(2), Penalised(name="p")), "add_loss in 'p'"),
        (lambda: gauged(layers.Dense(2), Running(name="r")), "layer 'r' changes a variable"),
        (lambda: gauged(layers.Dense(2), Annealing(name="a")), "layer 'a' changes a variable"),
        (lambda: gauged(layers.Dense(2), layers.Softmax(0, name="s")), "'s' works along axis 0"),
        (stepping(afterwards=lambda m: tf.norm(m.weights[0])), "reads a variable after"),
        (stepping(log=tf.exp), "the log 'loss' is taken to be a mean"),
        (stepping(change_loss=lambda loss, _: tf.sqrt(loss)), "changes what compute_loss"),
        (stepping(change_loss=lambda loss, p: loss + tf.reduce_sum(p)), "what compute_loss"),
        (stepping(lambda g: g / tf.norm(g) if g.shape == [2] else g), "micro-batch's gradients"),
        (stepping(lambda grad: tf.clip_by_norm(grad, 0.1)), "changes each micro-batch's gradients"),
        (
            stepping(afterwards=lambda m: m.weights[0].assign(m.weights[0] / 2)),
            "changes a variable",
        ),
    ],
)
def test_other_causes(make, cause, mode):
    (message,) = told(make, mode=mode)
    assert cause in message


@both
@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_a_step_may_scale_its_loss_and_add_a_constant(mode):
    twins = pair(stepping(change_loss=lambda loss, _: 1 + loss / 2), mode=mode)
    assert_fits_alike(twins, X, Y, batch_size=12)


@both
@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: tf.reduce_mean((y - p) ** 2),
        lambda y, p: tf.boolean_mask((y - p) ** 2, y > 0),
        lambda y, p: tf.reduce_mean(tf.boolean_mask((y - p) ** 2, y > -0.5)),
    ],
)
def test_a_loss_that_picks_values_or_takes_their_mean_is_exact(loss, mode):
    assert_fits_alike(pair(mlp, loss=loss, mode=mode), X[:11], Y[:11], batch_size=11)


def test_a_loss_that_reduces_in_another_way():
    for loss, taken in ((keras.losses.Dice(), "mean"), (keras.losses.Dice("sum"), "sum")):
        (message,) = told(mlp, loss)
        assert f"is taken to be a {taken}" in message


def test_text_that_is_padded_to_the_longest():
    def make(mask_zero, *more):
        words = layers.TextVectorization(vocabulary=list("abc"), name="words")
        stack = words, layers.Embedding(5, 2, mask_zero=mask_zero)
        return keras.Sequential([keras.Input([], dtype="string"), *stack, *more])

    text = tf.constant(["a", "b c", "c"] * 3 + ["a b c a b"] * 3)
    (message,) = told(lambda: make(False, layers.GlobalAveragePooling1D()), data=(text, Y))
    assert "layer 'words' pads" in message
    model, plain = pair(lambda: make(True))
    with pytest.warns(UserWarning, match="as wide as the batch's longest row"):
        assert_same_logs(model.predict_on_batch(text), plain.predict_on_batch(text))


@both
@pytest.mark.filterwarnings("error:.*gets each batch whole")
def test_rows_are_followed_through_text_and_recurrent_layers(mode):
    def make(*more):
        words = layers.TextVectorization(vocabulary=list("abc"), output_sequence_length=3)
        stack = words, layers.Embedding(5, 2), layers.GRU(2), Gauge()
        return keras.Sequential([keras.Input([], dtype="string"), *stack, *more])

    text = tf.constant(["a", "b c", "c"] * 4)
    twins = pair(make, mode=mode)
    assert_same_logs(*(model.predict_on_batch(text) for model in twins))
    assert most_rows(twins[0]) == 4
    centring = layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), name="own")
    (message,) = told(lambda: make(centring), mode=mode, data=[text], method="predict_on_batch")
    assert "layer 'own' mixes" in message


def test_metrics_that_need_the_whole_batch():
    class Spread(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.reduce_max(y_pred))

    (message,) = told(mlp, mode="graph", compiling=lambda: {"metrics": [Spread(name="spread")]})
    assert "the metric 'spread' counts its updates" in message
    correlation = keras.metrics.PearsonCorrelation(axis=0, name="r")
    (message,) = told(mlp, compiling=lambda: {"metrics": [correlation]})
    assert "the metric 'r' mixes" in message


def test_causes_are_found_under_xla_and_in_evaluate_and_predict():
    make = around(lambda x: x - ops.mean(x, 0))
    assert len(told(make, mode="xla")) == 1
    assert len(told(make, method="test_on_batch")) == 1
    assert len(told(make, method="predict_on_batch", data=[X])) == 1


def test_an_op_of_a_functional_model():
    def make():
        inputs = keras.Input([3])
        return keras.Model(inputs, layers.Dense(2)(inputs - ops.mean(inputs, 0)), name="centred")

    (message,) = told(make)
    assert "model 'centred' mixes" in message


def test_a_metric_and_an_unreduced_loss():
    def largest(y, predicted):
        return tf.reduce_max(y - predicted)

    (message,) = told(mlp, compiling=lambda: {"metrics": [largest]})
    assert "the metric 'largest'" in message

    def twice():
        inputs = keras.Input([3])
        return keras.Model(inputs, [layers.Dense(2)(inputs) for _ in range(2)])

    (message,) = told(twice, [keras.losses.Huber(reduction=None), "mse"], data=(X, [Y, Y]))
    assert "reduction=None" in message


def test_ragged_rows_that_are_padded_without_a_mask():
    class Padding(keras.Model):
        def __init__(self, mask_zero):
            super().__init__()
            table = layers.Embedding(20, 2, mask_zero=mask_zero)
            self.rest = keras.Sequential([table, layers.GlobalAveragePooling1D()])

        def call(self, x):
            return self.rest(x.to_tensor())

    data = tf.RaggedTensor.from_tensor(sentences(12)[0], padding=0), Y
    (message,) = told(lambda: Padding(False), data=data)
    assert "pads ragged rows" in message
    assert told(lambda: Padding(True), data=data) == []


@pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
def test_a_batch_that_needs_no_splitting_is_plain_training():
    def make():
        return gauged(layers.Dense(2), layers.BatchNormalization())

    twins = pair(make, loss=info_nce, size=12)
    for model in twins:
        model.train_on_batch(X, Y)
    assert_same_weights(*twins)


def test_replicas_that_exchange_values_are_refused():
    def make():
        return gauged(layers.Dense(2), layers.BatchNormalization(synchronized=True))

    with (
        pytest.warns(tf_accum.InexactWarning),
        pytest.raises(ValueError, match="synchronized=True"),
    ):
        pair(make, strategy=mirrored())[0].fit(X, Y, verbose=0)
