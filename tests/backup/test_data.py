"""Each kind of data resumes at its place, and data that does not repeat is refused."""

import functools
import gc
import shutil
import threading
import types

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tf_accum
from tests.backup import fits
from tests.backup.fits import BATCH, KINDS, At, Crash, X, Y, crashing, examples, fit, network
from tests.support import mirrored
from tests.training.runs import contents

# Within an epoch; in validation, and so after an epoch's last batch; and between two epochs.
MOMENTS = [("on_train_batch_end", 2), ("on_test_end", 2), ("on_epoch_begin", 2)]
# Plain Keras's result then depends on how far its threads have read ahead.
RACY = "PyDataset, part of each", "generator"
QUICK = "arrays", "dataset", "repeated dataset", "PyDataset", "generator"


def each_kind(*quick):
    marked = [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in KINDS]
    return pytest.mark.parametrize("kind", marked)


@each_kind(*QUICK)
def test_it_resumes_to_what_a_fit_with_no_backup_gives(tmp_path, kind):
    whole = fit(tmp_path / "whole", kind, save_freq=1 if kind in RACY else None, board=True)
    assert whole["epochs"] == [0, 1, 2, 3] and whole["events"]
    assert crashing(tmp_path / "crashed", kind, MOMENTS, board=True) == whole
    assert not (tmp_path / "crashed/backup").exists()


@each_kind()
def test_on_two_replicas_with_a_window_that_spans_epochs(tmp_path, kind):
    make = functools.partial(network, mirrored(), steps=4, leftover="carry")
    is_python = kind.startswith(("PyDataset", "generator"))
    whole = fit(tmp_path / "whole", kind, make=make, save_freq="epoch" if is_python else None)
    assert crashing(tmp_path / "crashed", kind, MOMENTS, make=make) == whole


def two_shuffles():
    def rows():
        return examples().shuffle(9, seed=1).shuffle(5, seed=2).batch(BATCH)

    return dict(x=rows(), validation_data=rows(), validation_steps=2)


def shared_shuffle(then=lambda rows: rows):
    rows = then(examples().shuffle(len(X), seed=1))
    return dict(x=rows.take(18).batch(BATCH), validation_data=rows.skip(18).batch(BATCH))


def through_python(rows):
    return rows.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), [3]), y))


def nested_generator():
    noise = types.SimpleNamespace(steps=[np.random.default_rng(1)])
    noise.normal = noise.steps[0].normal
    return dict(x=fits.Shuffling(noise=noise))


@pytest.mark.parametrize(
    "kind",
    [
        two_shuffles,
        shared_shuffle,
        pytest.param(lambda: shared_shuffle(through_python), marks=pytest.mark.slow),
        pytest.param(nested_generator, marks=pytest.mark.slow),
        pytest.param(lambda: dict(x=X, y=Y, batch_size=8, shuffle="batch"), marks=pytest.mark.slow),
    ],
)
def test_less_usual_orders(tmp_path, kind):
    whole = fit(tmp_path / "whole", kind, save_freq=None)
    assert crashing(tmp_path / "crashed", kind, MOMENTS) == whole


def test_callbacks_that_touch_the_data(tmp_path):
    class ByEpoch(fits.Shuffling):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.epoch, y

    def run(folder, *extra):
        keras.utils.set_random_seed(0)
        rows, by_epoch = examples().shuffle(9, seed=1).batch(BATCH), ByEpoch()
        by_epoch.epoch = 0
        own = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: list(rows),
            on_epoch_end=lambda epoch, _: setattr(by_epoch, "epoch", epoch + 1),
        )
        data = rows if "rows" in folder else by_epoch
        return fit(tmp_path / folder, lambda: dict(x=data), own, *extra, save_freq="epoch")

    for kind in "rows", "by epoch":
        with pytest.raises(Crash):
            run(f"{kind} crashed", At("on_train_batch_end", 15))
        assert run(f"{kind} crashed") == run(f"{kind} whole")


def test_data_that_draws_while_the_step_is_traced_gets_no_number_twice():
    drawn, may_draw, has_drawn = [], threading.Event(), threading.Event()

    def batches():
        for number in range(8):
            if number == 1:
                may_draw.wait(60)
            drawn.append(np.random.rand())
            if number == 1:
                has_drawn.set()
            yield X, Y

    def waiting(x):
        may_draw.set()
        assert has_drawn.wait(60)
        return x

    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(3), keras.layers.Lambda(waiting, (3,))]
    )
    model.compile("sgd", "mse")
    spec = (tf.TensorSpec([None, 3]),) * 2
    data = tf.data.Dataset.from_generator(batches, output_signature=spec).prefetch(1)
    tf_accum.accumulate(model).fit(data, shuffle=False, verbose=0)
    assert len(set(drawn)) == 8


@pytest.mark.parametrize("kind", ["arrays", "read_dataset", "dataset"])
def test_what_can_be_saved_is_not_read_again(tmp_path, kind, monkeypatch):
    with pytest.raises(Crash):
        fit(tmp_path, kind, At("on_epoch_end", 2))
    seen, watch = [], tf_accum.backup.place.FitPlace._watch
    monkeypatch.setattr(
        tf_accum.backup.place.FitPlace, "_watch", lambda *x: seen.append(None) or watch(*x)
    )
    with pytest.raises(Crash):
        fit(tmp_path, kind, At("on_train_begin", 1))
    assert len(seen) == 1  # The first batch, for its fingerprint.


def test_a_py_dataset_loads_only_its_latest_pass_again(tmp_path):
    data = []

    def kind():
        data.append(fits.Shuffling(noise=np.random))
        return dict(x=data[-1])

    for moment in ("on_epoch_begin", 4), ("on_train_begin", 1):
        with pytest.raises(Crash):
            fit(tmp_path, kind, At(*moment))
    assert len(data[0].loaded) >= 18 and data[1].loaded == [0, 1, *range(6)]


def test_the_data_is_freed_when_fit_returns(tmp_path):
    def iterators():
        return sum(type(each).__name__ == "OwnedIterator" for each in gc.get_objects())

    gc.disable()
    try:
        before = iterators()
        network().fit(X, Y, callbacks=[tf_accum.BackupAndRestore(tmp_path)], verbose=0)
        assert iterators() <= before
    finally:
        gc.enable()


def test_the_same_objects_resume_within_one_process(tmp_path):
    def run(folder, *moments):
        keras.utils.set_random_seed(0)
        model, data = network(steps=4), examples().shuffle(9, seed=1).batch(BATCH)
        backup = tf_accum.BackupAndRestore(tmp_path / folder, 2)
        train = functools.partial(model.fit, data, epochs=4, shuffle=False, verbose=0)
        for moment in moments:
            with pytest.raises(Crash):
                train(callbacks=[backup, At(*moment)])
        found = train(callbacks=[backup]).history, fits.bits(model)
        assert train().epoch == [0, 1, 2, 3]  # A later fit begins at its own first epoch.
        return found

    assert run("crashed", ("on_train_batch_end", 16)) == run("whole")


def test_lengths_that_vary_use_the_graphs_of_the_unbroken_run(tmp_path):
    traced = []

    class Mean(keras.layers.Layer):
        """A graph for known sizes gives another result, as its rounding may."""

        def call(self, x):
            traced.append(x.shape)
            return tf.reduce_mean(x, 1) + sum(size is None for size in x.shape)

    def make():
        model = keras.Sequential([keras.Input([None, 3]), Mean(), keras.layers.Dense(3)])
        model.compile("adam", "mse")
        return tf_accum.accumulate(model, micro_batch_size=BATCH)

    def kind():
        batches = examples().batch(BATCH).enumerate()
        data = batches.map(lambda i, xy: (tf.repeat(xy[0][:, None], 1 + i % 3, 1), xy[1]))
        return dict(x=data, validation_data=(X[:, None], Y))

    whole = fit(tmp_path / "whole", kind, make=make)
    assert {(4, 1, 3), (4, None, 3), (None, None, 3)} <= set(map(tuple, traced))
    moments = [("on_train_batch_end", 2), ("on_train_batch_end", 5)]
    assert crashing(tmp_path / "crashed", kind, moments, make=make) == whole


def test_seeds_of_the_model_that_the_dataset_draws_from(tmp_path):
    models = []

    def make():
        models.append(model := Summing())
        model.augment = keras.layers.GaussianNoise(1.0)
        model.compile("adam", "mse")
        return tf_accum.accumulate(model)

    def kind():
        def augment(x, y):
            return models[-1].augment(x, training=True), y + keras.random.normal([])

        return dict(x=examples().batch(BATCH).map(augment).prefetch(3))

    whole = fit(tmp_path / "whole", kind, make=make)
    assert crashing(tmp_path / "crashed", kind, MOMENTS, make=make) == whole


class Summing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3)

    def call(self, x):
        x = x["x"] if isinstance(x, dict) else x
        x = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else x
        x = x.to_tensor(shape=[None, 3]) if isinstance(x, tf.RaggedTensor) else x
        return self.dense(tf.cast(x, tf.float32))


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "x",
    [
        lambda: scipy.sparse.csr_matrix(X),
        lambda: tf.RaggedTensor.from_tensor(X, lengths=np.arange(len(X)) % 3 + 1),
        lambda: {"x": X, "name": tf.constant(list(map(str, range(len(X)))))},
    ],
    ids=["sparse", "ragged", "text"],
)
def test_other_arrays(tmp_path, x, replicas):
    def make():
        with (mirrored() if replicas > 1 else tf.distribute.get_strategy()).scope():
            model = Summing()
            model(X)
            model.compile("adam", "mse")
        return tf_accum.accumulate(model)

    def kind():
        return dict(x=x(), y=Y, batch_size=BATCH, shuffle=True)

    whole = fit(tmp_path / "whole", kind, make=make)
    assert crashing(tmp_path / "crashed", kind, MOMENTS[:1], make=make) == whole


def unseeded(make):
    def kind():
        tf.random.set_seed(None)
        return dict(x=make().batch(BATCH))

    return kind


def shaken(x, y):
    return x + tf.random.normal([]), y


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: examples().shuffle(9), "shuffle has no seed"),
        (lambda: tf.data.Dataset.range(1).flat_map(lambda _: examples().shuffle(9)), "shuffle has"),
        (lambda: examples().map(shaken), "RandomStandardNormal has no seed"),
    ],
)
def test_a_dataset_with_no_seed_is_named_at_the_start_and_refused_later(tmp_path, make, cause):
    with pytest.warns(UserWarning, match=cause), pytest.raises(Crash):
        fit(tmp_path, unseeded(make), At("on_train_batch_end", 3))
    with pytest.raises(ValueError, match=f"order does not repeat: the dataset's {cause}"):
        fit(tmp_path, unseeded(make))


def dataset(data=(X, Y), seed=1, size=BATCH):
    return dict(x=examples(data).shuffle(9, seed=seed).map(lambda *x: x).batch(size).repeat())


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (dict(x=X, y=Y), dict(x=X[::-1], y=Y[::-1]), "begins with other rows"),
        (dict(x=X, y=Y), dict(x=X[:-5], y=Y[:-5]), "number of batches was 6, and is now 5"),
        (dict(x=X[:8], y=Y[:8]), dict(x=X[:8], y=Y[:8], batch_size=5), "batch_size was 4"),
        (dataset, lambda: dataset(seed=2), "other seeds"),
        (dataset, lambda: dataset((Y, X)), "begins with other rows"),
        (dataset, lambda: dataset(size=3), "begins with other rows"),
        (dataset, lambda: {"x": dataset()["x"].prefetch(1).skip(0)}, "built differently"),
        (dataset, lambda: dataset() | {"steps_per_epoch": 3}, "steps_per_epoch was 2"),
        (*[lambda: dict(x=fits.sampling(np.random.default_rng()))] * 2, "has other rows now"),
    ],
)
def test_other_data_is_refused_and_nothing_is_lost(tmp_path, before, after, cause):
    def kind(given):
        if callable(given):
            return lambda: {"steps_per_epoch": 2} | given()
        return lambda: {"batch_size": BATCH} | given

    with pytest.raises(Crash):
        fit(tmp_path, kind(before), At("on_train_batch_end", 4))
    files = contents(tmp_path)
    with pytest.raises(ValueError, match=f"cannot be resumed from .*{cause}"):
        fit(tmp_path, kind(after))
    assert contents(tmp_path) == files


def test_the_way_out_of_a_refusal_keeps_the_training(tmp_path):
    keras.utils.set_random_seed(0)
    trained, backup = network(), tf_accum.BackupAndRestore(tmp_path, delete_checkpoint=False)
    trained.fit(X, Y, epochs=2, callbacks=[backup], verbose=0)
    model = network()
    model.build([None, 3])
    model.optimizer.build(model.trainable_weights)
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(tmp_path)).expect_partial()
    state = [[x.numpy() for x in (*m.weights, *m.optimizer.variables)] for m in (model, trained)]
    np.testing.assert_equal(*state)


@pytest.mark.slow
def test_two_replicas_go_on_as_three_and_as_one(tmp_path):
    def run(folder, replicas, *extra):
        keras.utils.set_random_seed(0)
        with (mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()).scope():
            model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3)])
            model.compile("adam", "mse", metrics=["mae"])
        tf_accum.accumulate(model, steps=3)
        callbacks = [tf_accum.BackupAndRestore(tmp_path / folder, 1), *extra]
        history = model.fit(X, Y, batch_size=6, epochs=3, callbacks=callbacks, verbose=0).history
        return np.concatenate([history["loss"], history["mae"], *map(np.ravel, model.weights)])

    with pytest.raises(Crash):
        run("three", 2, At("on_train_batch_end", 7))
    shutil.copytree(tmp_path / "three", tmp_path / "one")
    whole = run("whole", 2)
    np.testing.assert_allclose(run("three", 3), whole, atol=1e-5)
    np.testing.assert_allclose(run("one", 1), whole, atol=1e-5)
