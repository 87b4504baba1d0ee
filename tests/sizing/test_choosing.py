"""Sizes on a fake GPU that reports its memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.sizing.rigs import MIB, Trapped, assert_fit_alike, network, size_of, twins
from tests.split import coupled
from tests.split.comparing import assert_same_logs, plan_of, slow
from tests.support import assert_same_weights, regression

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
X, Y = regression(70)
Exhausted = tf.errors.ResourceExhaustedError


def on(gpu, *more, **options):
    return lambda ours: network(Trapped(gpu if ours else None), *(f() for f in more), **options)


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tf_accum"]


def test_the_size_comes_from_what_is_free_and_is_said_once(gpu, caplog):
    gpu.capacity, gpu.current = 120 * MIB, 100 * MIB
    pair = twins(on(gpu))
    assert "first batch will decide" in tf_accum.explain(pair[0])
    assert_fit_alike(pair, X, Y, batch_size=64, epochs=2, validation_data=(X, Y))
    assert said(caplog) == [
        "tf_accum: Training batches of 64 run in micro-batches of 12: 16 would need 21.3 MiB, and "
        "the GPU has 18.0 MiB to spare."
    ]
    assert tf_accum.explain(pair[0]).splitlines()[:3] == [
        "Training batches of 64 run as 6 micro-batches of 12, in one pass (OnePass).",
        "  Why one: no micro-batch has to wait for the work on another.",
        "  Why 12: 16 would need 21.3 MiB, and the GPU has 18.0 MiB to spare.",
    ]
    predicted = (model.predict(X, batch_size=70, verbose=0) for model in pair)
    np.testing.assert_allclose(*predicted, atol=1e-5)
    assert size_of(pair[0], "Evaluation") == size_of(pair[0], "Prediction") == 12
    assert gpu.failures == 0 and max(gpu.seen) == 12


def test_a_batch_that_fits_runs_whole_and_is_measured_once(gpu):
    pair = twins(on(gpu))
    assert_fit_alike(pair, X, Y, batch_size=64)
    resets = gpu.resets
    assert_fit_alike(pair, X, Y, batch_size=64)
    assert (size_of(pair[0]), plan_of(pair[0])) == (None, "WholeBatch")
    assert gpu.seen[-4:] == [64, 6, 64, 6] and gpu.resets == resets


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "loss", "mode"),
    [
        ((), coupled.info_nce, "graph"),
        ((keras.layers.BatchNormalization,), "mse", "graph"),
        ((keras.layers.BatchNormalization,), coupled.cox, "eager"),
    ],
)
def test_two_passes_and_stages_keep_to_a_given_limit(more, loss, mode, gpu):
    pair = twins(on(gpu, *more), loss, mode, memory_limit="12MiB")
    assert_fit_alike(pair, X, Y, batch_size=35)
    assert (size_of(pair[0]), plan_of(pair[0])) == (8, "TwoPasses")
    assert gpu.highest <= 12 * MIB
    assert "memory_limit is 12.0 MiB" in tf_accum.explain(pair[0])


@pytest.mark.slow
def test_the_size_follows_longer_rows_without_a_trace_for_each(gpu):
    gpu.capacity, gpu.bytes_of = 40 * MIB, lambda shape: int(shape[0] * shape[1] ** 2) * MIB // 400
    traces, sizes, random = [], [], np.random.default_rng(0)

    def counting():
        return keras.layers.Lambda(lambda x: (traces.append(None), x)[1], lambda shape: shape)

    pair = twins(on(gpu, counting, keras.layers.GlobalAveragePooling1D, shape=[None, 3]))
    for length in [*range(10, 90, 3), 10]:
        x = random.normal(size=[32, length, 3]).astype("float32")
        before = len(traces)
        logs = pair[0].train_on_batch(x, Y[:32])
        sizes.append((size_of(pair[0]), len(traces) > before))
        assert_same_logs(logs, pair[1].train_on_batch(x, Y[:32]), 1e-4)
    assert_same_weights(*pair, 1e-4)
    assert [sizes[i][0] for i in (0, -2, -1)] == [None, 1, None]
    assert len({size for size, _ in sizes}) > 6
    assert sum(was_traced for _, was_traced in sizes) <= 5
    assert gpu.failures == 0


@pytest.mark.parametrize(
    ("bytes_of", "options", "culprit"),
    [
        (3 * MIB, {"memory_limit": "2MiB"}, "one row's activations. .* activations 3.0 MiB"),
        slow(2000 * MIB, {}, "one row's activations. .* ran out of memory"),
        (0, {"memory_limit": "100B"}, "the window. .* window of gradients takes 128 B"),
    ],
)
def test_a_row_that_does_not_fit(bytes_of, options, culprit, gpu):
    gpu.bytes_of = lambda _: bytes_of
    pair = twins(on(gpu), **options)
    with pytest.raises(Exhausted, match=f"one row at a time, mostly because of {culprit}") as error:
        pair[0].fit(X, Y, verbose=0)
    assert "The parameters take 128 B, and the optimizer 268 B" in error.value.message
    assert_same_weights(*pair, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "culprit"), [("adam", "optimizer"), ("sgd", "parameters")])
def test_a_model_that_leaves_no_room(optimizer, culprit, gpu):
    gpu.current, gpu.bytes_of = gpu.capacity - 100, lambda _: 10
    model = network(Trapped(gpu), keras.layers.Dense(50), keras.layers.Dense(50))
    model.layers[-2].trainable = optimizer == "adam"
    model.compile(optimizer, "mse")
    with pytest.raises(Exhausted, match=f"because of the {culprit}"):
        tf_accum.accumulate(model).fit(X, Y, verbose=0)


@pytest.mark.slow
def test_windows_of_batches_and_several_steps_in_one_execution(gpu):
    options = {"steps": 2, "micro_batch_size": "auto", "memory_limit": "6MiB"}
    ours, plain = twins(on(gpu), compiling=lambda _: {"steps_per_execution": 3}, **options)
    ours.fit(X[:64], Y[:64], batch_size=16, shuffle=False, verbose=0)
    plain.fit(X[:64], Y[:64], batch_size=32, shuffle=False, verbose=0)
    assert_same_weights(ours, plain)
    predicted = (model.predict(X, batch_size=16, verbose=0) for model in (ours, plain))
    np.testing.assert_allclose(*predicted, atol=1e-5)
    assert max(gpu.seen) == 4


@pytest.mark.slow
def test_the_noise_scale_gets_two_micro_batches(gpu):
    model, _ = twins(on(gpu), noise_scale=True)
    assert "noise_scale" in model.fit(X[:64], Y[:64], epochs=2, verbose=0).history
    assert size_of(model) == 16


def test_a_step_that_is_called_directly_says_that_it_is_not_measured():
    model, _ = twins(lambda _: network())
    with pytest.warns(UserWarning, match="no size has been measured"):
        model.train_step((X, Y))
    assert model.optimizer.iterations.numpy() == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="rows or \"auto\", but is 'Auto'"):
        tf_accum.accumulate(network(), micro_batch_size="Auto")


def test_a_percentage_is_of_what_is_free(gpu):
    gpu.capacity, gpu.current = 150 * MIB, 50 * MIB
    model, _ = twins(on(gpu), mode="eager", memory_limit="12%")
    model.train_on_batch(*regression(40))
    assert "memory_limit is 12.0 MiB" in tf_accum.explain(model)
