"""The ways to install in docs/install.md, each in a new environment outside the checkout.

They download TensorFlow and compile the library, so they run under `make installs`.
"""

import os
import re
import shutil
import subprocess
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, run, run_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NATIVE = "kernels: NativeAccumulator + FusedAdam"
AFTER_README = """
import tf_accum
print("", tf_accum.__file__, "libtf_accum" in open("/proc/self/maps").read(), sep="\\n")
"""


class Environment:
    def __init__(self, site):
        self._site, self.bin = site, site.root / "new environment" / "bin"
        venv.create(self.bin.parent, with_pip=True)
        self.pip("--upgrade", "pip")

    def run(self, program, *arguments, prefix=(), **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHONPATH", "TF_ACCUM_"))
        }
        return run(
            *prefix,
            self.bin / program,
            *arguments,
            cwd=self._site.root,
            env=inherited | {"TF_ACCUM_CACHE_DIR": str(self._site.cache)} | variables,
        ).stdout

    def pip(self, *arguments):
        self.run("pip", "install", "--quiet", *arguments)

    def demo(self, **options):
        return self.run("tf-accum", "demo", "--data-dir", "data", **options)

    def run_readme(self, **options):
        """Runs the README's first program on the installed package and its op library."""
        program = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text())[1]
        (self._site.root / "first.py").write_text(program + AFTER_README)
        *_, package, is_loaded = self.run("python", "first.py", **options).splitlines()
        assert package.startswith(str(self.bin.parent)) and is_loaded == "True"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run_python("-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_the_sdist_and_the_wheel_carry_the_sources(dist):
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "cc").glob("*/*")}
    with tarfile.open(dist[0]) as sdist:
        assert sources | {"tf_accum/py.typed"} <= {n.partition("/")[2] for n in sdist.getnames()}
    with zipfile.ZipFile(dist[1]) as wheel:
        assert {f"tf_accum/{name}" for name in [*sources, "py.typed"]} <= set(wheel.namelist())


def test_a_wheel_keeps_an_older_tensorflow_and_then_needs_no_compiler(site, dist, freeze):
    environment = Environment(site)
    environment.pip("tensorflow==2.20.0")
    environment.pip(f"{dist[1]}[demo]")
    library = environment.run("tf-accum", "build").strip()
    assert library.startswith(str(site.cache / "tf-2.20.0"))

    bare = {"prefix": freeze(), "PATH": str(environment.bin)}
    assert "No C++ compiler was found" in environment.run("tf-accum", "info", **bare)
    environment.run_readme(**bare)
    assert NATIVE in environment.demo(**bare)


def test_a_git_url(site):
    """It installs the last commit, not the working tree."""
    environment = Environment(site)
    environment.pip(f"tf-accum[demo] @ git+{ROOT.as_uri()}")
    environment.run_readme()
    assert NATIVE in environment.demo()


@pytest.fixture
def without_toolkit():
    """Options for a command that finds the system's CUDA folders empty, and no nvcc on its PATH."""
    folders = {path.resolve() for top in ("/usr/local", "/opt") for path in Path(top).glob("cuda*")}
    mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in folders)
    unshare = [shutil.which("unshare"), "--map-root-user", "--mount"]
    prefix = [*unshare, "sh", "-c", f'{mounts}exec "$@"', "sh"] if folders else []
    if prefix and (not prefix[0] or subprocess.run([*prefix, "true"]).returncode != 0):
        pytest.skip("unshare cannot hide the system's toolkit here")
    if shutil.which("nvcc", path=os.defpath):
        pytest.skip("the system's toolkit is in /usr, which cannot be hidden")
    return {"prefix": prefix, "PATH": os.defpath, "NVCC": "", "CUDA_HOME": ""}


def test_the_cuda_extra_builds_the_gpu_kernels_by_itself(site, dist, without_toolkit):
    environment = Environment(site)
    environment.pip(dist[1])
    assert re.search("CUDA compiler: +none", environment.run("tf-accum", "info", **without_toolkit))
    environment.pip(f"{dist[1]}[cuda]")
    assert "libtf_accum-cuda-" in environment.run("tf-accum", "build", **without_toolkit)
    assert re.search("GPU kernels: +yes", environment.run("tf-accum", "info", **without_toolkit))


def test_beside_tensorflow_cpu(site, dist):
    environment = Environment(site)
    (line,) = [
        line
        for line in (ROOT / "docs/install.md").read_text().splitlines()
        if line.startswith("pip install tensorflow-cpu")
    ]
    environment.pip(*line.split()[2:])
    environment.pip("--no-deps", dist[1])
    assert "libtf_accum-cpu-" in environment.run("tf-accum", "build")
    assert "AdamW: NativeAccumulator + FusedAdam" in environment.run("tf-accum", "info")
