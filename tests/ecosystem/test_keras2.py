"""Split mode for `tf_keras` models gives what plain Keras 2 gives."""

import copy
import importlib
import inspect
import operator

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_accum
from tests.ecosystem.keras2 import (
    Gauge,
    assert_fits_alike,
    each_mode,
    layers,
    made,
    mlp,
    most_rows,
    normal,
    stack,
)
from tests.sizing.rigs import Trap
from tests.support import ROOT, assert_same_weights, mirrored, weights_of
from tf_accum.cli.local_cluster import LocalCluster

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
X, Y = normal(25, 3), normal(25, 2, seed=1)
IDS = np.random.default_rng(0).integers(1, 20, (25, 6)) * (
    np.arange(6) < np.arange(25)[:, None] % 7
)
IDS[4:8] = 0  # A whole micro-batch of padding.
optimizers = tf_keras.optimizers


@pytest.fixture(autouse=True)
def autograph_has_no_complaint(caplog):
    yield
    assert not [x for x in caplog.get_records("call") if "AutoGraph" in x.getMessage()]


def mse(**more):
    return lambda: {"loss": "mse", **more}


@each_mode
def test_keras_own_step_takes_one_pass(mode):
    def options():
        metrics = ["mae", tf_keras.metrics.RootMeanSquaredError()]
        return {"loss": "mse", "metrics": metrics, "weighted_metrics": ["mse"], **mode}

    model = assert_fits_alike(
        lambda: mlp(kernel_regularizer="l2"),
        options,
        X,
        Y,
        sample_weight=np.abs(X[:, 0]),
        validation_data=(X[:17], Y[:17]),
        plan="OnePass",
    )
    plain = made(mlp, mse())
    plain.set_weights(model.get_weights())
    np.testing.assert_allclose(model.predict(X, 10, 0), plain.predict(X, 10, 0), atol=1e-6)
    assert most_rows(model) == 4
    assert type(model.optimizer) is optimizers.Adam and int(model.optimizer.iterations) == 6


OPTIMIZERS = {
    "clipped": lambda: optimizers.Adam(0.01, clipnorm=0.01),
    "averaged": lambda: optimizers.AdamW(0.01, 0.1, use_ema=True, global_clipnorm=0.1),
    "legacy": lambda: optimizers.legacy.Adagrad(0.1, clipvalue=0.01),
    "scheduled": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.5, 6), 0.9),
    "scaled": lambda: tf_keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1)),
}


def tagger():
    inner = layers.Embedding(20, 6, mask_zero=True), layers.Dense(4, "softmax")
    return stack(*inner, shape=[6], dtype="int32")


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_masks_and_repeated_ids_under_each_kind_of_optimizer(optimizer):
    def options():
        loss = "sparse_categorical_crossentropy"
        return {"optimizer": optimizer(), "loss": loss, "metrics": ["accuracy"]}

    assert_fits_alike(tagger, options, IDS, IDS % 4, plan="OnePass")


def two_heads():
    ids = tf_keras.Input([6], dtype="int32")
    tokens = Gauge()(layers.Embedding(20, 5, mask_zero=True)(ids))
    pooled = layers.Dense(2, name="row")(tf.reduce_sum(tokens, 1))
    return tf_keras.Model(ids, [layers.Dense(4, "softmax", name="token")(tokens), pooled])


@pytest.mark.parametrize("reductions", [("auto", "auto"), ("auto", "sum"), ("sum", "sum")])
def test_outputs_with_their_own_divisors(reductions):
    def options():
        kinds = tf_keras.losses.SparseCategoricalCrossentropy, tf_keras.losses.Huber
        losses = [kind(reduction=each) for kind, each in zip(kinds, reductions, strict=True)]
        return {"optimizer": optimizers.SGD(0.01), "loss": losses, "loss_weights": [2.0, 0.5]}

    assert_fits_alike(two_heads, options, IDS, [IDS % 4, Y], plan="OnePass")


def dice(y_true, y_pred):
    return 1 - tf.reduce_sum(y_true * y_pred) / tf.reduce_sum(y_true**2 + y_pred**2)


class Router(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.reduce_mean(x, 0) ** 2))
        self.add_metric(tf.reduce_max(x), name="busiest")
        return x


class Branching(layers.Layer):
    def call(self, x):
        if tf.reduce_mean(x) > 0:  # It needs AutoGraph.
            return x * 2
        return x


def with_layer(make):
    return lambda: stack(layers.Dense(4, "tanh"), make(), layers.Dense(2))


@each_mode
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (mlp, dice),
        (with_layer(Router), "mse"),
        (with_layer(Branching), "mse"),
        (with_layer(layers.BatchNormalization), "mse"),
    ],
    ids=["loss", "add_loss", "branch", "norm"],
)
def test_rows_that_interact_take_two_passes(make, loss, mode):
    model = assert_fits_alike(make, lambda: {"loss": loss, **mode}, X, Y, plan="TwoPasses")
    assert most_rows(model) == 4


def test_an_activity_regulariser_takes_one_pass():
    model = assert_fits_alike(lambda: mlp(activity_regularizer="l2"), mse(), X, Y, plan="OnePass")
    assert most_rows(model) == 4


def doubting(y_true, y_pred):
    if len(tf.shape(y_pred)) > 1:  # It needs AutoGraph.
        return tf.reduce_sum(tf.square(y_true - y_pred), 1)
    return y_pred


class Doubting(layers.Layer):
    def call(self, x):
        return x * len(tf.shape(x))


@pytest.mark.parametrize("mode", [{}, {"jit_compile": True}], ids=["graph", "xla"])
@pytest.mark.parametrize(("size", "plan"), [(4, "OnePass"), ({}, "WholeBatch")])
def test_autograph_converts_what_it_does_in_plain_keras(size, plan, mode):
    def options():
        return {"loss": doubting, "metrics": [doubting], **mode}

    model = assert_fits_alike(with_layer(Doubting), options, X[:20], Y[:20], size=size, plan=plan)
    assert model.predict(X, verbose=0).shape == Y.shape


@each_mode
def test_fused_batch_norm_runs_in_stages(mode):
    def make():
        convolution = layers.Conv2D(3, 2, use_bias=False)
        rest = layers.BatchNormalization(momentum=0.5), Gauge(), layers.Flatten(), layers.Dense(2)
        return stack(convolution, *rest, shape=[3, 3, 2])

    model = assert_fits_alike(make, mse(**mode), normal(25, 3, 3, 2), Y, validation_split=0.2)
    assert model.layers[2].fused and most_rows(model) == 4
    assert "Stages" in (text := tf_accum.explain(model)) and "whole batch is held" not in text


class Attention(layers.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.inner = layers.MultiHeadAttention(2, 3, dropout=dropout, use_bias=False)

    def call(self, x):
        return x + self.inner(x, x)


def residual():
    """Keras 2 makes a layer of each operator."""
    x = tf_keras.Input([5, 4])
    shifted = layers.Lambda(tf.tanh)(x + layers.Dense(4)(x))[:, 1:] * 2
    return tf_keras.Model(x, tf.reshape(shifted, [tf.shape(x)[0], 16]))


SEQUENCE_LAYERS = {
    "operators": lambda: [residual()],
    "attention": lambda: [Attention(), layers.LayerNormalization(), layers.Flatten()],
    "lstm": lambda: [layers.Bidirectional(layers.LSTM(3))],
    "gru": lambda: [layers.Masking(), layers.GRU(3)],
    "convolution": lambda: [layers.Conv1D(3, 2, dilation_rate=2), layers.GlobalMaxPool1D()],
}


@pytest.mark.parametrize(("loss", "plan"), [("mse", "OnePass"), (dice, "TwoPasses")])
@pytest.mark.parametrize("inner", SEQUENCE_LAYERS.values(), ids=SEQUENCE_LAYERS)
def test_keras_own_layers_keep_rows_apart(inner, loss, plan):
    def make():
        return stack(layers.Dense(4), *inner(), Gauge(), layers.Dense(2), shape=[5, 3])

    def options():
        return {"loss": loss, "optimizer": optimizers.SGD(0.1)}

    model = assert_fits_alike(make, options, normal(25, 5, 3), Y, plan=plan)
    assert most_rows(model) == 4 and "whole batch is held" not in tf_accum.explain(model)


@pytest.mark.parametrize(("loss", "plan"), [("mse", "OnePass"), (dice, "TwoPasses")])
def test_dropout_draws_the_same_numbers_at_any_size(loss, plan):
    def trained(size, rate=0.5):
        def make():
            inner = Attention(rate), layers.Dropout(rate), layers.Flatten(), layers.Dense(2)
            return stack(layers.Dense(4), *inner, shape=[5, 3])

        model = made(make, lambda: {"loss": loss, "optimizer": optimizers.SGD(0.1)})
        tf_accum.accumulate(model, micro_batch_size=size)
        model.fit(normal(25, 5, 3), Y, batch_size=10, shuffle=False, verbose=0)
        assert plan in (text := tf_accum.explain(model)) and "whole batch is held" not in text
        return weights_of(model)

    assert_same_weights(trained(3), whole := trained(10))
    assert np.abs(trained(10, 0.0)[-1] - whole[-1]).max() > 1e-4


def test_dropout_draws_anew_for_each_row_batch_and_replica():
    strategy = mirrored()
    with strategy.scope():
        layer = tf_accum.micro_batched(layers.Dropout(0.25, seed=1), 2)
    step = tf.function(lambda x: strategy.run(layer, [x], {"training": True}))
    drawn = np.concatenate([x for _ in range(2) for x in step(tf.ones([5, 200])).values]) == 0
    assert len(np.unique(drawn, axis=0)) == 20 and abs(drawn.mean() - 0.25) < 0.03


def test_dropout_from_a_generator_draws_plain_keras_numbers():
    make = with_layer(lambda: layers.Dropout(0.5, seed=3, rng_type="stateful"))
    assert most_rows(assert_fits_alike(make, mse(), X, Y)) == 4


class OwnStep(tf_keras.Sequential):
    """It calls the optimizer twice, for different variables, and uses the weights in between."""

    def train_step(self, data):
        x, y = data
        for variables in (self.trainable_variables[:2], self.trainable_variables[2:]):
            with tf.GradientTape() as tape:
                loss = dice(y, self(x, training=True))
            self.optimizer.minimize(loss, variables, tape=tape)
        return {"loss": loss}


class Contrastive(tf_keras.Sequential):
    def train_step(self, data):
        x, _ = data
        with tf.GradientTape() as tape:
            logits = tf.matmul(self(x), self(x[:, ::-1]), transpose_b=True)
            loss = tf.reduce_mean(tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits))
        grads = tape.gradient(loss, self.trainable_variables)
        if self.jit_compile and loss > 0.1:  # Keras 2 converts this only for XLA.
            grads = [grad / 2 for grad in grads]
        self.optimizer.apply_gradients(zip(grads, self.trainable_variables, strict=True))
        return {"loss": loss}


SIZES = {"fixed": 4, "whole": 10, "auto": {}}


@each_mode
@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("kind", [OwnStep, Contrastive])
def test_a_step_of_the_models_own(kind, size, mode):
    def options():
        return {"optimizer": optimizers.legacy.SGD(0.1, 0.9), **mode}

    model = assert_fits_alike(lambda: mlp(kind), options, X[:20], Y[:20], size=size)
    assert size != 4 or most_rows(model) == 4


class Gan(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(), stack(layers.Dense(3), layers.Dense(1), shape=[2])
        self.others = optimizers.Adam(0.01), optimizers.legacy.RMSprop(0.01)
        self.tracker = tf_keras.metrics.Mean("gap")

    def train_step(self, data):
        noise, real = data
        for sign, part, optimizer in zip((1, -1), self.layers, self.others, strict=False):
            with tf.GradientTape() as tape:
                fake = self.critic(self.generator(noise))
                gap = sign * dice(tf.sigmoid(fake), tf.sigmoid(self.critic(real)))
            optimizer.minimize(gap, part.trainable_variables, tape=tape)
        self.tracker.update_state(gap)
        return {"gap": self.tracker.result()}


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}], ids=["graph", "eager"])
@pytest.mark.parametrize("size", [4, {}], ids=["fixed", "auto"])
def test_optimizers_that_were_not_compiled(size, mode):
    assert_fits_alike(Gan, lambda: mode, X, Y, size=size)


@pytest.mark.parametrize(("loss", "plan"), [("mse", "OnePass"), (dice, "TwoPasses")])
def test_a_memory_limit_chooses_the_size_of_a_model_that_is_not_built(loss, plan):
    def make():
        wide = layers.Dense(1024, "tanh")
        return tf_keras.Sequential([wide, layers.LayerNormalization(), layers.Dense(2)])

    def options():
        return {"loss": loss, "optimizer": optimizers.SGD(0.001, 0.9)}

    data, size = (normal(4096, 3), normal(4096, 2)), {"memory_limit": "16MiB"}
    assert_fits_alike(make, options, *data, size=size, plan=plan, batch_size=2048)


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}], ids=["graph", "eager"])
@pytest.mark.parametrize("inner", [layers.Layer, layers.BatchNormalization])
def test_a_batch_that_runs_out_of_memory_runs_again_and_counts_once(inner, mode):
    trap = Trap(most=5)
    functions = iter([tf.identity, tf_accum.row_wise(trap)])

    def make():
        trapped = layers.Lambda(next(functions))
        return stack(layers.Dense(4, "tanh"), inner(), trapped, layers.Dense(2))

    def options():
        return {"loss": "mse", "metrics": ["mae", tf_keras.metrics.LogCoshError()], **mode}

    failing = tf_keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch and trap.seen and trap.fail_after(1)
    )
    model = assert_fits_alike(make, options, X, Y, size={}, callbacks=[failing])
    assert "ran out of memory" in tf_accum.explain(model)
    assert trap.failures > 1 and int(model.optimizer.iterations) == 6


def test_a_batch_that_runs_out_among_several_in_one_execution():
    trap = Trap()
    trap.fail_after(8)
    functions = iter([tf.identity, tf_accum.row_wise(trap)])

    def make():
        return stack(layers.Dense(4, "tanh"), layers.Lambda(next(functions)), layers.Dense(2))

    options = mse(metrics=["mae"], steps_per_execution=4)
    model = assert_fits_alike(make, options, X, Y, size={}, batch_size=2)
    assert trap.failures == 1 and int(model.optimizer.iterations) == 26


@pytest.mark.parametrize("is_right", [True, False])
def test_explain_and_verify_before_any_step(is_right):
    def make():
        centred = tf_accum.row_wise(layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)))
        middle = layers.BatchNormalization() if is_right else centred
        return tf_keras.Sequential([layers.Dense(4, "tanh"), middle, layers.Dense(2)])

    plain, model = (made(make, mse(metrics=["mae"])) for _ in range(2))
    plain.build([None, 3])
    assert "Peak: " in tf_accum.explain(tf_accum.accumulate(model), X, Y)
    model.set_weights(plain.get_weights())
    assert bool(tf_accum.verify(model, X, Y)) == is_right
    logs = [each.train_on_batch(X, Y) for each in (plain, model)]
    np.testing.assert_allclose(*logs, 1e-5)
    assert_same_weights(weights_of(model), weights_of(plain))


class Graph(tf.experimental.BatchableExtensionType):
    """As GNN's, it is one value, whose nodes and edges differ in number."""

    nodes: tf.Tensor
    edges: tf.Tensor


class Messages(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.message = stack(layers.Dense(3, "tanh"), shape=[6])

    def call(self, graph):
        sent = self.message(tf.reshape(tf.gather(graph.nodes, graph.edges), [-1, 6]))
        received = tf.math.unsorted_segment_sum(sent, graph.edges[:, 1], len(X))
        self.add_loss(tf.reduce_mean(tf.square(received - graph.nodes)))
        return received


@pytest.mark.parametrize("labels", [(), (X,)], ids=["alone", "with labels"])
def test_the_layers_within_a_graph_model_are_split(labels):
    graph = Graph(X, np.random.default_rng(0).integers(0, len(X), [40, 2]))
    data = tf.data.Dataset.from_tensors((graph, *labels))
    model = assert_fits_alike(Messages, mse() if labels else dict, data, batch_size=None)
    assert most_rows(model) == 4


def test_steps_per_execution_and_single_batches():
    model = assert_fits_alike(mlp, mse(steps_per_execution=2), X, Y, size={})
    plain = made(mlp, mse())
    plain.set_weights(model.get_weights())
    np.testing.assert_allclose(model.predict(X, 5, 0), plain.predict(X, 5, 0), atol=1e-6)
    np.testing.assert_allclose(model.predict_on_batch(X), plain.predict_on_batch(X), atol=1e-6)
    assert model.test_on_batch(X, Y) == pytest.approx(plain.test_on_batch(X, Y))
    assert model.train_on_batch(X, Y) == pytest.approx(plain.train_on_batch(X, Y))


@each_mode
def test_measuring_a_size_leaves_no_trace_in_the_metrics(mode):
    def options():
        metrics = {"row": ["mae", tf_keras.metrics.LogCoshError()]}
        return {"loss": ["sparse_categorical_crossentropy", "mse"], "metrics": metrics, **mode}

    targets = [IDS % 4, Y]
    assert_fits_alike(two_heads, options, IDS, targets, size={}, validation_data=(IDS, targets))


@pytest.mark.parametrize("size", [2, {}], ids=["fixed", "auto"])
def test_one_pass_on_replicas_is_the_step_of_one_device(size):
    def options():
        loss, optimizer = "sparse_categorical_crossentropy", OPTIMIZERS["averaged"]()
        return {"optimizer": optimizer, "loss": loss, "metrics": ["accuracy"]}

    strategies = None, mirrored()
    assert_fits_alike(tagger, options, IDS, IDS % 4, size=size, strategies=strategies)


@pytest.mark.parametrize("size", [2, {}], ids=["fixed", "auto"])
def test_two_passes_on_replicas_are_plain_keras_there(size):
    def options():
        return {"optimizer": OPTIMIZERS["clipped"](), "loss": dice}

    make = with_layer(lambda: layers.BatchNormalization(synchronized=True))
    assert_fits_alike(make, options, X[:20], Y[:20], size=size, strategies=[mirrored()] * 2)


def test_two_workers_fit_as_one_device_does(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with LocalCluster(worker=2) as cluster:
        workers = cluster.start_all("tests.ecosystem.keras2_worker")
        assert [worker.wait(240) for worker in workers] == [0, 0]


def test_mixed_precision_skips_the_same_updates():
    def make():
        tf_keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return mlp()
        finally:
            tf_keras.mixed_precision.set_global_policy("float32")

    model = assert_fits_alike(make, mse(), X, Y * 8, size=1, plan="OnePass", tolerance=2e-3)
    assert int(model.optimizer.iterations) > 0 and model.optimizer.loss_scale < 2**15


def test_it_lasts_through_compile_and_may_come_before_it():
    plain = made(mlp, mse())
    model = tf_accum.accumulate(mlp(), micro_batch_size=4)
    model.set_weights(plain.get_weights())
    model.predict(X, verbose=0)
    for loss in ("mae", dice):
        for each in (plain, model):
            each.compile("adam", loss)
            each.fit(X, Y, batch_size=10, shuffle=False, verbose=0)
            each.layers[0].trainable = False
    assert_same_weights(weights_of(model), weights_of(plain))
    assert most_rows(model) == 4


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "folder"])
def test_what_is_saved_is_plain(name, tmp_path):
    def make():
        inner = layers.Dense(4), layers.Dropout(0.0), tf_accum.micro_batched(layers.Dense(2), 3)
        return tf_keras.Sequential([tf_keras.Input([3]), *inner])

    model = assert_fits_alike(make, mse(), X, Y)
    model.save(str(tmp_path / name))
    loaded = tf_keras.models.load_model(str(tmp_path / name))
    for each in (loaded, copy.deepcopy(model)):
        assert "plain Keras" in tf_accum.explain(each)
        np.testing.assert_allclose(each(X), model(X), atol=1e-6)


@pytest.mark.parametrize("trace", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_micro_batched_serves_a_loop_of_ones_own(trace):
    make = with_layer(layers.BatchNormalization)
    plain, split = made(make, dict), tf_accum.micro_batched(made(make, dict), 4)

    def gradients(model):
        with tf.GradientTape() as tape:
            loss = dice(Y, model(tf.constant(X), training=True))
        return tape.gradient(loss, model.trainable_variables)

    assert_same_weights(trace(gradients)(split), trace(gradients)(plain))
    assert_same_weights(weights_of(split), weights_of(plain))
    assert most_rows(split) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 2},
        {"steps": 1},
        {"weight_per_update": 9},
        {"trim_padding": True},
        {"noise_scale": True},
        {"component": "LazyAdam"},
    ],
    ids=str,
)
def test_what_needs_keras_3_is_refused_by_name(options):
    model = made(mlp, mse())
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* needs a Keras 3 model"):
        tf_accum.accumulate(model, **options)
    assert "plain Keras" in tf_accum.explain(model)


@pytest.mark.parametrize("name", ["metrics", "models", "optimizers"])
def test_the_adapters_have_the_same_functions(name):
    shared = vars(importlib.import_module(f"tf_accum.frameworks.{name}"))
    own = vars(importlib.import_module(f"tf_accum.frameworks.keras2.{name}"))
    pairs = [
        (x, own[key])
        for key, x in shared.items()
        if getattr(x, "__code__", 0) and x.__code__.co_name == "dispatch"
    ]
    assert len(pairs) > 1
    for first, second in pairs:
        assert list(inspect.signature(first).parameters) == list(
            inspect.signature(second).parameters
        )


def test_private_names_have_not_moved():
    """Overriding a name that has moved raises nothing."""
    model = made(lambda: stack(layers.LayerNormalization(), layers.Dropout(0.1)), mse())
    model.train_on_batch(X, X)
    norm, generator = model.layers[0], model.layers[-1]._random_generator
    for owner, names in [
        (norm, "_fused _called _thread_local._eager_losses"),
        (layers.BatchNormalization(), "_fused_batch_norm"),
        (generator, "_rng_type make_seed_for_stateless_op"),
        (model, "compiled_loss._losses"),
        (model.metrics[0], "_call_result"),
        (tf_keras.metrics.MeanAbsoluteError(), "_fn"),
    ]:
        assert operator.attrgetter(*names.split())(owner) is not None


@pytest.mark.parametrize("clipping", [{}, {"clipnorm": 0.1}, {"global_clipnorm": 0.1}], ids=str)
def test_ids_past_the_table_under_xla(clipping):
    def make():
        parts = layers.Embedding(10, 3, name="words"), layers.Flatten(), layers.Dense(1)
        return stack(*parts, shape=[2], dtype="int32")

    def options():
        optimizer = tf_keras.optimizers.SGD(0.5, **clipping)
        return {"optimizer": optimizer, "loss": "mse", "jit_compile": True}

    ids = np.arange(20, dtype="int32").reshape(10, 2) % 13
    with pytest.warns(UserWarning, match="The table 'words/embeddings' has 10 rows"):
        assert_fits_alike(make, options, ids, normal(10, 1))


def test_a_row_that_does_not_fit():
    def make():
        wide = layers.RepeatVector(1024), layers.Dense(512, "tanh"), layers.GlobalAveragePooling1D()
        return stack(layers.Dense(4), *wide, layers.Dense(2))

    model = assert_fits_alike(make, lambda: {"loss": "mse"}, X, Y, size={"memory_limit": "2MiB"})
    assert "Tiled" in tf_accum.explain(model)


def test_an_image_that_does_not_fit_with_a_trained_and_a_frozen_norm():
    def make():
        x = images = tf_keras.Input([160, 128, 1])
        for is_trained in (True, False):
            x = layers.Conv2D(8, 3, padding="same", activation="tanh")(x)
            x = layers.BatchNormalization(trainable=is_trained)(x)
        return tf_keras.Model(images, layers.Conv2D(1, 3, padding="same")(x))

    def options():
        return {"optimizer": "sgd", "loss": "mse"}

    data, size = normal(2, 1, 160, 128, 1), {"memory_limit": "1MiB"}
    model = assert_fits_alike(make, options, *data, size=size, epochs=1)
    assert "Tiled with halos" in tf_accum.explain(model)
    assert "lack of a rule" not in tf_accum.explain(model)
