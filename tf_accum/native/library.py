"""Loads the library, once a process, when it is first needed."""

import os
import threading
from typing import Any

import tensorflow as tf

from tf_accum.native import build
from tf_accum.native.toolchain import BuildError

_NAMESPACE = "TfAccum"
_lock = threading.RLock()


def library_path() -> str:
    """Returns the path of the op library, which is compiled first if need be.

    Example:
        tf.load_op_library(tf_accum.library_path())

    Raises:
        RuntimeError: It cannot be built. The message names the cause and the fix.
    """
    return str(build.build())


class _RawOps:
    """The generated op wrappers. The first attribute that is asked for loads the library.

    `TfAccum>AccumulatorClose` is `raw_ops.AccumulatorClose`, and also has its generated name,
    `raw_ops.tf_accum_accumulator_close`.
    """

    def __init__(self) -> None:
        self._loaded = False
        self._failure: BuildError | None = None

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._load()
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        self._load()
        return [name for name in vars(self) if not name.startswith("_")]

    def _load(self) -> None:
        with _lock:
            if self._failure is not None:
                raise BuildError(*self._failure.args)
            if self._loaded:
                return
            try:
                module = _open(library_path())
            except BuildError as error:
                self._failure = error
                raise
            if forced := os.environ.get("TF_ACCUM_INSTRUCTION_SET"):
                _instruction_set(module.tf_accum_cpu_instruction_set, forced)
            for name, wrapper in vars(module).items():
                if name.startswith((_NAMESPACE, "tf_accum_")) and "eager_fallback" not in name:
                    setattr(self, name.removeprefix(_NAMESPACE).lstrip("_"), wrapper)
            self._loaded = True


raw_ops = _RawOps()


def unavailable_because() -> str | None:
    """Why the library cannot be used, or None once it is loaded."""
    try:
        raw_ops._load()
    except BuildError as error:
        return str(error)
    return None


def instruction_set() -> str:
    """The vector instructions that the CPU kernels use."""
    return _instruction_set(raw_ops.tf_accum_cpu_instruction_set, "")


def _instruction_set(op: Any, use: str) -> str:
    with tf.compat.v1.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(op(use=use).current).decode()


def _open(path: str) -> Any:
    try:
        return tf.load_op_library(path)
    except tf.errors.OpError as error:
        raise BuildError(
            f"TensorFlow {tf.__version__} cannot load {path}: {error.message}. "
            "Delete that file's folder, and it will be built again."
        ) from error
