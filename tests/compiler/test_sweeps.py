"""An image's work is cut into tiles with halos, on bare graphs. Each must fit, and stay exact."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.compiler.compiling import Split, assert_close, checked, specs_of, with_gradients
from tests.split.comparing import slow
from tf_accum.compiler.graph import SWEEP
from tf_accum.compiler.memory.buffers import Setting
from tf_accum.compiler.memory.liveness import profile_of
from tf_accum.compiler.nest.findings import findings_of_nests
from tf_accum.runtime.shelf import Shelf

KIB, layers, nn = 1 << 10, keras.layers, tf.nn


def noise(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), tf.float32)


def stack(blocks, loss=lambda y: tf.reduce_mean(tf.square(y)), space=2, width=4):
    """For images of one channel. Each block takes a wider one, and a kernel."""
    scale = np.sqrt(3**space * width)
    kernels = [
        tf.Variable(noise(*[3] * space, width, width, seed=i) / scale) for i in range(len(blocks))
    ]

    def loss_of(x):
        x = tf.sin(x * (1.0 + np.arange(width)))
        for block, kernel in zip(blocks, kernels, strict=True):
            x = block(x, kernel)
        return 100 * loss(x)

    return with_gradients(loss_of, kernels)


def swept(step, *parts, room, shelves=False, fits=True, **options):
    shelf = Shelf() if shelves else None
    with shelf.guarding() if shelf else contextlib.nullcontext():
        split = checked(step, *parts, room=room * KIB, sweeps=True, shelf=shelf, **options)
        assert not (shelf and shelf._series), "some tensors have not been released"
    if fits:
        plain = profile_of(split.extents.graph, split.extents, Setting(parts[0].shape[0]))
        assert plans_of(split) and split.peak <= room * KIB < plain.peak().total / 2
    return split


def plans_of(split):
    nodes = (node for nest in split.schedule.all_nests for node in nest.schedule.graph.nodes)
    return [node.payload for node in nodes if node.kind == SWEEP]


def runs_of(split, kind):
    return sum(node.kind == kind for plan in plans_of(split) for node in plan.sweep.cuts)


def pixels(x):
    return list(range(1, x.shape.rank - 1))


def conv(x, kernel, **options):
    return tf.tanh(nn.convolution(x, kernel, **{"padding": "SAME"} | options))


def normed(axes_of):
    def block(x, kernel):
        x = conv(x, kernel)
        return nn.batch_normalization(
            x, *nn.moments(x, axes_of(x), keepdims=True), None, None, 1e-3
        )

    return block


def grouped_norm(x, kernel):
    x = conv(x, kernel)
    groups = tf.reshape(x, [*tf.unstack(tf.shape(x))[:-1], 2, 2])
    mean, variance = keras.ops.moments(groups, [*pixels(x), x.shape.rank], keepdims=True)
    return tf.reshape((groups - mean) * tf.math.rsqrt(variance + 1e-3), tf.shape(x))


def level(x, kernel, pool=nn.avg_pool):
    """A U-Net's, whose way up is cropped to fit an odd size."""
    below = conv(pool(x, 2, 2, "SAME"), kernel)
    for axis in pixels(x):
        below = keras.ops.repeat(below, 2, axis)[(*[slice(None)] * axis, slice(tf.shape(x)[axis]))]
    return tf.concat([x, below], -1)[..., 2:6]


def excited(x, kernel):
    return conv(x, kernel) * tf.sigmoid(tf.reduce_mean(x, pixels(x), keepdims=True) * 9)


def dropped(x, kernel):
    return nn.experimental.stateless_dropout(conv(x, kernel), 0.25, [3, 7])


def resized(x, kernel):
    size = tf.shape(x)[1:3]
    return x + tf.image.resize(conv(tf.image.resize(x, size * 3 // 5), kernel), size, "bicubic")


def dice(y):
    shares, truth = tf.sigmoid(y[..., :2]), tf.stop_gradient(tf.sigmoid(y[..., 2:]))
    return 1 - 2 * tf.reduce_sum(shares * truth) / (tf.reduce_sum(shares) + tf.reduce_sum(truth))


def classes(y):
    labels = tf.zeros_like(y[..., 0], tf.int32)
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, y, True))


BLOCKS = {
    "skip": level,
    "batch norm": normed(lambda x: [0, *pixels(x)]),
    "instance norm": normed(pixels),
    "layer norm": normed(lambda _: [-1]),
    "group norm": grouped_norm,
    "squeeze and excite": excited,
    "dropout": dropped,
    "dilation": lambda x, kernel: conv(x, kernel, dilations=3),
    "valid": lambda x, kernel: x[:, 1:-1, 1:-1] + conv(x, kernel, padding="VALID"),
    "resizing": resized,
    "wide crop": lambda x, k: tf.pad(conv(x[:, 12:-11, 13:], k), [[0, 0], [3, 20], [9, 4], [0, 0]]),
    "image pooling": lambda x, k: (
        conv(x, k) + tf.image.resize(9 * tf.reduce_mean(x, [1, 2], True), tf.shape(x)[1:3])
    ),
    "global maximum": lambda x, k: conv(x, k) * tf.reduce_max(x, pixels(x), keepdims=True),
    "strips": lambda x, k: conv(x, k) + tf.reduce_mean(x, 1, True) * tf.reduce_sum(x, 2, True) / 9,
}
# These cannot be cut along every axis, or not at all.
OTHER_BLOCKS = [
    lambda x, k: conv(x, k, strides=2),
    lambda x, k: conv(tf.cumsum(x, 2) / 8, k),
    lambda x, k: conv(tf.transpose(x, [0, 2, 1, 3]), k),
    lambda x, k: x + conv(x, k)[:, ::-1],
    lambda x, k: conv(tf.concat([x, x[:, :3]], 1), k),
    lambda x, k: conv(tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], "REFLECT"), k),
    lambda x, k: tf.cond(k[0, 0, 0, 0] > 0, lambda: conv(x, k), lambda: x * k[0, 0, 0]),
    lambda x, k: conv(x, k) + tf.sin(tf.range(tf.shape(x)[2], dtype=x.dtype))[:, None],
    lambda x, k: tf.concat(tf.split(conv(x, k), 2, -1)[::-1], -1),
    lambda x, k: tf.reshape(tf.reshape(x, [-1, 4]) @ k[0, 0], tf.shape(x)),
    lambda x, k: nn.softmax(conv(x, k), 1) * 20,
    lambda x, k: level(x, k, nn.max_pool),
]


@pytest.mark.parametrize(("rows", "unknown"), [(1, 0), slow(2, 3)])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_sweep_works_through(name, rows, unknown):
    step = stack([conv, BLOCKS[name], conv], dice)
    swept(step, noise(rows, 101, 75, 1), room=200, shelves=True, unknown=unknown)


@pytest.mark.parametrize("shape", [(4001,), slow((29, 30, 27))])
def test_signals_and_volumes(shape):
    step = stack([conv, level, grouped_norm, dropped], classes, len(shape))
    swept(step, noise(1, *shape, 1), room=60 * len(shape) ** 2, shelves=True)


def test_a_deeper_halo_takes_the_place_of_tensors_that_cannot_be_held():
    step, x = stack([conv] * 4), noise(1, 128, 128, 1)
    roomy, tight = (swept(step, x, room=room) for room in (700, 200))
    assert not any(plan.shelved for split in (roomy, tight) for plan in plans_of(split))
    assert all(
        plan.sweep.part_of(x).is_whole for plan in plans_of(tight) for x in plan.sweep.results
    )
    assert tight.nested.extra_time > roomy.nested.extra_time


def test_the_shelf_takes_the_place_of_a_deep_halo():
    step, within = stack([conv] * 10), (200 * KIB, [(1, 128, 128, 1)])
    specs = [tf.TensorSpec(within[1][0])]
    alone, helped = (
        Split(step, specs, within=within, sweeps=True, shelf=x) for x in (None, Shelf())
    )
    assert any(plan.shelved for plan in plans_of(helped)) and helped.peak <= within[0]
    assert helped.nested.extra_time < alone.nested.extra_time / 2


def test_a_wide_crop_is_no_halo():
    def cropped(x, kernel):
        return tf.pad(conv(x[:, 100:-100, 100:-100], kernel), [[0, 0], [90, 90], [90, 90], [0, 0]])

    swept(stack([conv, cropped, conv]), noise(1, 256, 256, 1), room=100, shelves=True)


def test_more_axes_are_cut_when_one_is_not_enough():
    step = stack([conv] * 2)
    for shape, room, axes in ((4096, 8), 300, 1), ((12, 4096), 150, 2):
        counts = [plan.counts for plan in plans_of(swept(step, noise(1, *shape, 1), room=room))]
        assert all(own[axes - 1] > 1 and own[axes:] in ((), (1,)) for own in counts)
    counts = [x.counts for x in plans_of(swept(step, noise(1, 256, 256, 1), room=60))]
    assert min(counts[0]) > 1


def test_an_op_with_no_rule_gets_its_whole_input_and_is_named():
    def spectral(x, kernel):
        return (
            tf.abs(tf.signal.fft2d(tf.cast(x[..., 0], tf.complex64)))[..., None]
            * conv(x, kernel)
            / 99
        )

    split = swept(stack([conv, spectral, conv]), noise(1, 128, 96, 1), room=380, shelves=True)
    assert any(
        each.startswith("FFT2D in") for each in findings_of_nests(split.nested, split.extents).uncut
    )


def test_the_rows_of_a_batch_pass_their_tensors_from_stage_to_stage_in_pieces():
    step, x = stack([BLOCKS["batch norm"]] * 3, dice), noise(3, 96, 80, 1)
    shelf, within = Shelf(), (110 * KIB, [x.shape])
    split = Split(step, specs_of([x], 1), within=within, shelf=shelf, sweeps=True)
    assert split.schedule.in_pieces and split.peak <= within[0] < 4 * x[0].numpy().nbytes
    with shelf.guarding():
        for rows in (3, 1):
            assert_close(split(x[:rows]), step(x[:rows]))
        assert not shelf._series


@pytest.mark.parametrize("shelf", [None, slow(Shelf())])
def test_a_replica_with_no_rows_adds_nothing(shelf):
    inner, x = stack([conv, excited, conv], tf.reduce_sum), noise(2, 96, 80, 1)

    def step(x):
        return inner(x), conv(x, tf.ones([3, 3, 1, 1]))

    split = Split(step, specs_of([x], 1), within=(200 * KIB, [x.shape]), shelf=shelf, sweeps=True)
    assert plans_of(split)
    (loss, gradients), y = split(x[:0])
    assert y.shape == [0, 96, 80, 1]
    assert loss == 0 and not np.any(gradients) and np.shape(gradients) == (3, 3, 3, 4, 4)


@pytest.mark.parametrize("xla", [False, slow(True)])
def test_equal_maxima_share_their_gradient_as_in_the_whole_step(xla):
    """A scan's background has one value throughout."""
    kernels = [tf.Variable(tf.ones([1, 1, 1, width, 8])) for width in (1, 8)]

    def loss_of(x):
        for kernel in kernels:
            x = nn.max_pool3d(nn.conv3d(x, kernel, [1] * 5, "SAME"), 2, 1, "SAME")
        return tf.reduce_mean(x)

    step = with_gradients(loss_of, kernels)
    swept(step, tf.ones([1, 24, 24, 24, 1]), room=200, xla=xla)


@pytest.mark.slow
def test_under_xla_dropout_draws_its_numbers():
    swept(stack([conv, dropped, conv]), noise(2, 96, 80, 1), room=200, xla=True)


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])
@given(
    blocks=st.lists(st.sampled_from([*BLOCKS.values(), *OTHER_BLOCKS]), min_size=1, max_size=3),
    loss=st.sampled_from([dice, classes]),
    shape=st.tuples(st.integers(1, 2), st.integers(30, 70), st.integers(30, 70)),
    unknown=st.sampled_from([0, 1, 3]),
    room=st.sampled_from([20, 50, 120]),
    shelves=st.booleans(),
)
def test_generated_steps_are_exact_in_any_room(blocks, loss, shape, unknown, room, shelves):
    step = stack([conv, *blocks], loss)
    swept(step, noise(*shape, 1), room=room, shelves=shelves, unknown=unknown, fits=False)
