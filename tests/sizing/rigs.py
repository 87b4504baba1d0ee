"""Devices and layers that report memory, or run out of it, when a test says so."""

import re

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from tests.split.comparing import MODES, Diary, assert_same_logs
from tests.support import assert_same_weights
from tf_accum.internals import graphs
from tf_accum.runtime import meters
from tf_accum.training.sizing.choosing import GIVEN
from tf_accum.training.sizing.decisions import Decision, Way
from tf_accum.training.sizing.limit import Limit
from tf_accum.training.sizing.monitor import Monitor
from tf_accum.training.sizing.sizer import Outlook, Sizer

MIB = 1 << 20


class Trap:
    """A point in a step. It notes the rows that pass, and raises what a full device would.

    Attributes:
        most: More rows than this always fail.
    """

    def __init__(self, most=np.inf):
        self.most, self.seen, self.failures, self._due = most, [], 0, set()

    def fail_after(self, passes):
        self._due.add(len(self.seen) + passes)

    def passes(self, shape):
        turn = len(self.seen)
        self.seen.append(int(shape[0]))
        if shape[0] > self.most or turn in self._due:
            self.failures += 1
            raise MemoryError("injected")

    def __call__(self, x):
        done = tf.numpy_function(lambda shape: self.passes(shape) or 0, [tf.shape(x)], tf.int64)
        return x + tf.cast(tf.reshape(done, []), x.dtype)


@tf_accum.row_wise
class Trapped(keras.layers.Layer):
    def __init__(self, forward=None, backward=None):
        super().__init__()
        self.supports_masking = True
        self.apply = lambda x: _through(forward or tf.identity, backward or tf.identity, x)

    def call(self, x):
        return self.apply(x)

    def compute_output_shape(self, shape):
        return shape


def _through(forward, backward, x):
    return tf.custom_gradient(lambda x: (forward(x), lambda grad: backward(grad)))(x)


class FakeGpu(Trap):
    """Stands in for TensorFlow's reports. As a trap, it takes a MiB for each place in a row.

    No graph shows that memory, so it stands for a custom op's.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.capacity, self.current, self.peak, self.highest, self.resets = 1000 * MIB, 0, 0, 0, 0
        self.bytes_of = lambda shape: int(np.prod(shape[:-1])) * MIB
        monkeypatch.setattr(meters, "default_device", lambda: "/job:localhost/device:GPU:0")
        monkeypatch.setattr(graphs, "device_capacities", lambda: {"GPU:0": self.capacity})
        monkeypatch.setattr(tf.config.experimental, "get_memory_info", self._info)
        monkeypatch.setattr(tf.config.experimental, "reset_memory_stats", self._reset)

    def _info(self, device):
        assert device == "GPU:0"
        return {"current": self.current, "peak": self.peak}

    def _reset(self, device):
        assert device == "GPU:0"
        self.peak, self.resets = self.current, self.resets + 1

    def passes(self, shape):
        super().passes(shape)
        wanted = self.current + self.bytes_of(shape)
        if wanted > self.capacity:
            self.failures += 1
            raise MemoryError("the fake device is full")
        self.peak, self.highest = max(self.peak, wanted), max(self.highest, wanted)


def limit_only_the_shelf(monkeypatch):
    """A given size then stands, and `memory_limit` is what its stages may keep on the device."""

    def predict(sizer, batch, shape, *_):
        owner, ample = sizer._owner, 1 << 30
        way = Way(owner.given_size, owner.memory_limit if sizer._name == "train_step" else None)
        limit = Limit(ample, ample, ample, "the device", True)
        return Outlook(Decision(shape, way, GIVEN, ample), None, limit)

    monkeypatch.setattr(Sizer, "predict", predict)
    monkeypatch.setattr(Monitor, "is_watching", lambda *_: False)


def network(*middle, shape=(3,), kind=keras.Sequential):
    dense = keras.layers.Dense
    return kind([keras.Input(shape), dense(5, "tanh"), *middle, dense(2)])


def wide(*middle, is_rigid=False, **options):
    """A row of it takes about 1 MiB, which its graph shows. If it `is_rigid`, tiles cannot help."""
    layers = keras.layers
    spread = [layers.RepeatVector(512), layers.Dense(256, "tanh")]
    if is_rigid:
        spread += [layers.Lambda(lambda x: tf.roll(x, [1, 1], [1, 2]), lambda shape: shape)]
    return network(*middle, *spread, layers.GlobalAveragePooling1D(), **options)


def sizer_of(model, name="train_step"):
    return vars(model)["_tf_accum_loop"].step.automatic.sizers[name]


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tf_accum"]


def twins(make, loss="mse", mode="graph", strategy=None, optimizer=None, compiling=None, **options):
    """A model with automatic sizes, and a plain one. `make` is told which it is making."""
    made = []
    for is_ours in (True, False):
        with (strategy if strategy and is_ours else tf.distribute.get_strategy()).scope():
            keras.utils.set_random_seed(0)
            model = make(is_ours)
            more = {"loss": loss} | (compiling(is_ours) if compiling else {"metrics": ["mae"]})
            own = optimizer() if optimizer else keras.optimizers.AdamW(0.02, 0.1, epsilon=1e-3)
            model.compile(own, **MODES[mode], **more)
            made.append(model)
    tf_accum.accumulate(made[0], **options)
    return made


def assert_fit_alike(pair, *data, between=None, tolerance=2e-5, **options):
    """`between()` is called after our model's first batch."""
    diaries = Diary(), Diary()
    for model, diary in zip(pair, diaries, strict=True):
        keras.utils.set_random_seed(0)
        callbacks = [diary]
        if between and model is pair[0]:
            callbacks.append(
                keras.callbacks.LambdaCallback(
                    on_train_batch_end=lambda *_, seen=diary.entries, **__: (
                        len(seen) == 1 and between()
                    )
                )
            )
        given = data[0]() if callable(data[0]) else data
        model.fit(*given, callbacks=callbacks, **{"shuffle": False, "verbose": 0} | options)
    assert_same_weights(*pair, tolerance)
    assert_same_logs(diaries[0].entries, diaries[1].entries, tolerance)


def size_of(model, title="Training"):
    """None for the whole batch."""
    line = re.search(f"{title} batches.*", tf_accum.explain(model))[0]
    return (
        None
        if "whole" in line
        else int(re.search(r"micro-batches of ([\d,]+)", line)[1].replace(",", ""))
    )
