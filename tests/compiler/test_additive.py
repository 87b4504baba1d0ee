"""The proof that batches' gradients add up, on bare graphs, checked against real batches."""

import numpy as np
import pytest
import tensorflow as tf

from tf_accum.compiler.additive.proof import prove
from tf_accum.compiler.graph import MARKER
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.trace.recording import Recording
from tf_accum.tracing import stand_ins
from tf_accum.training.survey import Survey

_random = np.random.default_rng(0)
X = tf.constant(_random.normal(size=[9, 4, 3]), tf.float32)
MASK = tf.constant(np.arange(4) < np.array([4, 1, 2, 0, 0, 3, 1, 4, 2])[:, None])
# The second has no tokens.
PARTS = slice(0, 3), slice(3, 5), slice(5, 9)
KERNEL = tf.Variable(_random.normal(size=[3, 3]), dtype=tf.float32)
STATE = tf.Variable(0.0)


def gradient_of(loss):
    def run(batch):
        with tf.GradientTape() as tape:
            value = loss(tf.tanh(batch[0] @ KERNEL), batch[1])
        return tape.gradient(value, KERNEL)

    return run


def survey_of(step):
    recording = Recording()
    specs = tf.TensorSpec([None, 4, 3]), tf.TensorSpec([None, 4], tf.bool)
    recording.record(lambda batch: recording.markers.defer(print, step(batch)), stand_ins(specs))
    infer(graph := recording.graph)
    simplify(graph)
    (update,) = (node for node in graph.nodes if node.kind == MARKER)
    grads = {0: update.inputs}
    return Survey([], (), prove(graph, 2, update, grads), recording, grads=grads)


def per_token(h, mask):
    return tf.where(mask, tf.reduce_sum(h**2, -1), 0)


def tokens(mask):
    return tf.reduce_sum(tf.cast(mask, tf.float32))


def rows(h):
    return tf.cast(tf.shape(h)[0], tf.float32)


def recurrent(h):
    return tf.scan(lambda state, x: tf.tanh(state @ KERNEL + x), tf.transpose(h, [1, 0, 2]))[-1]


@tf.custom_gradient
def clipping(x):
    return x, lambda grad: tf.clip_by_value(grad, -0.01, 0.01)


def remembering(h, _):
    STATE.assign_add(1)
    return tf.reduce_mean(h)


ADDITIVE = {
    "mean": lambda h, _: tf.reduce_mean(h**2),
    "two means": lambda h, _: tf.reduce_mean(h**2) + tf.reduce_sum(tf.abs(h)) / rows(h),
    "sum": lambda h, _: tf.reduce_sum(h**2),
    "regularised mean": lambda h, _: tf.reduce_mean(h) + tf.reduce_sum(KERNEL**2),
    "regularised sum": lambda h, _: tf.reduce_sum(h) + tf.reduce_sum(KERNEL**2),
    "masked": lambda h, m: tf.math.divide_no_nan(tf.reduce_sum(per_token(h, m)), tokens(m)),
    "masked, or NaN": lambda h, m: tf.reduce_sum(per_token(h, m)) / tokens(m),
    "flattened": lambda h, _: tf.reduce_mean(tf.nn.softmax(tf.reshape(h, [-1, 3]))[:, 0]),
    "loop": lambda h, _: tf.reduce_mean(recurrent(h)),
    "branch": lambda h, _: tf.reduce_mean(tf.cond(KERNEL[0, 0] > 0, lambda: h**2, lambda: -h)),
}
NOT_ADDITIVE = {
    "centred": (lambda h, _: tf.reduce_mean((h - tf.reduce_mean(h, 0)) ** 2), "sums over rows"),
    "softmax": (lambda h, _: tf.reduce_mean(tf.nn.log_softmax(h, 0)), "rows"),
    "pairs": (
        lambda h, _: tf.reduce_mean(tf.exp(h[:, 0] @ tf.transpose(h[:, 1]))),
        "compares rows",
    ),
    "maximum": (lambda h, _: tf.reduce_max(h), "reduces the rows"),
    "root": (lambda h, _: tf.sqrt(tf.reduce_mean(h**2)), "not linear"),
    "product of sums": (lambda h, m: tf.reduce_sum(h) * tokens(m), "sums over rows"),
    "columns by rows": (lambda h, _: tf.reduce_mean(h[:, : tf.shape(h)[0]]), "rows"),
    "ratio": (lambda h, _: tf.reduce_sum(h) / tf.reduce_sum(h**2), "sums over rows"),
    "place": (lambda h, _: tf.reduce_mean(h[:, 0, 0] * tf.range(rows(h))), "rows"),
    "first row": (lambda h, _: tf.reduce_mean(h[0]), "rows"),
    "root of rows": (lambda h, _: tf.reduce_sum(h) / tf.sqrt(rows(h)), "not linear"),
    "rows squared": (lambda h, _: tf.reduce_mean(h) / rows(h), "neither a sum nor a mean"),
    "one more row": (
        lambda h, _: tf.reduce_sum(h) / tf.cast(tf.shape(h)[0] + 1, "float32"),
        "rows",
    ),
    "sum and mean": (lambda h, _: tf.reduce_mean(h) + tf.reduce_sum(h**2), "another number"),
    "rows and tokens": (
        lambda h, m: tf.reduce_mean(h) + tf.reduce_sum(per_token(h, m)) / tokens(m),
        "another number",
    ),
    "unmasked": (lambda h, m: tf.math.divide_no_nan(tf.reduce_sum(h), tokens(m)), "may be 0"),
    "scaled regulariser": (lambda h, _: tf.reduce_mean(h) + KERNEL[0, 0] / rows(h), "number"),
    "clipped": (lambda h, _: tf.reduce_mean(clipping(h) ** 2), "not linear"),
    "branch": (
        lambda h, m: tf.reduce_mean(tf.cond(tf.reduce_any(m), lambda: h**2, lambda: -h)),
        "rows",
    ),
    "draw": (
        lambda h, _: tf.reduce_mean(h * tf.random.stateless_normal(tf.shape(h), [1, 2])),
        "draws",
    ),
    "state": (remembering, "keeps state"),
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_what_is_proved_adds_up_with_the_weights_that_the_graph_gives(name):
    found = survey_of(step := gradient_of(ADDITIVE[name]))
    assert not (found.proof.causes or found.proof.causes_of_weight)
    batches = [(X[part], MASK[part]) for part in PARTS]
    grads = list(map(step, batches))
    if found.proof.is_mean:
        weights = [float(found.divisor(batch)) for batch in batches]
        total = sum(w * grad for w, grad in zip(weights, grads, strict=True) if w) / sum(weights)
    else:
        total = sum(grads) - (len(grads) - 1) * found.constants(batches[0]).get(0, 0)
    np.testing.assert_allclose(total, step((X, MASK)), 1e-5, 1e-6)


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_what_does_not_add_up_has_a_cause(name):
    loss, reason = NOT_ADDITIVE[name]
    proof = survey_of(gradient_of(loss)).proof
    assert any(reason in each.reason for each in [*proof.causes, *proof.causes_of_weight])


def test_a_gradient_that_is_clipped_afterwards_does_not_add_up():
    step = gradient_of(ADDITIVE["mean"])
    assert survey_of(lambda batch: tf.clip_by_norm(step(batch), 0.1)).proof.causes


def test_the_divisor_is_found_behind_a_norm():
    def loss(h, mask):
        return ADDITIVE["masked"](h - tf.reduce_mean(h, 0), mask)

    assert float(survey_of(gradient_of(loss)).divisor((X, MASK))) == np.sum(MASK)
