"""Compiles, caches and loads the op library."""

from tf_accum.native.library import (
    has_gpu_kernels,
    instruction_set,
    library_path,
    raw_ops,
    unavailable_because,
)
from tf_accum.native.toolchain import BuildError

__all__ = [
    "BuildError",
    "has_gpu_kernels",
    "instruction_set",
    "library_path",
    "raw_ops",
    "unavailable_because",
]
