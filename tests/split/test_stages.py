"""Layers that mix rows through sums run in stages, and give the whole batch's result."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split import coupled, normed
from tests.split.comparing import (
    assert_fits_alike,
    assert_same_logs,
    most_rows,
    pair,
    slow,
)
from tests.split.normed import Norm, images, layers
from tests.support import assert_same_weights, mirrored, sentences

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
X, Y = images()
all_modes = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


def assert_staged(twins, *data, **options):
    """The last micro-batch has one row."""
    twins[1].jit_compile = twins[0].jit_compile  # XLA draws other numbers.
    model = assert_fits_alike(twins, *(data or (X, Y)), **{"batch_size": 17} | options)
    text = tf_accum.explain(model)
    assert "Stages:" in text
    assert "whole batch is held" not in text


@pytest.mark.parametrize(
    "make",
    [
        normed.sequential,
        slow(normed.functional),
        slow(normed.resnet),
        slow(normed.nested),
        slow(normed.shared),
        slow(normed.frozen_beside_live),
        slow(normed.other_axes),
        slow(normed.no_scale_or_center),
        slow(normed.with_dropout),
        slow(normed.whitened),
    ],
)
def test_models(make):
    assert_staged(pair(make))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("make", [normed.functional, normed.shared, normed.with_dropout])
def test_modes(make, mode):
    assert_staged(pair(make, mode=mode))


@pytest.mark.slow
@all_modes
def test_masks(mode):
    twins = pair(normed.masked, loss="sparse_categorical_crossentropy", mode=mode)
    assert_staged(twins, *sentences(17))


@pytest.mark.slow
@pytest.mark.skipif("renorm" not in inspect.signature(Norm).parameters, reason="an older Keras")
def test_renormalization_reads_the_averages_of_before_the_batch():
    assert_staged(pair(lambda: normed.sequential(renorm=True, momentum=0.5)), epochs=2)


@pytest.mark.slow
def test_a_short_last_batch_and_validation():
    x, y = images(30)
    assert_staged(pair(normed.sequential), x, y, batch_size=12, validation_data=(X, Y))


@pytest.mark.slow
def test_micro_batches_of_one_row_with_nothing_else_to_average():
    def make():
        return normed.gauged(layers.Flatten(), layers.Dense(2), Norm(), shape=[6, 6, 2])

    assert_staged(pair(make, size=1), size=1)


@pytest.mark.slow
def test_a_subclassed_model_that_its_first_batch_builds():
    def make():
        return normed.Subclassed(blocks=1)

    assert_staged(pair(make))


@pytest.mark.slow
def test_images_of_any_size():
    def make():
        stack = normed.conv(), normed.Residual(), layers.GlobalAveragePooling2D(), layers.Dense(2)
        return normed.gauged(*stack, shape=[None, None, 2])

    def data():
        specs = tf.TensorSpec([None, None, None, 2]), tf.TensorSpec([None, 2])
        batches = [images(9, 4), images(7, 5)]
        made = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
        return [made.apply(tf.data.experimental.assert_cardinality(2))]

    assert_staged(pair(make), data, batch_size=None)


def test_moving_averages_move_once_for_a_batch():
    model = keras.Sequential([keras.Input([6, 6, 2]), Norm(momentum=0.5), layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    tf_accum.accumulate(model, micro_batch_size=4).train_on_batch(X + 100, X[..., :1])
    norm = model.layers[0]
    np.testing.assert_allclose(norm.moving_mean, (X.mean((0, 1, 2)) + 100) / 2, 1e-6)
    np.testing.assert_allclose(norm.moving_variance, (1 + X.var((0, 1, 2))) / 2, 1e-5)


@pytest.mark.slow
@all_modes
def test_with_a_loss_that_compares_rows(mode):
    assert_staged(pair(lambda: normed.resnet(blocks=1), loss=coupled.info_nce, mode=mode))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize(("policy", "error"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 2e-2)])
def test_mixed_precision(policy, error, mode):
    def optimizer():
        own = keras.optimizers.SGD(0.1)
        return keras.optimizers.LossScaleOptimizer(own, 64.0) if policy == "mixed_float16" else own

    keras.mixed_precision.set_global_policy(policy)
    try:
        twins = pair(normed.sequential, optimizer, mode=mode)
        assert_staged(twins, tolerance=error)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    # Two activations, and the gradients into and out of a stage, all in 16 bits.
    kept = 4 * 17 * 6 * 6 * 3 * 2
    assert f"at most {kept / 1024:.1f} KiB" in tf_accum.explain(twins[0])


@pytest.mark.slow
@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_replicas(mode, synchronized):
    twins = pair(
        lambda: normed.resnet(blocks=1, synchronized=synchronized),
        size=3,
        mode=mode,
        strategy=mirrored(),
        shares_strategy=True,
    )
    assert_staged(twins, *images(16), batch_size=16, size=3)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [17, 23])
def test_synchronized_replicas_with_uneven_shares_have_one_devices_statistics(rows):
    """The last batch gives them 1 row and none, or 4 and 3. Plain Keras fails on the second."""

    def make():
        # oneDNN's convolution gives the wrong shape for no rows.
        norms = [Norm(synchronized=True, momentum=0.5) for _ in range(2)]
        stack = [each for norm in norms for each in (layers.Dense(3, "tanh"), norm)]
        return normed.gauged(*stack, layers.Flatten(), layers.Dense(2), shape=[6, 6, 2])

    twins = pair(make, lambda: keras.optimizers.SGD(0.0), size=3, strategy=mirrored())
    assert_fits_alike(twins, *images(rows), batch_size=16, size=3, logs=False)


@pytest.mark.slow
def test_synchronized_replicas_with_masks():
    twins = pair(
        lambda: normed.masked(synchronized=True),
        loss="sparse_categorical_crossentropy",
        size=3,
        strategy=mirrored(),
        shares_strategy=True,
    )
    assert_staged(twins, *sentences(16), batch_size=16, size=3)


@pytest.mark.slow
@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_outputs_and_gradients_of_gradients_under_any_tape(run):
    def found(model):
        x = tf.constant(X)
        with tf.GradientTape(persistent=True) as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                output = model(x, training=True)
                loss = tf.reduce_sum(tf.sin(output) * Y)
            slopes = inner.gradient(loss, x)
            penalty = tf.reduce_sum(slopes**2)
        weights = model.trainable_weights
        return [output, slopes, *outer.gradient(penalty, weights), *outer.gradient(loss, weights)]

    model, plain = (make() for make in [lambda: normed.resnet(blocks=1)] * 2)
    model.set_weights(plain.get_weights())
    tf_accum.micro_batched(model, 4)
    assert_same_logs(run(lambda: found(model))(), found(plain), 1e-4)
    assert most_rows(model) == 4


@pytest.mark.slow
@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("make", [normed.with_dropout, normed.on_images])
def test_a_tape_outside_a_compiled_forward_pass(make, run):
    def found(size):
        keras.utils.set_random_seed(0)
        model = tf_accum.micro_batched(make(), size)
        forward = tf.function(lambda x: model(x, training=True), jit_compile=True)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(forward(x)) * Y[:8])
            return tape.gradient(loss, model.trainable_weights)

        return run(step)(tf.constant(X[:8])), most_rows(model)

    (ours, rows), (plain, _) = found(4), found(None)
    assert_same_logs(ours, plain, 1e-4)
    assert rows == 4


@pytest.mark.slow
def test_a_deep_model_computes_again_what_it_has_not_held():
    """In float32, so many norms would amplify the rounding past any useful tolerance."""
    _, y = images(256, 1)
    twins = pair(lambda: normed.deep(16, "float64"), size=64)
    for model in twins:
        model.train_on_batch(y, y)
    assert_same_weights(*twins, 1e-6)
    kept, size = re.search(
        r"Kept: (\d+) .* at most ([\d.]+) MiB", tf_accum.explain(twins[0])
    ).groups()
    assert float(size) < 0.5 * int(kept) * 256 * 256 * 8 / 2**20


@pytest.mark.slow
def test_a_deep_model_keeps_a_small_part_of_its_activations():
    _, y = images(4096, 1)
    twins = pair(lambda: normed.deep(16), size=64)
    ours, plain = (peak_bytes(model.train_on_batch, y, y) for model in twins)
    assert ours < 0.25 * plain
    said = float(re.search(r"at most ([\d.]+) MiB", tf_accum.explain(twins[0]))[1]) * 2**20
    assert said <= ours < 1.4 * said


def test_explain():
    def make():
        named = [layers.Dense(4, name="first"), Norm(), layers.Dense(8, name="second"), Norm()]
        return keras.Sequential(
            [keras.Input([2]), *named, layers.Dense(2, name="last")], name="net"
        )

    model, _ = pair(make, mode="eager")
    model.train_on_batch(Y, Y)
    assert tf_accum.explain(model).splitlines()[2:4] == [
        "  Stages: the step runs in 5.",
        "  Kept: 4 tensors between stages, at most 1.6 KiB at once, from layer 'first', "
        "layer 'second', layer 'last'.",
    ]
