"""Models, losses, masks and sizes that are drawn from a seed, against plain Keras."""

import keras
import numpy as np
import pytest

import tf_accum
from tests.split.comparing import (
    Gauge,
    assert_fits_alike,
    assert_fits_like,
    assert_same_logs,
    in_parts,
    most_rows,
    pair,
    slow,
)
from tests.support import mirrored

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
LENGTH = 5
REDUCTIONS = ["sum_over_batch_size", "mean", "sum", "mean_with_sample_weight"]
# A large epsilon keeps rounding from deciding the sign of a step.
OPTIMIZERS = [
    lambda **extra: optimizers.SGD(0.02, momentum=0.5, **extra),
    lambda **extra: optimizers.AdamW(0.01, epsilon=1e-2, **extra),
    lambda **extra: optimizers.RMSprop(0.01, epsilon=1e-3, **extra),
    lambda **extra: optimizers.Adagrad(0.05, **extra),
    lambda **extra: optimizers.Adamax(0.01, epsilon=1e-2, **extra),
]
EXTRAS = [
    {},
    {},
    {"clipnorm": 0.1},
    {"global_clipnorm": 0.1},
    {"clipvalue": 0.01},
    {"use_ema": True},
]


class Drawn:
    """A subclass draws `model`, `optimizer`, `extra`, `loss` and `size` from `random`."""

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def twins(self, mode, strategy, **options):
        def optimizer():
            return self.optimizer(**self.extra)

        return pair(self.model, optimizer, self.loss, self.size, mode, strategy, **options)

    def assert_other_ways_agree(self, plain, data, mode, strategy, compiling=dict, **options):
        """With `steps`, against `plain`. Then with `global_batch`, against that on one device."""
        parts, (x, y, weights) = min(self.batch, 3), data
        model, _ = self.twins(mode, strategy, compiling=compiling)
        tf_accum.accumulate(model, parts, micro_batch_size=self.pick(None, None, self.size))
        assert_fits_like(plain, model, in_parts(data, self.batch, parts), **options)

        options |= {"sample_weight": weights, "batch_size": self.batch}
        model, alone = self.twins("graph", mirrored(), compiling=compiling)
        if plain.jit_compile or plain.distribute_strategy is strategy:
            keras.utils.set_random_seed(0)
            (plain := alone).fit(x, y, shuffle=False, verbose=0, **options)
        tf_accum.accumulate(model, micro_batch_size=self.pick("auto", self.size), global_batch=True)
        history = assert_fits_like(plain, model, x, y, **options)
        assert_same_logs(history, plain.history.history)


class Case(Drawn):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.size = int(self.random.integers(1, 6))
        self.batch = self.size + int(self.random.integers(1, 9))
        self.rows = self.batch * self.pick(1, 2) + self.pick(0, 0, 1, self.batch - 1)
        self.masked = self.pick(True, True, False)
        self.middle = self.pick("dense", "dense", "attention", "norm", "gru")
        self.regularisers = self.pick(
            {}, {}, {"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"}
        )
        self.heads = self.pick(["token"], ["row"], ["token", "row"], ["row", "token", "tag"])
        self.optimizer, self.extra = self.pick(*OPTIMIZERS), self.pick(*EXTRAS)
        self.loss = {head: self.loss_of(head) for head in self.heads}
        self.loss_weights = {head: self.pick(1.0, 0.3) for head in self.heads}

    def loss_of(self, head):
        reduction = self.pick(*REDUCTIONS)
        if head == "row":
            return self.pick(losses.Huber, losses.MeanSquaredError)(reduction=reduction)
        ignored = self.pick(None, 1)
        return losses.SparseCategoricalCrossentropy(True, ignored, reduction=reduction)

    def model(self):
        inputs = {"ids": keras.Input([LENGTH], dtype="int32"), "facts": keras.Input([2])}
        x = Gauge()(layers.Embedding(7, 4, mask_zero=self.masked)(inputs["ids"]))
        if self.middle == "attention":
            x = layers.MultiHeadAttention(1, 2, use_bias=False)(x, x)
        elif self.middle != "dense":
            x = (
                layers.GRU(4, return_sequences=True)
                if self.middle == "gru"
                else layers.LayerNormalization()
            )(x)
        x = layers.Dense(4, "tanh", **self.regularisers)(x)
        pooled = layers.Concatenate()([layers.GlobalAveragePooling1D()(x), inputs["facts"]])
        outputs = {
            head: layers.Dense(3, name=head)(pooled if head == "row" else x) for head in self.heads
        }
        return keras.Model(inputs, outputs)

    def compiling(self):
        metrics = {head: ["mae" if head == "row" else "accuracy"] for head in self.heads}
        return {"loss_weights": self.loss_weights, "metrics": metrics}

    def data(self):
        random, rows = self.random, self.rows
        lengths = random.integers(1, LENGTH + 1, [rows, 1])
        ids = random.integers(1, 7, [rows, LENGTH]) * (np.arange(LENGTH) < lengths)
        x = {"ids": ids.astype("int32"), "facts": random.normal(size=[rows, 2]).astype("float32")}
        y, weights = {}, {}
        for head in self.heads:
            by_row = head == "row"
            y[head] = random.normal(size=[rows, 3]) if by_row else random.integers(0, 3, ids.shape)
            shape = [rows] if by_row else ids.shape
            weights[head] = random.uniform(size=shape) * (random.uniform(size=shape) > 0.2)
        return x, y, self.pick(None, weights)


def check(seed, mode, strategy=None):
    case = Case(seed)
    x, y, weights = case.data()
    twins = case.twins(mode, strategy, compiling=case.compiling)
    # Replicas average their logs, and Keras weighs an output's loss by whether it knows the rows.
    logs = strategy is None and (
        mode != "eager" or len(case.heads) == 1 or case.rows % case.batch == 0
    )
    size = min(case.size, -(-case.batch // 2)) if strategy else case.size
    options = {"sample_weight": weights, "batch_size": case.batch}
    assert_fits_alike(twins, x, y, size=size, logs=logs, **options)
    case.assert_other_ways_agree(
        twins[1], (x, y, weights), mode, strategy, case.compiling, epochs=2
    )
    if seed % 3 == 0:
        found, expected = (m.evaluate(x, y, **options, verbose=0, return_dict=True) for m in twins)
        assert_same_logs(found["loss"], expected["loss"])
        assert_same_logs(*(model.predict(x, case.batch, verbose=0) for model in twins))
        assert most_rows(twins[0]) == size


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 48))])
def test_a_generated_case(seed):
    mode = ["graph", "eager", "xla", "graph"][seed % 4]
    check(seed, mode, mirrored() if seed % 4 == 3 else None)
