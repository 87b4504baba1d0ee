"""NaN and infinity are reported, and never take the place of a finite checkpoint."""

import os
import signal

import keras
import numpy as np
import pytest

from tests.support import mirrored, regression
from tests.training.runs import at_call, batches, checkpoints_in, network, start

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def spoiled(batch, value=np.nan):
    x, y = regression(40)
    y[4 * batch] = value
    return batches((x, y))


def test_the_last_finite_checkpoint_stays_through_saves_sigterm_and_the_end(tmp_path):
    # The seventh batch is in the window at SIGTERM, and in the weights afterwards.
    trainer = start(tmp_path, dataset=spoiled(6), keep=1, component="WholeBatch")
    terminate = at_call(7, lambda: os.kill(os.getpid(), signal.SIGTERM))
    trainer.optimizer.register_micro_batch_hook(terminate)
    with (
        pytest.warns(RuntimeWarning, match="pending gradients holds NaN.*ckpt-3 stays"),
        pytest.raises(SystemExit, match="143"),
    ):
        trainer.train()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="kernel holds NaN") as seen:
            trainer.train()
        assert len(seen) == 1
    assert checkpoints_in(tmp_path) == [3]
    resumed = start(tmp_path, dataset=spoiled(6))
    assert resumed.updates == 3
    assert np.isfinite(resumed.model.get_weights()[0]).all()


def test_it_is_reported_at_the_next_log_and_without_a_folder():
    trainer = start(dataset=spoiled(2), log_every=1)
    with pytest.warns(RuntimeWarning, match=r"after update 2, .*kernel holds NaN\.$"):
        trainer.train()


def test_an_optimizers_slot_that_overflows_is_not_saved(tmp_path):
    trainer = start(tmp_path, dataset=spoiled(0, 1e25), keep=1)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="velocity holds infinity"):
            trainer.train(updates=1)
    assert checkpoints_in(tmp_path) == [1]


class Tracking(keras.layers.Layer):
    def build(self, shape):
        def full(value, **options):
            return self.add_weight([2], keras.initializers.Constant(value), **options)

        self.least, self.unset = full(np.inf, trainable=False), full(np.nan, trainable=False)
        self.floor, self.mask = full(-np.inf), full(0, trainable=False)

    def call(self, x):
        self.least.assign(keras.ops.minimum(self.least, 1.0))
        return keras.ops.maximum(keras.ops.maximum(x, self.floor), self.mask)


@pytest.mark.filterwarnings("ignore::tf_accum.InexactWarning")
def test_what_a_weight_holds_before_training_is_meant(tmp_path):
    def tracking():
        layer = Tracking()
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2), layer])
        return layer, start(tmp_path, keras.optimizers.SGD(use_ema=True), model)

    layer, trainer = tracking()
    layer.mask.assign([-np.inf, 0])
    trainer.train(updates=1)
    layer, trainer = tracking()
    assert (trainer.updates, layer.least.numpy()[0]) == (1, 1)
    actions = iter([(layer.least, np.inf), (layer.mask, np.nan)])

    def assign():
        variable, value = next(actions)
        variable.assign([value] * 2)

    trainer.optimizer.register_update_hook(assign)
    trainer.train(updates=2)
    with pytest.warns(RuntimeWarning, match="holds NaN"):
        trainer.train(updates=3)
    assert tracking()[1].updates == 2


@pytest.mark.slow
def test_a_window_that_a_loss_scaler_will_skip_is_saved(tmp_path):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    start(tmp_path, optimizer, dataset=spoiled(2, np.inf), keep=9).train()
    assert checkpoints_in(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_one_replicas_window_counts(tmp_path):
    with mirrored().scope():
        model = network()
    x, y = regression(40)
    y[11] = np.nan
    with pytest.warns(RuntimeWarning, match="pending gradients"):
        start(
            tmp_path, model=model, dataset=batches((x, y)), keep=1, component="WholeBatch"
        ).train()
    assert checkpoints_in(tmp_path) == [1]
