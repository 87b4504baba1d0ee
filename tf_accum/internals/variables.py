"""Traces code with a strategy's variables as if they were the first replica's alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.saved_model import save_context

from tf_accum.overrides import overriding

default_strategy = distribute_lib._get_default_strategy


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """In a replica. A distributed variable then stands for its first copy, as when it is exported.

    A variable that is made meanwhile is distributed all the same.
    """
    in_replica, exporting = distribute_lib._get_per_thread_mode(), save_context._save_context

    def create(make: Callable[..., Any], **options: Any) -> Any:
        with overriding(exporting, _in_save_context=False), _in_mode(in_replica):
            return make(**options)

    with (
        overriding(exporting, _in_save_context=True, _options=tf.saved_model.SaveOptions()),
        _in_mode(distribute_lib._DefaultReplicaThreadMode()),
        tf.variable_creator_scope(create),
    ):
        yield


@contextlib.contextmanager
def _in_mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def holder_of(handle: Any) -> Any:
    """The distributed variable of whose copies one has that handle, or None."""
    reference = getattr(handle, "_distributed_container", None)
    return reference and reference()
