"""One of two workers, which checks its `fit` against its own on one device."""

import tensorflow as tf

from tests import autotuning
from tests.ecosystem import keras2

if __name__ == "__main__":
    autotuning.switch_off()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    x, y = keras2.normal(29, 3), keras2.normal(29, 2, seed=1)
    for size in (2, {}):
        keras2.assert_fits_alike(
            keras2.mlp,
            lambda: {"loss": "mse", "metrics": ["mae"]},
            x,
            y,
            size=size,
            plan="OnePass" if size else None,
            strategies=(None, strategy),
            validation_data=(x[:21], y[:21]),
        )
