"""With `steps_per_execution`, batches that have a size run in one graph, with a retry."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.sizing.rigs import (
    Trap,
    Trapped,
    assert_fit_alike,
    network,
    size_of,
    sizer_of,
    twins,
)
from tests.split.comparing import assert_same_logs, slow
from tests.support import regression

X, Y = regression(99)
layers = keras.layers


def pair_with(trap):
    def model(ours):
        return network(
            layers.BatchNormalization(), layers.Dropout(0.2), Trapped(trap if ours else None)
        )

    return twins(model, compiling=lambda _: {"steps_per_execution": 10, "metrics": ["mae"]})


def count_python(model, monkeypatch):
    sizer, calls = sizer_of(model), []
    run = sizer.run
    monkeypatch.setattr(sizer, "run", lambda *given: calls.append(None) or run(*given))
    return calls


def test_only_the_first_batches_pass_through_python(monkeypatch):
    pair = pair_with(trap := Trap())
    calls = count_python(pair[0], monkeypatch)
    assert_fit_alike(pair, X, Y, batch_size=4, epochs=2, tolerance=1e-4)
    assert len(calls) <= 3 and sum(trap.seen) == 2 * len(X)
    assert_same_logs(*(model.evaluate(X, Y, batch_size=4, verbose=0) for model in pair), 1e-4)


@pytest.mark.parametrize("step", [slow(10), 14, slow(19), slow(24)])
def test_a_batch_that_runs_out_within_the_graph_counts_once(step):
    pair = pair_with(trap := Trap())
    trap.fail_after(step)
    assert_fit_alike(pair, X, Y, batch_size=4, epochs=2, tolerance=1e-4)
    assert trap.failures == 1 and pair[0].optimizer.iterations.numpy() == 50


def test_a_larger_batch_is_handed_back_to_be_sized():
    def batches():
        lengths = tf.data.Dataset.from_tensor_slices([2] * 6 + [512] + [2] * 6)
        x = tf.constant(np.random.default_rng(0).normal(size=[8, 512, 3]), tf.float32)
        return [lengths.map(lambda n: (x[:, :n], Y[:8]))]

    def make(ours):
        spread = layers.Dense(256, "tanh"), layers.GlobalAveragePooling1D()
        return network(Trapped(trap if ours else None), *spread, shape=[None, 3])

    trap = Trap()
    pair = twins(make, compiling=lambda _: {"steps_per_execution": 13}, memory_limit="4MiB")
    assert_fit_alike(pair, batches)
    assert trap.seen == [8] * 6 + [2] * 2 * 4 + [8] * 6  # A declared layer runs twice in a tile.


@pytest.mark.parametrize("error", [MemoryError, ValueError])
def test_an_error_of_the_data_is_not_taken_for_the_steps(error):
    def generate():
        yield from ((X[:4], Y[:4]) for _ in range(7))
        raise error("in the data")

    specs = tf.TensorSpec([4, 3]), tf.TensorSpec([4, 2])
    model, _ = pair_with(Trap())
    with pytest.raises(tf.errors.OpError, match="in the data"):
        model.fit(tf.data.Dataset.from_generator(generate, output_signature=specs), verbose=0)
    assert model.optimizer.iterations.numpy() == 7 and size_of(model) is None
