"""The manual's programs that need optional packages."""

from tests import programs


@programs.each_program(with_optional_packages=True)
def test_a_program_runs(path, tmp_path, monkeypatch):
    programs.run(path, tmp_path, monkeypatch)
