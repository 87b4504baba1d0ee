"""A small run with dropout and shuffling, for the tests of what a Trainer survives."""

import functools

import keras
import tensorflow as tf

import tf_accum
from tests.support import regression


def network():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.3), keras.layers.Dense(2)])


def batches(data=None):
    return tf.data.Dataset.from_tensor_slices(data or regression(40)).batch(4)


def start(folder=None, optimizer="adam", model=None, dataset=None, steps=2, **options):
    """Ten batches in five updates. It saves after batches 0, 3, 6 and 9, and at each call's end."""
    model = model or network()
    dataset = batches().shuffle(4, seed=1) if dataset is None else dataset
    options = {"checkpoint_dir": folder, "checkpoint_every": 3, "progress": False} | options
    return tf_accum.Trainer(model, optimizer, "mse", dataset, steps, **options)


def bits(trainer):
    variables = *trainer.model.variables, *trainer.optimizer.variables
    return [variable.numpy().tobytes() for variable in variables]


@functools.cache
def undisturbed(**options):
    trainer = start(**options)
    trainer.train()
    return bits(trainer)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def checkpoints_in(folder):
    numbers = [path.stem.removeprefix("ckpt-") for path in folder.glob("ckpt-*.index")]
    return sorted(map(int, filter(str.isdigit, numbers)))


def at_call(number, action):
    """A function that does `action` when it is called for that time."""
    calls = []

    def counting(*_):
        calls.append(None)
        if len(calls) == number:
            action()

    return counting
