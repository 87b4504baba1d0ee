"""Keras's optimizers square and clip a sparse gradient slice by slice, and so must we."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split.comparing import Gauge, assert_fits_alike, pair, tagger
from tests.support import assert_same_weights, fit, sentences, weights_of
from tests.support import tagger as dense_tagger

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tf_accum.InexactWarning")]
layers, optimizers = keras.layers, keras.optimizers
DATA, LOSS = sentences(22), "sparse_categorical_crossentropy"


@pytest.mark.parametrize(
    ("optimizer", "mode"),
    [
        (lambda: optimizers.Adam(0.05), "xla"),
        (lambda: optimizers.RMSprop(0.05, global_clipnorm=0.02), "graph"),
        (lambda: optimizers.SGD(1.0, clipnorm=0.01), "eager"),
        (lambda: optimizers.SGD(1.0, clipvalue=0.001), "eager"),
    ],
)
def test_the_default_is_what_keras_does(optimizer, mode):
    model = assert_fits_alike(pair(tagger, optimizer, LOSS, mode=mode), *DATA, batch_size=11)
    assert model.optimizer.components[1].startswith("Fused")


@pytest.mark.parametrize(("size", "mode"), [(4, "xla"), (99, "graph")])
def test_merge_rows_gives_the_dense_gradients_arithmetic(size, mode):
    def optimizer():
        return optimizers.Adam(0.05, global_clipnorm=0.02)

    model, plain = pair(tagger, optimizer, LOSS, size, mode, merge_rows=True)
    dense = dense_tagger(True)
    dense.compile(optimizer(), LOSS)
    for each in (model, plain, dense):
        fit(each, DATA, 11, epochs=2)
    assert_same_weights(model, dense)
    assert np.abs(weights_of(model)[0] - weights_of(plain)[0]).max() > 1e-3
    assert model.optimizer.components == ("NativeAccumulator", "FusedAdam")


@pytest.mark.parametrize("options", [{"micro_batch_size": 4}, {"steps": 2}])
def test_rows_stay_sparse_under_xla(options):
    seen = []

    class Spy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen.append(isinstance(gradient, tf.IndexedSlices))

    model, _ = pair(tagger, Spy, LOSS, mode="xla")
    fit(tf_accum.accumulate(model, merge_rows=True, **options), DATA, 11)
    assert seen[:3] == [True, False, False]
    assert model.optimizer.components[0] == "NativeAccumulator"


def positions(table, ids):
    return table(tf.range(8))


def positions_as_a_row(table, ids):
    return table(tf.range(8)[None])


def positions_for_each_row(table, ids):
    return table(tf.tile(tf.range(8)[None], [tf.shape(ids)[0], 1]))


def positions_for_each_row_in_a_line(table, ids):
    return tf.reshape(table(tf.tile(tf.range(8), [tf.shape(ids)[0]])), [-1, 8, 4])


def distances(table, ids):
    return tf.reduce_mean(table(abs(tf.range(8)[:, None] - tf.range(8))), 1)


def tokens_and_positions(table, ids):
    return table(ids) + table(tf.range(8)) + table(ids[:, :1])


def distinct_ids(table, ids):
    bags = tf.sparse.from_dense(tf.cast(ids, tf.int64))
    return tf.nn.embedding_lookup_sparse(table.embeddings.value, bags, None, combiner="sum")[
        :, None
    ]


@pytest.mark.parametrize(
    ("lookup", "size", "mode"),
    [
        (positions, 8, "xla"),
        (positions_as_a_row, 1, "eager"),
        (positions_for_each_row, 1, "graph"),
        (positions_for_each_row, 4, "eager"),
        (positions_for_each_row_in_a_line, 4, "eager"),
        (distances, 8, "eager"),
        (tokens_and_positions, 4, "graph"),
        (tokens_and_positions, 4, "eager"),
        (distinct_ids, 4, "graph"),
    ],
)
def test_ids_that_rows_share_count_once_for_the_batch(lookup, size, mode):
    class Looking(keras.Model):
        def __init__(self):
            super().__init__()
            self.words, self.table = layers.Embedding(20, 4), layers.Embedding(20, 4)
            self.table.build()
            self.gauge = Gauge()

        def call(self, ids):
            return tf.nn.softmax(self.gauge(self.words(ids) + lookup(self.table, ids)))

    twins = pair(Looking, lambda: optimizers.Adagrad(0.05, 1e-4), LOSS, size, mode)
    assert_fits_alike(twins, *DATA, batch_size=11, size=size, epochs=1)


def test_a_window_of_batches_that_are_split_keeps_the_slices():
    model, plain = pair(tagger, optimizers.Adam, LOSS, steps=2)
    fit(model, DATA, 5), fit(plain, DATA, 10)
    assert_same_weights(model, plain)
