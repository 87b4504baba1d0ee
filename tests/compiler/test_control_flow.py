"""A cut is followed through loops, branches and calls, and through the lists that they keep."""

import keras
import pytest
import tensorflow as tf

from tests.compiler.compiling import checked, floats, ids, weight, with_gradients
from tests.split.comparing import slow
from tf_accum.compiler.graph import within
from tf_accum.compiler.rules import lists

W = weight(3, 3)


def layer(x):
    return tf.tanh(x @ W)


def scanned(x):
    steps = tf.scan(lambda h, step: layer(h + step), tf.transpose(x, [1, 0, 2]))
    return tf.transpose(steps, [1, 0, 2])


def counted(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, layer(h)), (0, x), None, 1)[1]


def counted_for_xla(x):
    return tf.while_loop(lambda _: True, lambda h: [layer(h)], [x], maximum_iterations=3)[0]


def shuffled_in_time(x):
    steps = tf.TensorArray(x.dtype, 5, element_shape=x[:, 0].shape)
    steps = steps.scatter([4, 2, 0, 1, 3], tf.transpose(layer(x), [1, 0, 2]))
    picked = steps.gather([1, 4]) * tf.cast(steps.size(), x.dtype)
    return tf.transpose(picked, [1, 0, 2])


def grown(x):
    steps = tf.TensorArray(x.dtype, 0, dynamic_size=True)
    for i in range(2):
        steps = steps.write(i, layer(x[:, i]))
    return tf.transpose(steps.stack(), [1, 0, 2])


def branched(x):
    return tf.cond(W[0, 0] < 9, lambda: layer(layer(x)), lambda: x * x)


def switched(x):
    return tf.switch_case(tf.cast(W[0, 0] < 9, tf.int32), [lambda: x * x, lambda: layer(x)])


def nested(x):
    return tf.cond(W[0, 0] < 9, lambda: counted(x), lambda: x)


BODIES = [scanned, counted, shuffled_in_time, grown, branched, switched, nested]


def step_of(body):
    return with_gradients(lambda x: tf.reduce_mean(tf.square(body(layer(x)))), [W])


@pytest.mark.parametrize("unknown", [0, 1])
@pytest.mark.parametrize("body", [*BODIES, tf.function(layer), tf.recompute_grad(layer)])
def test_a_body_that_keeps_rows_apart_takes_one_pass(body, unknown):
    split = checked(step_of(body), floats(10, 5, 3), unknown=unknown)
    assert (split.passes, split.joined) == (1, [])


@pytest.mark.parametrize("unknown", [0, slow(1)])
@pytest.mark.parametrize("body", [branched, slow(counted_for_xla)])
def test_so_it_does_under_xla(body, unknown):
    split = checked(step_of(body), floats(8, 5, 3), unknown=unknown, xla=True)
    assert (split.passes, split.joined) == (1, [])


def test_those_cases_cut_every_op_on_lists():
    kinds = set()

    def collect(tiling):
        for node, cut in tiling.cuts.items():
            kinds.add(node.kind)
            for inner in cut.bodies:
                collect(inner)

    for body in BODIES:
        collect(checked(step_of(body), floats(10, 5, 3), unknown=1).schedule.tiling)
    assert set(lists.SIGNATURES) - kinds == set()


def centred_in_a_loop(x):
    def body(i, h):
        return i + 1, layer(h - tf.reduce_mean(h, 0))

    return tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]


def until_all_are_small(x):
    return tf.while_loop(lambda h: tf.reduce_max(h) > 0.1, lambda h: [h / 2], [x])[0]


def by_the_batchs_sign(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: layer(x), lambda: -x)


def rolled_in_a_branch(x):
    return tf.cond(W[0, 0] < 9, lambda: x * tf.roll(x, 1, 0), lambda: x)


def row_by_row(x):
    return tf.scan(lambda before, row: layer(before + row), x)


@pytest.mark.parametrize(
    "body",
    [centred_in_a_loop, until_all_are_small, by_the_batchs_sign, rolled_in_a_branch, row_by_row],
)
def test_a_body_that_mixes_rows_is_still_exact(body):
    assert checked(step_of(body), floats(10, 5, 3), unknown=1).passes > 1


def test_state_that_a_loop_moves_moves_once():
    turns = tf.Variable(0)

    def counting(x):
        def body(i, h):
            return i + 1, layer(h) * tf.cast(turns.assign_add(1), h.dtype)

        return tf.while_loop(lambda i, _: i < 2, body, (0, x), parallel_iterations=1)[1]

    checked(step_of(counting), floats(10, 5, 3), state=[turns])
    assert turns.numpy() == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.GRU(3, return_sequences=True),
        slow(lambda: keras.layers.Bidirectional(keras.layers.LSTM(3))),
    ],
)
def test_a_masked_rnn_of_any_length_takes_one_pass(make):
    rnn = make()
    rnn.build([None, None, 3])

    def loss(x, mask):
        return tf.reduce_mean(rnn(x, mask=mask > 0) ** 2)

    step = with_gradients(loss, [each.value for each in rnn.trainable_weights])
    split = checked(step, floats(10, 5, 3), ids(3, 10, 5), unknown=2)
    assert (split.passes, split.joined) == (1, [])
    assert sum(node.kind == "While" for node in within(split.schedule.graph.nodes)) >= 2


def test_effects_within_a_branch_and_a_loop_all_happen_in_order():
    count = tf.Variable(1)

    def write():
        count.assign_add(2, read_value=False)
        count.assign(count * 3, read_value=False)

    def step(x):
        tf.cond(count > 0, write, lambda: None)
        tf.while_loop(lambda i: i < 2, lambda i: write() or [i + 1], [0])
        return tf.reduce_sum(layer(x)) * tf.cast(count, x.dtype)

    checked(step, floats(10, 3), state=[count])
    assert count.numpy() == 105
