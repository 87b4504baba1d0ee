import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tests.support import assert_same_weights, fit, mirrored, mlp, regression, sentences, tagger

pytestmark = pytest.mark.autotuned


def batches(data=None):
    return tf.data.Dataset.from_tensor_slices(data or regression(45)).batch(4)


def make(folder=None, model=None, dataset=None, **options):
    dataset = batches() if dataset is None else dataset
    return tf_accum.Trainer(
        model or mlp(), "adam", "mse", dataset, 4, checkpoint_dir=folder, progress=False, **options
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_gives_the_large_batchs_weights_and_logs(jit_compile):
    data, loss = sentences(45), "sparse_categorical_crossentropy"
    model, reference = tagger(), tagger()
    reference.compile(keras.optimizers.Adam(0.05, use_ema=True), loss, metrics=["accuracy"])
    fit(reference, data, 16)
    logs = tf_accum.Trainer(
        model,
        keras.optimizers.Adam(0.05, use_ema=True),
        loss,
        batches(data),
        4,
        metrics=["accuracy"],
        eval_dataset=batches(data),
        evaluate_every=2,
        log_every=1,
        jit_compile=jit_compile,
    ).train()
    assert_same_weights(model, reference)
    assert [(entry["update"], "val_loss" in entry) for entry in logs] == [
        (1, False),
        (2, True),
        (3, True),
    ]
    assert logs[-1]["val_accuracy"] == pytest.approx(reference.evaluate(*data, verbose=0)[1])
    assert all("loss" in entry for entry in logs)


def noisy():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.layers.Dense(9), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_sigterm_saves_in_mid_window_and_the_run_resumes(tmp_path, replicas):
    def start(folder):
        with (mirrored() if replicas > 1 else tf.distribute.get_strategy()).scope():
            model = noisy()
        dataset = batches().shuffle(5, seed=1).repeat(2)
        return make(tmp_path / folder, model, dataset, checkpoint_every=6, keep=2)

    whole, stopped, calls = start("whole"), start("stopped"), []
    whole.train()

    def terminate():
        calls.append(None)
        if len(calls) == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    read = stopped._feed.read
    stopped._feed.read = lambda: (terminate(), read())[1]
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        stopped.train()
    assert signal.getsignal(signal.SIGTERM) is handler
    resumed = start("stopped")
    assert resumed.updates == 1
    assert int(resumed.optimizer.num_accumulated()) >= 2
    resumed.train(updates=3)
    assert resumed.updates == 3
    resumed.train()
    assert_same_weights(resumed.model, whole.model, tolerance=0)
    assert len(list((tmp_path / "stopped").glob("*.index"))) == 2 * (1 + replicas)
    finished = start("stopped")
    with pytest.warns(UserWarning, match="already come to its data's end"):
        finished.train()
    assert_same_weights(finished.model, resumed.model, tolerance=0)


def test_extra_state_and_its_hooks(tmp_path):
    class Stamp(tf_accum.SaveableHook):
        def __init__(self):
            super().__init__("stamp")
            self.saves = tf.Variable(0)

        def before_save(self):
            self.saves.assign_add(1)

    make(tmp_path, extra_state={"stamp": Stamp()}).train(updates=1)
    stamp = Stamp()
    make(tmp_path, extra_state={"stamp": stamp})
    assert int(stamp.saves) == 2


def read(batch_size=4, **options):
    examples = tf.data.Dataset.from_tensor_slices(regression(44))
    return tf_accum.read_dataset(examples, batch_size=batch_size, is_training=True, **options)


def test_a_run_resumes_with_smaller_micro_batches_or_more_epochs(tmp_path):
    whole = make(dataset=read(epochs=3))
    whole.train()
    make(tmp_path, dataset=read(epochs=2)).train(updates=1)
    resumed = tf_accum.Trainer(
        mlp(),
        "adam",
        "mse",
        read(2, epochs=3),
        weight_per_update=16,
        checkpoint_dir=tmp_path,
        progress=False,
    )
    resumed.train()
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize(("before", "after"), [(3, 50), (50, 3)])
def test_a_mapped_dataset_resumes_with_another_batch_size(tmp_path, before, after):
    """The sum of the targets tells whether each row came once, and no other."""

    def start(size):
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.zeros([1, 1])])
        rows = tf.data.Dataset.range(1, 301, output_type=tf.float32)
        return tf_accum.Trainer(
            model,
            keras.optimizers.SGD(1.0),
            LinearLoss(reduction="sum"),
            rows.map(lambda row: (tf.ones([1]), row[None]), num_parallel_calls=2).batch(size),
            micro_batch_size=2,
            checkpoint_dir=tmp_path,
            progress=False,
        )

    class LinearLoss(keras.losses.Loss):
        def call(self, target, prediction):
            return -(target * prediction)[:, 0]

    start(before).train(updates=2)
    resumed = start(after)
    resumed.train()
    assert resumed.model.get_weights()[0].item() == pytest.approx(sum(range(301)), abs=0.1)


def test_other_data_is_named_and_the_way_out_works(tmp_path):
    make(tmp_path / "a", dataset=read()).train()
    with pytest.warns(UserWarning, match="even if the dataset is now longer"):
        make(tmp_path / "a", dataset=read(epochs=2)).train()
    make(tmp_path / "c", dataset=read(epochs=9)).train(updates=4)
    with pytest.raises(ValueError, match="began on a dataset of another length"):
        make(tmp_path / "c", dataset=read()).train()
    with pytest.raises(ValueError, match="built differently"):
        make(tmp_path / "c", dataset=batches())
    old = make(tmp_path / "a", dataset=read())
    new = tf_accum.Trainer(
        old.model, old.optimizer, "mse", read(), 4, checkpoint_dir=tmp_path / "b", progress=False
    )
    new.train()
    reference = mlp()
    reference.compile("adam", "mse")
    reference.fit(read(16), epochs=2, shuffle=False, verbose=0)
    assert_same_weights(new.model, reference)


class OwnSteps(keras.Sequential):
    def compile(self, optimizer, loss):
        super().compile(optimizer, loss)

    def train_step(self, data):
        super().train_step(data)
        nested = {metric.name: metric.result() for metric in self.metrics}
        return {"all": nested, "rows": tf.shape(data[0])[0], "note": tf.constant("text")}

    def test_step(self, data):
        return {"loss": 42}


@pytest.mark.parametrize(("replicas", "jit_compile"), [(1, True), (2, False)])
def test_a_subclass_with_its_own_compile_and_logs(replicas, jit_compile):
    with (mirrored() if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = OwnSteps([mlp()])
    (logs,) = make(model=model, eval_dataset=batches(), jit_compile=jit_compile).train(updates=1)
    (plain,) = make().train(updates=1)
    assert logs == pytest.approx(plain | {"rows": 4 // replicas, "val_loss": 42})


def test_loss_weights_and_weighted_metrics():
    x, y = regression(16)
    data = x, y, np.arange(16, dtype="float32")
    options = {"loss_weights": [0.5], "weighted_metrics": ["mae"]}
    trainer, reference = make(dataset=batches(data), **options), mlp()
    reference.compile("adam", "mse", **options)
    logs = reference.train_on_batch(*data, return_dict=True)
    expected = {name: float(value) for name, value in logs.items()}  # Keras 3.12 gives arrays.
    assert trainer.train() == [pytest.approx({"update": 1, **expected})]


def test_a_folder_that_does_not_fit(tmp_path):
    make(tmp_path / "run").train(updates=0)
    with pytest.raises(ValueError, match="other shapes"):
        make(tmp_path / "run", noisy())
    tf.train.Checkpoint(v=tf.Variable(0)).save(str(tmp_path / "other" / "c"))
    with pytest.raises(ValueError, match="not written by a Trainer"):
        make(tmp_path / "other")
    for path in ("", "ram://run[1]", tmp_path / "run" / "checkpoint"):
        with pytest.raises(ValueError, match="checkpoint_dir"):
            make(path)


def test_what_cannot_be_resumed_is_named_at_the_start(tmp_path):
    shaken = batches().map(lambda x, y: (x + tf.random.normal([]), y))
    with pytest.raises(ValueError, match="stateful random ops"):
        make(tmp_path / "a", dataset=shaken).train()
    model = keras.Sequential([mlp(), keras.layers.Lambda(lambda x: x + tf.random.uniform([]))])
    with pytest.warns(UserWarning, match="RandomUniform"):
        make(tmp_path / "b", model).train(updates=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dataset": np.zeros(3)}, TypeError, "dataset must be a tf.data.Dataset"),
        ({"log_every": 0}, ValueError, "log_every"),
        ({"evaluate_every": 2}, ValueError, "eval_dataset"),
        ({"folder": "unused", "extra_state": {"n": [3]}}, TypeError, "'n'. holds 3"),
        ({"backup_workers": 1}, ValueError, "ParameterServerStrategy"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        make(**options)
