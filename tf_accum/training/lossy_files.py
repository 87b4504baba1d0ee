"""Keeps a half-filled window in a file that would lose it, or else warns that it is lost."""

import warnings
from typing import Any

from tf_accum.frameworks.keras3 import task_files, tasks
from tf_accum.overrides import override
from tf_accum.training.exactness import InexactWarning
from tf_accum.training.step import TrainStep

_ADAPTERS = (
    "their gradients are for LoRA factors, which Keras's files merge into the kernels. To resume, "
    "save with tf.train.Checkpoint(model=model), or use tf_accum.Trainer"
)
_OWN_COMPILE = (
    "load_model and from_preset leave out the optimizer of a model that has its own compile. To "
    "resume, compile the loaded model, give it to tf_accum.accumulate, and then call load_weights "
    "on a .keras or .weights.h5 file"
)


def watch(step: TrainStep) -> None:
    """It is at saving that they can be told, because such a load runs nothing of this package."""
    model = step.model

    def is_half_filled() -> bool:
        return bool(step.accumulation and step.pending.count())

    def warn(why: str) -> None:
        if is_half_filled():
            warnings.warn(
                f"The batches in the window will not count after loading: {why}. Or call "
                "model.optimizer.flush() before you save.",
                InexactWarning,
                stacklevel=4,
            )

    def save(original: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """With nothing to keep, the file stays one that opens without this package."""
        if task_files.helps(model, filepath) and is_half_filled():
            return task_files.save(model, filepath, *args, **kwargs)
        return original(filepath, *args, **kwargs)

    def save_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
        if tasks.has_adapters(model):
            warn(_ADAPTERS)
        return original(*args, **kwargs)

    def get_compile_config(original: Any) -> Any:
        """Every way to save the whole model asks for this."""
        if tasks.has_adapters(model):
            warn(_ADAPTERS)
        elif tasks.is_loaded_without_optimizer(model):
            warn(_OWN_COMPILE)
        return original()

    override(model, "save", save)
    override(model, "save_weights", save_weights)
    override(model, "get_compile_config", get_compile_config)
