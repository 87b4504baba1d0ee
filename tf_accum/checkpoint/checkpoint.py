"""A checkpoint that runs hooks itself, before any state is read and after all is restored."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_accum.checkpoint import _calls, _trigger
from tf_accum.checkpoint._search import find_hooks
from tf_accum.checkpoint.hook import SaveableHook
from tf_accum.internals import checkpoints


class Checkpoint(tf.train.Checkpoint):
    """A `tf.train.Checkpoint` under which hooks work for all state, and in async saves.

    It takes the same arguments, works with `tf.train.CheckpointManager`, and writes files that the
    stock class reads.

    Example:
        >>> checkpoint = tf_accum.Checkpoint(model=model, iterator=iterator, hook=hook)
        >>> manager = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=2)
        >>> manager.restore_or_initialize()
        >>> manager.save(options=tf.train.CheckpointOptions(enable_async=True))
    """

    def __init__(self, root: Any = None, **kwargs: Any) -> None:
        super().__init__(root, **kwargs)
        # The objects that the async saver knows of.
        self._async_objects: list[Any] = checkpoints.NoDependency([])

    def save(self, file_prefix: Any, options: tf.train.CheckpointOptions | None = None) -> str:
        """Runs each `before_save`, then saves as `tf.train.Checkpoint.save` does."""
        if not _is_async(options):
            return super().save(file_prefix, options)  # It calls `_write`.
        with self._saving(options):
            number = int(self.save_counter)
            path = super().save(file_prefix, options)
            if self.save_counter is not checkpoints.async_save_counter(self):
                self.save_counter.assign(number + 1)
        return path

    # `write` and CheckpointManager both come here.
    def _write(self, file_prefix: Any, options: tf.train.CheckpointOptions | None = None) -> Any:
        with self._saving(options):
            return super()._write(file_prefix, options)

    def read(self, save_path: Any, options: tf.train.CheckpointOptions | None = None) -> Any:
        """Restores as `tf.train.Checkpoint.read` does, then runs each `after_restore`."""
        return self._load(super().read, save_path, options)

    def restore(self, save_path: Any, options: tf.train.CheckpointOptions | None = None) -> Any:
        """Restores as `tf.train.Checkpoint.restore` does, then runs each `after_restore`."""
        return self._load(super().restore, save_path, options)

    def sync(self) -> None:
        """Waits for the async save in progress, and raises its error if it failed."""
        checkpoints.finish_async_save(self)

    @contextlib.contextmanager
    def _saving(self, options: tf.train.CheckpointOptions | None) -> Iterator[None]:
        self.sync()
        done: dict[int, SaveableHook] = {}
        # A hook may attach more hooks.
        while waiting := [hook for hook in self._hooks_to_run() if id(hook) not in done]:
            for hook in waiting:
                done[id(hook)] = hook
                _calls.before_save(hook)
        if _is_async(options):
            self._update_async_saver()
        with _trigger.muted([self, *done.values()]):
            yield

    def _load(
        self, load: Callable[..., Any], save_path: Any, options: tf.train.CheckpointOptions | None
    ) -> Any:
        # Only wait: a failed save is no reason to refuse the checkpoint before it.
        super().sync()
        checkpoints.forget_async_options(self)
        if options is not None:
            options = copy.copy(options)
            options.enable_async = options.experimental_enable_async_checkpoint = False
        hooks = [] if save_path is None else self._hooks_to_run()
        if hooks and not tf.executing_eagerly():
            raise RuntimeError(
                f"Hook {hooks[0].name!r} needs an eager restore, not one in a tf.function or a "
                "Session. Nothing was restored."
            )
        with _trigger.muted([self, *hooks]):
            status = load(save_path, options)
        for hook in hooks:
            _calls.after_restore(hook)
        return status

    def _hooks_to_run(self) -> list[SaveableHook]:
        # The base class calls `read` from `restore`, and `_write` from `save`.
        return [] if _trigger.is_muted(self) else find_hooks(self)

    def _update_async_saver(self) -> None:
        counter = self.save_counter
        objects = [obj for obj in checkpoints.checkpointed_objects(self) if obj is not self]
        if list(map(id, objects)) != list(map(id, self._async_objects)):
            checkpoints.discard_async_saver(self)
            self._async_objects = checkpoints.NoDependency(objects)
        # Otherwise a restarted CheckpointManager would number its files from 1 again.
        checkpoints.async_save_counter(self).assign(counter)


def _is_async(options: tf.train.CheckpointOptions | None) -> bool:
    return (
        options is not None
        and bool(options.experimental_enable_async_checkpoint)
        and tf.executing_eagerly()
    )
