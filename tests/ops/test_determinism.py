"""Results have the same bits whatever the thread count and the instruction set."""

import hashlib

import numpy as np
import pytest
import tensorflow as tf

from tests.forks import run_forked
from tests.ops import reference
from tests.ops.harness import FLOATS, Accumulator
from tf_accum.native import raw_ops


def digest():
    """Covers every loop, at sizes that are shared among threads."""
    rng = np.random.default_rng(0)
    tensors = [((300_001,), "dense"), ((3000, 67), "sparse"), ((31,), "dense")]
    shapes = [shape for shape, _ in tensors]
    outputs = []
    for dtype in FLOATS:
        accumulator = Accumulator(shapes, dtype)
        batches = [
            [reference.random_gradient(rng, shape, dtype, kind) for shape, kind in tensors]
            for _ in range(3)
        ]
        outputs += [accumulator.apply(g, weight=0.3, measure=True) for g in batches]
        outputs += [accumulator.call("Export"), accumulator.take()]
        if dtype.size >= 4:
            state = [tf.Variable(tf.ones(shape, dtype)) for shape in shapes * 3]
            settings = dict(rule="adam", clip="global_norm", steps=3, decay=[True] * 3)
            settings["hyperparameters"] = [0.9, 0.99, 1e-7, 0.01, 1.0]
            outputs += [accumulator.update(g, state[:3], state[3:], **settings) for g in batches]
            outputs += state
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in tf.nest.flatten(outputs))).digest()


@pytest.fixture(scope="module")
def usual():
    with tf.device("CPU:0"):
        return digest()


def test_each_instruction_set_gives_the_same_bits(usual, instruction_set):
    assert digest() == usual


@pytest.mark.parametrize("threads", [1, 7])
def test_each_thread_count_gives_the_same_bits(usual, threads):
    code = (
        "import tensorflow as tf\n"
        f"tf.config.threading.set_intra_op_parallelism_threads({threads})\n"
        "from tests.ops.test_determinism import digest\n"
        "with tf.device('CPU:0'): print(digest().hex())"
    )
    assert run_forked("-c", code).strip() == usual.hex()


def test_an_unknown_instruction_set_is_refused():
    before = raw_ops.CpuInstructionSet().current
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has \(baseline.*but is 'mmx'"):
        raw_ops.CpuInstructionSet(use="mmx")
    assert raw_ops.CpuInstructionSet().current == before
