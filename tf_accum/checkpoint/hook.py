"""The class that users derive their hooks from."""

import warnings
from typing import Any

from tf_accum.checkpoint._calls import overrides
from tf_accum.checkpoint._trigger import Trigger
from tf_accum.internals import checkpoints


class SaveableHook(checkpoints.AutoTrackable):
    """Runs code before each save and after each restore of a checkpoint that contains it.

    Override `before_save`, `after_restore` or both, and put the hook anywhere in the checkpoint's
    objects. Its attributes are saved like those of a `tf.Module`. The order among hooks is not
    promised.

    Under `tf.train.Checkpoint`, `before_save` can change variables only, and not in an async save.
    `tf_accum.Checkpoint` has neither limit.

    Args:
        name: Names the hook in warnings and errors. The default is the name of its class.

    Example:
        >>> class CountSaves(tf_accum.SaveableHook):
        ...     def __init__(self):
        ...         super().__init__("count_saves")
        ...         self.saves = tf.Variable(0)
        ...
        ...     def before_save(self):
        ...         self.saves.assign_add(1)
        >>> checkpoint = tf_accum.Checkpoint(hook=CountSaves())
    """

    # A default, so that a subclass works without calling our constructor.
    _hook_name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"`name` must be a string, but is {name!r}.")
        super().__init__()
        self._hook_name = name

    @property
    def name(self) -> str:
        """The hook's name."""
        return self._hook_name or type(self).__name__

    def before_save(self) -> None:
        """Runs once before each save. What it changes is stored; if it raises, nothing is."""

    def after_restore(self) -> None:
        """Runs once after each restore, when the restored values are in place."""

    # The marks tell these two from overrides.
    before_save.does_nothing = after_restore.does_nothing = True  # type: ignore[attr-defined]

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "checkpoint":
            return {**children, "_hook_trigger": Trigger.of(self)}
        # With a trigger in it, a SavedModel could not be loaded without this package.
        if overrides(self, "before_save"):
            warnings.warn(
                f"Hook {self.name!r} does not run for a SavedModel. If the export depends on it, "
                "call its before_save() first.",
                stacklevel=2,
            )
        return children
