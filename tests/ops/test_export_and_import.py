import numpy as np
import pytest
import tensorflow as tf

from tests.ops import reference
from tests.ops.harness import FLOATS, Accumulator, Rows


def begun():
    accumulator = Accumulator([[2], [None, 2], None], [tf.float16, tf.float64, tf.float32])
    accumulator.call("SetGlobalStep", new_global_step=7)
    gradients = [np.float16([1, 2]), Rows(np.float64([[3, 4], [5, 6]]), [9, 1]), None]
    accumulator.apply(gradients, weight=2.0)
    accumulator.apply(gradients, local_step=0)
    return accumulator


def test_the_stored_format():
    assert {name: value.tolist() for name, value in begun().export().items()} == {
        "format_version": 1,
        "count": 1,
        "dropped": 1,
        "global_step": 7,
        "total_weight": 2,
        "dtypes": [0, 3, 2],
        "ranks": [1, 2, -1],
        "dims": [2, -1, 2],
        "kinds": [1, 2, 0],
        "row_counts": [0, 2, 0],
        "rows": [9, 1],
        "row_weights": [],
        "sums32": [2, 4],
        "sums64": [6, 8, 10, 12],
    }


@pytest.mark.parametrize("reduction", ["MEAN", "SUM", "ROW_MEAN"])
@pytest.mark.parametrize("stop", range(4))
def test_a_window_resumes_bit_for_bit(reduction, stop):
    rng = np.random.default_rng(stop)
    specs = [(shape, dtype) for shape in [(0,), (3, 0), (5,), (30, 3)] for dtype in FLOATS]
    shapes, dtypes = map(list, zip(*specs, strict=True))
    original, resumed = (Accumulator(shapes, dtypes, reduction=reduction) for _ in range(2))

    def feed(*accumulators):
        kind = "sparse" if reduction == "ROW_MEAN" else "any"
        gradients = [reference.random_gradient(rng, *spec, kind) for spec in specs]
        weight = rng.uniform(0.5, 2)
        for accumulator in accumulators:
            accumulator.apply(gradients, weight=weight)

    feed(resumed)
    for _ in range(stop):
        feed(original)
    resumed.call("Import", **original.export())
    feed(original, resumed)
    assert resumed.fingerprint() == original.fingerprint()
    for a, b in zip(*(tf.nest.flatten(x.take()) for x in (original, resumed)), strict=True):
        assert a.numpy().tobytes() == b.numpy().tobytes()


def test_stored_tensors_are_copies():
    accumulator = Accumulator([[1]])
    accumulator.apply([[1.0]])
    stored = accumulator.call("Export")
    accumulator.apply([[1.0]])
    accumulator.call("Import", **stored._asdict())
    accumulator.apply([[4.0]])
    assert stored.sums32 == 1 and accumulator.take().values[0] == 2.5


@pytest.mark.parametrize(
    "damage, message",
    [
        (dict(format_version=2), "format version 2, but this release reads up to 1"),
        (dict(format_version=0), "format_version must be at least 1, but is 0"),
        (dict(count=-1), "count and dropped must not be negative, but are -1 and 1"),
        (dict(dropped=-1), "count and dropped must not be negative, but are 1 and -1"),
        *[
            (dict(total_weight=weight), "total_weight must be 0, or a positive float32")
            for weight in (-1.0, np.nan, np.inf, 1e300, 1e-300)
        ],
        (dict(count=0), "total_weight must be 0.*but is 2 with count 0"),
        (dict(count=0, total_weight=0.0), "tensor 0 cannot have kind 1 .* of count 0"),
        (dict(ranks=[1, 2]), "must have one length, but have 3, 2, 3 and 3"),
        (dict(kinds=[]), "must have one length, but have 3, 3, 0 and 3"),
        (dict(row_counts=[0]), "must have one length, but have 3, 3, 3 and 1"),
        (dict(dtypes=[0], ranks=[1], kinds=[1], row_counts=[0]), "has 1 tensors, but .* holds 3"),
        (dict(dtypes=[0, 3, 4]), "dtypes must be from 0 to 3.*tensor 2 has 4 and -1"),
        (dict(dtypes=[0, 3, 1]), "Tensor 2 was stored as bfloat16, but .* holds float32"),
        (dict(ranks=[1, 2, -2]), "ranks from -1 to 254"),
        (dict(ranks=[1, 2, 255]), "ranks from -1 to 254"),
        (dict(ranks=[-1, 2, -1]), "tensor 0 cannot have kind 1 .* shape <unknown>"),
        (dict(dims=[2, -1]), "dims is too short"),
        (dict(dims=[2, -1, 2, 1]), "dims is too long by 1"),
        (dict(dims=[3, -1, 2]), r"stored with shape \[3\], but the accumulator expects \[2\]"),
        (dict(dims=[2, -2, 2]), "dims must be -1 or more"),
        (dict(dims=[2, 9, 2]), "row 9 of tensor 1 is repeated or out of range"),
        (dict(kinds=[1, 2, 3]), "tensor 2 cannot have kind 3"),
        (dict(kinds=[2**32 + 1, 2, 0]), "tensor 0 cannot have kind 4294967297"),
        (dict(kinds=[1, 1, 0]), "tensor 1 cannot have kind 1 with 2 rows"),
        (dict(row_counts=[0, -1, 0]), "tensor 1 cannot have kind 2 with -1 rows"),
        (dict(row_counts=[0, 2**62, 0]), "rows is too short"),
        (dict(rows=[9, 1, 2]), "rows is too long"),
        (dict(rows=[9, 9]), "row 9 of tensor 1 is repeated"),
        (dict(rows=[9, -1]), "row -1 of tensor 1 is repeated or out of range"),
        (dict(row_weights=[1.0]), "row_weights must have 0 or 2 entries"),
        (dict(row_weights=[1.0, 0.0]), "row_weights must be positive"),
        (dict(sums32=[1.0]), "sums32 is too short"),
        (dict(sums64=[1.0] * 5), "sums64 is too long"),
        (dict(ranks=[1, 2, 2], dims=[2, -1, 2, 2**32, 2**32], kinds=[1, 2, 1]), "sums32 is too sh"),
    ],
)
def test_damaged_state_is_refused(damage, message):
    accumulator = begun()
    stored = accumulator.export()
    accumulator.apply([np.float16([1, 1]), None, 1.0])
    with accumulator.refuses(f"{message}.*The live window is unchanged"):
        accumulator.call("Import", **{**stored, **damage})


def test_every_field_needs_its_rank():
    accumulator = begun()
    stored = accumulator.export()
    for name, value in stored.items():
        with accumulator.refuses(f"{name} must be a (scalar|vector), but has shape"):
            accumulator.call("Import", **{**stored, name: np.expand_dims(value, 0)})


@pytest.mark.parametrize(
    "gradient, message",
    [([1.0], "in a ROW_MEAN window"), (Rows([1.0], [0]), "row_weights, which ROW_MEAN needs")],
)
def test_row_mean_needs_row_weights(gradient, message):
    plain, per_row = Accumulator([[1]]), Accumulator([[1]], reduction="ROW_MEAN")
    plain.apply([gradient])
    with per_row.refuses(message):
        per_row.call("Import", **plain.export())


def test_a_stored_shape_that_no_tensor_can_have():
    accumulator = Accumulator([None])
    stored = dict(count=1, ranks=[3], dims=[2**62, 2**62, 0], kinds=[1])
    accumulator.call("Import", **{**accumulator.export(), **stored})
    with accumulator.refuses("which no tensor can have", tf.errors.ResourceExhaustedError):
        accumulator.take()
