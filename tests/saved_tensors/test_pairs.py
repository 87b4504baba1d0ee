import gc
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.forks import run_forked
from tf_accum.saved_tensors import save_as_bfloat16, save_as_int8, save_on_disk, save_on_host

RNG = np.random.default_rng(0)
X = tf.constant(RNG.normal(size=(32, 64)), tf.float32)
FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]


def round_trip(hooks, x):
    return hooks.unpack(hooks.pack(x))


def gradient(block, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = block(x)
    return tape.gradient(y, x)


def open_in(folder):
    """The files that this process has open there, with a name or without."""
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    return [each for each in links if each.readlink().is_relative_to(folder)]


@pytest.mark.parametrize("make", [save_on_host, save_on_disk])
@pytest.mark.parametrize("dtype", FLOATS)
def test_host_and_disk_lose_nothing(make, dtype, run):
    hooks = make()
    inputs = [tf.cast(x, dtype) for x in (X, X[0, 0], X[:0])]
    results = run(lambda xs: [gradient(hooks(tf.square), x) for x in xs])(inputs)
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result.numpy(), (2 * x).numpy(), strict=True)


@pytest.mark.parametrize(("make", "bound"), [(save_as_bfloat16, 0.004), (save_as_int8, 0.012)])
def test_gradient_error_of_the_lossy_pairs(make, bound, run_anywhere):
    weights = [tf.Variable(RNG.normal(size=(64, 64)).astype("float32") / 6) for _ in range(4)]

    def step(wrap):
        with tf.GradientTape() as tape:
            h = X
            for w in weights:
                h = wrap(lambda h, w: tf.nn.relu(h @ w))(h, w)
            loss = tf.reduce_sum(tf.sin(h))
        return tf.stack(tape.gradient(loss, weights))

    expected = step(lambda block: block)
    error = tf.norm(run_anywhere(step)(make()) - expected) / tf.norm(expected)
    assert bound / 20 < error < bound


@pytest.mark.parametrize("make", [save_as_bfloat16, save_as_int8])
def test_lossy_pairs_keep_dtype_shape_and_statistics(make):
    for dtype in FLOATS:
        for x in (X, X[:0], X[:, :0], X[..., None]):
            result = round_trip(make(), tf.cast(x, dtype))
            assert (result.dtype, result.shape) == (dtype, x.shape)
    for vector in (X[0, 0], X[0], X[:1], X[:, :1]):
        np.testing.assert_array_equal(round_trip(make(), vector), vector)


@pytest.mark.parametrize("make", [save_as_bfloat16, save_as_int8])
def test_lossy_pairs_leave_the_gradient_of_a_maximum_exact(make, run):
    def block(x):
        return [
            tf.reduce_max(x),
            tf.reduce_min(tf.reshape(x, [4, 8, 64]), axis=1),
            tf.math.unsorted_segment_max(2 * x, tf.range(32) % 3, 3),
            tf.nn.max_pool2d(tf.reshape(x, [2, 4, 4, 64]), 2, 2, "VALID"),
        ]

    # A graph may add the four parts in another order.
    np.testing.assert_allclose(run(gradient)(make()(block), X), gradient(block, X), rtol=1e-6)


def standardise(x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return (x - mean) * (2 * tf.math.rsqrt(variance + 1e-6))


@pytest.mark.parametrize("normalise", [standardise, lambda x: tf.math.l2_normalize(x, -1)])
def test_int8_keeps_a_padded_row_from_spoiling_the_others(normalise, run):
    x = X.numpy().reshape(4, 8, 64)
    x[:, -1] = 0

    def block(x):
        return normalise(x) * tf.range(64.0)

    actual = run(gradient)(save_as_int8()(block), tf.constant(x))[:, :-1]
    expected = gradient(block, tf.constant(x))[:, :-1]
    assert tf.norm(actual - expected) < 0.01 * tf.norm(expected)


@pytest.mark.parametrize("block", [tf.math.log, tf.sqrt, tf.math.rsqrt, lambda x: 3 / x])
def test_int8_does_not_round_a_divisor(block, run):
    x = tf.exp(3 * X)
    actual = run(gradient)(save_as_int8()(block), x)
    np.testing.assert_allclose(actual, gradient(block, x), rtol=1e-5)


def test_bfloat16_error_bound():
    np.testing.assert_allclose(round_trip(save_as_bfloat16(), X), X, rtol=2**-8)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e30])
def test_int8_error_bound_and_signs(scale):
    x = (X.numpy() ** 5 * (X.numpy() < 1) * scale).astype("float32")
    x[0] = 0
    result = round_trip(save_as_int8(), tf.constant(x)).numpy()
    assert np.all(np.abs(result - x) <= np.abs(x).max(axis=1, keepdims=True) / 250)
    normal = np.abs(x) > 1e-37
    np.testing.assert_array_equal(np.sign(result[normal]), np.sign(x[normal]))
    assert not result[x == 0].any()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_int8_does_not_hide_an_overflow(bad, run_anywhere):
    x = X.numpy()
    x[3, 5] = bad
    result = run_anywhere(round_trip)(save_as_int8(), tf.constant(x)).numpy()
    assert not np.isfinite(result[3, 5])
    assert np.isfinite(np.delete(result, 3, axis=0)).all()


@pytest.mark.parametrize("make", [save_on_host, save_on_disk])
def test_host_and_disk_refuse_xla(make):
    with pytest.raises(NotImplementedError, match=f"{make.__name__} cannot run under XLA"):
        tf.function(gradient, jit_compile=True)(make()(tf.square), X)


def test_files_serve_a_persistent_tape_and_do_not_pile_up(run, tmp_path):
    block = save_on_disk(tmp_path / "made" / "here")(tf.square)

    @run
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = block(x)
            never_differentiated = block(x + 1)
        return tape.gradient(y, x) + tape.gradient(y, x), tf.reduce_sum(never_differentiated)

    for _ in range(5):
        np.testing.assert_array_equal(step(X)[0], 4 * X)
        assert sum(each.stat().st_size for each in open_in(tmp_path)) <= 2 * X.numpy().nbytes


def test_many_activations_share_a_few_files_that_go_with_them(tmp_path):
    hooks = save_on_disk(tmp_path)
    kept = [hooks.pack(X + i) for i in range(100)]
    assert 1 < len(open_in(tmp_path)) < 10 and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(hooks.unpack(kept[70]), X + 70)
    del kept[:-1]
    gc.collect()
    assert len(open_in(tmp_path)) == 1
    del kept
    assert not open_in(tmp_path)


def test_a_kill_leaves_nothing_behind(tmp_path):
    script = (
        "import signal, sys, tensorflow as tf, tf_accum\n"
        "kept = (hooks := tf_accum.save_on_disk(sys.argv[1])).pack(tf.ones(3))\n"
        "signal.raise_signal(signal.SIGKILL)"
    )
    run_forked("-c", script, tmp_path, status=-signal.SIGKILL)
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_file_or_a_missing_folder_is_an_error(tmp_path):
    hooks = save_on_disk(tmp_path)
    kept = hooks.pack(X)
    (path,) = open_in(tmp_path)
    path.write_bytes(b"1234")
    with pytest.raises(OSError, match="cut short"):
        hooks.unpack(kept)
    del kept
    gc.collect()
    tmp_path.rmdir()
    with pytest.raises(OSError, match="Could not save an activation"):
        hooks.pack(X)
