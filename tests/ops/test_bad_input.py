"""Each refusal names its cause and leaves the window as it was."""

import numpy as np
import pytest
import tensorflow as tf

from tests.ops.harness import DENSE, NONE, SPARSE, Accumulator, Rows

GOOD = [[1.0, 2.0], Rows([[1.0, 2.0]], [3]), [[1.0, 2.0]] * 4]


@pytest.fixture(params=["empty", "begun"])
def accumulator(request):
    accumulator = Accumulator([[2], [4, 2], [4, 2]], labels=["bias", "table", "kernel"])
    if request.param == "begun":
        accumulator.apply(GOOD)
    return accumulator


@pytest.fixture(params=["apply", "add in update", "update"])
def feed(request, accumulator):
    """Each way to hand in a micro-batch."""
    variables = [tf.Variable(tf.zeros(shape)) for shape in ([2], [4, 2], [4, 2])]
    steps = 1 if request.param == "update" else 9
    if request.param == "apply":
        yield accumulator.apply
    else:
        yield lambda gradients, **kw: accumulator.update(gradients, variables, steps=steps, **kw)
    assert not any(variable.numpy().any() for variable in variables)


ROW = [[1.0, 2.0]]


@pytest.mark.parametrize(
    "last, message",
    [
        (np.ones((4, 2)), "has dtype float64, but the accumulator holds float32"),
        (Rows(np.ones((1, 2), np.float16), [0]), "has dtype float16"),
        (tf.ones([2, 4]), r"has shape \[2, 4\], but the accumulator expects \[4, 2\]"),
        (tf.ones([8]), r"has shape \[8\]"),
        (1.0, r"has shape \[\]"),
        (tf.ones([0, 2]), r"has shape \[0, 2\]"),
        (Rows(ROW, [-1]), r"has indices\[0\] = -1, but rows must be in \[0, 4\)"),
        (Rows(ROW * 2, np.int32([0, 4])), r"has indices\[1\] = 4"),
        (Rows(ROW, [2**32]), r"has indices\[0\] = 4294967296"),
        (Rows(ROW, [0, 1]), r"has 2 indices, but its values have shape \[1, 2\]"),
        (Rows(ROW, []), "has 0 indices"),
        (Rows(1.0, [0]), r"has 1 indices, but its values have shape \[\]"),
        (Rows([[1.0]], [0]), r"has values of shape \[1, 1\], which are not rows of a \[4, 2\]"),
        (Rows([1.0], [0]), r"has values of shape \[1\]"),
    ],
)
def test_a_bad_last_gradient(accumulator, feed, last, message):
    with accumulator.refuses(rf"Gradient 2 \(kernel\) {message}.*Nothing was accumulated"):
        feed([*GOOD[:2], last])


@pytest.mark.parametrize(
    "arguments, message",
    [
        *[
            (dict(weight=weight), "weight must be finite and not negative")
            for weight in (-1.0, np.nan, np.inf, -np.inf, 1e-40, 1e40)
        ],
        *[
            (dict(scale=scale), r"weight \* scale must be from")
            for scale in (0.0, -1e-40, np.nan, np.inf, -np.inf)
        ],
        (dict(weight=[1.0]), r"weight must be a scalar, but has shape \[1\]"),
        (dict(scale=[]), r"scale must be a scalar, but has shape \[0\]"),
        (dict(kinds=[1, 2, 3]), "kinds must be from 0 to 2, but one is 3"),
        (dict(kinds=[1, 2, -1]), "kinds must be from 0 to 2, but one is -1"),
        (dict(kinds=[1, 2, 0]), "kinds calls for 2 values.*but got 3, 1 and 0"),
        (dict(kinds=[1, 2, 2]), "3 values, 2 indices.*but got 3, 1 and 0"),
        (dict(kinds=[1, 2, 1, 0]), "Got 4 gradients, but the accumulator holds 3"),
        (dict(kinds=[], values=[], indices=[]), "Got 0 gradients"),
        (dict(values=[GOOD[0], ROW, "text"]), r"values\[2\] must be float16.*but is string"),
        (dict(values=[[1, 2], ROW, ROW]), r"values\[0\] must be float16.*but is int32"),
        (dict(indices=[3]), r"indices\[0\] must be a vector, but has shape \[\]"),
        (dict(indices=[[[3]]]), r"indices\[0\] must be a vector, but has shape \[1,1\]"),
        (dict(indices=[[3.0]]), "Tindices.*float"),
        (dict(dense_shapes=[[4, 2]] * 2), "0 or 1 dense_shapes, but got 3, 1 and 2"),
        (dict(dense_shapes=[4]), r"dense_shapes\[0\] must be a vector"),
        *[
            (dict(dense_shapes=[np.int64(shape)]), r"Gradient 1 \(table\) has dense_shape")
            for shape in ([], [4], [5, 2], [4, 3], [-2, 2], [4, 2, 1])
        ],
    ],
)
def test_a_bad_micro_batch(accumulator, feed, arguments, message):
    with accumulator.refuses(message):
        feed(GOOD, **arguments)


@pytest.mark.parametrize("value", [[], [1], [1, 2], [[1]]])
@pytest.mark.parametrize(
    "name, call",
    [
        ("new_global_step", lambda a, v: a.call("SetGlobalStep", new_global_step=v)),
        ("local_step", lambda a, v: a.apply(GOOD, local_step=v)),
        ("num_required", lambda a, v: a.take(v)),
        ("timeout", lambda a, v: a.take(timeout=v)),
        ("local_step", lambda a, v: a.call("Admit", local_step=v, gradient_id=0, capacity=1)),
        ("gradient_id", lambda a, v: a.call("Admit", local_step=0, gradient_id=v, capacity=1)),
        ("capacity", lambda a, v: a.call("Admit", local_step=0, gradient_id=0, capacity=v)),
    ],
)
def test_a_scalar_that_is_not_one(accumulator, name, call, value):
    with accumulator.refuses(f"{name} must be a scalar, but has shape"):
        call(accumulator, value)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(num_required=0), "num_required must be at least 1, but is 0"),
        (dict(num_required=-1), "num_required must be at least 1, but is -1"),
        (dict(timeout=-1.0), "timeout must be 0 or more seconds, but is -1"),
        (dict(timeout=np.nan), "timeout must be 0 or more seconds, but is nan"),
        (dict(kinds=[1]), "kinds has 1 entries, but the accumulator holds 3"),
        (dict(kinds=[1, 1, 4]), "kinds must be from 0 to 3, but one is 4"),
        (dict(dtypes=[tf.float32]), "dtypes has 1 entries, but the accumulator holds 3"),
        (dict(dtypes=[tf.float32, tf.float32, tf.string]), r"dtypes\[2\] is string, but.*float32"),
    ],
)
def test_a_bad_take(accumulator, arguments, message):
    with accumulator.refuses(message):
        accumulator.take(**arguments)


@pytest.mark.parametrize(
    "shape, gradient, kind, message",
    [
        ([], 1.0, NONE, "The window holds gradient 1, but this take was traced when"),
        ([], 1.0, SPARSE, r"cannot be taken as rows, because its shape is \[\]"),
        (None, None, DENSE, "cannot be taken as a tensor, because its shape is <unknown>"),
        ([None], Rows([1.0], [0]), DENSE, r"as a tensor, because its shape is \[\?\]"),
        ([2, None], None, SPARSE, r"as rows, because its shape is \[2, \?\]"),
    ],
)
def test_a_take_of_an_impossible_kind(shape, gradient, kind, message):
    accumulator = Accumulator([[], shape])
    accumulator.apply([4.0, gradient], weight=2.0)
    with accumulator.refuses(f"{message}.*Nothing was taken", tf.errors.FailedPreconditionError):
        accumulator.take(kinds=[DENSE, kind])


@pytest.mark.parametrize("rows", [2**46, 2**50, 2**62])
@pytest.mark.parametrize("gradient", [None, Rows([[1.0]], [0])])
def test_a_result_too_large_to_allocate(rows, gradient):
    accumulator = Accumulator([[], [rows, 1]])
    accumulator.apply([4.0, gradient], weight=2.0)
    with accumulator.refuses(f"Cannot allocate {rows} float32", tf.errors.ResourceExhaustedError):
        accumulator.take(kinds=[DENSE, DENSE])


@pytest.mark.parametrize("rows", [2**46, 2**62])
def test_too_many_empty_rows_to_list(rows):
    accumulator = Accumulator([None])
    accumulator.apply([tf.zeros([rows, 0])])
    with accumulator.refuses("Out of host memory", tf.errors.ResourceExhaustedError):
        accumulator.take(kinds=[SPARSE])


def test_rows_are_checked_against_whatever_is_known_of_the_table():
    accumulator = Accumulator([None])
    with accumulator.refuses(r"indices\[0\] = -1"):
        accumulator.apply([Rows([1.0], [-1])])
    with accumulator.refuses(r"indices\[0\] = 5, but rows must be in \[0, 5\)"):
        accumulator.apply([Rows([1.0], [5], [5])])
    accumulator.apply([Rows([1.0], [5])])
    with accumulator.refuses(r"has shape \[5\], but the window already holds row 5"):
        accumulator.apply([tf.ones([5])])
    accumulator.apply([tf.ones([6])])
    with accumulator.refuses(r"rows must be in \[0, 6\)"):
        accumulator.apply([Rows([1.0], [6])])


def test_row_mean_takes_no_dense_gradient():
    accumulator = Accumulator([[1]], reduction="ROW_MEAN")
    with accumulator.refuses("is dense, but ROW_MEAN takes only sparse"):
        accumulator.apply([[1.0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda a, h: a.apply(GOOD, handle=h),
        lambda a, h: a.update(GOOD, [], handle=h),
        lambda a, h: a.take(handle=h),
        lambda a, h: a.call("SetGlobalStep", handle=h, new_global_step=1),
        lambda a, h: a.call("Admit", handle=h, local_step=0, gradient_id=0, capacity=1),
        lambda a, h: a.call("Import", handle=h, **a.export()),
        *[
            lambda a, h, op=op: a.call(op, handle=h)
            for op in ("NumAccumulated", "Counters", "Close", "Export")
        ],
    ],
)
def test_a_bad_handle(accumulator, call):
    stock = tf.raw_ops.ResourceConditionalAccumulator(dtype=tf.float32, shape=[])
    for handle in [tf.Variable(1.0).handle, stock]:
        with accumulator.refuses("handle must refer to a tf_accum accumulator, but refers to"):
            call(accumulator, handle)
    pair = tf.stack([accumulator.handle] * 2)
    for handle in [pair, pair[:0]]:
        with accumulator.refuses("handle must be a scalar, but has shape|Empty resource handle"):
            call(accumulator, handle)
