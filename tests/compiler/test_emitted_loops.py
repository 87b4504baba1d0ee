"""A loop is lowered, or kept as a function if the step has many. Both forms run the same ops."""

import pytest
import tensorflow as tf

from tests.compiler.compiling import checked, floats, weight, with_gradients
from tf_accum.compiler.emit import program


@pytest.fixture(autouse=True, params=[program.MOST_LOWERED_LOOPS, 0], ids=["lowered", "functions"])
def both_forms(request, monkeypatch):
    monkeypatch.setattr(program, "MOST_LOWERED_LOOPS", request.param)


def test_a_tile_gets_the_kernels_of_onednn_as_the_whole_batch_does():
    kernel, images = weight(3, 3, 2, 4), floats(10, 2, 6, 6)

    def loss(x):  # Without oneDNN, a CPU has no kernel for this format.
        return tf.reduce_mean(tf.nn.conv2d(x, kernel, 1, "SAME", data_format="NCHW") ** 2)

    step = with_gradients(loss, [kernel])
    try:
        tf.function(step)(images)
    except tf.errors.OpError:
        pytest.skip("oneDNN is off")
    assert checked(step, images).passes == 1


@pytest.mark.parametrize("unknown", [0, 1])
def test_a_tile_may_hold_a_loop_a_branch_and_text(unknown):
    kernel = weight(3, 3)

    def loss(x, text):
        x = x * tf.strings.to_number(text)[:, None, None]
        states = tf.scan(lambda h, each: tf.tanh(h @ kernel + each), tf.transpose(x, [1, 0, 2]))
        last = tf.cond(kernel[0, 0] > 0, lambda: states[-1], lambda: -states[-1])
        return tf.reduce_mean((last - tf.reduce_mean(last, 0)) ** 4)

    text = tf.strings.as_string(floats(10))
    step = with_gradients(loss, [kernel])
    assert checked(step, floats(10, 4, 3), text, unknown=unknown).passes >= 2
