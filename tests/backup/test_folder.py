"""The folder of `BackupAndRestore`: signals, damage, other runs, and what it refuses."""

import signal

import keras
import numpy as np
import pytest

import tf_accum
from tests.backup import fits
from tests.backup.fits import At, Crash, X, Y, fit, network
from tests.training.runs import checkpoints_in, contents, start
from tf_accum.backup import run as backup_run
from tf_accum.resuming.files import Files
from tf_accum.resuming.lock import locked

BATCH_END = "on_train_batch_end"


def train(folder, *extra, model=None, epochs=3, **options):
    keras.utils.set_random_seed(0)
    model = model or network(micro_batch_size=8)
    callbacks = [tf_accum.BackupAndRestore(folder, **options), *extra]
    history = model.fit(X, Y, batch_size=8, epochs=epochs, callbacks=callbacks, verbose=0)
    return history.history, fits.bits(model)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("moment", "batches_left"),
    [(("on_train_batch_begin", 7), 13), (("on_test_begin", 2), 10), (("on_train_end", 1), 19)],
)
def test_sigterm_saves_and_exits(tmp_path, moment, batches_left):
    handler, batches = signal.getsignal(signal.SIGTERM), []
    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path / "ended", "arrays", At(*moment, terminate), save_freq=False)
    assert signal.getsignal(signal.SIGTERM) is handler
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: batches.append(i))
    assert fit(tmp_path / "ended", "arrays", count, save_freq=False) == fit(tmp_path / "whole")
    assert len(batches) == batches_left


def test_a_damaged_checkpoint_falls_back_if_there_are_two(tmp_path, whole):
    for name, is_double in ("one", False), ("two", True):
        with pytest.raises(Crash):
            train(tmp_path / name, At("on_epoch_end", 3), double_checkpoint=is_double)
        (tmp_path / name / "ckpt-3.input-0.data-00000-of-00001").write_bytes(b"")
    with pytest.raises(ValueError, match=r"No checkpoint in .* is whole"):
        train(tmp_path / "one")
    with pytest.warns(UserWarning, match="ckpt-3 is damaged.*resumes from ckpt-2"):
        assert train(tmp_path / "two") == whole
    assert [path.name for path in (tmp_path / "two").iterdir()] == ["set-aside"]


def test_nan_is_not_saved_and_the_last_finite_checkpoint_outlives_the_fit(tmp_path, whole):
    model = network(micro_batch_size=8)
    spoil = At(BATCH_END, 5, lambda: model.weights[1].assign(np.full(5, np.nan)))
    with pytest.warns(RuntimeWarning, match="holds NaN.*ckpt-2 stays") as seen:
        train(tmp_path, spoil, model=model)
    assert len([each for each in seen if each.category is RuntimeWarning]) == 1
    assert checkpoints_in(tmp_path) == [2]


def test_a_second_run_is_kept_out(tmp_path):
    with locked(str(tmp_path)), pytest.raises(RuntimeError, match="another run is training"):
        train(tmp_path)


def test_only_its_own_files_are_deleted_even_if_that_is_cut_short(tmp_path, whole, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")

    def remove(files, name, original=Files._remove):
        if files.pointer() == "finished" and name.endswith("index"):
            raise Crash
        original(files, name)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Files, "_remove", remove)
        train(tmp_path)
    assert train(tmp_path) == whole
    assert contents(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("save_freq", ["epoch", 100])
def test_a_kept_run_stays_finished_or_goes_on_with_more_epochs(tmp_path, whole, save_freq):
    options = dict(save_freq=save_freq, delete_checkpoint=False)
    first = train(tmp_path, epochs=2, **options)
    assert train(tmp_path, At(BATCH_END, 1), epochs=2, **options) == first
    assert train(tmp_path, At(BATCH_END, 4), **options) == whole


def test_a_folder_of_keras_is_refused_and_its_advice_works(tmp_path):
    def model():
        built = network()
        built.build([None, 3])
        return built

    own = keras.callbacks.BackupAndRestore(tmp_path / "old", delete_checkpoint=False)
    (trained := model()).fit(X, Y, epochs=2, callbacks=[own], verbose=0)
    files = contents(tmp_path / "old")
    with pytest.raises(ValueError, match=r"of keras\.callbacks\.BackupAndRestore.*initial_epoch"):
        train(tmp_path / "old")
    assert contents(tmp_path / "old") == files
    (new := model()).optimizer.build(new.trainable_weights)
    new.load_weights(tmp_path / "old/latest.weights.h5")
    backup = tf_accum.BackupAndRestore(tmp_path / "new", 1)
    options = dict(batch_size=32, epochs=4, initial_epoch=2, verbose=0)
    with pytest.raises(Crash):
        new.fit(X, Y, callbacks=[backup, At("on_epoch_end", 2)], **options)
    assert (last := model()).fit(X, Y, callbacks=[backup], **options).epoch == [2, 3]
    assert int(last.optimizer.iterations) == int(trained.optimizer.iterations) + 2


def test_a_trainer_and_a_fit_refuse_each_others_folders(tmp_path):
    start(tmp_path / "trainer").train(updates=1)
    train(tmp_path / "fit", delete_checkpoint=False)
    with pytest.raises(ValueError, match="written by a Trainer, and a fit cannot"):
        train(tmp_path / "trainer")
    with pytest.raises(ValueError, match="written by a fit, and a Trainer cannot"):
        start(tmp_path / "fit")


def test_another_model_or_optimizer_or_a_later_format_is_refused(tmp_path, monkeypatch):
    train(tmp_path, delete_checkpoint=False)
    with pytest.raises(ValueError, match="another optimizer, Adam, and this fit has SGD"):
        train(tmp_path, model=network(None, "sgd"))
    with pytest.raises(ValueError, match="other shapes"):
        train(tmp_path, model=network(None, keras.optimizers.Adam(amsgrad=True)))
    built = tf_accum.accumulate(keras.Sequential([keras.Input([3]), keras.layers.Dense(3)]))
    built.compile("adam", "mse")
    before = built.get_weights()
    with pytest.raises(ValueError, match="other shapes"):
        train(tmp_path, model=built)
    np.testing.assert_equal(built.get_weights(), before)
    monkeypatch.setattr(backup_run, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="format version 1, but this release reads up to 0"):
        train(tmp_path)


def test_it_says_what_it_needs(tmp_path):
    class AddsIt(keras.Sequential):
        def fit(self, *args, **kwargs):
            return super().fit(*args, callbacks=[tf_accum.BackupAndRestore(tmp_path)], **kwargs)

    class OwnFunction(keras.Sequential):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    plain, adds_it, own = (
        kind([keras.layers.Dense(3)]) for kind in (keras.Sequential, AddsIt, OwnFunction)
    )
    for model in plain, tf_accum.accumulate(adds_it), tf_accum.accumulate(own):
        model.compile("adam", "mse")
    with pytest.raises(ValueError, match=r"Call tf_accum\.accumulate\(model\)"):
        train(tmp_path, model=plain)
    with pytest.raises(ValueError, match="among the callbacks that you pass"):
        adds_it.fit(X, Y)
    with pytest.raises(ValueError, match="its own make_train_function"):
        train(tmp_path, model=own)
    with pytest.raises(ValueError, match="two BackupAndRestore"):
        train(tmp_path, keras.callbacks.BackupAndRestore(tmp_path / "other"))
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"backup_dir": ""},
        {"backup_dir": None},
        {"save_freq": 0},
        {"save_freq": 1.5},
        {"save_freq": "batch"},
        {"delete_checkpoint": "no"},
    ],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tf_accum.BackupAndRestore(**{"backup_dir": "unused"} | options)
