"""Micro-batches of 4 and steps=4, against plain Keras with batches of 16."""

import itertools

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tf_accum
from tests.support import (
    assert_same_weights,
    fit,
    mlp,
    regression,
    sentences,
    tagger,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
MODES = {"eager": {"run_eagerly": True}, "graph": {}, "xla": {"jit_compile": True}}


def compare(
    make,
    data,
    optimizer=lambda: optimizers.SGD(0.1),
    loss="mse",
    *,
    ours=None,
    mode="graph",
    micro=4,
    steps=4,
    compiling=None,
    **options,
):
    """Returns the accumulating model. `ours` makes it, if it differs from the reference."""
    reference, model = make(), (ours or make)()
    reference.compile(optimizer(), loss, **(compiling or {}))
    model.compile(optimizer(), loss, **MODES[mode], **(compiling or {}))
    assert tf_accum.accumulate(model, steps, merge_rows=True) is model  # As the references do.
    fit(reference, data, micro * steps, epochs=2, **options)
    fit(model, data, micro, epochs=2, **options)
    assert_same_weights(model, reference)
    assert int(model.optimizer.iterations.numpy()) == int(reference.optimizer.iterations.numpy())
    return model


def activity_reduction():
    """As plain Keras logs it, which depends on its version."""
    model = keras.Sequential([layers.ActivityRegularization(l1=1.0)])
    model.compile("sgd", "mse", run_eagerly=True)
    return {1: "mean", 2: "sum"}[float(model.test_on_batch(np.ones([2, 1]), np.ones([2, 1])))]


def compare_taggers(data, loss="sparse_categorical_crossentropy", mask_zero=True, **options):
    return compare(
        lambda: tagger(True, mask_zero),
        data,
        loss=loss,
        ours=lambda: tagger(False, mask_zero),
        **options,
    )


@pytest.mark.parametrize("mode", MODES)
def test_uneven_rows_masks_and_everything_that_acts_once(mode):
    def optimizer():
        schedule = optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
        return optimizers.AdamW(schedule, weight_decay=0.1, global_clipnorm=0.1)

    model = compare_taggers(sentences(29), optimizer=optimizer, mode=mode)
    assert model.optimizer.components == ("NativeAccumulator", "FusedAdam")


@pytest.mark.parametrize("component", ["FusedSgd", "GenericUpdate"])
def test_a_schedule_sees_only_updates(component):
    seen = []

    class Recording(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.py_function(lambda s: seen.append(int(s)) or 0.1, [step], tf.float32)

    model = mlp()
    model.compile(optimizers.SGD(Recording()), "mse")
    fit(tf_accum.accumulate(model, 4, component=component), regression(48), 4)
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_ema_regularisers_and_constraints(mode):
    def make():
        return mlp(
            kernel_regularizer="l2",
            activity_regularizer=keras.regularizers.L2(0.1),
            bias_constraint=keras.constraints.MaxNorm(0.05),
        )

    def optimizer():
        return optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3)

    loss = losses.MeanSquaredError(activity_reduction())
    compare(make, regression(45), optimizer, loss, mode=mode)


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight", None])
def test_reductions_with_masks_and_sample_weights(reduction):
    data = sentences(21)
    weights = np.random.default_rng(0).uniform(0, 0.5, data[0].shape).astype("float32")
    loss = losses.SparseCategoricalCrossentropy(ignore_class=2, reduction=reduction)
    if reduction is None:  # Keras's loss metric cannot take an unreduced loss of several axes.
        compare(mlp, regression(16), lambda: optimizers.SGD(0.01), losses.MeanSquaredError(None))
    else:
        compare_taggers(data, loss, sample_weight=weights)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_regulariser_counts_once_beside_a_sum(mode):
    def make():
        return mlp(kernel_regularizer="l2")

    loss = losses.MeanSquaredError("sum")
    compare(make, regression(21), lambda: optimizers.SGD(0.01), loss, mode=mode)


def test_micro_batches_and_windows_with_nothing_unmasked():
    tokens, labels = sentences(32)
    labels[4:8], labels[16:] = -1, -1

    def make(reference=True):
        model = tagger(reference, mask_zero=False)
        model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.1)
        return model

    loss = losses.SparseCategoricalCrossentropy(ignore_class=-1)
    compare(make, (tokens, labels), loss=loss, ours=lambda: make(False))


def test_class_weights_and_several_steps_in_one_execution():
    x, y = regression(29)
    loss = losses.SparseCategoricalCrossentropy(
        from_logits=True, reduction="mean_with_sample_weight"
    )
    options = {"compiling": {"steps_per_execution": 3}, "class_weight": {0: 1, 1: 5}}
    compare(mlp, (x, (y[:, 0] > 0).astype("int32")), loss=loss, **options)


def two_heads():
    keras.utils.set_random_seed(0)
    inputs = keras.Input([3])
    shared = layers.Dense(4, "tanh")(inputs)
    return keras.Model(inputs, {"a": layers.Dense(2)(shared), "b": layers.Dense(1)(shared)})


def test_outputs_with_proportional_divisors():
    x, y = regression(21)
    options = {"loss": {"a": "mse", "b": "mae"}, "compiling": {"loss_weights": {"a": 1, "b": 0.3}}}
    compare(two_heads, (x, {"a": y, "b": y[:, :1]}), **options)


def test_steps_of_one_is_plain_training():
    def make():
        return keras.Sequential([mlp(), layers.BatchNormalization()])

    compare(make, regression(8), steps=1)


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_a_multi_optimizer():
    def optimizer():
        return optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(0.1), {".*bias": optimizers.AdamW(0.01)})
        )

    compare(mlp, regression(21), optimizer)


OPTIMIZERS = [
    "SGD",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adadelta",
    "Adagrad",
    "Adamax",
    "Adafactor",
    "Nadam",
    "Ftrl",
    "Lamb",
]


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    name=st.sampled_from(OPTIMIZERS),
    extra=st.sampled_from([{}, {"clipnorm": 0.1}, {"weight_decay": 0.1}, {"use_ema": True}]),
    kind=st.sampled_from(["mlp", "tagger", "lstm"]),
    reduction=st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    split=st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 25)),
    weighted=st.booleans(),
)
def test_any_model_loss_optimizer_and_split(name, extra, kind, reduction, split, weighted):
    micro, steps, rows = split
    data = regression(rows) if kind == "mlp" else sentences(rows)
    weights = np.random.default_rng(0).uniform(size=[rows] if kind == "mlp" else [rows, 8])
    options = {
        "optimizer": lambda: getattr(optimizers, name)(0.01, **extra),
        "micro": micro,
        "steps": steps,
        "sample_weight": weights.astype("float32") if weighted else None,
    }

    def make(reference):
        embedding, head = tagger(reference).layers
        middle = [layers.LSTM(6, return_sequences=True)] if kind == "lstm" else []
        return keras.Sequential([keras.Input([8], dtype="int32"), embedding, *middle, head])

    if kind == "mlp":
        compare(mlp, data, loss=losses.Huber(reduction=reduction), **options)
    else:
        loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
        compare(lambda: make(True), data, loss=loss, ours=lambda: make(False), **options)


def accumulating(model, steps=4, optimizer=None, **options):
    model.compile(optimizer or optimizers.SGD(0.1), "mse")
    return tf_accum.accumulate(model, steps, **options)


def stepped_through(data, edges):
    model = mlp()
    model.compile(optimizers.SGD(0.1), "mse")
    for start, stop in itertools.pairwise(edges):
        model.train_on_batch(*(np.concatenate([part] * 3)[start:stop] for part in data))
    return model


@pytest.mark.parametrize("as_list", [list, keras.callbacks.CallbackList])
def test_leftovers_come_before_validation_and_callbacks(as_list):
    data, seen = regression(24), {}
    model, reference = accumulating(mlp()), stepped_through(data, [0, 16, 24])
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: seen.update(logs, weights=weights_of(model))
    )
    model.history = None
    model.fit(*data, 4, 1, 0, as_list([callback]), shuffle=False, validation_data=data)
    assert_same_weights(seen["weights"], reference)
    assert seen["val_loss"] == pytest.approx(reference.evaluate(*data, verbose=0), rel=1e-5)


def test_carry():
    data, model = regression(24), accumulating(mlp(), leftover="carry")
    fit(model, data, 4, epochs=3)
    assert_same_weights(model, stepped_through(data, [0, 16, 32, 48, 64, 72]))


def test_train_on_batch_and_a_second_accumulate_keep_the_window():
    (x, y), model = regression(16), accumulating(mlp(), steps=9)
    model.train_on_batch(x[:3], y[:3])
    tf_accum.accumulate(model, 3)
    model.train_on_batch(x[3:15], y[3:15])
    model.train_on_batch(x[15:], y[15:])
    assert_same_weights(model, stepped_through((x, y), [0, 16]))


def test_windows_sized_by_tokens():
    data, model, reference = sentences(16), tagger(), tagger(True)
    for each in (model, reference):
        each.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    # The micro-batches have 32, 4, 8 and 20 tokens.
    fit(tf_accum.accumulate(model, weight_per_update=32), data, 4)
    for part in (slice(0, 4), slice(4, 16)):
        reference.train_on_batch(data[0][part], data[1][part])
    assert_same_weights(model, reference)


def test_callbacks_reach_the_real_learning_rate_and_averages():
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
        ]

    data, reference = regression(24), mlp()
    reference.compile(optimizers.SGD(0.4, use_ema=True, ema_momentum=0.5), "mse")
    model = accumulating(mlp(), optimizer=optimizers.SGD(0.4, use_ema=True, ema_momentum=0.5))
    expected, found = (
        fit(each, data, size, epochs=2, callbacks=callbacks(), validation_data=data).history
        for each, size in ((reference, 16), (model, 4))
    )
    for key, values in expected.items():
        assert found[key] == pytest.approx(values, rel=1e-5)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_mixed_float16_skips_the_update_that_overflows(wrapped_first):
    x, y = regression(32)
    y[5] = 1e30
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model, reference = mlp(), mlp()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    sgd = optimizers.SGD(0.1)
    accumulating(model, optimizer=tf_accum.AccumulatingOptimizer(sgd, 2) if wrapped_first else sgd)
    fit(model, (x, y / 4), 4)
    reference.compile(optimizers.SGD(0.1), "mse", auto_scale_loss=False)
    reference.train_on_batch(x[16:], y[16:] / 4)
    assert (int(sgd.iterations.numpy()), float(model.optimizer.dynamic_scale.numpy())) == (1, 2**14)
    assert_same_weights(model, reference, tolerance=1e-3)


class CustomStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_custom_train_step_that_uses_compute_loss(mode):
    model = compare(
        lambda: tagger(True),
        sentences(21),
        loss="sparse_categorical_crossentropy",
        ours=lambda: CustomStep([keras.Input([8], dtype="int32"), *tagger().layers]),
        mode=mode,
    )
    assert model.optimizer.components == ("NativeAccumulator", "FusedSgd")


def test_saved_tensor_hooks():
    def hooked(unpack):
        model = mlp()
        tf_accum.saved_tensors_hooks(tf.negative, unpack).apply_to(model)
        return model

    exact = compare(mlp, regression(21), ours=lambda: hooked(tf.negative))
    # Hooks that do not undo each other show that the backward pass gets what they give.
    spoilt = accumulating(hooked(lambda packed: -packed / 2))
    fit(spoilt, regression(21), 4, epochs=2)
    assert np.abs(weights_of(spoilt)[0] - weights_of(exact)[0]).max() > 1e-3


def test_compiling_again():
    data, model = regression(16), accumulating(mlp())
    model.compile(model.optimizer, losses.MeanSquaredError("sum"))
    model.optimizer.learning_rate = 0.1 / 16
    fit(model, data, 4)
    model.compile(optimizers.SGD(0.1), "mse")
    fit(model, data, 2)
    assert_same_weights(model, stepped_through(data, [0, 16, 24, 32]))


@pytest.mark.parametrize("size", [{"steps": 4}, {"weight_per_update": 8}], ids=str)
def test_a_windows_size_may_come_before_compile_and_lasts(size):
    data, model = regression(16), tf_accum.accumulate(mlp(), **size)
    for _ in range(2):
        model.compile(optimizers.SGD(0.1), "mse", run_eagerly=True)
        fit(model, data, 2)
    assert_same_weights(model, stepped_through(data, [0, 8, 16, 24, 32]))


def test_an_optimizer_that_is_wrapped_by_hand_keeps_its_component_through_compile():
    model = accumulating(mlp())
    model.compile(tf_accum.AccumulatingOptimizer("sgd", 2, component="GenericUpdate"), "mse")
    model.optimizer.build(model.weights)
    assert (model.optimizer.steps, model.optimizer.components[1]) == (4, "GenericUpdate")


def test_a_subclass_with_a_fit_of_its_own():
    class Scheduled(keras.Sequential):
        def fit(self, x, y, batch_size, epochs, **_):
            halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
            return super().fit(x, y, batch_size, epochs, 0, [halve], shuffle=False)

    compare(lambda: Scheduled([mlp()]), regression(22))


def test_a_users_callback_list_is_left_as_it_was():
    model, callbacks = accumulating(mlp()), keras.callbacks.CallbackList()
    model.history = None
    fit(model, regression(8), 4, callbacks=callbacks)
    assert (callbacks.callbacks, int(model.optimizer.iterations.numpy())) == ([], 1)


def test_the_callbacks_of_an_interrupted_fit_update_nothing_in_evaluate():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, data = accumulating(mlp()), regression(8)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    callbacks = keras.callbacks.CallbackList([stop])
    with pytest.raises(KeyboardInterrupt):
        fit(model, data, 4, callbacks=callbacks)
    model.evaluate(*data, callbacks=callbacks)
    assert int(model.optimizer.num_accumulated()) == 1


def test_no_keras_class_changes():
    classes = [
        *keras.Sequential.__mro__,
        *optimizers.Adam.__mro__,
        *losses.MeanSquaredError.__mro__,
    ]
    before = [dict(vars(cls)) for cls in classes]
    fit(accumulating(mlp(), optimizer=optimizers.Adam(use_ema=True)), regression(8), 4)
    assert [dict(vars(cls)) for cls in classes] == before


def test_bad_arguments_leave_the_model():
    model = mlp()
    with pytest.raises(TypeError, match="Keras model"):
        tf_accum.accumulate(None, 4)
    model.compile(optimizers.SGD(), "mse")
    for options, message in [
        ({"steps": -1}, "steps"),
        ({"steps": 4, "leftover": "drop"}, "leftover"),
        ({"memory_limit": 6}, "means 6 bytes"),
        *(({flag: "no"}, f"{flag} must be True") for flag in ("noise_scale", "merge_rows")),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tf_accum.accumulate(model, **options)
    assert type(model.optimizer) is optimizers.SGD


def test_another_backend(monkeypatch):
    model = mlp()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        tf_accum.accumulate(model, 4)


def test_a_callback_may_change_the_steps():
    data, model = regression(16), accumulating(mlp(), steps=2)
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: tf_accum.accumulate(model, 4))
    fit(model, data, 4, epochs=2, callbacks=[grow])
    assert_same_weights(model, stepped_through(data, [0, 8, 16, 32]))


def test_a_callback_may_begin_accumulating():
    data, model = regression(24), mlp()
    model.compile(optimizers.SGD(0.1), "mse")
    begin = keras.callbacks.LambdaCallback(on_train_begin=lambda _: tf_accum.accumulate(model, 4))
    fit(model, data, 4, epochs=2, callbacks=[begin])
    assert_same_weights(model, stepped_through(data, [0, 16, 24, 40, 48]))


def test_a_loss_without_gradients_is_refused():
    model = mlp()
    model.compile("sgd", lambda y, p: tf.cast(tf.argmax(p, -1), tf.float32))
    with pytest.raises(ValueError, match="No gradients"):
        fit(tf_accum.accumulate(model, 2), regression(8), 4)


@pytest.mark.parametrize("make", [optimizers.AdamW, optimizers.Muon])
def test_an_unused_variable_is_named_and_left_alone(make):
    if make is optimizers.Muon and not hasattr(make(), "adam_weight_decay"):
        pytest.skip("this Keras's Muon has no decay of its own")

    def with_unused():
        model = mlp()
        model.layers[0]._tracker.unlock()
        model.layers[0].add_weight([2, 2], "ones", name="unused", constraint="unit_norm")
        return model

    def optimizer():
        if make is optimizers.AdamW:
            return make(0.1, weight_decay=0.5)
        return make(
            0.1, weight_decay=None, adam_weight_decay=0.5, exclude_layers=["kernel", "unused"]
        )

    reference, model = with_unused(), accumulating(with_unused(), optimizer=optimizer())
    reference.compile(optimizer(), "mse")
    fit(reference, regression(24), 16)
    with pytest.warns(UserWarning, match=r"Gradients do not exist.*unused"):
        fit(model, regression(24), 4)
    assert_same_weights(model, reference)


def test_a_step_of_its_own_sees_the_weights_after_the_update():
    class Clipping(CustomStep):
        def train_step(self, data):
            logs = super().train_step(data)
            for weight in self.trainable_weights:
                weight.assign(tf.clip_by_value(weight, -0.3, 0.3))
            return logs

    for mode in MODES:
        compare(lambda: Clipping([keras.Input([3]), mlp()]), regression(12), steps=1, mode=mode)


def test_an_evaluation_in_mid_epoch_leaves_the_window():
    data, model = regression(24), accumulating(mlp())
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.evaluate(*data, verbose=0)
    )
    fit(model, data, 4, callbacks=[look])
    assert_same_weights(model, stepped_through(data, [0, 16, 24]))


def test_leftovers_are_applied_though_the_train_function_is_wrapped():
    data, model = regression(24), accumulating(mlp())
    model.make_train_function()
    inner = model.train_function
    model.train_function = lambda iterator: dict(inner(iterator))
    fit(model, data, 4, epochs=2)
    assert_same_weights(model, stepped_through(data, [0, 16, 24, 40, 48]))


def test_the_suggested_steps_can_be_taken_from_the_logs():
    (x, y), model = regression(16), accumulating(mlp(), noise_scale=True)
    suggested = fit(model, (x, y + 2), 4).history["suggested_steps"][-1]
    assert tf_accum.accumulate(model, suggested).optimizer.steps == suggested
