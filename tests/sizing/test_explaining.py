"""`explain` predicts a batch before any step."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.sizing.rigs import MIB, Trap, Trapped, assert_fit_alike, network, size_of, twins, wide
from tests.split import coupled
from tests.split.test_inner_graphs import Own
from tests.support import mirrored, regression
from tf_accum import memory

X, Y = regression(64)


def amounts(text, line):
    found = re.findall(r"[\d.]+ \w*B\b", re.search(rf"{line}.*", text)[0])
    return [memory.checked_limit(each) for each in found]


def test_it_runs_nothing_and_says_what_the_step_then_does():
    trap = Trap()

    def make(ours):
        return wide(Trapped(trap if ours else None), keras.layers.Dropout(0.2))

    pair = twins(make, memory_limit="12MiB")
    text = tf_accum.explain(pair[0], X, Y)
    assert not trap.seen and pair[0].optimizer.iterations.numpy() == 0
    assert text.startswith("Training batches of 64 run as 8 micro-batches of 8, in one pass")
    peak, allowed = amounts(text, "Peak:")
    whole, planned = amounts(text, f"layer '{pair[0].layers[-3].name}'")
    assert whole == pytest.approx(8 * planned, 0.02) and planned <= peak < allowed == 12 * MIB
    weights, optimizer, batch, graphs = amounts(text, "Beside that")
    assert weights == pytest.approx(4 * pair[0].count_params(), 0.02)
    assert optimizer == pytest.approx(2 * weights, 0.02) and graphs > MIB
    assert batch == pytest.approx(X.nbytes + Y.nbytes, 0.05)
    assert_fit_alike(pair, X, Y, batch_size=64)
    assert size_of(pair[0]) == 8 and tf_accum.explain(pair[0]) == text


def test_a_batch_may_be_given_in_any_usual_form():
    model, _ = twins(lambda _: wide(), memory_limit="12MiB")
    forms = [
        (X.astype("float64"), Y.tolist()),
        (tf.constant(X), tf.constant(Y)),
        (tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape)),
        (tf.data.Dataset.from_tensor_slices((X, Y)).batch(64),),
    ]
    assert {tf_accum.explain(model, *form) for form in forms} == {tf_accum.explain(model, X, Y)}
    assert "OnePass" in tf_accum.explain(model, X, Y, np.ones(64))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ((iter([X]),), TypeError, "not a list_iterator"),
        ((None, Y), ValueError, "but no x"),
        ((X[:0], Y[:0]), ValueError, "no rows"),
        ((tf.data.Dataset.range(0),), ValueError, "is empty"),
        ((tf.data.Dataset.range(3), Y), ValueError, "leave out y"),
        ((tf.TensorSpec([None, 3]),), ValueError, "give them all"),
        ((X[:, :2], Y), ValueError, "shape"),
    ],
)
def test_a_bad_batch(given, error, message):
    with pytest.raises(error, match=message):
        tf_accum.explain(twins(lambda _: network())[0], *given)


def test_a_batch_that_would_be_refused_is_explained():
    text = tf_accum.explain(twins(lambda _: wide(is_rigid=True), memory_limit="100KiB")[0], X, Y)
    assert "are refused" in text and "whole     planned" in text


def test_a_fixed_size_and_two_passes():
    model, _ = twins(lambda _: wide(), coupled.info_nce, micro_batch_size=4)
    text = tf_accum.explain(model, X, Y)
    assert "16 micro-batches of 4, in two passes" in text and "Why two: the loss" in text
    assert 4 * MIB < amounts(text, "Peak:")[0] < 5 * MIB


def test_a_window_of_batches_counts_its_sums():
    def make(_):
        return network(keras.layers.Dense(512), keras.layers.Dense(512))

    texts = [tf_accum.explain(twins(make, **x)[0], X[:2], Y[:2]) for x in ({}, {"steps": 4})]
    assert texts[1].startswith("An update takes 4 batches.\nThe window adds up their gradients")
    assert "Training batches of 2 run whole" in texts[1]
    peaks = [amounts(text, "Peak:")[0] / MIB for text in texts]
    assert peaks == pytest.approx([1, 2], 0.15)


def test_under_xla_the_gradients_count_once():
    def make(_):
        return network(keras.layers.Dense(512), keras.layers.Dense(512))

    text = tf_accum.explain(twins(make, mode="xla")[0], X[:2], Y[:2])
    assert amounts(text, "Peak:")[0] == pytest.approx(MIB, 0.15)


def test_replicas_are_named():
    model, _ = twins(lambda _: wide(), strategy=mirrored(), memory_limit="12MiB")
    text = tf_accum.explain(model, X, Y)
    assert text.startswith("Training batches of 32 on each of 2 replicas run as 4 micro-batches")
    assert "allowed, on each of 2 replicas" in text


def test_a_model_that_is_not_compiled_is_explained_for_prediction():
    text = tf_accum.explain(tf_accum.accumulate(wide()), X)
    assert text.startswith("Prediction batches of 64 run whole") and "gradients" not in text


def test_an_eager_step_of_the_models_own_has_no_prediction():
    model, _ = twins(lambda _: network(kind=Own), mode="eager", compiling=lambda _: {})
    assert "No memory is predicted" in tf_accum.explain(model, X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("kind", ["norms", "lstm", "attention"])
def test_the_prediction_is_near_the_allocators_peak(kind, size):
    layers, x = keras.layers, keras.Input([64, 32])
    hidden = {
        "norms": lambda: layers.Conv1D(256, 3)(layers.BatchNormalization()(layers.Dense(256)(x))),
        "lstm": lambda: layers.LSTM(128, return_sequences=True)(x),
        "attention": lambda: layers.MultiHeadAttention(8, 16, dropout=0.1)(x, x),
    }[kind]()
    model = keras.Model(x, layers.Dense(2)(layers.GlobalAveragePooling1D()(hidden)))
    model.compile("adam", "mse", jit_compile=False)
    batch = tf.ones([64, 64, 32]), tf.constant(Y)
    text = tf_accum.explain(tf_accum.accumulate(model, micro_batch_size=size), *batch)
    # The order of ops varies from step to step, and so does the peak.
    peaks = [peak_bytes(model.train_on_batch, *batch) for _ in range(5)]
    assert 0.75 * min(peaks) < amounts(text, "Peak:")[0] < 1.5 * max(peaks)
