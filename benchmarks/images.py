"""One image or volume that does not fit, beside plain Keras's step in the same process.

python -m benchmarks.images [--rounds N] [--only NAME] [--explain]

Time and memory are measured as in `benchmarks.long_rows`. Then a volume of 256³ is trained under a
cap that the kernel enforces, with no `memory_limit`. That needs a cgroup: see `benchmarks.capped`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import psutil

import tf_accum
from benchmarks import capped
from benchmarks.long_rows import MIB, Workload, compare
from benchmarks.unets import batch_of, unet

IMAGE, VOLUME, LARGE_VOLUME = [1024] * 2, [96] * 3, [256] * 3
FOR_IMAGES, FOR_VOLUMES = (32, 64, 128, 256), (16, 32, 64, 128)
CAPPED, CAP = "capped", 4 << 30


def group_norm() -> keras.Layer:
    return keras.layers.GroupNormalization(4)


def making(shape: Sequence[int], *arguments: Any) -> Callable[[], Any]:
    return lambda: (unet(shape, *arguments), batch_of(shape))


WORKLOADS = {
    "no norms": Workload(making(IMAGE, FOR_IMAGES, None, "binary_crossentropy"), 0.05, 1.8),
    "batch norms": Workload(
        making(IMAGE, FOR_IMAGES, keras.layers.BatchNormalization, "dice"), 0.1, 2
    ),
    "group norms": Workload(making(VOLUME, FOR_VOLUMES, group_norm, "dice"), 0.1, 2),
}


def serve_steps(is_plain: bool) -> None:
    """In the capped child: answers each line with the figures of one more step."""
    model, batch = making(LARGE_VOLUME, FOR_VOLUMES, group_norm, "dice")()
    model, process = model if is_plain else tf_accum.accumulate(model), psutil.Process()
    for _ in sys.stdin:
        before, start = process.io_counters(), time.perf_counter()
        loss = float(model.train_on_batch(*batch))
        seconds, after = time.perf_counter() - start, process.io_counters()
        figures = {
            "seconds": seconds,
            "loss": loss,
            "written": after.write_chars - before.write_chars,
            "read": after.read_bytes - before.read_bytes,
            "plan": "" if is_plain else tf_accum.explain(model),
        }
        print(json.dumps(figures), flush=True)


def under_a_cap(explains: bool) -> None:
    print(f"\nA volume of {LARGE_VOLUME[0]}³ under a cap of {CAP // MIB:,} MiB")
    for title, side in ("plain Keras", "plain"), ("tf_accum", "ours"):
        with capped.child(CAP, "benchmarks.images", "--serve", side) as step:
            for count in 1, 2, 3:
                if (found := step()) is None:
                    print(f"  {title:<13}was killed", flush=True)
                    break
                written, read = (found[name] / (1 << 30) for name in ("written", "read"))
                print(
                    f"  {title:<13}step {count}: {found['seconds']:.0f} s,",
                    f"loss {found['loss']:.4f}, wrote {written:.1f} GiB,",
                    f"read {read:.1f} GiB that were not in the system's cache",
                    f"\n{found['plan']}" * (explains and count == 1),
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.images")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[*WORKLOADS, CAPPED])
    parser.add_argument("--explain", action="store_true")
    parser.add_argument("--serve", choices=["plain", "ours"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve_steps(options.serve == "plain")
    elif options.only == CAPPED:
        under_a_cap(options.explain)
    elif options.only and os.environ.get("TF_CPU_ALLOCATOR_USE_BFC"):
        compare(options.only, WORKLOADS[options.only], options.rounds, options.explain)
        os._exit(0)  # Freeing the graphs can take a minute.
    else:
        for each in [options.only] if options.only else [*WORKLOADS, CAPPED]:
            command = [sys.executable, "-m", "benchmarks.images", *sys.argv[1:], "--only", each]
            counting = {} if each == CAPPED else {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
            subprocess.run(command, env=os.environ | counting, check=True)
