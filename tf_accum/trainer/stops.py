"""Holds SIGTERM and Ctrl-C back until all processes are between two batches."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from tf_accum.resuming import signals
from tf_accum.trainer.runner import Runner


class Stops:
    """A second Ctrl-C is not held back, so that it can end a wait."""

    def __init__(self, runner: Runner, *, catches_sigterm: bool) -> None:
        self._runner, self._catches_sigterm = runner, catches_sigterm
        self._interrupted = self._terminated = False

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        self._runner.stopping = self._runner.stop_agreed = False
        self._interrupted = self._terminated = False
        with contextlib.ExitStack() as stack:
            self._on_ctrl_c: Any = signal.getsignal(signal.SIGINT)
            if self._catches_sigterm:
                stack.enter_context(signals.handling(signal.SIGTERM, self._terminate))
            if callable(self._on_ctrl_c):
                stack.enter_context(signals.handling(signal.SIGINT, self._interrupt))
            yield
        if late := _exception(self._terminated, self._interrupted):
            raise late

    def agreed(self) -> BaseException | None:
        """What to raise, if any process was asked to stop. All must call this at the same point."""
        stopping = self._runner.stopping
        terminated = self._terminated or (stopping and not self._interrupted)
        return _exception(*self._runner.any_process(terminated, self._interrupted))

    def _terminate(self, *_: Any) -> None:
        self._terminated = self._runner.stopping = True

    def _interrupt(self, *arguments: Any) -> None:
        try:
            self._on_ctrl_c(*arguments)  # The program's own handler may not want to stop.
        except KeyboardInterrupt:
            if self._interrupted:
                raise
            self._interrupted = self._runner.stopping = True


def _exception(terminated: bool, interrupted: bool) -> BaseException | None:
    if terminated:
        return signals.exit_for_sigterm()
    return KeyboardInterrupt() if interrupted else None
