"""The manual's ways to install, each as written, in a new environment with the pip that it gets.

The slow tests download TensorFlow and compile the library, and run under `make installs`.
"""

import os
import re
import shlex
import shutil
import subprocess
import tarfile
import venv
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.programs import PAGES
from tests.support import ROOT, run, run_python

pytestmark = pytest.mark.timeout(1800)

# Which of the manual's commands make up each way.
WAYS = {
    "clone": r"pip install \.$",
    "demo": r"pip install '\.\[demo]'$",
    "wheel": r"pip wheel |pip install dist/",
    "git": r".* git\+",
    "cuda": r"pip install '\.\[cuda]'",
    "cpu": r"pip install (tensorflow-cpu|--no-deps) ",
}

NATIVE = "kernels: NativeAccumulator + FusedAdam"
AFTER_README = """
import tf_accum
print("", tf_accum.__file__, "libtf_accum" in open("/proc/self/maps").read(), sep="\\n")
"""


def pip_commands():
    """Each one in the manual, from a shell block or from the text, once and in order."""
    found = []
    for page in PAGES:
        found += re.findall(r"(?m)(?:^|`)(pip (?:install|wheel) [^`#\n]+)", page.read_text())
    return list(dict.fromkeys(command.strip() for command in found))


def commands(way):
    return [command for command in pip_commands() if re.match(WAYS[way], command)]


def clone_into(folder):
    """A repository whose one commit is the working tree."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost", "-C", folder]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        run(*git, *step)
    return folder


class Environment:
    def __init__(self, site):
        self._site, self.bin = site, site.root / "new environment" / "bin"
        self._clone = clone_into(site.root / "the clone")
        venv.create(self.bin.parent, with_pip=True)

    def run(self, program, *arguments, prefix=(), **variables):
        return self._run(*prefix, self.bin / program, *arguments, cwd=self._site.root, **variables)

    def shell(self, *lines):
        """Runs each line in the clone, with the environment activated."""
        path = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        for line in lines:
            line = line.replace("/path/to/clone", quote(str(self._clone)))
            self._run("sh", "-c", line, cwd=self._clone, PATH=path)

    def _run(self, *command, cwd, **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHONPATH", "TF_ACCUM_"))
        }
        cache = {"TF_ACCUM_CACHE_DIR": str(self._site.cache)}
        return run(*command, cwd=cwd, env=inherited | cache | variables).stdout

    def demo(self, **options):
        return self.run("tf-accum", "demo", "--data-dir", "data", **options)

    def run_readme(self, **options):
        """Runs the README's first program on the installed package and its op library."""
        program = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text())[1]
        (self._site.root / "first.py").write_text(program + AFTER_README)
        *_, package, is_loaded = self.run("python", "first.py", **options).splitlines()
        assert package.startswith(str(self.bin.parent)) and is_loaded == "True"


@pytest.fixture
def environment(site):
    environment = Environment(site)
    yield environment
    shutil.rmtree(environment.bin.parent)  # It takes gigabytes.


def test_each_command_belongs_to_one_way():
    assert all(map(commands, WAYS))
    assert sorted(command for way in WAYS for command in commands(way)) == sorted(pip_commands())


def test_the_list_for_tensorflow_cpu_has_every_dependency():
    listed = re.search(r"(?ms)^dependencies = \[$(.*?)^]", (ROOT / "pyproject.toml").read_text())[1]
    _, *others = re.findall(r'(?m)^ +"(.+)",$', listed)
    assert sorted(shlex.split(commands("cpu")[0])[3:]) == sorted(others)


@pytest.mark.slow
def test_the_sdist_and_its_wheel_carry_the_sources(tmp_path):
    run_python("-m", "build", "--outdir", tmp_path, clone_into(tmp_path / "clone"))
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "cc").glob("*/*")}
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert sources | {"tf_accum/py.typed"} <= {n.partition("/")[2] for n in sdist.getnames()}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"tf_accum/{name}" for name in [*sources, "py.typed"]} <= set(wheel.namelist())


@pytest.mark.slow
def test_a_clone(site, environment):
    environment.shell(*commands("clone"))
    assert re.search("TensorFlow: +2", environment.run("tf-accum", "info"))
    assert not list(site.cache.rglob("*.so"))


@pytest.mark.slow
def test_a_clone_with_the_demo(environment):
    environment.shell(*commands("demo"))
    assert NATIVE in environment.demo(TF_ACCUM_CUDA="0")


@pytest.mark.slow
def test_a_wheel_keeps_an_older_tensorflow_and_then_needs_no_compiler(site, environment, freeze):
    environment.shell("pip install tensorflow==2.20.0", *commands("wheel"))
    library = environment.run("tf-accum", "build").strip()
    assert library.startswith(str(site.cache / "tf-2.20.0"))

    bare = {"prefix": freeze(), "PATH": str(environment.bin)}
    assert "No C++ compiler was found" in environment.run("tf-accum", "info", **bare)
    environment.run_readme(**bare)


@pytest.mark.slow
def test_a_git_url(environment):
    environment.shell(*commands("git"))
    environment.run_readme(TF_ACCUM_CUDA="0")
    assert NATIVE in environment.demo(TF_ACCUM_CUDA="0")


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


@pytest.mark.slow
def test_the_cuda_extra_builds_the_gpu_kernels_by_itself(without_toolkit, environment):
    environment.shell(*commands("cuda"))
    assert "libtf_accum-cuda-" in environment.run("tf-accum", "build", **without_toolkit)
    info = environment.run("tf-accum", "info", **without_toolkit)
    assert re.search("GPU kernels: +yes", info)
    assert re.search(f"CUDA compiler: +'?{re.escape(str(environment.bin.parent))}", info)


@pytest.mark.slow
def test_beside_tensorflow_cpu(environment):
    environment.shell(*commands("cpu"))
    assert "libtf_accum-cpu-" in environment.run("tf-accum", "build")
    assert "AdamW: NativeAccumulator + FusedAdam" in environment.run("tf-accum", "info")
    environment.run_readme()
