"""Runs a module in a child process that the kernel kills past a memory cap."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tf_accum import host


@contextlib.contextmanager
def _group(cap: int) -> Iterator[Path]:
    """A cgroup within the one that BENCHMARK_CGROUP names, or within this process's own."""
    lines = [line.split(":", 2) for line in host.MEMBERSHIP.read_text().splitlines()]
    own = {kind: host.GROUPS / kind / path.lstrip("/") for _, kind, path in lines}
    parent = Path(os.environ.get("BENCHMARK_CGROUP") or own.get("memory") or own[""])
    group, is_legacy = parent / f"tf_accum-{uuid.uuid4().hex}", "memory" in own
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("memory.limit_in_bytes" if is_legacy else "memory.max")).write_text(str(cap))
            swap = group / ("memory.swappiness" if is_legacy else "memory.swap.max")
            if swap.exists():
                swap.write_text("0")
        except OSError as error:
            sys.exit(
                f"Cannot cap memory in {parent}: {error}. Set BENCHMARK_CGROUP to a cgroup of "
                "yours whose children have the memory controller."
            )
        yield group


@contextlib.contextmanager
def child(cap: int, module: str, *arguments: str) -> Iterator[Callable[[], Any]]:
    """Gives a function that sends the child a line, and returns the JSON that it answers.

    That gains the group's "peak" in MiB, and is None if the child has been killed.
    """
    with _group(cap) as group, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
            preexec_fn=lambda: (group / "cgroup.procs").write_text("0"),
        )

        def ask() -> Any:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            if answer := process.stdout.readline():
                peaks = (group / name for name in ("memory.peak", "memory.max_usage_in_bytes"))
                peak = int(next(filter(Path.exists, peaks)).read_text()) >> 20
                return json.loads(answer) | {"peak": peak}
            if process.wait() != -signal.SIGKILL:
                errors.seek(0)
                raise RuntimeError(errors.read()[-4000:])
            return None

        with process:
            try:
                yield ask
            finally:
                process.kill()
