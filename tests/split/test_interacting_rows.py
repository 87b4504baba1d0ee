"""Where rows interact, split mode takes two passes; where they do not, one. Both are exact."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.split.comparing import (
    Gauge,
    assert_fits_alike,
    assert_same_logs,
    gauged,
    mlp,
    most_rows,
    pair,
    plan_of,
    slow,
)
from tests.support import assert_same_weights, mirrored, regression, sentences

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, ops = keras.layers, keras.ops
X, Y = regression(16)
both = pytest.mark.parametrize("mode", ["eager", slow("graph")])


def explained(make, loss="mse", mode="eager", data=(X, Y), **options):
    """Checks two steps against plain Keras."""
    twins = pair(make, loss=loss, mode=mode, **options)
    assert_fits_alike(twins, *data, batch_size=16)
    return tf_accum.explain(twins[0])


def around(fn):
    return lambda: gauged(layers.Dense(4), layers.Lambda(fn, (4,), name="own"), layers.Dense(2))


@tf.function
def centred(x):
    return x - tf.reduce_mean(x, 0)


@tf.custom_gradient
def with_normalised_gradient(x):
    return tf.identity(x), lambda grad: grad / tf.norm(grad)


@tf.custom_gradient
def with_clipped_gradient(x):
    return tf.identity(x), lambda grad: tf.clip_by_value(grad, -0.01, 0.01)


MIXERS = {
    "deviation": coupled.standardised,
    "maximum": lambda x: x - tf.reduce_max(x),
    "softmax": lambda x: tf.nn.softmax(x, axis=0),
    "cumsum": lambda x: tf.cumsum(x) / 4,
    "shuffle": lambda x: x + keras.random.shuffle(x, seed=1),
    "einsum": lambda x: tf.einsum("bd,cd,ce->be", x, x, x) / 50,
    "matmul": lambda x: x @ (tf.transpose(x) @ x) / 50,
    "pairs": lambda x: x + tf.reduce_mean(tf.abs(x[:, None] - x[None]), 1),
    "reverse": lambda x: x + x[::-1] * tf.reverse(x, [0]),
    "first": lambda x: x - x[0] * x[:1],
    "shift": lambda x: tf.concat([x[1:], x[:1]], 0),
    "halves": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [2, -1, 4]), 0), [-1, 4]),
    "neighbours": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 32])), [-1, 4]),
    "count": lambda x: x * 8 / tf.cast(tf.shape(x)[0], x.dtype),
    "position": lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None] / 16,
    "table": lambda x: x * np.linspace(0, 1, 16, dtype="float32")[:, None],
    "indices": lambda x: tf.gather(x, tf.argmax(x, 1)),
    "integer maximum": lambda x: x / tf.cast(1 + tf.reduce_max(tf.cast(x, tf.int32) ** 2), x.dtype),
    "function": centred,
    "branch": lambda x: tf.cond(x[0, 0] > 99, lambda: x, lambda: centred(x)),
    "loop": lambda x: tf.scan(lambda total, row: total / 2 + row, x),
    "python": lambda x: tf.ensure_shape(tf.py_function(centred, [x], x.dtype), x.shape),
    "gradient": with_normalised_gradient,
    "clipped gradient": with_clipped_gradient,
    "static rows": lambda x: x / (x.shape[0] / 8),
    "stateful draw": lambda x: x + tf.random.normal(tf.shape(x)),
}


# These need the number of rows, or a row's place, and nothing that another row has computed.
IN_ONE_PASS = "count", "position", "table", "clipped gradient", "static rows", "stateful draw"


@pytest.mark.parametrize("name", [next(iter(MIXERS)), *map(slow, list(MIXERS)[1:])])
@both
def test_a_layer_that_mixes_rows(name, mode):
    # TensorFlow's stateful generator draws other numbers in a graph than eagerly.
    twins = pair(around(MIXERS[name]), mode=mode)
    twins[1].run_eagerly = mode == "eager"
    assert_fits_alike(twins, X, Y, batch_size=16)
    text = tf_accum.explain(twins[0])
    if name == "stateful draw" and mode == "eager":
        assert "Why two: the model's step draws from TensorFlow's stateful generator" in text
    elif name in IN_ONE_PASS:
        assert plan_of(twins[0]) == "OnePass"
    else:
        assert (
            "Why two: the model's step" if name == "gradient" else "Why two: layer 'own' "
        ) in text


@both
def test_work_within_rows_takes_one_pass_though_sizes_coincide(mode):
    def fn(x):
        x = (x - ops.mean(x, -1, keepdims=True)) / ops.std(x, 1)[:, None]
        grid = tf.nn.softmax(x[:, :, None] @ x[:, None, :])
        x += tf.einsum("bij,bj->bi", grid, x) + tf.cumsum(x, axis=1) + x[:, ::-1]
        x += tf.reduce_mean(tf.stack([x, x, x, x]), 0) + tf.reduce_sum(x[None], 0)
        x += tf.reduce_sum(tf.transpose(grid, [1, 0, 2]), 0) + tf.transpose(grid, [1, 0, 2])[0]
        x += tf.reshape(tf.nn.softmax(tf.reshape(grid, [-1, 4])), [-1, 4, 4])[:, 0]
        x += tf.gather(x, tf.argsort(x), batch_dims=1) + tf.concat(tf.split(x, 2, 1)[::-1], 1)
        tf.debugging.assert_less(x, 1e9)
        x += tf.function(tf.nn.silu)(x)[: tf.shape(x)[0]] + tf.ones([tf.shape(x)[0], 4])
        return tf.tanh(0.05 * x)

    assert "OnePass" in explained(around(fn), mode=mode)


@pytest.mark.parametrize("mode", ["eager", slow("graph"), slow("xla")])
@pytest.mark.parametrize("loss", coupled.LOSSES)
def test_a_loss_that_mixes_rows(loss, mode):
    why = "Why one" if loss is coupled.by_positives else f"Why two: the loss '{loss.__name__}' "
    assert why in explained(mlp, loss, mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.Dice(),
        keras.losses.Tversky(reduction="sum"),
        lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2)),
        lambda y, p: tf.reduce_sum((y - p) ** 2) / 20,
        lambda y, p: tf.boolean_mask((y - p) ** 2, y > 0),
        lambda y, p: tf.reshape((y - p) ** 2, [p.shape[0], -1]),
    ],
)
def test_a_loss_that_reduces_or_picks_by_itself(loss):
    def make():
        return gauged(layers.Dense(2, "sigmoid"))

    explained(make, loss, "graph", (X, np.abs(Y)))


@both
def test_a_loss_that_takes_the_plain_mean_stays_in_one_pass(mode):
    def loss(y, predicted):
        return tf.reduce_mean((y - predicted) ** 2) + 0.5 * ops.mean(tf.abs(y - predicted))

    assert "OnePass" in explained(mlp, loss, mode)


@both
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (coupled.Router, "sums over rows"),
        (coupled.Running, "sums over rows"),
        slow(coupled.Annealing, None),
        slow(layers.BatchNormalization, "sums over rows"),
        slow(lambda name: layers.Softmax(0, name=name), "compares rows"),
        slow(lambda name: layers.SpectralNormalization(layers.Dense(2), name=name), None),
    ],
)
def test_other_layers(layer, cause, mode):
    text = explained(lambda: gauged(layers.Dense(2), layer(name="it")), mode=mode)
    assert (f"Why two: layer 'it' {cause}" if cause else "Why one") in text


@pytest.mark.slow
def test_a_stateful_recurrent_layer_keeps_each_rows_state():
    def make():
        stack = layers.Reshape([3, 1]), layers.GRU(2, stateful=True)
        return keras.Sequential([keras.Input([3], 16), layers.Dense(3), Gauge(), *stack])

    assert "OnePass" in explained(make, mode="graph")


@pytest.mark.slow
def test_a_layer_that_needs_values_runs_whole_and_its_layers_are_split():
    class Peeking(keras.Model):
        def __init__(self):
            super().__init__(name="peeking")
            self.body = mlp()

        def call(self, x):
            x = self.body(x)
            return x / float(np.abs(x.numpy()).max())

    twins = pair(Peeking, mode="eager")
    twins[1].run_eagerly = True
    assert_fits_alike(twins, X, Y, batch_size=16)
    assert "model 'peeking' cannot be traced" in tf_accum.explain(twins[0])


class Spread(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(tf.reduce_max(y_pred))


class Distance(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(tf.norm(y_true - y_pred, axis=1))


def largest(y, predicted):
    return tf.reduce_max(y - predicted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "metric", [Spread, Distance, lambda: largest, lambda: keras.metrics.PearsonCorrelation(axis=0)]
)
def test_a_metric_over_rows_costs_no_second_pass(metric):
    assert "OnePass" in explained(mlp, compiling=lambda: {"metrics": [metric()]})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_evaluate_and_predict(mode):
    twins = pair(around(coupled.standardised), loss=coupled.cox, mode=mode)
    assert_same_logs(*(model.evaluate(X, Y, 11, verbose=0) for model in twins))
    assert_same_logs(*(model.predict(X, 11, verbose=0) for model in twins))
    assert most_rows(twins[0]) == 4


@pytest.mark.slow
def test_an_op_of_a_functional_model_and_an_unreduced_loss():
    def make(fn):
        inputs = keras.Input([3])
        x = Gauge()(fn(inputs))
        return keras.Model(inputs, [layers.Dense(2, name=n)(x) for n in "ab"], name="own")

    def centred(x):
        return (h := layers.Dense(3)(x)) - ops.mean(h, 0)

    data = X, [Y, Y]
    text = explained(lambda: make(centred), ["mse"] * 2, data=data)
    assert "model 'own' sums over rows" in text
    loss = [keras.losses.Huber(reduction=None), "mse"]
    assert "sums over rows" in explained(lambda: make(ops.tanh), loss, "graph", data)


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 5])
def test_text_that_is_padded(length):
    def make():
        words = layers.TextVectorization(vocabulary=list("abc"), output_sequence_length=length)
        stack = words, layers.Embedding(5, 2), Gauge(), layers.GRU(2)
        return keras.Sequential([keras.Input([], dtype="string"), *stack])

    text = tf.constant(["a", "b c", "c"] * 4 + ["a b c a b"] * 4)
    twins = pair(make)
    assert_fits_alike(twins, text, Y, batch_size=16)
    assert plan_of(twins[0]) == "OnePass"
    assert_same_logs(*(model.predict_on_batch(text) for model in twins))


@pytest.mark.slow
@both
def test_ragged_rows_that_are_padded_without_a_mask(mode):
    class Padding(keras.Model):
        def __init__(self):
            super().__init__()
            stack = layers.Embedding(20, 2), Gauge(), layers.GlobalAveragePooling1D()
            self.rest = keras.Sequential(stack)

        def call(self, x):
            return self.rest(x.to_tensor())

    explained(Padding, mode=mode, data=(tf.RaggedTensor.from_tensor(sentences()[0], padding=0), Y))


def by_loop(y, predicted):
    return tf.map_fn(lambda row: tf.reduce_sum(row**2), y - predicted)


class Looping(layers.Layer):
    def call(self, x):
        return tf.map_fn(tf.tanh, x)


@pytest.mark.slow
@both
def test_a_declaration_gives_one_pass(mode):
    def run(declare):
        loss = declare(lambda y, predicted: by_loop(y, predicted))
        return explained(lambda: gauged(layers.Dense(2), declare(Looping())), loss, mode)

    assert "TwoPasses" in run(lambda thing: thing)
    assert "OnePass" in run(tf_accum.row_wise)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_declared_layers_within_two_passes(mode):
    @tf_accum.row_wise
    def outside(x):
        return tf.ensure_shape(tf.py_function(tf.sin, [x], x.dtype), x.shape)

    assert "held where" not in explained(
        lambda: gauged(layers.Dense(2), tf_accum.row_wise(Looping())), coupled.cox, mode
    )
    assert "OnePass" in explained(around(outside), mode=mode)
    assert "held where" not in explained(around(outside), coupled.cox, mode)


def test_a_declaration_does_not_cover_state_or_subclasses():
    kind = tf_accum.row_wise(type("Declared", (coupled.Running,), {}))
    assert "TwoPasses" in explained(lambda: gauged(layers.Dense(2), kind()))

    class Centring(Gauge):
        def call(self, x):
            return centred(x)

    assert "TwoPasses" in explained(lambda: gauged(layers.Dense(2), Centring()))
    with pytest.raises(TypeError, match="row_wise takes a layer"):
        tf_accum.row_wise("mse")


@pytest.mark.parametrize("mode", ["graph", slow("xla")])
def test_a_language_model_stays_in_one_pass(mode):
    def make():
        ids = keras.Input([None], dtype="int32")
        x = Gauge()(layers.Embedding(20, 4, mask_zero=True)(ids))
        x = x + layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x, use_causal_mask=True)
        return keras.Model(ids, layers.Dense(20)(layers.LayerNormalization()(x)))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=3)
    twins = pair(make, loss=loss, mode=mode, compiling=lambda: {"metrics": ["accuracy"]})
    twins[1].jit_compile = mode == "xla"
    assert_fits_alike(twins, *sentences(16), batch_size=16)
    assert plan_of(twins[0]) == "OnePass"


def test_one_pass_warns_if_it_is_forced_against_a_cause():
    model, _ = pair(mlp, loss=coupled.cox, mode="eager", component="OnePass")
    with pytest.warns(tf_accum.InexactWarning, match="the loss 'cox' compares rows, but OnePass"):
        model.train_on_batch(X, Y)
    assert "May be inexact: the loss 'cox'" in tf_accum.explain(model)


def test_one_pass_is_not_forced_on_state_that_needs_the_whole_batch():
    twins = pair(lambda: gauged(layers.Dense(2), layers.BatchNormalization()), component="OnePass")
    with pytest.warns(UserWarning, match="OnePass cannot be forced: layer 'batch_norm"):
        assert plan_of(assert_fits_alike(twins, X, Y, batch_size=len(X))) == "TwoPasses"


def test_a_batch_that_needs_no_splitting_is_plain_training():
    def make():
        return gauged(layers.Dense(2), layers.BatchNormalization())

    twins = pair(make, loss=coupled.info_nce, size=16)
    for model in twins:
        model.train_on_batch(X, Y)
    assert_same_weights(*twins)
    assert plan_of(twins[0]) == "WholeBatch"


def test_explain():
    model, plain = pair(mlp, loss=coupled.info_nce, mode="eager", size=5)
    assert "plain Keras" in tf_accum.explain(plain)
    assert "micro-batches of 5" in tf_accum.explain(model)
    model.train_on_batch(X, Y)
    assert re.sub(r"dense_\d+", "dense", tf_accum.explain(model)).splitlines() == [
        "Training batches of 16 run as 4 micro-batches of 5, in two passes (TwoPasses).",
        "  Why two: the loss 'info_nce' compares rows.",
        "  Stages: the step runs in 3.",
        "  Kept: 1 tensor between stages, at most 128 B at once, from layer 'dense'.",
        "Why 5: it is the micro_batch_size that was given.",
    ]
    model.compile("sgd", "mse", run_eagerly=True)
    model.test_on_batch(X, Y)
    assert tf_accum.explain(model).startswith("Evaluation batches of 16 run as 4 micro-batches")
    assert "An update takes 3 batches" in tf_accum.explain(tf_accum.accumulate(plain, 3))
    with pytest.raises(TypeError, match="must be a Keras model"):
        tf_accum.explain(model.optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Dropout(0.3),
        coupled.Router,
        layers.BatchNormalization,
        lambda: layers.BatchNormalization(synchronized=True),
    ],
)
def test_replicas_give_what_plain_keras_gives_on_them(layer, mode):
    def make():
        return gauged(layers.Dense(2), layer())

    twins = pair(make, None, coupled.info_nce, 3, mode, mirrored(), shares_strategy=True)
    assert_fits_alike(twins, X, Y, batch_size=16, size=3)


@pytest.mark.slow
@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
@pytest.mark.parametrize("scale", [None, 8.0, 3e38])
def test_each_replica_clips_its_own_gradient(clip, scale):
    def optimizer():
        own = keras.optimizers.SGD(0.1, **{clip: 0.05})
        return keras.optimizers.LossScaleOptimizer(own, scale) if scale else own

    twins = pair(mlp, optimizer, coupled.info_nce, 3, "graph", mirrored(), shares_strategy=True)
    assert_fits_alike(twins, X, 50 * Y, batch_size=16, size=3, updates=scale != 3e38)
