"""Lets Ctrl-C end a wait inside an eager op, where Python would not see the signal."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_accum.internals import graphs


def wait(op: Callable[[Any], Any], timeout: Any) -> Any:
    """Returns `op(timeout)`, and cancels it if the main thread is interrupted."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (tf.executing_eagerly() and on_main_thread and _is_positive(timeout)):
        return op(timeout)
    with contextlib.suppress(tf.errors.DeadlineExceededError):
        return op(0.0)
    manager = graphs.CancellationManager()
    traced = tf.function(lambda: op(timeout), autograph=False).get_concrete_function()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(manager.get_cancelable_function(traced)).result()
        finally:
            manager.start_cancel()


def _is_positive(timeout: Any) -> bool:
    return getattr(timeout, "ndim", 0) == 0 and bool(timeout > 0)
