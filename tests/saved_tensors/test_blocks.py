import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from tf_accum.saved_tensors import saved_tensors_hooks


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


X = normal(4, 3)


def plain(block):
    return block


def gradients(block, x, *variables):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = tf.nest.flatten(block(x), expand_composites=True)
        loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in outputs if y.dtype.is_floating])
    return tape.gradient(loss, [x, *variables])


@tf.custom_gradient
def doubled_gradient(x):
    y = tf.exp(x)
    return y, lambda gradient: 2 * gradient * y


def loop(x, w):
    return tf.while_loop(
        lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x), maximum_iterations=3
    )[1]


def chained_outputs(x, w):
    hidden = tf.tanh(x @ w)
    return {"hidden": hidden, "again": hidden, "next": tf.exp(hidden), "x": x, "i": tf.argmax(x)}


BLOCKS = {
    "dense": lambda x, w: tf.tanh(tf.matmul(x, w)),
    "variable twice": lambda x, w: tf.matmul(tf.tanh(x @ tf.identity(w)), w),
    "several outputs": chained_outputs,
    "custom gradient": lambda x, w: doubled_gradient(x @ w),
    "stop gradient": lambda x, w: tf.stop_gradient(x) @ w,
    "inner function": lambda x, w: tf.function(lambda h: tf.tanh(h @ w))(x),
    "recompute": lambda x, w: tf.recompute_grad(lambda h: tf.tanh(h @ w))(tf.exp(x)),
    "ragged": lambda x, w: tf.RaggedTensor.from_row_lengths(tf.tanh(x @ w), [1, 3]),
    "sparse": lambda x, w: tf.tanh(tf.gather(w, [2, 0, 2, 1])) * x,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_lossless_hooks_give_the_plain_gradients(name, run, lossless, packed, assert_same):
    w = tf.Variable(normal(3, 3))

    def block(x):
        return BLOCKS[name](x, w)

    expected = gradients(block, X, w)
    assert_same(run(gradients)(lossless(block), X, w), expected)
    assert packed


@pytest.mark.parametrize(
    "flow", [loop, lambda x, w: tf.cond(x[0, 0] < 9, lambda: tf.tanh(x @ w), lambda: x)]
)
def test_control_flow_is_packed_eagerly_and_warns_in_a_graph(flow, lossless, packed, assert_same):
    w = tf.Variable(normal(3, 3))

    def block(x):
        return flow(x, w)

    expected = gradients(block, X, w)
    assert_same(gradients(lossless(block), X, w), expected)
    assert packed
    with pytest.warns(UserWarning, match="do not reach the activations inside"):
        assert_same(tf.function(gradients)(lossless(block), X, w), expected)


def reshaping_chain(wrap):
    first = wrap(lambda x: tf.reshape(tf.tanh(x), [-1, 2, 3]))
    flatten = wrap(lambda x: tf.reshape(x, [-1]))
    last = wrap(lambda x: tf.square(tf.expand_dims(x, 0)) + tf.sin(x))
    return lambda x: last(flatten(first(x)))


def test_reshaped_views_are_packed_once(run_anywhere, lossless, packed, assert_same):
    expected = gradients(reshaping_chain(plain), X)
    assert_same(run_anywhere(gradients)(reshaping_chain(lossless), X), expected)
    assert packed == [(4, 3)]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_views_of_unknown_size(jit_compile, lossless, packed, assert_same):
    @tf.function(input_signature=[tf.TensorSpec([None, 3])], jit_compile=jit_compile)
    def step(x):
        return gradients(reshaping_chain(lossless), x)

    for x in (X, X[:2]):
        assert_same(step(x), gradients(reshaping_chain(plain), x))
    assert packed == [(None, 3)]


def test_a_chain_packs_each_activation_once_and_no_weight(
    run_anywhere, lossless, packed, assert_same
):
    weights = [tf.Variable(normal(3, 5)), tf.Variable(normal(5, 6))]

    def chain(wrap):
        dense = wrap(lambda x, w: tf.tanh(x @ (2 * w)))
        return lambda x: dense(dense(x, weights[0]), w=weights[1])

    expected = gradients(chain(plain), X, *weights)
    assert_same(run_anywhere(gradients)(chain(lossless), X, *weights), expected)
    assert sorted(packed) == [(4, 3), (4, 5), (4, 6)]


def test_only_a_transpose_that_moves_nothing_is_a_view(lossless, packed, assert_same):
    w = normal(3, 3)

    def block(x):
        y = tf.tanh(x)
        return tf.sin(tf.transpose(y, [0, 2, 1])), tf.tensordot(y, w * x[0, 0, 0], 1)

    @tf.function(input_signature=[tf.TensorSpec([None, 3, 3])])
    def step(x):
        return gradients(lossless(block), x)

    assert_same(step(normal(2, 3, 3)), gradients(block, normal(2, 3, 3)))
    assert len([shape for shape in packed if shape[0] is None]) == 2


def test_the_gradient_uses_what_unpack_returns(run_anywhere):
    hooks = saved_tensors_hooks(lambda x: x, lambda x: x + 1)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = hooks(tf.square)(x)
        return y, tape.gradient(y, x)

    y, gradient = run_anywhere(step)(X)
    np.testing.assert_array_equal(y, X * X)
    np.testing.assert_allclose(gradient, 2 * (X + 1), rtol=1e-6)


def test_a_frozen_weight_does_not_make_a_block_keep_its_input(run, lossless, packed):
    w = tf.Variable(normal(3, 5), trainable=False)
    run(gradients)(lossless(lambda x: tf.tanh(x @ w)), X)
    assert packed == [(4, 5)]


def test_an_activation_is_not_kept_for_its_shape(lossless, packed, assert_same):
    def block(x):
        return tf.tanh(tf.reduce_sum(tf.reshape(x + x[:1], [-1, 3, 1]), 1))

    step = tf.function(
        lambda x: gradients(lossless(block), x), input_signature=[tf.TensorSpec([None, 3])]
    )
    assert_same(step(X), gradients(block, X))
    assert packed == [(None, 1)]


def test_stateful_dropout_has_the_plain_mask(run, lossless, assert_same):
    def seeded(wrap):
        tf.random.set_seed(1)
        block = wrap(lambda x: tf.nn.dropout(tf.tanh(x), 0.5))
        step = run(lambda: gradients(lambda x: block(block(x)), normal(16, 3)))
        return [step(), step()]

    try:
        assert_same(seeded(lossless), seeded(plain))
    finally:
        tf.random.set_seed(None)


def test_inputs_that_repeat_or_depend_on_each_other(run, lossless, assert_same):
    def model(wrap):
        return lambda x: wrap(lambda a, b, c: a * b["b"] * c)(x, {"b": tf.exp(x)}, c=x)

    assert_same(run(gradients)(model(lossless), X), gradients(model(plain), X))


def test_tensors_that_the_block_closes_over_get_their_gradient(run, lossless, assert_same):
    def model(wrap):
        def forward(x):
            a, b = tf.exp(x), tf.cos(x)
            return wrap(lambda h: tf.tanh(a) * h * b + tf.function(lambda: x * x)())(2 * x)

        return forward

    assert_same(run(gradients)(model(lossless), X), gradients(model(plain), X))


@pytest.mark.parametrize("product", [tf.matmul, lambda x, w: tf.raw_ops.MatMul(a=x, b=w)])
@pytest.mark.parametrize("watch_input", [False, True])
def test_a_frozen_variable_that_is_watched_by_hand(
    product, watch_input, run, lossless, assert_same
):
    w = tf.Variable(normal(3, 3), trainable=False)

    def step(wrap):
        with tf.GradientTape() as tape:
            tape.watch([X, w] if watch_input else w)
            y = wrap(lambda x: tf.tanh(product(x, w)) + tf.identity(w)[0])(X)
        return tape.gradient(y, w)

    assert_same(run(step)(lossless), step(plain))


def test_a_variable_behind_an_unused_output_gets_none(run, lossless, assert_same):
    used, unused = tf.Variable(2.0), tf.Variable(3.0)

    def step(wrap):
        with tf.GradientTape(persistent=True) as tape:
            first, second = wrap(lambda x: (tf.tanh(x * used), tf.tanh(x * unused)))(X)
            first = tf.gather(first, [1, 1])
        return [tape.gradient(y, [used, unused]) for y in (first, second)]

    assert_same(run(step)(lossless), step(plain))


@pytest.mark.filterwarnings("ignore:.*do not reach the activations")
def test_python_control_flow_on_tensors(run, lossless, assert_same):
    def block(x):
        if tf.reduce_sum(x * x) > 0:
            x = tf.tanh(x)
        return x * x

    assert_same(run(gradients)(lossless(block), X), gradients(block, X))


def test_a_module_keeps_its_variables(run, lossless, assert_same):
    class Scale(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(2.0)

        def __call__(self, x):
            return tf.tanh(x * self.scale)

    module = Scale()
    hooked = lossless(module)
    expected = gradients(module, X, module.scale)
    assert_same(run(gradients)(hooked, X, *hooked.trainable_variables), expected)


def test_nothing_is_packed_when_no_gradient_can_be_taken(run, lossless, packed):
    def forward(x):
        without_tape = lossless(tf.tanh)(x)
        with tf.GradientTape():
            return without_tape + lossless(tf.tanh)(x)

    np.testing.assert_allclose(run(forward)(X), 2 * tf.tanh(X), rtol=1e-6)
    assert packed == []


def test_eager_activations_are_freed_during_the_forward_pass(lossless):
    w = tf.Variable(normal(3, 3))
    activations = []

    @lossless
    def block(x):
        hidden = tf.tanh(tf.matmul(x, w))
        output = tf.nn.relu(hidden @ w)
        activations.extend(map(weakref.ref, (x, hidden, output)))
        return output

    gc.disable()
    try:
        with tf.GradientTape() as tape:
            y = block(block(X + 1))
            assert [reference() for reference in activations] == [None] * 6
    finally:
        gc.enable()
    assert tape.gradient(y, w) is not None


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tape_outside_the_function_warns_and_is_exact(jit_compile, lossless, assert_same):
    w = tf.Variable(normal(3, 3))

    def block(x):
        return tf.tanh(x @ w)

    with pytest.warns(UserWarning, match="save no memory here"):
        actual = gradients(tf.function(lossless(block), jit_compile=jit_compile), X, w)
    assert_same(actual, gradients(block, X, w))


def test_a_tensor_that_escapes_is_exact_in_a_graph_and_an_error_eagerly(lossless, assert_same):
    def model(wrap):
        def forward(x):
            escaped = []

            def block(h):
                escaped.append(tf.exp(h))
                return tf.tanh(escaped[0])

            return wrap(block)(x) + escaped[0]

        return forward

    assert_same(tf.function(gradients)(model(lossless), X), gradients(model(plain), X))
    with pytest.raises(NotImplementedError, match="left 'block'"):
        gradients(model(lossless), X)


def test_second_order_gradients_are_an_error(run, lossless):
    def step(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = lossless(tf.tanh)(x)
            penalised = inner.gradient(y, x) + x
        return outer.gradient(penalised, x)

    with pytest.raises(NotImplementedError, match="second-order"):
        run(step)(X)


def test_second_order_gradients_from_outside_the_function_are_an_error():
    opaque = saved_tensors_hooks(
        lambda x: tf.bitcast(x, tf.int32), lambda x: tf.bitcast(x, tf.float32)
    )

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = opaque(tf.tanh)(x)
        return tape.gradient(y, x) + x

    with pytest.raises(NotImplementedError, match="second-order"):
        gradients(slope, X)


def test_pausing_the_tape_inside_a_block_is_an_error(run, lossless):
    def step(x):
        def block(x):
            with tape.stop_recording():
                constant = tf.exp(x)
            return constant * x

        with tf.GradientTape() as tape:
            tape.watch(x)
            return lossless(block)(x)

    with pytest.raises(NotImplementedError, match=r"pauses the tape.*tf\.stop_gradient"):
        run(step)(X)


def test_nesting_is_an_error_and_leaves_the_hooks_usable(run, lossless, assert_same):
    with pytest.raises(RuntimeError, match=r"cannot be nested.*'tanh'.*inside '<lambda>'"):
        run(gradients)(lossless(lambda x: lossless(tf.tanh)(x)), X)
    assert_same(gradients(lossless(tf.tanh), X), gradients(tf.tanh, X))


@pytest.mark.parametrize(
    ("unpack", "error", "message"),
    [
        (lambda x: None, TypeError, "must return a tensor, but returned NoneType"),
        (lambda x: x[:1], ValueError, r"shape \(1, 3\), but .* shape \(4, 3\)"),
        (lambda x: tf.cast(x, tf.float16), ValueError, "returned float16 .* is float32"),
    ],
)
def test_a_bad_unpack_result_is_an_error(unpack, error, message, run):
    with pytest.raises(error, match=message):
        run(gradients)(saved_tensors_hooks(lambda x: x, unpack)(tf.tanh), X)


def test_a_wrong_size_is_an_error_when_only_known_at_run_time():
    block = saved_tensors_hooks(lambda x: x[:1], lambda x: x)(tf.square)
    step = tf.function(lambda x: gradients(block, x), input_signature=[tf.TensorSpec([None, 3])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="returned another shape"):
        step(X)


def test_hooks_and_blocks_must_be_callable(lossless):
    with pytest.raises(TypeError, match="unpack must be callable"):
        saved_tensors_hooks(tf.identity, None)
    with pytest.raises(TypeError, match="a layer or a function, not int"):
        lossless(3)


def test_a_tensorflow_1_graph_is_an_error(lossless):
    with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="TensorFlow 1"):
        gradients(lossless(tf.tanh), tf.ones(3))
