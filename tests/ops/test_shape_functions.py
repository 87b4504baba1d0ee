import pytest
import tensorflow as tf

from tests.ops.harness import Accumulator
from tf_accum.native import raw_ops

HEADER = ["format_version", "count", "dropped", "global_step", "total_weight"]


@pytest.fixture
def accumulator():
    with tf.Graph().as_default():
        yield Accumulator([[2]])


def ranks(outputs):
    return [tensor.shape.rank for tensor in tf.nest.flatten(outputs)]


def call(accumulator, op, **arguments):
    if op == "Apply":
        return accumulator.apply([None], **arguments)
    if op == "Update":
        return accumulator.update([None], [], **arguments)
    if op == "Take":
        return accumulator.take(**arguments)
    defaults = {
        "SetGlobalStep": dict(new_global_step=0),
        "Admit": dict(local_step=0, gradient_id=0, capacity=1),
        "Import": accumulator.call("Export")._asdict(),
    }
    return accumulator.call(op, **{**defaults.get(op, {}), **arguments})


@pytest.mark.parametrize(
    "op, expected",
    [
        ("Apply", [0] * 4),
        ("Update", [0] * 5),
        ("Take", [None, 1, 1, 1, 0, 0]),
        ("NumAccumulated", [0]),
        ("Counters", [0] * 4),
        ("Admit", [0]),
        ("Export", [0] * 5 + [1] * 9),
    ],
)
def test_output_ranks(accumulator, op, expected):
    assert ranks(call(accumulator, op)) == expected


def test_output_ranks_of_ops_without_inputs(accumulator):
    assert ranks([accumulator.handle, raw_ops.CpuInstructionSet()]) == [0, 0, 1]


@pytest.mark.parametrize(
    "op, names",
    {
        "Apply": ["local_step", "weight", "scale"],
        "Update": [
            "weight",
            "scale",
            "steps",
            "weight_per_update",
            "iteration",
            "learning_rate",
            "loss_scale",
        ],
        "Take": ["num_required", "timeout"],
        "SetGlobalStep": ["new_global_step"],
        "Admit": ["local_step", "gradient_id", "capacity"],
        "Import": HEADER,
        **{op: [] for op in ("NumAccumulated", "Counters", "Close", "Export")},
    }.items(),
)
def test_a_known_wrong_rank_fails_while_the_graph_is_built(accumulator, op, names):
    wrong = {"handle": tf.stack([accumulator.handle]), **{name: [1, 2] for name in names}}
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=rf"{name} must be a scalar \(rank 0\), but has shape"):
            call(accumulator, op, **{name: value})


def test_an_unknown_rank_is_left_to_the_kernel(accumulator):
    step = tf.compat.v1.placeholder(tf.int64)
    op = call(accumulator, "SetGlobalStep", new_global_step=step)
    with tf.compat.v1.Session() as session:
        session.run(op, {step: 1})
        with pytest.raises(tf.errors.InvalidArgumentError, match="new_global_step must be a sc"):
            session.run(op, {step: []})
