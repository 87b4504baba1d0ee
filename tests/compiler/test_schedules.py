"""What is cut, in which loop it runs, and what passes between loops."""

import gc
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.compiling import (
    Split,
    assert_close,
    checked,
    floats,
    ids,
    specs_of,
    weight,
    with_gradients,
)
from tf_accum.compiler.rules.factor import Combine
from tf_accum.compiler.schedule.findings import findings_of
from tf_accum.compiler.schedule.scheduler import make_schedule
from tf_accum.compiler.trace.recording import Recording

W, HEAD = weight(3, 3), weight(3, 50)


def entropy(h, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, h @ HEAD)


def normed(h):
    mean, variance = tf.nn.moments(h, [0])
    return (h - mean) * tf.math.rsqrt(variance + 1e-3)


def schedule_of(fn, *parts):
    """For ops that cannot run here."""
    found = []

    def trace():
        recording = Recording().record(lambda given: fn(*given), parts)
        found.append(make_schedule(recording.graph, recording.parts, 4))

    tf.function(trace, autograph=False).get_concrete_function()
    return found[0]


@pytest.mark.parametrize("unknown", [0, 1, 2])
def test_a_loss_and_its_gradient_share_one_loop_that_gives_only_sums(unknown):
    step = with_gradients(lambda x, y: tf.reduce_mean(entropy(tf.tanh(x @ W), y)), [W, HEAD])
    split = checked(step, floats(10, 5, 3), ids(50, 10, 5), unknown=unknown)
    assert (split.passes, split.joined) == (1, [])


def test_one_graph_serves_any_rows_and_lengths():
    step = with_gradients(lambda x, y: tf.reduce_sum(entropy(x, y)), [HEAD])
    split = Split(step, specs_of([floats(1, 1, 3), ids(50, 1, 1)], 2))
    for shape in itertools.product([0, 1, 4, 9], [1, 7]):
        batch = floats(*shape, 3), ids(50, *shape)
        assert_close(split(*batch), step(*batch))


def test_a_part_that_turns_out_to_be_broadcast_is_not_cut():
    step = with_gradients(lambda x, y: tf.reduce_mean((x @ W - y) ** 2), [W])
    split = Split(step, specs_of([floats(1, 3)] * 2, 1))
    for rows in (10, 10), (10, 1), (1, 10):
        batch = [floats(count, 3) for count in rows]
        assert_close(split(*batch), step(*batch))


def test_only_what_is_compared_between_rows_is_joined():
    def preference(x, y):
        better, worse = tf.split(tf.reduce_sum(entropy(x, y), 1), 2)
        return tf.reduce_mean(tf.nn.softplus(better - worse))

    split = checked(with_gradients(preference, [HEAD]), floats(10, 5, 3), ids(50, 10, 5))
    assert split.passes == 2
    assert max(map(np.prod, split.joined)) <= 10


def test_a_count_of_a_mask_and_a_metric_of_sums_cost_no_pass():
    def step(x, y):
        with tf.GradientTape() as tape:
            mask = tf.cast(y > 9, tf.float32)
            loss = tf.reduce_sum(entropy(h := x @ W, y) * mask) / tf.reduce_sum(mask)
        return tape.gradient(loss, [W, HEAD]), tf.reduce_sum(tf.nn.relu(h)) / tf.reduce_max(h)

    assert checked(step, floats(10, 5, 3), ids(50, 10, 5)).passes == 1


def test_many_norms_keep_tiles_in_place_of_starting_over():
    weights = [weight(3, 3) for _ in range(6)]

    def loss(x):
        for each in weights:
            x = tf.tanh(normed(x @ each))
        return tf.reduce_mean(x**3)

    split = checked(with_gradients(loss, weights), floats(10, 3))
    loops = split.schedule.loops
    assert split.joined == [] and any(loop.kept for loop in loops)
    assert sum(x.kind == "MatMul" for loop in loops for x in loop.nodes) <= 4 * len(weights)


def test_an_op_with_no_rule_gets_the_whole_batch_and_is_named():
    step = with_gradients(
        lambda x: tf.reduce_sum(tf.linalg.svd(x @ HEAD, compute_uv=False)), [HEAD]
    )
    findings = findings_of(checked(step, floats(10, 3)).schedule, 1)
    assert "uses Svd in a way that is not known" in str(findings.held[0])
    assert findings.is_futile


def test_a_variable_that_changes_between_two_passes_is_read_in_time():
    scale = tf.Variable(2.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(normed(tf.tanh(x @ W * scale))))
        scale.assign(loss)
        return tape.gradient(loss, W), x * scale

    checked(step, floats(10, 3), state=[scale])


def test_an_assertion_still_fails_for_one_row_of_a_late_tile():
    def step(x):
        with tf.control_dependencies([tf.debugging.assert_less(h := tf.abs(x @ W), 99.0, "big")]):
            return tf.reduce_sum(h)

    split = checked(step, floats(10, 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="big"):
        split(tf.concat([floats(9, 3), 1e4 * tf.ones([1, 3])], 0))


@pytest.mark.parametrize("unknown", [0, 1])
def test_a_dilated_convolution_is_cut_from_end_to_end(unknown):
    kernel = weight(2, 2, 3, 3)

    def loss(x):
        return tf.reduce_mean(tf.nn.atrous_conv2d(x @ W, kernel, 2, "SAME") ** 2)

    split = checked(with_gradients(loss, [W, kernel]), floats(10, 6, 6, 3), unknown=unknown)
    assert (split.passes, split.joined) == (1, [])
    assert "SpaceToBatchND" in {node.kind for node in split.schedule.tiling.cuts}


def test_the_rows_within_a_dilation_are_never_joined():
    def step(x):
        return tf.space_to_batch(x @ W, [2], [[0, 0]]) * 2

    checked(step, floats(10, 6, 3))


@pytest.mark.parametrize("training", [False, True])
def test_a_fused_norm_is_cut_only_if_it_is_frozen(training):
    scale, offset = weight(3), weight(3)

    def loss(x):
        moments = tf.zeros(3), tf.ones(3)
        y, *_ = tf.compat.v1.nn.fused_batch_norm(
            x @ W, scale, offset, *moments, is_training=training
        )
        return tf.reduce_mean(y**3)

    split = checked(with_gradients(loss, [W, scale, offset]), floats(10, 2, 2, 3))
    assert ("FusedBatchNormGradV3" in {x.kind for x in split.schedule.tiling.cuts}) != training


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("time_major", [False, True])
def test_cudnns_rnn_and_its_gradient_share_a_loop(kind, time_major):
    parameters = weight(96)

    def loss(x, lengths):
        state = tf.zeros([1, 10, 3] if time_major else [10, 1, 3])
        outputs = tf.raw_ops.CudnnRNNV3(
            input=tf.transpose(x, [1, 0, 2]) if time_major else x,
            input_h=state,
            input_c=state if kind == "lstm" else 0.0,
            params=parameters,
            sequence_lengths=lengths,
            rnn_mode=kind,
            time_major=time_major,
        )
        return tf.reduce_mean(outputs[0] ** 2)

    schedule = schedule_of(with_gradients(loss, [parameters]), floats(10, 5, 3), ids(5, 10))
    (loop,) = schedule.loops
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= {node.kind for node in loop.nodes}
    assert {schedule.tiling.layout_of(value) for value in loop.exits} == {Combine.SUM}


def test_take_along_axis_is_cut_for_any_rows():
    def loss(x, places):
        return tf.reduce_sum(keras.ops.take_along_axis(x @ W, places[..., None], 1) ** 2)

    split = checked(with_gradients(loss, [W]), floats(10, 5, 3), ids(5, 10, 2), unknown=2)
    assert (split.passes, split.joined) == (1, [])


def test_towers_that_meet_in_a_loss_run_forward_only_twice():
    towers = [(weight(3, 40), weight(40, 2)) for _ in range(2)]

    def loss(*inputs):
        pairs = zip(inputs, towers, strict=True)
        left, right = tf.unstack(tf.stack([tf.sin(x @ a) @ b for x, (a, b) in pairs], 1), axis=1)
        return tf.reduce_mean(tf.reduce_logsumexp(left @ tf.transpose(right), 1))

    split = checked(with_gradients(loss, towers), floats(10, 3), floats(10, 3))
    assert sum(x.kind == "Sin" for loop in split.schedule.loops for x in loop.nodes) <= 2 * 2


@pytest.mark.parametrize("offset", [0.0, 1e3])
@pytest.mark.parametrize("unknown", [0, 1])
def test_a_variance_shares_the_loop_of_its_mean_and_does_not_cancel(offset, unknown):
    x = floats(10, 7, 3) + offset
    split = Split(lambda x: tf.nn.moments(x @ tf.eye(3), [0, 1]), specs_of([x], unknown))
    assert len(split.schedule.loops) == 1
    np.testing.assert_allclose(split(x)[1], np.var(np.float64(x), (0, 1)), 1e-6 + 1e-7 * offset)


def test_a_wide_head_behind_one_norm_runs_once():
    step = with_gradients(lambda x, y: tf.reduce_mean(entropy(normed(x @ W), y)), [W, HEAD])
    loops = checked(step, floats(10, 3), ids(50, 10)).schedule.loops
    assert sum("CrossEntropy" in node.kind for loop in loops for node in loop.nodes) == 1


def test_a_py_function_outlives_the_trace_that_it_came_from():
    x = floats(8, 3)

    def doubled(x):
        return tf.py_function(lambda each: 2 * each, [tf.tanh(x)], x.dtype)

    split = Split(doubled, specs_of([x]))
    del split.schedule
    gc.collect()
    assert_close(split(x), doubled(x))
