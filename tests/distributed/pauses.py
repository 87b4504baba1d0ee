"""A living cluster whose workers a test can pause, and the record of what its chief has done."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time

import pytest

from tests.distributed.pause_jobs import STEPS
from tests.support import ROOT
from tf_accum.cli.local_cluster import LocalCluster

JOBS = "tests.distributed.pause_jobs"
# With no progress for this long, training has stalled. An update takes a few hundredths of that.
STALL_SECONDS = 60
START_SECONDS = 240


class Stalled(AssertionError):
    pass


class Cluster:
    """It makes one run after another, and checks each update as the chief tells of it.

    Attributes:
        latest: The event of the run's latest update.
        counted: For each batch that is in an update of the run, that update.
    """

    def __init__(self, folder, workers, chief):
        self.folder, self.workers, self.chief = folder, workers, chief
        self.latest, self.counted, self.is_training = {}, {}, False
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self.chief.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def leave(self, name, text=""):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").rename(self.folder / name)

    def begin(self, **options):
        """The options are those of `pause_jobs.run`, and the Trainer's."""
        self.latest, self.counted, self.is_training = {"update": 0}, {}, True
        self.leave("options", json.dumps(options))

    def _next(self):
        try:
            line = self._lines.get(timeout=STALL_SECONDS if self.counted else START_SECONDS)
        except queue.Empty:
            raise Stalled(f"Nothing has happened since {self.latest}.") from None
        assert line is not None, "The chief has ended."
        assert [worker.poll() for worker in self.workers] == [None] * len(self.workers)
        event = json.loads(line)
        self.is_training = not event.keys() & {"read", "error"}
        if "update" in event:
            first, second = event["changes"]
            assert event["update"] == self.latest["update"] + 1
            assert first == second, "A gradient reached only one server."
            assert list(first.values()) == [event["update"]] * STEPS
            assert self.counted.keys().isdisjoint(first)
            self.counted |= first
            self.latest = event
        return event

    def until(self, condition):
        """Returns the next event that meets the condition."""
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if condition(event := self._next()):
                return event
        raise AssertionError(f"The run goes on without it: {self.latest}")

    def catch_up(self):
        while not self._lines.empty():
            self.until(lambda _: True)

    def advance(self, updates):
        """Waits for so many more updates than have been made by now."""
        self.catch_up()
        goal = self.latest["update"] + updates
        return self.until(lambda event: event.get("update") == goal)

    def hear_from_all(self):
        """Waits until the chief has the answer to each job that is out by now."""
        self.catch_up()
        step = self.latest["step"]
        return self.until(lambda event: event.get("oldest", -1) > step)

    @contextlib.contextmanager
    def pausing(self, process):
        process.send_signal(signal.SIGSTOP)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)

    def pausing_at(self, place):
        """Pauses the next process to get there."""
        self.leave(place)
        return self.pausing(self.stopped_at(place))

    def stopped_at(self, place):
        """Waits for a process to take that place's file, and to stop itself."""
        deadline = time.monotonic() + START_SECONDS
        while (self.folder / place).exists():
            assert time.monotonic() < deadline
            assert self.chief.poll() is None
            time.sleep(0.01)
        for process in (*self.workers, self.chief):
            if (taken := self.folder / f"taken-{process.pid}").exists():
                taken.unlink()
                os.waitpid(process.pid, os.WUNTRACED)
                return process
        raise AssertionError(f"No process has stopped at {place!r}.")

    def end(self):
        """Ends the data. Each batch that was read must be in an update or dropped."""
        self.leave("end")
        totals = self.until(lambda event: "read" in event)
        assert totals["read"] == len(self.counted) + totals["dropped"]


@contextlib.contextmanager
def running(folder, *, servers):
    """Three workers, for windows of two."""
    with LocalCluster(chief=1, worker=3, ps=servers) as cluster:
        for index in range(servers):
            cluster.start("ps", index)
        options = {"cwd": ROOT}
        workers = [cluster.start("worker", i, JOBS, "worker", folder, **options) for i in range(3)]
        chief = cluster.start("chief", 0, JOBS, "chief", folder, stdout=subprocess.PIPE, **options)
        yield Cluster(folder, workers, chief)


@pytest.fixture(scope="module")
def lend(tmp_path_factory):
    """Gives the last test's cluster, unless that has failed in mid-run or has other servers."""
    cluster, count = None, None

    def lent(servers=2):
        nonlocal cluster, count
        if count != servers or cluster.is_training or cluster.chief.poll() is not None:
            stack.close()
            folder = tmp_path_factory.mktemp("cluster")
            cluster, count = stack.enter_context(running(folder, servers=servers)), servers
        return cluster

    with contextlib.ExitStack() as stack:
        yield lent
