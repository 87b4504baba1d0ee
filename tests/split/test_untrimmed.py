"""A model that does not ignore its padding is not trimmed, and the cause is named."""

import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_accum
from tests.split import padded
from tests.split.comparing import assert_same_logs, pair, slow
from tests.split.padded import ROWS, WIDTH, WORDS, Meter, labels, positions_in, text
from tests.support import assert_same_weights
from tf_accum.frameworks.keras3.models import mask_of

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
ENTROPY = "sparse_categorical_crossentropy"


class Masked(layers.Layer):
    """Passes the mask on, whatever `fn` does."""

    def __init__(self, fn):
        super().__init__(name="own")
        self.supports_masking, self.fn = True, fn
        self.seeds = keras.random.SeedGenerator(0)
        self.gate = self.add_weight((), "zeros")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        return self.fn(self, x, training)


def own(fn):
    return lambda: padded.pooled(Masked(fn))


def behind_a_gate(layer, x, training):
    return x + layer.gate * ops.mean(x, 1, keepdims=True)


def noise_by_length(layer, x, training):
    noise = keras.random.uniform(ops.shape(x), seed=layer.seeds)
    return x + noise / ops.cast(ops.shape(x)[1], x.dtype) if training else x


def of_static_length(layer, x, training):
    return x + ops.arange(x.shape[1], dtype=x.dtype)[:, None] * (x.shape[1] / x.shape[1])


def sharper_with_length(layer, x, training):
    scores = x @ ops.swapaxes(x, 1, 2) * ops.cast(ops.shape(x)[1] * 100, x.dtype)
    return ops.softmax(ops.where(mask_of(x)[:, None], scores, -1e9)) @ x


def zero_row():
    """The padding adds nothing until its embedding has been trained."""
    ids = keras.Input([WIDTH], dtype="int32")
    words = layers.Embedding(WORDS, 6, mask_zero=True)
    x = layers.Lambda(lambda x: ops.sum(x, 1), name="sum")(Meter()(words(ids)))
    words.embeddings.assign(words.embeddings * np.arange(WORDS)[:, None])
    return keras.Model(ids, layers.Dense(3, "softmax")(x))


def flattened():
    return padded.stacked(layers.Flatten(), layers.Dense(3, "softmax", name="head"))


def regularised():
    return padded.pooled(layers.Dense(2, activity_regularizer="l2"))


def assert_refused(cause, make, x=None, y=None, weights=None, loss=ENTROPY, metrics=list, **more):
    models = pair(
        make, loss=loss, compiling=lambda: {"metrics": metrics()}, trim_padding=True, **more
    )
    data = {"x": text() if x is None else x, "y": labels() if y is None else y}

    def fit(model):
        keras.utils.set_random_seed(0)
        model.fit(**data, sample_weight=weights, shuffle=False, verbose=0)

    with pytest.warns(UserWarning, match=f"Padding is not trimmed, because {cause}") as caught:
        seen = [positions_in(model, lambda model=model: fit(model)) for model in models]
    assert sum("not trimmed" in str(each.message) for each in caught) == 1
    assert seen[0] >= seen[1]
    assert_same_weights(*models, 1e-5)
    expected = models[1].history.history
    assert_same_logs({name: models[0].history.history[name] for name in expected}, expected)
    assert re.search(f"Training keeps its padding, because {cause}", tf_accum.explain(models[0]))


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("layer 'own' gives another result without the padding", own(behind_a_gate)),
        slow("layer 'own' gives another result", own(noise_by_length)),
        slow("layer 'own' gives another result", own(sharper_with_length)),
        slow("layer 'sum' gives another result", zero_row),
        slow("layer 'own' needs sequences of one length: it may use x.sh", own(of_static_length)),
        slow("layer 'head' needs sequences of one length", flattened),
        slow("the model has no mask", lambda: padded.pooled(mask_zero=False)),
        slow("an activity regulariser counts the padding", regularised),
        slow(
            "layer 'edge' gives another result",
            lambda: padded.pooled(layers.Conv1D(3, 3, padding="same", name="edge")),
        ),
        slow("layer 'norm' ", lambda: padded.pooled(layers.BatchNormalization(name="norm"))),
    ],
)
def test_a_layer(cause, make):
    assert_refused(cause, make)


@pytest.mark.slow
def test_a_loss_without_weights():
    x, y, _ = padded.next_words()
    assert_refused(f"the loss '{ENTROPY}' counts the padding", padded.Decoder, x, y)


@pytest.mark.slow
@pytest.mark.parametrize("words", [2, WORDS])
@pytest.mark.parametrize("pooling", [layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D])
def test_a_padding_mask_that_is_not_used(pooling, words):
    def make():
        inputs = {name: keras.Input([None], dtype="int32") for name in ("ids", "padding_mask")}
        x = pooling(name="pool")(Meter()(layers.Embedding(words, 6)(inputs["ids"])))
        x = x + 0 * ops.cast(inputs["padding_mask"][:, :1], "float32")
        return keras.Model(inputs, layers.Dense(3, "softmax")(x))

    x = {"ids": text() % words, "padding_mask": np.sign(text())}
    assert_refused("layer 'pool' gives another result", make, x)


def hits_in_a_row(y_true, y_pred):
    return ops.mean(ops.cast(ops.argmax(y_pred, -1) == ops.cast(y_true, "int32"), "float32"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy", hits_in_a_row])
def test_a_metric_without_weights(metric):
    cause = "the metric '.*' counts the padding"
    assert_refused(cause, padded.Decoder, *padded.next_words(), metrics=lambda: [metric])


@pytest.mark.slow
def test_a_metric_that_heeds_no_mask_and_has_seen_no_positive_yet():
    def make():
        negative = keras.initializers.Constant(-9)
        return padded.stacked(layers.Dense(1, "sigmoid", bias_initializer=negative))

    assert_refused(
        "the metric 'precision' counts the padding",
        make,
        y=labels(ROWS, WIDTH, 1) % 2,
        loss="binary_crossentropy",
        metrics=lambda: [keras.metrics.Precision(name="precision")],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "options"),
    [("noise_scale", {"noise_scale": True}), ("component=", {"component": "TwoPasses"})],
)
def test_another_option(cause, options):
    assert_refused(cause, padded.pooled, **options)


@pytest.mark.slow
def test_predictions_for_each_token_are_all_given():
    ours, plain = pair(padded.tagger, loss=ENTROPY, trim_padding=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Padding is not trimmed")
        found = ours.predict(text(), verbose=0)
    assert found == pytest.approx(plain.predict(text(), verbose=0), abs=1e-6)
    assert "Prediction keeps its padding, because the model predicts" in tf_accum.explain(ours)


@pytest.mark.parametrize(
    ("make", "x", "size", "is_suggested"),
    [
        (padded.pooled, text(), 32, True),
        slow(padded.pooled, text(), 4, True),
        slow(padded.pooled, text(), "auto", True),
        slow(padded.pooled, text(filler=1), 4, False),
        slow(own(behind_a_gate), text(), 4, False),
    ],
)
def test_explain_suggests_trimming_where_it_would_help(make, x, size, is_suggested):
    model = pair(make, loss=ENTROPY, size=size)[0]
    model.fit(x, labels(), verbose=0)
    before = [np.array(each) for each in model.variables + model.metrics_variables]
    advice = f"Only {np.count_nonzero(x) / x.size:.0%} of the positions have held tokens"
    assert (advice in tf_accum.explain(model)) == is_suggested
    assert ("trim_padding=True" in tf_accum.explain(model)) == is_suggested
    assert all(map(np.array_equal, before, model.variables + model.metrics_variables))


@pytest.mark.slow
def test_a_ragged_batch():
    extra = tf.ragged.constant([[1]] * ROWS)

    class WithExtra(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = padded.pooled()

        def call(self, inputs):
            return self.inner(inputs[0])

    model = pair(WithExtra, loss=ENTROPY, trim_padding=True)[0]
    with pytest.warns(UserWarning, match="the batch has a part that is ragged"):
        model.fit(tf.data.Dataset.from_tensors(((text(), extra), labels())), verbose=0)
