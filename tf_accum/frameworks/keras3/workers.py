"""What Keras's loops and callbacks keep private, and a cluster of workers must reach."""

import contextlib
import os
import types
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer

from tf_accum.frameworks.keras3.models import layers_of
from tf_accum.overrides import overriding

concat = trainer.concat
_Policy = tf.data.experimental.AutoShardPolicy


def choose_data(epoch: Any) -> Any:
    """Has an epoch give whole batches, unless the user has said how to shard. Returns its data."""
    adapter = epoch.data_adapter
    if "_is_chosen" not in vars(epoch):  # Validation comes here in each epoch.
        epoch._is_chosen, data = True, adapter.get_tf_dataset()
        if isinstance(data, tf.data.Dataset) and _policy_of(data) in (_Policy.AUTO, _Policy.DATA):
            epoch._distributed_dataset = data
        else:
            # Keras would end the epoch at the length of this worker's own dataset.
            adapter._dataset = types.SimpleNamespace(cardinality=tf.data.UNKNOWN_CARDINALITY)
            epoch.reset()
    return epoch._distributed_dataset


def _policy_of(data: tf.data.Dataset) -> Any:
    return data.options().experimental_distribute.auto_shard_policy


class _Unsharding:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy

    def experimental_distribute_dataset(self, data: tf.data.Dataset) -> tf.data.Dataset:
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)


def with_whole_batches(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """For `predict`, which shows its epoch to no method of the model."""
    return overriding(model, _distribute_strategy=_Unsharding(model.distribute_strategy))


def moving_state(model: keras.Model) -> list[keras.Variable]:
    """The weights that each replica may move by itself, such as moving averages."""
    found = [
        variable
        for layer in layers_of(model)
        for variable in (layer._non_trainable_variables if layer.trainable else ())
    ]
    return [each for each in found if each.synchronization != "on_read"]


def restored_epoch(model: keras.Model) -> int:
    """Where BackupAndRestore has `fit` begin."""
    return model._initial_epoch or 0


def writing_elsewhere(callback: Any, folder: str) -> dict[str, Any]:
    """The attributes with which a callback reads what it would, but writes only to `folder`.

    It must still save, because a window that is not empty is gathered from all workers.
    """
    weights = os.path.join(folder, "unused.weights.h5")
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        whole = os.path.join(folder, "unused" + os.path.splitext(callback.filepath)[1])
        return {"filepath": weights if callback.save_weights_only else whole, "verbose": 0}
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return {
            "_save_model": lambda: callback.model.save_weights(weights),
            "delete_checkpoint": False,
        }
    if isinstance(callback, keras.callbacks.CSVLogger):
        return {"filename": os.devnull}
    return {"log_dir": folder} if isinstance(callback, keras.callbacks.TensorBoard) else {}


def call_in_this_thread(callbacks: keras.callbacks.CallbackList) -> None:
    """Keras decided, as the list was made, whether to end batches on other threads."""
    callbacks._async_train = False
