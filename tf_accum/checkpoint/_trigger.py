"""Runs hooks from inside a stock `tf.train.Checkpoint`.

Each hook has a `Trigger` as a child, and triggers have a registered saver. TensorFlow calls such a
saver before it reads variables for a save, and after it has restored everything else.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_accum.checkpoint import _calls
from tf_accum.internals import checkpoints

_muted: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "muted", default=frozenset()
)


@contextlib.contextmanager
def muted(objects: Iterable[Any]) -> Iterator[None]:
    """Marks hooks and checkpoints, on this thread, as already seen to by the caller."""
    token = _muted.set(_muted.get() | set(map(id, objects)))
    try:
        yield
    finally:
        _muted.reset(token)


def is_muted(obj: Any) -> bool:
    """Whether this thread is inside `muted` for the hook or checkpoint."""
    return id(obj) in _muted.get()


class Trigger(checkpoints.Trackable):
    """Stands for a hook in the object graph, and stores no value."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __repr__(self) -> str:
        return f"<Trigger of hook {getattr(self.hook, 'name', None)!r}>"

    @classmethod
    def of(cls, hook: Any) -> "Trigger":
        """Returns the hook's trigger. A copy of a hook gets its own."""
        trigger = vars(hook).get("_hook_trigger")
        if trigger is None or trigger.hook is not hook:
            trigger = vars(hook)["_hook_trigger"] = cls(hook)
        return trigger

    def has_to_run(self, method: str) -> bool:
        return (
            self.hook is not None
            and not is_muted(self.hook)
            and _calls.overrides(self.hook, method)
        )

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        # Defining this makes `assert_existing_objects_matched` report a hook that a checkpoint
        # lacks, which is the only sign that a stock restore gives of having passed it over.
        return {}

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        if self.has_to_run("before_save"):
            raise RuntimeError(_too_late(self.hook))
        # The background thread saves the copy, which must not run the hook a second time.
        if self not in object_map:
            object_map[self] = Trigger(None)


def _too_late(hook: Any) -> str:
    return (
        f"An async save by tf.train.Checkpoint copies the values before hook {hook.name!r} can "
        "run. Use tf_accum.Checkpoint. Nothing was saved."
    )


def _save(trackables: Mapping[str, Trigger], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    for trigger in trackables.values():
        if not trigger.has_to_run("before_save"):
            continue
        if checkpoints.in_async_save_thread():
            # The hook came after the first async save. An error here surfaces only at the next.
            warnings.warn(_too_late(trigger.hook), stacklevel=2)
            raise RuntimeError(_too_late(trigger.hook))
        _warn_of_copied_state(trigger.hook)
        _calls.before_save(trigger.hook)
    return []


def _warn_of_copied_state(hook: Any) -> None:
    copied = {
        type(obj).__name__
        for obj in tf.train.TrackableView(hook).descendants()
        if not isinstance(obj, tf.Variable | keras.Variable | Trigger)
        and checkpoints.stores_values(obj)
    }
    if copied:
        warnings.warn(
            f"tf.train.Checkpoint copies the state of {sorted(copied)} before hook {hook.name!r} "
            "runs, so a change to it is not stored. Use tf_accum.Checkpoint.",
            stacklevel=2,
        )


def _restore(trackables: Mapping[str, Any], merged_prefix: tf.Tensor) -> None:
    for trigger in trackables.values():
        if trigger.has_to_run("after_restore"):
            _calls.after_restore(trigger.hook)


# Checkpoints store this package and name, so they must never change.
checkpoints.register_checkpoint_saver(
    package="TfAccum",
    name="SaveableHook",
    predicate=lambda obj: isinstance(obj, Trigger),
    save_fn=_save,
    restore_fn=_restore,
    strict_predicate_restore=False,
)
