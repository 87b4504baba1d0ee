"""An op that is spelled out in simpler ones gives what the op gives."""

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.compiling import assert_close, floats, ids, specs_of
from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.emit.tiles import Sizes
from tf_accum.compiler.rules import expansions
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.trace.recording import Recording

ops, WIDE, TALL = tf.raw_ops, floats(2, 3, 5), floats(2, 5, 3)
MASKED = tf.constant([[-np.inf, 1000, 999], [-1e9, -1e9, -1e9]], tf.float32)


def grouped(queries, keys):
    merged = tf.reshape(queries, [-1, 2 * tf.shape(queries)[2], 5])
    return tf.matmul(merged, keys, transpose_b=True)


def frozen_norm(x, numbers):
    scale, offset, mean, variance = tf.unstack(tf.abs(numbers), 4)
    with tf.GradientTape() as tape:
        tape.watch([x, scale, offset])
        y = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]
        loss = tf.sin(y)
    return y, tape.gradient(loss, [x, scale, offset])


def with_gradient(fn):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
            loss = tf.sin(y + tf.range(y.shape[-2], dtype=y.dtype)[:, None])
        return y, tape.gradient(loss, x)

    return both


ON_IMAGES = [
    ("AvgPool", lambda x: tf.nn.avg_pool(x, [3, 4], [3, 4], "SAME"), floats(2, 3, 4, 5)),
    ("AvgPool3D", lambda x: tf.nn.avg_pool3d(x, [3, 4, 2], 1, "VALID"), floats(2, 3, 4, 2, 5)),
    *(
        (kind, lambda x, kind=kind: getattr(ops, kind)(images=x, size=[3, 4]), floats(2, 1, 1, 5))
        for kind in ("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor")
    ),
]
# The kind of op, a function that uses it, and the arguments.
CASES = [
    ("Softmax", tf.nn.softmax, MASKED),
    ("Softmax", lambda x: tf.nn.softmax(tf.cast(x, tf.float64)), WIDE),
    ("LogSoftmax", tf.nn.log_softmax, MASKED),
    (
        "SoftmaxCrossEntropyWithLogits",
        lambda x, y: ops.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.abs(y))[:],
        *(floats(4, 3), floats(4, 3)),
    ),
    (
        "SparseSoftmaxCrossEntropyWithLogits",
        lambda x, y: ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y)[:],
        *(MASKED, tf.constant([2, 0], tf.int64)),
    ),
    ("Cumsum", lambda x: tf.cumsum(tf.fill(tf.shape(x), x[0, 0, 0]), -2, True, True), WIDE),
    *(
        ("MatrixBandPart", lambda x, ends=ends: tf.linalg.band_part(x, *ends), matrix)
        for ends in ((1, 0), (-1, 1), (0, -1))
        for matrix in (WIDE, TALL)
    ),
    *(("MatrixDiagPartV3", tf.linalg.diag_part, each) for each in (WIDE, TALL, floats(3, 3))),
    *(("MatrixSetDiagV3", tf.linalg.set_diag, each, floats(2, 3)) for each in (WIDE, TALL)),
    ("MatrixDiagV3", lambda x: tf.linalg.diag(x, padding_value=2), WIDE),
    ("OneHot", lambda x: tf.one_hot(x - 1, 3, 5.0, -1.0), ids(5, 4, 3)),
    ("ZerosLike", lambda x: ops.ZerosLike(x=x), WIDE),
    ("OnesLike", lambda x: ops.OnesLike(x=x), WIDE),
    ("MatMul", lambda x, y: tf.matmul(tf.transpose(x), tf.transpose(y), True), WIDE[0], WIDE[1]),
    *(
        (kind, frozen_norm, floats(2, 3, 4, 5), floats(4, 5))
        for kind in ("FusedBatchNormV3", "FusedBatchNormGradV3")
    ),
    *((kind + end, with_gradient(fn), x) for kind, fn, x in ON_IMAGES for end in ("", "Grad")),
    ("BatchMatMulV2", grouped, floats(2, 2, 4, 5), WIDE),
]


@pytest.mark.parametrize("unknown", [0, 1])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_expansion_equals_its_op(case, unknown):
    kind, fn, *parts = case

    def expanded(*given):
        recording = Recording().record(lambda own: fn(*own), given)
        infer(graph := recording.graph)
        simplify(graph)
        assert expansions.expand(graph, {node for node in graph.nodes if node.kind == kind})
        scope = Scope(Sizes(lambda value: scope.whole(value)))
        scope.tensors.update(zip(graph.inputs, recording.arguments, strict=True))
        scope.run(graph.nodes)
        return list(map(scope.whole, graph.outputs))

    function = tf.function(expanded, autograph=False)
    found = function.get_concrete_function(*specs_of(parts, unknown))(*parts)
    assert_close(found, tf.nest.flatten(fn(*parts)))


def test_every_expansion_has_a_case():
    assert {case[0] for case in CASES} == set(expansions._EXPANSIONS)
