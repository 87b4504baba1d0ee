"""The manual's code runs, and its links and names are real."""

import re
import runpy

import pytest

import tf_accum
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    registry = tf_accum.default_registry
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_a_pages_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    if "MirroredStrategy()" in script.read_text():
        run_python(script)  # Its collectives would clash with those of the tests' own strategy.
    else:
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_runs(path):
    runpy.run_path(str(path), run_name="__main__")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in tf_accum.__all__:
        assert hasattr(tf_accum, name)
        assert re.search(rf"`{name}\b", reference), name
