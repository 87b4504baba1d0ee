"""Describes the installation, without compiling anything."""

import platform
import shlex
import subprocess
from collections.abc import Callable

import keras
import tensorflow as tf

import tf_accum
from tf_accum import native
from tf_accum.native import build, cache, toolchain


def describe() -> str:
    facts = {
        "tf-accum": tf_accum.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "compiler": _or_why_not(lambda: _version(toolchain.compiler(), line=0)),
        "CUDA compiler": _or_why_not(lambda: _version(toolchain.nvcc(), line=-2)),
        "GPUs": str(len(tf.config.list_physical_devices("GPU"))),
        "cache": str(cache.cache_dir()),
    }
    try:
        facts |= _library_facts()
    except native.BuildError as error:
        facts["library"] = str(error)
    return "\n".join(f"{name + ':':<17}{fact}" for name, fact in facts.items())


def _library_facts() -> dict[str, str]:
    if not (build.prebuilt_library() or build.cached_library().exists()):
        return {
            "library": "not built yet; run `tf-accum build`",
            "instruction set": "chosen when the library loads",
            "components": "chosen when the library loads",
        }
    facts = {
        "library": native.library_path(),
        "GPU kernels": "yes" if native.has_gpu_kernels() else "no",
        "instruction set": native.instruction_set(),
    }
    choices = []
    for name, xla in (("AdamW", False), ("SGD", False), ("RMSprop", False), ("AdamW", True)):
        optimizer = tf_accum.AccumulatingOptimizer(name, 2)
        optimizer.build([tf.Variable([0.0])])
        tf.function(optimizer.flush, jit_compile=xla).get_concrete_function()
        choices.append(
            f"{name}{' with its update under XLA' * xla}: {' + '.join(optimizer.components)}"
        )
    return facts | {"components": f"\n{'':<17}".join(choices)}


def _or_why_not(find: Callable[[], str]) -> str:
    try:
        return find()
    except (native.BuildError, OSError, subprocess.SubprocessError) as error:
        return str(error)


def _version(command: list[str] | None, line: int) -> str:
    if command is None:
        return "none"
    lines = subprocess.run(
        [*command, "--version"], capture_output=True, text=True, check=True, timeout=30
    ).stdout.splitlines()
    return f"{shlex.join(command)} ({''.join(lines[line:][:1])})"
