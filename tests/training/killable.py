"""A training run with dropout, augmentation and shuffling, which can be told to SIGKILL itself."""

import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import tf_accum


def main(folder, moment, number):
    random = np.random.default_rng(0)
    examples = {
        "image": random.integers(0, 256, [50, 6, 6, 1]).astype("uint8"),
        "label": random.integers(0, 3, 50),
    }
    dataset = tf_accum.read_dataset(
        tf.data.Dataset.from_tensor_slices(examples),
        batch_size=4,
        is_training=True,
        parser=tf_accum.ImageClassificationParser(max_shift=1, flip=True),
        epochs=3,
        shuffle_buffer=16,
    )
    # Only a fresh run is seeded alike. A resumed one must get everything from the checkpoint.
    keras.utils.set_random_seed(time.time_ns() % 2**31 if os.listdir(folder) else 0)
    layers = keras.layers
    model = keras.Sequential(
        [layers.Flatten(), layers.Dense(8), layers.Dropout(0.5), layers.Dense(3)]
    )
    trainer = tf_accum.Trainer(
        model,
        keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.05, 10)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        dataset,
        4,
        checkpoint_dir=folder,
        checkpoint_every=3,
        progress=False,
    )
    print(trainer.updates, int(trainer.optimizer.num_accumulated()))
    calls = iter(range(1, 1000))

    def die(*_, **__):
        if next(calls) == int(number):
            os.kill(os.getpid(), signal.SIGKILL)

    def dying_before(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: die() or original(*args, **kwargs))

    if moment == "micro-batch":
        trainer.optimizer.register_micro_batch_hook(die)
    elif moment == "between files":
        dying_before(trainer._folder, "_write")
    elif moment == "before the pointer":
        dying_before(trainer._folder._files, "point_at")
    trainer.train()
    np.savez(os.path.join(folder, "final.npz"), *model.get_weights())


if __name__ == "__main__":
    main(*sys.argv[1:])
