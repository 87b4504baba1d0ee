"""Each fused rule against the same optimizer under plain Keras, weights and slots alike."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, dense, fit, mirrored, mlp, regression, slices

optimizers = keras.optimizers
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
SHAPES = [3, 101], [9, 3], [2]
RULES = {
    "sgd": (optimizers.SGD, {}),
    "momentum": (optimizers.SGD, {"momentum": 0.8}),
    "nesterov": (optimizers.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (optimizers.Adam, {}),
    "amsgrad": (optimizers.Adam, {"amsgrad": True, "beta_2": 0.5}),
    "rmsprop": (optimizers.RMSprop, {"epsilon": 1e-3}),
    "rmsprop_momentum": (optimizers.RMSprop, {"momentum": 0.7, "rho": 0.8}),
    "rmsprop_centered": (optimizers.RMSprop, {"centered": True}),
    "rmsprop_momentum_centered": (optimizers.RMSprop, {"momentum": 0.7, "centered": True}),
    "adagrad": (optimizers.Adagrad, {"epsilon": 0.01}),
    "lion": (optimizers.Lion, {"beta_1": 0.7, "beta_2": 0.9}),
}
CLIPS = {"clipnorm": 0.7}, {"global_clipnorm": 2.0}, {"clipvalue": 0.3}
EMA = {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 3}


def maker(rule, **more):
    kind, options = RULES[rule]
    return lambda: kind(0.05, **options, **more)


def make_variables(dtype="float32"):
    random = np.random.default_rng(0)
    return [keras.Variable(random.normal(size=shape), dtype=dtype) for shape in SHAPES]


def draw(random, dtype="float32", last=True):
    """A dense gradient, one that repeats a row and lacks most, and perhaps none."""
    first = random.integers(0, 9)
    table = slices([first, 4, first], random.normal(size=[3, 3]), SHAPES[1], dtype)
    kernel, bias = (tf.constant(random.normal(size=SHAPES[i]), dtype) for i in (0, 2))
    return [kernel, table, bias if last else None]


def mean(batches):
    given = [
        [tf.convert_to_tensor(g) for g in each if g is not None]
        for each in zip(*batches, strict=True)
    ]
    return [sum(each) / len(batches) if each else None for each in given]


def assert_alike(optimizer, ours, plain, theirs):
    """On every replica."""
    for own, other in zip(ours + optimizer.variables, theirs + plain.variables, strict=True):
        copies = getattr(own.value, "values", [own.value])
        assert_same_weights(map(dense, copies), [dense(other)] * len(copies))


def check_windows(make, dtype="float32"):
    ours, theirs, plain = make_variables(dtype), make_variables(dtype), make()
    optimizer, random = tf_accum.AccumulatingOptimizer(make(), 2), np.random.default_rng(1)
    for update in range(4):
        batches = [draw(random, dtype, last=update % 2 == 1) for _ in range(2)]
        for grads in batches:
            optimizer.apply(grads, ours)
        plain.apply(mean(batches), theirs)
    assert optimizer.components[1].startswith("Fused")
    assert_alike(optimizer, ours, plain, theirs)


def test_every_rule_of_the_op_is_here():
    with tf.Graph().as_default() as graph:
        tf_accum.raw_ops.ConditionalAccumulator(dtypes=[], shapes=[])
    attributes = graph.op_def_for_type("TfAccum>AccumulatorUpdate").attr
    (rule,) = (each for each in attributes if each.name == "rule")
    assert [name.decode() for name in rule.allowed_values.list.s] == list(RULES)


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize("rule", RULES)
def test_alone_and_with_clipping_decay_and_an_average(rule):
    turn = list(RULES).index(rule)
    check_windows(maker(rule), "float64" if turn % 2 else "float32")
    check_windows(maker(rule, weight_decay=0.2, **CLIPS[turn % 3], **EMA))


@pytest.mark.parametrize("limit", [0.0, -0.5])
@pytest.mark.parametrize("name", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_a_limit_that_is_not_positive_clips_nothing(name, limit):
    check_windows(maker("sgd", **{name: limit}))


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        *[(rule, {}) for rule in ("amsgrad", "rmsprop_momentum_centered", "adagrad", "lion")],
        *[("adagrad", clip) for clip in CLIPS],
        ("adam", {"weight_decay": 0.2, **CLIPS[1]}),
        ("sgd", CLIPS[2]),
    ],
)
@pytest.mark.parametrize("measures", [False, True])
def test_slices_that_stay_apart(rule, options, measures):
    make, random = maker(rule, **options), np.random.default_rng(1)
    batches, models = [draw(random) for _ in range(2)], []
    for _ in range(2):
        model = Given(batches)
        model.compile(make(), run_eagerly=True)
        models.append(model)
    ours, theirs = models
    tf_accum.accumulate(ours, micro_batch_size=8, noise_scale=measures)
    for model in models:
        model.train_on_batch(np.zeros([1]))
        model.train_on_batch(np.zeros([1]))
    assert ours.optimizer.components[1].startswith("Fused")
    assert_alike(ours.optimizer, ours.weights, theirs.optimizer, theirs.weights)


class Given(keras.Model):
    """Its step applies the next of some gradients."""

    def __init__(self, batches):
        super().__init__()
        self.own, self.built = make_variables(), True
        self.next = iter(batches).__next__

    def call(self, inputs):
        return inputs

    def train_step(self, data):
        self.optimizer.apply(self.next(), self.weights)
        return {}


@pytest.mark.parametrize(
    ("make", "replicas", "graph"),
    [
        (maker("amsgrad", weight_decay=0.2, **CLIPS[1], **EMA), 2, True),
        (maker("rmsprop_momentum_centered", **CLIPS[0]), 3, False),
        (maker("adagrad"), 2, False),
        (maker("lion", **CLIPS[2]), 1, False),
        (lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 5), 0.8), 2, False),
    ],
)
def test_replicas(make, replicas, graph):
    strategy, random = mirrored(replicas), np.random.default_rng(1)
    with strategy.scope():
        ours, optimizer = make_variables(), tf_accum.AccumulatingOptimizer(make(), 2)
        optimizer.build(ours)
    theirs, plain = make_variables(), make()

    def step(shares):
        own = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        strategy.run(lambda i: optimizer.apply(shares[i], weight=1), args=(own,))

    step = tf.function(step) if graph else step
    # The last variable has a gradient never, only before the last micro-batch, and always.
    for window in ([False, False], [True, False], [True, True], [True]):
        batches = [[draw(random, last=last) for _ in range(replicas)] for last in window]
        for shares in batches:
            step(shares)
        plain.apply(mean([grads for shares in batches for grads in shares]), theirs)
    optimizer.flush()
    assert optimizer.components[1].startswith("Fused")
    assert_alike(optimizer, ours, plain, theirs)


def test_a_skipped_update_leaves_the_average_and_its_first_step():
    def make():
        return optimizers.LossScaleOptimizer(maker("rmsprop", **EMA)(), 4.0)

    ours, theirs, plain = make_variables(), make_variables(), make()
    optimizer, random = tf_accum.AccumulatingOptimizer(make(), 1), np.random.default_rng(1)
    for factor in (np.inf, 1, 1, np.nan, 1, 1):
        grads = [factor * grad for grad in mean([draw(random)])]
        optimizer.apply(grads, ours)
        plain.apply(grads, theirs)
    assert optimizer.components[1] == "FusedRmsprop"
    assert_alike(optimizer, ours, plain, theirs)


def test_fit_evaluates_and_ends_with_the_average():
    data, logs, models = regression(16), [], [mlp(), mlp()]
    for model in models:
        model.compile(maker("lion", use_ema=True, ema_momentum=0.6)(), "mse", run_eagerly=True)
    tf_accum.accumulate(models[0], 2)
    for model, size in zip(models, (4, 8), strict=True):
        options = {"validation_data": data, "callbacks": [keras.callbacks.SwapEMAWeights()]}
        logs.append(fit(model, data, size, epochs=2, **options).history["val_loss"])
    assert models[0].optimizer.components[1] == "FusedLion"
    np.testing.assert_allclose(*logs, rtol=1e-5)
    assert_same_weights(*models)


@pytest.mark.parametrize(
    ("make", "component"), [(optimizers.Adagrad, None), (optimizers.AdamW, "LazyAdam")]
)
def test_only_the_given_rows_are_touched(make, component):
    # Any arithmetic would quiet these signalling NaNs.
    bits = np.full([4, 1], 0x7FA00000, np.uint32)
    table = tf.Variable(bits.view(np.float32))
    table[1].assign([1.0])
    optimizer = tf_accum.AccumulatingOptimizer(make(0.5), 1, component=component)
    optimizer.apply([slices([1], [[1]])], [table])
    assert table.numpy()[1] < 1
    assert (table.numpy().view(np.uint32) == bits).ravel().tolist() == [True, False, True, True]


def test_lazy_adam_is_adam_on_the_rows_that_were_used():
    make, random = maker("amsgrad", weight_decay=0.2), np.random.default_rng(1)
    ours, theirs, plain = make_variables(), make_variables(), make()
    optimizer = tf_accum.AccumulatingOptimizer(make(), 2, component="LazyAdam")
    plain.build(theirs)
    of_table = [v for v in theirs + plain.variables if list(v.shape) == SHAPES[1]]
    for _ in range(4):
        batches = [draw(random) for _ in range(2)]
        for grads in batches:
            optimizer.apply(grads, ours)
        used = np.isin(np.arange(9), [grads[1].indices for grads in batches])[:, None]
        before = [variable.numpy() for variable in of_table]
        plain.apply(mean(batches))
        for variable, old in zip(of_table, before, strict=True):
            variable.assign(np.where(used, variable.numpy(), old))
    assert_alike(optimizer, ours, plain, theirs)


def test_lazy_adam_is_asked_for_kept_in_the_config_and_never_replaced():
    variables = make_variables()
    usual, lazy = (
        tf_accum.AccumulatingOptimizer("adam", 2, component=c) for c in (None, "LazyAdam")
    )
    for optimizer, name in ((usual, "FusedAdam"), (lazy, "LazyAdam")):
        copy = tf_accum.AccumulatingOptimizer.from_config(optimizer.get_config())
        copy.build(variables)
        assert copy.components[1] == name
    assert "component" not in usual.get_config()
    with pytest.raises(tf.errors.NotFoundError, match="LazyAdam: v has a constraint"):
        lazy.apply([tf.ones([1])], [tf.Variable([1.0], name="v", constraint=tf.abs)])


def test_a_users_update_need_not_know_of_the_fused_one():
    registry = tf_accum.default_registry.copy()

    @registry.register
    class Own(tf_accum.components.GenericUpdate):
        def preferred_to(self, other):
            return type(other).__name__ == "GenericUpdate"

    optimizer = tf_accum.AccumulatingOptimizer("lion", 2, registry=registry)
    optimizer.build(make_variables())
    assert optimizer.components[1] == "Own"
