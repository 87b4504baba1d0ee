"""The GPU's kernels, run on the host."""

import pytest

from tf_accum.native import toolchain

SOURCES = ("benchmarks/gpu/compare.cc", "tests/gpu/emulated_rig.cc")
CASES = "add add_rows average divide finite move_rows norms update update_rows wrong_rows"


def test_every_kernel_matches_float64_within_bounds_and_alignment(compile_program, run):
    # A wide access to an unaligned address is harmless on x86, but a fault on a GPU.
    sanitizers = ("-fsanitize=address,alignment,signed-integer-overflow", "-fno-sanitize-recover")
    # Only the kernels need watching, and the cases compile much faster without.
    cases = compile_program("-c", SOURCES[0])
    output = run(compile_program(*sanitizers, "-Wall", "-Wextra", "-Werror", SOURCES[1], cases))
    assert [line.split() for line in output.splitlines()] == [["ok", c] for c in CASES.split()]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(compile_program, run):
    with open("/proc/meminfo") as file:
        free = next(int(line.split()[1]) for line in file if line.startswith("MemAvailable"))
    if free < 15 * 2**20:
        pytest.skip("it needs 15 GiB of free memory")
    assert run(compile_program("-O2", *SOURCES), "huge").split() == ["ok", "huge"]


@pytest.mark.slow
def test_whole_windows_match_the_cpu_bit_for_bit_and_a_failure_drops_one(compile_program, run):
    plain = [path for path in toolchain.sources() if path.parent.name in ("cpu", "state")]
    flags = ("-fsanitize=address", "-ffp-contract=off", "-pthread")
    assert run(compile_program(*flags, "tests/gpu/windows.cc", SOURCES[1], *plain)) == "ok\n"


def test_launches_are_few_and_dense_work_never_waits(compile_program, run):
    rows = [line.split("|") for line in run(compile_program("tests/gpu/launches.cc")).splitlines()]
    found = {name: (*map(int, counts), error) for name, *counts, error in rows}
    lora = 400 * 6144
    no_room = "The GPU has no room for {} bytes of working memory."
    # Launches, waits, elements added, error.
    assert found == {
        "add": (4, 0, lora, ""),
        "measured add": (5, 0, lora, ""),
        "empty add": (0, 0, 0, ""),
        "huge add": (9, 0, 2 * (2**32 + 5), ""),
        "take": (5, 0, 0, ""),
        "update": (6, 0, 0, ""),
        "broken stream": (1, 0, 124 * 6144, "The stream broke."),
        "add with no room": (0, 0, 0, no_room.format(400 * 2 * 8)),
        "update with no room": (0, 0, 0, no_room.format(8)),
    }
