"""Timing and memory measurement that the benchmarks share."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf


class Forms(NamedTuple):
    """Ways to run one contender, of which the fastest counts.

    Attributes:
        state: What the graphs hold only weak references to.
    """

    runs: list[Callable[[], Any]]
    state: Any

    def __call__(self) -> Any:
        return self.runs[0]()


def median_seconds(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Takes turns, so that a slow spell of the machine falls on all alike."""
    forms = {name: c.runs if isinstance(c, Forms) else [c] for name, c in contenders.items()}
    samples: dict[str, list[list[float]]] = {name: [[] for _ in forms[name]] for name in forms}
    for _ in range(rounds):
        for name, runs in forms.items():
            for run, seconds in zip(runs, samples[name], strict=True):
                run()  # Compiles; and later refills the caches that the others have emptied.
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
    return {name: min(map(statistics.median, each)) for name, each in samples.items()}


def window(
    length: int,
    add: Callable[[tf.Tensor], Any],
    finish: Callable[[], Any] = tuple,
    xla: bool = False,
    state: Any = None,
) -> Forms:
    """One call runs `add(i)` in a real loop, then `finish()`.

    Unrolled, a peer could add the same tensor several times while it is in cache. With one call a
    micro-batch, most of the time would go on passing arguments.

    TensorFlow runs a loop either as a function or lowered to nodes, which adds several for each
    tensor that the loop uses. Which is cheaper depends on the contender, so each gets both.
    """

    def body(i: tf.Tensor) -> list[tf.Tensor]:
        add(i)
        return [i + 1]

    def trace(lowered: bool) -> Any:
        def run() -> Any:
            tf.while_loop(lambda i: i < length, body, [tf.constant(0)], parallel_iterations=1)
            for op in tf.compat.v1.get_default_graph().get_operations():
                if op.type == "While" and not lowered:
                    op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))
            return finish()

        return tf.function(run, autograph=False, jit_compile=xla).get_concrete_function()

    return Forms([trace(True)] if xla else [trace(True), trace(False)], state)


def resident_mib(field: str = "VmRSS") -> float:
    """This process's memory now; or at its peak, for "VmHWM"."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def peak_mib_during(run: Callable[[], Any]) -> float:
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return resident_mib("VmHWM")


def in_own_process(module: str, *arguments: str) -> Any:
    """Returns the JSON on the last line that `python -m module arguments...` prints."""
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def time_and_memory(
    module: str,
    workloads: Iterable[str],
    rounds: int,
    compare: Callable[[str, int], Iterable[str]],
    peak_mib: Callable[[str, str], float],
    parents: Sequence[argparse.ArgumentParser] = (),
) -> None:
    """The command line of a benchmark that times contenders, then measures their memory.

    Args:
        module: The benchmark, which is run again for each memory figure.
        workloads: Their names.
        rounds: The default.
        compare: Prints one workload's times, and returns the contenders whose memory is wanted.
        peak_mib: Measures one contender on one workload, in a process that has done nothing else.
        parents: Have the benchmark's own options.
    """
    parser = argparse.ArgumentParser(f"python -m {module}", parents=parents)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", choices=list(workloads))
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--memory-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory_of:
        print(peak_mib(options.only, options.memory_of))
        return
    for workload in [options.only] if options.only else workloads:
        contenders = compare(workload, options.rounds)
        peaks: list[float] = []
        for name in [] if options.no_memory else contenders:
            peaks.append(in_own_process(module, "--only", workload, "--memory-of", name))
            share = f", {peaks[-1] / peaks[0]:.2f} of the first" if peaks[1:] and peaks[0] else ""
            print(f"  peak memory with {name}: {peaks[-1]:.0f} MiB{share}", flush=True)


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target:g}x: {'met' if ratio >= target else 'MISSED'})"


def show_times(title: str, seconds: Mapping[str, float]) -> None:
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:<34}{1000 * value:9.2f} ms", flush=True)
