"""Ids outside an embedding table, where plain Keras goes on."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import slow
from tests.support import assert_same_weights, fit, slices
from tf_accum.training import stray_ids

optimizers = keras.optimizers
IDS = np.int32([[1, 2], [3, 10], [4, 5], [6, 7], [99, 8], [-11, 12], [-1, 2], [2, 2]])
DATA = IDS, np.random.default_rng(0).normal(size=[8, 1]).astype("float32")
SPLIT = {"micro_batch_size": 2}


def compiled(optimizer, jit_compile=True):
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(10, 3, name="words")
    stack = [keras.Input([2], dtype="int32"), table, keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential(stack)
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return model


def adam(**options):
    return optimizers.Adam(0.1, epsilon=0.01, **options)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: optimizers.SGD(0.5, clipnorm=0.1), SPLIT),
        slow(lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.5, clipnorm=0.1)), SPLIT),
        slow(lambda: optimizers.SGD(0.5, global_clipnorm=0.1), SPLIT),
        slow(adam, SPLIT),
        slow(lambda: adam(clipnorm=0.1), {**SPLIT, "component": "TwoPasses"}),
        slow(lambda: optimizers.Nadam(0.1, epsilon=0.01), {}),
        slow(lambda: optimizers.SGD(0.5), {"steps": 4}),
        slow(lambda: optimizers.SGD(0.5), {"steps": 4, "component": "PortableAccumulator"}),
    ],
)
def test_under_xla_training_goes_on_as_in_plain_keras_and_warns_once(optimizer, options):
    ours, plain = tf_accum.accumulate(compiled(optimizer()), **options), compiled(optimizer())
    with pytest.warns(UserWarning, match="table '.*words/embeddings' has 10 rows") as said:
        fit(ours, DATA, 8 // options.get("steps", 1), epochs=2)
    assert sum("The table" in str(each.message) for each in said) == 1
    fit(plain, DATA, 8, epochs=2)
    assert_same_weights(ours, plain)


@pytest.mark.slow
def test_ids_within_the_table_get_no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The table")
        fit(tf_accum.accumulate(compiled("adam"), **SPLIT), (IDS % 10, DATA[1]), 8)


def test_on_a_cpu_without_xla_it_fails_as_in_plain_keras():
    for model in (compiled("sgd", False), tf_accum.accumulate(compiled("sgd", False), **SPLIT)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"is not in \[0, 10\)"):
            fit(model, DATA, 8)


@pytest.mark.parametrize("where", ["xla", "a stand-in for a GPU"])
def test_a_loop_of_ones_own(where, monkeypatch):
    table = tf.Variable(tf.zeros([3]), name="table")
    optimizer = tf_accum.AccumulatingOptimizer(optimizers.SGD(1.0), 1)

    def step():
        optimizer.apply([slices([2, 3, -1], [1, 2, 4], [3])], [table], weight=1)

    if where == "xla":
        step = tf.function(step, jit_compile=True)
    else:
        monkeypatch.setattr(stray_ids, "_is_on_gpu", lambda _: True)
    with pytest.warns(UserWarning, match="The table 'table' has 3 rows"):
        step()
        optimizer.flush()
    assert table.numpy().tolist() == [0, 0, -1]
