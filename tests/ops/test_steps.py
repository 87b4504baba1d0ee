import pytest
import tensorflow as tf

from tests.ops.harness import Accumulator

ADMITTED, LATE, REPEATED = range(3)


def admit(accumulator, gradient_id, local_step=0, capacity=2):
    return accumulator.call(
        "Admit", local_step=local_step, gradient_id=gradient_id, capacity=capacity
    )


def test_counters_follow_applies_and_takes():
    accumulator = Accumulator([[]])
    assert accumulator.counters() == dict(count=0, dropped=0, global_step=0, total_weight=0)
    accumulator.apply([1.0], weight=2.5)
    accumulator.apply([None])
    assert accumulator.counters() == dict(count=2, dropped=0, global_step=0, total_weight=3.5)
    count = accumulator.call("NumAccumulated")
    assert count == 2 and count.dtype == tf.int32
    accumulator.take()
    assert accumulator.counters() == dict(count=0, dropped=0, global_step=1, total_weight=0)


@pytest.mark.parametrize("step", [5, 0, -3])
def test_a_stale_gradient_is_dropped_and_counted(step):
    accumulator = Accumulator([[]], reduction="SUM")
    accumulator.call("SetGlobalStep", new_global_step=step)
    accepted = [accumulator.apply([2.0**i], local_step=step + i).accepted for i in (-1, 0, 1)]
    assert accepted == [False, True, True]
    assert accumulator.take().values[0] == 3
    assert accumulator.counters() == dict(count=0, dropped=1, global_step=step + 1, total_weight=0)


def test_a_bad_stale_gradient_is_refused_and_not_counted():
    accumulator = Accumulator([[]])
    with accumulator.refuses("has shape"):
        accumulator.apply([[1.0]], local_step=-1)


def test_counters_stick_at_the_largest_value():
    accumulator = Accumulator([[]])
    largest = 2**63 - 1
    counters = dict(count=largest, dropped=largest, global_step=largest)
    accumulator.call("Import", **{**accumulator.export(), **counters})
    accumulator.apply([1.0], local_step=0)
    accumulator.apply([1.0])
    assert accumulator.call("NumAccumulated") == 2**31 - 1
    assert accumulator.take().count == largest
    assert accumulator.counters() == dict(counters, count=0, total_weight=0)


def test_admit_lets_in_capacity_distinct_ids_a_step():
    accumulator = Accumulator([])
    verdicts = [admit(accumulator, i) for i in (7, 7, 8, 9, 8)]
    assert verdicts == [ADMITTED, REPEATED, ADMITTED, LATE, REPEATED]
    accumulator.call("SetGlobalStep", new_global_step=1)
    assert [admit(accumulator, 7, step) for step in (0, 1)] == [LATE, ADMITTED]
    accumulator.call("Close")
    assert admit(accumulator, 8, 1) == LATE
    assert accumulator.counters()["dropped"] == 3


def test_an_import_forgets_who_was_admitted():
    accumulator = Accumulator([])
    stored = accumulator.export()
    assert admit(accumulator, 1, capacity=1) == ADMITTED
    accumulator.call("Import", **stored)
    assert admit(accumulator, 2, capacity=1) == ADMITTED


def test_admit_needs_a_capacity():
    accumulator = Accumulator([])
    with accumulator.refuses("capacity must be at least 1, but is 0"):
        admit(accumulator, 1, capacity=0)
