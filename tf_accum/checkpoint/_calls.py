"""Calls a hook's two methods, and warns where they cannot keep their promise."""

import warnings
from typing import Any

import tensorflow as tf

from tf_accum.internals import checkpoints


def overrides(hook: Any, method: str) -> bool:
    """Whether the hook has anything to do in `method`."""
    return not getattr(getattr(hook, method), "does_nothing", False)


def before_save(hook: Any) -> None:
    """Runs `hook.before_save`."""
    if overrides(hook, "before_save"):
        _call(hook, "before_save")


def after_restore(hook: Any) -> None:
    """Runs `hook.after_restore`."""
    if not overrides(hook, "after_restore"):
        return
    reachable = tf.train.TrackableView(hook).descendants()
    missing = [name for obj in reachable for name in checkpoints.names_awaiting_restore(obj)]
    if missing:
        warnings.warn(
            f"Hook {hook.name!r} runs after_restore() before {missing} exist, and will not run "
            "again when they are created and restored. Create them first, or attach the hook "
            "after them.",
            stacklevel=2,
        )
    _call(hook, "after_restore")


def _call(hook: Any, method: str) -> None:
    # In a TensorFlow 1 graph nothing would run the ops that the hook makes.
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(f"Hook {hook.name!r} needs eager execution; it cannot run in a Session.")
    if not tf.executing_eagerly():
        warnings.warn(
            f"Hook {hook.name!r} is being traced into a tf.function: the ops of its {method}() "
            "run on every call, but its Python runs only now.",
            stacklevel=2,
        )
    getattr(hook, method)()
