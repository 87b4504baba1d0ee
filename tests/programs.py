"""The manual's programs: the `python` blocks of each page, and the examples."""

import re
import runpy
import sys

import pytest

import tf_accum
from tests.forks import run_forked
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
_OPTIONAL = re.compile(r"(?m)^(import|from) (keras_hub|keras_rs|tf_keras)\b")
_QUICKLY = {"lora_language_model.py": ["--small"]}


def code_of(path):
    if path.suffix == ".py":
        return path.read_text()
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text()))


def each_program(*, with_optional_packages):
    paths = [path for path in [*PAGES, *sorted((ROOT / "examples").glob("*.py"))] if code_of(path)]
    chosen = [x for x in paths if bool(_OPTIONAL.search(code_of(x))) == with_optional_packages]
    return pytest.mark.parametrize("path", chosen, ids=lambda path: path.name)


def run(path, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder))
    registry = tf_accum.default_registry
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    script = folder / "program.py"
    script.write_text(code_of(path))
    monkeypatch.setattr(sys, "argv", [str(script), *_QUICKLY.get(path.name, ())])
    if "MirroredStrategy()" in script.read_text():
        run_forked(script)  # Its collectives would clash with those of the tests' own strategy.
    else:
        runpy.run_path(str(script), run_name="__main__")
