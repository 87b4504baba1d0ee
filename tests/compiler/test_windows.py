"""The op on tiles with halos equals the op on the whole, for every window that a rule claims."""

import contextlib
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.compiling import assert_close
from tests.compiler.samples import Draw
from tests.compiler.window_samples import SAMPLES
from tests.split.comparing import slow
from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.emit.sweeps import SweepLoop
from tf_accum.compiler.emit.tiles import Sizes
from tf_accum.compiler.graph import SWEEP, Node
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.simplify import simplify
from tf_accum.compiler.rules.sliding import WINDOWS, windows_of
from tf_accum.compiler.rules.window import Span
from tf_accum.compiler.sweep.axes import GridCut
from tf_accum.compiler.sweep.preparation import prepare
from tf_accum.compiler.sweep.sweep import Sweep, SweepPlan
from tf_accum.compiler.trace.recording import Recording

SEEDS = range(2), range(2, 10)


def traced(name, seed):
    """In a graph: the sample and its gradients, as they are and as sweeps would have them."""
    draw = Draw(zlib.crc32(name.encode()) + seed)

    def with_gradients(_):
        with tf.GradientTape() as draw.tape:
            y = SAMPLES[name](draw)
            total = tf.reduce_sum(tf.sin(y))
        return y, draw.tape.gradient(total, draw.watched, unconnected_gradients="zero")

    recording = Recording().record(with_gradients, ())
    graphs = [recording.read(recording.outputs) for _ in range(2)]
    for graph in graphs:
        infer(graph)
        simplify(graph)
    prepare(graphs[1], set(graphs[1].nodes))
    return recording, draw, graphs


def whole_run(graph, arguments):
    scope = Scope(Sizes(None))
    scope.tensors.update(zip(graph.inputs, arguments, strict=True))
    scope.run(graph.nodes)
    return scope


def on_tiles(node, whole, random):
    """Along all its windows at once."""
    sweep = Sweep({node: GridCut.of(node, dict(enumerate(windows_of(node))))}, node.outputs)
    most = 2 if node.needs_xla else 5  # XLA compiles for each shape.
    counts = tuple(int(min(random.integers(2, most + 1), units)) for units in sweep.units)
    own = Node(SWEEP, node.op, sweep.inputs, payload=SweepPlan(sweep, counts, frozenset(), 0, 0))
    own.outputs = node.copy([]).outputs
    SweepLoop(own, whole, None, is_function=False).run(contextlib.nullcontext())
    return whole.tensors[own.outputs[0]]


@pytest.mark.parametrize("seeds", [SEEDS[0], slow(SEEDS[1])], ids=["few", "more"])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_op_on_tiles_with_halos_equals_the_op_on_the_whole(name, seeds):
    labels = []

    def run():
        pairs = []
        for seed in seeds[:: 4 if name.startswith(("grouped", "channels")) else 1]:
            recording, draw, graphs = traced(name, seed)
            plain, whole = (whole_run(graph, recording.arguments) for graph in graphs)
            labels.append(f"the prepared graph, for seed {seed}")
            pairs.append(
                [
                    list(map(x.whole, y.outputs))
                    for x, y in zip((whole, plain), graphs[::-1], strict=True)
                ]
            )
            for node in filter(windows_of, graphs[1].nodes):
                labels.append(f"{node}, for seed {seed}")
                pairs.append([on_tiles(node, whole, draw.random), whole.tensors[node.outputs[0]]])
        return pairs

    pairs = tf.function(run, autograph=False).get_concrete_function()()
    assert not all(label.startswith("the prepared") for label in labels)
    for label, pair in zip(labels, pairs, strict=True):
        try:
            assert_close(*pair)
        except AssertionError as error:
            raise AssertionError(label) from error


def test_every_window_has_a_sample():
    kinds = set()

    def collect():
        for name in SAMPLES:
            for seed in range(4 if name.startswith(("convolution", "padding")) else 1):
                kinds.update(x.kind for x in traced(name, seed)[2][1].nodes if windows_of(x))

    tf.function(collect, autograph=False).get_concrete_function()
    assert set(WINDOWS) - kinds == set()


def test_a_kernel_of_three_has_a_halo_of_one_except_at_the_real_edges():
    def run():
        x, kernel = tf.zeros([1, 10, 1, 1]), tf.zeros([3, 1, 1, 1])
        graph = Recording().record(lambda _: tf.nn.conv2d(x, kernel, 1, "SAME"), ()).graph
        infer(graph)
        (window,) = windows_of(graph.outputs[0].node)
        taken = window.spans({0: Span(np.array([0, 3, 7]), np.array([3, 7, 10]))}).ins[0]
        assert np.transpose(taken).tolist() == [[0, 4], [2, 8], [6, 10]]

    tf.function(run, autograph=False).get_concrete_function()
