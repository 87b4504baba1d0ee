"""No generated call aborts or hangs, and a refused one changes nothing."""

import random
from collections import Counter

import pytest
import tensorflow as tf

from tests.stress.calls import OPS, Caller

CALLS_PER_ACCUMULATOR = 50
REFUSALS = (
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
    tf.errors.ResourceExhaustedError,
)


def strangers():
    """Handles that are not the one asked for."""
    variable = tf.Variable([1.0, 2.0, 3.0, 4.0]).handle
    return [
        variable,
        tf.Variable("text").handle,
        tf.stack([variable] * 2),
        tf.stack([variable])[:0],
        tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3], shared_name="never_assigned"),
        tf.raw_ops.ResourceConditionalAccumulator(dtype=tf.float32, shape=[]),
        tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=tf.int64),
    ]


def everything(caller):
    return caller.accumulator.fingerprint(), [v.numpy().tobytes() for v in caller.state]


def attempt(caller, op, arguments):
    try:
        caller.accumulator.call(op, **arguments)
    except REFUSALS as error:
        return type(error).__name__
    except (TypeError, ValueError):
        return None  # The generated wrapper could not even make the call.
    return "accepted"


# The generated wrappers cast NumPy arrays of the wrong type where they can.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "calls, seed",
    [(3000, 0), pytest.param(100_000, 1, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)
def test_generated_calls(calls, seed):
    source, handles, outcomes = random.Random(seed), strangers(), Counter()
    while outcomes.total() < calls:
        caller = Caller(source, handles)
        before = everything(caller)
        for _ in range(CALLS_PER_ACCUMULATOR):
            op, arguments = caller.next_call()
            outcome = attempt(caller, op, arguments)
            after = everything(caller)
            if outcome == "accepted":
                # Whatever state was let in must be one that can be stored and restored.
                caller.twin.call("Import", **caller.accumulator.call("Export")._asdict())
                assert caller.twin.fingerprint() == after[0], (op, arguments)
            else:
                assert after == before, (op, arguments)
            if outcome:
                outcomes[op, outcome] += 1
            before = after

    print(*(f"{key}: {count}" for key, count in sorted(outcomes.items())), sep="\n")
    # A generator that lost its reach would pass for the wrong reason.
    for op in OPS.keys() - {"Close"}:
        assert outcomes[op, "accepted"] and outcomes[op, "InvalidArgumentError"]
    assert outcomes["Take", "ResourceExhaustedError"] or calls < 10_000
