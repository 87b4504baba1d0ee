"""Small runs of `fit` with each kind of data and all of Keras's stateful callbacks."""

import contextlib
import hashlib
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.common import global_state

import tf_accum

ROWS, BATCH = 23, 4
X, Y = np.random.default_rng(0).normal(size=[2, ROWS, 3]).astype("float32")
VALIDATION = X[:10] + 0.5, -Y[:10]


def examples(data=(X, Y)):
    return tf.data.Dataset.from_tensor_slices(data)


class Shuffling(keras.utils.PyDataset):
    """It shuffles its order further as each epoch ends, and may add noise to what it loads."""

    def __init__(self, data=(X, Y), noise=None, **options):
        super().__init__(**options)
        self.data, self.noise, self.order = data, noise, np.arange(len(data[0]))
        self.loaded = []

    def __len__(self):
        return -(-len(self.order) // BATCH)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = (part[self.order[index * BATCH :][:BATCH]] for part in self.data)
        return x + (self.noise.normal(size=x.shape).astype("float32") if self.noise else 0), y

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def sampling(generator, data=(X, Y)):
    while True:
        rows = generator.choice(len(data[0]), BATCH)
        yield data[0][rows], data[1][rows]


def from_generator():
    """Each pass goes on with the same random numbers, and has an unknown length."""
    generator = random.Random(0)

    def rows():
        for row in generator.sample(range(ROWS), ROWS):
            yield X[row], Y[row]

    spec = tf.TensorSpec([3]), tf.TensorSpec([3])
    return tf.data.Dataset.from_generator(rows, output_signature=spec).batch(BATCH)


def read():
    return tf_accum.read_dataset(examples(), batch_size=BATCH, is_training=True, epochs=None)


# For each kind, the arguments of `fit`.
KINDS = {
    "arrays": lambda: dict(x=X, y=Y, batch_size=BATCH, shuffle=True, validation_split=0.2),
    "arrays, part of each": lambda: dict(
        x=X, y=Y, batch_size=BATCH, shuffle=True, steps_per_epoch=3, validation_data=VALIDATION
    ),
    "dataset": lambda: dict(
        x=examples().shuffle(9, seed=1).batch(BATCH),
        validation_data=examples(VALIDATION).shuffle(9, seed=2).batch(BATCH),
        validation_steps=2,
    ),
    "repeated dataset": lambda: dict(
        x=examples().shuffle(9, seed=1).batch(BATCH).repeat(), steps_per_epoch=6
    ),
    "dataset of unknown length": lambda: dict(
        x=examples().shuffle(9).repeat(2).filter(lambda x, _: x[0] < 0.3).batch(BATCH).prefetch(2)
    ),
    "cached dataset": lambda: dict(x=examples().cache().shuffle(9).batch(BATCH)),
    "read_dataset": lambda: dict(x=read(), steps_per_epoch=5),
    "from_generator": lambda: dict(x=from_generator()),
    "PyDataset": lambda: dict(
        x=Shuffling(noise=np.random),
        shuffle=True,
        validation_data=Shuffling(VALIDATION, np.random.default_rng(1)),
    ),
    "PyDataset, part of each": lambda: dict(
        x=Shuffling(noise=np.random.default_rng(1)),
        steps_per_epoch=3,
        validation_data=Shuffling(VALIDATION),
        validation_steps=2,
    ),
    "PyDataset with workers": lambda: dict(x=Shuffling(workers=2), shuffle=True),
    "generator": lambda: dict(
        x=sampling(np.random),
        steps_per_epoch=5,
        validation_data=sampling(np.random.default_rng(1), VALIDATION),
        validation_steps=4,
    ),
}


def network(strategy=None, optimizer="adam", *, steps_per_execution=1, **options):
    """Its layers are built by the first step."""
    layers = keras.layers
    with strategy.scope() if strategy else contextlib.nullcontext():
        hidden = [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.3)]
        model = keras.Sequential([*hidden, layers.Dense(3)])
        model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=steps_per_execution)
    return tf_accum.accumulate(model, **options)


def stock_callbacks(folder, *, board=False):
    """The validation loss gets worse, so each has something to remember."""
    stock = keras.callbacks
    return [
        stock.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
        stock.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2, min_delta=1),
        stock.EarlyStopping(patience=3, min_delta=1, restore_best_weights=True),
        stock.ModelCheckpoint(
            folder / "best-{epoch}.weights.h5", save_best_only=True, save_weights_only=True
        ),
        stock.CSVLogger(folder / "log.csv"),
        stock.CSVLogger(folder / "appended.csv", append=True),
        *([stock.TensorBoard(folder / "board", update_freq=1)] if board else []),
    ]


class Crash(Exception):
    pass


class At(keras.callbacks.Callback):
    """Does `action` at that call of one of its methods. By default it raises `Crash`."""

    def __init__(self, method, number, action=None):
        super().__init__()
        calls = []

        def count(*_, **__):
            calls.append(None)
            if len(calls) == number:
                if action is None:
                    raise Crash
                action()

        setattr(self, method, count)


def start_afresh(seed=0):
    keras.utils.set_random_seed(seed)
    # Keras 3.12 would keep the last run's.
    global_state.set_global_attribute("global_seed_generator", None)


def fit(folder, kind="arrays", *extra, save_freq=1, make=network, board=False, seed=0, **options):
    """As a whole program would. Returns all that it leaves behind. It stops early, in epoch 3.

    With None for `save_freq`, it has no backup.
    """
    (folder := Path(folder)).mkdir(exist_ok=True)
    start_afresh(seed)
    model, arguments = make(), {"validation_data": VALIDATION, "shuffle": False}
    given = KINDS.get(kind, kind)()
    if "validation_split" in given:
        del arguments["validation_data"]
    backup = [] if save_freq is None else [tf_accum.BackupAndRestore(folder / "backup", save_freq)]
    callbacks = [*backup, *stock_callbacks(folder, board=board), *extra]
    arguments |= {"epochs": 5, "callbacks": callbacks, "verbose": 0} | given | options
    history = model.fit(**arguments)
    # As text, in which NaN equals itself.
    found = {"bits": bits(model), "history": repr(history.history), "epochs": history.epoch}
    return found | logs(folder)


def crashing(folder, kind, moments, **options):
    """Starts the program once for each of the `moments` at which it crashes, and then once more."""
    for moment in moments:
        with pytest.raises(Crash):
            fit(folder, kind, At(*moment), **options)
    return fit(folder, kind, **options)


def bits(model):
    variables = *model.variables, *model.optimizer.variables
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in variables)).hexdigest()


def logs(folder):
    events = [
        (path.parent.name, value.tag, event.step, value.tensor.SerializeToString().hex())
        for path in sorted(folder.glob("board/*/*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag != "keras"  # Each start describes the model.
    ]
    return {
        "tables": {path.name: path.read_text() for path in folder.glob("*.csv")},
        "best": sorted(path.name for path in folder.glob("*.h5")),
        "events": sorted(events),
    }
