"""Generates calls to the raw ops: good ones, with up to three arguments spoiled."""

import math

import numpy as np
import tensorflow as tf

from tests.ops import reference
from tests.ops.harness import (
    FLOATS,
    NEVER_STALE,
    SLOTS_PER_VARIABLE,
    Accumulator,
    micro_batch,
)

SHAPES = [(), (0,), (3,), (5, 2), (2, 0), (0, 2), (4, 1, 3)]
# Nothing between a few and 2**46: a size in that range could really be allocated.
SIZES = [-(2**63), -2, -1, 0, 1, 2, 3, 5, 254, 255, 2**46, 2**62, 2**63 - 1]
INTEGERS = [*SIZES, -(2**31), 2**31 - 1, 2**31, 2**32, 2**32 + 1]
REALS = [math.nan, math.inf, -math.inf, -1.0, -0.0, 0.0, 5e-324, 1e-35, 0.5, 3.0, 1e35, 1e308]
OTHER_TYPES = [np.float16, np.float32, np.float64, np.int8, np.int32, np.int64, bool, np.complex64]
OPS = {
    "Apply": 30,
    "Update": 15,
    "Take": 15,
    "Import": 25,
    "SetGlobalStep": 3,
    "Admit": 3,
    "NumAccumulated": 1,
    "Counters": 1,
    "Export": 1,
    "Close": 0.1,
}
ATTRIBUTES = {"rule", "clip", "decay", "measure", "flush", "skip_non_finite", "kinds"}


class Caller:
    """One random accumulator, with variables to update. `random` is a `random.Random`."""

    def __init__(self, random, strangers):
        self.random = random
        self.rng = np.random.default_rng(random.getrandbits(32))
        self.strangers = strangers
        updatable = random.random() < 0.5
        self.shapes = random.choices(SHAPES, k=random.randint(1, 3))
        self.dtypes = random.choices(FLOATS[2:] if updatable else FLOATS, k=len(self.shapes))
        declared = [shape if updatable else self._blurred(shape) for shape in self.shapes]
        self.reduction = random.choice(["MEAN", "SUM", "MEAN" if updatable else "ROW_MEAN"])
        self.accumulator, self.twin = (
            Accumulator(declared, self.dtypes, reduction=self.reduction) for _ in range(2)
        )
        self.state = [
            tf.Variable(tf.ones(shape, dtype))
            for shape, dtype in zip(self.shapes * 3, self.dtypes * 3, strict=True)
        ]

    def next_call(self):
        (op,) = self.random.choices(list(OPS), list(OPS.values()))
        arguments = {"handle": self.accumulator.handle, **self._good_arguments(op)}
        for _ in range(self.random.choice([0, 1, 1, 1, 2, 3])):
            name = self.random.choice(list(arguments))
            arguments[name] = self._spoiled(op, name, arguments[name])
        return op, arguments

    def _blurred(self, shape):
        partial = [self.random.choice([size, None]) for size in shape]
        return self.random.choice([None, shape, partial, [2**50, *shape[1:]]])

    def _micro_batch(self):
        kind = "sparse" if self.reduction == "ROW_MEAN" else "any"
        arguments = micro_batch(
            [
                reference.random_gradient(self.rng, shape, dtype, kind)
                for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
            ]
        )
        if self.random.random() < 0.3:
            kinds = zip(arguments["kinds"], self.shapes, strict=True)
            arguments["dense_shapes"] = [np.int64(shape) for k, shape in kinds if k == 2]
        weight = self.random.choice([0.0, 1.0, 2.5])
        return {**arguments, "weight": weight, "measure": self.random.random() < 0.3}

    def _good_arguments(self, op):
        random, n = self.random, len(self.shapes)
        if op == "Apply":
            return {**self._micro_batch(), "local_step": random.choice([0, NEVER_STALE])}
        if op == "Update":
            rule = random.choice(list(SLOTS_PER_VARIABLE))
            flush = random.random() < 0.2
            handles = [variable.handle for variable in self.state]
            return {
                **(micro_batch([]) if flush else self._micro_batch()),
                "steps": random.randint(1, 3),
                "weight_per_update": math.inf,
                "variables": handles[:n],
                "slots": handles[n : n + n * SLOTS_PER_VARIABLE[rule]],
                "iteration": 0,
                "learning_rate": 0.1,
                "loss_scale": 1.0,
                "hyperparameters": np.float64([0.9, 0.99, 1e-7, 0.1, 1]),
                "rule": rule,
                "decay": [random.random() < 0.5] * n,
                "clip": random.choice(["none", "value", "norm", "global_norm"]),
                "skip_non_finite": random.random() < 0.5,
                "flush": flush,
            }
        if op == "Take":
            kinds = random.choices([0, 1, 2, 3, 3, 3], k=n)
            timeout = random.choice([0.0, 1e-5])
            return dict(num_required=1, timeout=timeout, dtypes=self.dtypes, kinds=kinds)
        if op == "Import":
            return self.accumulator.export()
        if op == "Admit":
            return dict(local_step=NEVER_STALE, gradient_id=random.randrange(4), capacity=2)
        return dict(new_global_step=0) if op == "SetGlobalStep" else {}

    def _spoiled(self, op, name, value):
        random = self.random
        if name == "timeout":
            # A long wait that was asked for is no hang.
            return random.choice([-1.0, math.nan, -math.inf, [], [0.0], 5e-324])
        if name == "handle":
            return random.choice(self.strangers)
        if name in ("variables", "slots"):
            others = [*self.strangers, self.accumulator.handle, self.state[0].handle]
            return self._spoiled_list(value, lambda _: random.choice(others))
        if (op, name) == ("Take", "dtypes"):
            return self._spoiled_list(value, lambda _: random.choice([*FLOATS, tf.string]))
        if name in ("values", "indices", "dense_shapes"):
            return self._spoiled_list(value, lambda item: self._spoiled_array(item, INTEGERS))
        if op == "Import" or name not in ATTRIBUTES:
            return self._spoiled_array(value, SIZES if name == "dims" else INTEGERS)
        if name == "kinds":
            return self._spoiled_list(value, lambda _: random.randint(-1, 4))
        if name == "decay":
            return self._spoiled_list(value, lambda flag: not flag)
        return not value if isinstance(value, bool) else random.choice(["adam", "sgd", "norm", ""])

    def _spoiled_list(self, items, spoil):
        if not items:
            return [spoil(np.int64([0]))] if self.random.random() < 0.5 else []
        i = self.random.randrange(len(items))
        changed = [[spoil(items[i])]] * 4
        return [*items[:i], *self.random.choice([[], [items[i]] * 2, *changed]), *items[i + 1 :]]

    def _spoiled_array(self, value, integers):
        random = self.random
        array = np.array(value.numpy() if tf.is_tensor(value) else value)
        how = random.choice(["entry"] * 4 + ["length", "length", "rank", "dtype"])
        with np.errstate(all="ignore"):
            if how == "entry" and array.size:
                entry = np.array(random.choice(integers if array.dtype.kind == "i" else REALS))
                array.flat[random.randrange(array.size)] = entry.astype(array.dtype)
                return array
            if how == "dtype":
                return array.real.astype(np.float64).astype(random.choice(OTHER_TYPES))
        shape = list(array.shape)
        if how == "length" and shape:
            axis = random.randrange(len(shape))
            shape[axis] = random.choice([0, max(shape[axis] - 1, 0), shape[axis] + 1])
        else:
            shape = random.choice([[], [0], [1], [*shape, 1], [1, *shape], shape[1:]])
        return np.resize(array, shape)
