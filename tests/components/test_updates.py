"""Each update component against the Keras optimizer, given the window's mean."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, dense, slices

pytestmark = pytest.mark.usefixtures("on_each_device")
optimizers = keras.optimizers
SHAPES = {"kernel": [7, 33], "bias": [33], "table": [40, 3], "gain": []}
WEIGHTS = np.array([1, 4, 2], "float32")
MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "xla": lambda f: tf.function(f, jit_compile=True),
}


def excluding():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias", "table"])
    return optimizer


def make_variables(dtype="float32"):
    random = np.random.default_rng(0)
    return [keras.Variable(random.normal(size=s), dtype=dtype, name=n) for n, s in SHAPES.items()]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: optimizers.Adam(0.01, beta_1=0.8, epsilon=1e-4), "float32"),
        (excluding, "float32"),
        (
            lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.01, 90), clipnorm=2),
            "float32",
        ),
        (lambda: optimizers.AdamW(0.01, global_clipnorm=3.0), "float64"),
        (lambda: optimizers.SGD(0.05), "float32"),
        (lambda: optimizers.SGD(lambda: 0.05, weight_decay=0.1, clipvalue=0.3), "float32"),
        (lambda: optimizers.SGD(0.01, momentum=0.9, loss_scale_factor=4.0), "float32"),
        (lambda: optimizers.SGD(0.01, momentum=0.9, nesterov=True), "float32"),
        (lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 2.0, 30), "float32"),
    ],
)
def test_fused_updates_agree_after_100(make, dtype):
    ours, theirs, plain = make_variables(dtype), make_variables(dtype), make()
    optimizer = tf_accum.AccumulatingOptimizer(make(), 3)
    optimizer.build(ours)
    plain.build(theirs)

    @tf.function
    def both(values, rows):
        total = [0] * len(ours)
        for k, weight in enumerate(WEIGHTS):
            grads = [value[k] for value in values]
            grads[2] = tf.IndexedSlices(grads[2][:5], rows[k], tf.constant(SHAPES["table"]))
            optimizer.apply(grads, weight=weight)
            total = [
                t + float(weight) * tf.convert_to_tensor(g)
                for t, g in zip(total, grads, strict=True)
            ]
        plain.apply([t / float(WEIGHTS.sum()) for t in total])

    random = np.random.default_rng(1)
    for _ in range(100):
        values = [tf.constant(random.normal(size=[3, *s]), dtype) for s in SHAPES.values()]
        both(values, tf.constant(random.integers(0, 40, [3, 5])))
    assert optimizer.components[1].startswith("Fused")
    assert int(optimizer.iterations.numpy()) == 100
    assert_same_weights(
        map(dense, ours + optimizer.variables), map(dense, theirs + plain.variables)
    )


@pytest.mark.parametrize(
    ("component", "mode"),
    [
        ("FusedAdam", "eager"),
        ("FusedAdam", "graph"),
        ("GenericUpdate", "eager"),
        ("GenericUpdate", "graph"),
        (None, "xla"),
    ],
)
def test_none_counts_as_zeros_but_only_none_leaves_a_variable_alone(component, mode):
    ours, theirs = ([tf.Variable([1.0, 2.0]) for _ in range(2)] for _ in range(2))
    plain = optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer = tf_accum.AccumulatingOptimizer(
        optimizers.AdamW(0.1, weight_decay=0.5), 2, component=component
    )
    optimizer.build(ours)
    apply, g = MODES[mode](optimizer.apply), tf.constant([1.0, -3.0])
    for first, last, mean in [
        ([g, None], [g, None], [g, None]),
        ([g, g], [g, None], [g, g / 2]),
        ([g, None], [g, None], [g, None]),
        ([None, g], [None, None], [None, g / 2]),
    ]:
        apply(first)
        apply(last)
        plain.apply(mean, theirs)
        assert_same_weights(map(dense, ours), map(dense, theirs))


@pytest.mark.parametrize(
    ("component", "mode"),
    [("FusedSgd", "eager"), ("FusedSgd", "graph"), ("GenericUpdate", "graph"), (None, "xla")],
)
def test_an_overflow_skips_one_whole_update(component, mode):
    variable = tf.Variable([0.0])
    scaler = optimizers.LossScaleOptimizer(optimizers.SGD(1.0), initial_scale=8.0)
    optimizer = tf_accum.AccumulatingOptimizer(scaler, 3, component=component)
    optimizer.build([variable])
    apply = MODES[mode](lambda g: optimizer.apply([optimizer.scale_loss(g)]))
    for value in (np.inf, 1, np.nan, 1, 2, 3, 9):
        apply(tf.constant([value], tf.float32))
    assert (variable.numpy()[0], float(scaler.dynamic_scale.numpy())) == (-2, 4)
    assert (int(optimizer.iterations.numpy()), int(optimizer.num_accumulated())) == (1, 1)


def test_plain_sgd_touches_only_the_given_rows():
    # Subtracting a zero gradient would quiet these signalling NaNs.
    bits = np.full([4, 1], 0x7FA00000, np.uint32)
    table = tf.Variable(bits.view(np.float32))
    table[1].assign([1.0])
    optimizer = tf_accum.AccumulatingOptimizer(optimizers.SGD(0.5), 1)
    optimizer.apply([slices([1], [[1]])], [table])
    assert table.numpy()[1] == 0.5
    assert (table.numpy().view(np.uint32) == bits).ravel().tolist() == [True, False, True, True]


def test_a_tensor_read_earlier_never_changes():
    variable = tf.Variable([1.0, 2.0])
    optimizer = tf_accum.AccumulatingOptimizer(optimizers.Adam(0.5), 1)
    optimizer.build([variable])
    before = [tf.convert_to_tensor(v) for v in (variable, *optimizer.variables[2:])]
    optimizer.apply([tf.ones([2])])
    assert [t.numpy().tolist() for t in before] == [[1, 2], [0, 0], [0, 0]]
    assert variable.numpy()[0] < 1


def test_a_refused_micro_batch_does_not_close_the_window_under_xla():
    variable = tf.Variable(0.0)
    optimizer = tf_accum.AccumulatingOptimizer(optimizers.SGD(1.0), 2)
    apply = MODES["xla"](lambda grad, weight: optimizer.apply([grad], [variable], weight=weight))
    for grad, weight in ((1.0, 1.0), (9.0, -1.0), (3.0, 1.0)):
        apply(tf.constant(grad), tf.constant(weight))
    assert variable.numpy() == -2
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused 1 earlier"):
        optimizer.flush()
