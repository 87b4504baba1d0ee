import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_accum
from tf_accum.saved_tensors import save_as_int8, save_on_disk, saved_tensors_hooks

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(0, 4, (10, 5))
FEATURES = RNG.normal(size=(10, 6)).astype("float32")
TARGETS = RNG.normal(size=(10, 1)).astype("float32")


@pytest.fixture(autouse=True)
def restore_seed():
    yield
    tf.random.set_seed(None)


class Penalised(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(6, "tanh", activity_regularizer="l2")

    def call(self, x):
        y = self.dense(x)
        self.add_loss(keras.ops.mean(y**4))
        return y * x


def stateful_model(wrap=lambda layer: layer):
    """Has added losses, moving statistics and random state."""
    keras.utils.set_random_seed(0)
    inner = keras.Sequential([wrap(layers.BatchNormalization()), wrap(layers.Dropout(0.5))])
    first = layers.Dense(6, "relu", activity_regularizer="l1", kernel_regularizer="l2")
    return keras.Sequential(
        [keras.Input((6,)), wrap(first), inner, wrap(Penalised()), wrap(layers.Dense(1))]
    )


def masked_model(wrap=lambda layer: layer):
    """Has masks, a sparse gradient and several inputs."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int32")
    x = wrap(layers.Embedding(4, 4, mask_zero=True))(tokens)
    x = wrap(layers.MultiHeadAttention(2, 2, dropout=0.25))(x, x)
    return keras.Model(tokens, wrap(layers.GlobalAveragePooling1D())(x))


def fit(model, x, batch_size=6, **options):
    model.compile(keras.optimizers.SGD(0.1), "mse", **options)
    history = model.fit(x, TARGETS, batch_size=batch_size, shuffle=False, verbose=0)
    return [np.array(value) for value in [*model.variables, history.history["loss"]]]


def step(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.cast(model(x, training=True), tf.float32)))
        loss += sum(model.losses)
    return loss, tape.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("eager", [False, True])
def test_fit_reaches_the_plain_weights_and_state(eager, lossless, packed, assert_same):
    model = stateful_model()
    lossless.apply_to(model)
    expected = fit(stateful_model(), FEATURES, run_eagerly=True)
    assert_same(fit(model, FEATURES, run_eagerly=eager), expected)
    assert packed


def test_fit_under_xla(lossless, packed, assert_same):
    options = {"jit_compile": True, "batch_size": 5}
    model = stateful_model()
    lossless.apply_to(model)
    assert_same(fit(model, FEATURES, **options), fit(stateful_model(), FEATURES, **options))
    assert packed


@pytest.mark.parametrize("how", ["apply_to", "wrap"])
@pytest.mark.parametrize(("build", "x"), [(stateful_model, FEATURES), (masked_model, TOKENS)])
def test_loss_and_gradients_are_the_plain_ones(how, build, x, run, lossless, packed, assert_same):
    if how == "wrap":
        model = build(lossless)
    else:
        model = build()
        lossless.apply_to(model)
    assert_same(run(step)(model, x), step(build(), x))
    assert packed


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_packs_no_cast_weight(policy, run, lossless, packed, assert_same):
    model = keras.Sequential(
        [keras.Input((6,)), *(layers.Dense(n, "tanh", dtype=policy) for n in (7, 8))]
    )
    expected = run(step)(model, FEATURES)
    lossless.apply_to(model)
    assert_same(run(step)(model, FEATURES), expected)
    assert sorted(packed) == [(10, 6), (10, 7), (10, 8)]


@pytest.mark.parametrize("how", ["in the layer", "own layer", "whole model"])
@pytest.mark.parametrize(
    ("head", "loss"), [("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy")]
)
def test_a_confident_classifier_keeps_its_logits(head, loss, how, run, lossless, assert_same):
    def make(hooks=None):
        keras.utils.set_random_seed(0)
        parts = [layers.Dense(4, head)]
        if how == "own layer":
            parts = [layers.Dense(4), layers.Activation(head)]
        model = keras.Sequential([keras.Input((6,)), *parts])
        parts[0].kernel.assign(30 * parts[0].kernel)
        if hooks and how == "whole model":
            return hooks(model)
        if hooks:
            hooks.apply_to(model)
        return model

    def classify(model):
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(keras.losses.get(loss)(np.eye(4)[TOKENS[:, 0]], model(FEATURES)))
        return value, tape.gradient(value, model.trainable_weights)

    expected = classify(make())
    assert_same(run(classify)(make(lossless)), expected)
    assert_same(run(classify)(make(save_as_int8())), expected, tolerance=0.03)


@pytest.mark.parametrize(
    "head", [tf.nn.softmax, tf.sigmoid, lambda x: tf.nn.softmax(x[..., None], 1)]
)
def test_probabilities_that_leave_a_block_are_not_rounded(head, run, assert_same):
    def log_likelihood_gradient(block):
        logits = tf.constant(4 * FEATURES)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = tf.reduce_sum(tf.math.log(block(logits))[:, 0])
        return tape.gradient(loss, logits)

    def block(logits):
        return tf.cast(head(logits), tf.float64)

    assert_same(run(log_likelihood_gradient)(save_as_int8()(block)), log_likelihood_gradient(block))


def test_a_whole_model_as_one_block(run, lossless, assert_same):
    assert_same(run(step)(lossless(stateful_model()), FEATURES), step(stateful_model(), FEATURES))


def test_a_layer_is_built_by_its_first_hooked_call(run, lossless, assert_same):
    layer = layers.Dense(2, "tanh")
    assert_same(run(step)(lossless(layer), FEATURES), step(layer, FEATURES))


def test_a_subclassed_model_with_a_shared_layer(lossless, packed, assert_same):
    class Shared(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(0)
            self.block = Penalised()
            self.dense = self.block.dense

        def call(self, x):
            return keras.ops.sum(self.dense(self.block(x)), axis=1, keepdims=True)

    model = Shared()
    lossless.apply_to(model)
    assert_same(fit(model, FEATURES), fit(Shared(), FEATURES, run_eagerly=True))
    assert packed


def test_fit_on_disk(tmp_path, assert_same):
    model = stateful_model()
    save_on_disk(tmp_path).apply_to(model)
    expected = fit(stateful_model(), FEATURES, run_eagerly=True)
    assert_same(fit(model, FEATURES, steps_per_execution=2), expected)


def test_the_saved_model_is_the_plain_one(tmp_path):
    def contents(path):
        model.save(path)
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json")), archive.read("model.weights.h5")

    model = stateful_model()
    before = contents(tmp_path / "plain.keras")
    save_as_int8().apply_to(model)
    assert contents(tmp_path / "hooked.keras") == before


@pytest.fixture
def counting():
    """Hooks, and the number of times that they have packed."""
    calls = tf.Variable(0)

    def pack(x):
        calls.assign_add(1)
        return x

    return saved_tensors_hooks(pack, tf.identity), calls


@pytest.mark.parametrize("accumulates", [False, True])
def test_hooks_come_and_go_within_a_fit(counting, accumulates):
    (hooks, calls), handles = counting, []
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    if accumulates:
        tf_accum.accumulate(model, 2)
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: handles.append(hooks.apply_to(model)) if epoch == 1 else 0,
        on_epoch_end=lambda epoch, _: handles.pop().remove() if epoch == 1 else 0,
    )
    model.fit(FEATURES, TARGETS, batch_size=5, epochs=3, verbose=0, callbacks=[callback])
    assert int(calls) == 2


def test_hooks_come_and_go_under_a_trainer(counting):
    hooks, calls = counting
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS)).repeat()
    trainer = tf_accum.Trainer(model, "sgd", "mse", data, 2, progress=False)
    trainer.train(1)
    handle = hooks.apply_to(model)
    trainer.train(2)
    handle.remove()
    trainer.train(3)
    assert int(calls) == 2


def test_hooks_come_and_go_between_fits(counting):
    hooks, calls = counting

    def packs_in_fit():
        calls.assign(0)
        model.fit(FEATURES, TARGETS, batch_size=10, verbose=0)
        model.predict(FEATURES, verbose=0)
        return int(calls)

    model = keras.Sequential([keras.Input((6,)), layers.Dense(3, "tanh"), layers.Dense(1)])
    model.compile("sgd", "mse")
    assert packs_in_fit() == 0
    handle = hooks.apply_to(model, layers=model.layers[1:])
    assert packs_in_fit() == 1
    handle.remove()
    assert packs_in_fit() == 0
    hooks.apply_to(model)
    handle.remove()
    assert packs_in_fit() == 2


def test_a_refused_apply_to_changes_nothing(lossless, packed):
    model = stateful_model()
    with pytest.raises(TypeError, match=r"needs a keras\.Model, but got Dense"):
        lossless.apply_to(model.layers[0])
    with pytest.raises(ValueError, match="no layers to hook"):
        lossless.apply_to(keras.Sequential())
    with pytest.raises(ValueError, match="is not a layer of model"):
        lossless.apply_to(model, layers=[model.layers[0], layers.Dense(1)])
    save_as_int8().apply_to(model, layers=[model.layers[2].dense])
    with pytest.raises(ValueError, match="already has saved-tensor hooks"):
        lossless.apply_to(model)
    step(model, FEATURES)
    assert packed == []


def test_saving_a_wrapped_layer_points_to_apply_to(lossless, tmp_path):
    with pytest.raises(NotImplementedError, match="apply_to"):
        stateful_model(lossless).save(tmp_path / "model.keras")
