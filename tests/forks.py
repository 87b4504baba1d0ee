"""Processes that start at once, as forks of one that has imported the package and done no more.

Importing TensorFlow takes longer than most of what a test's process then does. A fork has no
TensorFlow context yet, so it can still join a cluster or choose its devices. But all forks share
one hash seed, and end without shutting Python down. A test of those, or of importing, needs
`subprocess`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from tf_accum.cli.local_cluster import LocalCluster

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])


class Fork:
    """As `subprocess.Popen([sys.executable, *arguments])`. Its output may go to open files."""

    def __init__(self, *arguments, cwd=None, stdout=None, stderr=None, **environment):
        paths = [file and file.name for file in (stdout, stderr)]
        given = list(map(str, arguments)), cwd or os.getcwd(), paths, {**os.environ, **environment}
        self._process = _FORKS.Process(target=_become, args=given)
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


def _become(arguments, cwd, paths, environment):
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    for number, path in enumerate(paths, 1):
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    np.random.seed()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def run_forked(*arguments, status=0, timeout=280, **options):
    """Returns what it printed. Fails the test, with its errors, unless it ends with `status`."""
    with tempfile.NamedTemporaryFile() as output, tempfile.NamedTemporaryFile() as errors:
        with Fork(*arguments, stdout=output, stderr=errors, **options) as process:
            assert process.wait(timeout) == status, Path(errors.name).read_text()[-8000:]
        return Path(output.name).read_text()


class ForkedCluster(LocalCluster):
    def start(self, role, index, *command, **options):
        arguments = ["-m", *command] if command else ["-c", "import tf_accum; tf_accum.serve()"]
        self.processes[role, index] = Fork(*arguments, **options, **self.variables(role, index))
        return self.processes[role, index]
