import subprocess

import pytest

from tf_accum.native import toolchain


@pytest.fixture(scope="session")
def nvcc():
    command = toolchain.nvcc()
    if command is None:
        pytest.skip("there is no nvcc")
    return command[0]


@pytest.fixture(scope="session")
def run():
    """Runs a command in the checkout, requires success, and returns all that it printed."""

    def run(*command):
        result = subprocess.run(
            command,
            cwd=toolchain.source_root(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-8000:]
        return result.stdout

    return run


@pytest.fixture(scope="session")
def compile_program(run, tmp_path_factory):
    def compile_program(*arguments):
        program = tmp_path_factory.mktemp("gpu") / "program"
        run(*toolchain.compiler(), "-std=c++17", "-I.", *arguments, "-o", program)
        return program

    return compile_program
