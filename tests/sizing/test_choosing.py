"""Sizes that come from a prediction, on a fake GPU that reports what is free."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.sizing.rigs import (
    MIB,
    Trap,
    Trapped,
    assert_fit_alike,
    network,
    said,
    size_of,
    twins,
    wide,
)
from tests.split import coupled
from tests.split.comparing import assert_same_logs, plan_of
from tests.support import assert_same_weights, regression

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
X, Y = regression(70)
Exhausted = tf.errors.ResourceExhaustedError


def watched(trap, *more, **options):
    return lambda ours: wide(Trapped(trap if ours else None), *(f() for f in more), **options)


def test_the_size_comes_from_what_is_free_and_is_said_once(gpu, caplog):
    gpu.capacity, gpu.current = 130 * MIB, 100 * MIB
    pair = twins(watched(trap := Trap()))
    assert "first batch will decide" in tf_accum.explain(pair[0])
    assert_fit_alike(pair, X, Y, batch_size=64, epochs=2)
    (line,) = said(caplog)
    assert line.startswith("tf_accum: Training batches of 64 run in micro-batches of 16: 32 would")
    assert line.endswith("and the GPU has 26.0 MiB to spare.")
    assert tf_accum.explain(pair[0]).splitlines()[:2] == [
        "Training batches of 64 run as 4 micro-batches of 16, in one pass (OnePass).",
        "  Why one: no micro-batch has to wait for the work on another.",
    ]
    assert max(trap.seen) == 16
    assert_same_logs(*(model.evaluate(X, Y, batch_size=64, verbose=0) for model in pair))
    predicted = (model.predict(X, batch_size=64, verbose=0) for model in pair)
    np.testing.assert_allclose(*predicted, atol=1e-5)
    assert size_of(pair[0], "Evaluation") == size_of(pair[0], "Prediction") == 32


def test_a_batch_that_fits_runs_whole_and_nothing_else_runs(gpu):
    pair = twins(watched(trap := Trap()))
    assert_fit_alike(pair, X, Y, batch_size=64, epochs=2)
    assert (size_of(pair[0]), plan_of(pair[0])) == (None, "WholeBatch")
    assert trap.seen == [64, 6, 64, 6]


def test_a_small_first_batch_says_nothing_of_a_larger_one(gpu):
    model, _ = twins(watched(trap := Trap()), memory_limit="8MiB")
    for rows in (2, 64):
        model.train_on_batch(X[:rows], Y[:rows])
    assert max(trap.seen) == size_of(model) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "loss", "mode", "size"),
    [
        ((), coupled.info_nce, "graph", 7),
        ((keras.layers.BatchNormalization,), "mse", "graph", 7),
        ((keras.layers.BatchNormalization,), coupled.cox, "eager", 4),
    ],
)
def test_two_passes_and_stages_keep_to_a_given_limit(more, loss, mode, size, gpu):
    pair = twins(watched(trap := Trap(), *more), loss, mode, memory_limit="12MiB")
    assert_fit_alike(pair, X, Y, batch_size=35)
    assert (size_of(pair[0]), max(trap.seen), plan_of(pair[0])) == (size, size, "TwoPasses")
    assert "memory_limit is 12.0 MiB" in tf_accum.explain(pair[0])


@pytest.mark.slow
def test_the_size_follows_longer_rows_without_a_trace_for_each(gpu):
    traces, sizes, random = [], [], np.random.default_rng(0)

    class Pairs(keras.layers.Layer):
        def call(self, x):
            traces.append(None)
            x = x[:, 1:]  # Only TensorFlow's own shape functions can follow this.
            return tf.reduce_mean(tf.tanh(x[:, None] * x[:, :, None]), [1, 2])

    pair = twins(lambda _: network(Pairs(), shape=[None, 3]), memory_limit="1MiB")
    for length in [*range(10, 90, 3), 10]:
        x = random.normal(size=[32, length, 3]).astype("float32")
        before = len(traces)
        logs = pair[0].train_on_batch(x, Y[:32])
        sizes.append((size_of(pair[0]), len(traces) > before))
        assert_same_logs(logs, pair[1].train_on_batch(x, Y[:32]), 1e-4)
    assert_same_weights(*pair, 1e-4)
    assert [sizes[i][0] for i in (0, -2, -1)] == [None, 1, None]
    assert len({size for size, _ in sizes}) > 5
    assert sum(was_traced for _, was_traced in sizes) <= 4


def refusal(model, x=X, y=Y):
    before = model.get_weights()
    with pytest.raises(Exhausted, match=r"does not fit (even one row|with any batch)") as error:
        model.fit(x, y, batch_size=len(x), verbose=0)
    assert_same_weights(model, before, 0)
    return error.value.message


def test_a_refusal_runs_nothing_and_the_advised_limit_works(gpu):
    trap = Trap()
    model, _ = twins(lambda _: wide(Trapped(trap), is_rigid=True), memory_limit="512KiB")
    message = refusal(model)
    assert "mostly because of one row's activations" in message and not trap.seen
    advised = float(re.search(r"smaller rows; or raise memory_limit above (\S+) MiB", message)[1])
    assert not any(word in message for word in ("smaller batch", "LoRA", "less state"))
    explained = tf_accum.explain(model)
    assert "batches of 70 are refused" in explained and "layer 'dense" in explained
    tf_accum.accumulate(model, memory_limit=f"{advised + 0.05}MiB").train_on_batch(X[:3], Y[:3])
    assert set(trap.seen) == {1}


def test_a_refusal_names_the_op_that_takes_all_rows(gpu):
    def sorted_loss(y, predicted):
        spread = tf.reshape(tf.tile(predicted - y, [1, 4096]), [-1])
        return tf.reduce_mean(tf.cumsum(spread) ** 2)

    message = refusal(twins(lambda _: network(), sorted_loss, memory_limit="1MiB")[0])
    assert "because of tensors of the whole batch" in message
    assert "held where the loss 'sorted_loss'" in message
    assert "use a smaller batch" in message and "smaller rows" not in message


def test_a_higher_limit_is_not_advised_where_the_device_has_no_room(gpu):
    gpu.current = gpu.capacity - 800 * 1024
    for options in ({"memory_limit": "512KiB"}, {}):
        message = refusal(twins(lambda _: wide(is_rigid=True), **options)[0])
        assert "raise memory_limit" not in message and "use smaller rows" in message
    assert "give the GPU" in message


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "culprit"), [("adam", "optimizer"), ("sgd", "parameters")])
def test_a_model_that_leaves_no_room(optimizer, culprit, gpu):
    gpu.current = gpu.capacity - 1
    model = network(keras.layers.Dense(50), keras.layers.Dense(50))
    model.layers[-2].trainable = optimizer == "adam"
    model.compile(optimizer, "mse")
    assert f"because of the {culprit}" in refusal(tf_accum.accumulate(model))


def test_a_size_that_depends_on_values_is_no_ground_for_a_refusal(gpu):
    def rare(y, predicted):
        errors = tf.boolean_mask(predicted - y, y[:, 0] > 2)
        return tf.reduce_sum(tf.cumsum(tf.reshape(tf.tile(errors, [1, 4096]), [-1])) ** 2) * 1e-12

    assert_fit_alike(twins(lambda _: network(), rare, memory_limit="1MiB"), X, Y, batch_size=70)


@pytest.mark.slow
def test_windows_of_batches_and_several_steps_in_one_execution(gpu):
    options = {"steps": 2, "micro_batch_size": "auto", "memory_limit": "6MiB"}
    make = watched(trap := Trap())
    ours, plain = twins(make, compiling=lambda _: {"steps_per_execution": 3}, **options)
    ours.fit(X[:64], Y[:64], batch_size=16, epochs=2, shuffle=False, verbose=0)
    plain.fit(X[:64], Y[:64], batch_size=32, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(ours, plain)
    assert max(trap.seen) == 4
    predicted = (model.predict(X, batch_size=16, verbose=0) for model in (ours, plain))
    np.testing.assert_allclose(*predicted, atol=1e-5)


@pytest.mark.slow
def test_the_noise_scale_gets_two_micro_batches(gpu):
    model, _ = twins(lambda _: network(), noise_scale=True)
    assert "noise_scale" in model.fit(X[:64], Y[:64], epochs=2, verbose=0).history
    assert size_of(model) == 16


def test_a_step_that_is_called_directly_says_that_it_has_no_size():
    model, _ = twins(lambda _: network())
    with pytest.warns(UserWarning, match="no size has been chosen"):
        model.train_step((X, Y))
    assert model.optimizer.iterations.numpy() == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="rows or \"auto\", but is 'Auto'"):
        tf_accum.accumulate(network(), micro_batch_size="Auto")


def test_a_percentage_is_of_what_is_free(gpu):
    gpu.capacity, gpu.current = 146 * MIB, 50 * MIB
    model, _ = twins(lambda _: wide(), memory_limit="12.5%")
    model.train_on_batch(*regression(40))
    assert "memory_limit is 12.0 MiB" in tf_accum.explain(model)
