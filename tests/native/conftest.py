"""An installed copy of tf_accum.native with tiny sources, so that a build takes no time.

Its TensorFlow is a stand-in too, because importing the real one takes seconds in each process.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tf_accum import native

TENSORFLOW = """
from os import environ
from types import SimpleNamespace as Names

__version__ = environ.get("TF_VERSION", "2.0.0")
version = Names(GIT_VERSION="git", COMPILER_VERSION="gcc", GRAPH_DEF_VERSION=1)
sysconfig = Names(
    get_compile_flags=lambda: [f"-I{__file__}.d"], get_link_flags=lambda: [f"-L{__file__}.d"]
)
test = Names(is_built_with_cuda=lambda: "TF_CPU_ONLY" not in environ)
"""

# Logs its arguments, writes half of its output, runs its hook, and writes the rest.
COMPILER = """#!/bin/sh
PATH=/usr/bin:/bin
case "$1" in
  --version) echo "Cuda compilation tools, release ${CUDA_RELEASE:-12.4}"; exit ;;
  --dryrun) echo "#$ TOP=${0%/*}/.." >&2; exit ;;
esac
echo "$*" >> "$SITE/log"
for output; do :; done
printf half > "$output"
eval "$HOOK"
printf ' and whole' >> "$output"
"""

BUILD = """
import os, shutil, sys
from tf_accum.native import BuildError, build

# These hide the machine's own toolkits.
sys.path[1:] = [path for path in sys.path[1:] if not os.path.exists(f"{path}/nvidia")]
which = shutil.which
shutil.which = lambda name: None if name.startswith("/usr/local/cuda") else which(name)
try:
    library = build.build()
except BuildError as error:
    sys.exit(f"BuildError: {error}")
if "USES_GPU" in os.environ:
    build.warn_of_cpu_library()
print(library, build.cached_library(), sep="\\n")
"""


class Site:
    def __init__(self, root):
        self.root = root
        self.cache = root / "the cache"
        self.package = root / "site packages" / "tf_accum"
        shutil.copytree(Path(native.__file__).parent, self.package / "native")
        self.write(self.package.parent / "tensorflow.py", TENSORFLOW)
        self.write(self.package / "__init__.py", "")
        self.write(self.package / "cc/common/shared.h", "")
        self.write(self.package / "cc/gpu/gpu.cu", "__global__ void k() {}\nvoid gpu() {}\n")
        for name in ("kernels", "ops", "cpu"):
            self.write(self.package / f"cc/{name}/{name}.cc", f"void {name}() {{}}\n")
        self.write(self.package / "cc/state/state.cc", '#include "cc/common/shared.h"\n')
        self.write(root / "lib64/libcudart_static.a", "")
        self.write(root / "log", "")
        self.install("g++")

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def install(self, name, script=COMPILER):
        program = self.root / "bin" / name
        self.write(program, script)
        program.chmod(0o755)
        return program

    def pip_install(self, name, *files):
        """Records a distribution beside the package, as pip would. Each file is a compiler."""
        info = self.package.parent / f"{name.replace('-', '_')}-13.0.dist-info"
        self.write(info / "METADATA", f"Name: {name}\nVersion: 13.0\n")
        self.write(info / "RECORD", "".join(f"{file},,\n" for file in files))
        for file in files:
            self.install(self.package.parent / file)

    def calls(self):
        """The compilers' arguments since this was last called."""
        lines = (self.root / "log").read_text().splitlines()
        self.write(self.root / "log", "")
        return lines

    def start(self, prefix=(), **variables):
        environment = {
            "PATH": str(self.root / "bin"),
            "SITE": str(self.root),
            "TF_ACCUM_CACHE_DIR": str(self.cache),
            "PYTHONDONTWRITEBYTECODE": "1",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        }
        return subprocess.Popen(
            [*prefix, sys.executable, "-c", BUILD],
            cwd=self.package.parent,
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, process):
        """The library. What the build said is left in `messages`."""
        output, self.messages = process.communicate()
        assert process.returncode == 0, self.messages
        library, self.predicted = map(Path, output.splitlines())
        return library

    def build(self, **options):
        return self.finish(self.start(**options))

    def failure(self, **options):
        messages = self.start(**options).communicate()[1]
        assert "BuildError: " in messages and "Traceback" not in messages, messages
        return messages.partition("BuildError: ")[2]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "spaces, and a comma")


@pytest.fixture
def freeze(site):
    """Makes the cache read-only, and returns a command prefix under which root obeys that too."""

    def freeze():
        for path in [site.cache, *site.cache.rglob("*")]:
            path.chmod(0o555)
        if os.geteuid() != 0:
            return []
        prefix = [shutil.which("setpriv"), "--bounding-set=-dac_override", "--inh-caps=-all"]
        if not prefix[0] or subprocess.run([*prefix, "true"]).returncode != 0:
            pytest.skip("root ignores permissions, and setpriv cannot change that here")
        return prefix

    yield freeze
    for path in [site.cache, *site.cache.rglob("*")]:
        if path.is_dir():
            path.chmod(0o755)
