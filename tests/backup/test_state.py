"""What a resumed `fit` has back beside its place: the model's state, and the callbacks'."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.backup import fits
from tests.backup.fits import At, Crash, X, Y, crashing, fit, network

BATCH_END, EPOCH_END = "on_train_batch_end", "on_epoch_end"


@pytest.mark.parametrize(
    "options",
    [
        dict(steps=4, leftover="carry", noise_scale=True),
        dict(micro_batch_size=3, steps_per_execution=2),
    ],
    ids=str,
)
def test_windows_and_micro_batches(tmp_path, options):
    make = functools.partial(network, **options)
    whole = fit(tmp_path / "whole", make=make, save_freq=None)
    assert crashing(tmp_path / "crashed", "arrays", [(BATCH_END, 3)] * 2, make=make) == whole


@pytest.mark.parametrize(("save_freq", "resumes_at"), [("epoch", 0), (4, 3), (False, 1)])
def test_save_freq_and_a_restart_with_another_seed(tmp_path, save_freq, resumes_at):
    """Each epoch has five batches, and the crash is in the tenth."""
    whole, batches = fit(tmp_path / "whole", save_freq=None), []
    with pytest.raises(Crash):
        fit(tmp_path / "crashed", "arrays", At(BATCH_END, 10), save_freq=save_freq)
    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda i, logs: batches.append(i))
    # Before Keras 3.16, the order of later epochs comes from the global seed.
    seed = int(hasattr(keras.src.trainers.data_adapters.ArrayDataAdapter, "_tf_shuffle"))
    assert fit(tmp_path / "crashed", "arrays", watch, save_freq=save_freq, seed=seed) == whole
    assert batches[0] == resumes_at


def test_a_run_that_had_stopped_early_only_ends(tmp_path):
    whole, seen = fit(tmp_path / "whole"), []
    with pytest.raises(Crash):
        fit(tmp_path / "crashed", "arrays", At("on_train_end", 1), save_freq="epoch")
    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append("epoch"), on_train_end=lambda x: seen.extend(x)
    )
    assert fit(tmp_path / "crashed", "arrays", watch) == whole
    assert "val_loss" in seen and "epoch" not in seen


class Counting(keras.callbacks.Callback):
    """Its count sets the learning rate, so a wrong one shows in the weights."""

    def on_train_batch_end(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.1 / self.counted()


class WithVariable(Counting):
    def on_train_begin(self, logs=None):
        self.counts = {"batches": [tf.Variable(0)]}
        self.model.optimizer.learning_rate = 1.0

    def counted(self):
        return int(self.counts["batches"][0].assign_add(1))


class Trackable(Counting, tf.Module):
    def __init__(self):
        super().__init__()
        self.count = tf.Variable(0)

    def counted(self):
        return int(self.count.assign_add(1))


class WithHook(Counting):
    class Hook(tf_accum.SaveableHook):
        def __init__(self):
            super().__init__()
            self.count, self.stored = 0, tf.Variable(0)

        def before_save(self):
            self.stored.assign(self.count)

        def after_restore(self):
            self.count = int(self.stored)

    def __init__(self):
        super().__init__()
        self.hook = self.Hook()

    def on_train_begin(self, logs=None):
        self.hook.count = 0

    def counted(self):
        self.hook.count += 1
        return self.hook.count


class Drawing(Counting):
    def counted(self):
        return 1 + random.random() + np.random.rand() + float(keras.random.uniform([]))


class SettingUp(Counting):
    """It prepares the model for its step, and keeps what the model began with."""

    def on_train_begin(self, logs=None):
        self.model.layers[0].trainable, self.model.layers[2].rate = False, 0.1
        self.base = float(self.model.optimizer.learning_rate)

    def counted(self):
        return 1e3 * self.base


class Logging(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["classes"] = {np.int64(1): (0.5, np.float32(2)), 2: np.ones(2)}


@pytest.mark.parametrize("kind", [WithVariable, Trackable, WithHook, Drawing, SettingUp, Logging])
def test_a_callback_of_the_users(tmp_path, kind):
    whole = fit(tmp_path / "whole", "arrays", kind(), save_freq=None, epochs=2)
    with pytest.raises(Crash):
        fit(tmp_path / "crashed", "arrays", kind(), At(BATCH_END, 8), epochs=2)
    assert fit(tmp_path / "crashed", "arrays", kind(), epochs=2) == whole


def test_moving_averages_swapped_in_and_checkpoints_by_batches(tmp_path):
    def run(folder, *extra):
        by_batches = keras.callbacks.ModelCheckpoint(
            tmp_path / folder / "{epoch}-{batch}.weights.h5",
            "loss",
            save_best_only=True,
            save_weights_only=True,
            save_freq=6,
        )
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)

        def make():
            optimizer = keras.optimizers.Adam(use_ema=True, ema_momentum=0.5)
            return network(None, optimizer, steps=2, leftover="carry")

        options = dict(make=make, save_freq="epoch")
        return fit(tmp_path / folder, "arrays", swap, by_batches, *extra, **options)

    with pytest.raises(Crash):
        run("crashed", At(EPOCH_END, 3))
    assert run("crashed") == run("whole")


class Adversarial(keras.Model):
    """It has no `call`, and its first step builds its layers, metrics and optimizers."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(3), keras.layers.Dense(3)]
        self.first, self.second = keras.optimizers.Adam(), keras.optimizers.Adam()
        self.tracker = keras.metrics.Mean(name="loss")

    def loss_of(self, data):
        noise = keras.random.normal(tf.shape(data[0]))
        return tf.reduce_mean(tf.square(self.parts[1](self.parts[0](data[0] + noise)) - data[1]))

    def train_step(self, data):
        for optimizer, part in zip((self.first, self.second), self.parts, strict=True):
            with tf.GradientTape() as tape:
                loss = self.loss_of(data)
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result(), "last": loss}

    def test_step(self, data):
        self.tracker.update_state(self.loss_of(data))
        return {"loss": self.tracker.result()}


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_step_of_the_users(tmp_path, run_eagerly):
    def run(folder, *extra):
        fits.start_afresh()
        (model := Adversarial()).compile(run_eagerly=run_eagerly)
        tf_accum.accumulate(model)
        callbacks = [tf_accum.BackupAndRestore(tmp_path / folder, 1), *extra]
        options = dict(batch_size=12, epochs=2, validation_data=(X, Y), verbose=0)
        return model.fit(X, Y, callbacks=callbacks, **options).history, fits.bits(model)

    with pytest.raises(Crash):
        run("crashed", At("on_test_begin", 1))
    assert run("crashed") == run("whole")


def test_a_size_is_kept_where_more_would_now_fit(tmp_path):
    x = np.random.default_rng(0).normal(size=[4096, 3]).astype("float32")

    def run(folder, limit, *extra):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(512, "tanh"), keras.layers.Dense(3)])
        model.compile("adam", "mse")
        tf_accum.accumulate(model, memory_limit=limit)
        callbacks = [tf_accum.BackupAndRestore(tmp_path / folder), *extra]
        model.fit(x, x, batch_size=2048, epochs=2, callbacks=callbacks, verbose=0)
        return fits.bits(model)

    with pytest.raises(Crash):
        run("crashed", "2MiB", At(EPOCH_END, 1))
    assert run("crashed", "1GiB") == run("whole", "2MiB") != run("roomy", "1GiB")


def test_a_fit_of_the_users_that_evaluates_first(tmp_path):
    class Baseline(keras.Sequential):
        def fit(self, *args, **kwargs):
            self.evaluate(X, Y, verbose=0)
            return super().fit(*args, **kwargs)

    def make():
        (model := Baseline([keras.layers.Dense(3)])).compile("adam", "mse")
        return tf_accum.accumulate(model)

    whole = fit(tmp_path / "whole", make=make, save_freq=None)
    assert crashing(tmp_path / "crashed", "arrays", [(BATCH_END, 7)], make=make) == whole


def test_a_callback_list_and_a_progress_bar(tmp_path, capsys):
    def run(folder, *extra):
        keras.utils.set_random_seed(0)
        model, own = network(), [tf_accum.BackupAndRestore(tmp_path / folder, 1), *extra]
        options = dict(model=model, epochs=2, steps=6, verbose=1)
        callbacks = keras.callbacks.CallbackList(own, True, True, **options)
        return model.fit(X, Y, 4, 2, 1, callbacks).history, fits.bits(model)

    with pytest.raises(Crash):
        run("crashed", At(BATCH_END, 9))
    assert run("crashed") == run("whole")
    assert "6/6" in capsys.readouterr().out


def test_other_runs_logs_are_left_alone(tmp_path):
    earlier = fit(tmp_path, board=True, epochs=1)
    found = crashing(tmp_path, "arrays", [(EPOCH_END, 1)], board=True, epochs=1)
    assert found["events"] == sorted(earlier["events"] * 2)
    header, row = earlier["tables"]["appended.csv"].splitlines()
    assert found["tables"]["appended.csv"].splitlines() == [header, row, row]


def test_rows_that_are_not_this_runs_stay(tmp_path):
    def run(name, *extra):
        logger = keras.callbacks.CSVLogger(tmp_path / name, append=True)
        callbacks = [tf_accum.BackupAndRestore(tmp_path / "backup"), logger, *extra]
        network().fit(X, Y, epochs=2, callbacks=callbacks, verbose=0)

    with pytest.raises(Crash):
        run("first.csv", At(EPOCH_END, 2))
    with open(tmp_path / "first.csv", "a") as file:
        file.write("0,of another run\n")
    with pytest.raises(Crash):
        run("first.csv", At(EPOCH_END, 1))
    rows = (tmp_path / "first.csv").read_text().splitlines()
    assert [row[:1] for row in rows] == list("e001") and rows[2] == "0,of another run"
    (tmp_path / "other.csv").write_text("1,precious\n")
    run("other.csv")
    assert (tmp_path / "other.csv").read_text().startswith("1,precious\n1,")


def test_a_draw_that_no_checkpoint_holds_is_named(tmp_path):
    noise = keras.layers.Lambda(lambda x: x + tf.random.uniform([]))
    model = tf_accum.accumulate(keras.Sequential([keras.layers.Dense(3), noise]))
    model.compile("adam", "mse")
    with pytest.warns(UserWarning, match="RandomUniform"):
        model.fit(X, Y, callbacks=[tf_accum.BackupAndRestore(tmp_path)], verbose=0)
