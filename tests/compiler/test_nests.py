"""The work on one row is cut further, on bare graphs. Each must fit its room, and stay exact."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.compiler import pairs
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
from tests.split.comparing import slow
from tf_accum.compiler.emit import bits
from tf_accum.compiler.graph import PACK_BITS, SHELVE
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.liveness import profile_of
from tf_accum.compiler.nest.findings import findings_of_nests
from tf_accum.compiler.schedule.extremes import matches_in
from tf_accum.runtime.shelf import Shelf

KIB = 1 << 10
entropy = tf.nn.sparse_softmax_cross_entropy_with_logits


def fitted(step, *parts, room, **options):
    """Also checks that the room is far less than the plain step takes."""
    split = checked(step, *parts, room=room, **options)
    plain = profile_of(split.extents.graph, split.extents, Setting(parts[0].shape[0]))
    assert split.peak <= room < plain.peak().total / 2
    return split


def runs_of(split, kind):
    nests = split.schedule.all_nests
    return sum(node.kind == kind for nest in nests for node in nest.schedule.graph.nodes)


def dropped(x, seed=0):
    return tf.nn.experimental.stateless_dropout(x, 0.25, [seed, 7])


def head(loss_of, classes=500):
    kernel, bias = weight(4, classes), weight(classes)
    return with_gradients(lambda x, y: loss_of(x @ kernel + bias, y), [kernel, bias])


def attention(heads=2, layers=1, mask_of=None):
    kernels = [weight(3, 4, heads, 2) for _ in range(layers)]

    def loss_of(x, is_token):
        for seed, kernel in enumerate(kernels):
            queries, keys, values = tf.unstack(tf.einsum("ntd,pdhk->pnhtk", x, kernel))
            places = tf.range(tf.shape(x)[1])
            is_seen = mask_of(tf.shape(x)[1]) if mask_of else places[:, None] >= places
            scores = tf.matmul(queries, keys, transpose_b=True)
            scores = tf.where(is_seen & (is_token[:, None, None] > 0), scores, -1e9)
            mixed = dropped(tf.nn.softmax(scores), seed) @ values
            x += tf.einsum("nhtk,dhk->ntd", mixed, kernel[0])
        return tf.reduce_mean(tf.square(x))

    return with_gradients(loss_of, kernels)


def residual(blocks, before_each=None):
    """A convolution cannot be cut along its tokens."""
    kernels = [weight(3, 4, 4) / 2 for _ in range(blocks)]
    kernels = list(map(tf.Variable, kernels))

    def loss_of(x):
        for seed, kernel in enumerate(kernels):
            seed = before_each() if before_each else seed
            x += dropped(tf.tanh(tf.nn.conv1d(x, kernel, 1, "SAME")), seed)
        return tf.reduce_mean(tf.square(x))

    return with_gradients(loss_of, kernels)


SHAPES = pytest.mark.parametrize(
    ("rows", "length", "unknown"), [(1, 128, 0), (3, 127, 0), (2, 131, 2)]
)


@SHAPES
def test_a_head_computes_its_logits_once_for_its_loss_its_metric_and_its_gradients(
    rows, length, unknown
):
    kernel = weight(4, 500)

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = tf.reshape(tf.reshape(x, [-1, 4]) @ kernel, [tf.shape(x)[0], -1, 500])
            loss = tf.reduce_mean(entropy(y, logits))
        return loss, tape.gradient(loss, kernel), tf.argmax(logits, -1)

    parts = floats(rows, length, 4), ids(500, rows, length)
    split = fitted(step, *parts, room=96 * KIB, unknown=unknown)
    assert runs_of(split, "MatMul") == 2


def _probabilities(logits, y):
    return keras.losses.sparse_categorical_crossentropy(y, tf.nn.softmax(logits) + 0.0)


def _gathered(logits, y):
    return -tf.gather(tf.nn.log_softmax(logits), y, batch_dims=2)


def _shifted(logits, y):
    return entropy(y[:, 1:], logits[:, :-1])


def _smoothed(logits, y):
    return keras.losses.categorical_crossentropy(tf.one_hot(y, 500), logits, True, 0.1)


def _of_the_whole_row(logits, y):
    return tf.nn.softplus(tf.reduce_mean(entropy(y, logits), 1)) * tf.math.reduce_std(
        logits, [1, 2]
    )


@pytest.mark.parametrize("rows", [1, slow(2)])
@pytest.mark.parametrize(
    "loss", [_probabilities, _gathered, _shifted, _smoothed, _of_the_whole_row]
)
def test_any_loss_on_a_wide_head(loss, rows):
    step = head(lambda logits, y: tf.reduce_mean(loss(logits, y)))
    fitted(step, floats(rows, 128, 4), ids(500, rows, 128), room=128 * KIB)


def test_a_number_of_tokens_that_depends_on_values():
    kernel = weight(4, 500)

    def loss_of(x, y):
        chosen = y % 3 > 0
        return tf.reduce_mean(entropy(y[chosen], x[chosen] @ kernel))

    step = with_gradients(loss_of, [kernel])
    for rows in (1, 2):
        fitted(step, floats(rows, 256, 4), ids(500, rows, 256), room=160 * KIB)


@SHAPES
@pytest.mark.parametrize("heads", [2, slow(6)])
def test_attention_with_masks_and_dropout(rows, length, unknown, heads):
    parts = floats(rows, length, 4), ids(5, rows, length) | tf.one_hot(0, length, dtype=tf.int32)
    split = fitted(attention(heads, layers=2), *parts, room=96 * KIB, unknown=unknown)
    tiled = findings_of_nests(split.nested, split.extents).tiled
    assert ((1, heads, length, length), 2) in tiled


def _by_running_sums(size):
    ones = tf.ones([1, size, size], tf.int32)
    return tf.cumsum(ones, -2) >= tf.cumsum(ones, -1)


def _by_a_band(size):
    return tf.linalg.band_part(tf.ones([size, size], tf.bool), 20, 0)


@pytest.mark.parametrize("mask_of", [_by_running_sums, _by_a_band])
def test_no_mask_is_made_whole(mask_of):
    parts = floats(2, 400, 4), tf.ones([2, 400], tf.int32)
    fitted(attention(mask_of=mask_of), *parts, room=400 * 400 - 1)


def test_heads_that_are_merged_with_their_queries():
    kernel = weight(4, 8)

    def loss_of(x):
        queries = tf.transpose(tf.reshape(x @ kernel, [1, 256, 2, 4]), [0, 2, 1, 3])
        scores = tf.matmul(tf.reshape(queries, [1, 512, 4]), x, transpose_b=True)
        is_seen = tf.range(256)[:, None] >= tf.range(256)
        shares = tf.nn.softmax(tf.where(is_seen, tf.reshape(scores, [1, 2, 256, 256]), -1e9))
        return tf.reduce_mean(tf.square(tf.reshape(shares, [1, 512, 256]) @ x))

    fitted(with_gradients(loss_of, [kernel]), floats(1, 256, 4), room=64 * KIB)


def test_one_graph_serves_other_lengths_and_no_rows():
    step, parts = attention(), (floats(2, 128, 4), tf.ones([2, 128], tf.int32))
    split = Split(step, specs_of(parts, 2), within=(64 * KIB, [x.shape for x in parts]))
    assert split.schedule.nests
    for rows, length, masked in (1, 1, 1), (3, 5, 5), (2, 201, 201), (2, 64, 1):
        parts = floats(rows, length, 4), tf.ones([rows, masked], tf.int32)
        assert_close(split(*parts), step(*parts))
    nothing = tf.zeros([0, 128, 4]), tf.ones([0, 128], tf.int32)
    assert_close(split(*nothing)[1], step(*nothing)[1])


def test_parts_that_turn_out_to_differ_in_rows_are_an_error():
    step, parts = attention(), (floats(2, 128, 4), tf.ones([2, 128], tf.int32))
    split = Split(step, specs_of(parts, 1), within=(64 * KIB, [x.shape for x in parts]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their numbers of rows"):
        split(parts[0], parts[1][:1])


@pytest.mark.parametrize("rows", [1, 2])
def test_recomputation_repeats_draws_and_moves_state_once(rows):
    seed = tf.Variable(0)
    step = residual(16, lambda: seed.assign_add(1))
    split = fitted(step, floats(rows, 1024, 4), room=280 * KIB, state=[seed])
    assert 16 < runs_of(split, "Conv2D") < 32


@pytest.mark.parametrize(("rows", "length", "unknown"), [(1, 16384, 0), (2, 16381, 2)])
def test_a_mask_waits_as_bits_and_is_not_drawn_again(rows, length, unknown):
    split = fitted(residual(16), floats(rows, length, 4), unknown=unknown, room=4480 * KIB)
    assert runs_of(split, "StatelessRandomUniformV2") == runs_of(split, PACK_BITS) == 16


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (63,), (64,), (65,), (3, 7, 11)])
def test_bits_give_their_mask_back(shape):
    for mask in (np.ones(shape, bool), np.random.default_rng(0).random(shape) < 0.5):
        words, kept_shape = bits.pack(tf.constant(mask))
        assert words.shape == [math.ceil(np.size(mask) / 64)]
        np.testing.assert_array_equal(bits.unpack(words, kept_shape), mask, strict=True)


def test_more_room_means_less_recomputation():
    step, parts = residual(16), (floats(1, 1024, 4),)
    within = [(room * KIB, [parts[0].shape]) for room in (260, 400, 560)]
    extra = [Split(step, specs_of(parts), within=each).nested.extra_time for each in within]
    assert extra[0] > extra[1] > extra[2] > 0


@pytest.mark.parametrize("rows", [1, 2])
def test_what_is_kept_and_does_not_fit_goes_to_the_shelf(rows):
    step, parts, shelf = residual(24), (floats(rows, 1024, 4),), Shelf()
    within = 150 * KIB, [parts[0].shape]
    assert Split(step, specs_of(parts), within=within).peak > within[0]
    with shelf.guarding():
        assert runs_of(fitted(step, *parts, room=within[0], shelf=shelf), SHELVE)


def test_a_variable_that_has_changed_is_not_read_again():
    table, kernels = weight(9, 4), [weight(3, 4, 4) for _ in range(12)]

    def loss_of(tokens):
        x = 0
        for kernel in kernels:
            x = tf.tanh(tf.nn.conv1d(x + tf.gather(table, tokens), kernel, 1, "SAME"))
            table.assign(table * 0.9)
        return tf.reduce_mean(tf.square(x))

    step = with_gradients(loss_of, kernels)
    split = checked(step, ids(9, 1, 1024), room=250 * KIB, state=[table])
    assert runs_of(split, "ResourceGather") == 12 < runs_of(split, "Conv2D")


@pytest.mark.parametrize("rows", [1, 2])
def test_a_table_that_is_also_a_head_is_neither_copied_nor_transposed(rows):
    table, small = weight(2000, 16), weight(16, 16)

    def loss_of(tokens):
        x = tf.reshape(tf.gather(table, tokens), [-1, 16]) @ small
        return tf.reduce_mean(entropy(tf.reshape(tokens, [-1]), x @ tf.transpose(table)))

    fitted(with_gradients(loss_of, [small]), ids(2000, rows, 32), room=100 * KIB)


def test_a_recurrent_layer_runs_whole_beside_the_tiles():
    layer = keras.layers.GRU(4, return_sequences=True)
    layer.build([None, None, 4])
    kernel = weight(4, 3000)
    step = with_gradients(
        lambda x, y: tf.reduce_mean(entropy(y, layer(x) @ kernel)), [kernel, *layer.weights]
    )
    fitted(step, floats(2, 64, 4), ids(3000, 2, 64), room=400 * KIB)


def test_each_stage_of_a_norm_is_cut_further():
    first, last = weight(4, 4), weight(4, 500)

    def loss_of(x, y):
        mean, variance = tf.nn.moments(x := x @ first, [0, 1], keepdims=True)
        return tf.reduce_mean(entropy(y, (x - mean) * tf.math.rsqrt(variance) @ last))

    fitted(
        with_gradients(loss_of, [first, last]), floats(3, 128, 4), ids(500, 3, 128), room=96 * KIB
    )


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "length"), [(1, 128), (2, 127)])
def test_under_xla(rows, length):
    parts = floats(rows, length, 4), tf.ones([rows, length], tf.int32)
    fitted(attention(heads=6), *parts, room=128 * KIB, xla=True)
    fitted(residual(20), floats(rows, 1024, 4), room=320 * KIB, xla=True)


@pytest.mark.parametrize("unknown", [0, slow(1)])
@pytest.mark.parametrize("loss", pairs.LOSSES)
def test_a_loss_over_pairs_or_triples(loss, unknown):
    rows, kernels = 80 if loss is pairs.all_triples else 320, [weight(3, 4), weight(3, 4)]

    def loss_of(a, b, labels):
        return tf.reduce_mean(loss(tf.tanh(a @ kernels[0]), tf.tanh(b @ kernels[1]), labels))

    parts = floats(rows, 3), floats(rows, 3), ids(5, rows)
    fitted(with_gradients(loss_of, kernels), *parts, room=300 * KIB, unknown=unknown, size=16)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("axes", [2, 1, [1, 2], None])
def test_a_tensor_is_compared_only_with_extremes_from_the_same_run(rows, axes):
    first, kernel = weight(40, 40), weight(40, 300)

    def loss_of(x):
        wide = tf.tanh(x @ first) @ kernel
        spread = tf.reduce_mean(tf.square(wide - tf.reduce_mean(wide, [1, 2], keepdims=True)))
        return tf.reduce_mean(tf.reduce_max(wide, axes)) * spread

    step, x = with_gradients(loss_of, [first, kernel]), floats(rows, 257, 40)
    split = checked(step, x, room=400 * KIB)
    assert split.peak <= 400 * KIB or axes != 2
    for graph in (nest.schedule.graph for nest in split.schedule.all_nests):
        equals = [node for node in graph.nodes if node.kind == "Equal"]
        assert len(list(matches_in(graph))) == len(equals) or (rows, axes) == (2, None)


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: (y - tf.reduce_min(y, 1, True)) ** 1.5,
        lambda y: (lambda z: z / tf.reduce_max(z, 2, True))(y - tf.reduce_min(y, 1, True)) ** 1.5,
        lambda y: tf.where(y >= tf.sort(y, 1)[:, -3:-2], y, 0),
        lambda y: tf.where(tf.abs(y) >= tf.reduce_max(tf.abs(y), 1, True), y, 0),
        lambda y: tf.where(y >= keras.ops.median(y, 1, keepdims=True), y, 0),
    ],
    ids=["power", "scaled", "sort", "twice", "median"],
)
def test_an_extreme_may_reach_its_tensor_by_way_of_other_ops(fn):
    first, kernel = weight(40, 40), weight(40, 96)

    def loss_of(x):
        y = fn(tf.tanh(x @ first) @ kernel)
        return tf.reduce_mean(tf.square(y - tf.reduce_mean(y, 2, True)))

    step, x = with_gradients(loss_of, [first, kernel]), floats(1, 201, 40)
    for room in (100, 150, 200):
        checked(step, x, room=room * KIB)


def test_a_label_that_is_no_class_is_still_an_error():
    step, parts = (
        head(lambda *x: tf.reduce_mean(_shifted(*x))),
        (floats(1, 128, 4), ids(500, 1, 128)),
    )
    split = fitted(step, *parts, room=128 * KIB)
    with pytest.raises(tf.errors.InvalidArgumentError):
        split(parts[0], parts[1] + 500)


def _pairs_of(x):
    return tf.matmul(x, x, transpose_b=True) / 4


# Each takes and gives [rows, tokens, 4], by way of a larger tensor.
BLOCKS = [
    lambda x, w: tf.nn.softmax(_pairs_of(x)) @ x,
    lambda x, w: tf.nn.softmax(_pairs_of(x), 1) @ x,
    lambda x, w: dropped(tf.tanh(x @ w)) @ tf.transpose(w),
    lambda x, w: tf.sin(x @ w - tf.reduce_mean(x @ w, 1, keepdims=True))[..., :4],
    lambda x, w: tf.tanh(x @ w - tf.reduce_max(x @ w)) @ tf.transpose(w),
    lambda x, w: tf.cumsum(tf.tanh(x @ w), 1) @ tf.transpose(w) / 64,
    lambda x, w: (
        (lambda p: tf.tanh(p + tf.transpose(p, [0, 2, 1])[:, ::-1]))(_pairs_of(x)) @ x / 64
    ),
    lambda x, w: tf.concat(tf.split(tf.sigmoid(x @ w), 2, -1)[::-1], -1) @ tf.transpose(w),
    lambda x, w: tf.sort(x @ w)[..., -4:],
    lambda x, w: tf.cond(w[0, 0] > 0, lambda: tf.sin(x @ w), lambda: x @ w) @ tf.transpose(w),
    lambda x, w: tf.linalg.band_part(tf.tanh(_pairs_of(x)), 3, 1) @ x,
    lambda x, w: tf.recompute_grad(lambda y: tf.nn.softmax(_pairs_of(y)) @ y)(x),
    lambda x, w: tf.debugging.check_numerics(tf.tanh(x @ w), "") @ tf.transpose(w),
    lambda x, w: tf.reduce_mean(tf.tanh(x[:, :, None] - x[:, None] * w[0, 0]), 2),
]


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.generate])
@given(
    blocks=st.lists(st.integers(0, len(BLOCKS) - 1), min_size=1, max_size=4),
    rows=st.integers(1, 3),
    length=st.sampled_from([36, 47]),
    unknown=st.integers(0, 2),
    room=st.sampled_from([4, 12, 30]),
    shelves=st.booleans(),
)
def test_generated_steps_are_exact_in_any_room(blocks, rows, length, unknown, room, shelves):
    random = np.random.default_rng(blocks)
    kernels = [tf.Variable(random.normal(size=[4, 48]) / 4, dtype=tf.float32) for _ in blocks]

    def loss_of(x):
        for block, kernel in zip(blocks, kernels, strict=True):
            x += tf.tanh(BLOCKS[block](x * kernel[:, 0], tf.convert_to_tensor(kernel)))
        return tf.reduce_mean(tf.square(x))

    x, shelf = tf.constant(random.normal(size=[rows, length, 4]), tf.float32), Shelf()
    with shelf.guarding():
        step = with_gradients(loss_of, kernels)
        checked(step, x, unknown=unknown, room=room * KIB, shelf=shelf if shelves else None)
