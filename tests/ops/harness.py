"""The raw ops behind short calls, with none of the checks that the public classes add."""

import math
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from tf_accum.native import raw_ops

NONE, DENSE, SPARSE, AS_HELD = range(4)
ADDED, UPDATED, SKIPPED = range(3)
NEVER_STALE = 2**63 - 1
FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
SLOTS_PER_VARIABLE = {"sgd": 0, "momentum": 1, "nesterov": 1, "adam": 2}
# No test waits this long unless it has failed.
PATIENCE = 120


class Rows(NamedTuple):
    """A sparse gradient."""

    values: Any
    indices: Any
    dense_shape: Any = None


def tensor(value, dtype):
    """Arrays and tensors keep their own dtype, so that a test can pass a wrong one."""
    return tf.convert_to_tensor(value, None if hasattr(value, "dtype") else dtype)


def kind_of(gradient):
    return NONE if gradient is None else SPARSE if isinstance(gradient, Rows) else DENSE


def micro_batch(gradients):
    """The arguments that AccumulatorApply and AccumulatorUpdate share."""
    sparse = [g for g in gradients if isinstance(g, Rows)]
    values = [g.values if isinstance(g, Rows) else g for g in gradients if g is not None]
    return {
        "weight": 1.0,
        "scale": 1.0,
        "values": [tensor(v, tf.float32) for v in values],
        "indices": [tensor(g.indices, tf.int64) for g in sparse],
        "dense_shapes": [
            tensor(g.dense_shape, tf.int64) for g in sparse if g.dense_shape is not None
        ],
        "kinds": [kind_of(g) for g in gradients],
    }


class Accumulator:
    """Keyword arguments of each method go to the op as they are."""

    def __init__(self, shapes, dtypes=tf.float32, **attributes):
        self.dtypes = dtypes if isinstance(dtypes, list) else [dtypes] * len(shapes)
        self.handle = raw_ops.ConditionalAccumulator(
            dtypes=self.dtypes, shapes=shapes, **attributes
        )

    def call(self, op, **arguments):
        return getattr(raw_ops, f"Accumulator{op}")(**{"handle": self.handle, **arguments})

    def apply(self, gradients, **arguments):
        return self.call(
            "Apply", **{"local_step": NEVER_STALE, **micro_batch(gradients), **arguments}
        )

    def update(self, gradients, variables, slots=(), **arguments):
        defaults = {
            **micro_batch(gradients),
            "steps": 1,
            "weight_per_update": math.inf,
            "variables": [getattr(v, "handle", v) for v in variables],
            "slots": [getattr(v, "handle", v) for v in slots],
            "iteration": 0,
            "learning_rate": 1.0,
            "loss_scale": 1.0,
            "hyperparameters": [0.9, 0.999, 1e-7, 0.0, 0.0],
            "rule": "sgd",
            "decay": [False] * len(self.dtypes),
        }
        return self.call("Update", **{**defaults, **arguments})

    def take(self, num_required=1, **arguments):
        defaults = {
            "num_required": num_required,
            "timeout": math.inf,
            "dtypes": self.dtypes,
            "kinds": [AS_HELD] * len(self.dtypes),
        }
        return self.call("Take", **{**defaults, **arguments})

    def counters(self):
        return {k: v.numpy() for k, v in self.call("Counters")._asdict().items()}

    def export(self):
        return {k: v.numpy() for k, v in self.call("Export")._asdict().items()}

    def fingerprint(self):
        """All of the state, bit for bit."""
        return {name: value.tobytes() for name, value in self.export().items()}

    @contextmanager
    def refuses(self, message, error=tf.errors.InvalidArgumentError):
        before = self.fingerprint()
        with pytest.raises(error, match=message):
            yield
        assert self.fingerprint() == before


def unpack(taken):
    """A take of what is held, as a list of None, arrays and Rows."""
    rows = np.split(np.asarray(taken.rows), np.cumsum(taken.row_counts)[:-1])
    arrays = [np.asarray(values.numpy()) for values in taken.values]
    return [
        {NONE: None, DENSE: values, SPARSE: Rows(values, indices)}[kind]
        for values, indices, kind in zip(arrays, rows, taken.held_kinds.numpy(), strict=True)
    ]


def in_thread(function, *args, **kwargs):
    """A daemon, so that a take that never ends fails its test and not the whole run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
