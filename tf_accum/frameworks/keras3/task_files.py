"""A `.keras` file from which a KerasHub task comes back compiled, with its optimizer's state.

Keras does not compile a task on loading. Such a file names `CompiledTask` as its class, which makes
the task and has that one instance take the file's compile config. The weights are stored as usual.
"""

from typing import Any

import keras

from tf_accum.formats import check_version
from tf_accum.frameworks.keras3 import models, tasks
from tf_accum.overrides import override, overriding

FORMAT_VERSION = 1


def helps(model: keras.Model, filepath: Any) -> bool:
    """Whether such a file brings back an optimizer that a plain one would lose."""
    # A user's own `compile` may set more than Keras's compile config holds.
    is_stock = tasks.is_task(model) and type(model).compile.__module__.startswith("keras_hub.")
    return (
        is_stock
        and not str(filepath).endswith((".h5", ".hdf5"))
        and not tasks.has_adapters(model)
        and tasks.is_loaded_without_optimizer(model)
    )


def save(task: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras saves a stand-in, which has all of the task's attributes and another class name."""

    def get_config() -> dict[str, Any]:
        with overriding(task, get_compile_config=lambda: None):
            plain = keras.saving.serialize_keras_object(task)
        # A backbone's config does not say which of its parts are frozen.
        trainable = [part.trainable for part in _parts(task)]
        return {"format_version": FORMAT_VERSION, "task": plain, "trainable": trainable}

    name = keras.saving.get_registered_name(CompiledTask)
    stand_in: Any = object.__new__(type(name, (type(task),), {"__module__": "tf_accum"}))
    vars(stand_in).update(vars(task), get_config=get_config, get_build_config=lambda: None)
    vars(stand_in).pop("get_compile_config", None)  # The task's own warns that it will be lost.
    return type(task).save(stand_in, filepath, *args, **kwargs)


@keras.saving.register_keras_serializable(package="tf_accum")
class CompiledTask:
    """Stored files name this class. It has no instances."""

    def get_config(self) -> dict[str, Any]:
        """Keras registers only a class that has this."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        check_version("The stored task has", config["format_version"], FORMAT_VERSION)
        task = keras.saving.deserialize_keras_object(config["task"])

        def compile_from_config(_: Any, compiled: dict[str, Any]) -> None:
            vars(task).pop("compile_from_config")
            _freeze(task, config["trainable"])
            keras.Model.compile(task, **keras.saving.deserialize_keras_object(compiled))
            task.optimizer.build(task.trainable_variables)

        override(task, "compile_from_config", compile_from_config)
        return task


def _parts(task: keras.Model) -> list[Any]:
    """All that can be frozen, each before what it holds, because a layer passes its flag down."""
    # A preprocessor makes some layers only on its first call. They have no weights.
    layers = [layer for layer in models.layers_of(task) if layer.weights]
    layers.sort(key=lambda layer: -sum(bool(held.weights) for held in models.layers_of(layer)))
    return [*layers, *task.weights]


def _freeze(task: keras.Model, trainable: list[bool]) -> None:
    parts = _parts(task)
    if len(parts) != len(trainable):
        raise ValueError(
            f"The task was saved with {len(trainable)} layers and weights, but its config makes "
            f"{len(parts)}, so its window cannot be matched to them. Load it with compile=False."
        )
    for part, flag in zip(parts, trainable, strict=True):
        part.trainable = flag
