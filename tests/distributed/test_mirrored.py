"""Replicas on logical devices, against one device with one large batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import (
    assert_same_weights,
    dense,
    fit,
    mirrored,
    mlp,
    regression,
    sentences,
    slices,
    tagger,
)

optimizers = keras.optimizers
LOSS = "sparse_categorical_crossentropy"
# A custom loop adds up repeated ids, and so do its references.
pytestmark = pytest.mark.filterwarnings(
    "error::tf_accum.InexactWarning", "ignore:.*adds up the repeated ids"
)


def clipping():
    return optimizers.AdamW(0.05, weight_decay=0.1, global_clipnorm=0.05, use_ema=True)


def large_batches(make, optimizer, loss, data, size=16, epochs=1):
    model = make()
    model.compile(optimizer(), loss)
    fit(model, data, size, epochs=epochs)
    return model


@pytest.mark.parametrize("replicas", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_fit_with_masks_clipping_and_leftovers(replicas):
    data = sentences(22)
    with mirrored(replicas).scope():
        model = tagger()
        model.compile(clipping(), LOSS)
    fit(tf_accum.accumulate(model, 4, merge_rows=True), data, 4, epochs=2)
    assert model.optimizer.components == ("NativeAccumulator", "FusedAdam")
    assert_same_weights(model, large_batches(lambda: tagger(True), clipping, LOSS, data, epochs=2))


@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
def test_uneven_shares_and_an_empty_replica(reduction):
    def make():
        return mlp(kernel_regularizer="l2")

    data, loss = regression(21), keras.losses.MeanSquaredError(reduction)
    with mirrored(3).scope():
        model = make()
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(4)
    tf_accum.Trainer(model, "sgd", loss, dataset, 4, progress=False).train()
    assert_same_weights(model, large_batches(make, optimizers.SGD, loss, data))


def test_a_trainer_with_a_dataset_for_each_replica_evaluates_and_measures():
    data = sentences(22)

    def dataset(context):
        return tf.data.Dataset.from_tensor_slices(data).batch(context.get_per_replica_batch_size(4))

    def run(strategy, steps):
        with strategy.scope():
            model, optimizer = tagger(), clipping()
        options = {"eval_dataset": dataset, "metrics": ["accuracy"], "noise_scale": True}
        options["merge_rows"] = True  # As the reference does.
        trainer = tf_accum.Trainer(
            model, optimizer, LOSS, dataset, steps, progress=False, **options
        )
        return model, trainer.train()[-1]

    (model, logs), (alone, expected) = run(mirrored(), 4), run(tf.distribute.get_strategy(), 4)
    assert_same_weights(model, large_batches(lambda: tagger(True), clipping, LOSS, data))
    assert_same_weights(model, alone)
    for key in ("val_accuracy", "gradient_norm"):
        assert logs[key] == pytest.approx(expected[key], rel=1e-4)


def custom_loop(make, steps, strategy=None, graph=True, **options):
    """Returns an optimizer, its variables, and a function of each replica's (grads, weight)."""
    strategy = strategy or mirrored()
    with strategy.scope():
        variables = [tf.Variable([1.0, 1.0]), tf.Variable(tf.ones([5]))]
        optimizer = tf_accum.AccumulatingOptimizer(make(), steps, **options)
        optimizer.build(variables)

    def step(*shares):
        def in_replica(index):
            grads, weight = shares[index]
            optimizer.apply(grads, weight=weight)

        indices = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        strategy.run(in_replica, args=(indices,))

    return optimizer, variables, tf.function(step) if graph else step


def share(value, row, weight=1.0):
    return [tf.fill([2], float(value)), slices([row], [value], [5])], tf.constant(weight)


@pytest.mark.parametrize("graph", [False, True])
def test_sparse_gradients_stay_sparse_and_hooks_run_once(graph, component):
    seen, events = [], []

    class Spy(optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen.append(type(gradient) is tf.IndexedSlices)
            super().update_step(gradient, variable, learning_rate)

    optimizer, variables, step = custom_loop(lambda: Spy(1.0), 2, graph=graph, component=component)
    optimizer.register_update_hook(lambda: events.append("update"))
    step(share(1, 0), share(2, 3, 3.0))
    step(share(3, 3, 4.0), share(np.nan, 1, 0.0))
    assert_same_weights(map(dense, variables), [[1 - 19 / 8] * 2, [7 / 8, 1, 1, 1 - 18 / 8, 1]])
    assert (seen, events) == ([False, False, True, True], ["update"])


def test_gradients_are_all_reduced_once_a_window():
    reduced = []

    class Counting(tf.distribute.ReductionToOneDevice):
        def reduce_implementation(self, reduce_op, value, destinations, options):
            return self.batch_reduce_implementation(reduce_op, [(value, destinations)], options)[0]

        def batch_reduce_implementation(self, reduce_op, pairs, options):
            tf.py_function(lambda: reduced.append(len(pairs)), [], [])
            reduce = super().reduce_implementation
            return [reduce(reduce_op, value, to, options) for value, to in pairs]

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], Counting())
    _, _, step = custom_loop(optimizers.Adam, 4, strategy)
    counts = []
    for _ in range(8):
        step(share(1, 0), share(2, 3))
        counts.append(sum(reduced))
    # Each window reduces its weight, and each of the two gradients.
    assert counts == [0, 0, 0, 3, 3, 3, 3, 6]


def test_an_overflow_on_any_replica_skips_the_update_on_all():
    optimizer, variables, step = custom_loop(
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(1.0), 2.0), 2
    )
    for last in (np.inf, 1, 1, 1):
        step(share(1, 0), share(last, 0))
    assert [float(value) for value in optimizer.dynamic_scale.value.values] == [1, 1]
    assert [copy.numpy().tolist() for copy in variables[0].values] == [[0, 0], [0, 0]]


def test_a_variable_with_only_none_is_left_alone():
    optimizer, variables, step = custom_loop(lambda: optimizers.SGD(1.0, weight_decay=0.5), 1)
    only_first = ([tf.ones([2]), None], 1.0)
    step(only_first, only_first)
    assert_same_weights(map(dense, variables), [[-0.5] * 2, [1] * 5])
    step(only_first, share(1, 0))
    assert_same_weights(map(dense, variables), [[-1.25] * 2, [0] + [0.5] * 4])
    assert int(optimizer.iterations.numpy()) == 2


def test_windows_sized_by_the_weight_of_all_replicas():
    optimizer, _, step = custom_loop(optimizers.SGD, None, weight_per_update=5)
    updates = []
    for _ in range(4):
        step(share(1, 0), share(1, 0, 2.0))
        updates.append(int(optimizer.iterations.numpy()))
    assert updates == [0, 1, 1, 2]


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_half_filled_window_moves_to_other_replicas(tmp_path, replicas):
    saved, _, step = custom_loop(lambda: optimizers.SGD(1.0), 2)
    step(share(1, 0), share(2, 0, 3.0))
    path = tf.train.Checkpoint(saved).write(str(tmp_path / "c"))
    restored, variables, step = custom_loop(lambda: optimizers.SGD(1.0), 2, mirrored(replicas))
    tf.train.Checkpoint(restored).read(path).assert_consumed()
    step(*[share(3, 4, 4 / replicas)] * replicas)
    assert_same_weights(map(dense, variables), [[1 - 19 / 8] * 2, [1 / 8, 1, 1, 1, -0.5]])


def test_misuse_is_named():
    strategy, outside = mirrored(), tf_accum.AccumulatingOptimizer("sgd", 2)
    inside, variables, _ = custom_loop(optimizers.SGD, 2, strategy)
    grads, _ = share(1, 0)
    with pytest.raises(RuntimeError, match=r"strategy\.scope"):
        inside.apply(grads, weight=1)
    outside.build([tf.Variable(0.0)])
    with pytest.raises(RuntimeError, match=r"strategy\.scope"):
        strategy.run(lambda: outside.apply([1.0], weight=1))
    with pytest.warns(tf_accum.InexactWarning, match="weight="):
        strategy.run(lambda: inside.apply(grads, variables))


class Weighing(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss(data[1], self(data[0]))
        grads = tape.gradient(loss, self.weights)
        self.optimizer.apply(grads, self.weights, weight=tf.shape(data[0])[0])
        return {"loss": loss}


@pytest.mark.slow
def test_a_train_step_keeps_the_convention_of_keras_when_it_gives_a_weight():
    data, loss = regression(16), keras.losses.MeanSquaredError()
    with mirrored().scope():
        model = Weighing([keras.Input([3]), mlp()])
        model.compile("sgd", loss)
    fit(tf_accum.accumulate(model, 4), data, 4)
    assert_same_weights(model, large_batches(mlp, optimizers.SGD, loss, data))


@pytest.mark.parametrize("mask_zero", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_loss_that_takes_its_own_mean(mask_zero):
    def loss(labels, probabilities):
        return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, probabilities))

    tokens, labels = sentences(16)
    data = np.maximum(tokens, 1), labels
    with mirrored().scope():
        model = tagger(mask_zero=mask_zero)
        model.compile(optimizers.SGD(1.0), loss)
    fit(tf_accum.accumulate(model, 4), data, 4)
    reference = large_batches(
        lambda: tagger(True, mask_zero), lambda: optimizers.SGD(1.0), loss, data
    )
    assert_same_weights(model, reference)
