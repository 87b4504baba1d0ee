"""The model is on CPU:1, as it would be on a GPU, and its data on CPU:0."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_accum
from tests.gpu.partitions import DEVICE, HOST, partitions_that_run
from tests.sizing.rigs import limit_only_the_shelf, twins, wide
from tests.sizing.test_large_images import SIZE, scans
from tests.split.comparing import assert_same_logs, pair, plan_of, slow
from tests.support import assert_same_weights, regression, sentences
from tf_accum.compiler.emit import program


def dense(*middle):
    return keras.Sequential([keras.Input([3]), layers.Dense(5, "tanh"), *middle, layers.Dense(2)])


def batches(data, size=12):
    """The last is shorter, so the rows are not known when a step is traced again for it."""
    with tf.device(HOST):
        return tf.data.Dataset.from_tensor_slices(data).batch(size)


def fitted(make, data, *arguments, **options):
    """Returns the model, once it has done what plain Keras does, and the graphs that ran."""
    with tf.device(DEVICE):
        model, plain = pair(make, *arguments, **options)
        expected = plain.fit(batches(data), verbose=0, shuffle=False).history
        with partitions_that_run() as ran:
            found = model.fit(batches(data), verbose=0, shuffle=False).history
    assert_same_weights(model, plain)
    assert_same_logs(found, expected)
    return model, ran


def assert_works_on_the_device(ran, window="Accumulator"):
    assert ran.devices_of("MatMul") == {DEVICE}
    assert ran.devices_of(window) == {DEVICE}
    assert 0 not in ran.sent_whole()  # That is `x`.


def test_one_pass():
    weighted = *regression(), np.linspace(0, 2, 32, dtype="float32")
    model, ran = fitted(lambda: dense(layers.Dropout(0.2)), weighted, size=5)
    assert plan_of(model) == "OnePass"
    assert_works_on_the_device(ran)


@pytest.mark.slow
def test_an_automatic_size():
    model, ran = fitted(wide, regression(), size="auto", memory_limit="4MiB")
    assert plan_of(model) == "OnePass"
    assert_works_on_the_device(ran)


@pytest.mark.slow
def test_batches_that_fit_and_share_an_execution():
    with tf.device(DEVICE):
        model, plain = twins(lambda _: dense(), compiling=lambda _: {"steps_per_execution": 8})
        plain.fit(batches(regression(), 4), verbose=0, shuffle=False)
        with partitions_that_run() as ran:
            model.fit(batches(regression(), 4), verbose=0, shuffle=False)
    assert_same_weights(model, plain)
    assert ran.devices_of("MatMul") == ran.devices_of("Accumulator") == {DEVICE}


@pytest.mark.slow
def test_the_portable_window():
    _, ran = fitted(dense, regression(24), component="PortableAccumulator")
    assert_works_on_the_device(ran, window="MulNoNan")


@pytest.mark.slow
def test_two_passes():
    def centred(y, predicted):
        return tf.square(y - predicted + tf.reduce_mean(predicted, 0))

    model, ran = fitted(dense, regression(24), loss=centred)
    assert plan_of(model) == "TwoPasses"
    assert_works_on_the_device(ran)


@pytest.mark.slow
def test_tiles_within_a_row():
    def make():
        return wide(layers.RepeatVector(64), layers.Dropout(0.1), layers.GlobalAveragePooling1D())

    model, ran = fitted(make, regression(14), size="auto", memory_limit="512KiB")
    assert "Tiled" in tf_accum.explain(model)
    assert_works_on_the_device(ran)


@pytest.mark.slow
def test_sweeps():
    def make():
        stack = layers.Conv2D(8, 3, padding="same"), layers.GroupNormalization(2)
        return keras.Sequential([keras.Input([*SIZE, 1]), *stack, layers.Conv2D(1, 3, 1, "same")])

    model, ran = fitted(make, scans(1, *SIZE), size="auto", memory_limit="1MiB")
    assert "Tiled with halos" in tf_accum.explain(model)
    assert ran.devices_of("Conv2D") == {DEVICE}
    assert 0 not in ran.sent_whole()


@pytest.mark.slow
def test_stages_with_a_shelf(monkeypatch):
    def normed():
        return dense(*(x for _ in range(2) for x in (layers.BatchNormalization(), layers.Dense(5))))

    monkeypatch.setattr(program, "MOST_LOWERED_LOOPS", 2)  # A function would have one device.
    limit_only_the_shelf(monkeypatch)
    _, ran = fitted(normed, regression(24), memory_limit="1B")
    assert_works_on_the_device(ran)
    assert ran.devices_of("PyFunc") == {HOST}
    assert ran.devices_of("TensorListSetItem") == {DEVICE}


def tagger():
    stack = layers.Embedding(20, 6, mask_zero=True), layers.Dense(4, "softmax")
    return keras.Sequential([keras.Input([8], dtype="int32"), *stack])


def masked():
    return keras.Sequential([keras.Input([8, 3]), layers.Masking(), layers.Dense(4, "softmax")])


@pytest.mark.slow
@pytest.mark.parametrize(("make", "trims"), [(tagger, True), (masked, True), (masked, False)])
def test_padding_is_counted_and_trimmed_without_the_whole_batch(make, trims, monkeypatch):
    monkeypatch.setattr(program, "MOST_BYTES_SENT_WHOLE", 0)
    x, y = sentences(24)
    x = x if make is tagger else (x[..., None] * [0.1, 0.2, -0.1]).astype("float32")
    model, ran = fitted(make, (x, y), loss="sparse_categorical_crossentropy", trim_padding=trims)
    assert ("Training is trimmed" in tf_accum.explain(model)) == trims
    assert_works_on_the_device(ran)


@pytest.mark.slow
def test_a_window_of_batches():
    with tf.device(DEVICE):
        model, plain = pair(dense, keras.optimizers.Adam, steps=2)
        plain.fit(batches(regression(48), 24), verbose=0, shuffle=False)
        with partitions_that_run() as ran:
            model.fit(batches(regression(48)), verbose=0, shuffle=False)
    assert_same_weights(model, plain)
    assert_works_on_the_device(ran)
    assert ran.devices_of("AccumulatorUpdate") == {DEVICE}


@pytest.mark.slow
def test_xla_is_handed_only_a_tile():
    _, ran = fitted(dense, regression(), mode="xla")
    assert ran.devices_of("PartitionedCall") == ran.devices_of("Accumulator") == {DEVICE}
    assert not ran.devices_of("MatMul")
    assert 0 not in ran.sent_whole()


@pytest.mark.slow
def test_a_step_within_the_users_xla_function_names_no_device():
    x, y = regression(12)
    with tf.device(DEVICE):
        model, plain = pair(dense)
        model.optimizer.build(model.trainable_weights)
        step = tf.function(model.train_step, jit_compile=True, autograph=False)
        step((x, y))
        graph = step.get_concrete_function((x, y)).graph
        plain.train_on_batch(x, y)
    assert_same_weights(model, plain)
    assert HOST not in str(graph.as_graph_def())


@pytest.mark.parametrize("method", [slow("evaluate"), "predict"])
def test_evaluate_and_predict(method):
    with tf.device(DEVICE):
        model, plain = pair(dense, size=5)
        expected = getattr(plain, method)(batches(regression()), verbose=0)
        with partitions_that_run() as ran:
            found = getattr(model, method)(batches(regression()), verbose=0)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert ran.devices_of("MatMul") == {DEVICE}
    assert 0 not in ran.sent_whole()


@pytest.mark.slow
@pytest.mark.parametrize("home", [HOST, DEVICE])
def test_a_batch_of_unknown_rows_is_cut_where_it_is_in_a_nested_function(home):
    with tf.device(home):
        data = tuple(map(tf.identity, regression(12)))
    with tf.device(DEVICE):
        model, plain = pair(dense, size=5)
        specs = tuple(tf.TensorSpec([None, x.shape[1]]) for x in data)
        inner = tf.function(model.test_step, [specs], autograph=False)
        with partitions_that_run() as ran:
            logs = tf.function(lambda batch: inner(batch), autograph=False)(data)
        assert float(logs["loss"]) == pytest.approx(plain.test_on_batch(*data), abs=1e-5)
    assert ran.devices_of("MatMul") == {DEVICE}
    assert not ran.sent_whole(home)


@pytest.mark.slow
def test_an_eager_step_cuts_on_the_host(monkeypatch):
    cut, devices = tf.strided_slice, set()

    def watched(*arguments):
        devices.add((part := cut(*arguments)).device[-5:])
        return part

    monkeypatch.setattr(tf, "strided_slice", watched)
    with tf.device(HOST):
        data = tuple(map(tf.identity, regression(12)))
    with tf.device(DEVICE):
        model, plain = pair(dense, mode="eager")
        model.train_step(data)
        plain.train_on_batch(*data)
    assert_same_weights(model, plain)
    assert devices == {HOST}


def test_a_whole_batch_is_seen_to_be_sent():
    @tf.function(autograph=False)
    def run(_, x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, s: (i + 1, s + x[i]), (0, 0.0))

    with tf.device(HOST):
        x = tf.range(3.0)
    with tf.device(DEVICE), partitions_that_run() as ran:
        run(x, x)
    assert ran.sent_whole() == {1}
