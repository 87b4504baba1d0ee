import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops import reference
from tests.ops.harness import ADDED, SKIPPED, SLOTS_PER_VARIABLE, UPDATED, Accumulator, Rows

# The long ones span several tasks, which then start in the middle of a row.
TENSORS = [
    ((), "dense"),
    ((0, 2), "any"),
    ((2, 0), "any"),
    ((5,), "none"),
    ((7, 3), "any"),
    ((7, 3), "any"),
    ((40, 3), "sparse"),
    ((40, 3), "sparse"),
    ((70, 1003), "sparse"),
    ((70, 1003), "sparse"),
    ((70_001,), "dense"),
]


def hyperparameters(beta_1=0.9, beta_2=0.99, epsilon=1e-3, weight_decay=0.0, limit=0.0):
    return [beta_1, beta_2, epsilon, weight_decay, limit]


def check_against_numpy(rule, dtype, *, clip="none", limit=1.0, reduction="MEAN", measure=False):
    rng = np.random.default_rng(0)
    shapes = [shape for shape, _ in TENSORS]
    decay = [i % 2 == 1 for i in range(len(shapes))]
    per = SLOTS_PER_VARIABLE[rule]
    variables = [tf.Variable(rng.normal(size=shape), dtype=dtype) for shape in shapes]
    slots = [tf.Variable(tf.zeros(shape, dtype)) for shape in shapes * per]
    expected = [(v.numpy().astype(np.float64), [np.zeros(v.shape)] * per) for v in variables]
    accumulator = Accumulator(shapes, dtype, reduction=reduction)
    for iteration, weights in enumerate([[2.0], [1.0, 0.5, 3.0], [2.0, 0.0], [1.0, 1.0]]):
        batches = [
            ([reference.random_gradient(rng, shape, dtype, kind) for shape, kind in TENSORS], w)
            for w in weights
        ]
        results = [
            accumulator.update(
                gradients,
                variables,
                slots,
                weight=weight,
                steps=len(weights),
                iteration=iteration,
                learning_rate=0.05,
                loss_scale=4.0,
                hyperparameters=hyperparameters(weight_decay=0.1, limit=limit),
                rule=rule,
                decay=decay,
                clip=clip,
                measure=measure,
            )
            for gradients, weight in batches
        ]
        assert [r.outcome for r in results] == [ADDED] * (len(weights) - 1) + [UPDATED]
        assert (results[-1].count, results[-1].total_weight) == (len(weights), sum(weights))
        window = reference.window(batches, shapes, reduction)
        norm = np.sqrt(reference.squared_norm(window, shapes)) / 4
        if measure:
            assert_allclose(results[-1].window_squared_norm, norm**2, rtol=1e-6)
            own = reference.squared_norm(batches[-1][0], shapes) if weights[-1] else 0
            assert_allclose(results[-1].squared_norm, own, rtol=1e-6)
        for i, gradient in enumerate(window):
            if gradient is not None:
                dense = reference.densify(gradient, shapes[i]) / 4
                dense = reference.clipped(dense, clip, limit, norm)
                numbers = hyperparameters(weight_decay=0.1 * decay[i])[:4]
                expected[i] = reference.step(rule, *expected[i], dense, iteration, 0.05, *numbers)
    tolerance = 1e-5 if dtype == tf.float32 else 1e-12
    for i, (variable, own_slots) in enumerate(expected):
        actual = [variables[i], *slots[i :: len(shapes)]]
        for got, wanted in zip(actual, [variable, *own_slots], strict=True):
            assert_allclose(got.numpy(), wanted, tolerance, tolerance)
    assert accumulator.counters() == dict(count=0, dropped=0, global_step=4, total_weight=0)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize("rule", SLOTS_PER_VARIABLE)
def test_each_rule_matches_numpy(instruction_set, rule, dtype):
    check_against_numpy(rule, dtype)


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("clip, limit", [("value", 0.2), ("norm", 1.0), ("global_norm", 50.0)])
def test_clipping_matches_numpy(instruction_set, clip, limit, measure):
    check_against_numpy("momentum", tf.float32, clip=clip, limit=limit, measure=measure)


def test_a_sum_matches_numpy():
    check_against_numpy("adam", tf.float64, reduction="SUM", measure=True)


@pytest.mark.parametrize("clip", ["value", "norm", "global_norm"])
def test_an_infinite_limit_clips_nothing(clip):
    variable = tf.Variable(0.0)
    numbers = hyperparameters(limit=np.inf)
    Accumulator([[]]).update([3.0], [variable], clip=clip, hyperparameters=numbers)
    assert variable.numpy() == -3


@pytest.mark.parametrize("gradient", [[[1.0], [1.0]], Rows([[1.0]], [1])])
@pytest.mark.parametrize("rule", SLOTS_PER_VARIABLE)
def test_a_tensor_read_earlier_never_changes(rule, gradient):
    variables = [tf.Variable([[2.0], [3.0]]) for _ in range(1 + SLOTS_PER_VARIABLE[rule])]
    accumulator = Accumulator([[2, 1]])
    for _ in range(2):
        held = [variable.read_value() for variable in variables]
        copies = [tensor.numpy().copy() for tensor in held]
        accumulator.update([gradient], variables[:1], variables[1:], rule=rule)
        assert_array_equal(held, copies)
        assert all((v.numpy() != copy).any() for v, copy in zip(variables, copies, strict=True))


def test_variables_that_began_as_one_tensor_part_ways():
    start = tf.constant([1.0, 2.0])
    variables = [tf.Variable(start), tf.Variable(start)]
    Accumulator([[2], [2]]).update([start, 3 * start], variables)
    assert_array_equal([start, *variables], [[1, 2], [0, 0], [-2, -4]])


def test_a_variable_can_be_the_gradient_of_another():
    a, b = tf.Variable([1.0]), tf.Variable([5.0])
    accumulator = Accumulator([[1], [1]])
    tf.function(lambda: accumulator.update([b.read_value(), a.read_value()], [a, b]))()
    assert_array_equal([a, b], [[-4], [4]])


def test_a_variable_that_is_read_by_rows():
    table = tf.Variable([[1.0], [2.0]])
    before = table.sparse_read([1])
    Accumulator([[2, 1]]).update([Rows([[5.0]], [1])], [table])
    assert (before, table.sparse_read([1])) == (2, -3)


def test_a_window_also_fills_by_weight():
    variable, accumulator = tf.Variable(0.0), Accumulator([[]])
    outcomes = [
        accumulator.update([g], [variable], weight=w, steps=9, weight_per_update=4.0).outcome
        for g, w in [(4.0, 1.0), (8.0, 3.0)]
    ]
    assert outcomes == [ADDED, UPDATED] and variable.numpy() == -7


def test_a_flush_uses_what_is_there_even_after_close():
    variable, accumulator = tf.Variable(0.0), Accumulator([[]])
    assert accumulator.update([], [variable], flush=True).outcome == ADDED
    assert accumulator.counters()["global_step"] == 0
    accumulator.apply([2.0])
    accumulator.call("Close")
    with accumulator.refuses("is closed", tf.errors.CancelledError):
        accumulator.update([1.0], [variable])
    assert accumulator.update([], [variable], flush=True, steps=9).outcome == UPDATED
    assert variable.numpy() == -2


@pytest.mark.parametrize("bad", [[np.inf], [np.nan], Rows([np.nan], [0])])
@pytest.mark.parametrize("position", [0, 1])
def test_a_non_finite_window_can_be_skipped(bad, position):
    variables, accumulator = [tf.Variable(0.0), tf.Variable([0.0])], Accumulator([[], [1]])

    def window(last):
        for gradient in last:
            result = accumulator.update([1.0, gradient], variables, steps=2, skip_non_finite=True)
        return result.outcome, variables[0].numpy(), variables[1].numpy()[0]

    assert window([None, bad] if position else [bad, None]) == (SKIPPED, 0, 0)
    assert window([[2.0**100], None]) == (UPDATED, -1, -(2.0**99))


@pytest.mark.parametrize(("scale", "loss_scale"), [(-1.0, 2.0), (1.0, -2.0)])
def test_a_negative_scale_turns_the_gradient_round_before_it_is_clipped(scale, loss_scale):
    variable = tf.Variable(0.0)
    options = dict(learning_rate=1.0, clip="norm", hyperparameters=hyperparameters(0.0, limit=3.0))
    Accumulator([[]]).update([8.0], [variable], scale=scale, loss_scale=loss_scale, **options)
    assert variable.numpy() == pytest.approx(3)


def test_a_loss_scale_that_has_run_down_to_zero_skips():
    variable = tf.Variable(1.0)
    result = Accumulator([[]]).update([0.0], [variable], loss_scale=0.0, skip_non_finite=True)
    assert result.outcome == SKIPPED and variable.numpy() == 1


def uninitialized():
    return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="never_assigned")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(steps=0), "steps must be at least 1, but is 0"),
        (dict(weight_per_update=0.0), "weight_per_update must be positive, but is 0"),
        (dict(weight_per_update=np.nan), "weight_per_update must be positive, but is nan"),
        *[
            (dict(loss_scale=scale), "loss_scale must be finite and not 0")
            for scale in (0.0, np.nan, np.inf, -np.inf)
        ],
        (dict(iteration=-1), "iteration must be 0 or more, but is -1"),
        (dict(learning_rate=np.nan), "learning_rate must be finite, but is nan"),
        *[
            (dict(hyperparameters=hyperparameters(**{name: np.inf})), f"{name}.* must be finite")
            for name in ("beta_1", "beta_2", "epsilon", "weight_decay")
        ],
        (dict(hyperparameters=hyperparameters(beta_1=1.0)), r"in \[0, 1\), but are 1 and 0.99"),
        (dict(hyperparameters=hyperparameters(beta_2=-1.0)), r"in \[0, 1\), but are 0.9 and -1"),
        (dict(hyperparameters=[0.9]), "hyperparameters must be .* but has 1 entries"),
        (dict(hyperparameters=0.9), "hyperparameters must be a vector"),
        (dict(average=True), "hyperparameters must be .* between overwrites], but has 5 entries"),
        *[
            (dict(rule="lion", average=True, hyperparameters=hyperparameters() + more), message)
            for more, message in [
                ([1.5, 0], r"average's momentum.* must be in \[0, 1\], but is 1.5"),
                ([np.nan, 0], "average's momentum.* but is nan"),
                *[([0.5, n], "overwrites.* must be a whole number") for n in (-1, 0.5, np.inf)],
            ]
        ],
        (dict(average=True, hyperparameters=[0.5] * 6 + [0]), "6 slots .* but got 2, 4 and 2"),
        (dict(clip="norm"), "clipping limit.* must be positive, but is 0"),
        (dict(flush=True), "kinds must be empty with flush, but has 2 entries"),
        (dict(decay=[True]), "2 decay flags, but got 2, 4 and 1"),
        (dict(rule="sgd"), "Expected 2 variables, 0 slots .* but got 2, 4 and 2"),
        *[
            ({name: [1, 2]}, f"{name} must be a scalar")
            for name in ("steps", "weight_per_update", "iteration", "learning_rate", "loss_scale")
        ],
    ],
)
def test_bad_settings(arguments, message):
    state = [tf.Variable([1.0, 2.0]) for _ in range(6)]
    accumulator = Accumulator([[2], [2]])
    accumulator.apply([[1.0, 1.0]] * 2)
    with accumulator.refuses(message):
        accumulator.update([[1.0, 1.0]] * 2, state[:2], state[2:], **{"rule": "adam", **arguments})
    assert_array_equal(state, [[1, 2]] * 6)


@pytest.mark.parametrize("position, argument", [(1, "variables"), (5, "slots")])
@pytest.mark.parametrize(
    "replace, message",
    [
        (lambda _: tf.Variable([1.0]), r"{} for tensor 1 must be float32 \[2\], but is float \[1"),
        (lambda _: tf.Variable([1, 2]), r"{} for tensor 1 must be float32 \[2\], but is int32"),
        (lambda _: Accumulator([[2]]), "{} must refer to variables, but refers to"),
        (lambda state: tf.stack([state[0].handle]), "{} must be a scalar"),
        (lambda state: state[0], "is given twice among variables and slots"),
    ],
)
def test_bad_variables(position, argument, replace, message):
    state = [tf.Variable([1.0, 2.0]) for _ in range(6)]
    given = [*state[:position], replace(state), *state[position + 1 :]]
    accumulator = Accumulator([[2], [2]])
    accumulator.apply([[1.0, 1.0]] * 2)
    with accumulator.refuses(message.format(argument)):
        accumulator.update([[1.0, 1.0]] * 2, given[:2], given[2:], rule="adam")
    assert_array_equal(state, [[1, 2]] * 6)


def test_slices_that_must_stay_apart_cannot_share_a_window():
    table, gradient = tf.Variable([[1.0], [2.0]]), Rows([[1.0]], [1])
    accumulator = Accumulator([[2, 1]])
    with accumulator.refuses("alone in its window, but gradient 0 does not fill it"):
        accumulator.update([gradient], [table], steps=2, keep_slices=True)
    accumulator.apply([gradient])
    with accumulator.refuses("alone in its window, but gradient 0 comes after another"):
        accumulator.update([gradient], [table], keep_slices=True)
    assert_array_equal(table, [[1], [2]])


# Without an epsilon Adagrad goes through every row. Tasks and blocks begin in the middle of these.
@pytest.mark.parametrize("epsilon", [0.0, 1e-3])
def test_slices_are_squared_apart_and_measured_together(instruction_set, epsilon):
    rng, shape = np.random.default_rng(0), (70, 1003)
    gradient = Rows(rng.normal(size=(90, 1003)), rng.integers(0, 70, 90))
    table, squares, average = (tf.Variable(np.ones(shape)) for _ in range(3))
    result = Accumulator([shape], tf.float64).update(
        [gradient],
        [table],
        [squares, average],
        weight=3.0,
        iteration=1,
        hyperparameters=[*hyperparameters(epsilon=epsilon), 0.25, 0],
        rule="adagrad",
        average=True,
        keep_slices=True,
        measure=True,
    )
    total = reference.densify(gradient, shape)
    expected = 1 + reference.densify(gradient._replace(values=gradient.values**2), shape)
    moved = 1 - total / np.sqrt(expected + epsilon)
    assert_allclose([squares, table, average], [expected, moved, 0.25 + 0.75 * moved], atol=1e-12)
    assert_allclose([result.squared_norm, result.window_squared_norm], np.sum(total**2))


def test_missing_variables():
    accumulator = Accumulator([[2]])
    with accumulator.refuses("Expected 1 variables"):
        accumulator.update([[1.0, 1.0]], [])
    with accumulator.refuses("never_assigned", tf.errors.NotFoundError):
        accumulator.update([[1.0, 1.0]], [uninitialized()])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(shapes=[[2]], dtypes=tf.float16), r"known shape, but tensor 0 is float16 \[2\]"),
        (dict(shapes=[[None]]), r"known shape, but tensor 0 is float32 \[\?\]"),
        (dict(shapes=[None]), "known shape, but tensor 0 is float32 <unknown>"),
        (dict(shapes=[[2]], reduction="ROW_MEAN"), "MEAN or SUM, not ROW_MEAN"),
    ],
)
def test_accumulators_that_cannot_update(arguments, message):
    accumulator = Accumulator(**arguments)
    with accumulator.refuses(message):
        accumulator.update([None], [tf.Variable([1.0, 2.0])])
