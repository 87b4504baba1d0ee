"""How often a micro-batch would wait for a GPU. The model is on CPU:1, which stands for one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_accum
from tests.gpu.kernels import gpu_kernel_of, graphs_that_run, needs_the_registry
from tests.gpu.partitions import DEVICE, HOST
from tests.gpu.waits import waits_in_loops
from tests.split.comparing import slow
from tests.support import regression, sentences
from tf_accum import devices, native
from tf_accum.frameworks.calls.tiled import Tiles
from tf_accum.internals import copies
from tf_accum.training import step, stray_ids
from tf_accum.training.plans import buckets

pytestmark = needs_the_registry


def waits_of(body, condition=lambda i: i < 3, before=lambda i: i):
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)
    def run(given):
        made = before(given)

        def turn(i, total):
            return i + 1, total + tf.reduce_sum(body(i, made))

        return tf.while_loop(lambda i, _: condition(i), turn, (0, 0.0))

    (found,) = waits_in_loops([run.get_concrete_function().graph])
    return found


def wide(i):
    return tf.cast(i, tf.int64)


def test_a_size_that_is_cast_on_the_device_is_waited_for():
    assert waits_of(lambda i, _: tf.fill([wide(i)], 1.0)) == ["Pack(int64) -> Fill"]
    assert not waits_of(lambda i, _: tf.fill([i * 2], 1.0))


def test_so_is_one_from_before_the_loop_unless_it_was_asked_to_be_on_the_host():
    def body(_, count):
        return tf.raw_ops.Fill(dims=count, value=1.0)

    def pinned(i):
        with tf.device(HOST):
            return wide([i])

    assert waits_of(body, before=lambda i: wide([i])) == ["Cast(int64) -> Fill"]
    assert not waits_of(body, before=pinned)


def test_so_are_the_conditions_of_loops_and_branches():
    def branch(i, _):
        return tf.cond(wide(i) > 1, lambda: 1.0, lambda: 2.0)

    assert waits_of(lambda *_: 1.0, lambda i: wide(i) < 3) == ["Less(bool) -> LoopCond"]
    assert waits_of(branch) == ["Greater(bool) -> StatelessIf"]


def test_so_is_a_weight_of_our_own_op():
    handle = native.raw_ops.ConditionalAccumulator(dtypes=[tf.float32], shapes=[[]])

    def body(i, _):
        with tf.device(HOST):
            numbers = {"scale": tf.constant(1, tf.float64), "local_step": wide(0)}
        given = {"values": [tf.cast(i, tf.float32)], "indices": [], "dense_shapes": []}
        weight = tf.cast(i, tf.float64)
        native.raw_ops.AccumulatorApply(handle=handle, weight=weight, kinds=[1], **given, **numbers)
        return 1.0

    assert waits_of(body) == ["Cast(float64) -> TfAccum>AccumulatorApply"]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(stray_ids, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(buckets, "_LEAST_BYTES", 1)  # As for a large model.
    with tf.device(DEVICE):
        yield


def regressor(*middle, **options):
    stack = layers.Dense(5, "tanh"), layers.Dropout(0.1), *middle, layers.Dense(2)
    model = keras.Sequential([keras.Input([3]), *stack])
    model.compile("adam", "mse", metrics=["mae"], weighted_metrics=["mse"], **options)
    return model, (*regression(12), np.ones(12, "float32"))


def tagger(optimizer):
    stack = layers.Embedding(20, 6, mask_zero=True), layers.Dropout(0.1), layers.Dense(4, "softmax")
    model = keras.Sequential([keras.Input([8], dtype="int32"), *stack])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, sentences(12)


def waits_in_step(model, data, rows=None, size=5, hook=None, **options):
    optimizer = tf_accum.accumulate(model, micro_batch_size=size, **options).optimizer
    optimizer.build(model.trainable_weights)
    if hook:
        optimizer.register_hook(model.trainable_weights[0], hook)
        optimizer.register_micro_batch_hook(lambda: None)
    specs = tuple(tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in data)
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(specs).graph
    loops = waits_in_loops([graph])
    assert loops
    return [each for loop in loops for each in loop]


@pytest.mark.parametrize(("rows", "size"), [slow(12, 4), slow(12, 5), (None, 5)])
def test_one_pass_with_dense_gradients_never_waits(rows, size):
    assert not waits_in_step(*regressor(), rows, size)


@pytest.mark.slow
def test_it_would_wait_if_numbers_were_left_to_the_device(monkeypatch):
    monkeypatch.setattr(devices, "is_apart", lambda: False)
    assert len(waits_in_step(*regressor())) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("rows", [12, None])
def test_nor_does_it_with_a_size_from_a_variable_as_an_automatic_one_is(rows, monkeypatch):
    with tf.device(HOST):
        size = tf.Variable(5, dtype=tf.int64)
    reads = []

    def read():
        reads.append(size.read_value())
        return reads[-1]

    monkeypatch.setattr(step, "Tiles", lambda _, *others: Tiles(read, *others))
    assert not waits_in_step(*regressor(), rows)
    assert reads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: regressor(jit_compile=True), {}),
        (lambda: regressor(layers.BatchNormalization()), {}),
        (regressor, {"noise_scale": True, "hook": tf_accum.clip_by_norm_hook(1.0)}),
    ],
    ids=["xla", "stages", "hooks"],
)
def test_nor_do_these(make, options):
    assert not waits_in_step(*make(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "options", "count"),
    [
        ("sgd", {}, 1),
        ("adam", {}, 1),
        ("sgd", {"trim_padding": True}, 1),
        ("sgd", {"noise_scale": True}, 2),
    ],
    ids=str,
)
def test_an_embedding_waits_for_its_ids_and_the_noise_scale_for_its_tokens(
    optimizer, options, count
):
    assert len(found := waits_in_step(*tagger(optimizer), **options)) <= count, found


@pytest.mark.slow
def test_each_op_that_follows_the_batch_could_follow_it_to_a_gpu():
    """The placer cannot fall back to the host for an op that is tied to a tensor on the GPU."""
    model, (x, y) = tagger("sgd")
    tf_accum.accumulate(model, micro_batch_size=5, trim_padding=True)
    with graphs_that_run() as graphs:
        model.train_on_batch(x.astype("int64"), y.astype("uint8"))
    ops = copies.ops_within(op for graph in graphs for op in graph.get_operations())
    tied = [op for op in ops if op.colocation_groups() == [b"loc:@whole"]]
    assert "GatherV2" in {op.type for op in tied}
    assert not [op.type for op in tied if not gpu_kernel_of(op)]
