"""One batch is one step, whatever the data, the loss and the way of running."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split.comparing import (
    MODES,
    Gauge,
    assert_fits_alike,
    assert_same_logs,
    gauged,
    mlp,
    most_rows,
    pair,
    plan_of,
    slow,
    tagger,
)
from tests.support import assert_same_weights, fit, mirrored, regression, sentences, weights_of

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
X, Y = regression(25)
TAGGING = "sparse_categorical_crossentropy"


@pytest.mark.parametrize("mode", [slow("eager"), "graph", slow("xla")])
def test_masks_metrics_validation_and_a_size_that_does_not_divide(mode):
    def compiling():
        return {
            "metrics": ["accuracy"],
            "weighted_metrics": [keras.metrics.SparseTopKCategoricalAccuracy(2)],
        }

    data = sentences(29)
    twins = pair(tagger, loss=TAGGING, mode=mode, compiling=compiling)
    model = assert_fits_alike(twins, *data, batch_size=11, validation_data=data)
    assert model.optimizer.components == ("NativeAccumulator", "FusedSgd")
    assert int(model.optimizer.num_accumulated()) == 0


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[10 * i : 10 * i + 10], Y[10 * i : 10 * i + 10]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)],
        lambda: [Batches()],
        lambda: [(Batches()[i % 3] for i in range(99))],
    ],
    ids=["tf.data", "PyDataset", "generator"],
)
def test_each_kind_of_source(make):
    assert_fits_alike(pair(mlp), make, epochs=1, steps_per_epoch=3)


@pytest.mark.parametrize("mode", ["graph", slow("xla")])
def test_several_steps_in_one_execution_with_class_weights(mode):
    loss = losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    twins = pair(mlp, loss=loss, mode=mode, compiling=lambda: {"steps_per_execution": 2})
    labels = (Y[:, 0] > 0).astype("int32")
    assert_fits_alike(twins, X, labels, batch_size=10, class_weight={0: 1, 1: 5}, shuffle=True)


class Mixed(keras.Model):
    """It builds at its first call, and takes a nest with ragged and sparse parts."""

    def __init__(self):
        super().__init__()
        self.table, self.wide, self.head = layers.Embedding(20, 3), layers.Dense(3), layers.Dense(2)
        self.gauge = Gauge()

    def call(self, x):
        words = tf.reduce_mean(self.table(x["words"]), axis=1)
        counts, facts = x["more"]
        return self.head(self.gauge(words + self.wide(counts) + facts))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_nests_of_ragged_and_sparse_inputs(mode):
    words = tf.RaggedTensor.from_tensor(sentences(25)[0], padding=0)
    x = {"words": words, "more": (tf.sparse.from_dense(X * (X > 0.3)), X)}
    data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(10)
    twins = pair(Mixed, lambda: optimizers.Adagrad(0.1), mode=mode)
    assert_fits_alike(twins, data, validation_data=data)
    assert_same_logs(*(model.predict(data, verbose=0) for model in twins))


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight", None])
def test_reductions_with_regularisers_and_weights_of_both_signs(reduction):
    regularisers = {"kernel_regularizer": "l2", "activity_regularizer": "l1"} if reduction else {}
    weights = np.resize(np.float32([2, -1, 1, -2, 1, 3, 0, 1, -1, -1]), 25)
    twins = pair(
        lambda: mlp(**regularisers), lambda: optimizers.SGD(0.01), losses.Huber(1.0, reduction)
    )
    assert_fits_alike(twins, X[:20], Y[:20], batch_size=10, sample_weight=weights[:20])


def two_heads():
    ids = keras.Input([8], dtype="int32")
    x = Gauge()(layers.Embedding(20, 4, mask_zero=True)(ids))
    row = layers.Dense(2, name="row")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(ids, [layers.Dense(4, "softmax", name="token")(x), row])


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_masked_output_beside_a_summed_one(replicas):
    tokens, labels = sentences(25)
    strategy = mirrored(replicas) if replicas > 1 else None
    twins = pair(
        two_heads, loss=[TAGGING, losses.Huber(reduction="sum")], size=3, strategy=strategy
    )
    options = {"batch_size": 12, "size": 3, "logs": replicas == 1}
    assert_fits_alike(twins, tokens, [labels, Y], **options)


def test_micro_batches_and_batches_with_nothing_unmasked():
    tokens, labels = sentences(24)
    labels[4:8], labels[12:] = -1, -1

    def make():
        stack = layers.Embedding(20, 6), layers.Dense(4, "softmax", kernel_regularizer="l2")
        return gauged(*stack, shape=[8], dtype="int32")

    twins = pair(make, loss=losses.SparseCategoricalCrossentropy(ignore_class=-1))
    assert_fits_alike(twins, tokens, labels, batch_size=12)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_replicas_with_masks_and_clipping(mode):
    def optimizer():
        return optimizers.AdamW(0.05, global_clipnorm=0.05, use_ema=True)

    data = sentences(28)
    twins = pair(tagger, optimizer, TAGGING, 3, mode, mirrored())
    model = assert_fits_alike(twins, *data, batch_size=14, size=3, validation_data=data)
    assert model.optimizer.components == ("NativeAccumulator", "FusedAdam")
    assert_same_logs(*(each.predict(data[0], 14, verbose=0) for each in twins))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_skips_only_what_plain_keras_skips(policy):
    x, y = regression(128)
    y[70] = 1e30 if policy == "mixed_float16" else 1
    keras.mixed_precision.set_global_policy(policy)
    try:
        twins = pair(mlp, size=2)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    options = {"batch_size": 64, "size": 2, "logs": False}
    assert_fits_alike(twins, x, y / 4, tolerance=1e-3, **options)
    if policy == "mixed_float16":
        assert [float(each.optimizer.dynamic_scale.numpy()) for each in twins] == [2**13] * 2


class OwnStep(keras.Sequential):
    def __init__(self, stack):
        super().__init__(stack)
        self.tracker = keras.metrics.Mean(name="total")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"running": self.tracker.result(), "latest": loss}


@pytest.mark.parametrize("mode", [slow("eager"), slow("graph"), "xla"])
def test_a_step_of_its_own_logs_the_batchs_loss(mode):
    def make():
        stack = layers.Embedding(20, 6, mask_zero=True), layers.Dense(4, "softmax")
        return gauged(*stack, shape=[8], dtype="int32", kind=OwnStep)

    model = assert_fits_alike(pair(make, loss=TAGGING, mode=mode), *sentences(22), batch_size=11)
    assert model.optimizer.components == ("NativeAccumulator", "FusedSgd")


def test_a_metric_of_one_number_for_each_step():
    def make():
        return gauged(layers.Dense(1), layers.Lambda(lambda x: x[:, 0]))

    def loss(y, predicted):
        return (y - predicted) ** 2

    twins = pair(make, loss=loss, compiling=lambda: {"metrics": ["mse"]})
    assert_fits_alike(twins, X, Y[:, 0], batch_size=9)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_single_batches(mode):
    twins = pair(mlp, mode=mode)
    for method in ("train_on_batch", "test_on_batch"):
        assert_same_logs(*(getattr(model, method)(X, Y) for model in twins))
        assert most_rows(twins[0]) == 4
    assert_same_logs(*(model.predict_on_batch(X) for model in twins))
    assert most_rows(twins[0]) == 4


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_predictions_of_each_kind_keep_their_order(mode):
    class Kinds(keras.Model):
        def call(self, x):
            ragged = tf.RaggedTensor.from_tensor(x, padding=0)
            return {"ragged": ragged, "sparse": tf.sparse.from_dense(x), "text": tf.as_string(x)}

    tokens, model = sentences(13)[0], Kinds()
    model.compile(**MODES[mode])
    found = tf_accum.accumulate(model, micro_batch_size=3).predict_on_batch(tokens)
    assert found["ragged"].to_list() == [[t for t in row if t] for row in tokens]
    np.testing.assert_array_equal(tf.sparse.to_dense(found["sparse"]), tokens)
    np.testing.assert_array_equal(found["text"].astype(int), tokens)


@pytest.mark.parametrize(
    "output",
    [lambda x: tf.constant(2.0), lambda x: tf.ones([4, 3]), lambda x: tf.stack([x] * 4)],
    ids=["scalar", "table", "rows second"],
)
def test_an_output_without_rows_is_predicted_as_for_the_whole_batch(output):
    class Extra(keras.Model):
        def call(self, x):
            return {"x": 2 * x, "extra": output(x)}

    model = tf_accum.accumulate(Extra(), micro_batch_size=4)
    assert_same_logs(model.predict_on_batch(X[:8]), Extra().predict_on_batch(X[:8]))


@pytest.mark.slow
def test_no_python_runs_for_each_micro_batch():
    calls = []

    def make():
        return gauged(layers.Dense(2), layers.Lambda(lambda x: calls.append(None) or x))

    counts = []
    for rows in (8, 400):
        model, _ = pair(make)
        calls.clear()
        model.train_on_batch(*regression(rows))
        counts.append(len(calls))
        model.train_on_batch(*regression(rows))
        assert len(calls) == counts[-1]
    assert counts[0] == counts[1]
    graph = tf.function(model.train_step).get_concrete_function((X, Y)).graph.as_graph_def()
    ops = {node.op for function in graph.library.function for node in function.node_def}
    assert "TfAccum>AccumulatorApply" in ops
    assert not [op for op in ops if "PyFunc" in op]


def test_it_survives_compile_and_may_come_before_it():
    keras.utils.set_random_seed(0)
    twins = tf_accum.accumulate(mlp(), micro_batch_size=4), pair(mlp)[1]
    for rate, loss in ((0.1, "mse"), (0.01, losses.Huber(reduction="sum"))):
        for model in twins:
            model.layers[0].trainable = loss == "mse"
            model.compile(optimizers.AdamW(rate), loss)
        assert isinstance(twins[0].optimizer, tf_accum.AccumulatingOptimizer)
        assert_fits_alike(twins, X[:20], Y[:20], batch_size=10)


@pytest.mark.parametrize(
    ("window", "reduction"), [({"steps": 2}, "sum"), ({"weight_per_update": 20}, "mean")]
)
def test_it_combines_with_windows_of_batches(window, reduction):
    def make():
        return mlp(kernel_regularizer="l2")

    model, plain = pair(make, lambda: optimizers.SGD(0.02), losses.Huber(1.0, reduction), **window)
    fit(model, (X, Y), 10, epochs=2)
    fit(plain, (X, Y), 20, epochs=2)
    assert_same_weights(model, plain)
    assert most_rows(model) == 4


def test_a_window_that_steps_has_left_is_applied_first():
    model, plain = pair(mlp)
    tf_accum.accumulate(model, steps=9).train_on_batch(X[:5], Y[:5])
    tf_accum.accumulate(model, micro_batch_size=4).train_on_batch(X, Y)
    for rows in (5, 25):
        plain.train_on_batch(X[:rows], Y[:rows])
    assert_same_weights(model, plain)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_batch_that_fails_half_way_counts_for_nothing(mode, component):
    def make():
        return gauged(
            layers.Dense(2), layers.Lambda(lambda x: tf.debugging.check_numerics(x, "bad"))
        )

    model, plain = pair(make, mode=mode, component=component)
    spoilt = np.where(np.arange(25)[:, None] == 17, np.float32("nan"), X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        model.train_on_batch(spoilt, Y)
    for each in (model, plain):
        each.train_on_batch(X, Y)
    assert_same_weights(model, plain)
    assert model.optimizer.components[0] == component


@pytest.mark.parametrize("mode", [slow("eager"), slow("graph"), "xla"])
def test_hooks_and_the_noise_scale_see_each_micro_batch(mode):
    def run(batch_size, **options):
        model, events = pair(mlp, mode=mode)[0], []
        optimizer = tf_accum.accumulate(model, noise_scale=True, **options).optimizer
        optimizer.register_hook(model.weights[0], tf_accum.clip_by_norm_hook(0.3))
        optimizer.register_micro_batch_hook(lambda: events.append("m"))
        optimizer.register_update_hook(lambda: events.append("U"))
        history = fit(model, (X[:24], Y[:24] + 2), batch_size).history
        return model, "".join(events), optimizer.statistics() | history

    split, by_steps = run(12, micro_batch_size=4), run(4, steps=3)
    assert_same_weights(split[0], by_steps[0])
    assert split[1] == by_steps[1] == "mmUm" * 2
    assert "noise_scale" in split[2]
    assert_same_logs(split[2], by_steps[2], 1e-4)


def test_saved_tensor_hooks():
    twins = pair(mlp)
    tf_accum.saved_tensors_hooks(tf.negative, tf.negative).apply_to(twins[0])
    assert_fits_alike(twins, X[:20], Y[:20], batch_size=10)


@pytest.mark.parametrize("mode", ["graph", slow("eager")])
def test_a_hooked_function_packs_each_micro_batch(mode):
    packed = []

    def pack(x):
        with tf.control_dependencies([tf.numpy_function(packed.append, [tf.shape(x)[0]], [])]):
            return -x

    hooked = tf_accum.saved_tensors_hooks(pack, tf.negative)(tf.tanh)
    twins = pair(
        lambda: gauged(layers.Dense(3), layers.Activation(hooked), layers.Dense(2)), mode=mode
    )
    twins[1].layers[2].activation = tf.tanh
    assert_fits_alike(twins, X[:10], Y[:10], batch_size=10, epochs=1)
    assert packed == [4, 4, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("hooks", "share"), [("save_as_int8", 0.6), ("save_on_disk", 0.4)])
def test_saved_tensor_hooks_shrink_a_micro_batch(hooks, share):
    x, peaks = np.ones([4096, 64], "float32"), []
    for is_hooked in (True, False):
        model = keras.Sequential(
            [keras.Input([64]), *(layers.Dense(64, "tanh") for _ in range(32))]
        )
        model.compile("sgd", "mse")
        if is_hooked:
            getattr(tf_accum, hooks)().apply_to(model)
        tf_accum.accumulate(model, micro_batch_size=2048)
        peaks.append(peak_bytes(model.train_on_batch, x, x))
    assert peaks[0] < share * peaks[1]


def test_each_plan_can_be_forced():
    for plan in ("OnePass", "TwoPasses"):
        twins = pair(mlp, component=plan, mode="eager")
        assert_same_logs(*(model.train_on_batch(X[:3], Y[:3]) for model in twins))
        assert plan_of(twins[0]) == plan
    model, _ = pair(mlp, component=tf_accum.components.WholeBatch)
    with pytest.raises(tf.errors.NotFoundError, match="larger than micro_batch_size"):
        model.train_on_batch(X, Y)


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (0, ValueError),
        (-4, ValueError),
        (2**40, ValueError),
        (2.5, TypeError),
        (True, TypeError),
        ("4", TypeError),
    ],
)
def test_a_bad_size_leaves_the_model(size, error):
    _, model = pair(mlp)
    with pytest.raises(error, match="micro_batch_size must be"):
        tf_accum.accumulate(model, micro_batch_size=size)
    assert type(model.optimizer) is optimizers.SGD
    assert "train_step" not in vars(model)


def test_parts_that_disagree_on_their_rows_are_named():
    model, _ = pair(mlp, compiling=lambda: {"steps_per_execution": 2})
    before = weights_of(model)
    with pytest.raises(ValueError, match=r"25 and 24|24 and 25"):
        model.train_on_batch(X, Y[:24])
    uneven = tf.data.Dataset.zip(
        *(tf.data.Dataset.from_tensor_slices(part).batch(rows) for part, rows in ((X, 8), (Y, 9)))
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[9,2\] vs. \[8,2\]|broadcast"):
        model.fit(uneven, shuffle=False, verbose=0)
    with pytest.raises(ValueError, match="no rows to split"):
        model.train_on_batch(np.float32(1), np.float32(2))
    assert_same_weights(model, before, tolerance=0)
