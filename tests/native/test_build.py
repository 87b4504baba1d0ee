import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tf_accum import native
from tf_accum.native import toolchain

WHOLE = "half and whole"
# Four sources and the link.
STEPS = 5
HOLD = 'touch "$SITE/held"; while [ ! -e "$SITE/go" ]; do sleep 0.02; done'
FRESH_PROCESS = """
import os, sys
import tensorflow as tf
import tf_accum
from tf_accum import native

os.environ["TF_ACCUM_LIBRARY"] = sys.argv[1]
print(native.library_path(), native.instruction_set(), native.has_gpu_kernels(), sep="\\n")
tf.config.threading.set_intra_op_parallelism_threads(1)
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
print(len(tf.config.list_logical_devices("CPU")))
"""


def wait_until_held(site, process):
    while not (site.root / "held").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_the_first_use_builds_and_the_second_does_not(site):
    library = site.build()
    assert library.read_text() == WHOLE
    assert library == site.predicted
    assert "this happens once" in site.messages
    assert len(site.calls()) == STEPS
    assert site.build() == library
    assert (site.calls(), site.messages) == ([], "")


def test_a_real_compiler_copes_with_spaces(site):
    link = site.root / "my tools" / "g++"
    link.parent.mkdir()
    site.write(link, f'#!/bin/sh\nexec {" ".join(toolchain.compiler())} "$@"\n')
    link.chmod(0o755)
    library = site.build(CXX=str(link), PATH=os.environ["PATH"], TF_ACCUM_CUDA="0")
    assert ctypes.CDLL(str(library))._Z7kernelsv


def test_a_prebuilt_library_replaces_the_cache(site):
    assert site.build(TF_ACCUM_LIBRARY="my.so") == site.predicted == site.package.parent / "my.so"
    assert not site.cache.exists()


def test_cxx_may_have_arguments(site):
    site.build(CXX="g++ '-DA=b c'")
    assert [call.startswith("-DA=b c ") for call in site.calls()] == [True] * STEPS


def test_a_changed_header_recompiles_only_what_includes_it(site):
    before = site.build()
    site.calls()
    site.write(site.package / "cc/common/shared.h", "// changed")
    assert site.build() != before
    compiled, linked = site.calls()
    assert "cc/state/state.cc" in compiled and "-shared" in linked


def test_another_tensorflow_gets_its_own_library(site):
    assert site.build() != site.build(TF_VERSION="2.0.1")
    assert len(site.calls()) == 2 * STEPS


def test_concurrent_first_uses_build_once(site):
    first = site.start(HOOK=HOLD)
    try:
        wait_until_held(site, first)
        others = [site.start() for _ in range(3)]
        for process in others:
            assert "waiting for another process" in process.stderr.readline()
    finally:
        (site.root / "go").touch()
    (library,) = {site.finish(process) for process in [first, *others]}
    assert library.read_text() == WHOLE
    assert len(site.calls()) == STEPS


@pytest.mark.parametrize("step", ["cpu.cc", "-shared"])
def test_a_killed_build_leaves_no_lock_and_no_half_file(site, step):
    process = site.start(HOOK=f'case "$*" in *{step}*) {HOLD};; esac')
    wait_until_held(site, process)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert not list(site.cache.glob("*/*.so"))
    abandoned = list(site.cache.glob("*/partial-*"))
    assert abandoned
    for folder in abandoned:
        os.utime(folder, (0, 0))

    library = site.build()
    assert {path.read_text() for path in [library, *library.parent.glob("*.o")]} == {WHOLE}
    assert not list(site.cache.glob("*/partial-*"))


@pytest.mark.parametrize("tools", [["g++"], ["g++", "nvcc"]])
def test_a_moved_read_only_cache_serves_with_no_compiler(site, freeze, tools):
    for name in tools:
        site.install(name)
    built = site.build()
    shutil.rmtree(site.root / "bin")
    site.cache = site.cache.rename(site.root / "moved")
    site.package = site.package.parent.rename(site.root / "elsewhere") / "tf_accum"
    found = site.build(prefix=freeze())
    assert found == site.predicted == site.cache / built.parent.name / built.name
    assert site.messages == ""


def test_an_empty_read_only_cache_is_named(site, freeze):
    site.cache.mkdir()
    message = site.failure(prefix=freeze())
    assert str(site.cache) in message and "Set TF_ACCUM_CACHE_DIR" in message


def test_the_cache_follows_xdg_and_home(site):
    home, xdg = site.root / "home", site.root / "xdg"
    unset = {"TF_ACCUM_CACHE_DIR": "", "HOME": str(home)}
    assert site.build(**unset).parents[1] == home / ".cache" / "tf_accum"
    assert site.build(**unset, XDG_CACHE_HOME=str(xdg)).parents[1] == xdg / "tf_accum"


@pytest.mark.parametrize(
    ("variables", "cause", "fix"),
    [
        ({"PATH": "/nowhere"}, "No C++ compiler was found", "apt install g++"),
        ({"CXX": "no-such"}, "CXX is 'no-such', which is not a program", "unset it"),
        ({"CXX": "g++ 'open"}, "No closing quotation", "unset it"),
        ({"HOOK": "echo bad token; exit 3"}, "bad token", "set CXX"),
        ({"HOOK": 'rm "$output"; exit'}, "failed to compile cc/", "set CXX"),
        ({"HOOK": 'case "$1" in *.o) exit 1;; esac'}, "failed to link", "set CXX"),
        ({"HOOK": "kill -9 $$"}, "lack of memory", "TF_ACCUM_BUILD_JOBS=1"),
        ({"HOOK": "echo No space left on device; exit 1"}, "disk is full", "TMPDIR"),
        ({"TF_ACCUM_BUILD_JOBS": "0"}, "but is '0'", "must be 1 or more"),
        ({"TF_ACCUM_CUDA": "yes"}, "but is 'yes'", "must be 0, 1 or unset"),
        ({"TF_ACCUM_CACHE_DIR": "/dev/null/cache"}, "Not a directory", "TF_ACCUM_CACHE_DIR"),
        ({"TF_ACCUM_CACHE_DIR": "~no-such-user/c"}, "no home folder", "TF_ACCUM_CACHE_DIR"),
    ],
)
def test_a_failure_names_its_cause_and_fix(site, variables, cause, fix):
    message = site.failure(**variables)
    assert cause in message and fix in message
    assert not list(site.cache.glob("*/*.so"))


def test_a_compiler_that_cannot_start_is_named(site):
    program = site.install("g++", "#!/no/such/shell\n")
    assert f"Cannot run {program}" in site.failure()


@pytest.mark.parametrize("source", ["cc/ops/ops.cc", "cc/common/shared.h"])
def test_missing_sources_are_named(site, source):
    (site.package / source).unlink()
    message = site.failure()
    assert os.path.dirname(source) in message and "Install tf-accum again" in message


def test_importing_compiles_nothing_and_loading_leaves_tensorflow_configurable(site):
    copy = shutil.copy(native.library_path(), site.root / "my library.so")
    variables = {
        "CXX": str(site.root / "bin/g++"),
        "SITE": str(site.root),
        "TF_ACCUM_CACHE_DIR": str(site.cache),
        "TF_ACCUM_INSTRUCTION_SET": "baseline",
        "TF_ACCUM_LIBRARY": "",
    }
    result = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS, copy],
        cwd=toolchain.source_root(),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert not site.cache.exists() and not site.calls()
    expected = [str(copy), "baseline", str(native.has_gpu_kernels()), "2"]
    assert result.stdout.splitlines() == expected, result.stderr


@pytest.mark.slow
def test_the_sources_without_tensorflow_compile_for_aarch64(tmp_path):
    compiler = shutil.which("aarch64-linux-gnu-g++")
    if not compiler:
        pytest.skip("there is no aarch64-linux-gnu-g++")
    plain = [path for path in toolchain.sources() if path.parent.name in ("cpu", "state")]
    library = tmp_path / "plain.so"
    flags = [*toolchain.compile_flags(plain[0]), "-Wall", "-Werror", "-shared", "-Wl,-z,defs"]
    subprocess.run(
        [compiler, *flags, "-I.", *plain, "-o", library], cwd=toolchain.source_root(), check=True
    )
    elf_machine_aarch64 = 183
    assert library.read_bytes()[18] == elf_machine_aarch64
