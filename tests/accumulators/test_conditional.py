"""Graph code written for the stock classes, run on both them and ours."""

import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import slices

v1 = tf.compat.v1
Invalid = tf.errors.InvalidArgumentError


@pytest.fixture(params=[v1, tf_accum], ids=["stock", "ours"])
def library(request):
    return request.param


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as opened:
        yield opened


@pytest.mark.parametrize("name", ["ConditionalAccumulator", "SparseConditionalAccumulator"])
def test_positional_arguments_match(name):
    stock, ours = getattr(v1, name), getattr(tf_accum, name)
    for member, value in inspect.getmembers(stock):
        if member == "__init__" or not member.startswith("_"):
            assert hasattr(ours, member)
            if inspect.isfunction(value):
                found = inspect.getfullargspec(inspect.unwrap(getattr(ours, member))).args
                assert found == inspect.getfullargspec(value).args


@pytest.mark.parametrize(("reduction", "expected"), [("MEAN", [2, 3]), ("SUM", [4, 6])])
def test_dense(library, session, reduction, expected):
    with tf.name_scope("scope"):
        accumulator = library.ConditionalAccumulator(tf.float32, [2], None, "Q", reduction)
    assert (accumulator.name, accumulator.dtype) == ("Q", tf.float32)
    assert accumulator.accumulator_ref.op.name == "scope/Q"
    grad = v1.placeholder(tf.float32)
    apply, take = accumulator.apply_grad(grad, 0), accumulator.take_grad(2, name="taken")
    assert isinstance(apply, tf.Operation)
    assert (take.shape, take.name) == ([2], "taken:0")
    apply.run({grad: [1, 2]})
    apply.run({grad: [3, 4]})
    assert accumulator.num_accumulated().eval() == 2
    assert accumulator.num_accumulated().dtype == tf.int32
    assert take.eval().tolist() == expected
    apply.run({grad: [3, 4]})
    assert accumulator.num_accumulated().eval() == 0
    accumulator.set_global_step(0).run()
    apply.run({grad: [3, 4]})
    assert accumulator.num_accumulated().eval() == 1


def test_partial_shapes_are_fixed_by_each_window(library, session):
    accumulator = library.ConditionalAccumulator(tf.float32, [None, 2])
    grad = v1.placeholder(tf.float32)
    apply = accumulator.apply_grad(grad, 9)
    with pytest.raises(ValueError, match="incompatible"):
        accumulator.apply_grad([[1.0]])
    for rows in (1, 3):
        apply.run({grad: np.ones([rows, 2])})
        with pytest.raises(Invalid):
            apply.run({grad: np.ones([2, 2])})
        assert accumulator.take_grad(1).eval().shape == (rows, 2)


def test_errors_come_at_the_same_moment(library, session):
    with pytest.raises(ValueError):
        library.ConditionalAccumulator(tf.float32, reduction_type="MAX")
    whole_numbers = library.ConditionalAccumulator(tf.int32).num_accumulated()
    accumulator = library.ConditionalAccumulator(tf.float32)
    with pytest.raises(ValueError):
        accumulator.apply_grad(tf.constant(1.0, tf.float64))
    for op in (whole_numbers, accumulator.take_grad(-1)):
        with pytest.raises(Invalid):
            op.eval()


def test_only_a_shared_name_shares(library, session):
    shared = [library.ConditionalAccumulator(tf.float32, shared_name="s") for _ in range(2)]
    apart = [library.ConditionalAccumulator(tf.float32, name="same") for _ in range(2)]
    session.run([shared[0].apply_grad(1.0), apart[0].apply_grad(1.0)])
    assert session.run([a.num_accumulated() for a in shared + apart]) == [1, 1, 1, 0]


def test_a_take_waits_for_other_threads(library, session):
    accumulator = library.ConditionalAccumulator(tf.float32)
    applies = [accumulator.apply_grad(float(value), 0) for value in range(8)]
    with ThreadPoolExecutor(9) as pool:
        taken = pool.submit(session.run, accumulator.take_grad(8))
        list(pool.map(session.run, applies))
        assert taken.result() == 3.5


def test_closing_the_session_cancels_a_take(library, session):
    take = library.ConditionalAccumulator(tf.float32).take_grad(1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(session.run, take)
        time.sleep(0.5)
        session.close()
        with pytest.raises(tf.errors.CancelledError):
            waiting.result()


@pytest.mark.parametrize("shape", [None, (), [5, 2], [None, 2]])
@pytest.mark.parametrize(("reduction", "expected"), [("MEAN", [1, 4, 2]), ("SUM", [1, 8, 2])])
def test_sparse(library, session, shape, reduction, expected):
    accumulator = library.SparseConditionalAccumulator(tf.float32, shape, reduction_type=reduction)
    accumulator.apply_grad([0, 2], [[1.0, 1.0], [3.0, 3.0]]).run()
    accumulator.apply_indexed_slices_grad(slices([2, 4], [[5, 5], [2, 2]])).run()
    taken = session.run(accumulator.take_grad(2))
    assert taken.indices.tolist() == [0, 2, 4]
    assert taken.values[:, 0].tolist() == expected
    assert taken.shape.tolist() == [5 if shape == [5, 2] else -1, 2]


@pytest.mark.parametrize("shape", [[], [3], [3, None], [3, 2, None], [None, 2, 4]])
@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
def test_a_sparse_shape_is_a_prefix(library, session, shape, reduction):
    accumulator = library.SparseConditionalAccumulator(tf.float32, shape, reduction_type=reduction)
    given = [3, 2, 4, 5][: len(shape)]
    values, fed = np.arange(40, dtype="float32").reshape([1, 2, 4, 5]), v1.placeholder(tf.float32)
    apply = accumulator.apply_grad([1], fed, tf.constant(given, tf.int64), local_step=9)
    take = accumulator.take_grad(1)
    for own in values, values[..., 0]:  # Each window has a rank of its own.
        session.run(apply, {fed: own})
        with pytest.raises(Invalid):
            session.run(apply, {fed: own[..., None]})
        taken = session.run(take)
        assert taken.values.tolist() == own.tolist()
        assert taken.shape.tolist()[1:] == list(own.shape[1:])


@pytest.mark.parametrize(
    ("row", "values", "given"),
    [(1, [1], None), (1, [1, 3, 4], None), (3, [1, 2, 4], None), (1, [1, 2, 4], [4, 2, 4])],
)
def test_a_gradient_must_begin_as_the_sparse_shape_does(library, session, row, values, given):
    accumulator = library.SparseConditionalAccumulator(tf.float32, [3, 2])
    with pytest.raises(Invalid):
        accumulator.apply_grad([row], tf.ones(values), given).run()


def test_a_window_of_a_higher_rank_is_restored(tmp_path):
    saved, restored = (
        tf_accum.SparseConditionalAccumulator(tf.float32, [3], reduction_type="SUM") for _ in "ab"
    )
    saved.apply_grad([1], [[2.0, 3.0]])
    tf.train.Checkpoint(a=restored).read(tf.train.Checkpoint(a=saved).write(str(tmp_path / "c")))
    assert restored.take_grad(1).values.numpy().tolist() == [[2, 3]]


def test_a_graph_knows_the_shape_of_a_take_and_then_holds_gradients_to_it(session):
    accumulator = tf_accum.SparseConditionalAccumulator(tf.float32, [3, 2])
    assert accumulator.take_grad(1).values.shape.as_list() == [None, 2]
    with pytest.raises(ValueError, match="already takes gradients of rank 2"):
        accumulator.apply_grad([1], tf.ones([1, 2, 4]))
    fed = v1.placeholder(tf.float32)
    with pytest.raises(Invalid):
        session.run(accumulator.apply_grad([1], fed), {fed: np.ones([1, 2, 4])})
    assert session.run(accumulator.num_accumulated()) == 0


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_both_work_outside_a_session_and_an_omitted_step_is_fresh(wrap):
    dense = tf_accum.ConditionalAccumulator(tf.float32)
    sparse = tf_accum.SparseConditionalAccumulator(tf.float32, [9, 1])

    @wrap
    def run():
        for value, weight in ((1.0, 1), (5.0, 3)):
            dense.apply_grad(value, weight=weight)
            sparse.apply_grad([7, 2, 7], [[value]] * 3, weight=weight)
        return dense.take_grad(2), sparse.take_indexed_slices_grad(2)

    for _ in range(2):
        mean, rows = run()
        assert (float(mean), rows.indices.numpy().tolist()) == (4, [2, 7])
        assert rows.values.numpy().tolist() == [[4], [8]]
    assert int(dense.global_step()) == 2


def test_eager_accumulators_share_only_by_name():
    first, second = (tf_accum.ConditionalAccumulator(tf.float32) for _ in range(2))
    first.apply_grad(1.0)
    tf_accum.ConditionalAccumulator(tf.float32, shared_name="eager").apply_grad(1.0)
    again = tf_accum.ConditionalAccumulator(tf.float32, shared_name="eager")
    assert (int(second.num_accumulated()), int(again.num_accumulated())) == (0, 1)


def test_the_reference_serves_raw_ops():
    accumulator = tf_accum.ConditionalAccumulator(tf.float32, [])
    accumulator.apply_grad(1.0)
    assert tf_accum.raw_ops.AccumulatorNumAccumulated(handle=accumulator.accumulator_ref) == 1
    portable = tf_accum.ConditionalAccumulator(tf.float32, [], component="PortableAccumulator")
    with pytest.raises(tf.errors.UnimplementedError, match="accumulator_ref"):
        _ = portable.accumulator_ref


def test_a_dense_gradient_is_not_taken_for_slices():
    accumulator = tf_accum.SparseConditionalAccumulator(tf.float32, [2])
    with pytest.raises(TypeError, match=r"must be a tf\.IndexedSlices"):
        accumulator.apply_indexed_slices_grad(tf.ones([2]))


@pytest.mark.parametrize(
    ("declared", "taken"), [([None, 2], [-1, 2, 5]), ([4, None], [4, 2, 5]), (None, [-1, 2, 5])]
)
def test_partly_known_shapes_where_sizes_are_v1_dimensions(declared, taken, request):
    v1.disable_v2_tensorshape()
    request.addfinalizer(v1.enable_v2_tensorshape)
    values = np.ones([1, 2, 5], "float32")
    with tf.Graph().as_default(), v1.Session() as session:
        sparse = tf_accum.SparseConditionalAccumulator(tf.float32, declared)
        longer = sparse.apply_grad([1], values)
        exact = tf_accum.SparseConditionalAccumulator(tf.float32, declared and [*declared, None])
        dense = tf_accum.ConditionalAccumulator(tf.float32, [None, 2, None])
        session.run([longer, exact.apply_grad([1], values), dense.apply_grad(values)])
        for each in (sparse, exact):
            assert session.run(each.take_grad(1)).shape.tolist() == taken
        assert session.run(dense.take_grad(1)).shape == values.shape
    portable = tf_accum.GradientAccumulator([tf.Variable([0.0])], component="PortableAccumulator")
    portable.apply_grads([tf.IndexedSlices(tf.ones([1]), tf.constant([0]))])
    assert portable.take_grads()[0].values == 1
