import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops import reference
from tests.ops.harness import (
    AS_HELD,
    DENSE,
    FLOATS,
    NONE,
    SPARSE,
    Accumulator,
    Rows,
    kind_of,
    unpack,
)

TOLERANCE = {tf.float16: 1e-3, tf.bfloat16: 8e-3, tf.float32: 2e-5, tf.float64: 1e-12}
SHAPES = [(), (0,), (3, 0), (0, 3), (1,), (37,), (9, 5), (6, 2, 3), (70, 1003)]


def assert_matches(actual, expected, dtype):
    assert kind_of(actual) == kind_of(expected)
    if isinstance(expected, Rows):
        assert_array_equal(actual.indices, expected.indices)
        actual, expected = actual.values, expected.values
    if expected is not None:
        assert (actual.dtype, actual.shape) == (dtype.as_numpy_dtype, expected.shape)
        assert_allclose(actual.astype(np.float64), expected, TOLERANCE[dtype], TOLERANCE[dtype])


@pytest.mark.parametrize("reduction", ["MEAN", "SUM", "ROW_MEAN"])
@pytest.mark.parametrize("seed", range(2))
def test_windows_match_numpy(instruction_set, reduction, seed):
    rng = np.random.default_rng(seed)
    per_row = reduction == "ROW_MEAN"
    specs = [(shape, dtype) for shape in SHAPES[per_row:] for dtype in FLOATS]
    shapes, dtypes = map(list, zip(*specs, strict=True))
    accumulator = Accumulator(shapes, dtypes, reduction=reduction)
    for _ in range(5):
        batches = []
        for count in range(1, rng.integers(2, 6)):
            kind = "sparse" if per_row else "any"
            gradients = [reference.random_gradient(rng, *spec, kind) for spec in specs]
            weight = float(rng.choice([0, 0.25, 1, 3]))
            batches.append((gradients, weight))
            applied = accumulator.apply(gradients, weight=weight, measure=True)
            assert applied.accepted and applied.count == count
            assert applied.total_weight == sum(w for _, w in batches)
            norm = reference.squared_norm(gradients, shapes) if weight else 0
            assert_allclose(applied.squared_norm, norm, rtol=1e-6)
        taken = accumulator.take()
        assert (taken.count, taken.total_weight) == (applied.count, applied.total_weight)
        expected = reference.window(batches, shapes, reduction)
        for result in zip(unpack(taken), expected, dtypes, strict=True):
            assert_matches(*result)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_every_half_precision_value_comes_back(instruction_set, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype)
    accumulator = Accumulator([None], dtype)
    accumulator.apply([values])
    expected = values.astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected[np.abs(expected) < np.finfo(np.float32).tiny] = 0
    assert_array_equal(accumulator.take().values[0].numpy().astype(np.float32), expected)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_results_round_to_nearest_even(instruction_set, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype).astype(np.float32)
    every = every[np.isfinite(every)]
    every = every[(np.abs(every) > 1e-30) & (np.abs(every) < 1e30)]
    for weight in [0.5, 1.5, 1.2345]:
        accumulator = Accumulator([None], dtype, reduction="SUM")
        accumulator.apply([every.astype(dtype.as_numpy_dtype)], weight=weight)
        with np.errstate(over="ignore"):
            expected = (every * np.float32(weight)).astype(dtype.as_numpy_dtype)
        assert accumulator.take().values[0].numpy().tobytes() == expected.tobytes()


def test_float16_is_summed_in_float32():
    accumulator = Accumulator([[]], tf.float16)
    for _ in range(256):
        accumulator.apply([np.float16(300)])
    assert accumulator.take(256).values[0] == 300


def test_weight_zero_adds_nothing_even_nan():
    accumulator = Accumulator([[2], [3, 1]])
    poison = [[np.nan, np.inf], Rows([[np.nan]], [1])]
    accumulator.apply([[5.0, 6.0], None])
    accumulator.take()
    accumulator.apply(poison, weight=0.0)
    dense, sparse = unpack(accumulator.take())
    assert dense.tolist() == [0, 0] and sparse.values.shape == (0, 1)

    accumulator.apply([[1.0, 2.0], Rows([[3.0]], [1])])
    accumulator.apply(poison, weight=0.0)
    dense, sparse = unpack(accumulator.take(2))
    assert dense.tolist() == [1, 2] and sparse.values.tolist() == [[3]]


def test_scale_multiplies_the_gradient_and_not_the_weight():
    accumulator = Accumulator([[]])
    applied = accumulator.apply([8.0], weight=2.0, scale=0.25)
    assert (applied.total_weight, applied.squared_norm) == (2, 0)
    assert accumulator.take().values[0] == 2


def test_a_take_converts_to_the_kinds_asked_for():
    accumulator = Accumulator([[3, 1]] * 5)
    accumulator.apply([Rows([[4.0]], [2]), [[1.0], [2.0], [3.0]], None, None, None])
    taken = accumulator.take(kinds=[DENSE, SPARSE, DENSE, SPARSE, NONE])
    values = [value.numpy().tolist() for value in taken.values]
    assert values == [[[0], [0], [4]], [[1], [2], [3]], [[0], [0], [0]], [], []]
    assert_array_equal(taken.rows, [0, 1, 2])
    assert_array_equal(taken.row_counts, [0, 3, 0, 0, 0])
    assert_array_equal(taken.held_kinds, [SPARSE, DENSE, NONE, NONE, NONE])


def test_row_means_can_be_taken_dense():
    accumulator = Accumulator([[3]], reduction="ROW_MEAN")
    accumulator.apply([Rows([2.0, 4.0], [2, 0])])
    accumulator.apply([Rows([6.0], [2])])
    assert_array_equal(accumulator.take(kinds=[DENSE]).values[0], [4, 0, 4])


@pytest.mark.parametrize("shape", [None, [None, 1], [2**62, 1]])
def test_rows_cost_nothing_for_the_size_of_their_table(shape):
    accumulator = Accumulator([shape], reduction="SUM")
    accumulator.apply([Rows([[1.0], [2.0], [3.0], [4.0]], [2**61, 2**33, 5, 2**61])])
    (rows,) = unpack(accumulator.take())
    assert rows.indices.tolist() == [5, 2**33, 2**61]
    assert rows.values.tolist() == [[3], [2], [5]]


@pytest.mark.parametrize("count", [1, 3, 5000, 70_000])
@pytest.mark.parametrize("spread", ["crowded", "even", "skewed", "strided"])
def test_many_rows_come_out_sorted_with_their_own_sums(spread, count):
    random = np.random.default_rng(0)
    rows = {
        "crowded": random.integers(0, count, 2 * count),
        "even": random.integers(0, 2**63 - 1, 2 * count),
        "skewed": (2 ** random.uniform(0, 62, 2 * count)).astype(np.int64),
        "strided": random.integers(0, count, 2 * count) << 40,
    }[spread]
    values = random.integers(1, 100, len(rows)).astype(np.float32)
    accumulator = Accumulator([[None]], reduction="SUM")
    for part in np.array_split(np.arange(len(rows)), 3):
        accumulator.apply([Rows(values[part], rows[part])])
    (taken,) = unpack(accumulator.take())
    distinct, places = np.unique(rows, return_inverse=True)
    assert_array_equal(taken.indices, distinct)
    assert_array_equal(taken.values, np.bincount(places, values))


def test_an_unknown_shape_holds_for_one_window():
    accumulator = Accumulator([[None]])
    for size in [2, 5, 1]:
        accumulator.apply([tf.ones([size])])
        with accumulator.refuses(rf"shape \[7\], but the accumulator expects \[{size}\]"):
            accumulator.apply([tf.ones([7])])
        assert accumulator.take().values[0].shape == [size]


def test_inputs_and_earlier_results_never_change():
    accumulator = Accumulator([[2], [4, 1]])
    first = [tf.constant([1.0, 2.0]), Rows(tf.constant([[3.0]]), [1])]
    results = []
    for value in [3.0, 5.0, 7.0]:
        accumulator.apply(first)
        accumulator.apply([[value, 0.0], Rows([[value]], [1])])
        results.append(accumulator.take().values)
    assert [(a.numpy().tolist(), b.numpy().item()) for a, b in results] == [
        ([2, 1], 3),
        ([3, 1], 4),
        ([4, 1], 5),
    ]
    assert first[0].numpy().tolist() == [1, 2] and first[1].values == 3


def test_a_result_can_be_the_next_gradient():
    accumulator = Accumulator([[2]], reduction="SUM")
    gradient = tf.constant([1.0, 2.0])
    for _ in range(3):
        accumulator.apply([gradient])
        accumulator.apply([gradient])
        (gradient,) = accumulator.take().values
    assert_array_equal(gradient, [8, 16])


def test_inputs_need_no_alignment(instruction_set):
    values = tf.range(101, dtype=tf.float32)
    accumulator = Accumulator([[100]])
    accumulator.apply([tf.raw_ops.Slice(input=values, begin=[1], size=[100])])
    assert_array_equal(accumulator.take(kinds=[AS_HELD]).values[0], np.arange(1, 101))


def test_ops_keep_their_order_in_a_function():
    accumulator = Accumulator([[]])

    @tf.function
    def window():
        for i in tf.range(4.0):
            accumulator.apply([i])
        return accumulator.take(4, timeout=0.0).values[0]

    assert [window().numpy(), window().numpy()] == [1.5, 1.5]
