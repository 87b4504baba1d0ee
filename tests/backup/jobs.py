"""What other processes run for test_kills.py."""

import functools
import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path

import keras
import tensorflow as tf

from tests import autotuning
from tests.backup import fits
from tests.distributed.fit_jobs import join
from tests.support import mirrored
from tf_accum.resuming.files import Files
from tf_accum.resuming.run_folder import RunFolder

# The parts of a save. Any other moment is a method of callbacks.
IN_SAVES = {"save": RunFolder, "_write": RunFolder, "point_at": Files, "_remove": Files}


def killers(moment, number, delay, how=signal.SIGKILL):
    """Has the process killed `delay` seconds after that call of `moment`. Returns callbacks."""

    def die():
        timer = threading.Timer(float(delay), os.kill, [os.getpid(), how])
        timer.start() if float(delay) else timer.run()

    if moment not in IN_SAVES:
        return [fits.At(moment, int(number), die)]
    original, calls = getattr(IN_SAVES[moment], moment), itertools.count(1)

    def counting(*args, **kwargs):
        if next(calls) == int(number):
            die()
        return original(*args, **kwargs)

    setattr(IN_SAVES[moment], moment, counting)
    return []


def alone(folder, kind, replicas, *death):
    strategy = None
    if int(replicas) > 1:
        cpu, device = (
            tf.config.list_physical_devices("CPU")[0],
            tf.config.LogicalDeviceConfiguration,
        )
        tf.config.set_logical_device_configuration(cpu, [device()] * 2)
        strategy = mirrored()
    make = functools.partial(fits.network, strategy, steps=4, leftover="carry", micro_batch_size=3)
    extra = killers(*death) if death else []
    print(json.dumps(fits.fit(folder, kind, *extra, make=make, save_freq=2, board=True)))


def forking(folder):
    """A PyDataset's pool ends its processes with SIGTERM, which they must not hold back."""

    def kind():
        return dict(x=fits.Shuffling(workers=2, use_multiprocessing=True))

    def forked():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    whole = fits.fit(Path(folder, "whole"), kind, fits.At("on_epoch_end", 1, forked))
    assert fits.crashing(Path(folder, "crashed"), kind, [("on_train_batch_end", 9)]) == whole


def worker(folder, kind, victim=None, how=None, *death):
    strategy = join()
    index = strategy.cluster_resolver.task_id

    def uneven(context):
        own = fits.examples().skip(9 * context.input_pipeline_id).shuffle(9, seed=1)
        return own.batch(2)

    def shards():
        return dict(x=strategy.distribute_datasets_from_function(uneven))

    make = functools.partial(fits.network, strategy, steps=4, leftover="carry")
    extra = killers(*death, signal.Signals(int(how))) if victim == str(index) else []
    given = shards if kind == "shards" else kind
    found = fits.fit(folder, given, *extra, make=make, save_freq=3, board=True)
    Path(folder, f"{index}.json").write_text(json.dumps(found))


def trainer(folder, *death):
    from tests.training.test_callbacks import run

    strategy = join()
    index = strategy.cluster_resolver.task_id
    found = run(Path(folder), *(killers(*death) if death and index else []), strategy=strategy)
    Path(folder, f"{index}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    autotuning.switch_off()
    keras.utils.disable_interactive_logging()
    globals()[sys.argv[1]](*sys.argv[2:])
