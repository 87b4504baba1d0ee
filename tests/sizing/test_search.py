"""The search and the table of sizes, on made-up costs."""

import dataclasses
import json
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_accum.runtime.meters import Cost
from tf_accum.training.sizing.fits import USABLE, Fit, Fits, Way, rounded
from tf_accum.training.sizing.search import DoesNotFit, Search
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.sizing.trials import CannotSample


@dataclasses.dataclass
class Costs:
    """Bytes: `row` for each row at work, `kept` for each of the batch, `pair` for each two."""

    most: int
    row: int = 1000
    base: int = 0
    kept: int = 0
    pair: int = 0
    window: int = 0
    rows: int = 4096
    least: int = 1
    seconds: object = lambda size: 0.01 + 0.001 * size
    highest: int = 0

    @property
    def limit(self):
        return types.SimpleNamespace(bytes=self.most, utmost=self.most)

    def need(self, way, rows):
        kept = 0 if way.shelf is not None else self.kept * rows
        return self.base + self.row * min(way.size or rows, rows) + kept + self.pair * rows**2

    def __call__(self, way, rows, timed):
        if rows is not None and rows < self.least:
            raise CannotSample
        rows = rows or self.rows
        self.highest = max(self.highest, self.need(way, rows))
        size = min(way.size or rows, rows)
        return Cost(self.need(way, rows), self.seconds(size) * rows / size)

    def fixed(self, way):
        return self.window

    def can_shelve(self):
        return self.kept > 0

    def search(self, **options):
        return Search(self, Shape(self.rows, (1,)), **options).run()


@settings(max_examples=100)
@given(
    rows=st.integers(1, 5000),
    row=st.integers(1, 10**6),
    base=st.integers(0, 10**6),
    kept=st.sampled_from([0, 0, 100, 10**4]),
    pair=st.sampled_from([0, 0, 1, 30]),
    window=st.integers(0, 10**6),
    spare=st.floats(1.7, 3000),
)
def test_what_fits_is_found_and_nothing_that_is_tried_passes_the_limit(spare, **sizes):
    costs = Costs(0, **sizes)
    least = max(costs.need(Way(1, 0), costs.rows), costs.need(Way(), min(costs.rows, 4)))
    costs.most = int(spare * (least + costs.window))
    way = costs.search().way
    assert costs.highest + costs.window <= costs.most
    assert costs.need(way, costs.rows) + (way.shelf or 0) + costs.window <= costs.most


def test_the_largest_size_is_taken_while_larger_is_faster():
    fit = Costs(200_000).search()
    assert fit.way == Way(128)
    assert fit.reason.startswith("192 would need 250.0 KiB")


def test_a_batch_that_fits_is_not_split():
    assert Costs(10**8).search().way == Way()
    assert 1024 <= Costs(10**8).search(must_split=True).way.size <= 2048


def test_a_batch_that_fits_is_split_if_that_is_faster():
    fit = Costs(10**8, seconds=lambda n: 0.01 + 0.001 * n * (1 if n <= 64 else 1.5)).search()
    assert fit.way == Way(64)
    assert "no faster" in fit.reason


def test_memory_is_not_filled_for_nothing():
    costs = Costs(2 * 10**6, seconds=lambda size: 0.001 + 0.02 * size)
    assert costs.search().way.size <= 64
    assert costs.highest <= 64_000


def test_a_loss_on_all_pairs_leaves_less_for_the_micro_batch():
    free, cramped = (Costs(28 * 10**6, row=10**5, pair=pair).search().way.size for pair in (0, 1))
    assert (free, cramped) == (192, 32)


def test_kept_tensors_leave_the_device_only_if_they_must():
    assert Costs(10**6, kept=100).search().way.shelf is None
    assert Costs(10**6, kept=500).search().way.shelf is not None


@pytest.mark.parametrize("least", [3, 4096])
def test_a_step_that_needs_many_rows(least):
    costs = Costs(200_000, least=least)
    assert 64 <= costs.search().way.size <= 150
    assert costs.highest <= 200_000


def test_one_noisy_figure_refuses_nothing():
    class Noisy(Costs):
        def need(self, way, rows):
            return super().need(way, rows) + 4000 * (way.size is not None and rows > 2)

    assert Noisy(12_000).search().way.size >= 2


def test_a_passing_spike_refuses_nothing():
    spikes = [190_000]

    class Spiking(Costs):
        def __call__(self, way, rows, timed):
            cost = super().__call__(way, rows, timed)
            is_due = way.size and rows >= 128 and spikes
            return cost._replace(peak=spikes.pop()) if is_due else cost

    assert Spiking(200_000).search().way == Way(128)
    assert not spikes


def test_what_does_not_fit_is_told_apart():
    with pytest.raises(DoesNotFit) as raised:
        Costs(900).search()
    assert (raised.value.row, raised.value.held) == (1000, 0)
    costs = Costs(10**6, pair=1)
    with pytest.raises(DoesNotFit) as raised:
        costs.search()
    assert raised.value.held == pytest.approx(4096**2, 0.01)
    assert costs.highest <= 10**6


def table(way, need=90, held=0):
    fits, unit = Fits(), 1 << 20
    limit = int(100 * unit / USABLE)
    fits.add(Fit(Shape(512, (100, 1)), way, "", limit, 0, need * unit, held * unit))
    return fits


@pytest.mark.parametrize(
    ("rows", "length", "size"),
    [(512, 100, 64), (100, 100, 64), (512, 60, 64), (512, 105, 64), (512, 120, 48)],
)
def test_a_size_carries_over_to_rows_that_are_alike(rows, length, size):
    assert table(Way(64)).find(Shape(rows, (length, 1))).way.size == size


@pytest.mark.parametrize(
    ("fits", "shape"),
    [
        (table(Way(64)), Shape(512, (130, 1))),
        (table(Way(64)), Shape(512, (40, 1))),
        (table(Way(64)), Shape(512, (100,))),
        (table(Way(64), held=60), Shape(700, (100, 1))),
        (table(Way(), held=90), Shape(600, (100, 1))),
        (table(Way(), held=90), Shape(512, (110, 1))),
    ],
)
def test_other_batches_are_measured(fits, shape):
    assert fits.find(shape) is None


def test_a_failure_bounds_rows_that_long_and_longer_and_is_stored():
    fits, shape = table(Way(64), need=20), Shape(512, (100, 1))
    assert fits.fail(fits.find(shape), shape, 64).way == Way(32)
    again = Fits()
    again.load(json.loads(json.dumps(fits.export())), 1 << 40)
    for each in (fits, again):
        sizes = [each.find(Shape(512, (n, 1))).way.size for n in (60, 100, 150)]
        assert sizes == [64, 32, 32]


def test_rounding():
    assert [rounded(n) for n in (0.4, 1, 3, 5, 7, 13, 95, 96)] == [1, 1, 3, 4, 6, 12, 64, 96]
