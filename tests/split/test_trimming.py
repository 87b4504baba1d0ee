"""`trim_padding=True` gives plain Keras's results from fewer positions."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import tf_accum
from tests.split import padded
from tests.split.comparing import Diary, assert_same_logs, pair, slow
from tests.split.padded import ROWS, WIDTH, WORDS, Meter, labels, meter_of, positions_in, text
from tests.support import assert_same_weights, mirrored
from tf_accum.training.padding.bands import Sorted
from tf_accum.training.padding.layout import Layout

pytestmark = pytest.mark.filterwarnings("error:Padding is not trimmed")
ENTROPY = "sparse_categorical_crossentropy"
Entropy = keras.losses.SparseCategoricalCrossentropy


def twins(make, loss=ENTROPY, metrics=("accuracy",), **options):
    return pair(
        make,
        lambda: keras.optimizers.Adam(0.01, epsilon=1e-3),
        loss,
        compiling=lambda: {"weighted_metrics": list(metrics)},
        trim_padding=True,
        **options,
    )


def assert_trims_alike(models, x, y, weights=None, *, share=0.6, batch_size=ROWS, logs=True):
    diaries, data = (Diary(), Diary()), {"x": x, "y": y, "sample_weight": weights}
    options = {"batch_size": batch_size, "shuffle": False, "verbose": 0}
    seen = []
    for model, diary in zip(models, diaries, strict=True):
        keras.utils.set_random_seed(0)
        fit = functools.partial(model.fit, **data, **options, callbacks=[diary])
        seen.append(positions_in(model, fit))
    assert_same_weights(*models, 1e-5)
    assert_same_logs(*(diary.entries[0 if logs else -1 :] for diary in diaries))
    assert seen[0] <= share * seen[1]
    assert "Training is trimmed" in tf_accum.explain(models[0])


@pytest.mark.parametrize("mode", ["eager", slow("graph"), slow("xla")])
def test_masked_tokens_and_their_metric_keep_the_batchs_divisor(mode):
    assert_trims_alike(twins(padded.tagger, mode=mode), text(), labels(ROWS, WIDTH))


@pytest.mark.parametrize("mode", [slow("eager"), "graph", slow("xla")])
def test_a_loss_that_divides_by_the_padded_length_still_does(mode):
    assert_trims_alike(twins(padded.Decoder, mode=mode), *padded.next_words())


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_other_reductions(reduction):
    models = twins(padded.Decoder, Entropy(reduction=reduction))
    assert_trims_alike(models, *padded.next_words())


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 64, "auto"])
def test_an_encoder_with_positions_and_an_uneven_last_batch(size):
    models = twins(padded.encoder, size=size)
    assert_trims_alike(models, text(), labels(), share=0.8, batch_size=9)


@pytest.mark.parametrize("mode", ["graph", slow("eager"), slow("xla")])
def test_evaluation_and_the_order_of_predictions(mode):
    ours, plain = twins(padded.pooled, mode=mode)
    x, found = text(), []
    for run in (
        lambda model: model.evaluate(x, labels(), verbose=0),
        lambda model: model.predict(x, verbose=0),
    ):
        assert positions_in(ours, lambda run=run: found.append(run(ours))) < 0.6 * x.size
        assert found[-1] == pytest.approx(run(plain), abs=1e-6)


def masked_floats():
    stack = layers.Masking(-1.0), Meter(), layers.Bidirectional(layers.GRU(3))
    return keras.Sequential([keras.Input([WIDTH, 2]), *stack, layers.Dense(3, "softmax")])


class OwnMask(layers.Layer):
    def call(self, ids, x):
        kept = ops.cast(ops.not_equal(ids, 1), x.dtype)[..., None]
        return ops.sum(x * kept, 1)


def own_mask():
    ids = keras.Input([None], dtype="int32")
    x = OwnMask()(ids, Meter()(layers.Embedding(WORDS, 6)(ids)))
    return keras.Model(ids, layers.Dense(3, "softmax")(x))


def with_features():
    """The features are as wide as the text by chance."""
    ids, features = keras.Input([WIDTH], dtype="int32"), keras.Input([WIDTH])
    x = layers.GlobalAveragePooling1D()(Meter()(layers.Embedding(WORDS, 6, mask_zero=True)(ids)))
    return keras.Model([ids, features], layers.Dense(3, "softmax")(ops.hstack([x, features])))


def two_texts():
    inputs = [keras.Input([width], dtype="int32") for width in (WIDTH, 40)]
    words, meter = layers.Embedding(WORDS, 6, mask_zero=True), Meter()
    x = [layers.GlobalAveragePooling1D()(meter(words(each))) for each in inputs]
    return keras.Model(inputs, layers.Dense(3, "softmax")(ops.hstack(x)))


def named_mask():
    ids, mask = keras.Input([None], dtype="int32"), keras.Input([None], name="padding_mask")
    x = Meter()(layers.Embedding(WORDS, 6)(ids)) * ops.expand_dims(mask, -1)
    return keras.Model([ids, mask], layers.Dense(3, "softmax")(ops.sum(x, 1)))


def floats():
    return np.where(text()[..., None] > 0, np.random.default_rng(0).random([ROWS, WIDTH, 2]), -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (masked_floats, floats().astype("float32")),
        (own_mask, np.where(text() == 0, 1, np.maximum(text(), 2))),
        (with_features, [text(), np.ones([ROWS, WIDTH], "float32")]),
        (two_texts, [text(), text(width=40, seed=1) * (np.arange(40) < 9)]),
        (named_mask, [labels(ROWS, WIDTH), (text() > 0).astype("float32")]),
        (padded.pooled, text().astype("float64")),
    ],
)
def test_each_way_to_mark_padding(make, x):
    assert_trims_alike(twins(make), x, labels(), share=0.8)


@pytest.mark.slow
def test_targets_that_mark_the_padding_are_heeded_in_every_row():
    y = np.where(text() > 0, labels(ROWS, WIDTH), -100)
    y[0, 9] = 1
    models = twins(lambda: padded.tagger(mask_zero=False), Entropy(ignore_class=-100), ())
    assert_trims_alike(models, text(), y)


@pytest.mark.slow
def test_weights_on_the_padding_and_rows_with_holes_or_no_tokens():
    x, y, weights = padded.next_words()
    weights[0, 8] = x["padding_mask"][1, 7] = 1
    x["padding_mask"][2] = x["padding_mask"][3, 0] = 0
    assert_trims_alike(twins(padded.Decoder), x, y, weights, share=0.8)


@pytest.mark.slow
def test_an_output_for_each_token_beside_one_for_each_row():
    def make():
        ids = keras.Input([WIDTH], dtype="int32")
        x = Meter()(layers.Embedding(WORDS, 6, mask_zero=True)(ids))
        whole = layers.Dense(3, "softmax", name="row")(layers.GlobalAveragePooling1D()(x))
        return keras.Model(ids, [layers.Dense(3, "softmax", name="token")(x), whole])

    models = twins(make, [ENTROPY, ENTROPY], [["accuracy"], ["accuracy"]])
    assert_trims_alike(models, text(), [labels(ROWS, WIDTH), labels()])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_batches_of_different_widths(mode):
    def batches():
        for seed, width in enumerate((12, 20, 7, 40)):
            yield text(width=width, seed=seed), labels(ROWS, width)

    spec = tf.TensorSpec([None, None], tf.int32)
    data = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    data = data.apply(tf.data.experimental.assert_cardinality(4))
    models = twins(lambda: padded.tagger(width=None), mode=mode)
    assert_trims_alike(models, data, None, batch_size=None)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, "auto"])
def test_a_function_of_the_users_keeps_nothing_of_the_trial(size):
    class Calling(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking, self.dense = True, layers.Dense(6)
            self.dense.build([None, 6])
            self.functions = {"dense": tf.function(lambda x: self.dense(x))}

        def call(self, x):
            return self.functions["dense"](x)

    models = twins(lambda: padded.pooled(Calling()), size=size)
    assert_trims_alike(models, text(), labels(), share=0.8, batch_size=9)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_rounding_is_not_taken_for_a_difference(policy):
    keras.config.set_dtype_policy(policy)
    try:
        ours, plain = twins(padded.Decoder)
    finally:
        keras.config.set_dtype_policy("float32")
    losses = []
    for model in (ours, plain):
        keras.utils.set_random_seed(0)
        # The longest cut is then too near the whole to show the loss's divisor.
        losses.append(model.train_on_batch(*padded.next_words(width=62))[0])
    assert losses[0] == pytest.approx(losses[1], 1e-2)
    assert "Training is trimmed" in tf_accum.explain(ours)


@pytest.mark.slow
def test_replicas_trim_their_own_rows():
    models = twins(padded.tagger, strategy=mirrored())
    # Within an epoch, Keras logs the mean of the replicas' results.
    assert_trims_alike(models, text(), labels(ROWS, WIDTH), share=0.8, batch_size=21, logs=False)


@pytest.mark.slow
def test_a_window_of_several_batches():
    x, y, weights = padded.next_words()
    ours, plain = pair(padded.Decoder, loss=ENTROPY, steps=2, trim_padding=True)
    for model, batch_size in ((ours, ROWS // 2), (plain, ROWS)):
        keras.utils.set_random_seed(0)
        model.fit(x, y, batch_size, sample_weight=weights, shuffle=False, verbose=0)
    assert_same_weights(ours, plain, 1e-6)
    assert "Training is trimmed" in tf_accum.explain(ours)


@pytest.mark.slow
def test_a_trainer_trims():
    ours, plain = pair(padded.pooled, loss=ENTROPY)
    data = tf.data.Dataset.from_tensors((text(), labels())).repeat(3)
    optimizer, options = keras.optimizers.SGD(0.1), {"trim_padding": True, "progress": False}
    tf_accum.Trainer(ours, optimizer, ENTROPY, data, **options).train()
    plain.fit(data, shuffle=False, verbose=0)
    assert_same_weights(ours, plain, 1e-6)
    assert "Training is trimmed" in tf_accum.explain(ours)


@pytest.mark.slow
def test_no_two_tokens_share_a_random_number_and_the_seeds_move_once():
    drawn = []

    @tf_accum.row_wise
    class Noting(layers.Layer):
        def call(self, noise):
            noted = tf.numpy_function(lambda x: drawn.extend(x.ravel()) or x, [noise], noise.dtype)
            return noise + 0 * tf.reshape(noted, tf.shape(noise))

    class Drawing(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking, self.seeds = True, keras.random.SeedGenerator(0)
            self.noting = Noting(dtype="float64")

        def call(self, x):
            noise = keras.random.uniform(ops.shape(x), dtype="float64", seed=self.seeds)
            return x * ops.cast(self.noting(noise), x.dtype)

    ours, plain = twins(lambda: padded.pooled(Drawing()))
    for _ in range(2):
        drawn.clear()
        ours.fit(text(), labels(), verbose=0)
    assert 6 * np.count_nonzero(text()) <= len(set(drawn)) == len(drawn) < 4 * text().size
    plain.fit(text(), labels(), epochs=2, verbose=0)
    assert np.array_equal(ours.layers[2].seeds.state, plain.layers[2].seeds.state)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_run_with_dropout_is_trimmed_and_repeats(mode):
    def run():
        model = twins(lambda: padded.pooled(layers.Dropout(0.5)), mode=mode)[0]
        model.fit(text(), labels(), epochs=2, shuffle=False, verbose=0)
        assert "Training is trimmed" in tf_accum.explain(model)
        return model

    assert_same_weights(run(), run(), 0)


@pytest.mark.slow
def test_an_automatic_size_takes_more_rows_of_fewer_tokens():
    x = text(256, 64) * (np.arange(64) < 4)
    x[0] = 1
    model = twins(lambda: padded.pooled(width=64), size="auto", memory_limit="1GiB")[0]
    sizer = vars(model)["_tf_accum_loop"].step.automatic.sizers["train_step"]
    model.fit(x, labels(256), 256, verbose=0)
    sizer.decisions.fail(sizer.latest[1], sizer.latest[0], 16)
    positions_in(model, lambda: model.fit(x, labels(256), 256, verbose=0))
    assert "at most 8 full rows' tokens" in tf_accum.explain(model)
    assert 8 < int(meter_of(model).most[0]) <= 8 * 64 // 4


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 70), max_size=40),
    size=st.integers(1, 50),
    fixed=st.sampled_from([0, 0.1, 1]),
    compiles=st.booleans(),
    by_tokens=st.booleans(),
)
def test_bands_keep_every_token_within_the_size(lengths, size, fixed, compiles, by_tokens):
    x = (np.arange(70) < np.reshape(lengths, [-1, 1])) * np.arange(1, len(lengths) + 1)[:, None]
    layout = Layout({0: 0}, [0], 1, fixed=fixed)
    own = Sorted([tf.constant(x)], size, layout, compiles=compiles, by_tokens=by_tokens)
    order, edges, (widths,) = *own.bands[:2], own.bands.widths.values()
    shapes = list(zip(np.diff(edges), widths.numpy(), strict=True))
    assert sorted(order.numpy()) == list(range(len(x))) and edges[-1] == len(x)
    assert np.all(np.take(lengths, order) <= np.repeat(widths, np.diff(edges)))
    assert len({width for _, width in shapes}) <= 16
    assert int(own.tokens) == sum(rows * width for rows, width in shapes)
    for rows, width in shapes:
        assert rows * (fixed + (1 - fixed) * width / 70 if by_tokens else 1) <= size + 1e-9


def test_bad_arguments():
    model = padded.pooled()
    model.compile("sgd", ENTROPY)
    with pytest.raises(TypeError, match="trim_padding must be True or False, but is 'yes'"):
        tf_accum.accumulate(model, trim_padding="yes")
    with pytest.raises(ValueError, match="trim_padding applies to batches that are split"):
        tf_accum.accumulate(model, 4, trim_padding=True)
