"""Retrieval and ranking with keras-rs, against the same model under plain Keras."""

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_accum
from tests.support import assert_same_weights, fit

pytestmark = pytest.mark.filterwarnings(
    "error::tf_accum.InexactWarning", "ignore:`build..` was called on layer"
)

RANDOM = np.random.default_rng(0)
PAIRS = tuple(RANDOM.integers(0, 10, [2, 12], "int32"))
# A negative label marks a list's padding.
LISTS = RANDOM.integers(0, 10, [12, 5], "int32"), RANDOM.integers(-1, 4, [12, 5]).astype("float32")


def tower():
    table = layers.Embedding(10, 4, embeddings_initializer="glorot_normal")
    return keras.Sequential([table, layers.Dense(4, "tanh")])


class Towers(keras.Model):
    """Only `compute_loss` calls the candidates' tower, and so builds it."""

    def __init__(self, loss):
        super().__init__()
        self.queries, self.candidates = tower(), tower()
        self.correct = keras_rs.layers.SamplingProbabilityCorrection()
        self.remove_hits = keras_rs.layers.RemoveAccidentalHits()
        self.mine = keras_rs.layers.HardNegativeMining(2)
        self.index = keras_rs.layers.BruteForceRetrieval(ops.eye(6, 4), k=2, return_scores=False)
        self.kind = loss

    def call(self, ids):
        queries = self.queries(ids)
        return {"queries": queries, "best": self.index(queries)}

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        queries, candidates = y_pred["queries"], self.candidates(y)
        if self.kind == "pointwise":
            return super().compute_loss(x, ops.one_hot(y % 4, 4), queries * candidates)
        scores = queries @ ops.transpose(candidates)
        labels = ops.eye(scores.shape[0] if self.kind == "static" else ops.shape(scores)[0])
        if self.kind != "own":
            return super().compute_loss(x, labels, scores)
        scores = self.correct(scores, 1 / ops.cast(y + 2, "float32"))
        scores, labels = self.mine(self.remove_hits(scores, labels, y), labels)
        return ops.mean(ops.categorical_crossentropy(labels, scores, from_logits=True))


def towers(loss):
    keras.utils.set_random_seed(0)
    model = Towers(loss)
    compiled = None if loss == "own" else keras.losses.CategoricalCrossentropy(from_logits=True)
    # Adagrad squares each slice of a repeated id, which only split mode keeps apart.
    model.compile(
        keras.optimizers.SGD(1.0) if compiled else keras.optimizers.Adagrad(0.5), compiled
    )
    return model


def trained(model, data=PAIRS, batch_size=12):
    fit(model, data, batch_size, epochs=2)
    return model


@pytest.mark.parametrize(("loss", "size"), [("own", 5), ("own", "auto"), ("static", 5)])
def test_retrieval_is_split(loss, size):
    plain = trained(towers(loss))
    model = trained(tf_accum.accumulate(towers(loss), micro_batch_size=size))
    assert_same_weights(model, plain)
    found, expected = (each.evaluate(*PAIRS, batch_size=12, verbose=0) for each in (model, plain))
    assert found == pytest.approx(expected, rel=1e-5)
    found, expected = (each.predict(PAIRS[0], verbose=0)["best"] for each in (model, plain))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("loss", ["own", "compiled"])
def test_a_trainer_builds_the_tower_that_only_the_loss_calls(loss):
    plain, model = trained(towers(loss)), towers(loss)
    model(PAIRS[0])
    batches = tf.data.Dataset.from_tensors(PAIRS).repeat(2)
    options = {"micro_batch_size": 5, "progress": False}
    tf_accum.Trainer(model, model.optimizer, model.loss, batches, **options).train()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(("loss", "size"), [("own", None), ("compiled", 3), ("static", None)])
def test_a_window_takes_its_negatives_from_all_its_batches(loss, size):
    model = tf_accum.accumulate(towers(loss), steps=2, micro_batch_size=size)
    assert_same_weights(trained(model, batch_size=6), trained(towers(loss)))


def test_a_window_is_exact_if_each_row_meets_only_its_own_candidate():
    model = trained(tf_accum.accumulate(towers("pointwise"), steps=3), batch_size=5)
    assert_same_weights(model, trained(towers("pointwise")))


def ranker(loss, **options):
    keras.utils.set_random_seed(0)
    ids = keras.Input([5], dtype="int32")
    items = tower()(ids)
    context = keras_rs.layers.EmbedReduce(10, 4)(ids)
    crossed = keras_rs.layers.FeatureCross(projection_dim=2)(context)
    pairs = keras_rs.layers.DotInteraction(self_interaction=True)([context, crossed])
    scores = layers.Dense(1)(items * layers.RepeatVector(5)(layers.Dense(4)(pairs) + 1))
    model = keras.Model(ids, scores[..., 0])
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


@pytest.mark.parametrize(
    "name",
    [
        "ListMLELoss",
        "PairwiseHingeLoss",
        "PairwiseLogisticLoss",
        "PairwiseMeanSquaredError",
        "PairwiseSoftZeroOneLoss",
    ],
)
def test_a_ranking_loss_takes_one_pass_or_a_window(name):
    plain, split, windowed = (ranker(getattr(keras_rs.losses, name)()) for _ in range(3))
    trained(plain, LISTS)
    assert_same_weights(trained(tf_accum.accumulate(split, micro_batch_size=5), LISTS), plain)
    assert "OnePass" in tf_accum.explain(split)
    assert_same_weights(trained(tf_accum.accumulate(windowed, steps=3), LISTS, 5), plain)


def test_a_ranking_metric_gets_the_whole_batch():
    """It gives a list with nothing relevant the mean weight of the batch's other lists."""
    plain, model = (
        ranker(
            keras_rs.losses.PairwiseHingeLoss(),
            weighted_metrics=[keras_rs.metrics.NDCG(3, name="ndcg", seed=1)],
        )
        for _ in range(2)
    )
    ids, labels = LISTS[0], LISTS[1] * (np.arange(12) > 2)[:, None]
    weights = np.arange(1, 61, dtype="float32").reshape(12, 5) / 30
    tf_accum.accumulate(model, micro_batch_size=5)
    found, expected = (each.train_on_batch(ids, labels, weights) for each in (model, plain))
    assert found == pytest.approx(expected, rel=1e-5)
    assert_same_weights(model, plain)
