"""Loads the library, once a process, when it is first needed."""

import ctypes
import itertools
import os
import threading
from typing import Any

import tensorflow as tf

from tf_accum.native import build, stamp
from tf_accum.native.toolchain import BuildError

_NAMESPACE = "TfAccum"
_lock = threading.RLock()


def library_path() -> str:
    """Returns the path of the op library, which is compiled first if need be.

    `TF_ACCUM_LIBRARY` names a prebuilt library to use instead.

    Example:
        tf.load_op_library(tf_accum.library_path())

    Raises:
        RuntimeError: It cannot be built, or was built for another TensorFlow. The message names
            the cause and the fix.
    """
    # The cache may gain a CUDA library later, but TensorFlow refuses a second copy of the ops.
    return raw_ops._path or _find()


def _find() -> str:
    library = build.build()
    stamp.check(library, _fix())
    return str(library)


class _RawOps:
    """The generated op wrappers. The first attribute that is asked for loads the library.

    `TfAccum>AccumulatorClose` is `raw_ops.AccumulatorClose`, and also has its generated name,
    `raw_ops.tf_accum_accumulator_close`.
    """

    def __init__(self) -> None:
        self._path: str | None = None
        self._exports: ctypes.CDLL | None = None
        self._failure: BuildError | None = None

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._load()
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        self._load()
        return [name for name in vars(self) if not name.startswith("_")]

    def _load(self) -> ctypes.CDLL:
        with _lock:
            if self._failure is not None:
                raise BuildError(*self._failure.args)
            if self._exports is not None:
                return self._exports
            try:
                path = _find()
                module, exports = _open(path)
            except BuildError as error:
                self._failure = error
                raise
            if forced := os.environ.get("TF_ACCUM_INSTRUCTION_SET"):
                _use_instruction_set(exports, forced)
            for name, wrapper in vars(module).items():
                if name.startswith((_NAMESPACE, "tf_accum_")) and "eager_fallback" not in name:
                    # Generated code has no source for AutoGraph to read, which it warns of.
                    wrapper = tf.autograph.experimental.do_not_convert(wrapper)
                    setattr(self, name.removeprefix(_NAMESPACE).lstrip("_"), wrapper)
            self._path, self._exports = path, exports
            return exports


raw_ops = _RawOps()


def unavailable_because() -> str | None:
    """Why the library cannot be used, or None once it is loaded."""
    try:
        raw_ops._load()
    except BuildError as error:
        return str(error)
    return None


def has_gpu_kernels() -> bool:
    """Whether the library was built with CUDA. That does not mean that there is a GPU."""
    return bool(raw_ops._load().tf_accum_has_gpu_kernels())


def instruction_set() -> str:
    """The vector instructions that the CPU kernels use."""
    return str(raw_ops._load().tf_accum_current_instruction_set().decode())


def _use_instruction_set(exports: ctypes.CDLL, name: str) -> None:
    if exports.tf_accum_use_instruction_set(os.fsencode(name)):
        return
    names = map(exports.tf_accum_available_instruction_set, map(ctypes.c_size_t, itertools.count()))
    available = b", ".join(itertools.takewhile(bool, names)).decode()
    raise ValueError(
        f"TF_ACCUM_INSTRUCTION_SET must be one that this CPU has ({available}), but is {name!r}."
    )


def _open(path: str) -> tuple[Any, ctypes.CDLL]:
    """The op wrappers, and the functions of cc/kernels/exports.cc."""
    try:
        module = tf.load_op_library(path)
        exports = ctypes.CDLL(path)
        exports.tf_accum_current_instruction_set.restype = ctypes.c_char_p
        exports.tf_accum_available_instruction_set.restype = ctypes.c_char_p
        exports.tf_accum_use_instruction_set.restype = ctypes.c_bool
        exports.tf_accum_has_gpu_kernels.restype = ctypes.c_bool
    except (tf.errors.OpError, OSError, AttributeError) as error:
        raise BuildError(
            f"TensorFlow {tf.__version__} cannot load {path}: {error}. {_fix()}"
        ) from error
    return module, exports


def _fix() -> str:
    if build.prebuilt_library():
        return "Build it again from these sources for this TensorFlow, or unset TF_ACCUM_LIBRARY."
    return "Delete that file's folder, and it will be built again."
