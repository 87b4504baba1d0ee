"""With `global_batch=True`, replicas give what plain Keras gives on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.split import coupled
from tests.split.comparing import Diary, Gauge, assert_same_logs, most_rows, slow
from tests.support import assert_same_weights, fit, mirrored, mlp, regression, sentences, tagger

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, optimizers = keras.layers, keras.optimizers
# In batches of 12, the last has one row, which leaves the other replicas none.
X, Y = regression(25)


def normed():
    stack = layers.BatchNormalization(), Gauge(), layers.Dropout(0.2), layers.Dense(2)
    return keras.Sequential([mlp(), *stack])


def twins(make=normed, loss="mse", replicas=2, optimizer=None, compiling=dict, **options):
    """Ours, and the plain one on one device."""
    models = []
    for strategy in mirrored(replicas), tf.distribute.get_strategy():
        with strategy.scope():
            keras.utils.set_random_seed(0)
            models.append(make())
            own = optimizer() if optimizer else optimizers.SGD(0.1, global_clipnorm=0.5)
            models[-1].compile(own, loss, **compiling())
    tf_accum.accumulate(models[0], global_batch=True, **options)
    return models


def assert_fit_alike(models, data=(X, Y), **options):
    diaries = Diary(), Diary()
    for model, diary in zip(models, diaries, strict=True):
        keras.utils.set_random_seed(0)
        fit(model, data, 12, callbacks=[diary], **options)
    assert_same_weights(*models)
    assert_same_logs(*(diary.entries for diary in diaries))


@pytest.mark.parametrize(
    ("loss", "replicas", "size"),
    [(coupled.info_nce, 2, "auto"), slow(keras.losses.Dice(), 3, 3), slow(coupled.cox, 3, "auto")],
)
def test_weights_and_logs(loss, replicas, size):
    def compiling():
        return {"metrics": ["mae", keras.metrics.MeanMetricWrapper(coupled.info_nce, name="pairs")]}

    models = twins(normed, loss, replicas, compiling=compiling, micro_batch_size=size)
    assert_fit_alike(models, validation_data=(X[:13], Y[:13]))
    assert most_rows(models[0]) == (12 // replicas if size == "auto" else size)
    copies = mirrored(replicas).experimental_local_results
    for first, *others in (copies(each.value) for each in models[0].weights):
        assert_same_weights(others, [first] * len(others), tolerance=0)


@pytest.mark.slow
def test_a_metric_that_counts_counts_each_row_once():
    def make():
        return keras.Sequential([mlp(), layers.Activation("sigmoid")])

    models = twins(make, compiling=lambda: {"metrics": [keras.metrics.TruePositives(name="hits")]})
    assert_fit_alike(models, (X, np.float32(Y > 0)))
    assert models[0].history.history["hits"][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 2}, {"component": "ReplicatedUpdate"}]
)
def test_repeated_ids_reach_the_optimizer_once(options):
    models = twins(tagger, "sparse_categorical_crossentropy", 2, optimizers.Adam, **options)
    assert_fit_alike(models, sentences(25))


@pytest.mark.slow
def test_a_step_with_optimizers_of_its_own():
    def make():
        parts = (keras.Sequential([keras.Input([3]), layers.Dense(width)]) for width in (3, 1))
        return coupled.Gan(*parts)

    models = []
    for strategy in mirrored(), tf.distribute.get_strategy():
        with strategy.scope():
            keras.utils.set_random_seed(0)
            models.append(make())
            models[-1].compile()
    tf_accum.accumulate(models[0], micro_batch_size=4, global_batch=True)
    for model in models:
        fit(model, (X[:24], Y[:24]), 12)
    assert_same_weights(*models)


@pytest.mark.slow
def test_hooks_and_the_noise_scale_see_the_micro_batches_of_one_device():
    model, alone = twins(mlp, micro_batch_size=3, noise_scale=True)
    tf_accum.accumulate(alone, micro_batch_size=3, noise_scale=True)
    for each in model, alone:
        each.optimizer.register_hook(each.weights[0], lambda grad: tf.clip_by_norm(grad, 0.1))
    assert_fit_alike([model, alone], (X[:24], Y[:24]))


@pytest.mark.slow
def test_python_is_called_once_and_all_replicas_get_its_result():
    calls = []

    def draw():
        calls.append(None)
        return np.float32(len(calls) % 2 + 1)

    def loss(y, predicted):
        return (y - predicted) ** 2 * tf.reshape(tf.numpy_function(draw, [], tf.float32), [])

    assert_fit_alike(twins(mlp, loss), (X[:24], Y[:24]))
    assert len(calls) == 4


def one_way(_, pairs):
    logits = tf.matmul(pairs[:, :4], pairs[:, 4:], transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(logits)[0]), logits)


def both_ways(_, pairs):
    logits, labels = (
        tf.matmul(pairs[:, :4], pairs[:, 4:], transpose_b=True),
        tf.range(tf.shape(pairs)[0]),
    )
    own = tf.nn.sparse_softmax_cross_entropy_with_logits
    return own(labels, logits) + own(labels, tf.transpose(logits))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [one_way, both_ways])
def test_no_replica_holds_more_than_its_share_of_the_pairs(loss):
    x, y = regression(1536)
    models = twins(lambda: keras.Sequential([keras.Input([3]), layers.Dense(8)]), loss, 3)
    for model in models:
        model.train_on_batch(x, y)
    assert_same_weights(*models)
    # The replicas share one allocator, so this is what they hold together.
    ours, plain = (peak_bytes(model.train_on_batch, x, y) for model in models)
    assert ours < 1.1 * plain


@pytest.mark.parametrize("steps", [3, slow(None)])
def test_a_run_that_is_saved_on_two_replicas_goes_on_with_three(tmp_path, steps):
    def start(replicas):
        with mirrored(replicas).scope():
            keras.utils.set_random_seed(0)
            model = normed()
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4 if steps else 12)
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "progress": False}
        return tf_accum.Trainer(
            model, "sgd", coupled.info_nce, data, steps, global_batch=True, **options
        )

    def crash(*_):
        if first.updates and int(first.optimizer.num_accumulated()) == (2 if steps else 0):
            raise InterruptedError

    first = start(2)
    read = first._feed.read
    first._feed.read = lambda: crash() or read()
    with pytest.raises(InterruptedError):
        first.train()
    second = start(3)
    assert (second.updates, int(second.optimizer.num_accumulated())) == (1, 2 if steps else 0)
    second.train()
    _, plain = twins(normed, coupled.info_nce, optimizer=optimizers.SGD)
    fit(plain, (X, Y), 12)
    assert_same_weights(second.model, plain)


@pytest.mark.parametrize(("loss", "matters"), [("mse", False), (coupled.info_nce, True)])
def test_explain_names_the_option_where_it_matters(loss, matters):
    model, _ = twins(mlp, loss)
    assert "give what one device gives" in tf_accum.explain(model, X, Y)
    text = tf_accum.explain(tf_accum.accumulate(model), X, Y)
    assert ("global_batch=True" in text) == ("'info_nce' compares rows" in text) == matters


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="Leave one out"):
        twins(mlp, steps=2, component="WholeBatch")
    model, _ = twins(mlp)
    with pytest.raises(ValueError, match="Verify the same model without the strategy"):
        tf_accum.verify(model, X, Y)
    with pytest.raises(ValueError, match="needs the whole batch"):
        mirrored().run(model.train_step, ((X, Y),))
