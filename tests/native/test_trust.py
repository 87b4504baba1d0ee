"""A cache that somebody else could have written is refused."""

import os
import shutil

import pytest

STRANGER = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
each_part = pytest.mark.parametrize("above", [0, 1, 2], ids=["library", "version", "cache"])


def part_of(library, above):
    return [library, *library.parents][above]


@each_part
def test_what_all_can_write(site, above):
    path = part_of(library := site.build(), above)
    mode = path.stat().st_mode
    path.chmod(0o1777)
    message = site.failure()
    assert f"{path} can be written by all" in message and f"chmod o-w '{path}'" in message
    path.chmod(mode | 0o020)
    assert site.build() == library


@as_root
@each_part
def test_what_belongs_to_another_user(site, above):
    os.chown(path := part_of(site.build(), above), STRANGER, -1)
    message = site.failure()
    assert f"{path} belongs to another user (uid {STRANGER})" in message
    assert "TF_ACCUM_CACHE_DIR" in message


def test_a_folder_above_is_refused_only_if_anyone_can_replace_the_cache(site):
    library = site.build()
    site.root.chmod(0o1777)
    assert site.build() == library
    site.root.chmod(0o777)
    assert f"{site.root} can be written by all" in site.failure()


def test_a_link_counts_where_it_leads(site):
    library, public = site.build(), site.root / "public"
    public.mkdir()
    public.chmod(0o777)
    library.symlink_to(shutil.move(library, public))
    assert f"{public} can be written by all" in site.failure()


def test_nothing_is_linked_from_an_object_that_all_can_write(site):
    library = site.build()
    library.unlink()
    (planted := next(library.parent.glob("*.o"))).chmod(0o666)
    assert f"{planted} can be written by all" in site.failure()
    assert not library.exists()


def test_a_library_with_gpu_kernels_is_checked_too(site):
    site.install("nvcc")
    (library := site.build()).chmod(0o666)
    assert "cuda" in library.name and f"{library} can be written by all" in site.failure()


def test_a_build_under_any_umask_passes(site):
    options = {"prefix": ["/bin/sh", "-c", 'umask 0; exec "$@"', "sh"]}
    options["TF_ACCUM_CACHE_DIR"] = str(site.root / "new" / "cache")
    assert site.build(**options) == site.build(**options)
