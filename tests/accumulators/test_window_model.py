"""Every component against a NumPy float64 model of the window."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tf_accum
from tests.support import dense

TOLERANCES = {tf.float16: 2e-3, tf.bfloat16: 1.6e-2, tf.float32: 1e-5, tf.float64: 1e-12}


class Model:
    def __init__(self, specs, reduction):
        self.specs, self.reduction = specs, reduction
        self.step = self.dropped = 0
        self.clear()

    def clear(self):
        self.sums = [np.zeros(shape) for shape, _ in self.specs]
        self.kinds = [set() for _ in self.specs]
        self.rows = [set() for _ in self.specs]
        self.count, self.weight = 0, 0.0

    def apply(self, grads, weight, local_step):
        if local_step is not None and local_step < self.step:
            self.dropped += 1
            return
        self.count, self.weight = self.count + 1, self.weight + weight
        for i, grad in enumerate(grads):
            if isinstance(grad, tf.IndexedSlices):
                self.kinds[i].add("sparse")
                if weight:
                    self.rows[i].update(grad.indices.numpy().tolist())
                    np.add.at(self.sums[i], grad.indices.numpy(), weight * dense(grad.values))
            elif grad is not None:
                self.kinds[i].add("dense")
                if weight:
                    self.sums[i] += weight * dense(grad)

    def check_take(self, grads):
        divisor = self.weight if self.reduction == "mean" and self.weight else 1
        for i, grad in enumerate(grads):
            if not self.kinds[i]:
                assert grad is None
                continue
            assert isinstance(grad, tf.IndexedSlices) == (self.kinds[i] == {"sparse"})
            if isinstance(grad, tf.IndexedSlices):
                assert grad.indices.numpy().tolist() == sorted(self.rows[i])
            dtype = self.specs[i][1]
            assert grad.dtype == dtype
            tolerance = TOLERANCES[dtype]
            np.testing.assert_allclose(
                dense(grad), self.sums[i] / divisor, tolerance, 20 * tolerance
            )
        self.step += 1
        self.clear()


def gradient(random, shape, dtype, weight):
    kind = random.choice(["none", "dense", "sparse"] if shape else ["none", "dense"])
    if kind == "none":
        return None
    rows = (
        random.integers(0, shape[0], random.integers(6)) if shape and shape[0] else np.zeros(0, int)
    )
    values = random.normal(size=shape if kind == "dense" else [len(rows), *shape[1:]])
    values = tf.cast(values * (1 if weight else np.nan), dtype)
    if kind == "dense":
        return values
    index_type = [tf.int32, tf.int64][random.integers(2)]
    return tf.IndexedSlices(values, tf.constant(rows, index_type), tf.constant(shape, index_type))


tensors = st.tuples(
    st.lists(st.sampled_from([0, 1, 3, 17, 40]), max_size=2), st.sampled_from(list(TOLERANCES))
)


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize(
    ("name", "examples"), [("NativeAccumulator", 100), ("PortableAccumulator", 6)]
)
def test_any_run_of_calls(name, examples):
    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(
        st.lists(tensors, min_size=1, max_size=4),
        st.sampled_from(["mean", "sum"]),
        st.integers(0, 999),
    )
    def check(specs, reduction, seed):
        random = np.random.default_rng(seed)
        variables = [tf.Variable(tf.zeros(shape, dtype)) for shape, dtype in specs]
        accumulator = tf_accum.GradientAccumulator(variables, reduction=reduction, component=name)
        model = Model(specs, reduction)
        for action in random.choice(["apply", "take", "step"], 14, p=[0.7, 0.2, 0.1]):
            if action == "apply":
                weight = random.choice([0, 0.5, 1, 3, 7])
                step = [None, model.step, model.step - 1, model.step + 1][random.integers(4)]
                grads = [gradient(random, shape, dtype, weight) for shape, dtype in specs]
                accumulator.apply_grads(grads, weight=weight, local_step=step)
                model.apply(grads, weight, step)
            elif action == "step":
                model.step = int(random.integers(5))
                accumulator.set_global_step(model.step)
            elif model.count:
                model.check_take(accumulator.take_grads(1 + random.integers(model.count)))
            counters = (
                accumulator.num_accumulated(),
                accumulator.num_dropped(),
                accumulator.global_step(),
            )
            assert list(map(int, counters)) == [model.count, model.dropped, model.step]
        if model.count:
            model.check_take(accumulator.take_grads())

    check()
