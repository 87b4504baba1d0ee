"""What other processes run for test_sharing.py. They fail by their exit status."""

import contextlib
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import autotuning
from tests.distributed.jobs import coordinator_strategy
from tests.support import assert_same_weights, mlp, regression
from tests.training.runs import at_call, batches, bits, start
from tf_accum.resuming.lock import locked


def waiting(folder):
    trainer = start(folder)
    trainer.optimizer.register_micro_batch_hook(at_call(5, lambda: (print("ready"), input())))
    trainer.train()


def interrupted(trainer, presses=True):
    def press():
        if presses:
            signal.raise_signal(signal.SIGINT)

    trainer.optimizer.register_micro_batch_hook(at_call(4, press))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.updates < 4


def workers(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    x, y = regression(40, seed=index)

    def make(name):
        with strategy.scope():
            model = mlp()
        return start(folder / name, model=model, dataset=lambda _: batches((x, y)))

    (whole := make("whole")).train()

    interrupted(trainer := make("run"), presses=index == 1)
    trainer.train()
    assert bits(trainer) == bits(whole)

    if index == 0:
        (folder / "run/ckpt-5.input-1.data-00000-of-00001").write_bytes(b"")
    with pytest.warns(UserWarning, match="ckpt-5.input-1.*resumes from ckpt-4"):
        trainer = make("run")
    with (
        locked(str(folder / "run")) if index == 0 else contextlib.nullcontext(),
        pytest.raises(RuntimeError, match="another run is training"),
    ):
        trainer.train()
    trainer.train()
    assert bits(trainer) == bits(whole)

    y[8] = np.nan if index == 1 else 0
    with pytest.warns(RuntimeWarning, match="holds NaN"):
        make("nan").train()


def servers(folder):
    strategy = coordinator_strategy()

    def make():
        with strategy.scope():
            model = mlp()
        logger = keras.callbacks.CSVLogger(folder.parent / "log.csv")
        return start(folder, model=model, callbacks=[logger], log_every=1)

    interrupted(trainer := make())
    trainer.train(updates=4)
    (resumed := make()).train()
    trainer = start(model=mlp())
    trainer.train()
    assert_same_weights(resumed.model, trainer.model)
    rows = (folder.parent / "log.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == list("01234")


if __name__ == "__main__":
    autotuning.switch_off()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]](Path(sys.argv[2]))
