"""The choice of a size and the table of sizes, on made-up forecasts."""

import dataclasses
import json
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_accum.compiler.memory.profile import Peak
from tf_accum.training.sizing.choosing import Chooser, DoesNotFit, even_size
from tf_accum.training.sizing.decisions import USABLE, Decision, Decisions, Room, Way
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.shapes import Shape

MIB = 1 << 20


@dataclasses.dataclass
class Costs:
    """Bytes: `row` for each row at work, `kept` for each of the batch, `held` for all together."""

    row: int = 1000
    kept: int = 0
    held: int = 0
    sums: int = 0
    rows: int = 4096
    is_guessed: bool = False
    can_cut: bool = True
    # The least that tiles within a row and recomputation leave of `row`.
    least_share: float = 1

    def need_with_shared_pairs(self):
        return None

    @property
    def trace(self):
        return types.SimpleNamespace(gradient_bytes=self.sums, can_shelve=self.can_shelve)

    def room(self, need):
        return Room(int(need), (), self.rows)

    def nested(self, way):
        schedule = types.SimpleNamespace(nests=["its loop"])
        return types.SimpleNamespace(schedule=schedule, has_sweeps=False)

    def is_quicker_with_sweeps(self, way):
        return False

    @property
    def can_shelve(self):
        return self.kept > 0

    @property
    def typical_row(self):
        return self.row / 16

    def peak(self, way):
        kept = 0 if way.shelf is not None else self.kept * self.rows
        row = self.row
        if way.room:
            left = way.room.bytes - self.sums - self.held - kept
            row = min(max(left, int(self.least_share * row)), row)
        return Peak(row * (way.size or self.rows), self.sums, self.held + kept)

    def need(self, way):
        return self.peak(way).total + (way.shelf or 0)

    def choose(self, most, **options):
        limit = Limit(most, most, most, "the device", True)
        return Chooser(Shape(self.rows, (1,)), limit, **options).choose(self)


@settings(max_examples=300)
@given(
    rows=st.integers(1, 5000),
    row=st.integers(1, 10**6),
    kept=st.sampled_from([0, 0, 100, 10**4]),
    held=st.integers(0, 10**6),
    sums=st.integers(0, 10**6),
    spare=st.floats(0.5, 3000),
    least_share=st.sampled_from([1, 0.1]),
    is_for_cpu=st.booleans(),
    size=st.sampled_from([None, None, 1, 30]),
)
def test_what_can_fit_is_never_refused_and_nothing_passes_the_limit(
    spare, is_for_cpu, size, **sizes
):
    costs = Costs(**sizes)
    least = costs.need(Way(1, 0, costs.room(0)))
    if (most := int(spare * least)) < least:
        with pytest.raises(DoesNotFit):
            costs.choose(most)
        return
    decision = costs.choose(most, is_for_cpu=is_for_cpu, given=size)
    assert costs.need(decision.way) == decision.need <= most
    assert decision.need <= USABLE * most or least > USABLE * most
    assert decision.rows_at_once <= (size or costs.rows)
    if (size or costs.rows) >= costs.rows and costs.need(Way()) <= USABLE * most:
        assert decision.way == Way()
    assert not (decision.way.room and costs.need(Way(1)) <= USABLE * most)


def test_a_given_size_stands_if_it_fits_and_is_lowered_if_not():
    assert Costs().choose(10**6, given=300, is_for_cpu=True).way == Way(300)
    assert Costs().choose(200_000, given=300).way == Way(128)


def test_a_gpu_gets_the_largest_size_that_divides_the_batch():
    decision = Costs().choose(200_000)
    assert decision.way == Way(128)
    assert decision.reason.startswith("256 would need 333.3 KiB")


def test_a_cpu_gets_no_more_than_brings_speed_and_more_for_a_model_with_many_weights():
    few, many = (Costs(row=MIB, sums=n * MIB).choose(3000 * MIB, is_for_cpu=True) for n in (1, 64))
    assert few.way.size < 256 and "no faster" in few.reason
    assert many.way.size == 256


def test_a_batch_that_fits_is_split_only_if_it_must_be():
    assert Costs().choose(10**8).way == Way()
    assert Costs().choose(10**8, must_split=True).way == Way(2048)


def test_kept_tensors_leave_the_device_only_if_they_leave_next_to_no_room():
    assert Costs(kept=100).choose(10**6).way == Way(256)
    for kept in (182, 500):
        way = Costs(kept=kept).choose(10**6).way
        assert way.shelf and way.size >= 128


def test_a_guess_refuses_nothing():
    for costs in (Costs(is_guessed=True), Costs(row=1, held=10**6, is_guessed=True)):
        decision = costs.choose(900)
        assert decision.way == Way(1) and decision.is_growing


@given(rows=st.integers(1, 3000), most=st.integers(1, 3000))
def test_an_even_size_wastes_less_than_half(rows, most):
    size = even_size(rows, most := min(most, rows))
    assert most / 2 <= size <= most
    assert rows % size == 0 or all(rows % n for n in range(most // 2 + 1, most + 1))


def table(way, need=90):
    decisions = Decisions()
    decisions.add(Decision(Shape(512, (100, 1)), way, "", int(100 / USABLE), need))
    return decisions


@pytest.mark.parametrize(
    ("way", "rows", "extents", "is_covered"),
    [
        (Way(64), 512, (100, 1), True),
        (Way(64), 3, (85, 1), True),
        (Way(), 512, (1, 1), True),
        (Way(64), 513, (100, 1), False),
        (Way(64), 512, (101, 1), False),
        (Way(), 2, (101, 1), False),
        (Way(), 512, (1, 2), False),
        (Way(64), 512, (100,), False),
    ],
)
def test_a_size_never_carries_over_to_a_larger_batch(way, rows, extents, is_covered):
    assert (table(way).find(Shape(rows, extents)) is not None) == is_covered


def test_much_shorter_rows_get_a_size_of_their_own():
    assert table(Way(64)).find(Shape(512, (60, 1))) is None


def reloaded(decisions, limit):
    again = Decisions()
    again.load(json.loads(json.dumps(decisions.export())), limit)
    return again


def test_a_failure_bounds_rows_that_long_and_is_stored():
    decisions, shape = table(Way()), Shape(512, (100, 1))
    assert decisions.fail(decisions.find(shape), shape, 512).way == Way(256)
    for each in (decisions, reloaded(decisions, 1 << 40)):
        assert [each.find(Shape(512, (n, 1))).way.size for n in (60, 100)] == [None, 256]


def test_a_stored_size_stands_unless_there_is_clearly_less_room():
    found = [reloaded(table(Way(64)), limit).find(Shape(512, (100, 1))) for limit in (999, 118, 99)]
    assert [each and each.way.size for each in found] == [64, 64, None]
