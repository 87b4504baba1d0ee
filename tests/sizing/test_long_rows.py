"""Whole models whose rows do not fit even one at a time, beside plain Keras."""

import dataclasses
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.sizing.rigs import MIB, Trap, Trapped, assert_fit_alike, said, sizer_of, twins
from tests.split.comparing import assert_same_logs, slow
from tests.support import assert_same_weights, mirrored
from tf_accum.compiler.memory.liveness import UPDATE
from tf_accum.compiler.nest.fitting import Fitting
from tf_accum.runtime.meters import HostMeter
from tf_accum.training.sizing.attempts import Attempts
from tf_accum.training.sizing.monitor import Monitor

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, WORDS, LIMIT = keras.layers, 2000, "2MiB"
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def text(rows, length=251):
    random = np.random.default_rng(length)
    return random.integers(1, WORDS, [2, rows, length], "int32")


def decoder(rate=0.1, masks=False, heads=2, **options):
    """A row of 251 tokens takes about 9 MiB."""
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(WORDS, 8, mask_zero=masks, **options)(tokens)
    attention = layers.MultiHeadAttention(heads, 4, dropout=rate, **options)
    x = layers.Add(**options)([x, attention(x, x, use_causal_mask=True)])
    x = layers.Dense(8, "tanh", name="inner", **options)(x)
    return keras.Model(tokens, layers.Dense(WORDS, name="head", **options)(x))


def language_models(make=decoder, **options):
    compiling = {"loss": ENTROPY, "weighted_metrics": ["accuracy"]}
    options = {"memory_limit": LIMIT} | options
    return twins(lambda _: make(), compiling=lambda _: compiling, **options)


def convolutions(blocks=12, length=2048, kind=keras.Model):
    """Each of its tensors has 64 KiB."""
    x = given = keras.Input([length, 8])
    for _ in range(blocks):
        x = x + 0.3 * layers.Dropout(0.1)(layers.Conv1D(8, 3, 1, "same", activation="tanh")(x))
    return kind(given, x)


def signals(rows, length=2048):
    return np.random.default_rng(0).normal(size=[2, rows, length, 8]).astype("float32")


def both_ways(_, pairs):
    logits = tf.matmul(pairs[:, :4], pairs[:, 4:], transpose_b=True)
    labels = tf.range(tf.shape(logits)[0])
    return ENTROPY(labels, logits) + ENTROPY(labels, tf.transpose(logits))


def room_of(model, name="train_step"):
    return sizer_of(model, name).latest[1].way.room


@pytest.mark.parametrize(
    ("mode", "batch"), [("graph", 2), slow("graph", 1), slow("xla", 2), slow("eager", 1)]
)
def test_fit_gives_plain_keras_with_its_dropout_and_metrics(mode, batch, caplog):
    pair = language_models(mode=mode)
    assert_fit_alike(pair, *text(2 * batch - 1 + (batch == 1)), batch_size=batch)
    assert room_of(pair[0])
    assert "with tiles or recomputation" in said(caplog)[0]
    explained = tf_accum.explain(pair[0])
    assert re.search(r"Tiled: \[(1, )?251, 2000\] as .* in layer 'head'", explained)
    assert re.search(r"Extra time: about \d+%", explained)


@pytest.mark.slow
def test_evaluate_and_predict_are_tiled_too():
    def make():
        model = decoder()
        return keras.Model(model.input, keras.ops.logsumexp(model.output, -1))

    pair, (x, y) = twins(lambda _: make(), memory_limit=LIMIT), text(3)
    assert_same_logs(*(model.evaluate(x, y / WORDS, 2, 0) for model in pair))
    np.testing.assert_allclose(*(model.predict(x, 2, 0) for model in pair), 1e-5)
    assert room_of(pair[0], "test_step") and room_of(pair[0], "predict_step")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2])
def test_the_limit_holds_beside_a_given_size(rows):
    ours, plain = language_models(memory_limit="8MiB", micro_batch_size=2)
    for _ in range(3):
        ours.train_on_batch(*(batch := text(rows, 1024)))
    peaks = [peak_bytes(model.train_on_batch, *batch) for model in (ours, plain)]
    assert peaks[0] < 8 * MIB < peaks[1] / 4


@pytest.mark.slow
def test_lengths_that_vary_share_few_graphs():
    def batches():
        spec = (tf.TensorSpec([None, None], tf.int32),) * 2
        lengths = 300, 280, 311, 190, 251, 12, 305
        own = tf.data.Dataset.from_generator(
            lambda: (tuple(text(2, n)) for n in lengths), output_signature=spec
        )
        return [own.apply(tf.data.experimental.assert_cardinality(len(lengths)))]

    assert_fit_alike(pair := language_models(), batches)
    assert len({each.way.room for each in sizer_of(pair[0]).decisions.chosen} - {None}) == 1


@pytest.mark.parametrize(("limit", "shelves"), [slow("1.5MiB", False), slow("750KiB", True)])
def test_recomputation_and_then_the_shelf(limit, shelves):
    pair = twins(lambda _: convolutions(24), memory_limit=limit)
    assert_fit_alike(pair, *signals(3), batch_size=2)
    explained = tf_accum.explain(pair[0])
    assert "Recomputed: " in explained and ("Shelved: " in explained) == shelves


@pytest.mark.slow
def test_stages_of_batch_normalization():
    def make():
        stack = layers.Embedding(WORDS, 8), layers.BatchNormalization(), layers.Dense(WORDS)
        return keras.Sequential([keras.Input([251], dtype="int32"), *stack])

    assert_fit_alike(pair := language_models(make), *text(6), batch_size=3)
    assert room_of(pair[0]) and "TwoPasses" in tf_accum.explain(pair[0])


@pytest.mark.slow
def test_trimming():
    x, y = text(4)
    for row, length in zip(x, (251, 30, 200, 90), strict=True):
        row[length:] = 0
    pair = language_models(lambda: decoder(0, masks=True), trim_padding=True)
    assert_fit_alike(pair, x, y, batch_size=4, epochs=2, sample_weight=np.float32(x > 0))
    assert room_of(pair[0]) and "Training is trimmed" in tf_accum.explain(pair[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_quantized", [False, True])
def test_lora_on_plain_and_quantized_weights(is_quantized):
    def make():
        model = decoder()
        for layer in map(model.get_layer, ("inner", "head")):
            if is_quantized:
                layer.quantize("int8")
            layer.enable_lora(2)
        return model

    assert_fit_alike(pair := language_models(make), *text(4), batch_size=2, tolerance=1e-4)
    assert "Tiled: " in tf_accum.explain(pair[0])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy):
    def optimizer():
        own = keras.optimizers.SGD(1.0)
        return keras.optimizers.LossScaleOptimizer(own, 128) if policy == "mixed_float16" else own

    pair = language_models(
        lambda: decoder(dtype=policy), optimizer=optimizer, memory_limit="1.5MiB"
    )
    assert_fit_alike(pair, *text(2), batch_size=2, tolerance=1e-2)
    assert "Tiled: " in tf_accum.explain(pair[0])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 3])
def test_replicas_of_which_one_may_have_no_row(rows):
    pair = language_models(lambda: decoder(0), strategy=mirrored())
    assert_fit_alike(pair, *text(rows), batch_size=2)
    assert room_of(pair[0])


@pytest.mark.slow
def test_hooks_and_windows_of_batches():
    pair, seen = (
        language_models(lambda: decoder(0), steps=2, micro_batch_size="auto", merge_rows=True),
        [],
    )
    head = pair[0].get_layer("head").kernel
    pair[0].optimizer.register_hook(head, lambda grad: seen.append(grad.shape) or grad)
    x, y = text(4)
    pair[0].fit(x, y, 2, shuffle=False, verbose=0)
    with_merged = language_models(lambda: decoder(0), memory_limit=None, merge_rows=True)[0]
    with_merged.fit(x, y, 4, shuffle=False, verbose=0)
    assert_same_weights(pair[0], with_merged, 2e-5)
    assert room_of(pair[0]) and seen


@pytest.mark.slow
def test_a_symmetric_loss_over_pairs_leaves_the_towers_their_micro_batches():
    def make(_):
        return keras.Sequential([keras.Input([8]), layers.Dense(512, "tanh"), layers.Dense(8)])

    pair, x = (
        twins(make, both_ways, compiling=lambda _: {}, memory_limit=LIMIT),
        signals(1, 1500)[0, 0],
    )
    assert_fit_alike(pair, x, x, batch_size=1500, epochs=2)
    way = sizer_of(pair[0]).latest[1].way
    assert way.room and way.size > 16


@pytest.mark.slow
def test_a_sparse_gradient_is_not_taken_for_pairs():
    stack = layers.Embedding(WORDS, 8), layers.Dense(256, "tanh"), layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input([32], dtype="int32"), *stack, layers.Dense(8)])
    model.compile("adam", both_ways)
    tf_accum.accumulate(model, memory_limit="12MiB")
    explained = tf_accum.explain(model, *text(2048, 32))
    assert "Tiled: [2048, 2048]" in explained and "is held" not in explained


@pytest.mark.slow
def test_a_row_that_runs_out_of_memory_is_cut_further(monkeypatch):
    def run(attempts, decision, step, original=Attempts.run):
        trap.most = np.inf if decision.way.room else 0
        return original(attempts, decision, step)

    def make():
        model = decoder()
        return keras.Model(
            model.input, model.get_layer("head")(Trapped(trap)(model.get_layer("inner").output))
        )

    trap = Trap()
    pair = language_models(make, memory_limit=None)
    monkeypatch.setattr(Attempts, "run", run)
    assert_fit_alike(pair, *text(2), batch_size=1, between=lambda: setattr(trap, "most", np.inf))
    assert trap.failures == 1 and "ran out of memory" in tf_accum.explain(pair[0])


@pytest.mark.slow
def test_a_trainer_resumes_in_the_same_room_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Monitor, "is_watching", lambda *_: False
    )  # So small a limit is in its noise.

    def trainer(folder):
        keras.utils.set_random_seed(0)
        data = tf.data.Dataset.from_tensor_slices(tuple(text(8))).batch(2)
        options = {"memory_limit": LIMIT, "checkpoint_dir": tmp_path / folder, "progress": False}
        return tf_accum.Trainer(decoder(), "adam", ENTROPY, data, **options)

    (unbroken := trainer("first")).train()
    trainer("second").train(2)
    resumed = trainer("second")
    (stored,) = sizer_of(resumed.model).decisions.chosen
    resumed.train()
    assert dataclasses.astuple(stored) == dataclasses.astuple(sizer_of(unbroken.model).latest[1])
    assert_same_weights(resumed.model, unbroken.model, 0)


def test_gradients_that_alone_pass_the_limit_are_refused_at_once(monkeypatch):
    monkeypatch.setattr("tf_accum.training.sizing.forecast.Fitting", None)
    for size in ("auto", 2):
        model, _ = language_models(memory_limit="50KiB", micro_batch_size=size)
        said = (
            "gradients alone need 7.* KiB. The parameters take .* use LoRA; or raise memory_limit"
        )
        with pytest.raises(tf.errors.ResourceExhaustedError, match=said):
            model.train_on_batch(*text(4))


def with_free_memory(monkeypatch, count):
    monkeypatch.setattr(HostMeter, "free", lambda _: (count, "the container"))


@pytest.mark.parametrize("is_mirrored", [False, slow(True)])
def test_an_optimizer_that_cannot_fit_is_refused_before_it_is_built(monkeypatch, is_mirrored):
    """Its 1 MiB of weights would give Adam 2 MiB."""
    with (mirrored() if is_mirrored else tf.distribute.get_strategy()).scope():
        model = keras.Sequential([keras.Input([512]), layers.Dense(512, use_bias=False)])
        model.compile("adam", "mse")
    tf_accum.accumulate(model)
    x, said = np.ones([2, 512]), "state alone needs 2.0 MiB.* the container has 1.5 MiB free"
    with monkeypatch.context() as patch:
        with_free_memory(patch, 3 * MIB // 2)
        with pytest.raises(tf.errors.ResourceExhaustedError, match=said):
            model.fit(x, x, verbose=0)
    assert not model.optimizer.built
    model.fit(x, x, verbose=0)
    assert model.optimizer.iterations.numpy() == 1


class Unusual(keras.optimizers.Adam):
    """Its config does not give another like it."""

    def __init__(self, required):
        super().__init__()


@pytest.mark.parametrize("make", [keras.optimizers.Adafactor, lambda: Unusual(1)])
def test_an_optimizer_is_refused_only_for_state_that_it_is_known_to_make(monkeypatch, make):
    """Adafactor has one tensor as large as the weights."""
    model = keras.Sequential([keras.Input([512]), layers.Dense(512, use_bias=False)])
    model.compile(make(), "mse")
    with_free_memory(monkeypatch, 3 * MIB // 2)
    tf_accum.accumulate(model).optimizer.build(model.trainable_weights)
    assert model.optimizer.built


@pytest.mark.slow
def test_the_real_step_plans_as_its_forecast_did_with_an_update_that_is_not_fused(monkeypatch):
    plans, within = [], Fitting.within

    def watched(*args, **kwargs):
        nested = within(*args, **kwargs)
        plans.append(sorted((each.owner, each.bytes) for each in nested.profile.buffers))
        return nested

    monkeypatch.setattr(Fitting, "within", watched)
    model = keras.Sequential([keras.Input([512, 128]), layers.Dense(WORDS)])
    model.compile("adafactor", ENTROPY)
    tf_accum.accumulate(model, memory_limit="5MiB")
    model.train_on_batch(np.ones([1, 512, 128]), text(1, 512)[0])
    forecast, real = plans
    assert real == forecast and dict(real)[UPDATE] > 4 * model.count_params()
