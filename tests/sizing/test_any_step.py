"""Predicting leaves no trace, and any step gets a size, on the real host."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.sizing.rigs import Trap, Trapped, assert_fit_alike, network, size_of, twins, wide
from tests.split import coupled, normed
from tests.split.comparing import slow
from tests.split.test_inner_graphs import AllInHelper, Own, WithHelper
from tests.split.test_tracing import Around, Warming, counting
from tests.support import assert_same_weights, mirrored, regression
from tf_accum.training.sizing import shapes
from tf_accum.training.sizing.shapes import Shape

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers = keras.layers
X, Y = regression(40)


class Noise(layers.Layer):
    """Draws from a kernel's own state, and from Keras's global generator."""

    def call(self, x):
        return x + tf.random.normal(tf.shape(x)) + keras.random.normal(tf.shape(x))


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.stack += [coupled.Annealing(), layers.Dense(2)]

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x, **({"training": training} if layer in self.stack[1:3] else {}))
        return x


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_state_and_random_numbers_are_plain_keras(mode):
    def make(_):
        noise = [] if mode == "xla" else [Noise()]
        return network(layers.BatchNormalization(), layers.Dropout(0.3), *noise, coupled.Running())

    pair = twins(make, mode=mode)
    assert_fit_alike(pair, X, Y, batch_size=20, epochs=2, validation_data=(X, Y))
    assert size_of(pair[0]) is None


@pytest.mark.parametrize("mode", [slow("graph"), slow("eager")])
def test_a_model_that_the_first_batch_builds(mode):
    assert_fit_alike(twins(lambda _: Unbuilt(), mode=mode), X, Y, batch_size=20)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_the_logs_of_several_outputs_and_of_metrics_made_beforehand(mode):
    def make(ours):
        x = keras.Input([3])
        hidden = Trapped(Trap(4) if ours else None)(layers.Dense(4)(x))
        return keras.Model(x, [layers.Dense(2, name=name)(hidden) for name in "ab"])

    def compiling(_):
        return {"weighted_metrics": [[keras.metrics.MeanAbsoluteError()], []]}

    pair = twins(make, ["mse", "mae"], mode, compiling=compiling)
    assert_fit_alike(pair, X, [Y, Y], batch_size=16)


def test_eager_python_state_and_what_build_assigns():
    class Preset(layers.Layer):
        def build(self, _):
            self.factor = self.add_weight([], "ones", trainable=False)
            self.factor.assign(3.0)

        def call(self, x):
            self.factor.assign(0.9 * self.factor)
            return x * self.factor * np.random.uniform()

    def make(_):
        return Around(lambda m, x, t: m.preset(counting(m, x, t)), state=0, preset=Preset())

    pair = twins(make, mode="eager", compiling=lambda _: {"loss": Warming()})
    assert_fit_alike(pair, X, Y, batch_size=20)


def test_no_batch_is_lost_and_no_hook_is_called():
    pair, calls = twins(lambda ours: network(Trapped(Trap(4) if ours else None))), []
    pair[0].optimizer.register_micro_batch_hook(lambda: calls.append("micro-batch"))
    pair[0].optimizer.register_update_hook(lambda: calls.append("update"))
    # Plain Keras 3.12 decays the weights once more in a step that finds the data at its end.
    batches = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8)]
    assert_fit_alike(pair, lambda: [(each for each in batches)], steps_per_epoch=5)
    assert size_of(pair[0]) == 4
    assert (calls.count("update"), calls.count("micro-batch")) == (5, 10)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_steps_own_optimizers_move_only_in_real_steps(mode):
    def make(_):
        return coupled.Gan(network(shape=[2]), network(layers.Dense(1), shape=[2]))

    assert_fit_alike(twins(make, mode=mode, compiling=lambda _: {}), Y, Y, batch_size=20)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllInHelper, WithHelper])
def test_an_inner_function_keeps_no_trace_from_another_size(kind):
    trap = Trap(4)
    pair = twins(
        lambda ours: network(Trapped(trap if ours else None), kind=kind), compiling=lambda _: {}
    )
    assert_fit_alike(pair, X, Y, batch_size=15)
    assert size_of(pair[0]) <= 4


@pytest.mark.parametrize("mode", ["graph", slow("eager")])
def test_an_update_in_a_function_outside_the_model_is_never_skipped(mode):
    helpers = {ours: tf.function(Own.train_step) for ours in (True, False)}

    def make(ours):
        class Delegating(Own):
            def train_step(self, data):
                return helpers[ours](self, data)

        return wide(Trapped(trap if ours else None), kind=Delegating)

    trap = Trap()
    trap.fail_after(2 if mode == "graph" else 99)
    pair = twins(make, mode=mode, compiling=lambda _: {})
    assert_fit_alike(pair, X, Y, batch_size=20, epochs=3)


@pytest.mark.slow
def test_a_step_that_cannot_be_undone_is_split_but_not_run_again():
    queues = {ours: tf.queue.FIFOQueue(99, tf.float32) for ours in (True, False)}
    trap = Trap()

    def make(ours):
        def call(x):
            queues[ours].enqueue(1.0)
            return x

        return wide(layers.Lambda(call, lambda shape: shape), Trapped(trap if ours else None))

    pair = twins(make, memory_limit="8MiB")
    assert_fit_alike(pair, X, Y, batch_size=20)
    assert queues[True].size() == queues[False].size() == 2
    assert max(trap.seen) == size_of(pair[0]) < 20
    trap.fail_after(0)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="again: it runs QueueEnqueue"):
        pair[0].train_on_batch(X[:20], Y[:20])


@pytest.mark.slow
def test_a_loss_that_needs_several_rows():
    def hardest(y, predicted):
        return tf.reduce_mean(tf.math.top_k(tf.reduce_sum((y - predicted) ** 2, 1), 3).values)

    assert_fit_alike(twins(lambda _: network(), hardest), X, Y, batch_size=20)


@pytest.mark.slow
def test_a_stateful_layer_with_a_fixed_number_of_rows():
    def make(_):
        stack = layers.SimpleRNN(4, stateful=True), layers.Dense(2)
        return keras.Sequential([keras.Input([3, 1], batch_size=20), *stack])

    assert_fit_alike(twins(make), X[..., None], Y, batch_size=20)


def test_the_steps_own_error_is_raised():
    model, plain = twins(
        lambda _: network(), "sparse_categorical_crossentropy", compiling=lambda _: {}
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the valid range"):
        model.fit(X[:4], np.full(4, 9), verbose=0)
    assert_same_weights(model, plain, 0)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mse", coupled.info_nce])
def test_replicas_that_fit(loss):
    with mirrored().scope():
        keras.utils.set_random_seed(0)
        plain = network(layers.Dropout(0.2))
        plain.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"])
    options = {"strategy": mirrored(), "optimizer": lambda: keras.optimizers.SGD(0.1)}
    ours, _ = twins(lambda _: network(layers.Dropout(0.2)), loss, **options)
    assert_fit_alike([ours, plain], X, Y, batch_size=20)
    assert size_of(ours) is None


def test_uneven_rows_count_by_the_largest_and_by_all_together():
    ragged = tf.ragged.constant([[1], [2, 3, 4], [], [5, 6]])
    batch = {"a": ragged, "b": ragged.to_sparse(), "c": tf.constant(["", "", "", "xy"]), "d": None}
    assert Shape.of([batch]) == Shape(4, (3, 3, 2, 6, 6))
    assert shapes.longest_row(batch) == 3


@pytest.mark.slow
def test_sparse_inputs_and_a_missing_one():
    class Optional(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)
            self.dense.build([None, 3])

        def call(self, x):
            return self.dense(x["given"])

    def data():
        x = {"given": tf.sparse.from_dense(X * (X > 0)), "missing": None}
        return [tf.data.Dataset.from_tensor_slices((x, Y)).batch(16)]

    assert_fit_alike(twins(lambda _: Optional()), data)


def test_a_later_compile_decides_anew():
    model = tf_accum.accumulate(network())
    model.predict_on_batch(X)
    assert "Prediction batches of 40 run whole" in tf_accum.explain(model)
    model.compile("sgd", "mse")
    assert "first batch will decide" in tf_accum.explain(model)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "spills"), [(80, True), (256, False)])
def test_stages_keep_to_the_limit_and_use_the_disk_only_if_they_must(limit, spills):
    x = np.random.default_rng(0).normal(size=[16384, 2])
    options = {"optimizer": keras.optimizers.SGD, "memory_limit": f"{limit}MiB"}
    ours, plain = twins(lambda _: normed.deep(6), **options)
    assert peak_bytes(ours.train_on_batch, x, x) < limit << 20
    for _ in range(2):
        plain.train_on_batch(x, x)
    assert_same_weights(ours, plain, 1e-4)
    assert size_of(ours) > 1
    assert ("to disk" in tf_accum.explain(ours)) == spills


def embedded(first, x, optimizer="sgd", **options):
    """Its table is small, and the slices of its gradient are large."""
    stack = layers.Embedding(101, 512), layers.Dense(8, "tanh"), layers.GlobalAveragePooling1D()
    model = keras.Sequential([*first, *stack, layers.Dense(2)])
    model.compile(optimizer, "mse", jit_compile=False)
    tf_accum.accumulate(model, memory_limit="24MiB", **options)
    assert peak_bytes(model.train_on_batch, x, np.zeros([x.shape[0], 2])) < 24 << 20
    return size_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "merge_rows": True}], ids=str)
def test_slices_that_are_merged_tile_by_tile_are_not_held(options):
    assert embedded([], np.ones([1024, 16], "int32"), **options) >= 64


@pytest.mark.slow
def test_text_that_the_model_splits_into_words():
    words = layers.TextVectorization(vocabulary=list("abc"), output_sequence_length=64)
    assert embedded([words], tf.constant(["a b c " * 20] * 256)) >= 8


@pytest.mark.slow
def test_ragged_rows_that_the_model_pads():
    class Padded(layers.Layer):
        def call(self, x):
            return x.to_tensor()

        def compute_output_shape(self, shape):
            return shape

    rows = tf.RaggedTensor.from_row_lengths(tf.ones([256 * 64], tf.int32), [32, 96] * 128)
    assert embedded([Padded()], rows) >= 8


@pytest.mark.slow
def test_unfrozen_layers_get_a_new_size():
    model, _ = twins(lambda _: wide(), memory_limit="32MiB")
    model.optimizer.build(model.trainable_weights)
    sizes = []
    for is_trained in (False, True):
        for layer in model.layers[:-1]:
            layer.trainable = is_trained
        model.make_train_function(force=True)
        model.train_on_batch(X[:32], Y[:32])
        sizes.append(size_of(model))
    assert sizes == [None, 8]
