"""Windows whose gradients do not add up keep their batches, and give the joined batch's result."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.split import coupled
from tests.split.comparing import Diary, Gauge, most_rows, slow
from tests.support import assert_same_weights, fit, mirrored, mlp, regression, sentences, tagger
from tests.training.runs import at_call, bits, start, undisturbed
from tf_accum.windows import batches

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
X, Y = regression(29)
CROSS_ENTROPY = losses.SparseCategoricalCrossentropy(from_logits=True)


def around(*middle, kind=keras.Sequential):
    return kind([keras.Input([3]), layers.Dense(4, "tanh"), *middle, layers.Dense(2)])


def normed():
    return around(layers.BatchNormalization(), Gauge(), layers.Dropout(0.2))


def compiled(make=normed, loss="mse", optimizer=None, **compiling):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(optimizer or optimizers.SGD(0.1, momentum=0.5), loss, **compiling)
    return model


def ours(*arguments, steps=3, **compiling):
    return tf_accum.accumulate(compiled(*arguments, **compiling), steps)


def train(model, start, stop, rows=4):
    starts = range(start, stop, rows)
    return [model.train_on_batch(X[i : i + rows], Y[i : i + rows]) for i in starts]


def after_one_update():
    train(plain := compiled(), 0, 12, 12)
    return plain


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_max(x))
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) + tf.reduce_sum(y_pred) / 10


class Clipping(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        grads, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.1)
        self.optimizer.apply(grads, self.trainable_weights)
        return {"loss": loss}


def by_static_rows(y, predicted):
    return tf.reduce_sum((y - predicted) ** 2, -1) * tf.linspace(0.0, 1.0, predicted.shape[0] + 0)


KINDS = {
    "norm": (normed, "mse"),
    "spectral norm": (lambda: around(layers.SpectralNormalization(layers.Dense(3))), "mse"),
    "add_loss": (lambda: around(Penalised()), "mse"),
    "compute_loss": (lambda: around(kind=OwnLoss), "mse"),
    "own clipping": (lambda: around(kind=Clipping), None),
    "sum beside a mean": (lambda: mlp(activity_regularizer="l2"), losses.Huber(reduction="sum")),
    "scalar": (mlp, lambda y, predicted: tf.reduce_sum((y - predicted) ** 2) / 10),
    "static rows": (mlp, by_static_rows),
    "rows if known": (mlp, lambda y, predicted: (y - predicted) ** 2 / (predicted.shape[0] or 1)),
    **{loss.__name__: (mlp, loss) for loss in coupled.LOSSES},
}


@pytest.mark.parametrize(
    "kind", ["norm", "own clipping", *map(slow, list(KINDS)[1:4]), *map(slow, list(KINDS)[5:])]
)
def test_it_gives_the_joined_batchs_weights_and_history(kind):
    model, plain, diary = ours(*KINDS[kind]), compiled(*KINDS[kind]), Diary()
    rows = 24 if "rows" in kind else len(X)
    found = fit(model, (X[:rows], Y[:rows]), 4, epochs=2, callbacks=[diary]).history
    expected = fit(plain, (X[:rows], Y[:rows]), 12, epochs=2).history
    assert_same_weights(model, plain)
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    calls = [each for each in diary.entries if "batch" in each]
    assert [each["batch"] for each in calls] == 2 * list(range(-(-rows // 4)))
    assert all(np.isfinite(each["loss"]) and each["loss"] != 0 for each in calls)
    assert "they run as one batch" in tf_accum.explain(model)


def test_the_first_calls_return_the_first_batchs_own_loss_and_change_nothing():
    model, untouched = ours(), compiled()
    np.testing.assert_allclose(train(model, 0, 8), 2 * train(compiled(), 0, 4), 1e-6)
    assert_same_weights(model.variables, untouched.variables, tolerance=0)
    assert int(model.optimizer.num_accumulated()) == 2


def test_micro_batches_are_as_large_as_the_batches_were():
    train(model := ours(), 0, 12)
    assert most_rows(model) == 4
    assert "batches of 12 run as 3 micro-batches of 4" in tf_accum.explain(ours(), X[:4], Y[:4])


def test_a_model_whose_gradients_add_up_keeps_no_batch():
    train(model := ours(mlp), 0, 8)
    model.optimizer.window.save_own_variables(fields := {})
    assert (fields["format_version"], fields["count"]) == (1, 2)
    assert "adds up their gradients" in tf_accum.explain(model)


def test_flush_discard_and_a_carried_leftover():
    train(model := ours(steps=5), 20, 28)
    model.optimizer.discard()
    train(model, 0, 12)
    model.optimizer.flush()
    assert_same_weights(model, after_one_update())

    model = tf_accum.accumulate(compiled(), 3, leftover="carry")
    history = fit(model, (X[:4], Y[:4]), 4, epochs=4).history
    fit(plain := compiled(), (np.tile(X[:4], [4, 1]), np.tile(Y[:4], [4, 1])), 12)
    assert_same_weights(model, plain)
    assert min(history["loss"]) > 0


def test_an_array_that_is_filled_again_is_kept_as_it_was():
    model, buffer = ours(), tf.zeros([4, 3]).numpy()
    for i in range(0, 12, 4):
        buffer[:] = X[i : i + 4]
        model.train_on_batch(buffer, Y[i : i + 4])
    assert_same_weights(model, after_one_update())


def test_batches_past_the_hosts_room_wait_and_are_joined_on_disk(monkeypatch):
    monkeypatch.setattr(batches, "_ALWAYS_ON_HOST", 0)
    monkeypatch.setattr(batches, "_HOST_SHARE", 100 / batches.host.free()[0])  # For one batch.
    train(model := ours(), 0, 8)
    assert model.optimizer._accumulation.placement.stored.batches.is_on_disk
    train(model, 8, 12)
    assert_same_weights(model, after_one_update())


@pytest.mark.parametrize("way", ["keras", "weights", "checkpoint", "tree"])
def test_kept_batches_are_stored_with_the_window(tmp_path, way):
    def make():
        return around(layers.BatchNormalization())

    train(model := ours(make), 0, 20)
    restored = ours(make)
    if way == "keras":
        model.save(tmp_path / "a.keras")
        restored = keras.models.load_model(tmp_path / "a.keras")
        with pytest.raises(RuntimeError, match="only their model can train on"):
            restored.optimizer.flush()
        tf_accum.accumulate(restored, 3)
    elif way == "weights":
        model.save_weights(tmp_path / "a.weights.h5")
        restored.load_weights(tmp_path / "a.weights.h5")
    elif way == "checkpoint":
        restored.optimizer.build(restored.trainable_weights)
        path = tf.train.Checkpoint(model=model).write(str(tmp_path / "c"))
        tf.train.Checkpoint(model=restored).read(path).expect_partial()
    else:
        restored.optimizer.build(restored.trainable_weights)
        tree = model.get_state_tree()
        own = restored.get_state_tree()
        window = tree["optimizer_variables"].pop("tf_accum_window")
        tree = keras.tree.pack_sequence_as(own, keras.tree.flatten(tree))
        tree["optimizer_variables"]["tf_accum_window"] = window
        restored.set_state_tree(tree)
    assert int(restored.optimizer.num_accumulated()) == 2
    for each in model, restored:
        train(each, 20, 24)
    assert_same_weights(restored, model, tolerance=0)


def test_damaged_batches_are_refused(tmp_path):
    train(model := ours(), 0, 8)
    model.save_weights(path := tmp_path / "a.weights.h5")
    with h5py.File(path, "r+") as file:
        assert file["optimizer/window/vars/format_version"][()] == 2
        file["optimizer/window/vars/rows"][10] += 1
    with pytest.raises(ValueError, match="checksum"):
        model.load_weights(path)
    train(model, 8, 12)
    assert_same_weights(model, after_one_update())


def test_a_window_that_fails_is_as_before_and_a_second_failure_empties_it():
    def checked(y, predicted):
        return tf.debugging.check_numerics(losses.mean_squared_error(y, predicted), "bad")

    train(model := ours(normed, checked), 0, 8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"), pytest.warns(match="together"):
        model.train_on_batch(X[:4], np.nan * Y[:4])
    assert int(model.optimizer.num_accumulated()) == 2
    with pytest.raises(tf.errors.InvalidArgumentError), pytest.warns(UserWarning, match="twice"):
        model.train_on_batch(X[:4], np.nan * Y[:4])
    assert int(model.optimizer.num_accumulated()) == int(model.optimizer.iterations) == 0


def test_a_trainer_whose_save_fails_or_whose_step_is_not_begun_loses_no_batch(tmp_path):
    def fail():
        raise OSError("for once")

    trainer, failing = start(tmp_path), at_call(2, fail)
    joiner = trainer._step.joiner
    run = joiner._train_on
    joiner._train_on = lambda kept: (failing(), run(kept))[1]
    with pytest.raises(OSError, match="for once"):
        trainer.train()
    with pytest.warns(UserWarning, match="batch runs again"):
        trainer.train()
    assert bits(trainer) == undisturbed()


def test_a_trainers_last_logs_are_those_of_its_leftovers():
    data = tf.data.Dataset.from_tensor_slices((X[:20], Y[:20]))
    plain, model = (compiled(lambda: around(kind=Clipping), None, optimizers.SGD()) for _ in "ab")
    logs = tf_accum.Trainer(model, "sgd", None, data.batch(4), 3, progress=False).train()
    train(plain, 0, 12, 12)
    assert logs[-1]["loss"] == pytest.approx(plain.train_on_batch(X[12:20], Y[12:20]))


@pytest.mark.parametrize("is_graph", [False, True])
def test_train_step_may_be_called_by_the_users_own_code(is_graph):
    model = ours()
    step = tf.function(model.train_step) if is_graph else model.train_step
    found = [step((X[i : i + 4], Y[i : i + 4]))["loss"] for i in range(0, 12, 4)]
    assert min(found) > 0
    assert_same_weights(model, after_one_update())


def test_a_graph_may_flush_discard_count_and_read_what_its_steps_have_moved():
    model = ours(steps=5)

    @tf.function
    def run():
        model.train_step((X[20:24], Y[20:24]))
        model.optimizer.discard()
        for i in range(0, 12, 4):
            model.train_step((X[i : i + 4], Y[i : i + 4]))
        count = model.optimizer.num_accumulated()
        model.optimizer.flush()
        return count, [tf.convert_to_tensor(each) for each in model.weights]

    count, weights = run()
    assert count == 3
    assert_same_weights(weights, after_one_update())


def test_whole_batch_goes_on_from_kept_batches():
    train(model := ours(), 0, 8)
    train(tf_accum.accumulate(model, 3, component="WholeBatch"), 8, 12)
    assert_same_weights(model, after_one_update())


def test_a_batch_that_fails_by_itself_leaves_no_gradient_beside_the_kept_ones(tmp_path):
    train(model := ours(), 0, 8)
    with pytest.raises(tf.errors.InvalidArgumentError), pytest.warns(UserWarning):
        model.train_on_batch(X[:4, :2], Y[:4])
    model.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    assert int(model.optimizer.num_accumulated()) == 2


def test_dtypes_are_widened():
    model, plain, y = ours(steps=2), compiled(), np.int32([[1, 2]] * 4 + [[-1, 300]] * 4)
    model.train_on_batch(X[:4], np.uint8(y[:4])), model.train_on_batch(X[4:8], y[4:])
    plain.train_on_batch(X[:8], y)
    assert_same_weights(model, plain)


def test_logs_that_would_call_python_are_zeros_and_no_epochs_best():
    def loss(y, predicted):
        one = tf.numpy_function(lambda: np.float32(1), [], tf.float32)
        return (y - predicted) ** 2 * tf.reshape(one, [])

    model = tf_accum.accumulate(compiled(mlp, loss, metrics=["mae"]), 3, leftover="carry")
    history = fit(model, (X[:4], Y[:4]), 4, epochs=3).history
    assert history["loss"][:2] == [np.inf] * 2 and 0 < history["loss"][2] < np.inf
    assert len(history["mae"]) == 3


def test_sample_weights_that_only_some_batches_have():
    model, plain, weights = ours(), compiled(), np.float32([1] * 4 + [3, 0, 1, 2] + [1] * 4)
    for i in range(0, 12, 4):
        model.train_on_batch(X[i : i + 4], Y[i : i + 4], weights[4:8] if i == 4 else None)
    plain.train_on_batch(X[:12], Y[:12], weights)
    assert_same_weights(model, plain)


def test_tokens_fill_a_window_of_kept_batches():
    data, loss = sentences(16), "sparse_categorical_crossentropy"  # In fours: 32, 4, 8, 20 tokens.
    model, plain = (compiled(tagger, loss, optimizers.Adam(0.1)) for _ in range(2))
    fit(tf_accum.accumulate(model, weight_per_update=35), data, 4)
    fit(plain, data, 8)
    assert_same_weights(model, plain)


def own_mean(y, logits):
    own = losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    return tf.reduce_mean(tf.where(y != 0, own, 0))


def sequences(*middle, mask_zero=False):
    embedding = layers.Embedding(20, 4, mask_zero=mask_zero)
    return keras.Sequential(
        [keras.Input([None], dtype="int32"), embedding, *middle, layers.Dense(4)]
    )


@pytest.mark.parametrize("mark", ["mask", "weights", slow("ignore_class"), "own mean"])
def test_batches_of_different_lengths_count_as_if_padded(mark):
    tokens, tags = sentences(16)
    loss = losses.SparseCategoricalCrossentropy(True, -1 if mark == "ignore_class" else None)
    if mark == "own mean":
        tags, loss = np.maximum(tags, 1), own_mean
    tags = np.where(tokens > 0, tags, -1 if mark == "ignore_class" else 0)
    data = tokens, tags, *[np.float32(tokens > 0)] * (mark == "weights")

    def make():
        return sequences(
            *[layers.Dropout(0.3)] * (mark in ("mask", "ignore_class")), mask_zero=mark == "mask"
        )

    model, plain = ours(make, loss, steps=4), compiled(make, loss)
    for i, length in zip(range(0, 16, 4), [8, 2, 2, 5], strict=True):
        model.train_on_batch(*(part[i : i + 4, :length] for part in data))
    plain.train_on_batch(*data)
    assert_same_weights(model, plain)


def test_a_model_with_no_mask_is_shown_no_padding():
    def make():
        return sequences(layers.BatchNormalization())

    tokens, tags = np.maximum(sentences(8)[0], 1), sentences(8)[1]
    # A metric's comparison is no mask.
    model = ours(make, CROSS_ENTROPY, steps=2, metrics=[lambda y, _: tf.cast(y != 0, "float32")])
    forced = tf_accum.accumulate(compiled(make, CROSS_ENTROPY), 2, component="WholeBatch")
    for each, why in (model, "no mask for padding"), (forced, "WholeBatch"):
        with pytest.warns(UserWarning, match=why):
            each.train_on_batch(tokens[:4], tags[:4])
            each.train_on_batch(tokens[4:, :3], tags[4:, :3])
    assert int(model.optimizer.iterations) == 1
    assert_same_weights(model, forced)


@pytest.mark.slow
def test_a_stateful_layer_gets_each_batch_by_itself():
    def make():
        return keras.Sequential([keras.Input([3, 1], 4), layers.GRU(2, stateful=True)])

    with pytest.warns(UserWarning, match="the model fails on that"):
        fit(model := ours(make), (X[:24, :, None], Y[:24]), 4)
    assert int(model.optimizer.iterations) == 2


@pytest.mark.slow
def test_ragged_and_text_parts_are_joined_and_stored(tmp_path):
    class Words(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(7, 2)

        def call(self, words):
            return tf.reduce_sum(
                self.table(tf.strings.to_hash_bucket_fast(words, 7).to_tensor(shape=[None, 3])), 1
            )

    words = tf.ragged.constant([["a"], ["b", "c"], [], ["a", "a", "dé"]] * 2)
    data = tf.data.Dataset.from_tensor_slices((words, Y[:8]))
    model, plain = (compiled(Words, "mse", optimizers.Adam(0.1)) for _ in range(2))
    tf_accum.accumulate(model, 2).train_on_batch(*next(iter(data.batch(4))))
    model.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    model.fit(data.skip(4).batch(4), verbose=0, shuffle=False)
    plain.fit(data.batch(8), verbose=0, shuffle=False)
    assert_same_weights(model, plain)


@pytest.mark.slow
def test_on_replicas_it_gives_what_plain_keras_gives_there():
    with mirrored().scope():
        model, plain = ours(), compiled()
    fit(model, (X[:24], Y[:24]), 4), fit(plain, (X[:24], Y[:24]), 12)
    assert_same_weights(model, plain)
