"""Batches whose weight is not simply the rows of their first input."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mirrored, mlp, regression, sentences, tagger
from tests.training.test_accumulate import MODES

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
X, Y = regression(24)
BY_WEIGHT = losses.MeanSquaredError("mean_with_sample_weight")
# A window that streams cannot know that no sum will be 0.
IF_FORCED = ".*may add up to 0.*WholeBatch"


def inexact(match):
    return pytest.warns(tf_accum.InexactWarning, match=match)


class Graphs(keras.Model):
    def __init__(self, **options):
        super().__init__()
        self.edges = layers.Dense(2, kernel_initializer="ones", **options)
        self.nodes = layers.Dense(2, kernel_initializer="ones")

    def call(self, x):
        return {"edges": self.edges(x["edges"]), "nodes": self.nodes(x["nodes"])}


def scalar_loss(y_true, y_pred):
    return tf.reduce_mean(tf.abs(y_true - y_pred))


def on_graphs(cuts, loss, make=Graphs, **options):
    """Each of `cuts` is a batch's (first edge, last edge, first node, last node)."""
    model = make()
    model.compile(optimizers.SGD(0.1), loss)
    if options:
        tf_accum.accumulate(model, **options)
    for a, b, c, d in cuts:
        y = {"edges": Y[a:b], "nodes": Y[c:d]}
        model.train_on_batch({"edges": X[a:b], "nodes": X[c:d]}, y)
    return model


@pytest.mark.parametrize(
    ("edges", "loss"),
    [
        ((0, 0), {"nodes": "mse"}),
        ((0, 0), {"edges": "mse", "nodes": "mse"}),
        ((0, 5), {"nodes": "mse"}),
        ((5, 7), {"nodes": scalar_loss}),
    ],
)
def test_graphs_with_any_number_of_edges(edges, loss):
    cuts = [(0, edges[0], 0, 2), (*edges, 2, 8)]
    assert_same_weights(on_graphs(cuts, loss, steps=2), on_graphs([(0, edges[1], 0, 8)], loss))


def test_a_graph_with_no_edges_in_split_mode():
    cuts, loss = [(0, 0, 0, 8)], {"nodes": "mse"}
    assert_same_weights(on_graphs(cuts, loss, micro_batch_size=8), on_graphs(cuts, loss))


def test_a_regulariser_on_rows_that_are_not_the_targets():
    def trained(cuts, **options):
        return on_graphs(
            cuts, {"nodes": "mse"}, lambda: Graphs(activity_regularizer="l2"), **options
        )

    assert_same_weights(trained([(0, 5, 0, 2), (5, 7, 2, 8)], steps=2), trained([(0, 7, 0, 8)]))


# In fours and by windows of two: a positive sum, a negative one, and only negative weights.
SIGNED = np.float32([2, -1, 3, 1, -1, -2, 1, 0.5, 1, 0, 0, 1, -3, -1, -2, 1] + [-1] * 8)


def signed(rows, optimizer=None, compiling=None, weights=SIGNED, **options):
    model = mlp(kernel_regularizer="l2")
    model.compile(optimizer or optimizers.SGD(0.1, clipnorm=1.0), BY_WEIGHT, **(compiling or {}))
    if options:
        tf_accum.accumulate(model, **options)
    fit(model, (X[: len(weights)], Y[: len(weights)]), rows, sample_weight=weights)
    return model


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in MODES),
        *((mode, {"component": "WholeBatch"}) for mode in MODES),
        ("graph", {"component": "GenericUpdate"}),
        ("graph", {"component": "PortableAccumulator"}),
        ("graph", {"micro_batch_size": 3}),
        ("graph", {"micro_batch_size": "auto"}),
        ("graph", {"micro_batch_size": 3, "component": "TwoPasses"}),
    ],
)
def test_negative_sample_weights(mode, options):
    warnings.filterwarnings("ignore", IF_FORCED)
    assert_same_weights(signed(4, compiling=MODES[mode], steps=2, **options), signed(8))


@pytest.mark.parametrize("options", [{"steps": 1}, {"micro_batch_size": 4}, {"steps": 4}])
def test_negative_sample_weights_in_one_batch_and_in_leftovers(options):
    steps = options.get("steps", 1)
    assert_same_weights(signed(4, **options), signed(4 * steps))


def test_negative_sample_weights_on_replicas():
    with mirrored().scope():
        ours = signed(4, steps=2)
    assert_same_weights(ours, signed(8))


def test_negative_sample_weights_with_an_update_of_the_users():
    class Wrapping(tf_accum.Component):
        def supports(self, spec, stage):
            return stage == "Update"

        def preferred_to(self, other):
            return True

        def initialize(self, *arguments):
            self.inner = tf_accum.components.GenericUpdate()
            self.inner.initialize(*arguments)

        def evaluate(self, *arguments):
            return self.inner.evaluate(*arguments)

    registry = tf_accum.Registry()
    registry.register(Wrapping), registry.register(tf_accum.components.NativeAccumulator)
    assert_same_weights(signed(4, steps=2, registry=registry), signed(8))


@pytest.mark.parametrize("component", [None, "WholeBatch"])
def test_a_window_with_negative_weights_resumes(tmp_path, component):
    warnings.filterwarnings("ignore", IF_FORCED)

    def model():
        made = mlp()
        made.compile(optimizers.SGD(0.1), BY_WEIGHT, run_eagerly=True)
        return tf_accum.accumulate(made, 3, component=component)

    saved, from_file, from_checkpoint = model(), model(), model()
    for i in 0, 4:
        saved.train_on_batch(X[i : i + 4], Y[i : i + 4], SIGNED[i : i + 4])
    saved.save_weights(tmp_path / "a.weights.h5")
    from_file.load_weights(tmp_path / "a.weights.h5")
    from_checkpoint.optimizer.build(from_checkpoint.trainable_weights)
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "c"))
    tf.train.Checkpoint(model=from_checkpoint).read(path)
    reference = mlp()
    reference.compile(optimizers.SGD(0.1), BY_WEIGHT)
    reference.train_on_batch(X[:8], Y[:8], SIGNED[:8])
    for restored in from_file, from_checkpoint:
        restored.optimizer.flush()
        assert_same_weights(restored, reference)


def test_sample_weights_that_nearly_cancel():
    weights = np.float32([0.1, 0.2, -0.29999, 0, 1, 1, 1, 1])
    assert_same_weights(signed(4, weights=weights, steps=2), signed(8, weights=weights))


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
@pytest.mark.parametrize("weights", [[1, 1, -1, -1, 1, 1, 1, 1], [1] * 4 + [-1] * 4])
def test_sample_weights_that_cancel_in_a_batch_or_a_window(options, weights):
    weights = np.float32(weights)
    assert_same_weights(signed(4, weights=weights, steps=2, **options), signed(8, weights=weights))


class Summed(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self(data[0]) - data[1]) ** 2)
        options = {"weight": 1.0} if hasattr(self.optimizer, "flush") else {}
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights, **options)
        return {"loss": loss}


def summing():
    return tf_accum.AccumulatingOptimizer(optimizers.SGD(0.01), 2, reduction="sum")


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3}])
@pytest.mark.parametrize("loss", [None, "mse"])
def test_a_sum_that_was_asked_for_is_kept(loss, options):
    ours, reference = (Summed([keras.Input([3]), *mlp().layers]) for _ in range(2))
    ours.compile(summing(), loss), reference.compile(optimizers.SGD(0.01), loss)
    fit(tf_accum.accumulate(ours, 2, **options), (X, Y), 4), fit(reference, (X, Y), 8)
    assert_same_weights(ours, reference)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3}])
def test_a_sum_of_means_is_named(options):
    ours, reference = mlp(), mlp()
    ours.compile(summing(), "mse"), reference.compile(optimizers.SGD(0.02), "mse")
    with inexact("sum of its batches' means"):
        fit(tf_accum.accumulate(ours, 2, **options), (X, Y), 4)
    fit(reference, (X, Y), 8)
    assert_same_weights(ours, reference)


def test_a_sum_that_came_from_the_losses_goes_with_them(tmp_path):
    model = mlp()
    model.compile("sgd", losses.MeanSquaredError("sum"))
    tf_accum.accumulate(model, 2).save(tmp_path / "a.keras")
    model = tf_accum.accumulate(keras.models.load_model(tmp_path / "a.keras"), 2)
    model.compile(model.optimizer, "mse")
    assert tf_accum.accumulate(model, 2).optimizer.get_config()["reduction"] == "mean"


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("merge_rows", [False, True])
def test_repeated_ids_are_added_up_only_if_asked(steps, merge_rows):
    model, reference = tagger(), tagger(reference=merge_rows)
    for each in model, reference:
        each.compile(optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    fit(tf_accum.accumulate(model, steps, merge_rows=merge_rows), sentences(16), 4)
    fit(reference, sentences(16), 4 * steps)
    assert_same_weights(model, reference)


def test_repeated_ids_are_named_in_a_loop_of_ones_own():
    table, grad = (
        keras.Variable(tf.ones([3, 1])),
        tf.IndexedSlices(tf.ones([2, 1]), tf.ones(2, "int32")),
    )
    tf_accum.AccumulatingOptimizer(optimizers.SGD(), 2).apply([grad], [table])
    with inexact("repeated ids"):
        tf_accum.AccumulatingOptimizer(optimizers.Adagrad(), 2).apply([grad], [table])
