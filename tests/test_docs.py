"""The manual's code runs, and its links and names are real."""

import re

import tf_accum
from tests import programs
from tests.programs import PAGES
from tests.support import ROOT


@programs.each_program(with_optional_packages=False)
def test_a_program_runs(path, tmp_path, monkeypatch):
    programs.run(path, tmp_path, monkeypatch)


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
