"""Builds the C++ that needs no TensorFlow, with the programs in cc/testing, and runs them."""

import platform
import shutil
import subprocess

import pytest

from tests.support import ENVIRONMENT, ROOT, run
from tf_accum.native import toolchain

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SOURCES = [path for folder in ("cpu", "state") for path in (ROOT / "cc" / folder).glob("*.cc")]
SANITIZE = ["-O1", "-g1", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def tools(name):
    """The command that compiles, its extra flags, and the command that runs its programs."""
    if name == "aarch64":
        if not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)):
            pytest.skip(f"Needs {CROSS_COMPILER} and {EMULATOR}.")
        return [CROSS_COMPILER], ["-static"], [EMULATOR]
    # Older ThreadSanitizers cannot cope with the address randomisation of newer kernels.
    launcher = ["setarch", platform.machine(), "-R"] if name == "thread" else []
    if launcher and subprocess.run([*launcher, "true"]).returncode != 0:
        launcher = []
    return toolchain.compiler(), [*SANITIZE, f"-fsanitize={name}"], launcher


@pytest.fixture(scope="module", params=["address,undefined", "thread", "aarch64"])
def build_and_run(request, tmp_path_factory):
    compiler, extra, launcher = tools(request.param)
    command = [*compiler, *toolchain.compile_flags(SOURCES[0]), *extra, "-pthread", f"-I{ROOT}"]
    folder = tmp_path_factory.mktemp("objects")
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    for source, target in zip(SOURCES, objects, strict=True):
        run(*command, "-c", source, "-o", target)

    def build_and_run(name):
        run(*command, ROOT / "cc" / "testing" / f"{name}.cc", *objects, "-o", folder / name)
        return run(*launcher, folder / name, env=ENVIRONMENT | {"TSAN_OPTIONS": "halt_on_error=1"})

    return build_and_run


@pytest.mark.parametrize("program", ["window_check", "threads_check", "exhaustion_check"])
def test_program(build_and_run, program):
    print(build_and_run(program).stdout)
