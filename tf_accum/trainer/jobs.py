"""The batches that a coordinator has handed to workers, and how long those are taking."""

import collections
import dataclasses
import itertools
import math
import queue
import statistics
import time
from collections.abc import Callable
from typing import Any

from tf_accum.internals.clusters import Workers

# A job is held up once it has taken this many times as long as most do.
_STRAGGLING = 1.5
# It is overdue after this many times as long, and these seconds more.
_OVERDUE, _OVERDUE_SECONDS = 4, 1.0
# Until one has ended, jobs are taken to last this long. The first also prepares its graph.
_FIRST_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class Job:
    """One worker's run of a batch. A job that stands in for another has that one's identity."""

    batch: Any
    identity: int
    step: int
    started: float = dataclasses.field(default_factory=time.monotonic)


class Jobs:
    """Each identity is answered once, by the first of its jobs to end.

    Attributes:
        running: The jobs that have not ended, and so each keep a worker busy.
    """

    def __init__(self, workers: Workers) -> None:
        self.running: set[Job] = set()
        self._workers, self._ids = workers, itertools.count()
        # The latest job of each identity that has no answer.
        self._open: dict[int, Job] = {}
        self._ended: queue.SimpleQueue[tuple[Job, Any, float]] = queue.SimpleQueue()
        self._seconds: collections.deque[float] = collections.deque(maxlen=32)

    @property
    def has_idle_worker(self) -> bool:
        return len(self.running) < self._workers.count

    def new(self, batch: Any, step: int) -> Job:
        return Job(batch, next(self._ids), step)

    def start(self, job: Job, function: Callable[..., Any], *arguments: Any) -> None:
        def report(outcome: Any) -> None:
            self._ended.put((job, outcome, time.monotonic() - job.started))

        job.started = time.monotonic()
        self._workers.start(function, arguments, report)
        self.running.add(job)
        self._open[job.identity] = job

    def receive(self, timeout: float) -> tuple[Job, Any] | None:
        """Waits for a job to end. Returns it with its results, if they are an answer."""
        try:
            job, outcome, seconds = self._ended.get(timeout=timeout)
        except queue.Empty:
            return None
        self.running.discard(job)
        is_answer = self._open.pop(job.identity, None) is not None
        if not isinstance(outcome, Exception):
            self._seconds.append(seconds)
        elif is_answer:
            self.forget()  # The others may fail alike, and one error is enough.
            raise outcome
        return (job, outcome) if is_answer else None

    def forget(self) -> None:
        """No job that is running will be an answer."""
        self._open.clear()

    def usual_seconds(self, default: float = _FIRST_SECONDS) -> float:
        return statistics.median(self._seconds) if self._seconds else default

    def held_up(self, step: int) -> Job | None:
        return self._older_than(_STRAGGLING * self.usual_seconds(math.inf), step)

    def stand_in(self, step: int) -> Job | None:
        """A job to run beside one that is overdue, if there is such a one."""
        overdue = self._older_than(_OVERDUE * self.usual_seconds() + _OVERDUE_SECONDS, step)
        return overdue and Job(overdue.batch, overdue.identity, step)

    def _older_than(self, seconds: float, step: int) -> Job | None:
        limit = time.monotonic() - seconds
        found = (job for job in self._open.values() if job.step == step and job.started < limit)
        return next(found, None)

    def seconds_to_wait(self) -> float:
        """How much longer it is worth waiting for the running jobs. A worker may be paused."""
        newest = max((job.started for job in self.running), default=-math.inf)
        return max(newest + 5 + 10 * self.usual_seconds() - time.monotonic(), 0.0)
