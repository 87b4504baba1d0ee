import runpy

import tensorflow as tf

from tests.support import ROOT
from tf_accum.native import toolchain


def test_bazel_compiles_with_the_flags_of_the_first_use_build():
    bazel = runpy.run_path(str(ROOT / "bazel" / "flags.bzl"))
    assert toolchain.compile_flags(ROOT / "cc/cpu/threads.cc") == bazel["PLAIN_FLAGS"]
    assert toolchain.compile_flags(ROOT / "cc/ops/accumulator_ops.cc") == [
        *bazel["TENSORFLOW_FLAGS"],
        *tf.sysconfig.get_compile_flags(),
    ]
