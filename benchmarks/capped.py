"""Runs a module in a child process that the kernel kills past a memory cap."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tf_accum.sizing import host


@contextlib.contextmanager
def _group(cap: int) -> Iterator[Path]:
    """A cgroup within the one that BENCHMARK_CGROUP names, or within this process's own."""
    lines = [line.split(":", 2) for line in host.MEMBERSHIP.read_text().splitlines()]
    own = {kind: host.GROUPS / kind / path.lstrip("/") for _, kind, path in lines}
    parent = Path(os.environ.get("BENCHMARK_CGROUP") or own.get("memory") or own[""])
    group, is_legacy = parent / f"tf_accum-{os.getpid()}", "memory" in own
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


def run(cap: int, module: str, *arguments: str) -> Any:
    """Returns the JSON on the child's last line, with the group's "peak" in MiB; None if killed."""
    with _group(cap) as group:
        done = subprocess.run(
            [sys.executable, "-m", module, *arguments],
            capture_output=True,
            text=True,
            preexec_fn=lambda: (group / "cgroup.procs").write_text("0"),
        )
        peaks = (group / name for name in ("memory.peak", "memory.max_usage_in_bytes"))
        peak = int(next(filter(Path.exists, peaks)).read_text()) >> 20
    if done.returncode == -9:
        return None
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1]) | {"peak": peak}
