"""Handles a signal for a while."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Only the main thread can. Elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process, previous = os.getpid(), signal.getsignal(number) or signal.SIG_DFL

    def handle(*arguments: Any) -> None:
        if os.getpid() == process:
            handler(*arguments)
        else:  # A fork, such as a PyDataset's worker, which its pool ends with SIGTERM.
            signal.signal(number, previous)
            signal.raise_signal(number)

    signal.signal(number, handle)
    try:
        yield
    finally:
        signal.signal(number, previous)


def exit_for_sigterm() -> SystemExit:
    """It has the status that a shell gives a process which that signal has ended."""
    return SystemExit(128 + signal.SIGTERM)
