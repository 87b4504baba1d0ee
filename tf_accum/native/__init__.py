"""Compiles, caches and loads the op library."""

from tf_accum.native.library import instruction_set, library_path, raw_ops, unavailable_because
from tf_accum.native.toolchain import BuildError

__all__ = ["BuildError", "instruction_set", "library_path", "raw_ops", "unavailable_because"]
