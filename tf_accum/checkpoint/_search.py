"""Finds the hooks among a checkpoint's objects."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_accum.checkpoint._trigger import Trigger
from tf_accum.checkpoint.hook import SaveableHook
from tf_accum.internals import checkpoints


def find_hooks(checkpoint: tf.train.Checkpoint) -> list[SaveableHook]:
    """Returns each hook once, including those in the lists and dicts of Keras layers."""
    objects = checkpoints.checkpointed_objects(checkpoint)
    tracked = {id(obj) for obj in objects}
    hooks = {id(obj): obj for obj in objects if isinstance(obj, SaveableHook)}
    seen = set(tracked)
    for layer in objects:
        if isinstance(layer, keras.layers.Layer):
            for hook in _untracked_hooks(vars(layer), seen):
                hooks[id(hook)] = hook
                _warn_of_lost_state(hook, layer, tracked)
    return list(hooks.values())


def _untracked_hooks(value: Any, seen: set[int]) -> Iterator[SaveableHook]:
    if id(value) in seen:
        return
    if isinstance(value, SaveableHook):
        seen.add(id(value))
        yield value
    elif isinstance(value, keras.layers.Layer):
        seen.add(id(value))
        yield from _untracked_hooks(vars(value), seen)
    elif isinstance(value, dict | list | tuple | set):
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _untracked_hooks(item, seen)


def _warn_of_lost_state(hook: SaveableHook, layer: Any, tracked: set[int]) -> None:
    for obj in tf.train.TrackableView(hook).descendants():
        if (
            not isinstance(obj, Trigger)
            and id(obj) not in tracked
            and checkpoints.stores_values(obj)
        ):
            warnings.warn(
                f"Hook {hook.name!r} runs, but its own state is not in the checkpoint, because "
                f"Keras does not track it in a list or dict of {layer.name!r}. Give it an "
                "attribute of its own, or pass it to the checkpoint.",
                stacklevel=2,
            )
            return
