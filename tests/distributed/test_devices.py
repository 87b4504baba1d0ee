"""Where each replica's gradients are, by the devices of a graph's ops."""

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.support import mirrored
from tf_accum.internals import copies

# No other tensor has a last axis of this size.
WIDTH = 7


def home(handle):
    """The device of the variable or native window that a graph has captured."""
    while tf.is_symbolic_tensor(handle):
        handle = {inner.ref(): outer for outer, inner in handle.graph.captures}[handle.ref()]
    return handle.device


def placed(graph, outer="CPU:0"):
    """Each op with its device: that of its resource, the one that it names, or its caller's."""
    for op in graph.get_operations():
        inner_graphs = copies.inner_graphs(op)
        handles = [each for each in op.inputs if each.dtype == tf.resource and not inner_graphs]
        device = (home(handles[0]) if handles else op.device or outer)[-5:]
        yield op, device
        for inner in inner_graphs:
            yield from placed(inner, device)


def is_gradient(tensor):
    return tensor.dtype.is_floating and bool(tensor.shape.rank) and tensor.shape[-1] == WIDTH


def crossings(graph):
    """The ops that take a gradient from another device, but for the all-reduce."""
    devices = dict(placed(graph))
    return [
        f"{op.name} on {device}"
        for op, device in devices.items()
        for tensor in filter(is_gradient, op.inputs)
        # A branch only hands its inputs on, and its own ops say where to.
        if op.type != "If" and "Placeholder" not in tensor.op.type and devices[tensor.op] != device
        if not op.type.startswith("Collective")
    ]


def traced_step(strategy, **options):
    with strategy.scope():
        layers = [keras.layers.Embedding(5, WIDTH), keras.layers.Dense(WIDTH, use_bias=False)]
        model = keras.Sequential([keras.Input([], dtype="int32"), *layers])
        model.compile("sgd", lambda y, predicted: tf.reduce_sum(predicted, -1))
    tf_accum.accumulate(model, noise_scale=True, **options).optimizer.build(model.trainable_weights)
    ids = tf.constant([0, 1, 1, 4])
    step = tf.function(lambda: strategy.run(model.train_step, args=((ids, ids),)), autograph=False)
    return step.get_concrete_function().graph


@pytest.mark.parametrize(
    "options",
    [{"steps": 2}, pytest.param({"micro_batch_size": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_gradients_stay_on_their_replicas_until_the_update(component, options):
    graph = traced_step(mirrored(), component=component, **options)
    assert not crossings(graph)
