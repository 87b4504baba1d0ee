"""Times the kernels against PyTorch's, on the same tensors and the same stream."""

import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

_SCALE = 0.125
_RATE = 1e-4
_CALLS = 20
_ROUNDS = 15

Work = Callable[[], object]


def measure(library: Path, sizes: list[int]) -> dict[str, float]:
    """The median seconds that each contender takes over float32 tensors of these sizes."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        work = contenders(library, sizes, "cuda", stream.cuda_stream)
        return medians(work, stream.synchronize)


def contenders(library: Path, sizes: list[int], device: str, stream: int) -> dict[str, Work]:
    grads, sums, variables, m, v = (
        [torch.rand(size, device=device) for size in sizes] for _ in range(5)
    )
    steps = [torch.ones((), device=device) for _ in sizes]
    source = torch.rand(sum(sizes), device=device)
    copy = torch.empty_like(source)

    def ours(name: str, setting: float) -> Work:
        function = ctypes.CDLL(str(library))[name]
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_double]
        function.restype = ctypes.c_char_p
        # The layout of Tensor in timed_calls.cc. The other contenders keep the tensors alive.
        rows = zip(grads, sums, variables, m, v, strict=True)
        fields = [field for row in rows for field in (row[0].numel(), *(t.data_ptr() for t in row))]
        table = (ctypes.c_int64 * len(fields))(*fields)

        def call() -> None:
            if error := function(stream, table, len(sizes), setting):
                raise RuntimeError(error.decode())

        return call

    def torch_add_each() -> None:
        for total, grad in zip(sums, grads, strict=True):
            total.add_(grad, alpha=_SCALE)

    def torch_adamw() -> None:
        # The kernel behind AdamW(fused=True), without the optimizer's own Python.
        torch._fused_adamw_(
            variables,
            grads,
            m,
            v,
            [],
            steps,
            lr=_RATE,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.01,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    return {
        "copy": lambda: copy.copy_(source),
        "add": ours("add", _SCALE),
        "torch add": lambda: torch._foreach_add_(sums, grads, alpha=_SCALE),
        "add each": ours("add_each", _SCALE),
        "torch add each": torch_add_each,
        "adamw": ours("adamw", _RATE),
        "torch adamw": torch_adamw,
    }


def medians(work: dict[str, Work], wait: Work) -> dict[str, float]:
    """Uses the host's clock, because with small tensors the launches are the cost."""
    samples: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + _ROUNDS):
        for name, call in work.items():
            wait()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            wait()
            samples[name].append((time.perf_counter() - start) / _CALLS)
    # The first round loads the kernels.
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
