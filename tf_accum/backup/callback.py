"""The callback that users pass to `fit`."""

import numbers
import os
from typing import Any

import keras
import tensorflow as tf

from tf_accum import flags
from tf_accum.backup.run import BackedUpFit, Options
from tf_accum.frameworks import kinds, models
from tf_accum.overrides import overriding
from tf_accum.resuming.files import Files
from tf_accum.training import fit
from tf_accum.training.fit_callbacks import FitCall, FitWrapper
from tf_accum.training.step import TrainStep

_KERAS_FILES = "latest.weights.h5", "training_metadata.json", "latest.weights.h5.bkp"


class BackupAndRestore(FitWrapper):
    """Has a `fit` that is killed and started again end with the bits of one that never stopped.

    It is for a model that `accumulate` has been given. It saves the model, the optimizer, the place
    in the data, the random generators, the epoch's metrics and the other callbacks. On SIGTERM it
    saves after the running batch, and `fit` raises `SystemExit`.

    Args:
        backup_dir: Where to save. All workers must see the same folder, and each `fit` of a program
            needs its own.
        save_freq: "epoch", a number of batches, or False to save only on SIGTERM. The first batch
            is always saved.
        double_checkpoint: Keep the checkpoint before the newest too, to fall back on if that is
            damaged later. A kill within a save does no harm either way.
        delete_checkpoint: Delete the checkpoints when training has ended.

    Example:
        >>> model = tf_accum.accumulate(model)
        >>> backup = tf_accum.BackupAndRestore("backup", save_freq=100)
        >>> model.fit(x, y, epochs=10, callbacks=[backup])
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(backup_dir, str | os.PathLike) or not backup_dir:
            raise ValueError(f"backup_dir must be the name of a folder, but is {backup_dir!r}.")
        is_count = isinstance(save_freq, numbers.Integral) and int(save_freq) >= 1
        if not (is_count or save_freq is False or save_freq == "epoch"):
            raise ValueError(
                'save_freq must be "epoch", a whole number of batches or False, but is '
                f"{save_freq!r}."
            )
        flags.check(double_checkpoint=double_checkpoint, delete_checkpoint=delete_checkpoint)
        self.backup_dir, self.save_freq = backup_dir, save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint
        self._is_running = False

    def run_fit(self, step: TrainStep, call: FitCall, callbacks: list[Any]) -> Any:
        backups = FitWrapper | keras.callbacks.BackupAndRestore
        if sum(isinstance(each, backups) for each in callbacks) > 1:
            raise ValueError("fit was given two BackupAndRestore callbacks. Keep only tf_accum's.")
        if models.has_own(step.model, "make_train_function"):
            raise ValueError(
                f"Model {step.model.name!r} has its own make_train_function, so BackupAndRestore "
                "cannot follow its place in the data. Override train_step instead."
            )
        _refuse_folder_of_keras(files := Files(self.backup_dir, "backup_dir"))
        options = Options(self.save_freq, 1 + bool(self.double_checkpoint), self.delete_checkpoint)
        with overriding(self, _is_running=True):
            return BackedUpFit(step, files, options, self).run(call, callbacks)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._is_running:
            return
        if kinds.is_keras2(self.model):
            problem = "needs a Keras 3 model. With tf_keras, use that package's own callback"
        elif fit.step_of(self.model) is None:
            problem = "needs a model that accumulates. Call tf_accum.accumulate(model) before fit"
        else:
            problem = (
                "must be among the callbacks that you pass to model.fit, and not be added later"
            )
        raise ValueError(f"tf_accum.BackupAndRestore {problem}.")


def _refuse_folder_of_keras(files: Files) -> None:
    """Its files do not always tell whether they are of an epoch's end, or of its first batch."""
    paths = [os.path.join(files.path, name) for name in _KERAS_FILES]
    if any(map(tf.io.gfile.exists, paths)):
        raise ValueError(
            f"{files.path} holds a backup of keras.callbacks.BackupAndRestore, which has no place "
            f"in the data. To go on from it, build the optimizer, call model.load_weights with "
            f"{paths[0]}, and give fit the epoch in {_KERAS_FILES[1]} as initial_epoch, with "
            "another backup_dir. Nothing was restored or overwritten."
        )
