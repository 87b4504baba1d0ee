"""The manual's code runs, and its links and names are real."""

import re

import pytest

import tf_accum
from tests import programs
from tests.programs import PAGES
from tests.support import ROOT

pytestmark = pytest.mark.autotuned


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def links_in(text):
    """The file and the `#anchor` of each link within the repository. Either may be empty."""
    return re.findall(r"\]\(([\w./-]*)(#[^)]*)?\)", text)


def anchors_of(page):
    """Those that GitHub gives its headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {"#" + re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors_of(path))


def groups():
    """The pages under each of the bold names in the README's table."""
    table = "\n".join(re.findall(r"(?m)^\|.*", prose_of(PAGES[0]).split("## Manual")[1]))
    _, *parts = re.split(r"(?m)^\| \*\*(.+?)\*\*", table)
    return {
        name: [ROOT / target for target, _ in links_in(rows)]
        for name, rows in zip(parts[::2], parts[1::2], strict=True)
    }


@programs.each_program(with_optional_packages=False)
def test_a_program_runs(path, tmp_path, monkeypatch):
    programs.run(path, tmp_path, monkeypatch)


def test_links_lead_somewhere():
    broken = [
        f"{page.name} links to {target}{anchor}"
        for page in PAGES
        for target, anchor in links_in(prose_of(page))
        if not exists(page.parent / (target or page.name), anchor)
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    assert {page for pages in groups().values() for page in pages} >= set(PAGES[1:])


def test_each_task_page_has_a_program():
    """Its own, or a link to one of the examples."""
    tasks = groups()
    del tasks["Reference"]
    for page in PAGES:
        if any(page in pages for pages in tasks.values()):
            targets = [target for target, _ in links_in(prose_of(page))]
            has_example = any(re.fullmatch(r"\.\./examples/\w+\.py", each) for each in targets)
            assert programs.code_of(page) or has_example, f"{page.name} has no program"


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in tf_accum.__all__:
        assert hasattr(tf_accum, name)
        assert re.search(rf"`{name}\b", reference), name
