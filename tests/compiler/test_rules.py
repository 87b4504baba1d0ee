"""The op on tiles equals the op on the whole, for every factor that a rule claims."""

import functools
import math
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.compiling import assert_close
from tests.compiler.samples import SAMPLES, Draw
from tf_accum.compiler.emit.ops import Scope
from tf_accum.compiler.emit.tiles import Sizes, Tile
from tf_accum.compiler.rules import lists
from tf_accum.compiler.rules.factor import RULES, Combine
from tf_accum.compiler.rules.inference import infer
from tf_accum.compiler.rules.table import factors_of
from tf_accum.compiler.schedule.tiling import Axis, Cut, Tiling
from tf_accum.compiler.trace.recording import Recording

COMBINED = {
    Combine.SUM: np.add,
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
    Combine.ALL: np.logical_and,
    Combine.ANY: np.logical_or,
}
# Their tiles are no parts of a whole tensor, or they need a GPU. test_control_flow.py,
# test_schedules.py and test_windows.py have them, beside the ops that they work with.
NOT_ALONE = {
    *lists.SIGNATURES,
    *(
        "After",
        "MaxPoolGradient",
        "Moments",
        "Resample",
        "Saved",
        "BatchToSpaceND",
        "FakeParam",
        "FusedBatchNormGradV3",
        "SpaceToBatchND",
    ),
    *(kind for kind in RULES if kind.startswith("Cudnn")),
}
NEVER_CUT = {"RandomShuffle", "StatelessShuffle"}


def traced(name, seed):
    """In a graph: the sample and its gradients."""
    draw = Draw(zlib.crc32(name.encode()) + seed)

    def with_gradients(_):
        with tf.GradientTape() as draw.tape:
            tape, results = draw.tape, tf.nest.flatten(SAMPLES[name](draw))
            terms = [tf.reduce_sum(tf.sin(x)) for x in results if x.dtype == tf.float32]
        sources = [each for each in draw.watched if each.dtype.is_floating]
        has_gradient = draw.tape and terms and sources
        return results, tape.gradient(terms, sources) if has_gradient else ()

    recording = Recording().record(with_gradients, ())
    infer(recording.graph)
    return recording, draw


def claims(graph):
    """Each node and separable factor, with the most tiles that it can be cut into."""
    for node in graph.nodes:
        for factor in factors_of(node) if node.kind not in NOT_ALONE else ():
            sides = [(node.inputs, factor.ins), (node.outputs, factor.outs)]
            axes = [(own[i], x) for own, layouts in sides for i, x in layouts.items()]
            sizes = [value.dims[axis] for value, axis in axes if isinstance(axis, int)]
            if node.kind == "Tile" and factor.sizes:
                sizes.append(node.inputs[1].contents[factor.sizes[1]])
            is_known = all(isinstance(size, int) for size in sizes)
            if factor.is_separable and is_known and (total := math.gcd(*sizes)) > 1:
                yield node, factor, total


def on_tiles(node, factor, total, size, whole):
    tiling = Tiling()
    tiling.add(node, Cut(Axis(total), factor))
    for start in range(0, total, size):
        tile = Tile(start, min(size, total - start), total, whole.sizes)
        scope = Scope(whole.sizes, False, tiling, tile, whole)
        scope.run([node])
        yield [scope.tensors[node.outputs[i]] for i in factor.outs]


@pytest.mark.parametrize("name", SAMPLES)
def test_an_op_on_tiles_equals_the_op_on_the_whole(name):
    checked = []

    def run():
        results = []
        for seed in range(1 if name in RULES else 2):
            recording, draw = traced(name, seed)
            whole = Scope(Sizes(None))
            whole.tensors.update(zip(recording.graph.inputs, recording.arguments, strict=True))
            whole.run(recording.graph.nodes)
            seen = set()
            for node, factor, total in claims(recording.graph):
                if (
                    key := (node.kind, str(factor), str([x.dims for x in node.inputs]))
                ) not in seen:
                    seen.add(key)
                    checked.append((node, factor, draw))
                    size = int(draw.random.integers(1, total))
                    wholes = [whole.tensors[node.outputs[i]] for i in factor.outs]
                    results.append((wholes, list(on_tiles(node, factor, total, size, whole))))
        return results

    results = tf.function(run, autograph=False).get_concrete_function()()
    assert results
    for (node, factor, _), (wholes, tiles) in zip(checked, results, strict=True):
        for layout, whole, *parts in zip(factor.outs.values(), wholes, *tiles, strict=True):
            if isinstance(layout, int):
                found = [np.concatenate(parts, layout)]
            elif layout in COMBINED:
                found = [functools.reduce(COMBINED[layout], map(np.asarray, parts))]
            else:
                found = parts if layout == Combine.SAME else []
            for each in found:
                try:
                    assert_close(tf.constant(each, whole.dtype), whole)
                except AssertionError as error:
                    raise AssertionError(f"{node} along {factor}") from error


def test_every_rule_has_a_sample():
    kinds = set()

    def collect():
        for name in SAMPLES:
            for seed in range(1 if name in RULES else 2):
                kinds.update(node.kind for node, *_ in claims(traced(name, seed)[0].graph))

    tf.function(collect, autograph=False).get_concrete_function()
    assert set(RULES) - NOT_ALONE - NEVER_CUT - kinds == set()
