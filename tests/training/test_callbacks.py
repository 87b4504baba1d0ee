"""A Trainer's callbacks and class weights, and the fingerprint of its data."""

import contextlib
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.backup import fits
from tests.backup.fits import At, Crash, examples
from tests.backup.test_state import WithHook
from tests.support import assert_same_weights, fit, mirrored, mlp, regression
from tests.training.runs import batches, bits, contents, start


def make(folder, *extra, strategy=None, checkpoint_every=1):
    """An epoch is three updates of two batches. It stops early, in epoch 3."""
    keras.utils.set_random_seed(0)
    folder.mkdir(exist_ok=True)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = keras.Sequential([keras.layers.Dropout(0.3), keras.layers.Dense(3)])
    return tf_accum.Trainer(
        model,
        "adam",
        "mse",
        examples().shuffle(9, seed=1).batch(4).repeat(),
        2,
        callbacks=[*fits.stock_callbacks(folder, board=True), *extra],
        eval_dataset=examples(fits.VALIDATION).batch(4),
        evaluate_every=3,
        log_every=2,
        checkpoint_dir=folder / "run",
        checkpoint_every=checkpoint_every,
        progress=False,
    )


def outcome(folder, trainer):
    return {"bits": fits.bits(trainer.model), "updates": trainer.updates} | fits.logs(folder)


def run(folder, *extra, **options):
    (trainer := make(folder, *extra, **options)).train()
    return outcome(folder, trainer)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_go_on_as_if_unbroken(tmp_path, replicas):
    strategy = mirrored() if replicas > 1 else None
    whole = run(tmp_path / "whole", WithHook(), strategy=strategy, checkpoint_every=1000)
    assert whole["updates"] == 12 and len(whole["tables"]["log.csv"].splitlines()) == 5
    for moment in ("on_train_batch_end", 2), ("on_epoch_begin", 2), ("on_epoch_end", 2):
        with pytest.raises(Crash):
            run(tmp_path / "crashed", WithHook(), At(*moment), strategy=strategy)
    assert run(tmp_path / "crashed", WithHook(), strategy=strategy) == whole
    with pytest.warns(UserWarning, match="A callback has ended this run"):
        assert run(tmp_path / "crashed", WithHook(), strategy=strategy) == whole


def test_after_ctrl_c_the_same_trainer_goes_on(tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = make(
        tmp_path / "ended", At("on_train_batch_end", 9, lambda: signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    signal.signal(signal.SIGINT, before)
    trainer.train()
    assert outcome(tmp_path / "ended", trainer) == run(tmp_path / "whole")


def test_the_calls_that_a_callback_gets():
    calls = []

    def noting(name):
        return lambda *args: calls.append((name, *(x for x in args if isinstance(x, int))))

    names = "train_begin", "epoch_begin", "test_begin", "epoch_end", "train_end"
    logs = {f"on_{name}": noting(name) for name in names}
    losses, history = [], keras.callbacks.History()
    batch_end = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append((batch, logs["loss"]))
    )
    callbacks = [keras.callbacks.LambdaCallback(**logs), batch_end, history]
    entries = start(callbacks=callbacks, log_every=3, eval_dataset=batches()).train()
    assert calls == [
        ("train_begin",),
        ("epoch_begin", 0),
        ("epoch_end", 0),
        ("epoch_begin", 1),
        ("test_begin",),
        ("epoch_end", 1),
        ("train_end",),
    ]
    assert [batch for batch, _ in losses] == [*range(6), *range(4)]
    assert history.history["loss"] == [x["loss"] for x in entries] == [losses[5][1], losses[9][1]]


@pytest.mark.parametrize("targets", ["numbers", "one-hot"])
def test_class_weight_is_that_of_fit(targets):
    x, y = regression(32)
    labels, weights = (y[:, 0] > 0).astype("int32"), {0: 0.2, 1: 3}
    data = x, labels if targets == "numbers" else np.eye(2, dtype="float32")[labels]
    losses = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
    loss = losses[targets == "one-hot"](from_logits=True)
    (reference := mlp()).compile("adam", loss)
    fit(reference, data, 8, class_weight=weights)
    options = dict(class_weight=weights, eval_dataset=batches(data), progress=False)
    logs = tf_accum.Trainer(model := mlp(), "adam", loss, batches(data), 2, **options).train()
    assert_same_weights(model, reference)
    assert logs[-1]["val_loss"] == pytest.approx(reference.evaluate(*data, verbose=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": [1, 2]}, "class_weight must be a dict"),
        ({"class_weight": {"cat": 2}}, "class_weight must be a dict"),
        ({"callbacks": [print]}, "must hold Keras callbacks"),
        ({"callbacks": [tf_accum.BackupAndRestore("unused")]}, "Give a Trainer a checkpoint_dir"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start(**options)


def test_a_shuffle_with_no_seed_is_named_and_the_way_out_works(tmp_path):
    def unseeded():
        tf.random.set_seed(None)
        return start(tmp_path / "run", dataset=batches().shuffle(9).repeat(2))

    with pytest.warns(UserWarning, match="shuffle has no seed.*cannot be resumed"):
        unseeded().train(updates=2)
    files, refused = contents(tmp_path), unseeded()
    with pytest.raises(ValueError, match="does not repeat: the dataset's shuffle has no seed"):
        refused.train()
    assert contents(tmp_path) == files
    start(tmp_path / "new", refused.optimizer, refused.model).train()
    assert refused.updates == 7


def test_a_folder_does_not_change_the_order_of_two_shuffles(tmp_path):
    def trainer(folder):
        keras.utils.set_random_seed(0)
        return start(folder, dataset=batches().shuffle(5, seed=1).shuffle(3, seed=2).repeat(2))

    (plain := trainer(None)).train()
    trainer(tmp_path).train(updates=3)
    (resumed := trainer(tmp_path)).train()
    assert bits(resumed) == bits(plain)


def test_other_rows_are_refused(tmp_path):
    start(tmp_path, dataset=batches()).train(updates=2)
    with pytest.raises(ValueError, match="its first batch has other rows"):
        start(tmp_path, dataset=batches(regression(40, seed=1))).train()


@pytest.mark.parametrize("cache", [None, "", "file"])
def test_a_save_after_an_epochs_short_batch_keeps_the_later_epochs_order(tmp_path, cache):
    """The iterator has then let go of the shuffle, and stores nothing of it."""

    def trainer(folder):
        keras.utils.set_random_seed(0)
        rows = tf.data.Dataset.from_tensor_slices(regression(7))
        if cache is not None:
            rows = rows.cache(cache and str(tmp_path / f"{folder}-cache"))
        return start(tmp_path / folder, dataset=rows.shuffle(7, seed=1).batch(4).repeat(8))

    (whole := trainer("whole")).train()
    trainer("stopped").train(updates=0)
    trainer("stopped").train(updates=5)
    (resumed := trainer("stopped")).train()
    assert bits(resumed) == bits(whole)
