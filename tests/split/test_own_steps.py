"""A model's own `train_step`, `compute_loss` and `call` run unchanged, on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.split.comparing import Gauge, assert_fits_alike, gauged, mlp, most_rows, pair, slow
from tests.support import assert_same_weights, fit, mirrored, regression, sentences

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, optimizers = keras.layers, keras.optimizers
X, Y = regression(22)
modes = pytest.mark.parametrize("mode", ["graph", slow("eager"), slow("xla")])


def gan(recurrent=False, **options):
    middle = [layers.Reshape([2, 2]), layers.GRU(3)] if recurrent else [layers.Dropout(0.2)]
    generator = gauged(layers.Dense(4, "tanh"), layers.Dense(3))
    return coupled.Gan(
        generator, gauged(layers.Dense(4, "silu"), *middle, layers.Dense(1)), **options
    )


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "graph"),
        slow({}, "eager"),
        slow({"penalty": 1.0}, "graph"),
        slow({"penalty": 1.0}, "eager"),
        slow({"shares_tape": True}, "graph"),
        slow({"shares_tape": True, "recurrent": True}, "graph"),
        slow({"shares_tape": True, "recurrent": True}, "eager"),
        slow({"shares_tape": True, "recurrent": True}, "xla"),
    ],
)
def test_a_gan(options, mode):
    twins = pair(lambda: gan(**options), mode=mode)
    assert_fits_alike(twins, X, Y, batch_size=11, updates=False)


@pytest.mark.slow
def test_a_gan_on_replicas_and_with_no_compiled_optimizer():
    twins = pair(gan, lambda: None, None, 3, strategy=mirrored(), shares_strategy=True)
    assert_fits_alike(twins, X[:16], Y[:16], batch_size=16, size=3, updates=False)


class ByHand(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            predicted = self(data[0], training=True)
            loss = tf.sqrt(self.compute_loss(*data[:2], predicted)) + tf.reduce_max(predicted)
        grads, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.1)
        self.optimizer.apply(grads, self.trainable_weights)
        self.weights[0].assign(0.9 * self.weights[0])
        return {"loss": loss, "norm": norm, "size": tf.norm(self.weights[1])}


@modes
def test_a_step_that_clips_by_hand_and_then_changes_a_weight(mode):
    assert_fits_alike(pair(lambda: mlp(ByHand), mode=mode), X, Y, batch_size=11)


class Retrieval(keras.Model):
    """Its candidates are more than its queries, and one layer serves both towers."""

    def __init__(self):
        super().__init__()
        self.shared = layers.Dense(3)
        self.queries = keras.Sequential([layers.Dense(4, "tanh"), Gauge(), self.shared])
        self.candidates = keras.Sequential([layers.Dense(4, "tanh"), Gauge(), self.shared])

    def call(self, x):
        return self.queries(x["query"]) @ tf.transpose(self.candidates(x["candidate"]))


@modes
@pytest.mark.parametrize("known", [True, slow(False)])
def test_towers_with_different_numbers_of_rows(mode, known):
    def batches():
        for queries, candidates in ((9, 22), (7, 13)) if not known else [(9, 22)]:
            yield {"query": X[:queries], "candidate": Y[:candidates]}, np.arange(queries)

    loss = keras.losses.SparseCategoricalCrossentropy(True)
    twins = pair(Retrieval, loss=loss, mode=mode)
    for model in twins:
        keras.utils.set_random_seed(0)
        if known:
            model.train_on_batch(*next(batches()))
        else:
            model.fit(batches(), shuffle=False, verbose=0)
    assert_same_weights(*twins)
    assert most_rows(twins[0]) == 4


class CandidatesInLoss(Retrieval):
    def call(self, x):
        return self.queries(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return tf.reduce_mean(coupled.info_nce(self.candidates(y), y_pred))


class Remembering(keras.Model):
    """Its call leaves tensors behind, and its step takes the gradient of one."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = mlp(), layers.Dense(2), layers.Dense(2)

    def call(self, x):
        self.hidden = self.body(x)
        self.extras = {"unused": [self.spare(self.hidden)]}
        return self.head(tf.tanh(self.hidden))

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            loss = self.compute_loss(*data[:2], self(data[0])) + tf.math.reduce_std(self.hidden)
        grads = tape.gradient(loss, self.trainable_weights)
        assert [grad is None for grad in grads] == [False] * 6 + [True] * 2
        self.optimizer.apply(grads[:6], self.trainable_weights[:6])
        unused = tf.reduce_sum(self.extras["unused"][0])
        return {"loss": loss, "slope": tf.norm(tape.gradient(loss, self.hidden)), "unused": unused}


@modes
@pytest.mark.parametrize("kind", [slow(CandidatesInLoss), Remembering])
def test_subclassed_models(kind, mode):
    assert_fits_alike(pair(kind, mode=mode), X, Y, batch_size=11)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_masks_and_repeated_ids_pass_through_blocks(mode):
    class Positioned(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking, self.table = True, layers.Embedding(8, 4)

        def call(self, x):
            return x + self.table(tf.range(tf.shape(x)[1]))

    def make():
        stack = layers.Embedding(20, 4, mask_zero=True), Positioned(), layers.Dense(4, "softmax")
        return gauged(*stack, shape=[None], dtype="int32")

    tokens, labels = sentences(22)

    def data():
        batches = [(tokens[:11], labels[:11]), (tokens[11:, :6], labels[11:, :6])]
        return [iter(batches)]

    twins = pair(
        make,
        lambda: optimizers.Adagrad(0.05, 1e-3),
        "sparse_categorical_crossentropy",
        mode=mode,
        compiling=lambda: {"metrics": ["accuracy"]},
        component="TwoPasses",
    )
    assert_fits_alike(twins, lambda: [(each for each in data()[0])], epochs=1)


@pytest.mark.parametrize("activation", ["softmax", slow("sigmoid"), slow(tf.nn.softmax)])
def test_a_cross_entropy_still_finds_the_logits(activation):
    def make():
        return gauged(layers.Dense(2), layers.Rescaling(300.0), layers.Activation(activation))

    loss = "binary_crossentropy" if activation == "sigmoid" else "categorical_crossentropy"
    twins = pair(make, lambda: optimizers.SGD(1e-4), loss, component="TwoPasses")
    assert_fits_alike(twins, X, np.float32(Y > 0), batch_size=11)
    assert twins[0].history.history["loss"][0] > 30


@pytest.mark.parametrize("policy", ["mixed_float16", slow("mixed_bfloat16")])
def test_mixed_precision(policy):
    x, y = regression(64)
    y[40] = 1e30 if policy == "mixed_float16" else 1
    keras.mixed_precision.set_global_policy(policy)
    try:
        twins = pair(mlp, loss=coupled.info_nce)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert_fits_alike(twins, x, y / 8, batch_size=32, logs=False, tolerance=1e-3)
    if policy == "mixed_float16":
        assert [float(each.optimizer.dynamic_scale.numpy()) for each in twins] == [2**13] * 2


@pytest.mark.slow
def test_a_trainer_resumes_two_passes_to_the_same_bits(tmp_path):
    def run(folder, *stops):
        for updates in stops:
            keras.utils.set_random_seed(0)
            model = gauged(layers.Dense(4), layers.Dropout(0.5), layers.Dense(2))
            data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(11).repeat()
            options = {"micro_batch_size": 4, "checkpoint_dir": tmp_path / folder}
            tf_accum.Trainer(model, "sgd", coupled.cox, data, **options).train(updates)
        return model

    whole = run("whole", 4)
    assert_same_weights(run("resumed", 1, 4), whole, tolerance=0)
    plain = pair(lambda: gauged(layers.Dense(4), layers.Dropout(0.5), layers.Dense(2)))[1]
    plain.compile("sgd", coupled.cox)
    fit(plain, (X, Y), 11, epochs=2)
    assert_same_weights(whole, plain)
